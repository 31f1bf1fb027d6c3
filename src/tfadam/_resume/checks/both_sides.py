"""Running the port itself and the stored model from end to end, on the same stand-in weights and random numbers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from tfadam._model import Evaluation, Node, Pass, Wiring, ops
from tfadam._model.ops import Draw, DrawKind
from tfadam._model.weights.groups import Kind
from tfadam._resume.compare import agreement, feeds, probes
from tfadam._resume.compare.endings import Ending
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.pairing.result import Correspondence
from tfadam._resume.port import NotRunError, Port, PortLayer, TrialPass, TrialSetup
from tfadam._resume.port.filling import Filling
from tfadam._resume.port.trial import Trial
from tfadam._state import Array
from tfadam._support.graphs import inputs_first

_TOLERANCE = 3e-4  # of a tensor's largest number
_ROUNDING_MARGIN = 20  # how many times the stored model's own rounding a port may differ by
_COMPARE_IT = "Compare ten steps' losses with the old program's."
_HOPELESS = 0.1  # a tolerance past which agreement would show nothing
HIGH, LOW = 0.9999, 0.0001  # in place of uniform numbers; one of the two keeps all in a dropout that is written by hand

Source: TypeAlias = int | str  # one of the port's tensors: an output by its number, or a layer's by a weight's name


class Landmark(NamedTuple):
    """A product whose output has a stored counterpart. It shows where a difference begins, and leads past a gap."""

    layer: PortLayer
    operation: str
    ending: Ending
    input: Node


class Numbers(NamedTuple):
    """What both sides get for random numbers: masks that keep all, and noise that is 1, but for any patterns."""

    uniform: float = HIGH
    of_port_draws: Mapping[int, Array] = {}  # by the draw's number
    of_nodes: Mapping[Node, Array] = {}

    def plain(self, draw: Draw) -> Array:
        return np.full(draw.shape, self.uniform if draw.kind is DrawKind.UNIFORM else 1, np.float32)

    def for_node(self, node: Node, draw: Draw) -> Array:
        return self.of_nodes[node] if node in self.of_nodes else self.plain(draw)


class Bench:
    """What all runs of one port share."""

    def __init__(self, found: Correspondence, port: Port, frozen: Collection[str] = ()) -> None:
        self.found = found
        self.port = port
        self.frozen = frozen
        self.stand_in = probes.StandIns(found.stored).for_a_whole_pass
        self.filling = Filling.joined(choice.filling for choice in found.choices)
        self.landmarks = dict(self._landmarks())  # by a weight's name, in running order
        self.endings = {found.side.forward.outputs.index(value): ending for value, ending in found.endings.items()}
        self.tolerance = max([_TOLERANCE, *(node.op.tolerance for node in found.stored.graph.nodes)])
        output_masks = found.stored.graph.output_masks
        self.masks = [output_masks[each.output] for each in self.endings.values() if each.output in output_masks]
        self.last_nodes = [
            *(each.ending.node for each in self.landmarks.values()),
            *(each.output for each in self.endings.values()),
            *self.masks,
        ]
        if found.side.without_counterpart and found.stored.graph.declares_outputs:  # the port has a new head
            self.last_nodes += [each.node for each in found.partners.values()]

    def _landmarks(self) -> Iterator[tuple[str, Landmark]]:
        side, stored = self.found.side, self.found.stored
        for choice in self.found.choices:
            layer = choice.layer
            if layer is None or layer.kind not in (Kind.DENSE, Kind.CONVOLUTION, Kind.EMBEDDING):
                continue
            for name in reversed(layer.tensor_names()):
                value = next((each for each in side.users[layer] if name in side.forward.uses[each]), None)
                partner = self.found.partners.get(value) if value else None
                if value and partner and partner.axes is not None:
                    x = stored.data_operands(stored.first_user[choice.filling.links[0].key])[0]
                    yield name, Landmark(layer, value.name, Ending(partner.node, partner.node, axes=partner.axes), x)
                    break

    @contextlib.contextmanager
    def trial(self) -> Iterator["Session"]:
        forward = self.found.side.forward
        weight = self.filling.parameters(self.stand_in, forward.own_weight, self.port.shapes.__getitem__)
        with forward.start_trial(TrialSetup(weight, self.frozen, watched=self.landmarks.keys())) as trial:
            yield Session(self, trial)


@dataclass
class Batch:
    """One batch through both sides."""

    bench: Bench
    inputs: Sequence[Array]
    port: TrialPass
    port_draws: list[Draw]
    mode: Pass
    precision: npt.DTypeLike
    nodes: Sequence[Node]  # the stored ones that lead to anything that the port has, in running order
    supplied: dict[Node, Array] = field(default_factory=dict)  # from the port, after gaps
    unknown: set[Node] = field(default_factory=set)
    values: dict[Node, Array] = field(default_factory=dict)  # those that later checks need
    landmark_errors: dict[str, float] = field(default_factory=dict)  # relative to the largest number

    def evaluation(
        self, weight: Callable[[str], Array], precision: npt.DTypeLike, held: Collection[Node] = ()
    ) -> Evaluation:
        """Returns the stored side anew. Nothing that it does is noted in this batch's mode."""
        found = self.bench.found
        fed = feeds.fed_by(found.feed, self.inputs) | self.supplied | {node: self.values[node] for node in held}
        mode = dataclasses.replace(self.mode, draws={}, statistics={}, states={})
        return Evaluation(found.stored.graph, fed, weight, mode, precision)

    def ours(self, source: Source) -> Array | None:
        if isinstance(source, int):
            return self.port.outputs[source] if source < len(self.port.outputs) else None
        use = self.port.uses.get(source)
        return use.output if use and use.operation == self.bench.landmarks[source].operation else None

    def in_stored_form(self, source: Source, ending: Ending, like: Array) -> Array | None:
        ours = self.ours(source)
        if ours is None or ours.size != like.size or ours.ndim != len(ending.axes):
            return None
        return ours.transpose(ending.axes).reshape(like.shape)

    def counted(self, ending: Ending, like: Array) -> Array:
        """Returns which of an output's numbers count. Keras's loss leaves out those of masked steps."""
        node = self.bench.found.stored.graph.output_masks.get(ending.output)
        mask = self.values.get(node) if node else None
        if mask is None or mask.shape != like.shape[: mask.ndim]:
            return np.ones((), bool)
        return mask.reshape(*mask.shape, *[1] * (like.ndim - mask.ndim)).astype(bool)

    @functools.cached_property
    def compared(self) -> dict[Source, Ending]:
        """The outputs, and each last landmark before a gap or before a layer that keeps its own weights."""
        wiring = self.wiring
        compared: dict[Source, Ending] = {n: each for n, each in self.bench.endings.items() if each.node in self.values}
        covered: set[Node] = set()

        def uncovered(nodes: Sequence[Node]) -> list[Node]:
            return [each for each in nodes if each not in covered and each not in self.supplied]

        def cover(node: Node) -> None:
            covered.update(inputs_first(uncovered([node]), lambda each: uncovered(wiring.operands(each))))

        for ending in compared.values():
            cover(ending.node)
        for name, landmark in reversed(self.bench.landmarks.items()):
            node = landmark.ending.node
            if node in self.values and name in self.landmark_errors and uncovered([node]):
                compared[name] = landmark.ending
                cover(node)
        return compared

    @property
    def tolerance(self) -> float:
        return max(self.bench.tolerance, self.port.tolerance)

    @property
    def wiring(self) -> Wiring:
        graph = self.bench.found.stored.graph
        return graph.in_training if self.mode.is_training else graph.in_inference

    def theirs(self, ending: Ending) -> Array:
        array = self.values[ending.node]
        return ending.log_softmax(array) if ending.log_softmax else array

    def difference(self) -> tuple[Source, float] | None:
        """Returns a tensor that differs by more than the stored model's own rounding explains, and by how much."""
        for source, ending in reversed(self.compared.items()):
            theirs = self.theirs(ending)
            if not np.isfinite(theirs).any():
                raise NotRunError(f"on our random numbers the stored {ending.node.name!r} is not finite")
            ours, counts = self.in_stored_form(source, ending, theirs), self.counted(ending, theirs)
            if ours is None:
                return source, np.inf
            theirs = np.where(counts, theirs, 0)
            distance, scale = agreement.distance(np.where(counts, ours, 0), theirs), agreement.limit(theirs, 1)
            if distance <= self.tolerance * scale:
                continue
            rounding = _ROUNDING_MARGIN * agreement.distance(
                np.where(counts, self._in_the_other_precision(ending), 0), theirs
            )
            if distance > rounding:
                return source, distance
            if rounding > _HOPELESS * scale:
                raise NotRunError(f"rounding alone moves the stored {ending.node.name!r} by {rounding / scale:.0%}")
        return None

    def _in_the_other_precision(self, ending: Ending) -> Array:
        other = np.float32 if self.precision is np.float64 else np.float64
        array = ending.array(self.evaluation(self.bench.stand_in, other))
        assert array is not None
        return array


class Session:
    """Batches in a row. What a layer keeps from one holds for the next, on either side."""

    def __init__(self, bench: Bench, trial: Trial) -> None:
        self._bench = bench
        self._trial = trial
        self._states: Mapping[Node, Sequence[Array]] = {}

    def run(
        self, inputs: Sequence[Array], training: bool, numbers: Numbers, precision: npt.DTypeLike = np.float32
    ) -> Batch:
        """Raises NotRunError if either side does not take these inputs."""
        bench, found = self._bench, self._bench.found
        draws: list[Draw] = []

        def numbers_for(draw: Draw) -> Array:
            draws.append(draw)
            return numbers.of_port_draws.get(len(draws) - 1, numbers.plain(draw))

        of_port = self._trial.run(inputs, training=training, numbers_for=numbers_for)
        mode = Pass(training, numbers.for_node, earlier_states=self._states)
        fed = feeds.fed_by(found.feed, inputs)
        before_the_feed = set(found.stored.leading_to(fed))
        nodes = [
            node for node in Wiring(bench.last_nodes, training).nodes if node in fed or node not in before_the_feed
        ]
        batch = Batch(bench, inputs, of_port, list(draws), mode, precision, nodes)
        _Sweep(batch, Evaluation(found.stored.graph, fed, bench.stand_in, mode, precision)).run()
        self._states = mode.states
        return batch


class _Sweep:
    """Computes each stored node once, in running order, and keeps only what the checks need."""

    def __init__(self, batch: Batch, evaluation: Evaluation) -> None:
        self._batch = batch
        self._evaluation = evaluation
        bench = batch.bench
        self._landmarks = {each.ending.node: name for name, each in bench.landmarks.items()}
        self._kept = {*bench.masks, *(each.node for each in bench.endings.values())}
        self._kept.update(each.node for each in bench.found.stored.graph.activity_penalties)
        self._kept.update(node for node in batch.nodes if isinstance(node.op, ops.StopGradient))
        has_gaps = any(
            (isinstance(node.op, (ops.Opaque, ops.Input)) and evaluation.value(node) is None)
            or node.op.why_unknown_in_training()
            for node in batch.nodes
        )
        if has_gaps or bench.found.side.without_counterpart:
            self._kept.update(self._landmarks)

    def run(self) -> None:
        batch, evaluation = self._batch, self._evaluation
        for node in batch.nodes:
            if node not in batch.wiring.from_inputs and node not in self._kept:
                continue
            is_known = evaluation.is_known(node)
            if error := evaluation.failures.get(node):
                failure = NotRunError(f"tfadam could not compute the stored {node.name!r} ({error!r})")
                raise failure from error
            if node in self._landmarks:
                self._at_a_landmark(self._landmarks[node], is_known)
            if not evaluation.is_known(node):
                batch.unknown.add(node)
            elif node in self._kept and (value := evaluation.value(node)) is not None:
                batch.values[node] = value

    def _at_a_landmark(self, name: str, is_known: bool) -> None:
        batch, landmark = self._batch, self._batch.bench.landmarks[name]
        ours = batch.ours(name)
        if ours is None or ours.ndim != len(landmark.ending.axes):
            return
        if not is_known and not self._goes_on_from_its_input(name):
            self._supply(landmark.ending.node, ours.transpose(landmark.ending.axes))
        batch.landmark_errors[name] = self._relative_error(name)

    def _goes_on_from_its_input(self, name: str) -> bool:
        """Gives the stored layer the port's input, in an order of axes under which their outputs agree."""
        batch, x = self._batch, self._batch.bench.landmarks[name].input
        given = batch.port.uses[name].input
        for axes in agreement.usual_axes(given.ndim) if x in batch.unknown else ():
            self._supply(x, given.transpose(axes))
            if self._relative_error(name) <= batch.tolerance:
                return True
            del batch.supplied[x]
        return False

    def _supply(self, node: Node, array: Array) -> None:
        self._batch.supplied[node] = array.astype(self._batch.precision) if array.dtype.kind == "f" else array
        self._evaluation.supply(self._batch.supplied)

    def _relative_error(self, name: str) -> float:
        ending = self._batch.bench.landmarks[name].ending
        theirs = self._evaluation.value(ending.node)
        ours = None if theirs is None else self._batch.in_stored_form(name, ending, theirs)
        if ours is None or theirs is None:
            return np.inf
        return agreement.distance(ours, theirs) / (agreement.limit(theirs, 1) or 1)


def unchecked(what: str, failure: NotRunError) -> OpenPoint:
    text = f"The port is unchecked {what}, since {failure}. {failure.remedy or _COMPARE_IT}"
    return OpenPoint(Word.UNCHECKED, text, failure.__cause__)
