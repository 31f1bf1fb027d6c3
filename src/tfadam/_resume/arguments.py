"""The check on the arguments that `resume`, `match`, `restore` and `save` share, before any work is done."""

import difflib
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tfadam._resume.optimizer.settings import EXCLUSIONS, OTHER_SPELLINGS
from tfadam._settings import Settings

_OF_EVERY_HOST = (*OTHER_SPELLINGS, *(set(Settings._fields) - {"maximize"}), "betas", "step", "forget_bias", EXCLUSIONS)
_ARGUMENTS = ("example", "expected", "accept", "names", "layouts")


def _wrong(name: str, value: object, wanted: str) -> TypeError:
    return TypeError(f"{name} is {value!r:.80}, but must be {wanted}. Nothing was changed.")


def check_corrections(names: object, layouts: object) -> None:
    wanted_names = 'a dict from stored names to the model\'s, such as {"dense/kernel": "head.weight"}, or a function'
    if isinstance(names, Mapping):
        for key, name in names.items():
            if not (isinstance(key, str) and (name is None or isinstance(name, str))):
                raise _wrong("an entry of names", {key: name}, "from a stored name to one in the model, or to None")
    elif not (names is None or callable(names)):
        raise _wrong("names", names, wanted_names)

    if not (layouts is None or isinstance(layouts, Mapping)):
        raise _wrong("layouts", layouts, 'a dict such as {"head.weight": (1, 0)}')
    for key, layout in (layouts or {}).items():
        are_axes = isinstance(layout, Iterable) and all(isinstance(axis, numbers.Integral) for axis in layout)
        if not (isinstance(key, str) and (layout is None or isinstance(layout, str) or callable(layout) or are_axes)):
            raise _wrong("an entry of layouts", {key: layout}, "from a name to an order of axes, a function or None")


def check_keywords(keywords: Mapping[str, Any], of_the_host: Collection[str]) -> None:
    """Checks those that `Settings` does not."""
    known = [*_OF_EVERY_HOST, *of_the_host]
    for keyword in keywords:
        if keyword not in known:
            close = difflib.get_close_matches(keyword, [*known, *_ARGUMENTS], n=1)
            remedy = f"Did you mean {close[0]!r}?" if close else f"The settings are {', '.join(sorted(known))}."
            raise TypeError(f"{keyword!r} is no argument of this call. {remedy} Nothing was changed.")
    step = keywords.get("step", 0)
    if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
        raise _wrong("step", step, "the number of steps taken")
    if not isinstance(keywords.get("forget_bias") or 0, numbers.Real):
        raise _wrong("forget_bias", keywords["forget_bias"], "a number")
    exclusions = keywords.get(EXCLUSIONS) or ()
    if not (isinstance(exclusions, Collection) and all(isinstance(each, str) for each in exclusions)):
        raise _wrong(EXCLUSIONS, exclusions, 'a list of names or patterns, such as ["bias"]')
