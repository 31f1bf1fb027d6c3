"""Keras's variables and tensors, on any backend."""

from typing import NamedTuple

import keras
import numpy as np

from tfadam._rule import Number, VariableState


class Update(NamedTuple):
    """One variable's part in a step."""

    variables: VariableState[keras.Variable]
    gradient: Number
    decays: bool


def name_of(variable: keras.Variable) -> str:
    return getattr(variable, "path", variable.name)


def unwrapped(variable: keras.Variable) -> Number:
    """Returns the backend's own variable or tensor. On TensorFlow, Keras hands optimizers those too."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def dtype_of(tensor: Number) -> str:
    return keras.backend.standardize_dtype(tensor.dtype)


def cast(value: Number, dtype: str) -> Number:
    if isinstance(value, (int, float, np.generic)):  # not through Keras's default dtype, which would round twice
        return keras.ops.convert_to_tensor(np.asarray(value, dtype), dtype)
    return keras.ops.cast(unwrapped(value), dtype)


def widened(gradient: Number) -> Number:
    return cast(gradient, "float64" if dtype_of(gradient) == "float64" else "float32")
