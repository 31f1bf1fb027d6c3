"""What makes a gradient fit its variable. Every front end asks here, before it changes anything."""

from collections.abc import Sequence
from typing import TypeAlias

from tfadam._state import Array

_PartialShape: TypeAlias = Sequence[int | None]  # None is a size that a graph learns only when it runs


def mismatch(name: str, attribute: str, of_gradient: object, of_variable: object, remedy: str = "") -> str:
    sentences = [
        f"the gradient of {name!r} has {attribute} {of_gradient}, but the variable has {attribute} {of_variable}.",
        remedy,
        "Nothing was updated.",
    ]
    return " ".join(sentence for sentence in sentences if sentence)


def wrong_dtype(name: str, gradient_dtype: object, variable_dtype: object, converter: str) -> TypeError:
    return TypeError(mismatch(name, "dtype", gradient_dtype, variable_dtype, f"Convert it with {converter}."))


def check_dense_shape(name: str, gradient: _PartialShape, variable: _PartialShape) -> None:
    if not _may_be_equal(gradient, variable):
        raise ValueError(mismatch(name, "shape", tuple(gradient), tuple(variable)))


def check_sparse_shapes(name: str, values: _PartialShape, indices: _PartialShape, variable: _PartialShape) -> None:
    if len(indices) != 1 or len(variable) == 0 or not _may_be_equal(values, (*indices, *variable[1:])):
        raise ValueError(
            f"the gradient of {name!r} has values of shape {tuple(values)} at indices of shape {tuple(indices)}, "
            f"but the variable has shape {tuple(variable)}. Pass a vector of indices and one row for each. "
            "Nothing was updated."
        )


def check_indices(name: str, indices: Array, rows: int) -> None:
    outside = indices[(indices < 0) | (indices >= rows)]
    if outside.size:
        raise ValueError(
            f"the gradient of {name!r} has index {outside[0]}, but the variable has {rows} rows. Nothing was updated."
        )


def _may_be_equal(first: _PartialShape, second: _PartialShape) -> bool:
    return len(first) == len(second) and all(a is None or b is None or a == b for a, b in zip(first, second))
