"""Operations without weights or modes. Each is a function in a table, which takes its attributes as keywords."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tfadam._model.ops.base import UNKNOWN, Context, NamedTypes, Op, Size, TensorType, Types, as_call
from tfadam._state import Array

_Function = TypeVar("_Function", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
FUNCTION_OF_TENSORFLOW_OP: dict[str, Callable[..., Any]] = {}
ELEMENTWISE: set[str] = set()
# Two sizes for the batch, and two for the other unknown axes, which many numbers divide.
_TRIAL_SIZES = ((2, 60), (3, 120))


def primitive(function: _Function) -> _Function:
    FUNCTIONS[name_of(function)] = function
    return function


def tensorflow_op(*names: str) -> Callable[[_Function], _Function]:
    """Enters a primitive that is also these ops of TensorFlow.

    It takes their inputs by position, and their attributes as keyword-only parameters of the same names.
    """

    def enter(function: _Function) -> _Function:
        FUNCTION_OF_TENSORFLOW_OP.update(dict.fromkeys(names, function))
        return primitive(function)

    return enter


def name_of(function: Callable[..., Any]) -> str:
    return function.__name__.rstrip("_")


@dataclass(frozen=True, eq=False)
class Primitive(Op):
    function: str
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.function

    def __str__(self) -> str:
        return as_call(self.name, {name: value for name, value in self.attributes.items() if value is not False})

    def run(self, context: Context, *inputs: Array, **named: Array) -> Any:
        return FUNCTIONS[self.function](*inputs, **named, **self.attributes)

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        shapes = [each.shape for each in inputs if each.shape is not None]
        if len(shapes) < len(inputs) or named:
            return UNKNOWN
        if self.function in ELEMENTWISE:
            rank = max(map(len, shapes))
            columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))
            return TensorType(tuple(map(_broadcast, columns)), self._dtype(inputs))
        if self.function == "concatenate":
            axis = self.attributes["axis"] % len(shapes[0])
            sizes = [_total(each) if number == axis else _common(each) for number, each in enumerate(zip(*shapes))]
            return TensorType(tuple(sizes), self._dtype(inputs))
        return self._type_by_trial(inputs)

    def _dtype(self, inputs: Types) -> str:
        samples = [np.ones((1,) * len(each.shape or ()), each.dtype) for each in inputs]
        return _dtype_of(self.run(Context(), *samples))

    def _type_by_trial(self, inputs: Types) -> TensorType:
        """Runs on zeros that take no memory, with two guesses at the unknown sizes. What differs is unknown."""
        try:
            first, second = (
                np.asarray(self.run(Context(), *map(functools.partial(_zeros, *guess), inputs)))
                for guess in _TRIAL_SIZES
            )
        except (ValueError, IndexError, MemoryError):  # the guesses do not fit; a run on real sizes will tell
            return UNKNOWN
        if first.ndim != second.ndim:
            return UNKNOWN
        return TensorType(tuple(a if a == b else None for a, b in zip(first.shape, second.shape)), _dtype_of(first))


def _zeros(batch: int, length: int, type_: TensorType) -> Array:
    shape = [(length if axis else batch) if size is None else size for axis, size in enumerate(type_.shape or ())]
    return np.broadcast_to(np.zeros((), type_.dtype), shape)


def _dtype_of(array: Array) -> str:
    return "float32" if array.dtype.kind == "f" else array.dtype.name


def _broadcast(sizes: tuple[Size, ...]) -> Size:
    return next((size for size in sizes if size not in (1, None)), None if None in sizes else 1)


def _common(sizes: tuple[Size, ...]) -> Size:
    return next((size for size in sizes if size is not None), None)


def _total(sizes: tuple[Size, ...]) -> Size:
    return None if None in sizes else sum(size or 0 for size in sizes)
