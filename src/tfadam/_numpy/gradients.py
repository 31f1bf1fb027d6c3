"""Checking what the caller passes as parameters and gradients."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from tfadam._gradients import gradient_checks
from tfadam._state import Array
from tfadam._support.messages import listed

_DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


@dataclass(frozen=True, eq=False)
class IndexedSlices:
    """A sparse gradient: `values[i]` belongs to row `indices[i]`. Slices of one row are summed."""

    values: npt.ArrayLike
    indices: npt.ArrayLike


Gradient: TypeAlias = npt.ArrayLike | IndexedSlices | None


class CheckedSlices(NamedTuple):
    values: Array
    indices: Array


def named_parameters(params: Mapping[str, Array] | Iterable[Array]) -> dict[str, Array]:
    if isinstance(params, np.ndarray) or not isinstance(params, Iterable):
        raise TypeError(f"params is one {type(params).__name__}. Pass a dict or a list of arrays.")
    if isinstance(params, Mapping):
        named = dict(params)
    else:
        named = {str(position): array for position, array in enumerate(params)}
    if not named:
        raise ValueError("params is empty. Pass at least one array.")
    for name, array in named.items():
        _check_parameter(name, array)
    return named


def _check_parameter(name: str, array: Array) -> None:
    if not isinstance(array, np.ndarray):
        raise TypeError(
            f"the parameter {name!r} is a {type(array).__name__}, which cannot be updated in place. Pass a NumPy array."
        )
    if array.dtype.name not in _DTYPES or not array.dtype.isnative:
        raise TypeError(f"the parameter {name!r} has dtype {array.dtype}. Convert it to one of {', '.join(_DTYPES)}.")
    if not array.flags.writeable:
        raise read_only(name)
    if array.size and any(size > 1 and stride == 0 for size, stride in zip(array.shape, array.strides)):
        raise ValueError(f"the parameter {name!r} is broadcast: its elements share memory. Pass a copy.")


def read_only(name: str) -> ValueError:
    return ValueError(f"the parameter {name!r} is read-only. Pass a writable array. Nothing was updated.")


def in_order(grads: Mapping[str, Gradient] | Iterable[Gradient], params: Mapping[str, Array]) -> list[Gradient]:
    if isinstance(grads, Mapping):
        if grads.keys() != params.keys():
            raise _wrong_names(grads, params)
        return [grads[name] for name in params]
    if isinstance(grads, np.ndarray) or not isinstance(grads, Iterable):
        raise TypeError(f"grads is one {type(grads).__name__}. Pass a dict or a list, shaped like params.")
    ordered = list(grads)
    if len(ordered) != len(params):
        raise ValueError(
            f"there are {len(ordered)} gradients for {len(params)} parameters (pass None to skip). Nothing was updated."
        )
    return ordered


def _wrong_names(grads: Mapping[str, Gradient], params: Mapping[str, Array]) -> ValueError:
    problems = []
    if unknown := [name for name in grads if name not in params]:
        problems.append(f"there is no parameter named {listed(unknown)}")
    if missing := [name for name in params if name not in grads]:
        problems.append(f"there is no gradient for {listed(missing)} (pass None to skip)")
    return ValueError(f"{'; '.join(problems)}. Nothing was updated.")


def checked_dense(name: str, gradient: npt.ArrayLike, variable: Array) -> Array:
    array = _as_array(name, gradient, variable)
    gradient_checks.check_dense_shape(name, array.shape, variable.shape)
    return array


def checked_sparse(name: str, gradient: IndexedSlices, variable: Array) -> CheckedSlices:
    values = _as_array(name, gradient.values, variable)
    indices = np.asarray(gradient.indices)
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"the indices of {name!r} have dtype {indices.dtype}, but must be integers.")
    if indices.size == 0 and values.size == 0:  # an empty list has lost the shape of a row
        values = values.reshape(0, *variable.shape[1:])
    gradient_checks.check_sparse_shapes(name, values.shape, indices.shape, variable.shape)
    gradient_checks.check_indices(name, indices, rows=len(variable))
    return CheckedSlices(values, indices.astype(np.int64))


def _as_array(name: str, gradient: npt.ArrayLike, variable: Array) -> Array:
    """Returns the gradient as an array. Python's numbers take the variable's dtype. An array must have it already."""
    try:
        array = np.asarray(gradient)
    except (TypeError, ValueError) as error:
        raise TypeError(f"the gradient of {name!r} is not an array: {error}") from None
    if type(gradient) in (list, tuple, float, int, complex):
        is_real = array.dtype.kind in "fi"
        if is_real or (np.iscomplexobj(array) and np.iscomplexobj(variable)):
            return array.astype(variable.dtype)
    if array.dtype != variable.dtype:
        raise gradient_checks.wrong_dtype(name, array.dtype, variable.dtype, converter="astype")
    return array
