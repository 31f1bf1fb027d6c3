"""What is known of the order in which layers run."""

import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeAlias, TypeVar


class Assumed(int):
    """A step that usually tells the order, such as a place in a list of layers, but need not."""


# A path from the outermost container in. A number orders the siblings; a name only tells them apart.
Position: TypeAlias = tuple[int | str, ...]

_Node = TypeVar("_Node", bound=Hashable)

_DIRECTIONS = re.compile(r"(?P<forward>fw|forward(_.*)?)|bw|backward(_.*)?")
_ATTENTION_PARTS = {"query": 0, "key": 1, "value": 2, "attention_output": 3, "output": 3, "out": 3}


def attention_part(name: str) -> int | None:
    return _ATTENTION_PARTS.get(name.strip("_").removesuffix("_dense"))


def from_names(names: Iterable[str], number: Callable[[str], int] = int) -> Position:
    """`dense_10` follows `dense_9`, which follows `dense`."""
    steps: list[int | str] = []
    for name in names:
        if direction := _DIRECTIONS.fullmatch(name):
            steps.append(0 if direction["forward"] else 1)
            continue
        pieces = re.split(r"_?(\d{1,9})", name)
        steps += [
            number(piece) if is_number else piece for piece, is_number in zip(pieces, itertools.cycle([False, True]))
        ]
        if len(pieces) == 1:
            steps += [number("-1"), ""]
    return tuple(steps)


def sort(positions: Sequence[Position | None]) -> tuple[list[int], bool] | None:
    """The indices in running order, and whether that is assumed; or None if the order of some two is unknown."""
    known = [position for position in positions if position is not None]
    if len(known) < len(positions):
        return None
    indices = sorted(range(len(known)), key=lambda index: [(isinstance(step, str), step) for step in known[index]])
    is_assumed = False
    for earlier, later in itertools.pairwise(indices):
        deciding = next(((a, b) for a, b in zip(known[earlier], known[later]) if a != b), None)
        if deciding is None or not all(isinstance(step, int) for step in deciding):
            return None
        is_assumed = is_assumed or any(isinstance(step, Assumed) for step in deciding)
    return indices, is_assumed


def inputs_first(outputs: Sequence[_Node], inputs_of: Callable[[_Node], Sequence[_Node]]) -> list[_Node]:
    """The nodes of a graph, each after all that it takes. Branches come whole, in the order of the arguments."""
    ordered = []
    seen = set()
    stack: list[tuple[_Node, bool]] = [(node, False) for node in reversed(outputs)]
    while stack:
        node, inputs_are_done = stack.pop()
        if inputs_are_done:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(each, False) for each in reversed(inputs_of(node))]
    return ordered
