"""The table of the functions that write one operation each."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from tfadam._model import ops
from tfadam._source.tensors import Tensor

# It takes the `Call`, and the operation or, for a primitive, its attributes as keywords.
Writer: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
_Writer = TypeVar("_Writer", bound=Writer)

WRITERS: dict[type[ops.Op] | str, Writer] = {}


def writes(*kinds: type[ops.Op] | str) -> Callable[[_Writer], _Writer]:
    """Enters a writer for classes of operations, or for the names of primitives."""

    def enter(writer: _Writer) -> _Writer:
        WRITERS.update(dict.fromkeys(kinds, writer))
        return writer

    return enter
