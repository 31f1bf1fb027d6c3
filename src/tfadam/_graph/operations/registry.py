"""The table itself, and the limit on what a file can make us allocate."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

OPERATIONS: dict[str, Callable[..., Any]] = {}
FUNCTION_OF_TENSORFLOW_OP: dict[str, Callable[..., Any]] = {}
MOST_ELEMENTS = 1 << 28


def operation(function: _Function) -> _Function:
    OPERATIONS[name_of(function)] = function
    return function


def tensorflow_op(*names: str) -> Callable[[_Function], _Function]:
    """Enters an operation that is also these ops of TensorFlow.

    It takes their inputs by position, and their attributes as keyword-only parameters of the same names.
    """

    def enter(function: _Function) -> _Function:
        FUNCTION_OF_TENSORFLOW_OP.update(dict.fromkeys(names, function))
        return operation(function)

    return enter


def name_of(function: Callable[..., Any]) -> str:
    return function.__name__.rstrip("_")


def checked(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape, unless a tensor of that shape would be past the limit."""
    if math.prod(map(int, shape)) > MOST_ELEMENTS:
        raise MemoryError
    return tuple(map(int, shape))
