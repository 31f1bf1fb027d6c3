"""Keeping `clipnorm` a limit on each of the run's variables, where a model joins or splits them."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from tfadam._resume.port import Link, Share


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
