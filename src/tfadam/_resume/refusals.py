"""The sentences that tell why layers cannot be paired. None offers an entry of `names` that may be wrong."""

from collections.abc import Iterable, Sequence

from tfadam._resume.forced import Lookalikes
from tfadam._resume.layers import Layer, Model
from tfadam.checkpoint._for_resuming import Contents

_MOST_SHOWN = 4
PASS_EXPECTED = "Pass a real batch as example, and the old program's output on it as expected."
_HOW_TO_NAME = "Say which is which in names={stored layer: the model's layer}"


def _shown(items: Iterable[str], most: int = _MOST_SHOWN) -> str:
    every = list(items)
    shown = ", ".join(every[:most])
    return shown if len(every) <= most else f"{shown} and {len(every) - most} more"


def _names(layers: Sequence[Layer]) -> str:
    return _shown(repr(layer.name) for layer in layers)


def ambiguity(lookalikes: Lookalikes, model: Model) -> str:
    return (
        f"it is ambiguous which of the stored {_names(lookalikes.stored)} is which of the model's "
        f"{_names(lookalikes.in_model)}. {_HOW_TO_NAME}, or pass expected. {model.how_to_run}"
    ).strip()


def assumed_order(groups: Sequence[Lookalikes], model: Model) -> str:
    pairs = _shown(
        (f"{a.name!r} with {b.name!r}" for lookalikes in groups for a, b in zip(*lookalikes)), 2 * _MOST_SHOWN
    )
    return (
        f"Only the order in which they were made pairs {pairs}. Check these in `match`, and pass names for any that "
        f"differ, or pass expected. {model.how_to_run}"
    ).strip()


def contradiction(lookalikes: Lookalikes) -> str:
    stored, in_model = map(_names, lookalikes)
    return (
        f"it is ambiguous how the stored {stored} pair with the model's {in_model}: "
        f"their names say one thing, and their order another. {_HOW_TO_NAME}, or pass expected"
    )


def left_over(layers: Lookalikes) -> str:
    stored, in_model = (_shown(layer.summary() for layer in side) for side in layers)
    sentences = []
    if stored:
        sentences.append(f"the stored {stored} is left over, with no place in the model")
    if in_model:
        sentences.append(f"the model's {in_model} is left over, with nothing stored for it")
    sentences += dict.fromkeys(layer.refusal for layer in (*layers.stored, *layers.in_model) if layer.refusal)
    remedy = "Mend the model. If it is meant to differ, give names an entry of None for each such layer or scope"
    return f"{'; '.join(sentences)}. {remedy}"


def misfit_error(contents: Contents, problems: Sequence[str]) -> ValueError:
    """Returns the error that lists these problems, cut down to fit on one screen."""
    lines = [f"- {problem.removesuffix('.')}." for problem in dict.fromkeys(problems)]
    most = _MOST_SHOWN + 1
    if len(lines) > most + 1:
        lines[most:] = [f"- There are {len(lines) - most} more."]
    return ValueError("\n".join([f"{contents.source.path} does not fit the model. Nothing was changed.", *lines]))
