"""Activations, and the other layers that treat each element on its own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from tfadam._model.ops.base import Context, NamedTypes, Op, TensorType, Types
from tfadam._state import Array

SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805
MASKED_SCORE = -1e9  # what Keras puts in place of a score that a mask hides
Factors: TypeAlias = float | tuple[float, ...]  # one number, or one for each channel


def erf(x: Array) -> Array:
    """Computes the error function by formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x, dtype=np.float64))
    series = np.polyval([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], t)
    return (np.sign(x) * (1 - series * np.exp(-np.square(x, dtype=np.float64)))).astype(x.dtype)


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x))


def softmax(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def _log_softmax(x: Array, axis: int | tuple[int, ...]) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _relu(x: Array, op: "Activation") -> Array:
    if op.slope or op.threshold:
        x = np.where(x > op.threshold, x, op.slope * (x - op.threshold))
    else:
        x = np.maximum(x, 0)
    return x if op.max_value is None else np.minimum(x, op.max_value)


ACTIVATIONS: dict[str, Callable[[Array, "Activation"], Array]] = {
    "linear": lambda x, op: x,
    "relu": _relu,
    "leaky_relu": lambda x, op: np.where(x > 0, x, x * op.slope),
    "elu": lambda x, op: _elu(x, op.alpha),
    "selu": lambda x, op: SELU_SCALE * _elu(x, SELU_ALPHA),
    "gelu": lambda x, op: x / 2 * (1 + erf(x / 2**0.5)),
    "gelu_by_tanh": lambda x, op: x / 2 * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))),
    "tanh": lambda x, op: np.tanh(x),
    "sigmoid": lambda x, op: _sigmoid(x),
    "hard_sigmoid": lambda x, op: (x * op.slope + 0.5).clip(0, 1),
    "silu": lambda x, op: x * _sigmoid(x),
    "hard_silu": lambda x, op: x * (x / 6 + 0.5).clip(0, 1),
    "mish": lambda x, op: x * np.tanh(np.logaddexp(x, 0)),
    "softplus": lambda x, op: np.logaddexp(x, 0),
    "softsign": lambda x, op: x / (1 + np.abs(x)),
    "exponential": lambda x, op: np.exp(x),
    "softmax": lambda x, op: softmax(x, op.axis),
    "log_softmax": lambda x, op: _log_softmax(x, op.axis),
}


@dataclass(frozen=True)
class Activation(Op):
    function: str = field(repr=False)  # a key of ACTIVATIONS
    slope: float = 0.0  # below zero, or of a hard sigmoid
    alpha: float = 1.0  # of an ELU
    max_value: float | None = None
    threshold: float = 0.0
    axis: int | tuple[int, ...] = -1  # of a softmax

    @property
    def name(self) -> str:
        return self.function

    def __call__(self, x: Array) -> Array:
        return ACTIVATIONS[self.function](x, self)

    def run(self, context: Context, x: Array) -> Array:
        return self(x)


LINEAR = Activation("linear")


@dataclass(frozen=True)
class PReLU(Op):
    def run(self, context: Context, x: Array, alpha: Array) -> Array:
        return np.where(x > 0, x, x * alpha)


@dataclass(frozen=True)
class Rescaling(Op):
    """`x * scale + offset`. Numbers for each channel lie along `axis`."""

    scale: Factors
    offset: Factors = 0.0
    axis: int = -1

    def run(self, context: Context, x: Array) -> Array:
        shape = (-1, *[1] * (x.ndim - 1 - self.axis % x.ndim))
        scale, offset = (np.reshape(np.array(each, np.float32), shape) for each in (self.scale, self.offset))
        return x * scale + offset

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        return TensorType(inputs[0].shape)
