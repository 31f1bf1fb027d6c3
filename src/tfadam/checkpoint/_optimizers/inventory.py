"""The inventory of a checkpoint: its optimizers, and what each tensor is, in stored keys."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Hints(NamedTuple):
    """What the caller knows and the file does not."""

    owners: Callable[[str], str | None] | None = None
    trainable: Sequence[str] | None = None


class SlotKeys(NamedTuple):
    m: str
    v: str
    vhat: str | None = None

    def all(self) -> list[str]:
        return [key for key in self if key is not None]


class Topic(enum.Enum):
    """What a sentence in `unsupported` is about, so that a caller who supplies the missing part can leave it out."""

    RATE_NOT_STORED = enum.auto()
    RATE = enum.auto()
    DECAY = enum.auto()
    DECAY_EXCLUSIONS = enum.auto()
    CLIPPING = enum.auto()
    GRADIENTS = enum.auto()
    SETTING = enum.auto()
    REPEATED = enum.auto()
    CLASS = enum.auto()
    OWN_OPTIONS = enum.auto()
    WRAPPER = enum.auto()
    LOSS_SCALE = enum.auto()
    AVERAGES = enum.auto()
    ACCUMULATION = enum.auto()
    PAIRING = enum.auto()
    COUNT = enum.auto()
    OLD_METADATA = enum.auto()


_STANDARD_SENTENCES = {
    Topic.RATE_NOT_STORED: "The learning rate is not stored.",
    Topic.DECAY_EXCLUSIONS: "The file does not record which variables, if any, were excluded from weight decay.",
    Topic.LOSS_SCALE: "The run scaled its loss in a wrapper, which skips the steps that overflow.",
    Topic.AVERAGES: "The run kept moving averages (EMA) of its weights.",
    Topic.ACCUMULATION: "The run accumulated the gradients of several batches for each step.",
    Topic.COUNT: "The number of steps taken is not stored.",
}


@dataclass
class AdamRecord:
    """The keys and the settings of one Adam optimizer. The module that finds it fills them in."""

    name: str
    settings: dict[str, Any]  # keywords of `tfadam.Adam`, only those that the file gives
    slots: dict[str, SlotKeys] = field(default_factory=dict)  # by variable
    powers: list[str] = field(default_factory=list)  # of beta1 and beta2, or none
    counter: str | None = None
    step: int | None = None
    assumed: list[str] = field(default_factory=list)
    unsupported: dict[Topic, str] = field(default_factory=dict)
    setting_keys: dict[str, str] = field(default_factory=dict)  # of the settings that are variables
    sparse_variables: list[str] = field(default_factory=list)  # those whose gradients are known to be sparse
    clips_summed_rows: bool = False  # whether clipping saw every gradient as a dense one
    # What only a Keras optimizer can carry on with:
    keras_options: dict[str, Any] = field(default_factory=dict)
    accumulators: dict[str, str] = field(default_factory=dict)  # by variable
    loss_scale: dict[str, str] = field(default_factory=dict)  # the keys of "scale" and "good_steps"
    loss_scale_options: dict[str, float] = field(default_factory=dict)  # keywords of Keras's LossScaleOptimizer
    unidentified: dict[str, str] = field(default_factory=dict)  # by variable: either averages or accumulators

    def lacks(self, topic: Topic, sentence: str | None = None) -> None:
        """Notes something that the run used, and that `settings` do not reproduce."""
        self.unsupported.setdefault(topic, sentence or _STANDARD_SENTENCES[topic])


class Penalty(NamedTuple):
    """A regularizer: `l1 * sum(abs(w)) + l2 * sum(w * w)`, unless it has a description."""

    layer: tuple[str, ...]  # a Keras layer's name, after those of the models around it; empty if `weight` is a key
    weight: str  # a key; or its role in the layer, such as "kernel", or "activity" for the layer's output
    l1: float = 0.0
    l2: float = 0.0
    description: str = ""


class Constraint(NamedTuple):
    """Something other than the optimizer that writes to a weight. The first fields are as in `Penalty`."""

    layer: tuple[str, ...]
    weight: str
    description: str


class Partitions(NamedTuple):
    """How a table is divided by rows, and how TensorFlow's lookup spreads the ids over the parts."""

    rows: tuple[int, ...]
    strategy: str | None  # "mod", "div", or None if it is unknown


@dataclass(frozen=True)
class Inventory:
    """What a file's tensors are. Each part of the search returns one for what it has seen, and `|` joins them."""

    optimizers: list[AdamRecord] = field(default_factory=list)
    state: set[str] = field(default_factory=set)  # of every optimizer, Adam or not
    unpaired: list[str] = field(default_factory=list)  # Adam's moments whose place cannot be told
    notes: list[str] = field(default_factory=list)
    name_based: bool = False  # the keys are those that a Saver looks for
    variable_of: dict[str, str] = field(default_factory=dict)  # for each slot that is named after its variable
    averages: dict[str, str] = field(default_factory=dict)  # the key of each variable's moving average
    repeated_slots: dict[str, str] = field(default_factory=dict)  # from a slot's further key to its first
    other_optimizers: list[str] = field(default_factory=list)
    keeps_averages: bool = False  # also where they cannot be placed
    groups: set[str] = field(default_factory=set)  # in HDF5, those that hold nothing but state
    names_custom_optimizer: bool = False  # Keras needs someone's class to compile the model again
    penalties: list[Penalty] = field(default_factory=list)
    constraints: list[Constraint] = field(default_factory=list)
    trained_otherwise: dict[str, str] = field(default_factory=dict)  # by variable: what trained it, if not Adam
    partitioned: dict[str, Partitions] = field(default_factory=dict)
    is_incomplete: bool = False  # it is from metadata that kept none of the last four

    def __or__(self, other: "Inventory") -> "Inventory":
        """Returns the inventory that has the entries of both."""
        joined = {}
        for name, own in vars(self).items():
            joined[name] = own + getattr(other, name) if isinstance(own, list) else own | getattr(other, name)
        return Inventory(**joined)

    @classmethod
    def of_another_rule(cls, name: str) -> "Inventory":
        return cls(other_optimizers=[name], notes=[f"It holds the state of {name!r}, which is not TensorFlow's Adam."])

    @classmethod
    def of_unknown_order(cls, name: str, keys: list[str]) -> "Inventory":
        return cls(unpaired=keys, notes=[f"The variables of {name!r} are in an order that tfadam does not know."])

    @classmethod
    def of_adam(cls, adam: AdamRecord, is_named_adam: bool) -> "Inventory":
        if is_named_adam:
            return cls(optimizers=[adam])
        sentence = f"{adam.name!r} has Adam's variables, but the file does not name it Adam."
        adam.assumed.append("class")
        adam.lacks(Topic.CLASS, sentence)
        return cls(optimizers=[adam], notes=[sentence])
