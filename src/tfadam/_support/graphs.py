"""Walking a graph of any kind of node."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

_Node = TypeVar("_Node", bound=Hashable)


def inputs_first(outputs: Sequence[_Node], inputs_of: Callable[[_Node], Sequence[_Node]]) -> list[_Node]:
    """Returns a graph's nodes, each after all that it takes. Branches come whole, in the order of the arguments."""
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
