"""What a port leaves to its loader at one end, and to its loss at the other."""

from collections.abc import Iterator

from tfadam._model import Node, ops
from tfadam._resume.compare.endings import Ending
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.pairing.result import Correspondence


def notes(found: Correspondence) -> list[str]:
    texts = [
        "The model ends in log_softmax, which its loss must expect."
        if ending.log_softmax
        else f"The model leaves the last {ending.output.op.name} to its loss."
        for ending in found.endings.values()
        if not ending.is_exact
    ]
    if any(_left_to_the_loader(found)):
        texts.append("The model leaves the run's rescaling of its input to the loader.")
    return list(dict.fromkeys(texts))


def of_last_activations(found: Correspondence) -> Iterator[OpenPoint]:
    """Only a crossentropy can take the place of a last softmax or sigmoid."""
    loss = found.stored.model.loss
    for ending in found.endings.values():
        term = loss.terms.get(ending.output) if loss else None
        if not ending.is_exact and term and not term.may_take_logits:
            text = (
                f"{_what_differs(ending)}, but the run's loss was {term.function}, and no crossentropy. Mend the model."
            )
            yield OpenPoint(Word.OUTPUTS, text)


def _what_differs(ending: Ending) -> str:
    if ending.log_softmax:
        return f"The model ends in a log_softmax that {ending.output.name!r} does not"
    return f"The model lacks the last {ending.output.op.name} of {ending.output.name!r}"


def _left_to_the_loader(found: Correspondence) -> list[Node]:
    later_starts = [route.node for route in found.feed if route and not isinstance(route.node.op, ops.Input)]
    nodes = [node for node in found.stored.leading_to(later_starts) if found.stored.data_operands(node)]
    return [node for node in nodes if not node.op.is_idle_in_inference]


def of_rescaling(found: Correspondence) -> Iterator[OpenPoint]:
    if steps := _left_to_the_loader(found):
        shown = ", then ".join(f"{node.op} in {node.name!r}" for node in steps)
        text = f"The run rescales its input, by {shown}, and the model does not. Add that, or have your loader do it."
        yield OpenPoint(Word.INPUTS, text)


def of_augmentation(found: Correspondence) -> Iterator[OpenPoint]:
    reached = found.stored.leading_to(found.compared_nodes)
    theirs = [node.op for node in reached if isinstance(node.op, ops.Augmentation) and node.training is not False]
    ours = list(found.side.forward.augmentations)
    if lacking := [str(each) for each in theirs if each not in ours]:
        text = (
            f"The run augments its images by {', '.join(lacking)}. Do the same in your loader or your model: tfadam "
            "can compare only Keras's own layers for that."
        )
        yield OpenPoint(Word.INPUTS, text)
    if extra := [str(each) for each in ours if each not in theirs]:
        yield OpenPoint(Word.LAYERS, f"The model augments its images by {', '.join(extra)}, which the run did not.")
    elif not lacking and ours != theirs:
        order = ", ".join(each.name for each in theirs)
        yield OpenPoint(Word.LAYERS, f"The model augments its images in another order than the run's: {order}.")
