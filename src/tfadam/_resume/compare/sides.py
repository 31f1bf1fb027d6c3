"""The stored graph and the port's pass, each indexed for comparing them.

A set of stored tensors is an integer with a bit for each. Two tensors can agree only if the same set leads to both.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

from tfadam._model import Graph, Node, StoredModel, ops
from tfadam._resume.compare.agreement import squeezed
from tfadam._resume.port import ForwardPass, PortLayer, Value
from tfadam._state import Shape
from tfadam._support.graphs import inputs_first
from tfadam._support.messages import in_brackets

KeySet: TypeAlias = int


def union(sets: Iterable[KeySet]) -> KeySet:
    return functools.reduce(operator.or_, sets, 0)


def is_within(inner: KeySet, outer: KeySet) -> bool:
    return not inner & ~outer


def is_opaque(node: Node) -> bool:
    return isinstance(node.op, ops.Opaque)


class StoredSide:
    def __init__(self, model: StoredModel, graph: Graph, skipped: Collection[str] = ()) -> None:
        self.model = model
        self.graph = graph
        self.shapes = model.shapes
        self.consumers = graph.in_inference.consumers
        self.data_operands = graph.in_inference.data_operands
        self.group_of = {key: group for group in model.groups for key in group.tensor_names()}
        self.bits: dict[str, KeySet] = {}  # in running order
        self.upstream: dict[Node, KeySet] = {}
        self.nodes_after: dict[KeySet, list[Node]] = defaultdict(list)  # those that exactly these tensors lead to
        self.first_user: dict[str, Node] = {}
        self.needs: dict[str, KeySet] = {}  # what runs before a tensor's first use
        self._skipped = skipped
        self._keys: list[str] = []
        for node in graph.nodes:
            self._add(node)
        self.keys_by_size: dict[int, list[str]] = defaultdict(list)
        for key in self.needs:
            self.keys_by_size[math.prod(self.shapes[key])].append(key)

    def _add(self, node: Node) -> None:
        keys = [weight.key for weight in node.layer.weights.values()]
        # A loader may do the rescaling, and a model that takes only an attention's scores has no use for its values.
        may_be_left_out = isinstance(node.op, ops.Normalization) or node.layer.part == "value"
        if may_be_left_out and all(key in self._skipped for key in keys):
            keys = []
        for key in keys:
            if key not in self.bits:
                self.bits[key] = 1 << len(self._keys)
                self._keys.append(key)
        operands = [] if node.op.name == "shape" else node.operands
        self.upstream[node] = self.set_of(keys) | union(self.upstream[each] for each in operands)
        if node not in self.graph.in_inference.from_inputs:
            return
        self.nodes_after[self.upstream[node]].append(node)
        of_data = union(self.upstream[each] for each in self.data_operands(node))
        for key in self.keys_in(self.upstream[node] & ~of_data):
            self.first_user.setdefault(key, node)
            # A cell that is written by hand may project its input before it has its first state.
            is_before_the_state = (
                isinstance(node.op, ops.Recurrent) and key != node.layer.weights["recurrent_kernel"].key
            )
            self.needs.setdefault(key, self.upstream[node.inputs[0]] if is_before_the_state else of_data)

    def set_of(self, keys: Iterable[str]) -> KeySet:
        return union(self.bits.get(key, 0) for key in keys)

    def keys_in(self, keys: KeySet) -> list[str]:
        found = []
        while keys:
            lowest = keys & -keys
            found.append(self._keys[lowest.bit_length() - 1])
            keys ^= lowest
        return found

    def leading_to(self, nodes: Iterable[Node]) -> list[Node]:
        return inputs_first(list(nodes), lambda node: node.operands)


class PortSide:
    """The pass in stages. Stage 0 needs no weights, and stage n has all that can run once n layers are filled."""

    def __init__(
        self, forward: ForwardPass, layers: Sequence[PortLayer], shapes: Mapping[str, Shape], kept: Collection[str]
    ) -> None:
        self.forward = forward
        self.shapes = shapes
        self._holders = defaultdict(list)
        for layer in layers:
            for name in layer.all_names():
                self._holders[name].append(layer)
        self.users: dict[PortLayer, list[Value]] = defaultdict(list)
        self.without_counterpart: set[Value] = set()  # what follows a layer that keeps its own weights
        self._find_users({layer: place for place, layer in enumerate(layers)}, kept)
        self.layers = list(self.users)  # in running order
        self.stages: list[list[Value]] = [[] for _ in range(len(self.layers) + 1)]
        self.stage_of: dict[Value, int] = {}
        self.last_needed: dict[Value, int] = {}
        self._divide_into_stages()
        self.outputs = [
            each for each in forward.outputs if each in forward.from_inputs and each not in self.without_counterpart
        ]
        self.last_needed |= dict.fromkeys(self.outputs, len(self.stages))

    def _find_users(self, places: Mapping[PortLayer, int], kept: Collection[str]) -> None:
        for value in self.forward.values:
            used = {layer for name in self.forward.uses.get(value, ()) for layer in self._holders[name]}
            is_new = any(all(name in kept for name in layer.tensor_names()) for layer in used)
            if is_new or not self.without_counterpart.isdisjoint(value.operands):
                self.without_counterpart.add(value)
                continue
            for layer in sorted(used, key=places.__getitem__):
                self.users[layer].append(value)

    def _divide_into_stages(self) -> None:
        stage_of_layer = {layer: number for number, layer in enumerate(self.layers, start=1)}
        for value in self.forward.values:
            if value in self.without_counterpart:
                continue
            own = [stage_of_layer.get(layer, 0) for layer in self._holders[value.name]] if value.is_weight else []
            stage = max([0, *own, *(self.stage_of[each] for each in value.operands)])
            self.stage_of[value] = stage
            if value in self.forward.from_inputs:
                self.stages[stage].append(value)
                for each in value.operands:
                    self.last_needed[each] = max(stage, self.last_needed.get(each, 0))

    def data_operands(self, value: Value) -> list[Value]:
        return [each for each in value.operands if each in self.forward.from_inputs]

    def named(self, layer: PortLayer) -> str:
        """Returns the layer's name for a message, with the user's line."""
        line = self.users[layer][0].line if self.users.get(layer) else ""
        return f"{layer.name!r}{in_brackets(line)}"

    @functools.cached_property
    def channel_counts(self) -> dict[int, list[int]]:
        """For each length of an axis that the port splits or merges, the numbers of channels that it may hold."""
        counts: dict[int, list[int]] = defaultdict(list)
        for value in self.forward.values:
            for operand in self.data_operands(value)[:1]:
                before, after = operand.shape or (), value.shape or ()
                if math.prod(before) != math.prod(after) or sorted(squeezed(before)) == sorted(squeezed(after)):
                    continue
                for merged, split in (before, after), (after, before):
                    for length in merged[1:]:
                        if merged[1:].count(length) > split[1:].count(length) or len(merged) == len(split):
                            factors = [size for size in split[1:] if 1 < size < length and length % size == 0]
                            counts[length] += [*factors, *(length // size for size in factors)]
        return {length: list(dict.fromkeys(own)) for length, own in counts.items()}
