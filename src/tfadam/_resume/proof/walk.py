"""Running the model one stage at a time beside the stored graph, on one set of weights and inputs."""

import enum
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfadam._graph import Evaluation, Node, inputs_first
from tfadam._resume.forward_pass import Value
from tfadam._resume.links import Link, Links
from tfadam._resume.proof import agreement
from tfadam._resume.proof.agreement import Axes
from tfadam._resume.proof.probes import Feed
from tfadam._resume.proof.sides import KeySet, ModelSide, StoredSide, is_within, union
from tfadam._state import Array

Values = dict[Value, Any]  # None for one that could not be computed


class Verdict(enum.Enum):
    AGREES = enum.auto()
    DIFFERS = enum.auto()
    UNDECIDED = enum.auto()  # no stored tensor comes from just these weights
    UNKNOWN = enum.auto()  # one does, but it cannot be computed


class Stage(NamedTuple):
    verdict: Verdict
    values: Values  # its own, and those of earlier stages that are still needed
    agreeing: set[KeySet]  # what leads to each tensor that agrees


class Adoption(NamedTuple):
    """The model's own value in place of a stored one that cannot be computed."""

    node: Node
    value: Value
    axes: Axes


class Walk:
    def __init__(
        self,
        stored: StoredSide,
        side: ModelSide,
        feed: Feed,
        inputs: Sequence[Array],
        weight: Callable[[str], Array],
        tolerance: float,
    ) -> None:
        self.stored = stored
        self.side = side
        self.tolerance = tolerance
        self._inputs = dict(zip(side.forward.inputs, inputs))
        self._weight = weight
        fed = {entry.node: entry.arranged(array) for entry, array in zip(feed, inputs) if entry}
        self.evaluation = Evaluation(stored.graph, fed, weight)
        self._adopted: Mapping[Node, Array] = {}
        self._extents: dict[Node, tuple[int, float, float] | None] = {}
        self._filled: dict[str, dict[int, Links]] = defaultdict(dict)  # by name, and then by stage
        # A stage that runs again overwrites its entries in these.
        self.upstream: dict[Value, KeySet] = {}
        self.partners: dict[Value, tuple[Node, Axes | None]] = {}

    def adopt(self, adopted: Mapping[Node, Array]) -> None:
        if adopted is not self._adopted:
            self._adopted = adopted
            self._extents.clear()
            self.evaluation.adopt(adopted)

    def release(self) -> None:
        """Frees the stored activations. What is known of which tensor leads to which stays."""
        self.evaluation = Evaluation(self.stored.graph, {}, self._weight)

    def advance(self, number: int, earlier: Values, made: Links, compares: bool = True) -> Stage:
        """Runs a stage with its layer filled by `made`. What agrees takes the stored numbers, so no error piles up."""
        layer = self.side.layers[number - 1] if number else None
        for name in (*layer.tensor_names(), layer.second_bias or "") if layer else ():
            self._filled[name][number] = made
        values = {value: array for value, array in earlier.items() if self.side.last_needed.get(value, 0) >= number}
        own_keys = self.stored.set_of(link.key for link in made.links)
        of_weights: Values = {}
        agreeing = set()
        verdicts = set()
        for value in self.side.stages[number]:
            values[value] = self._compute(value, values, of_weights)
            self.partners.pop(value, None)
            verdict = self._compare(value, values) if compares else Verdict.UNDECIDED
            if verdict is Verdict.AGREES:
                agreeing.add(self.upstream[value])
            if is_within(own_keys, self.upstream[value]):
                verdicts.add(verdict)
        order = (Verdict.AGREES, Verdict.DIFFERS, Verdict.UNKNOWN)
        return Stage(next((each for each in order if each in verdicts), Verdict.UNDECIDED), values, agreeing)

    def _compute(self, value: Value, values: Values, of_weights: Values) -> Any:
        if value in self._inputs:
            self.upstream[value] = 0
            return self._inputs[value]
        others = [each for each in value.operands if each not in self.side.forward.from_inputs]
        for each in inputs_first(others, lambda each: () if each in of_weights else each.operands):
            if each not in of_weights:
                of_weights[each] = (
                    self._parameter(each)
                    if each.is_weight
                    else self._call(each, [of_weights[operand] for operand in each.operands])
                )
        return self._call(value, [of_weights[each] if each in of_weights else values[each] for each in value.operands])

    def _call(self, value: Value, operands: Sequence[Any]) -> Any:
        self.upstream[value] = union(self.upstream[each] for each in value.operands)
        if value.compute is None or any(each is None for each in operands):
            return None
        try:
            return value.compute(*operands)
        except Exception:  # the user's code, on numbers that it has not been written for
            return None

    def _parameter(self, value: Value) -> Array:
        fillings = self._filled[value.name].values()
        links: list[Link] = [link for made in fillings for link in made.links if link.name == value.name]
        constants = [each.value for made in fillings for each in made.constants if each.name == value.name]
        self.upstream[value] = self.stored.set_of(link.key for link in links)
        if not links:
            return constants[0].astype(np.float32) if constants else self.side.forward.own_weight(value.name)
        whole = np.zeros(self.side.shapes[value.name], np.float32)
        for link in links:
            whole[link.where] = link.layout.apply(self._weight(link.key)) + (0 if link.offset is None else link.offset)
        return whole

    def _compare(self, value: Value, values: Values) -> Verdict:
        ours = values[value]
        nodes = self.stored.nodes_after.get(self.upstream[value], ())
        if not nodes or value.shape is None:
            return Verdict.UNDECIDED
        if ours is None:
            return Verdict.DIFFERS
        if ours.dtype.kind != "f":
            return Verdict.UNDECIDED
        size, least, greatest = agreement.extent(ours)
        is_any_known = False
        for node in nodes:
            if (extent := self._extent(node)) is None:
                continue
            is_any_known = True
            allowed = self.tolerance * max(-extent[1], extent[2])
            if size == extent[0] and max(abs(least - extent[1]), abs(greatest - extent[2])) <= allowed:
                theirs = self.evaluation.value(node)
                if theirs is not None and (found := agreement.in_any_order(ours, theirs, allowed)):
                    values[value] = found.stored_numbers
                    self.partners[value] = (node, found.axes)
                    return Verdict.AGREES
        return Verdict.DIFFERS if is_any_known else Verdict.UNKNOWN

    def _extent(self, node: Node) -> tuple[int, float, float] | None:
        if node not in self._extents:
            array = self.evaluation.value(node)
            self._extents[node] = None if array is None or array.dtype.kind != "f" else agreement.extent(array)
        return self._extents[node]

    def counterparts(self, number: int, stage: Stage, keys: KeySet) -> Iterator[tuple[Value, Node, Array]]:
        """Yields the tensors of a stage that all of these keys lead to, each with the stored ones that it might be."""
        for value in self.side.stages[number]:
            if isinstance(stage.values[value], np.ndarray) and is_within(keys, self.upstream[value]):
                nodes = self.stored.nodes_after.get(self.upstream[value], [])
                includes_activation = value.settings.get("activation", "linear") != "linear" and len(nodes) > 1
                for node in nodes[1:] if includes_activation and nodes[0].op != "recurrent" else nodes:
                    if (theirs := self.evaluation.value(node)) is not None and theirs.dtype.kind == "f":
                        yield value, node, theirs

    def overrule(self, number: int, stage: Stage, keys: KeySet) -> Stage | None:
        """Returns the stage as it would be had its layer given the stored numbers, so that later faults show too."""
        for value, node, theirs in self.counterparts(number, stage, keys):
            if found := agreement.closest(stage.values[value], theirs):
                values = stage.values | {value: found[1]}
                self.partners[value] = (node, None)
                of_weights: Values = {}
                for later in self.side.stages[number][self.side.stages[number].index(value) + 1 :]:
                    values[later] = self._compute(later, values, of_weights)
                    self._compare(later, values)
                return Stage(Verdict.DIFFERS, values, set())
        return None
