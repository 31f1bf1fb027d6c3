"""Convolutions and pooling, in any number of dimensions, with the channels last."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from tfadam._model.ops.base import Context, NamedTypes, Op, Size, TensorType, Types, checked
from tfadam._model.ops.products import with_bias
from tfadam._model.ops.shapes import pad
from tfadam._state import Array

Padding: TypeAlias = str | tuple[tuple[int, int], ...]  # "valid", "same", "causal", or the widths for each axis
_MOST_OFFSETS = 1 << 16


def pads(padding: Padding, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Returns what comes before and after each axis. A span is the length that a dilated window covers."""
    if not isinstance(padding, str):
        return list(padding)
    if padding == "valid":
        return [(0, 0) for _ in sizes]
    if padding == "causal":
        return [(span - 1, 0) for span in spans]
    if padding != "same":
        raise ValueError(f"the padding {padding!r} is unknown")
    totals = [
        max((math.ceil(size / step) - 1) * step + span - size, 0) for size, span, step in zip(sizes, spans, strides)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def spans_of(window: Sequence[int], dilation_rate: Sequence[int]) -> list[int]:
    return [(size - 1) * rate + 1 for size, rate in zip(window, dilation_rate, strict=True)]


def _offsets(window: Sequence[int]) -> Iterator[tuple[int, ...]]:
    if math.prod(window) > _MOST_OFFSETS:
        raise MemoryError(f"a window has more than {_MOST_OFFSETS:,} places")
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


def _output_sizes(padding: Padding, sizes: Sequence[Size], spans: Sequence[int], strides: Sequence[int]) -> list[Size]:
    widths = pads(padding, [size or 1 for size in sizes], spans, strides)
    return [
        None if size is None else (size + sum(both) - span) // step + 1
        for size, both, span, step in zip(sizes, widths, spans, strides)
    ]


@dataclass(frozen=True)
class Convolution(Op):
    """The number of groups follows from the kernel's shape."""

    strides: tuple[int, ...]
    padding: Padding
    dilation_rate: tuple[int, ...]
    is_depthwise: bool = False  # its kernel is then (window..., channels, multiplier)

    def run(self, context: Context, x: Array, kernel: Array, bias: Array | None = None) -> Array:
        kernel = kernel.reshape(*kernel.shape[:-2], 1, -1) if self.is_depthwise else kernel
        *window, group_width, filters = kernel.shape
        groups = x.shape[-1] // group_width
        checked([*x.shape[:-1], filters // math.prod(self.strides) + 1])

        def product(view: Array, matrix: Array) -> Array:
            if group_width == 1 and filters == groups:
                return view * matrix[0]
            inputs = view.reshape(-1, groups, group_width).swapaxes(0, 1)
            by_group = inputs @ matrix.reshape(group_width, groups, -1).swapaxes(0, 1)
            return by_group.swapaxes(0, 1).reshape(*view.shape[:-1], filters)

        views = _shifted(x.astype(kernel.dtype, copy=False), window, self.strides, self.padding, self.dilation_rate)
        products = (product(view, kernel[offset]) for offset, view in views)
        return with_bias(functools.reduce(np.ndarray.__iadd__, products), bias)

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        batch, *sizes, _ = inputs[0].sizes(len(self.strides) + 2)
        *window, channels, filters = (size or 0 for size in named["kernel"].shape or ())
        sizes = _output_sizes(self.padding, sizes, spans_of(window, self.dilation_rate), self.strides)
        return TensorType((batch, *sizes, channels * filters if self.is_depthwise else filters))


@dataclass(frozen=True)
class TransposedConvolution(Op):
    """The gradient of the convolution that leads from the output's shape to the input's."""

    strides: tuple[int, ...]
    padding: Padding
    dilation_rate: tuple[int, ...]
    output_padding: tuple[int, ...] | None = None

    def output_size(self, axis: int, size: int, span: int) -> int:
        step = self.strides[axis]
        if self.output_padding is None:
            return size * step + (0 if self.padding == "same" else max(span - step, 0))
        return (size - 1) * step + span - (2 * (span // 2) if self.padding == "same" else 0) + self.output_padding[axis]

    def run(
        self, context: Context, x: Array, kernel: Array, bias: Array | None = None, output_shape: Array | None = None
    ) -> Array:
        *window, filters, _ = kernel.shape
        counts, spans = x.shape[1:-1], spans_of(window, self.dilation_rate)
        if output_shape is None:
            sizes = [self.output_size(axis, *both) for axis, both in enumerate(zip(counts, spans))]
        else:
            sizes = output_shape[1:-1].tolist()
        before = [first for first, _ in pads(self.padding, sizes, spans, self.strides)]
        covered = (np.array(counts) - 1) * self.strides + spans
        y: Array = np.zeros(checked([len(x), *np.maximum(covered, np.add(sizes, before)), filters]), kernel.dtype)
        for offset in _offsets(window):
            y[_strided(offset, self.dilation_rate, self.strides, counts)] += np.tensordot(x, kernel[offset].T, 1)
        ones = [1] * len(sizes)
        return with_bias(y[_strided(before, ones, ones, sizes)], bias)

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        batch, *sizes, _ = inputs[0].sizes(len(self.strides) + 2)
        *window, filters, _ = (size or 0 for size in named["kernel"].shape or ())
        spans = spans_of(window, self.dilation_rate)
        sizes = [size and self.output_size(axis, size, spans[axis]) for axis, size in enumerate(sizes)]
        return TensorType((batch, *sizes, filters))


@dataclass(frozen=True)
class Pooling(Op):
    """The padding counts towards neither a maximum nor an average."""

    kind: str = field(repr=False)  # "max" or "average"
    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: Padding

    @property
    def name(self) -> str:
        return f"{self.kind}_pool"

    def run(self, context: Context, x: Array) -> Array:
        if self.kind == "max":
            return functools.reduce(np.maximum, self._views(x, fill=-np.inf))
        counts = functools.reduce(np.add, self._views(np.ones_like(x[:1, ..., :1])))
        return functools.reduce(np.add, self._views(x)) / counts

    def _views(self, x: Array, fill: float = 0) -> Iterator[Array]:
        return (view for _, view in _shifted(x, self.window, self.strides, self.padding, [1] * len(self.window), fill))

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        batch, *sizes, channels = inputs[0].sizes(len(self.window) + 2)
        return TensorType((batch, *_output_sizes(self.padding, sizes, self.window, self.strides), channels))
