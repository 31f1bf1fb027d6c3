"""Sparse gradients on the CPU."""

import math
from typing import NamedTuple

import numpy as np

from tfadam import _coefficients, _sparse
from tfadam._clock import Clock
from tfadam._cpu import loops
from tfadam._cpu.dense import as_reals, dtype_name, strided_sum_of_squares, update_strided
from tfadam._cpu.job import Job, address, new_segments
from tfadam._cpu.threads import ThreadPool
from tfadam._rule import Coefficients, Number, Options, VariableState
from tfadam._settings import Settings
from tfadam._state import Array, moment_dtype


class _RowGradients(NamedTuple):
    rows: Array  # distinct and ascending
    gradients: Array


class SparseVariable(NamedTuple):
    """One variable, and slices of its gradient."""

    state: VariableState[Array]
    values: Array
    indices: Array  # of shape (sparse axes, slices): the sparse axes are the variable's leading ones
    pool: ThreadPool

    def sums_of_squares(self, settings: Settings) -> Array:
        return strided_sum_of_squares(self.values, settings, self.pool)

    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None:
        state = self.state.map(as_reals)
        dtype = dtype_name(state.w.dtype)
        scalars = _coefficients.coefficients(settings, _coefficients.host_math(dtype), clock, sparse=True)
        sparse_shape = state.w.shape[: len(self.indices)]
        row_of_each_slice = np.ravel_multi_index(tuple(self.indices), sparse_shape)
        summed = _sum_duplicates(settings.options(), scalars, as_reals(self.values), row_of_each_slice, scale)

        if not all(array.flags.c_contiguous for array in state.tensors()):
            index = np.unravel_index(summed.rows, sparse_shape)
            _sparse.update_table(_StridedTable(state, index, summed.gradients, scalars, self.pool), settings)
            return
        absent = settings.absent_row_options()
        job = Job(_table_segments(state, summed, with_gaps=absent is not None))
        job.set_coefficients(scalars)
        gradient_dtype = dtype_name(summed.gradients.dtype)
        job.run(loops.update(dtype, gradient_dtype, _sparse.present_row_options(settings), absent), self.pool)


def _sum_duplicates(
    options: Options, scalars: Coefficients, slices: Array, row_of_each_slice: Array, scale: Number
) -> _RowGradients:
    """Each row's clipped slices, added up from zero and from left to right, as TensorFlow adds them."""
    slices = np.ascontiguousarray(slices)
    rows, position_in_rows = np.unique(row_of_each_slice, return_inverse=True)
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


def _table_segments(state: VariableState[Array], summed: _RowGradients, with_gaps: bool) -> Array:
    """One pass over a contiguous table: a segment for each row of the gradient, and perhaps for each gap."""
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


class _StridedTable(NamedTuple):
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
