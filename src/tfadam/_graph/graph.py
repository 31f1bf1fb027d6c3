"""The graph's records."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tfadam._state import Shape

MOST_NODES = 50_000
DEEPEST_NESTING = 32  # of models within models

_Item = TypeVar("_Item", bound=Hashable)


class UnreadableError(Exception):
    """The file has no architecture that we can read. The message says why."""


@dataclass(eq=False)
class Node:
    """One tensor: `OPERATIONS[op](*inputs, **named, **attributes)`.

    Three ops are not in that table. An "input" has a `shape` and a `dtype`, a "weight" has a `key`, and an "unknown"
    has the `kind` of layer or op that it stands for.
    """

    name: str  # of the layer or the op in the file
    op: str
    inputs: list["Node"] = field(default_factory=list)
    named: dict[str, "Node"] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, op: str, /, *inputs: "Node", **keywords: object) -> "Node":
        """Sorts the keywords into nodes and attributes, and leaves out those that are None."""
        named = {key: value for key, value in keywords.items() if isinstance(value, Node)}
        attributes = {key: value for key, value in keywords.items() if key not in named and value is not None}
        return cls(name, op, list(inputs), named, attributes)

    @property
    def operands(self) -> list["Node"]:
        return [*self.inputs, *self.named.values()]

    def __repr__(self) -> str:
        shown = [
            f"{name}={value!r}" for name, value in self.attributes.items() if name != "value" and value is not False
        ]
        return f"{self.op}({', '.join(shown)})" if shown else self.op


class KerasWeight(NamedTuple):
    """A stored tensor of a Keras layer."""

    key: str
    role: str  # such as "kernel"
    part: str  # "forward" or "backward"; "query", "key", "value" or "output"; or empty
    shape: Shape


class Listed(NamedTuple):
    """A layer or an op as `tfadam inspect --model` shows it."""

    name: str
    kind: str
    settings: str
    takes: list[str]
    output: Node


@dataclass
class Graph:
    nodes: list[Node]  # each after its operands
    outputs: list[Node]  # in a TensorFlow 1 graph, every tensor at which the loss may begin
    declares_outputs: bool
    declared_inputs: list[Node] = field(default_factory=list)
    listing: list[Listed] = field(default_factory=list)
    loss: str = ""
    shows_dropout: bool = True  # False if some rate is fed, or hidden in a branch or an unknown node
    traits: dict[str, dict[str, object]] = field(default_factory=dict)  # of norms, by the key of the moving mean

    @property
    def inputs(self) -> list[Node]:
        return self.declared_inputs or [node for node in self.nodes if node.op == "input"]

    @functools.cached_property
    def baked_batch(self) -> int | None:
        shapes = [node.attributes.get("shape") for node in self.inputs]
        return next((shape[0] for shape in shapes if shape and not self.declares_outputs), None)

    @functools.cached_property
    def consumers(self) -> Mapping[Node, list[Node]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for operand in node.operands:
                consumers[operand].append(node)
        return consumers

    @functools.cached_property
    def from_inputs(self) -> set[Node]:
        """The nodes that depend on the data. The others are weights, constants, and what is computed from those."""
        found: set[Node] = set()
        for node in self.nodes:
            if node.op == "input" or not found.isdisjoint(node.operands):
                found.add(node)
        return found


def inputs_first(outputs: Sequence[_Item], inputs_of: Callable[[_Item], Sequence[_Item]]) -> list[_Item]:
    """Returns a graph's nodes, each after all that it takes. Branches come whole, in the order of the arguments."""
    ordered = []
    seen = set()
    stack: list[tuple[_Item, bool]] = [(node, False) for node in reversed(outputs)]
    while stack:
        node, inputs_are_done = stack.pop()
        if inputs_are_done:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(each, False) for each in reversed(inputs_of(node))]
    return ordered


def leading_to(outputs: Sequence[Node]) -> list[Node]:
    nodes = inputs_first(outputs, lambda node: node.operands)
    if len(nodes) > MOST_NODES:
        raise UnreadableError(f"it has more than {MOST_NODES:,} operations")
    return nodes
