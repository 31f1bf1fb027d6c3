"""The loops. Numba compiles the rule into one for each dtype and set of options, on first use."""

import functools

import numpy as np
from numba import types
from numba.extending import register_jitable

from tfadam import _rule
from tfadam._cpu import intrinsics
from tfadam._cpu.compiler import Loop, compile_kernel
from tfadam._cpu.job import CHUNK_SIZE, Kernel
from tfadam._rule import Number, Ops, Options, VariableState
from tfadam._state import Array

_inlined = register_jitable(forceinline=True, error_model="numpy")
for _function in (_rule.update, _rule.moving_average, _rule.decayed, _rule.clip, _rule.unguarded):
    _inlined(_function)


@_inlined
def _maximum(a: Number, b: Number) -> Number:
    return a if (a > b) | (a != a) else b  # a NaN on either side wins


@_inlined
def _minimum(a: Number, b: Number) -> Number:
    return a if (a < b) | (a != a) else b


@_inlined
def _ops() -> Ops:
    # Without fastmath, LLVM neither fuses nor regroups, so products need no guard.
    return Ops(sqrt=np.sqrt, guard=_rule.unguarded, maximum=_maximum, minimum=_minimum)


def _update_loop(dtype: str, gradient_dtype: str, options: Options) -> Loop:
    number = intrinsics.arithmetic_type(dtype)
    load_coefficients = intrinsics.coefficients_loader(dtype)
    load_gradient = intrinsics.loader(gradient_dtype)
    load_weight, store_weight = intrinsics.loader(dtype), intrinsics.storer(dtype)
    load_moment, store_moment = intrinsics.loader(number.name), intrinsics.storer(number.name)

    @_inlined
    def loop(job: int, segment: types.Record, start: int, stop: int) -> None:
        scalars = load_coefficients(job)
        scale = number(segment.scale)
        unused = number(0)
        # Read once, since the compiler cannot know that the stores below leave the segment alone.
        w, m, v, vhat, gradient = segment.w, segment.m, segment.v, segment.vhat, segment.gradient
        for i in range(start, stop):
            g = (
                _rule.clip(options, scalars, _ops(), load_gradient(gradient, i), scale)
                if options.has_gradient
                else unused
            )
            old = VariableState(
                w=load_weight(w, i),
                m=load_moment(m, i),
                v=load_moment(v, i),
                vhat=load_moment(vhat, i) if options.amsgrad else unused,
            )
            new = _rule.update(options, scalars, _ops(), old, g)
            store_moment(m, i, new.m)
            store_moment(v, i, new.v)
            if options.amsgrad:
                store_moment(vhat, i, new.vhat)
            store_weight(w, i, new.w)

    return loop


@functools.cache
def update(dtype: str, gradient_dtype: str, options: Options, absent: Options | None = None) -> Kernel:
    """Updates w, m, v and vhat. If `absent` is given, segments with no gradient take those options."""
    with_gradient = _update_loop(dtype, gradient_dtype, options)
    if absent is None:
        return compile_kernel(with_gradient, "update", specialised_for=(dtype, gradient_dtype, options))
    without_gradient = _update_loop(dtype, gradient_dtype, absent)

    @_inlined
    def loop(job: int, segment: types.Record, start: int, stop: int) -> None:
        if segment.gradient:
            with_gradient(job, segment, start, stop)
        else:
            without_gradient(job, segment, start, stop)

    return compile_kernel(loop, "update", specialised_for=(dtype, gradient_dtype, options, absent))


@functools.cache
def add_slices(dtype: str, options: Options) -> Kernel:
    """Clips each gradient and adds it to its `sums`, element by element."""
    number = intrinsics.arithmetic_type(dtype)
    load_coefficients = intrinsics.coefficients_loader(dtype)
    load_gradient = intrinsics.loader(dtype)
    load_sum, store_sum = intrinsics.loader(number.name), intrinsics.storer(number.name)

    @_inlined
    def loop(job: int, segment: types.Record, start: int, stop: int) -> None:
        scalars = load_coefficients(job)
        scale = number(segment.scale)
        sums, gradient = segment.sums, segment.gradient
        for i in range(start, stop):
            g = _rule.clip(options, scalars, _ops(), load_gradient(gradient, i), scale)
            store_sum(sums, i, load_sum(sums, i) + g)

    return compile_kernel(loop, "add_slices", specialised_for=(dtype, options))


@functools.cache
def sum_squares(dtype: str, options: Options) -> Kernel:
    """Gives each chunk of a segment a float64 of its own in `sums`, so the total does not depend on the threads."""
    load_coefficients = intrinsics.coefficients_loader(dtype)
    load_gradient = intrinsics.loader(dtype)
    store_sum = intrinsics.storer("float64")

    @register_jitable(fastmath={"reassoc", "contract"})
    def loop(job: int, segment: types.Record, start: int, stop: int) -> None:
        scalars = load_coefficients(job)
        gradient = segment.gradient
        total = 0.0
        for i in range(start, stop):
            g = np.float64(_rule.clip(options, scalars, _ops(), load_gradient(gradient, i), np.float32(1)))
            total += g * g
        chunk_number = (start + CHUNK_SIZE - 1) // CHUNK_SIZE  # rounded up: a segment can begin inside a chunk
        store_sum(segment.sums, chunk_number, total)

    return compile_kernel(loop, "sum_squares", specialised_for=(dtype, options))


def most_chunks(lengths: Array) -> Array:
    """Returns how many sums `sum_squares` may write for each segment, which can begin and end inside a chunk."""
    return lengths // CHUNK_SIZE + 2
