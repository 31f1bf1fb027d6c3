"""Computing a small piece of a graph on stand-in numbers, to learn what it does however it is written."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from tfadam._state import Array
from tfadam.checkpoint._formats.tensorflow.graph_def import GraphDef, NodeDef, Output

_DEEPEST = 60


class UnknownError(Exception):
    """The piece has an operation, or needs a value, that is not known here."""


_OPERATIONS: dict[str, Callable[..., Array]] = {
    "Add": np.add, "AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply, "RealDiv": np.divide, "Div": np.divide,
    "Neg": np.negative, "Reciprocal": np.reciprocal, "Square": np.square, "Sqrt": np.sqrt, "Pow": np.power,
    "Abs": np.abs, "Sign": np.sign, "Minimum": np.minimum, "Maximum": np.maximum, "ClipByValue": np.clip,
    "Greater": np.greater, "Less": np.less, "IsInf": np.isinf, "IsFinite": np.isfinite,
    "Select": np.where, "SelectV2": np.where, "OnesLike": np.ones_like,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "L2Loss": lambda x: np.sum(x * x) / 2,
    "AddN": lambda *terms: functools.reduce(np.add, terms),
    "Pack": lambda *values: np.stack(values),
    "Rank": lambda x: np.array(x.ndim),
    "Range": lambda start, stop, step: np.arange(start, min(stop, 32), max(step, 1)),
}  # fmt: skip
# These spread one number over a shape, or add up a gradient's duplicate rows. The position is that of their value.
_PASSING = {"Fill": 1, "Tile": 0, "BroadcastTo": 0, "Reshape": 0, "UnsortedSegmentSum": 0}


class Evaluator:
    """The values of a piece of a graph. `given` has one for each tensor at which to stop."""

    def __init__(self, graph: GraphDef, given: Mapping[Output, Array]) -> None:
        self._graph = graph
        self._values = dict(given)

    def value(self, tensor: Output, depth: int = 0) -> Array:
        tensor = self._graph.origin(tensor)
        if tensor not in self._values:
            if depth > _DEEPEST:
                raise UnknownError
            try:
                with np.errstate(all="ignore"):
                    self._values[tensor] = np.asarray(self._compute(self._graph.nodes[tensor.node], depth + 1))
            except (ValueError, TypeError, IndexError):  # the stand-ins do not fit it
                raise UnknownError from None
        return self._values[tensor]

    def _compute(self, node: NodeDef, depth: int) -> Array:
        if (constant := node.constant()) is not None:
            return _without_its_shape(constant)
        if node.op in _PASSING:
            return self.value(node.inputs[_PASSING[node.op]], depth)
        if node.op == "Sum":
            terms = self.value(node.inputs[0], depth)
            if not terms.ndim:
                return terms
            axes = tuple(int(axis) for axis in self.value(node.inputs[1], depth).ravel())
            return terms.sum(axes, keepdims=bool(node.attributes.get("keep_dims")))
        if node.op not in _OPERATIONS:
            raise UnknownError
        return _OPERATIONS[node.op](*[self.value(each, depth) for each in node.inputs])


def _without_its_shape(constant: Array) -> Array:
    """Returns a uniform constant as one number.

    A constant that is all one number fits the stand-ins, whose shapes are not the real ones.
    """
    if constant.dtype.kind != "f":
        return constant
    if constant.size == 1 or not any(constant.strides):
        return np.array(constant.flat[0], np.float64)
    raise UnknownError


def constant_number(graph: GraphDef, tensor: Output, given: Mapping[Output, Array] | None = None) -> float | None:
    """Returns the tensor's value, if it is one number that is computed from constants and `given` alone."""
    try:
        value = Evaluator(graph, given or {}).value(tensor)
    except UnknownError:
        return None
    return float(value.item()) if value.size == 1 else None
