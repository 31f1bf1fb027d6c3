"""Checking what the caller passes as parameters and gradients."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from tfadam._state import Array, listed

_DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


@dataclass(frozen=True, eq=False)
class IndexedSlices:
    """A sparse gradient: `values[i]` belongs to row `indices[i]`. Slices of one row are summed."""

    values: npt.ArrayLike
    indices: npt.ArrayLike


def named_parameters(params: Mapping[str, Array] | Iterable[Array]) -> dict[str, Array]:
    if isinstance(params, np.ndarray) or not isinstance(params, Iterable):
        raise TypeError(f"params is one {type(params).__name__}. Pass a dict or a list of arrays.")
    named = dict(params) if isinstance(params, Mapping) else {str(i): p for i, p in enumerate(params)}
    if not named:
        raise ValueError("params is empty. Pass at least one array.")
    for name, array in named.items():
        if not isinstance(array, np.ndarray):
            raise TypeError(
                f"the parameter {name!r} is a {type(array).__name__}, which cannot be updated in place. "
                "Pass a NumPy array."
            )
        if array.dtype.name not in _DTYPES or not array.dtype.isnative:
            raise TypeError(
                f"the parameter {name!r} has dtype {array.dtype}. Convert it to one of {', '.join(_DTYPES)}."
            )
        if not array.flags.writeable:
            raise read_only(name)
        if array.size and any(size > 1 and not stride for size, stride in zip(array.shape, array.strides)):
            raise ValueError(f"the parameter {name!r} is broadcast: its elements share memory. Pass a copy.")
    return named


def read_only(name: str) -> ValueError:
    return ValueError(f"the parameter {name!r} is read-only. Pass a writable array. Nothing was updated.")


def in_order(grads: Any, params: Mapping[str, Array]) -> list[Any]:
    if isinstance(grads, Mapping):
        if grads.keys() != params.keys():
            unknown = [name for name in grads if name not in params]
            missing = [name for name in params if name not in grads]
            problems = [f"there is no parameter named {listed(unknown)}"] * bool(unknown)
            problems += [f"there is no gradient for {listed(missing)} (pass None to skip)"] * bool(missing)
            raise ValueError(f"{'; '.join(problems)}. Nothing was updated.")
        return [grads[name] for name in params]
    if isinstance(grads, np.ndarray) or not isinstance(grads, Iterable):
        raise TypeError(f"grads is one {type(grads).__name__}. Pass a dict or a list, shaped like params.")
    if len(grads := list(grads)) != len(params):
        raise ValueError(
            f"there are {len(grads)} gradients for {len(params)} parameters (pass None to skip). Nothing was updated."
        )
    return grads


def checked_dense(name: str, gradient: Any, variable: Array) -> Array:
    gradient = _values(name, gradient, variable)
    if gradient.shape != variable.shape:
        raise ValueError(
            f"the gradient of {name!r} has shape {gradient.shape}, but the variable has shape "
            f"{variable.shape}. Nothing was updated."
        )
    return gradient


def checked_sparse(name: str, gradient: IndexedSlices, variable: Array) -> tuple[Array, Array]:
    values, indices = _values(name, gradient.values, variable), np.asarray(gradient.indices)
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"the indices of {name!r} have dtype {indices.dtype}, but must be integers.")
    if indices.size == values.size == 0:
        values = values.reshape(0, *variable.shape[1:])
    if indices.ndim != 1 or variable.ndim == 0 or values.shape != (len(indices), *variable.shape[1:]):
        raise ValueError(
            f"the gradient of {name!r} has values of shape {values.shape} at indices of shape "
            f"{indices.shape}, but the variable has shape {variable.shape}. Pass a vector of indices and "
            "one row for each. Nothing was updated."
        )
    if (outside := (indices < 0) | (indices >= len(variable))).any():
        raise ValueError(
            f"the gradient of {name!r} has index {indices[outside][0]}, but the variable has "
            f"{len(variable)} rows. Nothing was updated."
        )
    return values, indices.astype(np.int64)


def _values(name: str, gradient: Any, variable: Array) -> Array:
    try:
        array = np.asarray(gradient)
    except (TypeError, ValueError) as error:
        raise TypeError(f"the gradient of {name!r} is not an array: {error}") from None
    is_plain_python = type(gradient) in (list, tuple, float, int, complex)
    if is_plain_python and array.dtype.kind in "fi" + variable.dtype.kind.replace("V", ""):
        return array.astype(variable.dtype)
    if array.dtype != variable.dtype:
        raise TypeError(
            f"the gradient of {name!r} has dtype {array.dtype}, but the variable has dtype "
            f"{variable.dtype}. Convert it with astype. Nothing was updated."
        )
    return array
