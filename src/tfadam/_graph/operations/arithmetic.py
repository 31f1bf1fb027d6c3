"""Operations on each element, and reductions."""

import functools
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from tfadam._graph.operations.registry import OPERATIONS, checked, operation, tensorflow_op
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
    "zeros_like": np.zeros_like, "ones_like": np.ones_like,
}  # fmt: skip
_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min, "prod": np.prod, "any": np.any, "all": np.all,
}  # fmt: skip
OPERATIONS.update({name: _broadcasting(function) for name, function in _ELEMENTWISE.items()})
OPERATIONS.update({name: _reduction(function) for name, function in _REDUCTIONS.items()})


@operation
def constant(value: Array) -> Array:
    checked(value.shape)
    return value.astype(np.float32, copy=False) if "float" in value.dtype.name else value


@operation
def identity(x: Array) -> Array:
    return x


@operation
def dropout(x: Array, rate: float | None = None) -> Array:
    """Changes nothing, as in inference. The rate is kept to be compared as a setting."""
    return x


@operation
def cast(x: Array, dtype: str) -> Array:
    return x.astype(np.float32 if "float" in dtype else np.dtype(dtype))


@operation
def rescale(x: Array, scale: npt.ArrayLike = 1.0, offset: npt.ArrayLike = 0.0) -> Array:
    return x * np.asarray(scale, np.float32) + np.asarray(offset, np.float32)


@tensorflow_op("Select")
def select(condition: Array, if_true: Array, if_false: Array) -> Array:
    """Computes TensorFlow 1's `where`, whose condition may be a vector over the first axis."""
    return np.where(condition.reshape(condition.shape + (1,) * (if_true.ndim - condition.ndim)), if_true, if_false)


@tensorflow_op("Relu")
def relu(x: Array, max_value: float | None = None, negative_slope: float = 0.0, threshold: float = 0.0) -> Array:
    rectified = (
        np.where(x > threshold, x, negative_slope * (x - threshold)) if negative_slope or threshold else x.clip(0)
    )
    return rectified if max_value is None else np.minimum(rectified, np.float32(max_value))


@tensorflow_op("Relu6")
def relu6(x: Array) -> Array:
    return x.clip(0, 6)


@operation
def leaky_relu(x: Array, negative_slope: float = 0.2) -> Array:
    return np.where(x > 0, x, x * negative_slope)


@operation
def prelu(x: Array, alpha: Array) -> Array:
    return np.where(x > 0, x, x * alpha)


@tensorflow_op("Elu")
def elu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x))


@tensorflow_op("Selu")
def selu(x: Array) -> Array:
    return 1.0507009873554805 * elu(x, alpha=1.6732632423543772)


@tensorflow_op("Sigmoid")
def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@operation
def hard_sigmoid(x: Array, slope: float) -> Array:
    """Computes a clipped line. The slope is 0.2 in Keras 2, and 1 / 6 in Keras 3 and torch."""
    return (x * slope + 0.5).clip(0, 1)


@operation
def hard_silu(x: Array) -> Array:
    return x * hard_sigmoid(x, slope=1 / 6)


@operation
def silu(x: Array) -> Array:
    return x * sigmoid(x)


@tensorflow_op("Softplus")
def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


@tensorflow_op("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


@operation
def mish(x: Array) -> Array:
    return x * np.tanh(softplus(x))


@tensorflow_op("Erf")
def erf(x: Array) -> Array:
    """Computes the error function by formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x, dtype=np.float64))
    series = np.polyval([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], t)
    return np.sign(x) * (1 - series * np.exp(-np.square(x, dtype=np.float64)))


@tensorflow_op("Erfc")
def erfc(x: Array) -> Array:
    return 1 - erf(x)


@operation
def gelu(x: Array, approximate: bool = False) -> Array:
    if approximate:
        return x / 2 * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    return x / 2 * (1 + erf(x / 2**0.5))


@tensorflow_op("LogSoftmax")
def log_softmax(x: Array, axis: int = -1) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@tensorflow_op("Softmax")
def softmax(x: Array, axis: int = -1) -> Array:
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


@operation
def unit_norm(x: Array, axis: npt.ArrayLike = -1) -> Array:
    return x / np.sqrt(np.maximum(np.square(x).sum(tuple(np.ravel(axis)), keepdims=True), 1e-12))
