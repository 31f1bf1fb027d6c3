"""The tensors of one layer, in Keras's terms whatever their own layout. A file has these even without a graph."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from tfadam._model.ops import Op
from tfadam._model.weights.layouts import AS_IS, Index, Layout
from tfadam._model.weights.order import Position
from tfadam._state import Shape

LOOSE = ""  # the role of a tensor that belongs to no known kind of layer
ATTENTION_OUTPUT = "attention's output"  # a word for the layer that each framework names differently


class Kind(enum.Enum):
    DENSE = "dense layer"
    CONVOLUTION = "convolution"
    BATCH_NORM = "batch norm"
    NORM = "norm"
    EMBEDDING = "embedding"
    LSTM = "LSTM"
    GRU = "GRU"
    RNN = "simple RNN"
    TENSOR = "tensor"


RECURRENT_KIND_BY_GATES = {4: Kind.LSTM, 3: Kind.GRU, 1: Kind.RNN}


class Part(NamedTuple):
    """Where one of a layer's tensors is kept.

    In a checkpoint, `layout` leads from the stored tensor to Keras's form. In a port, it leads from Keras's
    form to what is put at `where` in the parameter.
    """

    name: str
    layout: Layout = AS_IS
    where: Index = ()
    doubt: str = ""  # why the layout cannot be trusted unless the user gives one
    reorders_features: bool = False


@dataclass(eq=False)
class WeightGroup:
    name: str
    kind: Kind
    shapes: dict[str, Shape]  # by role, such as "kernel", in Keras's form
    parts: dict[str, list[Part]]  # by role
    words: tuple[str, ...] = ()  # the parts of every name that it goes by
    position: Position | None = None
    refusal: str = ""  # why it has no equal on the other side
    # Each of these is None where it is unknown.
    op: Op | None = None
    heads: int | None = None  # of the attention that it is a projection of
    is_transposed: bool | None = None
    follows_flatten: bool | None = None
    forget_bias: float | None = 0.0  # what TensorFlow 1's LSTM adds to its forget gate

    @property
    def is_recurrent(self) -> bool:
        return "recurrent_kernel" in self.shapes

    @property
    def signature(self) -> Hashable:
        """What two layers must have in common to be the same layer."""
        if self.kind is Kind.BATCH_NORM:  # its scale and its offset are optional
            return self.kind, self.shapes["moving_mean"]
        if self.kind is Kind.NORM:
            return self.kind, next(iter(self.shapes.values()))
        if self.kind is Kind.GRU:  # so that the kinds of GRU meet, and are told why they differ
            return self.kind, self.shapes["kernel"]
        if self.kind is Kind.LSTM:  # cuDNN's has two biases
            return self.kind, self.shapes["kernel"], "bias" in self.shapes
        if self.kind is Kind.TENSOR:
            return self.kind, *self.shapes.values()
        return self.kind, *sorted(self.shapes.items())

    def tensor_names(self) -> list[str]:
        return list(dict.fromkeys(part.name for parts in self.parts.values() for part in parts))

    def role_of(self, name: str) -> str:
        return next(role for role, parts in self.parts.items() if parts[0].name == name)

    def summary(self) -> str:
        return f"{self.name!r} ({self.kind.value}, {', '.join(map(str, self.shapes.values()))})"
