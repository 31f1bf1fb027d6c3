"""The sentences that tell why a model does not match, each with the entry of `names` that would settle it."""

from collections.abc import Iterable, Mapping, Sequence

from tfadam._resume.layers import Layer, Model
from tfadam._resume.pairs import Rivals

_MOST_SHOWN = 40


def _shown(items: Iterable[str]) -> str:
    every = list(items)
    shown = ", ".join(every[:_MOST_SHOWN])
    return shown if len(every) <= _MOST_SHOWN else f"{shown}, ... ({len(every) - _MOST_SHOWN} more)"


def _summaries(layers: Sequence[Layer]) -> str:
    return _shown(layer.summary() for layer in layers)


def _entries(rivals: Rivals) -> str:
    """One tensor of each layer is enough."""
    entries = (f"{a.tensor_names()[0]!r}: {b.tensor_names()[0]!r}" for a, b in zip(rivals.stored, rivals.in_model))
    return f"names={{{_shown(entries)}}}"


def ambiguity(rivals: Rivals, model: Model) -> str:
    return (
        f"it is ambiguous which of the stored {_summaries(rivals.stored)} is which of the model's "
        f"{_summaries(rivals.in_model)}. {model.how_to_tell_order}Check this pairing, and pass {_entries(rivals)}"
    )


def assumed_order(partners: Mapping[Layer, Layer], model: Model) -> str:
    pairs = _shown(f"{stored.name!r} with {in_model.name!r}" for stored, in_model in partners.items())
    return (
        f"Only the order in which they were made pairs {pairs}. {model.how_to_tell_order}"
        "Check these, and pass names for any that differ."
    )


def contradiction(rivals: Rivals) -> str:
    return (
        f"it is ambiguous how the stored {_summaries(rivals.stored)} pair with the model's "
        f"{_summaries(rivals.in_model)}: their names say one thing, and the order of their calls another. "
        f"Check this pairing, and pass {_entries(rivals)}"
    )


def left_over(layers: Rivals) -> str:
    keys = [key for layer in layers.stored for key in layer.tensor_names()]
    names = [name for layer in layers.in_model for name in layer.tensor_names()]
    sentences = []
    if keys:
        sentences.append(f"the stored {_summaries(layers.stored)} is left over, with no place in the model")
    if names:
        sentences.append(f"the model's {_summaries(layers.in_model)} is left over, with nothing stored for it")
    sentences += dict.fromkeys(layer.refusal for layer in (*layers.stored, *layers.in_model) if layer.refusal)
    remedy = f"To go on without them, pass names={{{_shown(f'{name!r}: None' for name in (*keys, *names))}}}"
    if keys and names:
        remedy = f"To pair two, give an entry such as {keys[0]!r}: {names[0]!r}, and perhaps one in layouts. {remedy}"
    return f"{'; '.join(sentences)}. {remedy}"
