"""The equations of a jaxpr, computed in float32 whatever their own type of float."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

WITH_OWN_DERIVATIVE = ("custom_jvp_call", "custom_vjp_call")
_CALLS = ("pjit", "jit", "closed_call", "core_call", "checkpoint", "remat", "remat2", *WITH_OWN_DERIVATIVE)


def called_by(equation: Any) -> Any:
    """Returns the jaxpr that an equation only calls, with or without constants, or None."""
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def is_float(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating)


def in_float32(equation: Any, *operands: Any) -> Any:
    params = {name: np.dtype(np.float32) if is_float(each) else each for name, each in equation.params.items()}
    return equation.primitive.bind(*operands, **params)


def as_array(array: Any) -> Any:
    if jnp.issubdtype(getattr(array, "dtype", np.float32), jax.dtypes.prng_key):
        return array
    array = np.asarray(array)
    return array.astype(np.float32, copy=False) if is_float(array.dtype) else array
