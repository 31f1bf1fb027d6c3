"""Where an optimizer's settings differ from those of a stored run."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from tfadam._resume.open_points import OpenPoint, Word
from tfadam._rule import Number
from tfadam._settings import CLIP_LIMITS, Settings, is_plain_number
from tfadam.checkpoint._for_resuming import StoredAdam, Topic, record_of

_COMPARED = ("variant", "learning_rate", "beta1", "beta2", "epsilon", "weight_decay", "nesterov", "lazy", *CLIP_LIMITS)
_STEPS_AHEAD = (0, 1, 10, 100, 1000)


def between(
    state: StoredAdam, groups: Sequence[Settings], step: int | None, written: Collection[str] = ()
) -> Iterator[OpenPoint]:
    """Yields a point for each setting that the file states and some group lacks, but for those that are `written`."""
    adam = record_of(state)
    # Only a configuration or a graph shows that a run did without decay or clipping.
    is_complete = "epsilon" not in state.assumed
    unknown = {*written, *state.assumed}
    if Topic.DECAY in adam.unsupported:
        unknown.add("weight_decay")
    if Topic.CLIPPING in adam.unsupported or Topic.GRADIENTS in adam.unsupported:
        unknown.update(CLIP_LIMITS)
    for name in _COMPARED:
        if name in unknown or (name not in state.settings and (name == "learning_rate" or not is_complete)):
            continue
        stored = state.settings.get(name, Settings._field_defaults[name])
        own = [getattr(group, name) for group in groups]
        if name == "weight_decay" and any(group.decays for group in groups):  # groups are how torch excludes from decay
            own = [group.weight_decay for group in groups if group.decays]
        if differing := [value for value in own if not _agree(stored, value, step or 0)]:
            yield OpenPoint(
                Word.SETTINGS, f"The file's run has {name}={stored!r}, but the optimizer has {differing[0]!r}."
            )


def _agree(stored: Number, own: Number, step: int) -> bool:
    if stored is own or (callable(stored) and stored == own):
        return True
    if callable(stored) or callable(own):
        return all(_are_close(_at(stored, step + ahead), _at(own, step + ahead)) for ahead in _STEPS_AHEAD)
    if is_plain_number(stored) and is_plain_number(own):
        return bool(np.float32(stored) == np.float32(own))
    if hasattr(own, "device"):
        return _are_close(stored, own)
    return bool(stored == own)


def _at(value: Number, step: int) -> Number:
    try:
        return value(step) if callable(value) else value
    except LookupError:  # a list of rates has ended
        return None


def _are_close(stored: Number, own: Number) -> bool:
    return stored is None or own is None or bool(np.isclose(float(stored), float(own), rtol=1e-5, atol=0))
