"""Keeping `clipnorm` a limit on each of the run's variables, where a model joins or splits them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tfadam._resume.links import Link


class Share(NamedTuple):
    """Rows of a parameter that belong to one of the run's variables."""

    variable: int  # shares with the same number are clipped by their common norm
    rows: tuple[int, int] | None  # None for all; or, in a parameter with several shares, for some of its columns


def clipnorm_shares(links: Sequence[Link]) -> dict[str, list[Share]]:
    """Returns them by name, only for the parameters that are not exactly one variable."""
    links_of_key = Counter(link.key for link in links)
    links_of_name = Counter(link.name for link in links)
    numbers = {key: number for number, key in enumerate(links_of_key)}
    found = defaultdict(list)
    for link in links:
        if links_of_name[link.name] > 1:
            rows, *columns = link.where
            assert isinstance(rows, slice)
            found[link.name].append(Share(numbers[link.key], None if columns else (rows.start, rows.stop)))
        elif links_of_key[link.key] > 1:
            found[link.name].append(Share(numbers[link.key], None))
    return dict(found)
