"""Keras's layers that torch lacks. The writer copies those that a model needs."""

import torch
import torch.nn.functional as F
from torch import nn


def hard_sigmoid(x):
    """Keras 2's, whose slope is 0.2. That of F.hardsigmoid is 1/6."""
    return (0.2 * x + 0.5).clamp(0, 1)


def thresholded_relu(x, threshold, slope=0.0):
    return torch.where(x > threshold, x, slope * (x - threshold))


def divide_no_nan(a, b):
    return torch.where(b == 0, 0, a / torch.where(b == 0, 1, b))


class PReLU(nn.Module):
    """It has a slope for each place, where torch's has one for each channel."""

    def __init__(self, shape):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self, x):
        return torch.where(x > 0, x, x * self.weight)


class EinsumDense(nn.Module):
    def __init__(self, equation, kernel_shape, bias_shape=None):
        super().__init__()
        self.equation = equation
        self.kernel = nn.Parameter(torch.zeros(kernel_shape))
        self.bias = None if bias_shape is None else nn.Parameter(torch.zeros(bias_shape))

    def forward(self, x):
        y = torch.einsum(self.equation, x, self.kernel)
        return y if self.bias is None else y + self.bias


class Separable(nn.Module):
    def __init__(self, depthwise, pointwise):
        super().__init__()
        self.depthwise, self.pointwise = depthwise, pointwise

    def forward(self, x):
        return self.pointwise(self.depthwise(x))


def pad_same(x, window, strides, value=0.0):
    """Pads as TensorFlow's SAME does. That depends on the size, and an odd one out goes to the end."""
    widths = []
    for size, span, stride in zip(x.shape[2:], window, strides, strict=True):
        total = max(span - (size % stride or stride), 0)
        widths = [total // 2, total - total // 2, *widths]
    return F.pad(x, widths, value=value)


def average_pool_same(x, window, strides):
    """The padding does not count towards an average."""
    pool = [F.avg_pool1d, F.avg_pool2d, F.avg_pool3d][len(window) - 1]
    sums, counts = (pool(pad_same(each, window, strides), window, strides) for each in (x, torch.ones_like(x[:1, :1])))
    return sums / counts


def upsample_from_the_corner(x, factors):
    """Bilinear upsampling as Keras did it on TensorFlow 1, which places a pixel at its corner and not its centre."""
    size = [length * factor + 1 for length, factor in zip(x.shape[2:], factors, strict=True)]
    return F.interpolate(F.pad(x, (0, 1, 0, 1), "replicate"), size, mode="bilinear", align_corners=True)[..., :-1, :-1]


class Normalization(nn.Module):
    """It standardizes by the statistics that Keras's `adapt` found. For new data, fill them yourself."""

    def __init__(self, shape):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(shape), requires_grad=False)
        self.variance = nn.Parameter(torch.ones(shape), requires_grad=False)

    def forward(self, x):
        return (x - self.mean) / self.variance.sqrt().clamp(min=1e-7)


class GaussianNoise(nn.Module):
    def __init__(self, stddev):
        super().__init__()
        self.stddev = stddev

    def forward(self, x):
        return x + self.stddev * torch.randn_like(x) if self.training else x


class GaussianDropout(GaussianNoise):
    def forward(self, x):
        return x * (1 + self.stddev * torch.randn_like(x)) if self.training else x


def in_mode(module, training):
    """Returns a function that calls the module as Keras does under `training=`, whatever the model's mode."""

    def call(*args, **kwargs):
        before = module.training
        result = module.train(training)(*args, **kwargs)
        module.train(before)
        return result

    return call


def at_each_time(norm, length):
    """Keras 3's TimeDistributed makes each time a batch of its own, with its own statistics."""
    return lambda x: torch.stack([norm(each) for each in x.unflatten(0, (-1, length)).unbind(1)], 1).flatten(0, 1)


def over_axes(norm, x, axes):
    """Applies a BatchNorm1d that has a channel for each place along these axes."""
    last = tuple(range(-len(axes), 0))
    moved = x.movedim(axes, last)
    return norm(moved.flatten(last[0]).flatten(0, -2)).view_as(moved).movedim(last, axes)


def masked_batch_norm(norm, x, mask, training=None):
    """In training, only the steps that the mask keeps count towards the statistics. The features are last."""
    mean, variance = norm.running_mean, norm.running_var
    if norm.training or training:
        others, weights = tuple(range(mask.ndim)), mask[..., None] / mask.sum()
        mean = (x * weights).sum(others)
        variance = ((x - mean).square() * weights).sum(others)
        norm.running_mean.lerp_(mean.detach(), norm.momentum)
        norm.running_var.lerp_(variance.detach(), norm.momentum)
    x = (x - mean) * (variance + norm.eps).rsqrt()
    return x * norm.weight + norm.bias if norm.affine else x


def constrain_norms(weight, dim, at_least=0.0, at_most=torch.inf, rate=1.0):
    norms = weight.square().sum(dim, keepdim=True).sqrt()
    weight *= norms.lerp(norms.clamp(at_least, at_most), rate) / (norms + 1e-7)
