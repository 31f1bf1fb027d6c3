"""Pieces of error messages."""

from collections.abc import Iterable


def listed(names: Iterable[object], most: int | None = 10) -> str:
    """The names in quotes, cut off after `most` of them."""
    quoted = [repr(name) for name in names]
    if most is None or len(quoted) <= most:
        return ", ".join(quoted)
    return f"{', '.join(quoted[:most])} and {len(quoted) - most} more"
