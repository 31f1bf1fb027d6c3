"""Where the written model has each stored weight."""

from typing import NamedTuple

from tfadam._model import Weight
from tfadam._source.tensors import Order
from tfadam._state import Shape


class Parameter(NamedTuple):
    weight: Weight
    name: str  # within its module, such as "weight"; empty if the module is a bare parameter
    order: Order  # of the stored axes
    merged_shape: Shape | None = None  # where torch has several of those as one
    is_whole: bool = True  # False if torch splits the weight, or packs it with others
    starts_from: float | None = None  # where torch fills it with one number
    is_a_statistic: bool = False  # which no optimizer would train

    @classmethod
    def as_it_is(cls, weight: Weight, name: str, starts_from: float | None = None) -> "Parameter":
        return cls(weight, name, tuple(range(len(weight.shape))), starts_from=starts_from)

    @property
    def unmerged_shape(self) -> Shape:
        return tuple(self.weight.shape[axis] for axis in self.order)

    @property
    def shape(self) -> Shape:
        return self.merged_shape or self.unmerged_shape

    def inside(self, module: str) -> "Parameter":
        return self._replace(name=f"{module}.{self.name}" if self.name else module)
