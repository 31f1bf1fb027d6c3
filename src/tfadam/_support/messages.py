"""Pieces of error messages, and the category of our warnings."""

from collections.abc import Iterable


class Caution(UserWarning):
    """A warning of tfadam's. The result beside it is right, or is TensorFlow's own; a wrong one gets an error."""


def listed(names: Iterable[object], most: int | None = 10) -> str:
    """Returns the names in quotes, cut off after `most` of them."""
    quoted = [repr(name) for name in names]
    if most is None or len(quoted) <= most:
        return ", ".join(quoted)
    return f"{', '.join(quoted[:most])} and {len(quoted) - most} more"


def in_brackets(text: str) -> str:
    """Returns a remark to put after a word, such as a line of the user's code, or nothing if there is none."""
    return f" ({text})" if text else ""
