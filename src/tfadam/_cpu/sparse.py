"""Sparse gradients on the CPU."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfadam import _coefficients
from tfadam._clock import Clock
from tfadam._cpu import loops
from tfadam._cpu.dense import as_reals, dtype_name, strided_sum_of_squares, update_strided
from tfadam._cpu.job import Job, Kernel, address, new_segments
from tfadam._cpu.threads import ThreadPool
from tfadam._gradients import sparse_order
from tfadam._rule import Coefficients, Number, Options, VariableState
from tfadam._settings import Settings
from tfadam._state import Array, moment_dtype


class _RowGradients(NamedTuple):
    rows: Array  # distinct and ascending
    gradients: Array


class _Ready(NamedTuple):
    job: Job
    kernel: Kernel
    summed: _RowGradients  # the job has only their addresses


class SparseVariable:
    """One variable, and slices of its gradient for one step.

    `indices` has the shape (sparse axes, slices). The sparse axes are the variable's leading ones.
    """

    def __init__(self, state: VariableState[Array], values: Array, indices: Array, pool: ThreadPool) -> None:
        self._state = state.map(as_reals)
        self._values = as_reals(values)
        self._indices = indices
        self._sparse_shape = state.w.shape[: len(indices)]
        self._pool = pool
        self._is_contiguous = all(array.flags.c_contiguous for array in self._state.tensors())
        self._ready: _Ready | None = None

    def sums_of_squares(self, settings: Settings) -> Array:
        return strided_sum_of_squares(self._values, settings, self._pool)

    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None:
        if self._is_contiguous:
            job, kernel, _ = self._one_job(settings, clock, scale)
            job.run(kernel, self._pool)
        else:
            scalars, summed = self._scalars_and_sums(settings, clock, scale)
            index = np.unravel_index(summed.rows, self._sparse_shape)
            sparse_order.update_table(_StridedRows(self._state, index, summed.gradients, scalars, self._pool), settings)

    def native_call(self, settings: Settings, clock: Clock, scale: Number) -> Callable[[], object] | None:
        """Returns what `apply` would do as a call that runs no Python code, if there is one. It writes no weight."""
        if not self._is_contiguous:
            return None
        job, kernel, _ = self._one_job(settings, clock, scale)
        return job.native_call(kernel, self._pool)

    def _scalars_and_sums(self, settings: Settings, clock: Clock, scale: Number) -> tuple[Coefficients, _RowGradients]:
        scalar_math = _coefficients.host_math(dtype_name(self._state.w.dtype))
        scalars = _coefficients.coefficients(settings, scalar_math, clock, sparse=True)
        row_of_each_slice = np.ravel_multi_index(tuple(self._indices), self._sparse_shape)
        return scalars, _sum_duplicates(settings.options(), scalars, self._values, row_of_each_slice, scale)

    def _one_job(self, settings: Settings, clock: Clock, scale: Number) -> _Ready:
        if self._ready is None:
            scalars, summed = self._scalars_and_sums(settings, clock, scale)
            absent = settings.absent_row_options()
            job = Job(_table_segments(self._state, summed, with_gaps=absent is not None))
            job.set_coefficients(scalars)
            dtypes = dtype_name(self._state.w.dtype), dtype_name(summed.gradients.dtype)
            self._ready = _Ready(job, loops.update(*dtypes, sparse_order.present_row_options(settings), absent), summed)
        return self._ready


def _sum_duplicates(
    options: Options, scalars: Coefficients, slices: Array, row_of_each_slice: Array, scale: Number
) -> _RowGradients:
    """Returns each row's clipped slices, added up from zero and from left to right, as TensorFlow adds them."""
    slices = np.ascontiguousarray(slices)
    rows, position_in_rows = _distinct(row_of_each_slice)
    sums = np.zeros((len(rows), *slices.shape[1:]), moment_dtype(slices.dtype))
    segments = new_segments(
        len(slices),
        length=_row_length(slices),
        gradient=_row_addresses(slices, np.arange(len(slices))),
        sums=_row_addresses(sums, position_in_rows),
        scale=scale,
    )
    job = Job(segments)
    job.set_coefficients(scalars)
    clipping = Options(clips_by_value=options.clips_by_value, scales_gradient=options.scales_gradient)
    job.run(loops.add_slices(dtype_name(slices.dtype), clipping), pool=None)
    return _RowGradients(rows, sums)


def _distinct(rows: Array) -> tuple[Array, Array]:
    """Returns what `np.unique` does with `return_inverse`, by sorting numbers, which is faster than sorting indices."""
    bits = len(rows).bit_length()
    # Each number has a row in its high bits, and that row's place in `rows` in its low ones.
    packed = np.sort(rows.astype(np.int64) << bits | np.arange(len(rows)))
    ascending = packed >> bits
    is_first = np.ones(len(rows), bool)
    is_first[1:] = ascending[1:] != ascending[:-1]
    position_in_distinct = np.empty(len(rows), np.int64)
    position_in_distinct[packed & ((1 << bits) - 1)] = np.cumsum(is_first) - 1
    return ascending[is_first], position_in_distinct


def _table_segments(state: VariableState[Array], summed: _RowGradients, with_gaps: bool) -> Array:
    """Returns one pass over a contiguous table: a segment for each row of the gradient, and perhaps for each gap."""
    row_length = _row_length(summed.gradients)
    row_starts = summed.rows.astype(np.int64) * row_length
    gradients = _row_addresses(summed.gradients, np.arange(len(summed.rows)))
    if with_gaps:
        # Gaps and rows alternate. A gap, which may be empty, comes first and last.
        starts = np.zeros(2 * len(row_starts) + 1, np.int64)
        rows, gaps_after_rows = slice(1, None, 2), slice(2, None, 2)
        starts[rows] = row_starts
        starts[gaps_after_rows] = row_starts + row_length
        segments = new_segments(len(starts), length=np.diff(starts, append=state.w.size))
        segments["gradient"][rows] = gradients
    else:
        starts = row_starts
        segments = new_segments(len(starts), length=row_length, gradient=gradients)
    for field, array in zip(state._fields, state.tensors()):
        segments[field] = address(array) + starts * array.itemsize
    return segments


def _row_length(array: Array) -> int:
    return math.prod(array.shape[1:])


def _row_addresses(array: Array, rows: Array) -> Array:
    return address(array) + rows.astype(np.int64) * (_row_length(array) * array.itemsize)


class _StridedRows(NamedTuple):
    state: VariableState[Array]
    row_index: tuple[Array, ...]
    gradients: Array
    scalars: Coefficients
    pool: ThreadPool

    def updated_rows(self, options: Options) -> VariableState[Array]:
        rows = self.state.map(lambda array: array[self.row_index])
        update_strided(options, self.scalars, rows, self.gradients, self.pool)
        return rows

    def update_as_absent(self, options: Options) -> None:
        update_strided(options, self.scalars, self.state, None, self.pool)

    def write_rows(self, rows: VariableState[Array]) -> None:
        for array, values in zip(self.state.tensors(), rows.tensors()):
            array[self.row_index] = values
