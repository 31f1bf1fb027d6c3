"""Convolutions, pooling and resizing, in any number of dimensions."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from tfadam._graph.operations.layers import with_bias
from tfadam._graph.operations.registry import checked, operation
from tfadam._graph.operations.shapes import pad
from tfadam._state import Array

Padding: TypeAlias = str | Sequence[tuple[int, int]]
_MOST_OFFSETS = 1 << 16


def pads(padding: Padding, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Returns what comes before and after each axis. A span is the length that a dilated window covers."""
    if not isinstance(padding, str):
        return list(padding)
    if padding.lower() == "valid":
        return [(0, 0) for _ in sizes]
    if padding.lower() == "causal":
        return [(span - 1, 0) for span in spans]
    if padding.lower() != "same":
        raise ValueError(padding)
    totals = [
        max((math.ceil(size / step) - 1) * step + span - size, 0) for size, span, step in zip(sizes, spans, strides)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def spans_of(window: Sequence[int], dilation_rate: Sequence[int]) -> list[int]:
    return [(size - 1) * rate + 1 for size, rate in zip(window, dilation_rate, strict=True)]


def _offsets(window: Sequence[int]) -> Iterator[tuple[int, ...]]:
    if math.prod(window) > _MOST_OFFSETS:
        raise MemoryError
    return itertools.product(*map(range, window))


def _strided(
    offset: Sequence[int], rates: Sequence[int], strides: Sequence[int], counts: Sequence[int]
) -> tuple[slice, ...]:
    """Returns the index of the elements that one offset in the window meets, at every place of the window."""
    spatial = [
        slice(at * rate, at * rate + (n - 1) * step + 1, step)
        for at, rate, step, n in zip(offset, rates, strides, counts)
    ]
    return (slice(None), *spatial)


def _shifted(
    x: Array, window: Sequence[int], strides: Sequence[int], padding: Padding, rates: Sequence[int], fill: float = 0
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Yields each offset in the window, with the view of `x` that it meets."""
    spans = spans_of(window, rates)
    widths = pads(padding, x.shape[1:-1], spans, strides)
    padded = pad(x, [(0, 0), *widths, (0, 0)], fill) if np.any(widths) else x
    counts = [(size - span) // step + 1 for size, span, step in zip(padded.shape[1:-1], spans, strides, strict=True)]
    if min(counts) < 1:
        raise ValueError("the window is larger than the input")
    for offset in _offsets(window):
        yield offset, padded[_strided(offset, rates, strides, counts)]


@operation
def convolution(
    x: Array,
    kernel: Array,
    strides: Sequence[int],
    padding: Padding,
    dilation_rate: Sequence[int],
    bias: Array | None = None,
) -> Array:
    """Convolves in any number of dimensions. The number of groups follows from the kernel's shape."""
    *window, group_width, filters = kernel.shape
    groups = x.shape[-1] // group_width
    checked([*x.shape[:-1], filters // math.prod(strides) + 1])

    def product(view: Array, matrix: Array) -> Array:
        if group_width == 1 and filters == groups:
            return view * matrix[0]
        by_group = view.reshape(-1, groups, group_width).swapaxes(0, 1) @ matrix.reshape(
            group_width, groups, -1
        ).swapaxes(0, 1)
        return by_group.swapaxes(0, 1).reshape(*view.shape[:-1], filters)

    products = (product(view, kernel[offset]) for offset, view in _shifted(x, window, strides, padding, dilation_rate))
    return with_bias(functools.reduce(np.ndarray.__iadd__, products), bias)


@operation
def depthwise_convolution(
    x: Array,
    kernel: Array,
    strides: Sequence[int],
    padding: Padding,
    dilation_rate: Sequence[int],
    bias: Array | None = None,
) -> Array:
    return convolution(x, kernel.reshape(*kernel.shape[:-2], 1, -1), strides, padding, dilation_rate, bias)


@operation
def transposed_convolution(
    x: Array,
    kernel: Array,
    strides: Sequence[int],
    padding: str,
    dilation_rate: Sequence[int],
    bias: Array | None = None,
    output_shape: Array | None = None,
    output_padding: Sequence[int] | None = None,
) -> Array:
    """Computes the gradient of the convolution that leads from the output's shape to the input's."""
    *window, filters, _ = kernel.shape
    counts = x.shape[1:-1]
    spans = np.array(spans_of(window, dilation_rate))
    covered = (np.array(counts) - 1) * strides + spans
    is_same = padding.lower() == "same"
    if output_shape is not None:
        sizes = output_shape[1:-1]
    elif output_padding is not None:
        sizes = covered - 2 * (spans // 2) * is_same + output_padding
    else:
        sizes = np.array(counts) * strides + (0 if is_same else (spans - strides).clip(0))
    before = [first for first, _ in pads(padding, sizes.tolist(), spans.tolist(), strides)]
    y: Array = np.zeros(checked([len(x), *np.maximum(covered, sizes + before), filters]), np.float32)
    for offset in _offsets(window):
        y[_strided(offset, dilation_rate, strides, counts)] += np.tensordot(x, kernel[offset].T, 1)
    return with_bias(y[_strided(before, [1] * len(before), [1] * len(before), sizes.tolist())], bias)


@operation
def max_pool(x: Array, window: Sequence[int], strides: Sequence[int], padding: Padding) -> Array:
    return functools.reduce(
        np.maximum, (view for _, view in _shifted(x, window, strides, padding, [1] * len(window), -np.inf))
    )


@operation
def average_pool(x: Array, window: Sequence[int], strides: Sequence[int], padding: Padding) -> Array:
    """Averages each window. The padding does not count."""

    def sums(values: Array) -> Array:
        return functools.reduce(
            np.add, (view for _, view in _shifted(values, window, strides, padding, [1] * len(window)))
        )

    return sums(x) / sums(np.ones_like(x[:1, ..., :1]))


@operation
def resize(
    x: Array,
    method: str,
    size: npt.ArrayLike = (),
    factors: Sequence[int] = (),
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Array:
    """Resizes to a size or by factors, with the method "nearest" or "bilinear"."""
    new_sizes = np.multiply(x.shape[1:-1], factors) if factors else np.ravel(size)
    checked([len(x), *new_sizes, x.shape[-1]])
    for axis, (old, new) in enumerate(zip(x.shape[1:-1], new_sizes, strict=True), start=1):
        scale = np.float32((old - 1) / (new - 1) if align_corners and new > 1 else old / new)
        centres = (np.arange(new, dtype=np.float32) + np.float32(0.5 * half_pixel_centers)) * scale
        if method == "nearest":
            x = x.take(np.floor(centres + 0.5 * align_corners).astype(int), axis, mode="clip")
        elif method == "bilinear":
            positions = (centres - np.float32(0.5 * half_pixel_centers)).clip(0, old - 1)
            low = np.floor(positions).astype(int)
            share = (positions - low).astype(np.float32).reshape(-1, *[1] * (x.ndim - axis - 1))
            x = x.take(low, axis) * (1 - share) + x.take(low + 1, axis, mode="clip") * share
        else:
            raise ValueError(method)
    return x
