"""The check of inference on the real weights, one layer at a time: quietly, and loudly."""

import itertools
from collections.abc import Iterator

import numpy as np

from tfadam._model import Evaluation, Node
from tfadam._resume.checks import activations
from tfadam._resume.compare import agreement, diagnosis, endings, probes
from tfadam._resume.compare.walk import Stage, Values, Verdict, Walk
from tfadam._resume.open_points import PASS_EXPECTED, OpenPoint, Word
from tfadam._resume.pairing.result import Choice, Correspondence
from tfadam._state import Array
from tfadam._support.graphs import inputs_first

# Only small variances show a wrong epsilon, and only large numbers tell ReLU from ReLU6. Those also round more.
_TOLERANCE_BY_LOUDNESS = {1.0: 1e-4, 30.0: 1e-2}
_MOST_FAULTS = 3
_LARGEST_KEPT = 1 << 16  # bytes
_ROUNDING_MARGIN = 10  # how many times the stored layer's own rounding a port may differ by


def open_points(found: Correspondence) -> list[OpenPoint]:
    small: dict[str, Array] = {}  # each is needed four times, and to open a file takes longer than to read these

    def weight(key: str) -> Array:
        array = small[key] if key in small else np.asarray(found.stored.model.tensors[key], np.float32)
        if array.nbytes <= _LARGEST_KEPT:
            small[key] = array
        return array

    takes_only_ids = all(route and route.vocabulary for route in found.feed)
    unchecked: list[OpenPoint] = []
    for loudness, tolerance in _TOLERANCE_BY_LOUDNESS.items():
        if loudness > 1 and takes_only_ids:
            continue
        inputs = probes.inputs(found.side.forward.example, found.feed, loudness)
        walk = Walk(found.stored, found.side, found.feed, inputs, weight, tolerance)
        if texts := list(_differences(walk, found)):
            return [OpenPoint(Word.OUTPUTS, f"On large inputs: {text}" if loudness > 1 else text) for text in texts]
        unchecked += _not_computed(walk, found, needs_finite_outputs=loudness == 1)
    return unchecked


def _differences(walk: Walk, found: Correspondence) -> Iterator[str]:
    count = 0
    values: Values = {}
    supplied: dict[Node, Array] = {}
    for number, choice in enumerate(found.choices):
        stage = walk.advance(number, values, choice.filling)
        if number and choice.verdict is Verdict.AGREES and stage.verdict is Verdict.DIFFERS:
            if not _is_amplified_rounding(walk, number, stage, choice):
                yield diagnosis.of_layer(walk, number, stage, choice.keys)
                count += 1
            mended = walk.with_stored_numbers(number, stage, choice.keys)
            if mended is None or count == _MOST_FAULTS:
                return
            stage = mended
        values = stage.values
        if usable := [each for each in choice.substitutes if values[each.value] is not None]:
            supplied = supplied | {each.node: each.array(stage) for each in usable}
            walk.supply(supplied)
    if walk.gaps:
        lacking = activations.without_a_partner(walk, [ending.output for ending in found.endings.values()])
        yield from itertools.starmap(diagnosis.of_activation, itertools.islice(lacking, _MOST_FAULTS))
    for output, ending in found.endings.items():
        if endings.agreeing_axes(walk, values[output], ending) is None:
            yield diagnosis.of_output(walk, output, values, found.of_other_networks)


def _is_amplified_rounding(walk: Walk, number: int, stage: Stage, choice: Choice) -> bool:
    """Whether the stored layer differs as much from itself in float64, as a long LSTM with large weights does."""
    for value, node, theirs in walk.counterparts(number, stage, choice.keys):
        if closest := agreement.closest(stage.values[value], theirs):
            exact = _in_float64(walk, node)
            return exact is not None and closest[0] <= _ROUNDING_MARGIN * agreement.distance(theirs, exact) < np.inf
    return False


def _in_float64(walk: Walk, node: Node) -> Array | None:
    """Returns the node's value from the same inputs to its layer."""
    stored = walk.stored

    def is_within_the_layer(each: Node) -> bool:
        has_all_weights = stored.upstream[each] == stored.upstream[node]
        return bool(stored.data_operands(each)) and (has_all_weights or each.name == node.name)

    nodes = inputs_first([node], lambda each: stored.data_operands(each) if is_within_the_layer(each) else [])
    inputs = {each: walk.evaluation.value(each) for each in nodes if not is_within_the_layer(each)}
    fed = {each: array for each, array in inputs.items() if array is not None}
    return Evaluation(stored.graph, fed, walk.weight, precision=np.float64).value(node)


def _not_computed(walk: Walk, found: Correspondence, needs_finite_outputs: bool) -> Iterator[OpenPoint]:
    """Yields where the stored model gave nothing to compare with."""
    for node in walk.stored.leading_to(ending.output for ending in found.endings.values()):
        if error := walk.evaluation.failures.get(node):
            text = f"The port is unchecked at {node.name!r}, whose {node.op.name} tfadam could not compute ({error!r})."
            yield OpenPoint(Word.UNCHECKED, f"{text} {PASS_EXPECTED}", error)
    for ending in found.endings.values() if needs_finite_outputs else ():
        array = ending.array(walk.evaluation)
        if array is not None and array.size and not np.isfinite(array).any():
            text = f"The port is unchecked, since on our random input the stored {ending.output.name!r} is not finite."
            yield OpenPoint(Word.UNCHECKED, f"{text} {PASS_EXPECTED}")
