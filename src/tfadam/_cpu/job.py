"""A job: the record that Python fills in and a kernel works through. Its fields are stated here only."""

import ctypes
import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tfadam._cpu.threads import ThreadPool
from tfadam._rule import Coefficients
from tfadam._state import Array

# A compiled C function. It takes the address of a job's header, and any number of threads may call it at once.
Kernel: TypeAlias = Callable[[ctypes.c_void_p], None]

# Threads claim this many elements at a time, counting through all segments as if they were one.
CHUNK_SIZE = 1 << 15

# A stretch of consecutive elements, with the address at which it starts in each array.
SEGMENT = np.dtype(
    [
        ("length", np.int64),
        ("w", np.int64),
        ("m", np.int64),
        ("v", np.int64),
        ("vhat", np.int64),
        ("gradient", np.int64),  # 0 for rows that a sparse gradient leaves out
        ("sums", np.int64),  # where the kernels that add something up put it
        ("scale", np.float64),  # the factor for the gradient
    ]
)

HEADER = np.dtype(
    [
        ("next_chunk", np.int64),  # the first element that no thread has claimed
        ("segments", np.int64),  # the address of the first
        ("segment_count", np.int64),
        ("coefficients", np.float64, len(Coefficients._fields)),
    ]
)


def address(array: Array) -> int:
    return array.ctypes.data


def new_segments(count: int, **fields: object) -> Array:
    """Returns `count` segments. Each keyword sets a field, to one value for all segments or to a value for each."""
    segments = np.zeros(count, SEGMENT)
    for name, values in fields.items():
        segments[name] = values
    return segments


class Job:
    """Segments for a kernel. Their addresses and scales may be changed, and the job run again."""

    def __init__(self, segments: Array) -> None:
        self._header = np.zeros((), HEADER)
        self.set_segments(segments)
        # Looking these up at each step would take a tenth of a small step's time.
        self._pointer = self._header.ctypes.data_as(ctypes.c_void_p)
        self._next_chunk = self._header["next_chunk"]
        self._coefficients = self._header["coefficients"]

    def set_coefficients(self, scalars: Coefficients) -> None:
        self._coefficients[:] = scalars

    def set_step_size(self, step_size: float) -> None:
        self._coefficients[_STEP_SIZE] = step_size

    def set_segments(self, segments: Array) -> None:
        self.segments = segments
        self._elements = int(segments["length"].sum())
        self._header["segments"] = address(segments)
        self._header["segment_count"] = len(segments)

    def native_call(self, kernel: Kernel, pool: ThreadPool) -> Callable[[], object] | None:
        """Returns a call that runs the job once with no Python code, unless the pool needs some."""
        self._next_chunk[()] = 0
        if pool.threads_for(self._elements) > 1:
            return pool.native_call(kernel, self._pointer)
        return functools.partial(kernel, self._pointer)

    def run(self, kernel: Kernel, pool: ThreadPool | None) -> None:
        """Runs the job once. Without a pool, this thread takes the segments in their order."""
        self._next_chunk[()] = 0
        threads = pool.threads_for(self._elements) if pool else 1
        if pool and threads > 1:
            pool.run(kernel, self._pointer, threads)
        else:
            kernel(self._pointer)


_STEP_SIZE = Coefficients._fields.index("step_size")
