"""A checkpoint or a model as a list of layers, each in Keras's terms whatever its own layout."""

import enum
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tfadam._resume.forward_pass import ForwardPass, NotRunError
from tfadam._resume.layouts import AS_IS, Index, Layout
from tfadam._resume.open_points import OpenPoint
from tfadam._resume.order import Position
from tfadam._settings import Settings
from tfadam._state import Array, Shape
from tfadam.checkpoint._for_resuming import Constraint, Penalty

if TYPE_CHECKING:
    from tfadam._resume.clipping import Share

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

    In a checkpoint, `layout` leads from the stored tensor to Keras's form. In a model, it leads from Keras's
    form to what is put at `where` in the parameter.
    """

    name: str
    layout: Layout = AS_IS
    where: Index = ()
    doubt: str = ""  # why the layout cannot be trusted unless the user gives one
    reorders_features: bool = False


class Constant(NamedTuple):
    """A parameter that the stored layer does without. It must hold this value, and stay frozen."""

    name: str
    value: Array


@dataclass(eq=False)
class Layer:
    name: str
    kind: Kind
    shapes: dict[str, Shape]  # by role, such as "kernel", in Keras's form
    parts: dict[str, list[Part]]  # by role
    words: tuple[str, ...] = ()  # the parts of every name that it goes by
    position: Position | None = None
    traits: dict[str, object] = field(default_factory=dict)  # such as epsilon, under Keras's names
    second_bias: str | None = None  # torch's bias_hh, where Keras has one bias
    forget_bias: float = 0.0  # what TensorFlow 1's LSTM adds to its forget gate
    plain_parts: dict[str, list[Part]] | None = None  # as `parts`, had the model flattened no image
    refusal: str = ""  # why it has no equal on the other side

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

    def summary(self) -> str:
        return f"{self.name!r} ({self.kind.value}, {', '.join(map(str, self.shapes.values()))})"


class Host:
    """What differs between the frameworks that a run can go on in."""

    is_keras = False
    keywords: Collection[str] = ()  # of its optimizer, beyond the settings of every one
    may_move_axes = False  # whether a port usually takes its input's axes in another order

    def penalty_line(self, names: Sequence[str], l1: float, l2: float) -> str:
        """Returns the code that gives these weights a regularizer."""
        raise NotImplementedError

    def can_clip(self, shares: Sequence["Share"]) -> bool:
        """Whether the optimizer can apply `clipnorm` to a parameter that consists of these."""
        return False

    def further_points(self, settings: Settings) -> Iterable[OpenPoint]:
        return ()


class Model(NamedTuple):
    """What a front end tells of the model."""

    layers: list[Layer]
    shapes: Mapping[str, Shape]  # of everything that can be filled, by name; what is in no layer is optional
    aliases: Mapping[str, str]  # other names that users may give, such as those of tied weights
    host: Host
    forward: ForwardPass | None = None  # on the caller's example
    trace: Callable[[list[Array]], ForwardPass] | None = None  # on a made-up one; it raises NotRunError
    not_run: NotRunError | None = None  # why there is neither
    how_to_run: str = ""  # a sentence for an error, if an example would help
    untrainable: Collection[str] = ()
    penalties: Sequence[Penalty] = ()  # its own, each on a weight's name or on a layer's activity
    constraints: Sequence[Constraint] = ()
