"""Primitives that compute: on each element, in reductions, and in products."""

import functools
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from tfadam._model.ops.activations import erf as error_function
from tfadam._model.ops.base import checked
from tfadam._model.ops.primitive import ELEMENTWISE, FUNCTIONS, primitive, tensorflow_op
from tfadam._state import Array


def _broadcasting(function: Callable[..., Array]) -> Callable[..., Array]:
    def apply(*operands: Array) -> Array:
        checked(np.broadcast_shapes(*map(np.shape, operands)))
        return function(*operands)

    return apply


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def apply(x: Array, axis: npt.ArrayLike | None = None, keepdims: bool = False) -> Array:
        return function(x, axis=None if axis is None else tuple(np.ravel(axis).tolist()), keepdims=keepdims)

    return apply


_ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "add": lambda *terms: functools.reduce(np.add, terms),
    "multiply": lambda *factors: functools.reduce(np.multiply, factors),
    "maximum": lambda *values: functools.reduce(np.maximum, values),
    "minimum": lambda *values: functools.reduce(np.minimum, values),
    "average": lambda *terms: functools.reduce(np.add, terms) / len(terms),
    "squared_difference": lambda a, b: np.square(a - b),
    "divide_no_nan": lambda a, b: np.where(b == 0, 0, a / b),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "subtract": np.subtract, "divide": np.divide, "floor_divide": np.floor_divide, "mod": np.mod, "power": np.power,
    "negative": np.negative, "abs": np.abs, "square": np.square, "sqrt": np.sqrt, "exp": np.exp, "log": np.log,
    "log1p": np.log1p, "reciprocal": np.reciprocal, "floor": np.floor, "sign": np.sign, "sin": np.sin, "cos": np.cos,
    "tanh": np.tanh, "clip": np.clip, "where": np.where, "equal": np.equal, "not_equal": np.not_equal, "less": np.less,
    "less_equal": np.less_equal, "greater": np.greater, "greater_equal": np.greater_equal,
    "logical_and": np.logical_and, "logical_or": np.logical_or, "logical_not": np.logical_not,
    "zeros_like": np.zeros_like, "ones_like": np.ones_like, "erf": error_function,
    "erfc": lambda x: 1 - error_function(x),
}  # fmt: skip
_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min, "prod": np.prod, "any": np.any, "all": np.all,
}  # fmt: skip
FUNCTIONS.update({name: _broadcasting(function) for name, function in _ELEMENTWISE.items()})
FUNCTIONS.update({name: _reduction(function) for name, function in _REDUCTIONS.items()})
ELEMENTWISE.update(_ELEMENTWISE, ["cast"])


@primitive
def cast(x: Array, dtype: str) -> Array:
    if "float" not in dtype:
        return x.astype(dtype)
    return x if x.dtype.kind == "f" else x.astype(np.float32)


@tensorflow_op("Select")
def select(condition: Array, if_true: Array, if_false: Array) -> Array:
    """Computes TensorFlow 1's `where`, whose condition may be a vector over the first axis."""
    return np.where(condition.reshape(condition.shape + (1,) * (if_true.ndim - condition.ndim)), if_true, if_false)


@tensorflow_op("MatMul")
def matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    a, b = a.swapaxes(-1, -2) if transpose_a else a, b.swapaxes(-1, -2) if transpose_b else b
    checked([*a.shape[:-1], b.shape[-1]])
    return a @ b


@tensorflow_op("Einsum")
def einsum(a: Array, b: Array, *, equation: str) -> Array:
    # Two operands can give at most their outer product.
    checked([a.size * b.size // max(*a.shape, *b.shape, 1) ** 2])
    return np.einsum(equation, a, b, optimize=True)


@primitive
def dot(a: Array, b: Array, axes: tuple[int, int]) -> Array:
    """Computes Keras's `Dot`, of two vectors or of two matrices for each sample."""
    a, b = np.moveaxis(a, axes[0], -1), np.moveaxis(b, axes[1], 1)
    if a.ndim == b.ndim == 2:
        return (a * b).sum(axis=1, keepdims=True)
    product = matmul(a if a.ndim == 3 else a[:, None], b if b.ndim == 3 else b[..., None])
    return product.reshape(*a.shape[:-1], *b.shape[2:])


@primitive
def unit_norm(x: Array, axis: npt.ArrayLike = -1) -> Array:
    return x / np.sqrt(np.maximum(np.square(x).sum(tuple(np.ravel(axis)), keepdims=True), 1e-12))


@primitive
def masked_mean(x: Array, mask: Array, keepdims: bool = False) -> Array:
    """Averages a sequence over the times that its mask keeps."""
    weights = mask[..., None].astype(x.dtype)
    with np.errstate(invalid="ignore"):
        return (x * weights).sum(axis=1, keepdims=keepdims) / weights.sum(axis=1, keepdims=keepdims)


@tensorflow_op("LRN")
def local_response_norm(
    x: Array, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Array:
    channels = np.arange(checked(x.shape[-1:] * 2)[0])
    is_near = (np.abs(channels[:, None] - channels) <= depth_radius).astype(x.dtype)
    return x / (bias + alpha * (np.square(x) @ is_near)) ** beta
