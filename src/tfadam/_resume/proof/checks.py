"""Checking a finished pairing on the real weights: quietly, loudly, and on padded sequences."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tfadam._graph import Node, inputs_first
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.proof import activations, agreement, diagnosis, endings, probes, unknowns
from tfadam._resume.proof.probes import Feed
from tfadam._resume.proof.search import SearchResult
from tfadam._resume.proof.sides import KeySet, ModelSide, StoredSide
from tfadam._resume.proof.walk import Stage, Values, Verdict, Walk
from tfadam._resume.refusals import PASS_EXPECTED
from tfadam._state import Array

# Only small variances show a wrong epsilon, and only large numbers tell ReLU from ReLU6. Those also round more.
_TOLERANCE_BY_LOUDNESS = {1.0: 1e-4, 30.0: 1e-2}
_TOLERANCE_FROM_END_TO_END = 2e-3
_MOST_FAULTS = 3


def open_points(
    stored: StoredSide,
    side: ModelSide,
    feed: Feed,
    outcome: SearchResult,
    weight: Callable[[str], Array],
    of_others: KeySet,
) -> list[OpenPoint]:
    example = side.forward.example
    takes_ids = [bool(entry and entry.vocabulary) for entry in feed]
    unchecked: list[OpenPoint] = []
    for loudness, tolerance in _TOLERANCE_BY_LOUDNESS.items():
        if loudness > 1 and all(takes_ids):
            continue
        walk = Walk(stored, side, feed, probes.inputs(example, feed, loudness), weight, tolerance)
        if found := list(_differences(walk, outcome, of_others)):
            return [OpenPoint(Word.OUTPUTS, f"On large inputs: {text}" if loudness > 1 else text) for text in found]
        unchecked += _not_computed(walk, outcome, needs_finite_outputs=loudness == 1)
    if any(takes_ids) or any(node.op == "any" for node in stored.graph.nodes):
        inputs = probes.inputs(example, feed, padded=True)
        walk = Walk(stored, side, feed, inputs, weight, _TOLERANCE_FROM_END_TO_END)
        arranged = [entry.arranged(each) for entry, each in zip(feed, inputs) if entry]
        return [*_differences_when_padded(walk, outcome, arranged), *unchecked]
    return unchecked


def _not_computed(walk: Walk, outcome: SearchResult, needs_finite_outputs: bool) -> Iterator[OpenPoint]:
    """Yields where the stored model gave nothing to compare with."""
    reached = inputs_first([each.output for each in outcome.endings.values()], lambda node: node.operands)
    for node in reached:
        if error := walk.evaluation.failures.get(node):
            text = f"The port is unchecked at {node.name!r}, whose {node.op} tfadam could not compute ({error!r})."
            yield OpenPoint(Word.UNCHECKED, f"{text} {PASS_EXPECTED}", error)
    for ending in outcome.endings.values() if needs_finite_outputs else ():
        if (array := ending.array(walk)) is not None and array.size and not np.isfinite(array).any():
            text = f"The port is unchecked, since on our random input the stored {ending.output.name!r} is not finite."
            yield OpenPoint(Word.UNCHECKED, f"{text} {PASS_EXPECTED}")


def _stages(walk: Walk, outcome: SearchResult, compares: bool) -> Iterator[Stage]:
    """Yields each stage. The caller may change its values before the next runs."""
    values: Values = {}
    adopted: dict[Node, Array] = {}
    for number, choice in enumerate(outcome.choices):
        stage = walk.advance(number, values, choice.proposal.made, compares)
        yield stage
        values = stage.values
        if usable := [each for each in choice.adoptions if values[each.value] is not None]:
            adopted |= {each.node: unknowns.adopted_array(each, stage) for each in usable}
            walk.adopt(dict(adopted))


def _differences(walk: Walk, outcome: SearchResult, of_others: KeySet) -> Iterator[str]:
    count = 0
    values: Values = {}
    for number, (choice, stage) in enumerate(zip(outcome.choices, _stages(walk, outcome, compares=True), strict=True)):
        values = stage.values
        if number and choice.verdict is Verdict.AGREES and stage.verdict is Verdict.DIFFERS:
            yield diagnosis.of_layer(walk, number, stage, choice.proposal)
            count += 1
            overruled = walk.overrule(number, stage, choice.proposal.keys)
            if overruled is None or count == _MOST_FAULTS:
                return
            values.update(overruled.values)
    if walk.stored.has_unknown_nodes:
        outputs = [ending.output for ending in outcome.endings.values()]
        lacking = activations.without_a_partner(walk, outputs)
        yield from (diagnosis.of_activation(*each) for each in itertools.islice(lacking, _MOST_FAULTS))
    for output, ending in outcome.endings.items():
        if endings.agreeing_axes(walk, values[output], ending) is None:
            yield diagnosis.of_output(walk, output, values, of_others)


def _differences_when_padded(walk: Walk, outcome: SearchResult, inputs: Sequence[Array]) -> Iterator[OpenPoint]:
    """Yields the differences on padded sequences.

    Only the outputs count, and those only where there is no padding: a loss leaves the others out.
    """
    values: Values = {}
    for stage in _stages(walk, outcome, compares=False):
        values = stage.values
    for output, ending in outcome.endings.items():
        ours, theirs = values[output], ending.array(walk)
        if theirs is None:
            yield OpenPoint(Word.UNCHECKED, f"The port is unchecked on padded sequences. {PASS_EXPECTED}")
            continue
        if ours is None or ours.size != theirs.size:
            yield OpenPoint(Word.OUTPUTS, "The model fails, or gives another shape, on sequences that end in zeros.")
            continue
        ours, theirs = ours.transpose(ending.axes).reshape(theirs.shape).copy(), theirs.copy()
        if any(each.shape[:2] == theirs.shape[:2] for each in inputs) and theirs.ndim > 2:
            for each in ours, theirs:
                each[-1, (theirs.shape[1] + 1) // 2 :] = 0
        if (gap := agreement.gap(ours, theirs)) > agreement.limit(theirs, walk.tolerance):
            has_mask = any("mask" in name for node in walk.stored.graph.nodes for name in node.named)
            cause = (
                "The run masks them, and the model must too."
                if has_mask
                else "The run does not treat them as the model does."
            )
            yield OpenPoint(Word.OUTPUTS, f"The outputs differ by {gap:.2g} on sequences that end in zeros. {cause}")
