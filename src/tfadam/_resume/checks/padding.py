"""The check of inference on padded sequences, and of whether the loss leaves their padding out."""

from typing import NamedTuple

import numpy as np

from tfadam._model import ops
from tfadam._resume.checks import batches, both_sides
from tfadam._resume.checks.batches import Padding, Template
from tfadam._resume.checks.both_sides import Batch, Bench, Numbers
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.port import NotRunError


class Padded(NamedTuple):
    points: list[OpenPoint]
    batch: Batch | None = None  # one on which the outputs agree


def check(bench: Bench) -> Padded:
    if not batches.has_sequences(bench.found):
        return Padded([])
    result = Padded([])
    for template in batches.templates(bench.found):
        try:
            if _run(bench, template, []).difference() and template.is_shrunk:
                continue
            result = _on(bench, template)
        except NotRunError as failure:
            result = Padded([both_sides.unchecked("on padded sequences", failure)])
            continue
        if not result.points or not template.is_shrunk:
            break
    # What a layer of the user's own did with the padding is unknown, and `unchecked` says so already.
    reached = bench.found.stored.leading_to(bench.found.compared_nodes)
    may_hide_a_mask = any(isinstance(node.op, ops.Opaque) and node.op.may_give_a_mask for node in reached)
    return Padded([]) if may_hide_a_mask and result.points else result


def _run(bench: Bench, template: Template, padding: list[Padding]) -> Batch:
    with bench.trial() as session:
        return session.run(batches.random_inputs(template, bench.found, 0, padding), False, Numbers())


def _on(bench: Bench, template: Template) -> Padded:
    for padding in Padding:
        try:
            batch = _run(bench, template, [padding])
        except NotRunError as failure:
            text = f"The model fails on sequences {padding.value}: {failure}."
            return Padded([OpenPoint(Word.OUTPUTS, text, failure.__cause__)])
        if difference := batch.difference():
            text = f"The outputs differ by {difference[1]:.2g} on sequences {padding.value}. {_cause(batch, padding)}"
            return Padded([OpenPoint(Word.OUTPUTS, text)])
    return Padded([], batch)


def _cause(batch: Batch, padding: Padding) -> str:
    masking = [
        node for node in batch.nodes if node.op.name == "masked_mean" or any("mask" in each for each in node.named)
    ]
    if not masking:
        return "No layer of the run skips them, and the model must not either."
    names = " and ".join(dict.fromkeys(repr(node.name) for node in masking[:3]))
    if padding is Padding.BEHIND:
        return f"The run masks them in {names}, and the model must do so there, and nowhere else."
    return (
        f"The run's mask in {names} skips a zero wherever it is, and pad_sequences pads in front by default. A length "
        "cannot tell that: move the padding to the back first."
    )


def of_the_loss(bench: Bench, padded: Batch | None) -> list[OpenPoint]:
    """Keras leaves out of its loss the steps of a mask that reaches an output. Only a Keras port shows that it does."""
    points = []
    for number, ending in bench.endings.items():
        mask = bench.found.stored.graph.output_masks.get(ending.output)
        of_port = padded.port.output_masks if padded else None
        if padded and of_port is not None:
            theirs, ours = padded.values.get(mask) if mask else None, of_port[number]
            if np.all((True if theirs is None else theirs) == (True if ours is None else ours)):
                continue
            if mask is None:
                text = (
                    f"Keras would leave masked steps out of the model's loss, but did not for {ending.output.name!r}."
                )
                points.append(OpenPoint(Word.LOSS, f"{text} Take the mask off the output."))
        if mask is not None:
            loss = bench.found.stored.model.loss
            over = "the others" if loss is None or loss.averages_over_unmasked_steps else "all steps"
            text = f"The run's loss left out the masked steps of {ending.output.name!r}, and took the mean over {over}."
            points.append(OpenPoint(Word.LOSS, f"{text} Yours must do the same."))
    return points
