"""Keras's augmentation layers, for images with their channels first. The writer copies those that a model needs."""

import torch
import torch.nn.functional as F
from torch import nn


def one_for_each(images, low, high):
    """Draws a number for each image, as (batch, 1, 1)."""
    return images.new_empty(len(images), 1, 1).uniform_(min(low, high), max(low, high))


class RandomFlip(nn.Module):
    """Flips half of the images, along each group of dims in turn."""

    def __init__(self, groups):
        super().__init__()
        self.groups = groups

    def forward(self, x):
        for dims in self.groups if self.training else ():
            x = torch.where(one_for_each(x, 0, 1)[:, None] < 0.5, x.flip(dims), x)
        return x


class RandomContrast(nn.Module):
    """Scales each channel about its mean, by between 1 - factor[0] and 1 + factor[1], for each image or batch."""

    def __init__(self, factor, value_range, by_batch=False):
        super().__init__()
        self.factor, self.value_range, self.by_batch = factor, value_range, by_batch

    def forward(self, x):
        if not self.training:
            return x
        mean = x.mean((2, 3), keepdim=True)
        scale = one_for_each(x[:1] if self.by_batch else x, 1 - self.factor[0], 1 + self.factor[1])[:, None]
        return ((x - mean) * scale + mean).clamp(*self.value_range)


class RandomBrightness(nn.Module):
    """Adds a share of the range of values."""

    def __init__(self, factor, value_range):
        super().__init__()
        self.factor, self.value_range = factor, value_range

    def forward(self, x):
        if not self.training:
            return x
        low, high = self.value_range
        return (x + one_for_each(x, *self.factor)[:, None] * (high - low)).clamp(low, high)


class Resampling(nn.Module):
    """Reads each pixel from the place that `sources` gives. Places count in pixels, from the centre."""

    def __init__(self, *factors, fill_mode="reflect", fill_value=0.0, interpolation="bilinear"):
        super().__init__()
        self.factors, self.interpolation = factors, interpolation
        self.fill_mode, self.fill_value = fill_mode, fill_value

    def forward(self, x):
        if not self.training:
            return x
        size = x.new_tensor([x.shape[3], x.shape[2]])
        columns, rows = (torch.arange(n, device=x.device) - (n - 1) / 2 for n in (x.shape[3], x.shape[2]))
        grid = torch.stack(torch.broadcast_tensors(*self.sources(x, columns, rows[:, None])), -1) * 2 / size
        if self.fill_mode == "wrap":
            grid = (grid + 1) % 2 - 1
        padding_mode = {"reflect": "reflection", "constant": "zeros"}.get(self.fill_mode, "border")
        sampled = F.grid_sample(x - self.fill_value, grid, self.interpolation, padding_mode, align_corners=False)
        return sampled + self.fill_value


class RandomRotation(Resampling):
    """Turns by a share of the full circle."""

    def sources(self, x, columns, rows):
        angle = one_for_each(x, *self.factors[0]) * 2 * torch.pi
        return columns * angle.cos() - rows * angle.sin(), columns * angle.sin() + rows * angle.cos()


class RandomZoom(Resampling):
    """A positive factor zooms out. With one factor, the width follows the height."""

    def sources(self, x, columns, rows):
        zooms = [1 + one_for_each(x, *factor) for factor in self.factors]
        return columns * zooms[-1], rows * zooms[0]


class RandomTranslation(Resampling):
    """Shifts by a share of the height, and by one of the width."""

    def sources(self, x, columns, rows):
        down, right = (one_for_each(x, *factor) for factor in self.factors)
        return columns - right * x.shape[3], rows - down * x.shape[2]
