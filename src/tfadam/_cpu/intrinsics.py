"""What the loops need and Numba lacks: raw memory, an atomic, prefetching, the flush mode.

Numba calls an intrinsic with the types of its arguments. It returns its signature, and a function that emits LLVM code.
"""

import platform
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing.templates import Signature
from numba.extending import intrinsic

from tfadam._cpu import halves, job
from tfadam._rule import Coefficients, Number
from tfadam._state import DType

_Emit = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value]
_Definition = tuple[Signature, _Emit]

_BYTE = ir.IntType(8)
_INT16 = ir.IntType(16)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_FLOAT = ir.FloatType()
_DOUBLE = ir.DoubleType()


def arithmetic_type(dtype: str) -> types.Float:
    return types.float64 if dtype == "float64" else types.float32


def _defined(signature: Signature, emit: Callable[..., ir.Value]) -> _Definition:
    """Returns an intrinsic's definition.

    `emit` takes Numba's context, the builder, and then the intrinsic's own arguments.
    """
    return signature, lambda context, builder, _, arguments: emit(context, builder, *arguments)


def _unchanged(context: BaseContext, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return value


class _Storage(NamedTuple):
    """How a dtype lies in memory, and how it converts to and from the type that is computed with."""

    element: ir.Type
    widen: Callable[[BaseContext, ir.IRBuilder, ir.Value], ir.Value] = _unchanged
    narrow: Callable[[BaseContext, ir.IRBuilder, ir.Value], ir.Value] = _unchanged


_STORAGE = {
    "float64": _Storage(_DOUBLE),
    "float32": _Storage(_FLOAT),
    "float16": _Storage(_INT16, widen=halves.widen_float16, narrow=halves.round_to_float16),
    "bfloat16": _Storage(_INT16, widen=halves.widen_bfloat16, narrow=halves.round_to_bfloat16),
}


def _pointer_to(builder: ir.IRBuilder, element: ir.Type, address: ir.Value, index: ir.Value) -> ir.Value:
    return builder.gep(builder.inttoptr(address, element.as_pointer()), [index], inbounds=True)


def loader(dtype: str) -> Callable[[int, int], Number]:
    """Returns `load(address, index)` for an array of `dtype`."""
    storage = _STORAGE[dtype]

    def emit(context: BaseContext, builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
        stored = builder.load(_pointer_to(builder, storage.element, address, index), align=1)
        return storage.widen(context, builder, stored)

    @intrinsic
    def load(typing_context: object, address: types.Type, index: types.Type) -> _Definition:
        return _defined(arithmetic_type(dtype)(types.int64, types.int64), emit)

    return load


def storer(dtype: str) -> Callable[[int, int, Number], None]:
    """Returns `store(address, index, value)` for an array of `dtype`."""
    storage = _STORAGE[dtype]

    def emit(
        context: BaseContext, builder: ir.IRBuilder, address: ir.Value, index: ir.Value, value: ir.Value
    ) -> ir.Value:
        pointer = _pointer_to(builder, storage.element, address, index)
        builder.store(storage.narrow(context, builder, value), pointer, align=1)
        return context.get_dummy_value()

    @intrinsic
    def store(typing_context: object, address: types.Type, index: types.Type, value: types.Type) -> _Definition:
        return _defined(types.none(types.int64, types.int64, arithmetic_type(dtype)), emit)

    return store


def _record_reader(dtype: DType) -> Callable[[int, int], types.Record]:
    """Returns `read(address, index)` for an array of records. The result has the fields as attributes."""
    record = numba.from_dtype(dtype)

    def emit(context: BaseContext, builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
        start = builder.add(address, builder.mul(index, _INT64(dtype.itemsize)))
        return builder.inttoptr(start, context.get_value_type(record))

    @intrinsic
    def read(typing_context: object, address: types.Type, index: types.Type) -> _Definition:
        return _defined(record(types.int64, types.int64), emit)

    return read


header_at = _record_reader(job.HEADER)
segment_at = _record_reader(job.SEGMENT)


def _field_address(builder: ir.IRBuilder, header: ir.Value, field: str) -> ir.Value:
    return builder.add(header, _INT64(numba.from_dtype(job.HEADER).offset(field)))


def coefficients_loader(dtype: str) -> Callable[[int], Coefficients]:
    """Returns `load(header)`, which gives a job's coefficients in the type that `dtype` is computed with."""
    number = arithmetic_type(dtype)
    count = len(Coefficients._fields)
    result = types.NamedUniTuple(number, count, Coefficients)

    def emit(context: BaseContext, builder: ir.IRBuilder, header: ir.Value) -> ir.Value:
        first = _field_address(builder, header, "coefficients")
        stored = [builder.load(_pointer_to(builder, _DOUBLE, first, _INT64(index))) for index in range(count)]
        return context.make_tuple(builder, result, [context.cast(builder, x, types.float64, number) for x in stored])

    @intrinsic
    def load(typing_context: object, header: types.Type) -> _Definition:
        return _defined(result(types.int64), emit)

    return load


@intrinsic
def claim_chunk(typing_context: object, header: types.Type) -> _Definition:
    """Reserves the job's next chunk for this thread, and returns the number of its first element."""

    def emit(context: BaseContext, builder: ir.IRBuilder, header: ir.Value) -> ir.Value:
        counter = builder.inttoptr(_field_address(builder, header, "next_chunk"), _INT64.as_pointer())
        return builder.atomic_rmw("add", counter, _INT64(job.CHUNK_SIZE), "monotonic")

    return _defined(types.int64(types.int64), emit)


@intrinsic
def prefetch(typing_context: object, address: types.Type) -> _Definition:
    """Starts to bring this address into the cache. One that is not mapped does no harm."""

    def emit(context: BaseContext, builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        kind = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, into_every_level, of_data = _INT32(0), _INT32(3), _INT32(1)
        builder.call(function, [builder.inttoptr(address, _BYTE.as_pointer()), for_reading, into_every_level, of_data])
        return context.get_dummy_value()

    return _defined(types.none(types.int64), emit)


def _swap_mxcsr(context: BaseContext, builder: ir.IRBuilder, mode: ir.Value) -> ir.Value:
    def call(name: str, cell: ir.Value) -> None:
        takes_pointer = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer()])
        function = cgutils.get_or_insert_function(builder.module, takes_pointer, name)
        builder.call(function, [builder.bitcast(cell, _BYTE.as_pointer())])

    old = cgutils.alloca_once(builder, _INT32)
    call("llvm.x86.sse.stmxcsr", old)
    call("llvm.x86.sse.ldmxcsr", cgutils.alloca_once_value(builder, builder.trunc(mode, _INT32)))
    return builder.zext(builder.load(old), _INT64)


def _swap_fpcr(context: BaseContext, builder: ir.IRBuilder, mode: ir.Value) -> ir.Value:
    read = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT64, []), "llvm.aarch64.get.fpcr")
    write = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(ir.VoidType(), [_INT64]), "llvm.aarch64.set.fpcr"
    )
    old = builder.call(read, [])
    builder.call(write, [mode])
    return old


class _ModeRegister(NamedTuple):
    swap: Callable[[BaseContext, ir.IRBuilder, ir.Value], ir.Value]
    tensorflows_mode: int  # round to nearest, no traps, and subnormal inputs and results read as zero


_X86 = _ModeRegister(_swap_mxcsr, tensorflows_mode=0x9FC0)
_ARM = _ModeRegister(_swap_fpcr, tensorflows_mode=1 << 24)
_REGISTERS = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}
_REGISTER = _REGISTERS.get(platform.machine().lower(), _ModeRegister(_unchanged, tensorflows_mode=0))
TENSORFLOW_MODE = _REGISTER.tensorflows_mode


@intrinsic
def swap_float_mode(typing_context: object, mode: types.Type) -> _Definition:
    """Sets this thread's floating-point mode and returns the old one. On other processors, it does nothing."""
    return _defined(types.int64(types.int64), _REGISTER.swap)
