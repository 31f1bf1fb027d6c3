"""Dense gradients on the CPU: contiguous variables in one job, and others through a small buffer."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfadam import _coefficients
from tfadam._clock import Clock
from tfadam._cpu import loops
from tfadam._cpu.job import CHUNK_SIZE, Job, Kernel, address, new_segments
from tfadam._cpu.threads import ThreadPool
from tfadam._rule import Coefficients, Number, Options, VariableState
from tfadam._settings import Settings
from tfadam._state import Array, DType


@functools.cache
def dtype_name(dtype: DType) -> str:
    return dtype.name  # NumPy takes microseconds to spell it


def as_reals(array: Array) -> Array:
    """Returns a view in which each complex number is a pair of reals."""
    return array[..., np.newaxis].view(array.real.dtype) if array.dtype.kind == "c" else array


class _Prepared(NamedTuple):
    """What stays the same from step to step, as long as the settings do."""

    settings: Settings
    kernel: Kernel
    uncorrected: Coefficients
    scales_gradient: bool


class ContiguousBatch:
    """Variables whose weights, moments and gradient each fill a block of memory, in the same order.

    It holds addresses only. Its owner keeps the arrays alive, and may use it for many steps.
    """

    def __init__(
        self,
        dtype: str,
        gradient_dtype: str,
        lengths: Sequence[int],
        addresses: Sequence[VariableState[int]],
        pool: ThreadPool,
    ) -> None:
        self._dtype = dtype
        self._gradient_dtype = gradient_dtype
        self._pool = pool
        self._scalar_math = _coefficients.host_math(dtype)
        self._prepared: _Prepared | None = None
        segments = new_segments(
            len(lengths),
            length=lengths,
            w=[state.w for state in addresses],
            m=[state.m for state in addresses],
            v=[state.v for state in addresses],
            vhat=[state.vhat or 0 for state in addresses],
        )
        self._job = Job(segments)
        self._all_segments = segments

    def set_gradients(self, addresses: Sequence[int] | Array) -> None:
        self._job.segments["gradient"] = addresses

    def take_only(self, is_taken: Sequence[bool]) -> None:
        """Leaves the other variables out of the next steps."""
        self._job.set_segments(self._all_segments.compress(is_taken))

    def sums_of_squares(self, settings: Settings) -> Array:
        return _sums_of_squares(self._gradient_dtype, self._job.segments, settings, self._pool)

    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None:
        self._job.run(self._fill_in(settings, clock, scale), self._pool)

    def native_call(self, settings: Settings, clock: Clock, scale: Number) -> Callable[[], object] | None:
        """Returns what `apply` would do as a call that runs no Python code, if there is one. It writes no weight."""
        return self._job.native_call(self._fill_in(settings, clock, scale), self._pool)

    def _fill_in(self, settings: Settings, clock: Clock, scale: Number) -> Kernel:
        prepared = self._prepared
        if prepared is None or prepared.settings is not settings:
            prepared = self._prepare(settings)
        if prepared.scales_gradient:
            self._job.segments["scale"] = scale
        self._job.set_step_size(
            _coefficients.corrected_step_size(settings, self._scalar_math, prepared.uncorrected, clock)
        )
        return prepared.kernel

    def _prepare(self, settings: Settings) -> _Prepared:
        options = settings.options()
        self._prepared = _Prepared(
            settings=settings,
            kernel=loops.update(self._dtype, self._gradient_dtype, options),
            uncorrected=_coefficients.uncorrected_coefficients(settings, self._scalar_math),
            scales_gradient=options.scales_gradient,
        )
        self._job.set_coefficients(self._prepared.uncorrected)
        return self._prepared


class StridedVariable(NamedTuple):
    """One variable with any strides."""

    state: VariableState[Array]
    gradient: Array
    pool: ThreadPool

    def sums_of_squares(self, settings: Settings) -> Array:
        return strided_sum_of_squares(self.gradient, settings, self.pool)

    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None:
        state = self.state.map(as_reals)
        scalars = _coefficients.coefficients(settings, _coefficients.host_math(dtype_name(state.w.dtype)), clock)
        update_strided(settings.options(), scalars, state, as_reals(self.gradient), self.pool, scale)


def update_strided(
    options: Options,
    scalars: Coefficients,
    state: VariableState[Array],
    gradient: Array | None,
    pool: ThreadPool,
    scale: Number = 1.0,
) -> None:
    dtype = dtype_name(state.w.dtype)
    kernel = loops.update(dtype, dtype if gradient is None else dtype_name(gradient.dtype), options)
    written = {name: array for name, array in state._asdict().items() if array is not None}
    for segment in _contiguous_pieces(written, read={} if gradient is None else {"gradient": gradient}):
        segment["scale"] = scale
        job = Job(segment)
        job.set_coefficients(scalars)
        job.run(kernel, pool)


def strided_sum_of_squares(gradient: Array, settings: Settings, pool: ThreadPool) -> Array:
    gradient = as_reals(gradient)
    total = np.zeros(1)
    for segment in _contiguous_pieces(written={}, read={"gradient": gradient}):
        total += _sums_of_squares(dtype_name(gradient.dtype), segment, settings, pool)
    return total


def _contiguous_pieces(written: dict[str, Array], read: dict[str, Array]) -> Iterator[Array]:
    """Yields one segment after another over arrays of one shape, which are keyed by their field of the segment.

    Where an array is not contiguous, NumPy copies a piece of it to a buffer, and back if it is written.
    """
    arrays = written | read
    with np.nditer(
        [array.view(f"u{array.itemsize}") for array in arrays.values()],  # NumPy cannot buffer bfloat16
        flags=["external_loop", "buffered", "grow_inner", "zerosize_ok"],
        op_flags=[["readwrite" if field in written else "readonly", "contig"] for field in arrays],  # type: ignore[misc]
        buffersize=CHUNK_SIZE,
    ) as iterator:
        for _ in iterator:
            pieces = {field: iterator[position] for position, field in enumerate(arrays)}
            addresses = {field: address(piece) for field, piece in pieces.items()}
            yield new_segments(1, length=len(iterator[0]), **addresses)


def _sums_of_squares(dtype: str, segments: Array, settings: Settings, pool: ThreadPool) -> Array:
    """Returns the sum of squares of each segment's gradient, after clipvalue."""
    chunk_counts = loops.most_chunks(segments["length"])
    first_chunks = np.cumsum(chunk_counts) - chunk_counts
    chunk_sums = np.zeros(chunk_counts.sum())
    segments["sums"] = address(chunk_sums) + first_chunks * chunk_sums.itemsize
    job = Job(segments)
    job.set_coefficients(Coefficients(clipvalue=settings.clipvalue or 0.0))
    job.run(loops.sum_squares(dtype, Options(clips_by_value=settings.clipvalue is not None)), pool)
    return np.add.reduceat(chunk_sums, first_chunks)
