"""Undoing what a trial run does to a port's Python objects, and to Python's and NumPy's random numbers."""

import contextlib
import functools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

Undo = Callable[[], object]
# A helper of the model is followed, and so is one of the helper's. A trainer with its loaders and loggers is not.
_DEEPEST_HELPER = 2
_LARGEST_ARRAY = 1 << 24  # bytes; a larger one is data


class Snapshot:
    """The attributes of a port's layers and of their helpers, with all that their containers hold.

    A front end says what a layer is, and adds its framework's own mutable types.
    """

    def __init__(self, port: object) -> None:
        self._undos: list[Undo] = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),
        ]
        seen: dict[int, object] = {}
        waiting = deque([(port, 0)])
        while waiting:
            item, depth = waiting.popleft()
            if not isinstance(item, (str, int, float, type(None))) and id(item) not in seen:
                seen[id(item)] = item
                waiting += self._remember(item, depth)

    def is_a_layer(self, item: object) -> bool:
        return False

    def undo_for(self, item: object) -> Undo | None:
        """Returns how to put back an object whose state is not in its attributes, or None for any other."""
        if isinstance(item, np.ndarray):
            return _undo_for_array(item)
        if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
            return functools.partial(item.setstate, item.getstate())
        if isinstance(item, np.random.RandomState):
            return functools.partial(item.set_state, item.get_state())
        if isinstance(item, np.random.Generator):
            return functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state)
        return None

    def undo(self) -> None:
        for undo in reversed(self._undos):
            undo()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.undo()

    def _remember(self, item: Any, depth: int) -> list[tuple[object, int]]:
        """Returns what the item holds, each with the number of helpers between it and the nearest layer."""
        if undo := self.undo_for(item):
            self._undos.append(undo)
            return []
        if self.is_a_layer(item):
            self._undos.append(functools.partial(_put_class_back, item, type(item)))
            return [(vars(item), 0)]
        if isinstance(item, dict):
            self._undos.append(functools.partial(_put_items_back, item, list(item.items())))
            return [(each, depth) for each in item.values()]
        if isinstance(item, (list, deque, set)):
            self._undos.append(functools.partial(_put_members_back, item, list(item)))
        if isinstance(item, (list, deque, set, tuple)):
            return [(each, depth) for each in item]
        if isinstance(item, MethodType):
            return [(item.__self__, depth)]
        if depth < _DEEPEST_HELPER and _is_a_helper(item):
            return [(vars(item), depth + 1)]
        return []


def _is_a_helper(item: object) -> bool:
    """Whether it is an object with attributes. Those of Python's own classes may be in use by other threads."""
    package = type(item).__module__.partition(".")[0]
    is_pythons_own = package in sys.stdlib_module_names and package not in ("types", "argparse")
    return hasattr(item, "__dict__") and not is_pythons_own and not isinstance(item, (type, ModuleType, FunctionType))


def _undo_for_array(array: Any) -> Undo:
    if array.flags.writeable and array.nbytes <= _LARGEST_ARRAY:
        return functools.partial(np.copyto, array, array.copy())
    return lambda: None


def _put_class_back(item: object, kind: type) -> None:
    if type(item) is not kind:
        item.__class__ = kind


def _are_the_same(now: list[Any], before: list[Any]) -> bool:
    return list(map(id, now)) == list(map(id, before))


def _put_items_back(mapping: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    if not _are_the_same(
        [each for item in mapping.items() for each in item], [each for item in items for each in item]
    ):
        mapping.clear()
        for key, value in items:
            mapping[key] = value


def _put_members_back(container: list[Any] | deque[Any] | set[Any], members: list[Any]) -> None:
    if _are_the_same(list(container), members):
        return
    container.clear()
    if isinstance(container, set):
        container.update(members)
    else:
        container.extend(members)
