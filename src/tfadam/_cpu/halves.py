"""LLVM code that converts between float32 and the bits of the two 16-bit floats. It rounds to the nearest even."""

from llvmlite import ir
from numba.core.base import BaseContext

_INT16 = ir.IntType(16)
_INT32 = ir.IntType(32)
_FLOAT = ir.FloatType()

_DROPPED_BITS = _INT32(13)  # of float32's mantissa, in float16
_EXPONENT_SHIFT = (127 - 15) << 23  # the difference of the two biases, in float32's bits
_INFINITY = _INT32(0x7F800000)
_FLOAT16_INFINITY = _INT32(0x7C00)


def widen_bfloat16(context: BaseContext, builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.zext(bits, _INT32), _INT32(16)), _FLOAT)


def round_to_bfloat16(context: BaseContext, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    rounded = _shift_and_round(builder, builder.bitcast(value, _INT32), 16)
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, _INT32(0x7FC0), rounded), _INT16)


def _shift_and_round(builder: ir.IRBuilder, bits: ir.Value, count: int) -> ir.Value:
    is_odd = builder.and_(builder.lshr(bits, _INT32(count)), _INT32(1))
    just_under_half = _INT32((1 << (count - 1)) - 1)
    return builder.lshr(builder.add(bits, builder.add(is_odd, just_under_half)), _INT32(count))


def _has_float16_instructions(context: BaseContext) -> bool:
    """Returns whether the processor converts float16 itself.

    Without them LLVM calls a library that Numba does not link, and the process aborts.
    """
    triple, _cpu, features = context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features


def widen_float16(context: BaseContext, builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    if _has_float16_instructions(context):
        return builder.fpext(builder.bitcast(bits, ir.HalfType()), _FLOAT)
    wide = builder.zext(bits, _INT32)
    magnitude = builder.and_(wide, _INT32(0x7FFF))
    shifted = builder.shl(magnitude, _DROPPED_BITS)
    normal = builder.add(shifted, _INT32(_EXPONENT_SHIFT))
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, _FLOAT), _FLOAT(2.0**-24)), _INT32)
    finite = builder.select(builder.icmp_unsigned("<", magnitude, _INT32(0x400)), subnormal, normal)
    is_finite = builder.icmp_unsigned("<", magnitude, _FLOAT16_INFINITY)
    unsigned = builder.select(is_finite, finite, builder.or_(shifted, _INFINITY))
    sign = builder.shl(builder.and_(wide, _INT32(0x8000)), _INT32(16))
    return builder.bitcast(builder.or_(unsigned, sign), _FLOAT)


def round_to_float16(context: BaseContext, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    if _has_float16_instructions(context):
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), _INT16)
    bits = builder.bitcast(value, _INT32)
    magnitude = builder.and_(bits, _INT32(0x7FFFFFFF))
    normal = _shift_and_round(builder, builder.sub(magnitude, _INT32(_EXPONENT_SHIFT)), _DROPPED_BITS.constant)
    # Beside 0.5, float32 has the spacing of float16's subnormals, so the addition does the rounding.
    beside_half = builder.fadd(builder.bitcast(magnitude, _FLOAT), _FLOAT(0.5))
    subnormal = builder.sub(builder.bitcast(beside_half, _INT32), _INT32(0x3F000000))
    is_subnormal = builder.icmp_unsigned("<", magnitude, _INT32(0x38800000))  # 2 ** -14
    is_in_range = builder.icmp_unsigned("<", magnitude, _INT32(0x47800000))  # 2 ** 16
    beyond = builder.select(builder.icmp_unsigned(">", magnitude, _INFINITY), _INT32(0x7E00), _FLOAT16_INFINITY)
    unsigned = builder.select(is_in_range, builder.select(is_subnormal, subnormal, normal), beyond)
    sign = builder.and_(builder.lshr(bits, _INT32(16)), _INT32(0x8000))
    return builder.trunc(builder.or_(unsigned, sign), _INT16)
