"""Normalization layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfadam._model.ops.base import BatchStatistic, Context, Op
from tfadam._state import Array


def _along(x: Array, axes: Sequence[int], values: Array) -> Array:
    """Returns the values in the shape that broadcasts over all other axes of `x`."""
    positive = [axis % x.ndim for axis in axes]
    return values.reshape([size if axis in positive else 1 for axis, size in enumerate(x.shape)])


def _scaled(x: Array, axes: Sequence[int], gamma: Array | None, beta: Array | None) -> Array:
    x = x if gamma is None else x * _along(x, axes, gamma)
    return x if beta is None else x + _along(x, axes, beta)


def _standardized(x: Array, axes: tuple[int, ...], epsilon: float, is_centred: bool = True) -> Array:
    x = x - x.mean(axes, keepdims=True) if is_centred else x
    return x / np.sqrt(np.square(x).mean(axes, keepdims=True) + epsilon)


@dataclass(frozen=True)
class BatchNorm(Op):
    """Without moving statistics it always takes the batch's, which is how Keras 2 spells a layer norm in a graph."""

    epsilon: float
    momentum: float | None = None  # the share of the old statistic that stays; None if training leaves it alone
    axes: tuple[int, ...] = (-1,)

    def run(
        self,
        context: Context,
        x: Array,
        gamma: Array | None = None,
        beta: Array | None = None,
        moving_mean: Array | None = None,
        moving_variance: Array | None = None,
        mask: Array | None = None,
        sequence: Array | None = None,
    ) -> Array:
        """`sequence` is what `x` was merged from, if each of its times is a batch of its own."""
        if context.is_training and sequence is not None:
            mean, variance = self._of_each_time(context, x, length=sequence.shape[1])
        elif context.is_training or moving_mean is None or moving_variance is None:
            mean, variance = self._of_the_batch(context, x, mask)
        else:
            mean, variance = _along(x, self.axes, moving_mean), _along(x, self.axes, moving_variance)
        scale = 1 / np.sqrt(variance + self.epsilon)
        scale = scale if gamma is None else scale * _along(x, self.axes, gamma)
        return _scaled((x - mean) * scale, self.axes, None, beta)

    def _of_the_batch(self, context: Context, x: Array, mask: Array | None) -> tuple[Array, Array]:
        kept = [axis % x.ndim for axis in self.axes]
        others = tuple(axis for axis in range(x.ndim) if axis not in kept)
        counts = True if mask is None else mask[..., None].astype(bool)
        mean = x.mean(others, keepdims=True, where=counts)
        variance = np.square(x - mean).mean(others, keepdims=True, where=counts)
        if self.momentum is not None:
            count = math.prod(x.shape[axis] for axis in others) if mask is None else np.count_nonzero(mask)
            context.follow("moving_mean", BatchStatistic(mean, self.momentum))
            context.follow("moving_variance", BatchStatistic(variance, self.momentum, int(count)))
        return mean, variance

    def _of_each_time(self, context: Context, x: Array, length: int) -> tuple[Array, Array]:
        by_time = [self._of_the_batch(Context(), x[time::length], mask=None) for time in range(length)]
        means, variances = (np.concatenate(each) for each in zip(*by_time))
        if self.momentum is not None:  # one update that does what those of all times do
            shares = self.momentum ** np.arange(length)[::-1]
            mean, variance = (np.average(each, axis=0, weights=shares) for each in (means, variances))
            context.follow("moving_mean", BatchStatistic(mean, self.momentum**length))
            context.follow("moving_variance", BatchStatistic(variance, self.momentum**length, x.size // means.size))
        samples = len(x) // length
        return np.concatenate([means] * samples), np.concatenate([variances] * samples)


@dataclass(frozen=True)
class LayerNorm(Op):
    epsilon: float
    axes: tuple[int, ...] = (-1,)
    is_centred: bool = True  # False for an RMS norm

    def run(self, context: Context, x: Array, gamma: Array | None = None, beta: Array | None = None) -> Array:
        return _scaled(_standardized(x, self.axes, self.epsilon, self.is_centred), self.axes, gamma, beta)


@dataclass(frozen=True)
class GroupNorm(Op):
    epsilon: float
    groups: int  # -1 for one group for each channel

    def run(self, context: Context, x: Array, gamma: Array | None = None, beta: Array | None = None) -> Array:
        groups = x.shape[-1] if self.groups == -1 else self.groups
        grouped = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
        return _scaled(_standardized(grouped, (1, 3), self.epsilon).reshape(x.shape), (-1,), gamma, beta)


@dataclass(frozen=True)
class Normalization(Op):
    """Keras's preprocessing layer, with the statistics that `adapt` found."""

    axes: tuple[int, ...]

    def run(self, context: Context, x: Array, moving_mean: Array, moving_variance: Array) -> Array:
        deviation = np.maximum(np.sqrt(_along(x, self.axes, moving_variance)), 1e-7)
        return (x - _along(x, self.axes, moving_mean)) / deviation
