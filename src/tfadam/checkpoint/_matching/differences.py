"""Where an optimizer's settings differ from those of a stored run."""

from collections.abc import Sequence

import numpy as np

from tfadam._rule import Number
from tfadam._settings import CLIP_LIMITS, Settings, is_plain_number
from tfadam.checkpoint._pairing.found import Topic
from tfadam.checkpoint._read import StoredAdam, origin_of

_COMPARED = ("variant", "learning_rate", "beta1", "beta2", "epsilon", "weight_decay", "nesterov", "lazy", *CLIP_LIMITS)
_STEPS_AHEAD = (0, 1, 10, 100, 1000)


def between(
    state: StoredAdam, groups: Sequence[Settings], step: int | None, with_unsupported: bool = True
) -> list[str]:
    """Sentences. A setting agrees if any group has it, since groups are how torch excludes parameters from decay."""
    origin = origin_of(state)
    unsupported = origin.found.unsupported if origin else {}
    # Only a configuration shows that a run did without decay or clipping.
    is_complete = "epsilon" not in state.assumed and state.settings.get("variant") != "tf1"
    sentences = []
    for name in _COMPARED:
        if name in state.assumed or (name not in state.settings and (name == "learning_rate" or not is_complete)):
            continue
        if name == "weight_decay" and Topic.DECAY in unsupported:
            continue
        stored = state.settings.get(name, Settings._field_defaults[name])
        own = [getattr(group, name) for group in groups]
        agreeing = [value for value in own if _agree(stored, value, step or 0)]
        if not agreeing or (name == "weight_decay" and not stored and len(agreeing) < len(own)):
            differing = next(value for value in own if not _agree(stored, value, step or 0))
            sentences.append(f"The checkpoint's run had {name}={stored!r}, but the optimizer has {differing!r}.")
    if with_unsupported:
        sentences += [sentence for topic, sentence in unsupported.items() if topic is not Topic.RATE_NOT_STORED]
    return sentences


def _agree(stored: Number, own: Number, step: int) -> bool:
    if stored is own or (callable(stored) and stored == own):
        return True
    if callable(stored) or callable(own):
        return all(_are_close(_at(stored, step + ahead), _at(own, step + ahead)) for ahead in _STEPS_AHEAD)
    if is_plain_number(stored) and is_plain_number(own):
        return bool(np.float32(stored) == np.float32(own))
    return hasattr(own, "device") or bool(stored == own)  # a tensor on a device is not read


def _at(value: Number, step: int) -> Number:
    try:
        return value(step) if callable(value) else value
    except LookupError:  # a list of rates has ended
        return None


def _are_close(stored: Number, own: Number) -> bool:
    return stored is None or own is None or bool(np.isclose(float(stored), float(own), rtol=1e-5, atol=0))
