"""What every operation has in common, and the operations that only mark a place in the graph."""

import dataclasses
import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

from tfadam._state import Array, Shape

MOST_ELEMENTS = 1 << 28
Size: TypeAlias = int | None  # None if it is unknown, as the batch's usually is
Sizes: TypeAlias = tuple[Size, ...]


@dataclass(frozen=True)
class TensorType:
    shape: Sizes | None  # None if even the rank is unknown
    dtype: str = "float32"
    items: tuple["TensorType", ...] = ()  # of an operation that has several results

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def sizes(self, rank: int) -> Sizes:
        """Returns the shape of a tensor that must have this rank."""
        return self.shape if self.shape is not None and len(self.shape) == rank else (None,) * rank


UNKNOWN = TensorType(shape=None)
Types: TypeAlias = Sequence[TensorType]
NamedTypes: TypeAlias = Mapping[str, TensorType]


class DrawKind(enum.Enum):
    MASK = "dropout"
    NORMAL = "noise"
    UNIFORM = "uniform numbers"  # only a port draws these, as for a dropout that is written by hand


class Draw(NamedTuple):
    """The independent random numbers that a layer asks for."""

    kind: DrawKind
    shape: Shape
    rate: float = 0.0  # the share of a mask that is dropped
    is_shared: bool = False  # whether each number serves several elements
    line: str = ""  # in a port's code


class BatchStatistic(NamedTuple):
    """What a moving statistic follows in one call."""

    value: Array
    momentum: float
    sample_size: int | None = 0  # behind a variance, which tells its unbiased form; None if it may be any statistic


class Context:
    """What an operation may ask and tell while it runs. This one draws nothing, and remembers nothing."""

    is_training = False

    def draw(self, draw: Draw) -> Array | None:
        """Returns ones and zeros, or standard normal numbers. None leaves the random step out."""
        return None

    def follow(self, role: str, statistic: BatchStatistic) -> None:
        """Notes that the weight of this role moves towards a statistic of the batch."""

    def earlier_states(self) -> Sequence[Array]:
        """Returns what a stateful layer kept from the batch before."""
        return ()

    def keep_states(self, states: Sequence[Array]) -> None:
        pass


@dataclass(frozen=True)
class Op:
    """An operation. Its inputs come by position; its weights and masks come by name."""

    is_idle_in_inference: ClassVar[bool] = False
    tolerance: ClassVar[float] = 0.0  # by which faithful implementations differ, where that is more than rounding

    def run(self, context: Context, *inputs: Any, **named: Any) -> Any:
        """Computes in the precision of its inputs."""
        raise NotImplementedError

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        return inputs[0]

    def why_unknown_in_training(self) -> str:
        """Returns why `run` cannot show what training does, or nothing if it can."""
        return ""

    @property
    def name(self) -> str:
        return type(self).__name__

    def __str__(self) -> str:
        """Shows the fields that are not at their defaults."""
        values = {each.name: getattr(self, each.name) for each in dataclasses.fields(self) if each.repr}
        defaults = {each.name: each.default for each in dataclasses.fields(self)}
        return as_call(self.name, {name: value for name, value in values.items() if value != defaults[name]})


def as_call(name: str, settings: Mapping[str, object]) -> str:
    shown = [f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in settings.items()]
    return f"{name}({', '.join(shown)})" if shown else name


def checked(shape: Iterable[int]) -> Shape:
    """Returns the shape, unless a tensor of that shape would be past the limit on what a file can make us allocate."""
    sizes = tuple(map(int, shape))
    if math.prod(sizes) > MOST_ELEMENTS:
        raise MemoryError(f"a tensor of shape {sizes} is past the limit of {MOST_ELEMENTS:,} elements")
    return sizes


@dataclass(frozen=True)
class Input(Op):
    """Where data enters."""

    after: str = ""  # in a TensorFlow 1 graph, an op that prepared the placeholder's data and that we cannot run


@dataclass(frozen=True)
class Opaque(Op):
    """A layer or an op that we cannot run."""

    reason: str
    may_give_a_mask: bool = field(default=False, repr=False)

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        return UNKNOWN


@dataclass(frozen=True)
class ReadVariable(Op):
    """A weight as a tensor, which is how a TensorFlow 1 graph uses one."""

    def run(self, context: Context, value: Array) -> Array:
        return value

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        return named["value"]


@dataclass(frozen=True, eq=False)
class Constant(Op):
    value: Array = field(repr=False)

    def run(self, context: Context) -> Array:
        checked(self.value.shape)
        return self.value.astype("float32", copy=False) if "float" in self.value.dtype.name else self.value

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        return TensorType(self.value.shape, "float32" if "float" in self.value.dtype.name else self.value.dtype.name)


@dataclass(frozen=True)
class Item(Op):
    """One result of an operation that has several."""

    number: int

    def run(self, context: Context, results: tuple[Array, ...]) -> Array:
        return results[self.number]

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        return inputs[0].items[self.number] if inputs[0].items else UNKNOWN


@dataclass(frozen=True)
class Identity(Op):
    """It and its subclasses pass their input on in inference."""

    is_idle_in_inference = True

    def run(self, context: Context, x: Array) -> Array:
        return x


@dataclass(frozen=True)
class StopGradient(Identity):
    pass


@dataclass(frozen=True)
class UnknownInTraining(Identity):
    """A place at which training does what we cannot follow, such as a gradient of the program's own."""

    reason: str

    def why_unknown_in_training(self) -> str:
        return self.reason


@dataclass(frozen=True)
class Branch(Identity):
    """A `cond` on the training flag. Its node has other inputs in training."""


@dataclass(frozen=True)
class MovingStatistic(Op):
    """In a TensorFlow 1 graph: a variable in inference, and in training the statistic of the batch that it follows."""

    momentum: float | None

    def run(self, context: Context, statistic: Array | None = None, *, moving: Array) -> Array:
        if statistic is None:
            return moving
        if self.momentum is not None:
            context.follow("moving", BatchStatistic(statistic, self.momentum, sample_size=None))
        return statistic

    def why_unknown_in_training(self) -> str:
        return "is a moving average whose momentum is no constant" if self.momentum is None else ""
