"""The CPU kernels: Numba compiles the rule into one loop for each dtype and form, on first use.

A kernel is a C function of one *job*, which is a buffer of 8-byte words:

    job    = cursor, number of blocks, blocks
    block  = number of runs, the coefficients as float64, columns
    column = one word for each run

A *run* is a stretch of consecutive elements. Column 0 holds its length; the others hold addresses
or a scale. Threads claim the job's elements a chunk at a time, by advancing the cursor.
"""

import ctypes
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from tfadam import _rule
from tfadam._kernels import intrinsics
from tfadam._kernels.intrinsics import TENSORFLOW_MODE, fetch_add, swap_float_mode, word
from tfadam._rule import Coefficients, Form, Number, Ops

CHUNK = 1 << 15
_BLOCK_HEADER = 1 + len(Coefficients._fields)

_inline = register_jitable(forceinline=True, error_model="numpy")
for _function in (_rule.update, _rule.average, _rule.decayed, _rule.clip, _rule.unguarded):
    _inline(_function)


@_inline
def _maximum(a: Number, b: Number) -> Number:
    return a if (a > b) | (a != a) else b


@_inline
def _minimum(a: Number, b: Number) -> Number:
    return a if (a < b) | (a != a) else b


_load64, _store64 = intrinsics.accessors("float64")


@_inline
def _ops() -> Ops:
    return Ops(np.sqrt, _rule.unguarded, _maximum, _minimum)  # without fastmath, LLVM neither fuses nor regroups


@_inline
def _coefficients(block: int, cast: Any) -> Coefficients:
    return Coefficients(
        cast(_load64(block, 1)), cast(_load64(block, 2)), cast(_load64(block, 3)),
        cast(_load64(block, 4)), cast(_load64(block, 5)), cast(_load64(block, 6)),
        cast(_load64(block, 7)), cast(_load64(block, 8)), cast(_load64(block, 9)),
    )  # fmt: skip


@functools.cache
def update(dtype: str, gradient_dtype: str, form: Form, absent: Form | None = None) -> Any:
    """Columns: length, w, m, v, vhat, gradient, scale. A run with no gradient takes the `absent` form."""
    number = intrinsics.arithmetic_type(dtype)
    load_weight, store_weight = intrinsics.accessors(dtype)
    load_gradient, _ = intrinsics.accessors(gradient_dtype)
    load, store = intrinsics.accessors(str(number))

    def loop_for(form: Form) -> Any:
        @_inline
        def loop(block: int, row: int, runs: int, start: int, stop: int) -> None:
            k, ops, scale = _coefficients(block, number), _ops(), number(_load64(row, 6 * runs))
            ws, ms, vs = word(row, runs), word(row, 2 * runs), word(row, 3 * runs)
            vhats, gs = word(row, 4 * runs), word(row, 5 * runs)
            for i in range(start, stop):
                g = _rule.clip(form, k, ops, load_gradient(gs, i), scale) if form.present else scale
                vhat = load(vhats, i) if form.amsgrad else scale
                w, m, v, vhat = _rule.update(form, k, ops, load_weight(ws, i), load(ms, i), load(vs, i), vhat, g)
                store(ms, i, m)
                store(vs, i, v)
                if form.amsgrad:
                    store(vhats, i, vhat)
                store_weight(ws, i, w)

        return loop

    present_loop = loop_for(form)
    if absent is None:
        return _kernel(present_loop, 7, "update", dtype, gradient_dtype, form)
    absent_loop = loop_for(absent)

    @_inline
    def either_loop(block: int, row: int, runs: int, start: int, stop: int) -> None:
        if word(row, 5 * runs):
            present_loop(block, row, runs, start, stop)
        else:
            absent_loop(block, row, runs, start, stop)

    return _kernel(either_loop, 7, "update", dtype, gradient_dtype, form, absent)


@functools.cache
def accumulate(dtype: str, form: Form) -> Any:
    """Columns: length, total, slice, scale. On one thread it adds the slices in their order."""
    number = intrinsics.arithmetic_type(dtype)
    load_slice, _ = intrinsics.accessors(dtype)
    load, store = intrinsics.accessors(str(number))

    @_inline
    def loop(block: int, row: int, runs: int, start: int, stop: int) -> None:
        k, ops, scale = _coefficients(block, number), _ops(), number(_load64(row, 3 * runs))
        totals, slices = word(row, runs), word(row, 2 * runs)
        for i in range(start, stop):
            store(totals, i, load(totals, i) + _rule.clip(form, k, ops, load_slice(slices, i), scale))

    return _kernel(loop, 4, "accumulate", dtype, form)


@functools.cache
def squares(dtype: str, form: Form) -> Any:
    """Columns: length, gradient, results. Each chunk gets a float64 of its own, whoever sums it."""
    number = intrinsics.arithmetic_type(dtype)
    load_gradient, _ = intrinsics.accessors(dtype)

    @register_jitable(fastmath={"reassoc", "contract"})
    def loop(block: int, row: int, runs: int, start: int, stop: int) -> None:
        k, ops, gs, total = _coefficients(block, number), _ops(), word(row, runs), 0.0
        for i in range(start, stop):
            g = np.float64(_rule.clip(form, k, ops, load_gradient(gs, i), k.limit))
            total += g * g
        _store64(word(row, 2 * runs), (start + CHUNK - 1) // CHUNK, total)

    return _kernel(loop, 3, "squares", dtype, form)


def _kernel(loop: Callable[..., None], columns: int, *identity: object) -> Any:
    # `loop` goes in as a global: Numba would put a closure's pickle, which varies, in its cache key.
    kernel = FunctionType(_walk.__code__, globals() | {"_loop": loop, "_COLUMNS": columns})
    # Numba files code under the function's name, and would not notice a change to the rule.
    digest = hashlib.sha256(repr(identity).encode() + _sources()).hexdigest()
    kernel.__qualname__ = f"{identity[0]}_{digest[:16]}"
    try:
        compiled = numba.cfunc("void(int64)", cache=True)(kernel)
    except (RuntimeError, OSError):  # there is nowhere to write the cache
        compiled = numba.cfunc("void(int64)")(kernel)
    function: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)
    function.owner = compiled
    return function


@functools.cache
def _sources() -> bytes:
    return b"".join(Path(str(path)).read_bytes() for path in (_rule.__file__, intrinsics.__file__))


_loop: Callable[..., None]
_COLUMNS: int


def _walk(job: int) -> None:
    callers_mode = swap_float_mode(TENSORFLOW_MODE)
    chunk = fetch_add(job, CHUNK)
    block, first = job + 16, 0
    for _ in range(word(job, 1)):
        runs = word(block, 0)
        for run in range(runs):
            row = block + 8 * (_BLOCK_HEADER + run)
            end = first + word(row, 0)
            while chunk < end:
                _loop(block, row, runs, max(chunk, first) - first, min(chunk + CHUNK, end) - first)  # noqa: F821
                if chunk + CHUNK > end:
                    break
                chunk = fetch_add(job, CHUNK)
            first = end
        block += 8 * (_BLOCK_HEADER + _COLUMNS * runs)  # noqa: F821
    swap_float_mode(callers_mode)
