"""The sentences that tell why layers cannot be paired. None offers an entry of `names` that may be wrong."""

from collections.abc import Iterable, Sequence

from tfadam._model.weights.groups import WeightGroup
from tfadam._resume.pairing.by_structure.forced import Lookalikes
from tfadam._resume.port import Port

_MOST_SHOWN = 4
_HOW_TO_NAME = "Say which is which in names={stored layer: the model's layer}"


def _shown(items: Iterable[str], most: int = _MOST_SHOWN) -> str:
    every = list(items)
    shown = ", ".join(every[:most])
    return shown if len(every) <= most else f"{shown} and {len(every) - most} more"


def _names(layers: Sequence[WeightGroup]) -> str:
    return _shown(repr(layer.name) for layer in layers)


def ambiguity(lookalikes: Lookalikes, port: Port) -> str:
    return (
        f"it is ambiguous which of the stored {_names(lookalikes.stored)} is which of the model's "
        f"{_names(lookalikes.in_port)}. {_HOW_TO_NAME}, or pass expected. {port.how_to_run}"
    ).strip()


def assumed_order(groups: Sequence[Lookalikes], port: Port) -> str:
    pairs = _shown(
        (f"{a.name!r} with {b.name!r}" for lookalikes in groups for a, b in zip(*lookalikes)), 2 * _MOST_SHOWN
    )
    return (
        f"Only the order in which they were made pairs {pairs}. Check these in `match`, and pass names for any that "
        f"differ, or pass expected. {port.how_to_run}"
    ).strip()


def contradiction(lookalikes: Lookalikes) -> str:
    stored, in_port = _names(lookalikes.stored), _names(lookalikes.in_port)
    return (
        f"it is ambiguous how the stored {stored} pair with the model's {in_port}: "
        f"their names say one thing, and their order another. {_HOW_TO_NAME}, or pass expected"
    )


def left_over(layers: Lookalikes) -> str:
    stored, in_port = (_shown(layer.summary() for layer in side) for side in layers)
    sentences = []
    if stored:
        sentences.append(f"the stored {stored} is left over, with no place in the model")
    if in_port:
        sentences.append(f"the model's {in_port} is left over, with nothing stored for it")
    sentences += dict.fromkeys(layer.refusal for layer in (*layers.stored, *layers.in_port) if layer.refusal)
    remedy = "Mend the model. If it is meant to differ, give names an entry of None for each such layer or scope"
    return f"{'; '.join(sentences)}. {remedy}"
