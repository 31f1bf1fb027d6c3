"""The stored graph and the model's pass, each indexed for the search.

A set of stored tensors is an integer with a bit for each. Two tensors can agree only if the same set leads to both.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

from tfadam._graph import Graph, Node
from tfadam._resume.forward_pass import ForwardPass, Value
from tfadam._resume.layers import Layer
from tfadam._resume.proof.agreement import squeezed
from tfadam._state import Shape

KeySet: TypeAlias = int


def union(sets: Iterable[KeySet]) -> KeySet:
    return functools.reduce(operator.or_, sets, 0)


def is_within(inner: KeySet, outer: KeySet) -> bool:
    return not inner & ~outer


class StoredSide:
    def __init__(
        self, graph: Graph, layers: Sequence[Layer], shapes: Mapping[str, Shape], skipped: Collection[str] = ()
    ) -> None:
        self.graph = graph
        self._skipped = skipped
        self.shapes = shapes
        self.bits: dict[str, KeySet] = {}  # in running order
        self._keys: list[str] = []
        self.upstream: dict[Node, KeySet] = {}
        self.nodes_after: dict[KeySet, list[Node]] = defaultdict(list)  # those that exactly these tensors lead to
        self.first_user: dict[str, Node] = {}
        self.needs: dict[str, KeySet] = {}  # what runs before a tensor's first use
        for node in graph.nodes:
            self._add(node)
        self.layer_of = {key: layer for layer in layers for key in layer.tensor_names()}
        self.keys_by_size: dict[int, list[str]] = defaultdict(list)
        for key in self.needs:
            self.keys_by_size[math.prod(shapes[key])].append(key)
        self.has_unknown_nodes = any(node.op == "unknown" for node in graph.nodes)

    def _add(self, node: Node) -> None:
        if node.op == "weight":
            key = node.attributes["key"]
            if key in self._skipped and all(each.op == "normalization" for each in self.graph.consumers[node]):
                self.upstream[node] = 0  # without its statistics, it is a rescaling that a loader may do
                return
            if key not in self.bits:
                self.bits[key] = 1 << len(self._keys)
                self._keys.append(key)
            self.upstream[node] = self.bits[key]
            return
        self.upstream[node] = 0 if node.op == "shape" else union(self.upstream[each] for each in node.operands)
        if node not in self.graph.from_inputs:
            return
        self.nodes_after[self.upstream[node]].append(node)
        of_data = union(self.upstream[each] for each in self.data_operands(node))
        for key in self.keys_in(self.upstream[node] & ~of_data):
            self.first_user.setdefault(key, node)
            self.needs.setdefault(key, of_data)

    def data_operands(self, node: Node) -> list[Node]:
        return [each for each in node.operands if each in self.graph.from_inputs]

    def set_of(self, keys: Iterable[str]) -> KeySet:
        return union(self.bits.get(key, 0) for key in keys)

    def keys_in(self, keys: KeySet) -> list[str]:
        found = []
        while keys:
            lowest = keys & -keys
            found.append(self._keys[lowest.bit_length() - 1])
            keys ^= lowest
        return found


class ModelSide:
    """The pass in stages. Stage 0 needs no weights, and stage n has all that can run once n layers are filled."""

    def __init__(
        self, forward: ForwardPass, layers: Sequence[Layer], shapes: Mapping[str, Shape], kept: Collection[str]
    ) -> None:
        self.forward = forward
        self.shapes = shapes
        holders = defaultdict(list)
        for layer in layers:
            for name in (*layer.tensor_names(), *filter(None, [layer.second_bias])):
                holders[name].append(layer)
        places = {layer: number for number, layer in enumerate(layers)}
        self.users: dict[Layer, list[Value]] = defaultdict(list)
        # What follows a layer that keeps its own weights has no counterpart.
        self.without_counterpart: set[Value] = set()
        for value in forward.values:
            used = sorted(
                {layer for name in forward.uses.get(value, ()) for layer in holders[name]}, key=places.__getitem__
            )
            is_new = any(all(name in kept for name in layer.tensor_names()) for layer in used)
            if is_new or not self.without_counterpart.isdisjoint(value.operands):
                self.without_counterpart.add(value)
                continue
            for layer in used:
                self.users[layer].append(value)
        self.layers = list(self.users)
        stage_of_layer = {layer: number for number, layer in enumerate(self.layers, start=1)}

        self.stages: list[list[Value]] = [[] for _ in range(len(self.layers) + 1)]
        self.stage_of: dict[Value, int] = {}
        self.last_needed: dict[Value, int] = {}
        for value in forward.values:
            if value in self.without_counterpart:
                continue
            own = [stage_of_layer.get(layer, 0) for layer in holders[value.name]] if value.is_weight else []
            stage = max([0, *own, *(self.stage_of[each] for each in value.operands)])
            self.stage_of[value] = stage
            if value in forward.from_inputs:
                self.stages[stage].append(value)
                for each in value.operands:
                    self.last_needed[each] = max(stage, self.last_needed.get(each, 0))
        self.outputs = [
            each for each in forward.outputs if each in forward.from_inputs and each not in self.without_counterpart
        ]
        self.last_needed |= dict.fromkeys(self.outputs, len(self.stages))

    def data_operands(self, value: Value) -> list[Value]:
        return [each for each in value.operands if each in self.forward.from_inputs]

    @functools.cached_property
    def channel_counts(self) -> dict[int, list[int]]:
        """For each length of an axis that the model splits or merges, the numbers of channels that it may hold."""
        counts: dict[int, list[int]] = defaultdict(list)
        for value in self.forward.values:
            for operand in self.data_operands(value)[:1]:
                before, after = operand.shape or (), value.shape or ()
                if math.prod(before) != math.prod(after) or sorted(squeezed(before)) == sorted(squeezed(after)):
                    continue
                for merged, split in (before, after), (after, before):
                    for length in merged[1:]:
                        if merged.count(length) > split.count(length) or len(merged) == len(split):
                            factors = [size for size in split[1:] if 1 < size < length and length % size == 0]
                            counts[length] += [*factors, *(length // size for size in factors)]
        return {length: list(dict.fromkeys(own)) for length, own in counts.items()}
