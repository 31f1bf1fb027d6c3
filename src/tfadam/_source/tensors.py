"""A tensor in the written model, which may have its axes in another order than Keras had them."""

from typing import NamedTuple, TypeAlias

from tfadam._model.ops import Sizes, TensorType
from tfadam._source.text.literals import Code, invocation, literal

Order: TypeAlias = tuple[int, ...]  # for each of torch's axes, which of Keras's it is


class NotWrittenError(Exception):
    """This use of a layer has no source, and becomes a stub. The message says why, as in "it has no shape"."""


def as_stored(rank: int) -> Order:
    return tuple(range(rank))


def channels_first(rank: int) -> Order:
    return (0, rank - 1, *range(1, rank - 1))


CHANNELS_AFTER_TIME = (0, 1, 4, 2, 3)


class Tensor(NamedTuple):
    code: Code  # a variable, or a number
    type: TensorType  # in Keras's order
    # It may lack axes of length 1, which are then added where they are needed. None if the rank is unknown.
    order: Order | None

    @property
    def is_a_number(self) -> bool:
        return not self.code.startswith(("_", "self."))

    @property
    def rank(self) -> int:
        if self.type.rank is None:
            raise NotWrittenError("the shape of its input is unknown")
        return self.type.rank

    @property
    def is_whole(self) -> bool:
        return self.order is None or len(self.order) == self.type.rank

    @property
    def shape(self) -> Sizes:
        """In torch's order."""
        return tuple(self.type.sizes(self.rank)[axis] for axis in self.order or ())

    def dim(self, axis: int) -> int:
        """Returns where torch has one of Keras's axes."""
        if self.order is None:
            return axis
        dim = self.order.index(axis % self.rank)
        return -1 if 1 < dim == self.rank - 1 and axis == -1 else dim

    def dims(self, axes: int | tuple[int, ...]) -> int | tuple[int, ...]:
        dims = tuple(map(self.dim, axes if isinstance(axes, tuple) else [axes]))
        return dims[0] if len(dims) == 1 else dims


def rearranged(code: str, current: Order, wanted: Order) -> str:
    """Returns the expression that leads from one order to another, which may have further axes of length 1."""
    dims = [current.index(axis) for axis in wanted if axis in current]
    moved = [dim for dim, old in enumerate(dims) if dim != old]
    if len(moved) == 2:
        code = invocation(f"{code}.transpose", *moved)
    elif moved:
        code = invocation(f"{code}.permute", *dims)
    if len(dims) < len(wanted):
        code = subscripted(code, [slice(None) if axis in current else None for axis in wanted])
    return code


def subscripted(code: str, index: list[object]) -> str:
    """Returns `code[index]`, for an index with an entry for each axis."""
    while index and index[-1] == slice(None):
        index = index[:-1]
    return f"{code}[{', '.join(map(_entry, index))}]" if index else code


def _entry(entry: object) -> str:
    if not isinstance(entry, slice):
        return "..." if entry is ... else literal(entry)
    bounds = (entry.start, entry.stop) if entry.step in (None, 1) else (entry.start, entry.stop, entry.step)
    return ":".join("" if each is None else literal(each) for each in bounds)


def shape_in_words(shape: Sizes, unknown: tuple[str, ...] = ()) -> str:
    """Returns a shape such as (batch, time, 4). `unknown` has a word for each axis after the batch."""
    words = ["batch", *unknown, *["any"] * len(shape)]
    sizes = [Code(words[axis]) if size is None or not axis else size for axis, size in enumerate(shape)]
    return literal(tuple(sizes))


def output_in_words(output: Tensor, without: int | None = None) -> str:
    """Returns its shape, or the one that it has without this dim."""
    by_axis = {3: {1: "time"}, 4: {1: "height", 2: "width"}}.get(output.rank, {})
    dims = [dim for dim in range(len(output.shape)) if dim != without]
    words = [by_axis.get(axis, "any") for axis in output.order or ()]
    return shape_in_words(tuple(output.shape[dim] for dim in dims), tuple(words[dim] for dim in dims[1:]))
