"""What is known of the order in which layers run."""

import enum
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias


class Chained(int):
    """A place in a chain, where each takes the output of the one before."""


class Assumed(int):
    """A place in the order of creation, which usually is the running order, but need not be."""


# A path from the outermost container in. A name only tells siblings apart. A plain number puts each after those
# that feed it, but says nothing of two that are side by side.
Position: TypeAlias = tuple[int | str, ...]


class Strength(enum.IntEnum):
    ASSUMED = 0
    RUNNING = 1
    CHAIN = 2


_DIRECTIONS = re.compile(r"(?P<forward>fw|forward(_.*)?)|bw|backward(_.*)?")
_ATTENTION_PARTS = {"query": 0, "key": 1, "value": 2, "attention_output": 3, "output": 3, "out": 3}


def attention_part(name: str) -> int | None:
    return _ATTENTION_PARTS.get(name.strip("_").removesuffix("_dense"))


def position_from_names(names: Iterable[str]) -> Position:
    """Returns the position that numbered names give: `dense_10` was made after `dense_9`, and that after `dense`."""
    steps: list[int | str] = []
    for name in names:
        if direction := _DIRECTIONS.fullmatch(name):
            steps.append(0 if direction["forward"] else 1)
        elif level := re.fullmatch(r"cell_(\d{1,9})", name):  # of a MultiRNNCell
            steps.append(Chained(level[1]))
        else:
            pieces = re.split(r"_?(\d{1,9})", name)
            steps += [Assumed(piece) if number % 2 else piece for number, piece in enumerate(pieces)]
            if len(pieces) == 1:
                steps += [Assumed(-1), ""]
    return tuple(steps)


def sort(positions: Sequence[Position | None]) -> tuple[list[int], Strength] | None:
    """Returns the indices in running order, and how sure that is; or None if the order of some two is unknown."""
    known = [position for position in positions if position is not None]
    if len(known) < len(positions):
        return None
    indices = sorted(range(len(known)), key=lambda index: [(isinstance(step, str), step) for step in known[index]])
    strength = Strength.CHAIN
    for earlier, later in itertools.pairwise(indices):
        deciding = next(((a, b) for a, b in zip(known[earlier], known[later]) if a != b), None)
        if deciding is None or not all(isinstance(step, int) for step in deciding):
            return None
        if any(isinstance(step, Assumed) for step in deciding):
            strength = Strength.ASSUMED
        elif not all(isinstance(step, Chained) for step in deciding):
            strength = min(strength, Strength.RUNNING)
    return indices, strength
