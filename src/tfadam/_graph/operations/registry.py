"""The table itself, and the limit on what a file can make us allocate."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

OPERATIONS: dict[str, Callable[..., Any]] = {}
MOST_ELEMENTS = 1 << 28


def operation(function: _Function) -> _Function:
    OPERATIONS[function.__name__.rstrip("_")] = function
    return function


def checked(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape, unless a tensor of that shape would be past the limit."""
    if math.prod(map(int, shape)) > MOST_ELEMENTS:
        raise MemoryError
    return tuple(map(int, shape))
