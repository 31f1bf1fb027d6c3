"""Dense updates of many tensors in one Triton kernel: the only second copy of the rule.

Every operation is IEEE-rounded and unfused, and subnormals are flushed by hand, as an x86 CPU
flushes them for TensorFlow. Keep the order of operations that of `_rule.update`.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from tfadam._rule import Average, Coefficients, Decay

BLOCK_SIZE = 1024
COMPILER_OPTIONS = {"enable_fp_fusion": False, "num_warps": 4}

# The kernel's table has one such row for each variable. The last five fields are addresses.
_FIELDS = ("first_block", "length", "w", "m", "v", "vhat", "gradient")
ROW = np.dtype([(field, np.int64) for field in _FIELDS])


class Specialisation(NamedTuple):
    """All that is fixed when the kernel is compiled, but for the dtypes. Triton's hooks write it as JSON."""

    is_aligned: bool  # every address is a multiple of 16, which allows 128-bit loads and stores
    search_depth: int  # how many bisections find a row in the table
    # These are the fields of `Options` that the kernel knows.
    average: Average
    decay: Decay
    nesterov: bool
    amsgrad: bool
    clips_by_value: bool
    scales_gradient: bool


def _column(field: str) -> tl.constexpr:
    return tl.constexpr(_FIELDS.index(field))


def _position(coefficient: str) -> tl.constexpr:
    return tl.constexpr(Coefficients._fields.index(coefficient))


# A kernel can read only those globals that are marked as constants.
_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_ROW_LENGTH = tl.constexpr(len(_FIELDS))
_FIRST_BLOCK = _column("first_block")
_LENGTH = _column("length")
_W = _column("w")
_M = _column("m")
_V = _column("v")
_VHAT = _column("vhat")
_GRADIENT = _column("gradient")
_STEP_SIZE = _position("step_size")
_BETA1 = _position("beta1")
_BETA2 = _position("beta2")
_ONE_MINUS_BETA1 = _position("one_minus_beta1")
_ONE_MINUS_BETA2 = _position("one_minus_beta2")
_EPSILON = _position("epsilon")
_WEIGHT_DECAY = _position("weight_decay")
_DECAY_SCALE = _position("decay_scale")
_CLIPVALUE = _position("clipvalue")
_ADD_GAP = tl.constexpr(Average.ADD_GAP)
_BEFORE_STEP = tl.constexpr(Decay.BEFORE_STEP)
_IN_UPDATE = tl.constexpr(Decay.IN_UPDATE)
_AFTER_STEP = tl.constexpr(Decay.AFTER_STEP)


@triton.jit
def _flush(x, quadrupled):
    """Returns zero for a subnormal.

    `quadrupled` is 4x rounded at full precision, which is what decides at the very threshold.
    """
    four_smallest_normals: tl.constexpr = 2.0**-1020 if x.dtype == tl.float64 else 2.0**-124
    return tl.where(tl.abs(quadrupled) < tl.full((), four_smallest_normals, x.dtype), x * 0, x)


@triton.jit
def _add(a, b):
    return _flush(a + b, (a + b) * 4)


@triton.jit
def _subtract(a, b):
    return _flush(a - b, (a - b) * 4)


@triton.jit
def _multiply(a, b):
    return _flush(a * b, (a * 4) * b)


@triton.jit
def _divide(a, b):
    return _flush(_quotient(a, b), _quotient(a * 4, b))


@triton.jit
def _quotient(a, b):
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)  # in float64 the plain forms are IEEE's


@triton.jit
def _sqrt(x):
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def _moving_average(old, new, beta, one_minus_beta, FIXED: tl.constexpr):
    if FIXED.average == _ADD_GAP:
        result = _add(old, _multiply(_subtract(new, old), one_minus_beta))
    else:
        result = _add(_multiply(old, beta), _multiply(new, one_minus_beta))
    return result


@triton.jit
def _decayed(w, scalars):
    return _subtract(w, _multiply(_multiply(w, tl.load(scalars + _WEIGHT_DECAY)), tl.load(scalars + _DECAY_SCALE)))


@triton.jit
def _pointer(table_cell, ELEMENT: tl.constexpr, FIXED: tl.constexpr):
    pointer = tl.load(table_cell).to(tl.pointer_type(ELEMENT))
    if FIXED.is_aligned:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _load(pointers, mask):
    x = tl.load(pointers, mask)
    if x.dtype == tl.uint16:  # bfloat16
        x = (x.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        x = x.to(tl.float32)
    return _flush(x, x * 4)


@triton.jit
def _store(pointers, x, mask):
    if pointers.dtype.element_ty == tl.uint16:  # bfloat16, rounded to the nearest even
        bits = x.to(tl.uint32, bitcast=True)
        is_odd = (bits >> 16) & 1
        x = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + is_odd) >> 16)
    tl.store(pointers, x.to(pointers.dtype.element_ty), mask)


@triton.jit
def _update_block(row, scalars, scale, offsets, mask, W_TYPE: tl.constexpr, G_TYPE: tl.constexpr, FIXED: tl.constexpr):
    step_size = tl.load(scalars + _STEP_SIZE)
    beta1 = tl.load(scalars + _BETA1)
    one_minus_beta1 = tl.load(scalars + _ONE_MINUS_BETA1)
    w_pointers = _pointer(row + _W, W_TYPE, FIXED) + offsets
    m_pointers = _pointer(row + _M, step_size.dtype, FIXED) + offsets
    v_pointers = _pointer(row + _V, step_size.dtype, FIXED) + offsets
    g = _load(_pointer(row + _GRADIENT, G_TYPE, FIXED) + offsets, mask)
    w = _load(w_pointers, mask)
    m = _load(m_pointers, mask)
    v = _load(v_pointers, mask)

    if FIXED.clips_by_value:
        limit = tl.load(scalars + _CLIPVALUE)
        g = tl.where(g > limit, limit, tl.where(g < -limit, -limit, g))
    if FIXED.scales_gradient:
        g = _multiply(g, tl.load(scale))
    if FIXED.decay == _BEFORE_STEP:
        w = _decayed(w, scalars)

    m = _moving_average(m, g, beta1, one_minus_beta1, FIXED)
    v = _moving_average(v, _multiply(g, g), tl.load(scalars + _BETA2), tl.load(scalars + _ONE_MINUS_BETA2), FIXED)
    _store(m_pointers, m, mask)
    _store(v_pointers, v, mask)
    if FIXED.amsgrad:
        vhat_pointers = _pointer(row + _VHAT, step_size.dtype, FIXED) + offsets
        v = tl.maximum(_load(vhat_pointers, mask), v, propagate_nan=tl.PropagateNan.ALL)
        _store(vhat_pointers, v, mask)

    direction = m
    if FIXED.nesterov:
        direction = _add(_multiply(g, one_minus_beta1), _multiply(m, beta1))
    denominator = _add(_sqrt(v), tl.load(scalars + _EPSILON))
    if FIXED.decay == _IN_UPDATE:
        decay = _multiply(w, tl.load(scalars + _WEIGHT_DECAY))
        w = _subtract(w, _multiply(_add(_divide(direction, denominator), decay), step_size))
    else:
        w = _subtract(w, _divide(_multiply(direction, step_size), denominator))
    if FIXED.decay == _AFTER_STEP:
        w = _decayed(w, scalars)
    _store(w_pointers, w, mask)


@triton.jit(do_not_specialize=["row_count"])
def kernel(table, row_count, scalars, scales, W_TYPE: tl.constexpr, G_TYPE: tl.constexpr, FIXED: tl.constexpr):
    """Updates one block of one variable in each program. `scales` has a factor for each variable's gradient."""
    block = tl.program_id(0)
    variable = 0
    depth: tl.constexpr = FIXED.search_depth
    for level in tl.static_range(depth):
        candidate = tl.minimum(variable + (1 << (depth - 1 - level)), row_count - 1)
        variable = tl.where(tl.load(table + candidate * _ROW_LENGTH + _FIRST_BLOCK) <= block, candidate, variable)
    row = table + variable * _ROW_LENGTH
    start = (block - tl.load(row + _FIRST_BLOCK)) * _BLOCK_SIZE
    length = tl.load(row + _LENGTH)
    offsets = start + tl.arange(0, _BLOCK_SIZE)
    if start + _BLOCK_SIZE <= length:  # without a mask, accesses are vectorised
        _update_block(row, scalars, scales + variable, offsets, None, W_TYPE, G_TYPE, FIXED)
    else:
        _update_block(row, scalars, scales + variable, offsets, offsets < length, W_TYPE, G_TYPE, FIXED)
