"""Dividing a large array into parts of bounded size."""

import math
from collections.abc import Iterator, Sequence


def cuts(shape: Sequence[int], most_elements: int) -> Iterator[tuple[slice, ...]]:
    """Yields indices that divide an array along its leading axes, in C order. A small one gets the empty index."""
    if math.prod(shape) <= most_elements:
        yield ()
        return
    rows_at_once = max(most_elements // math.prod(shape[1:]), 1)
    for first_row in range(0, shape[0], rows_at_once):
        for within_row in cuts(shape[1:], most_elements):
            yield (slice(first_row, first_row + rows_at_once), *within_row)
