"""The records of a stored model: its weights, its layers, their calls, and its loss."""

import enum
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfadam._model import ops
from tfadam._model.ops import Op, TensorType
from tfadam._state import Shape
from tfadam._support.graphs import inputs_first
from tfadam.checkpoint._for_resuming import Penalty

MOST_NODES = 50_000
DEEPEST_NESTING = 32  # of models within models


class UnreadableError(Exception):
    """The file has no architecture that we can read. The message says why."""


class KerasObject(NamedTuple):
    """A constraint or a loss."""

    description: str  # the call that makes it
    name: str = ""  # of Keras's own class or function; empty if it is the user's, or unknown
    settings: Mapping[str, Any] = {}

    def __str__(self) -> str:
        return self.description


class Distribution(enum.Enum):
    CONSTANT = enum.auto()
    UNIFORM = enum.auto()
    NORMAL = enum.auto()
    TRUNCATED_NORMAL = enum.auto()  # cut at two deviations
    ORTHOGONAL = enum.auto()
    IDENTITY = enum.auto()


class VarianceScaling(NamedTuple):
    """A variance of `scale / fan`."""

    scale: float
    mode: str  # "fan_in", "fan_out" or "fan_avg"
    fan: float
    makes_up_for_the_cut: bool  # whether a truncated normal is widened, so that it has that variance after the cut


class Initializer(NamedTuple):
    name: str  # such as "glorot_uniform"
    distribution: Distribution | None = None  # None if it is the user's own, or an array
    mean: float = 0.0
    spread: float | VarianceScaling = 0.0  # a deviation, half the width of a uniform distribution, or a gain
    unit_forget_bias: bool = False  # whether an LSTM's forget gate starts from ones instead


class Regularizer(NamedTuple):
    """`l1 * sum(abs(x)) + l2 * sum(x * x)`, unless it has a description."""

    l1: float = 0.0
    l2: float = 0.0
    description: str = ""

    @classmethod
    def of(cls, penalty: Penalty) -> "Regularizer":
        return cls(penalty.l1, penalty.l2, penalty.description)

    def __str__(self) -> str:
        factors = [f"{name}={value}" for name, value in (("l1", self.l1), ("l2", self.l2)) if value]
        return self.description or " and ".join(factors)


@dataclass(eq=False)
class Weight:
    key: str
    shape: Shape
    dtype: str = "float32"
    trainable: bool = True
    initializer: Initializer | None = None
    penalties: list[Regularizer] = field(default_factory=list)
    constraints: list[KerasObject] = field(default_factory=list)


@dataclass(eq=False)
class Layer:
    """An operation with its weights. It may be called twice. A layer of Keras's may be several, which share a path."""

    path: tuple[str, ...]  # its name, after those of the models around it
    op: Op
    weights: Mapping[str, Weight] = field(default_factory=dict)  # by role, such as "kernel"
    kind: str = ""  # its class or its op in the file
    part: str = ""  # such as "forward" or "query", within a layer that has several with weights
    settings: Mapping[str, object] = field(default_factory=dict)  # as the file spells them, to be shown

    @property
    def name(self) -> str:
        return "/".join(self.path)


@dataclass(eq=False)
class Node:
    """One call of a layer, and the tensor that it gives."""

    layer: Layer
    inputs: Sequence["Node"] = ()
    named: Mapping[str, "Node"] = field(default_factory=dict)  # masks; and in a TensorFlow 1 graph, weights too
    type: TensorType = ops.UNKNOWN
    training: bool | None = None  # None follows the run
    inputs_in_training: Sequence["Node"] | None = None  # where a TensorFlow 1 graph takes other tensors then
    call: tuple[int, ...] = ()  # for each part of the path, which call of that model or layer this belongs to
    output: int = 0  # which of an opaque layer's outputs it is

    def infer_type(self) -> TensorType:
        of_weights = {role: TensorType(weight.shape) for role, weight in self.layer.weights.items()}
        named = {name: each.type for name, each in self.named.items()}
        return self.op.output_type([each.type for each in self.inputs], named | of_weights)

    @property
    def op(self) -> Op:
        return self.layer.op

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def operands(self) -> list["Node"]:
        """Its inputs and masks in inference."""
        return [*self.inputs, *self.named.values()]

    def inputs_in(self, training: bool) -> Sequence["Node"]:
        return self.inputs_in_training if training and self.inputs_in_training is not None else self.inputs

    def weight(self, role: str) -> Weight | None:
        """Returns the weight of this role, whether its layer owns it or it is an input."""
        if role in self.named and isinstance(self.named[role].op, ops.ReadVariable):
            return self.named[role].layer.weights["value"]
        return self.layer.weights.get(role)

    def __repr__(self) -> str:
        return f"<{self.op} in {self.name!r}>"


class Wiring:
    """The nodes that run in one mode, and who takes what."""

    def __init__(self, last_nodes: Sequence[Node], training: bool = False) -> None:
        self.training = training
        self.nodes = inputs_first(last_nodes, self.operands)  # each after its operands
        if len(self.nodes) > MOST_NODES:
            raise UnreadableError(f"it has more than {MOST_NODES:,} operations")
        self.consumers: dict[Node, list[Node]] = defaultdict(list)
        self.from_inputs: set[Node] = set()  # the others are constants, and what comes from weights alone
        for node in self.nodes:
            operands = self.operands(node)
            for operand in operands:
                self.consumers[operand].append(node)
            if isinstance(node.op, ops.Input) or not self.from_inputs.isdisjoint(operands):
                self.from_inputs.add(node)

    def operands(self, node: Node) -> list[Node]:
        return [*node.inputs_in(self.training), *node.named.values()]

    def data_operands(self, node: Node) -> list[Node]:
        return [each for each in self.operands(node) if each in self.from_inputs]


class ActivityPenalty(NamedTuple):
    node: Node
    regularizer: Regularizer
    is_divided_by_the_batch: bool


@dataclass
class Graph:
    inputs: list[Node]
    outputs: list[Node]  # in a TensorFlow 1 graph, every tensor at which the loss may begin
    likely_outputs: Sequence[Node] | None = None  # in a TensorFlow 1 graph, where its author would say that it ends
    output_masks: Mapping[Node, Node] = field(default_factory=dict)  # by output, where a mask reaches one
    activity_penalties: Sequence[ActivityPenalty] = ()
    name: str = ""
    dtype_policy: str = "float32"  # such as "mixed_float16"

    @property
    def declares_outputs(self) -> bool:
        """Whether it is from Keras, and so has whole layers between known ends."""
        return self.likely_outputs is None

    @functools.cached_property
    def in_inference(self) -> Wiring:
        return Wiring([*self.inputs, *self.outputs, *self.output_masks.values()])

    @functools.cached_property
    def in_training(self) -> Wiring:
        return Wiring([*self.inputs, *self.outputs, *self.output_masks.values()], training=True)

    @property
    def nodes(self) -> list[Node]:
        return self.in_inference.nodes

    @functools.cached_property
    def baked_batch(self) -> int | None:
        """The batch size that a TensorFlow 1 graph was built for."""
        shapes = [node.type.shape for node in self.inputs]
        return next((shape[0] for shape in shapes if shape and not self.declares_outputs), None)


class NoGraph(NamedTuple):
    reason: str


class LossTerm(NamedTuple):
    """The loss of one output."""

    function: KerasObject  # under Keras's name for the function, such as "mean_squared_error"
    weight: float = 1.0
    finds_the_logits: bool = False  # whether it takes what goes into the output's softmax or sigmoid
    is_in_doubt: bool = False  # whether the file may also be from a version that did not find them

    @property
    def may_take_logits(self) -> bool:
        """Whether a port may leave a last softmax or sigmoid to it."""
        return "crossentropy" in self.function.name or not self.function.name


class Loss(NamedTuple):
    terms: Mapping[Node, LossTerm]  # by output; one that is not there has none, or in TensorFlow 1 an unknown one
    description: str
    averages_over_unmasked_steps: bool = True  # before Keras 2.10, the masked ones counted as zeros
    adds_epsilon_in_logs: bool = False  # whether a binary crossentropy does so, beside clipping the probabilities
