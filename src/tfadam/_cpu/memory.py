"""Which arrays share memory. Those must be updated one after the other."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from tfadam._state import Array


class Span(NamedTuple):
    """The addresses from an array's lowest byte to just past its highest."""

    start: int
    end: int


def span_of(first_element: int, shape: Sequence[int], byte_strides: Sequence[int], itemsize: int) -> Span:
    if 0 in shape:
        return Span(first_element, first_element)
    reaches = [(size - 1) * stride for size, stride in zip(shape, byte_strides)]
    backwards = sum(reach for reach in reaches if reach < 0)
    forwards = sum(reach for reach in reaches if reach > 0)
    return Span(first_element + backwards, first_element + forwards + itemsize)


def span_of_array(array: Array) -> Span:
    return span_of(array.ctypes.data, array.shape, array.strides, array.itemsize)


class Spans:
    """A set of spans that can be searched in logarithmic time."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._starts = sorted(span.start for span in spans)
        self._ends = sorted(span.end for span in spans)

    def count_overlapping(self, start: int, end: int) -> int:
        starting_before_it_ends = bisect.bisect_left(self._starts, end)
        ending_before_it_starts = bisect.bisect_right(self._ends, start)
        return starting_before_it_ends - ending_before_it_starts

    def is_shared(self, member: Span) -> bool:
        """Whether one of the spans overlaps any other."""
        return self.count_overlapping(member.start, member.end) > 1
