"""The check of training: both sides run two batches in a row, and all that they do in the first is compared."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from tfadam._model import Node, ops
from tfadam._resume.checks import batches, both_sides, draws, gradients, statistics
from tfadam._resume.checks.batches import Padding, Template
from tfadam._resume.checks.both_sides import HIGH, LOW, Batch, Bench, Numbers, Source
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.port import NotRunError
from tfadam._state import Array
from tfadam._support.graphs import inputs_first
from tfadam._support.messages import in_brackets, listed

_LOSS_TOLERANCE = 1e-3


@dataclass
class TrainingCheck:
    points: list[OpenPoint] = field(default_factory=list)
    compared: Collection[str] = ()  # the keys whose gradient, or whose move as a statistic, numbers have compared
    has_the_added_losses: bool = False  # whether the port's own add up to the run's activity regularizers
    draws_uniform_numbers: bool = False

    def fail(self, *texts: str) -> "TrainingCheck":
        self.points += [OpenPoint(Word.LAYERS, text) for text in texts]
        return self

    @property
    def has_failed(self) -> bool:
        return any(point.word is Word.LAYERS for point in self.points)


def check(bench: Bench, may_pad: bool) -> TrainingCheck:
    """`may_pad` says that the outputs agree on padded sequences."""
    results = []
    for template in batches.templates(bench.found):
        try:
            result = _on(bench, template, may_pad, Numbers(HIGH))
            if result.has_failed and result.draws_uniform_numbers:
                other = _on(bench, template, may_pad, Numbers(LOW))
                result = result if other.has_failed else other
        except NotRunError as failure:
            results += [] if template.is_shrunk else [TrainingCheck([both_sides.unchecked("in training", failure)])]
            continue
        results.insert(0, result)
        if not result.has_failed or not template.is_shrunk:
            break
    results[0].points += _unchecked_parts(bench)
    return results[0]


def _inputs(bench: Bench, template: Template, may_pad: bool, seed: int) -> list[Array]:
    """Where a mask hides a whole row of scores, only rounding decides whether that has a gradient."""
    attentions = [node for node in bench.found.stored.graph.nodes if isinstance(node.op, ops.Attention) and node.named]
    may_hide_a_row = any(getattr(node.op, "empty_rows", None) is ops.EmptyRows.MEAN_BY_ROUNDING for node in attentions)
    inputs = batches.random_inputs(template, bench.found, seed, list(Padding) if may_pad and not may_hide_a_row else [])
    rows = {layer.padding_row for layer in bench.port.layers if layer.padding_row is not None}
    if any(node.op.name == "not_equal" for node in bench.found.stored.graph.nodes):
        rows.discard(0)  # it is the run's own padding
    for array, route in zip(inputs, bench.found.feed):
        if route and route.vocabulary:
            own = [row for row in sorted(rows) if row < route.vocabulary][: array.size]
            array.flat[: len(own)] = own
    return inputs


def _on(bench: Bench, template: Template, may_pad: bool, numbers: Numbers) -> TrainingCheck:
    in_training = bench.port.host.has_a_training_mode
    with bench.trial() as session:
        first = session.run(_inputs(bench, template, may_pad, seed=1), in_training, numbers, np.float64)
        result = TrainingCheck(
            draws_uniform_numbers=any(each.kind is ops.DrawKind.UNIFORM for each in first.port_draws)
        )
        moved = statistics.compare(first) if in_training else statistics.Compared(set(), [], [])
        result.compared = moved.keys
        if result.fail(*filter(None, [draws.of_totals(first)]), *moved.of_modes).has_failed:
            return result
        if difference := first.difference():
            return result.fail(_of_outputs(first, *difference))
        if moved.of_numbers:
            return result.fail(moved.of_numbers[0])
        _compare_added_losses(first, result)
        with_gradients, finding = gradients.findings(first)
        result.compared = moved.keys | with_gradients
        second = session.run(_inputs(bench, template, False, seed=2), True, numbers) if in_training else None
        difference = second.difference() if second else None
    if finding and not _agree_on_another_batch(with_gradients, bench, _inputs(bench, template, may_pad, 3), numbers):
        return result.fail(finding)
    if difference:
        return result.fail(_of_the_second_batch(first, difference[1]))
    return result.fail(*filter(None, [draws.of_patterns(first, numbers) or _of_spare_uniform_numbers(first, numbers)]))


def _agree_on_another_batch(keys: set[str], bench: Bench, inputs: list[Array], numbers: Numbers) -> bool:
    """On one batch, rounding may put a number on the other side of a ReLU's bend. A fault shows on any."""
    with bench.trial() as session:
        batch = session.run(inputs, bench.port.host.has_a_training_mode, numbers, np.float64)
        compared, finding = gradients.findings(batch)
    return keys <= compared and not finding


def _of_outputs(batch: Batch, source: Source, distance: float) -> str:
    bench = batch.bench
    names = list(batch.landmark_errors)
    differing = next((name for name in names if batch.landmark_errors[name] > 10 * batch.tolerance), None)
    agreeing = names[: names.index(differing)] if differing else names
    up_to = f"agree up to {bench.landmarks[agreeing[-1]].layer.name!r} and " if agreeing else ""
    if name := differing or (source if isinstance(source, str) else None):
        place, node = bench.found.side.named(bench.landmarks[name].layer), bench.landmarks[name].ending.node
    else:
        place, node = "the output", batch.compared[source].node
    since = batch.nodes.index(bench.landmarks[agreeing[-1]].ending.node) if agreeing else 0
    steps = [
        f"{each.op} in {each.name!r}" for each in batch.nodes[since : batch.nodes.index(node) + 1] if _has_modes(each)
    ]
    how = f"differ by {distance:.2g}" if np.isfinite(distance) else "have other shapes, or are not finite,"
    return (
        f"In training the outputs {up_to}{how} from {place} on, though they agree in inference. There the run has "
        f"{', '.join(steps[:3]) or 'no layer that trains in its own way'}. Look for a dropout, noise or a norm that "
        "is in another place or of another kind, or for code that runs only in training."
    )


def _has_modes(node: Node) -> bool:
    if isinstance(node.op, ops.Recurrent) and node.op.stateful:
        return True
    follows_the_batch = isinstance(node.op, (ops.BatchNorm, ops.MovingStatistic))
    if isinstance(node.op, (ops.Recurrent, ops.Attention)):
        has_a_rate = bool(node.op.dropout or getattr(node.op, "recurrent_dropout", 0))
    elif isinstance(node.op, (ops.Dropout, ops.AlphaDropout)):
        has_a_rate = node.op.rate != 0
    else:
        has_a_rate = isinstance(node.op, ops.GaussianNoise) and bool(node.op.stddev)
    return (follows_the_batch or has_a_rate) and node.training is not False


def _of_the_second_batch(first: Batch, distance: float) -> str:
    text = f"In training the outputs agree on one batch, and differ by {distance:.2g} on the next."
    if stateful := [node.name for node in first.nodes if isinstance(node.op, ops.Recurrent) and node.op.stateful]:
        return (
            f"{text} The run's {listed(stateful, 3)} is stateful. The model must keep its last state between batches."
        )
    return f"{text} The model keeps something between batches, such as a recurrent state, and the run was not stateful."


def _of_spare_uniform_numbers(batch: Batch, numbers: Numbers) -> str:
    """A port may draw such a number and do nothing with it, as for a layer drop at the rate 0."""
    if not draws.has_spare_uniform_numbers(batch):
        return ""
    spare = [number for number, each in enumerate(batch.port_draws) if each.kind is ops.DrawKind.UNIFORM]
    other = {number: np.full(batch.port_draws[number].shape, 1 - numbers.uniform, np.float32) for number in spare}
    with batch.bench.trial() as session:
        if session.run(batch.inputs, True, numbers._replace(of_port_draws=other)).difference() is None:
            return ""
    lines = ", ".join(dict.fromkeys(filter(None, (batch.port_draws[number].line for number in spare))))
    return f"In training the model draws more random numbers{in_brackets(lines)} than the run's dropout needs."


def _compare_added_losses(batch: Batch, result: TrainingCheck) -> None:
    stored, ours = batch.bench.found.stored, batch.port.added_loss
    penalties = [each for each in stored.graph.activity_penalties if each.node in batch.nodes]
    is_known = not stored.model.other_penalties and all(
        each.node in batch.values and not each.regularizer.description for each in penalties
    )
    if ours is None or not is_known:
        return
    theirs = 0.0
    for node, regularizer, is_divided in penalties:
        x = batch.values[node]
        theirs += (regularizer.l1 * np.abs(x).sum() + regularizer.l2 * np.square(x).sum()) / (
            len(x) if is_divided else 1
        )
    result.has_the_added_losses = bool(np.isclose(ours, theirs, rtol=_LOSS_TOLERANCE, atol=0))
    may_hide_one = any(isinstance(node.op, ops.Opaque) and node.layer.kind != "Lambda" for node in batch.nodes)
    if ours and not result.has_the_added_losses and not may_hide_one:
        text = (
            f"On our batch, the model's activity regularizers and add_loss come to {ours:.3g}, but the run's to "
            f"{theirs:.3g}. Give each layer the run's, and no other."
        )
        result.points.append(OpenPoint(Word.REGULARIZERS, text))


def _unchecked_parts(bench: Bench) -> Iterator[OpenPoint]:
    stored = bench.found.stored
    in_training = stored.graph.in_training
    nodes = inputs_first(
        [each for each in bench.found.compared_nodes if each in in_training.from_inputs], in_training.operands
    )
    if not bench.port.host.has_a_training_mode:
        if with_modes := dict.fromkeys(node.name for node in nodes if _has_modes(node)):
            text = f"A function has no training mode, so the port is unchecked in training at {listed(with_modes, 4)}."
            yield OpenPoint(Word.UNCHECKED, f"{text} Compare those with yours, or resume an nnx module.")
        return
    for node in nodes:
        reason = node.op.why_unknown_in_training()
        if reason and node.training is not False and not isinstance(node.op, ops.Augmentation):
            yield OpenPoint(
                Word.UNCHECKED,
                f"The port is unchecked in training at {node.name!r}, which {reason}. Compare it yourself.",
            )
