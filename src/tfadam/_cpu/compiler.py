"""From a loop over part of one segment to a kernel that works through a whole job, compiled and cached."""

import ctypes
import functools
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import TypeAlias

import numba
from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

from tfadam import _rule
from tfadam._cpu.intrinsics import TENSORFLOW_MODE, claim_chunk, header_at, prefetch, segment_at, swap_float_mode
from tfadam._cpu.job import CHUNK_SIZE, Kernel

# It takes the address of the job's header, a segment, and the start and stop of the elements to do in that segment.
Loop: TypeAlias = Callable[[int, types.Record, int, int], None]

_SIGNATURE = "void(int64)"
_SEGMENTS_AHEAD = 4
_PREFETCHED_BYTES = 256
_CACHE_LINE = 64
_RAISED_BY_A_DAMAGED_CACHE = (EOFError, pickle.UnpicklingError, ValueError, LookupError, AttributeError, TypeError)

_loop: Loop  # each kernel has its own
_in_use: list[CFunc] = []  # machine code lives only as long as its Python object


def _work_through(job: int) -> None:
    """Runs the loop on every chunk that this thread can claim. A chunk may span several segments."""
    callers_mode = swap_float_mode(TENSORFLOW_MODE)
    header = header_at(job, 0)
    chunk_start = claim_chunk(job)
    segment_start = 0
    for index in range(header.segment_count):
        segment = segment_at(header.segments, index)
        segment_end = segment_start + segment.length
        while chunk_start < segment_end:
            chunk_end = chunk_start + CHUNK_SIZE
            start = max(chunk_start, segment_start) - segment_start
            stop = min(chunk_end, segment_end) - segment_start
            if index + _SEGMENTS_AHEAD < header.segment_count:  # the processor cannot foresee a table's rows
                later = segment_at(header.segments, index + _SEGMENTS_AHEAD)
                for offset in range(0, min(4 * later.length, _PREFETCHED_BYTES) if later.w else 0, _CACHE_LINE):
                    prefetch(later.w + offset)
                    prefetch(later.m + offset)
                    prefetch(later.v + offset)
            _loop(job, segment, start, stop)  # noqa: F821
            if chunk_end > segment_end:
                break
            chunk_start = claim_chunk(job)
        segment_start = segment_end
    swap_float_mode(callers_mode)


def compile_kernel(loop: Loop, name: str, specialised_for: object) -> Kernel:
    """Compiles a loop into a kernel.

    `specialised_for` is all that the loop closes over. It tells kernels of one name apart in the cache.
    """
    # The loop goes in as a global: Numba would put a closure's pickle, which varies, in its cache key.
    function = FunctionType(_work_through.__code__, globals() | {"_loop": loop})
    # Numba files code under the function's name, and would not notice a change to the functions that it calls.
    digest = hashlib.sha256(repr(specialised_for).encode() + _source_code()).hexdigest()
    function.__qualname__ = f"{name}_{digest[:16]}"
    # Cached kernels are linked by name, so loops that two processes compiled could take each other's place.
    loop.__qualname__ = f"{function.__qualname__}_loop"
    compiled = _compiled(function)
    _in_use.append(compiled)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)


def _compiled(function: FunctionType) -> CFunc:
    try:
        try:
            return numba.cfunc(_SIGNATURE, cache=True)(function)
        except _RAISED_BY_A_DAMAGED_CACHE:
            FunctionCache(function).flush()
            return numba.cfunc(_SIGNATURE, cache=True)(function)
    except (RuntimeError, OSError):  # there is nowhere to write the cache
        return numba.cfunc(_SIGNATURE)(function)


@functools.cache
def _source_code() -> bytes:
    files = [Path(_rule.__file__), *sorted(Path(__file__).parent.glob("*.py"))]
    return b"".join(file.read_bytes() for file in files)
