"""A small function for each operation, which adds its module to `__init__` and its steps to `forward`."""

from collections.abc import Sequence

from tfadam._model import ops
from tfadam._source.call import Call
from tfadam._source.ops import arithmetic, attention, layers, norms, random, recurrent, shapes, stubs, windows
from tfadam._source.ops.registry import WRITERS
from tfadam._source.tensors import NotWrittenError, Tensor

__all__ = ["arithmetic", "attention", "layers", "norms", "random", "recurrent", "shapes", "windows", "write"]


def write(call: Call) -> Tensor | Sequence[Tensor]:
    op = call.node.op
    if isinstance(op, ops.Opaque):
        return stubs.write(call, op.reason)
    try:
        if not isinstance(op, ops.Primitive):
            return WRITERS[type(op)](call, op)
        if op.function not in WRITERS:
            raise NotWrittenError(f"its operation {op.function} has no source")
        return WRITERS[op.function](call, **op.attributes)
    except NotWrittenError as error:
        return stubs.write(call, str(error))
