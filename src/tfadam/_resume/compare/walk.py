"""Running the port's recorded pass one stage at a time beside the stored graph, on one set of weights and inputs."""

import enum
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfadam._model import Evaluation, Node, ops
from tfadam._resume.compare import agreement, feeds
from tfadam._resume.compare.agreement import Axes
from tfadam._resume.compare.feeds import Feed
from tfadam._resume.compare.sides import KeySet, PortSide, StoredSide, is_opaque, is_within, union
from tfadam._resume.port import Value
from tfadam._resume.port.filling import Filling
from tfadam._state import Array
from tfadam._support.graphs import inputs_first

Values: TypeAlias = dict[Value, Any]  # None for one that could not be computed
_SURELY_THE_CLOSEST = 0.01  # of the tolerance


class Verdict(enum.Enum):
    AGREES = enum.auto()
    DIFFERS = enum.auto()
    NO_COUNTERPART = enum.auto()  # no stored tensor comes from just these weights
    NOT_COMPUTABLE = enum.auto()  # one does, but it is behind a gap


class Stage(NamedTuple):
    verdict: Verdict
    values: Values  # its own, and those of earlier stages that are still needed
    agreeing: set[KeySet]  # what leads to each tensor that agrees


class Partner(NamedTuple):
    """The stored tensor that one of the port's agrees with."""

    node: Node
    axes: Axes | None  # None if they agree only when they are sorted


class Walk:
    def __init__(
        self,
        stored: StoredSide,
        side: PortSide,
        feed: Feed,
        inputs: Sequence[Array],
        weight: Callable[[str], Array],
        tolerance: float,
    ) -> None:
        self.stored = stored
        self.side = side
        self.weight = weight
        self.tolerance = max([tolerance, *(node.op.tolerance for node in stored.graph.nodes)])
        fed = feeds.fed_by(feed, inputs)
        self.evaluation = Evaluation(stored.graph, fed, weight)
        skipped = set(stored.leading_to(fed))  # the rescaling that a loader does
        self.unfed = [node for node in stored.graph.inputs if node not in skipped]
        # The nodes that cannot be run. An input that an op of the graph made, such as noise, is one.
        self.gaps = {*filter(is_opaque, stored.graph.nodes), *(node for node in self.unfed if node.op != ops.Input())}
        self.errors: dict[Value, Exception] = {}  # what the port's steps have raised
        self._inputs = dict(zip(side.forward.inputs, inputs))
        self._supplied: Mapping[Node, Array] = {}
        self._extents: dict[Node, tuple[int, float, float] | None] = {}
        self._fillings: dict[str, dict[int, Filling]] = defaultdict(dict)  # by name, and then by stage
        # A stage that runs again overwrites its entries in these.
        self.upstream: dict[Value, KeySet] = {}
        self.partners: dict[Value, Partner] = {}

    def supply(self, supplied: Mapping[Node, Array]) -> None:
        if supplied is not self._supplied:
            self._supplied = supplied
            self._extents.clear()
            self.evaluation.supply(supplied)

    def release(self) -> None:
        """Frees the stored activations. What is known of which tensor leads to which stays."""
        self.evaluation = Evaluation(self.stored.graph, {}, self.weight)

    def advance(self, number: int, earlier: Values, filling: Filling) -> Stage:
        """Runs a stage with its layer filled. What agrees takes the stored numbers, so that no error piles up."""
        for name in self.side.layers[number - 1].all_names() if number else ():
            self._fillings[name][number] = filling
        values = {value: array for value, array in earlier.items() if self.side.last_needed.get(value, 0) >= number}
        own_keys = self.stored.set_of(filling.keys)
        of_weights: Values = {}
        agreeing = set()
        verdicts = set()
        for value in self.side.stages[number]:
            values[value] = self._compute(value, values, of_weights)
            self.partners.pop(value, None)
            verdict = self._compare(value, values)
            if verdict is Verdict.AGREES:
                agreeing.add(self.upstream[value])
            if is_within(own_keys, self.upstream[value]):
                verdicts.add(verdict)
        order = (Verdict.AGREES, Verdict.DIFFERS, Verdict.NOT_COMPUTABLE)
        return Stage(next((each for each in order if each in verdicts), Verdict.NO_COUNTERPART), values, agreeing)

    def _compute(self, value: Value, values: Values, of_weights: Values) -> Any:
        if value in self._inputs:
            self.upstream[value] = 0
            return self._inputs[value]
        others = [each for each in value.operands if each not in self.side.forward.from_inputs]
        for each in inputs_first(others, lambda each: () if each in of_weights else each.operands):
            if each in of_weights:
                continue
            if each.is_weight:
                of_weights[each] = self._parameter(each)
            else:
                of_weights[each] = self._call(each, [of_weights[operand] for operand in each.operands])
        return self._call(value, [of_weights[each] if each in of_weights else values[each] for each in value.operands])

    def _call(self, value: Value, operands: Sequence[Any]) -> Any:
        self.upstream[value] = union(self.upstream[each] for each in value.operands)
        if value.compute is None or any(each is None for each in operands):
            return None
        try:
            return value.compute(*operands)
        except Exception as error:  # the user's code, on numbers that it has not been written for
            self.errors[value] = error.with_traceback(None)
            return None

    def _parameter(self, value: Value) -> Array:
        filling = Filling.joined(self._fillings[value.name].values())
        self.upstream[value] = self.stored.set_of(link.key for link in filling.links if link.name == value.name)
        return filling.parameters(self.weight, self.side.forward.own_weight, self.side.shapes.__getitem__)(value.name)

    def _compare(self, value: Value, values: Values) -> Verdict:
        ours = values[value]
        nodes = self.stored.nodes_after.get(self.upstream[value], ())
        if not nodes or value.shape is None:
            return Verdict.NO_COUNTERPART
        if ours is None:
            return Verdict.DIFFERS
        if ours.dtype.kind != "f":
            return Verdict.NO_COUNTERPART
        size, least, greatest = agreement.extent(ours)
        is_any_known, least_distance = False, np.inf
        for node in nodes:
            if (extent := self._extent(node)) is None:
                continue
            is_any_known = True
            allowed = self.tolerance * max(-extent[1], extent[2])
            if size == extent[0] and max(abs(least - extent[1]), abs(greatest - extent[2])) <= allowed:
                theirs = self.evaluation.value(node)
                if theirs is not None and (found := agreement.in_any_order(ours, theirs, allowed)):
                    # Two activations of one tensor may both be within the tolerance, so the closer one counts.
                    if (distance := agreement.distance(ours, found.stored_numbers)) < least_distance:
                        least_distance, values[value] = distance, found.stored_numbers
                        self.partners[value] = Partner(node, found.axes)
                    if distance <= allowed * _SURELY_THE_CLOSEST:
                        break
        if least_distance < np.inf:
            return Verdict.AGREES
        return Verdict.DIFFERS if is_any_known else Verdict.NOT_COMPUTABLE

    def _extent(self, node: Node) -> tuple[int, float, float] | None:
        if node not in self._extents:
            array = self.evaluation.value(node)
            self._extents[node] = None if array is None or array.dtype.kind != "f" else agreement.extent(array)
        return self._extents[node]

    def counterparts(self, number: int, stage: Stage, keys: KeySet) -> Iterator[tuple[Value, Node, Array]]:
        """Yields the tensors of a stage that all of these keys lead to, each with the stored ones that it might be."""
        for value in self.side.stages[number]:
            if not isinstance(stage.values[value], np.ndarray) or not is_within(keys, self.upstream[value]):
                continue
            nodes = self.stored.nodes_after.get(self.upstream[value], [])
            includes_activation = value.settings.get("activation", "linear") != "linear" and len(nodes) > 1
            for node in nodes[1:] if includes_activation else nodes:
                if (theirs := self.evaluation.value(node)) is not None and theirs.dtype.kind == "f":
                    yield value, node, theirs

    def with_stored_numbers(self, number: int, stage: Stage, keys: KeySet) -> Stage | None:
        """Returns the stage as it would be had its layer agreed, so that the stages after it can be compared."""
        values, replaced = dict(stage.values), set[Value]()
        for value, node, theirs in self.counterparts(number, stage, keys):
            is_another_result = not replaced or (value.name == "" and value not in replaced)  # of the same call
            if is_another_result and (found := agreement.closest(stage.values[value], theirs)):
                values[value] = found[1]
                self.partners[value] = Partner(node, None)
                replaced.add(value)
        if not replaced:
            return None
        of_weights: Values = {}
        changed = set(replaced)
        for later in self.side.stages[number]:
            if later not in replaced and not changed.isdisjoint(later.operands):
                changed.add(later)
                values[later] = self._compute(later, values, of_weights)
                self._compare(later, values)
        return Stage(Verdict.DIFFERS, values, set())
