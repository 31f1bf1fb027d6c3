"""What the loops need and Numba lacks: raw memory, 16-bit floats, an atomic, the flush mode."""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_HAS_MXCSR = platform.machine().lower() in ("x86_64", "amd64")
_BYTE, _INT16, _INT32, _INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_STORED = {
    "float64": ir.DoubleType(),
    "float32": ir.FloatType(),
    "float16": ir.HalfType(),
    "bfloat16": _INT16,
}

# Round to nearest, no traps, subnormal inputs and results read as zero: as in TensorFlow's kernels.
TENSORFLOW_MODE = 0x9FC0


def arithmetic_type(dtype: str) -> Any:
    return types.float64 if dtype == "float64" else types.float32


def accessors(dtype: str) -> tuple[Any, Any]:
    """`load(address, i)` and `store(address, i, x)` for an array of `dtype`, widened to compute with."""
    stored, number = _STORED[dtype], arithmetic_type(dtype)

    def element(builder: Any, address: Any, index: Any) -> Any:
        return builder.gep(builder.inttoptr(address, stored.as_pointer()), [index], inbounds=True)

    def emit_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(element(builder, *args), align=1)
        if dtype == "float16":
            return builder.fpext(value, ir.FloatType())
        if dtype == "bfloat16":
            return builder.bitcast(builder.shl(builder.zext(value, _INT32), _INT32(16)), ir.FloatType())
        return value

    def emit_store(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, index, value = args
        if dtype == "float16":
            value = builder.fptrunc(value, stored)
        if dtype == "bfloat16":
            value = _round_to_bfloat16(builder, value)
        builder.store(value, element(builder, address, index), align=1)
        return context.get_dummy_value()

    @intrinsic
    def load(typing_context: Any, address: Any, index: Any) -> Any:
        return number(types.int64, types.int64), emit_load

    @intrinsic
    def store(typing_context: Any, address: Any, index: Any, value: Any) -> Any:
        return types.none(types.int64, types.int64, number), emit_store

    return load, store


def _round_to_bfloat16(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(value, _INT32)
    is_odd = builder.and_(builder.lshr(bits, _INT32(16)), _INT32(1))
    nearest_even = builder.lshr(builder.add(bits, builder.add(is_odd, _INT32(0x7FFF))), _INT32(16))
    is_nan = builder.fcmp_unordered("uno", value, value)
    return builder.trunc(builder.select(is_nan, _INT32(0x7FC0), nearest_even), _INT16)


@intrinsic
def word(typing_context: Any, address: Any, index: Any) -> Any:
    """Element `index` of the int64 array at `address`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(args[0], _INT64.as_pointer()), [args[1]]))

    return types.int64(types.int64, types.int64), emit


@intrinsic
def fetch_add(typing_context: Any, address: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], _INT64.as_pointer()), args[1], "monotonic")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def swap_float_mode(typing_context: Any, mode: Any) -> Any:
    """Set this thread's floating-point mode and return the old one. Off x86-64, do nothing."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not _HAS_MXCSR:
            return args[0]
        old, new = cgutils.alloca_once(builder, _INT32), cgutils.alloca_once_value(builder, args[0])
        takes_pointer = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer()])
        for name, cell in (("llvm.x86.sse.stmxcsr", old), ("llvm.x86.sse.ldmxcsr", new)):
            function = cgutils.get_or_insert_function(builder.module, takes_pointer, name)
            builder.call(function, [builder.bitcast(cell, _BYTE.as_pointer())])
        return builder.load(old)

    return types.int32(types.int32), emit
