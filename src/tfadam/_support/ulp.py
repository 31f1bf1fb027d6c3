"""Distances in ULP, units in the last place: 1 ULP is the gap between two neighbouring floats."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]


ROUNDING = 8  # what "agrees to rounding" allows, in ULP of an array's largest element


def ulps(a: Array, b: Array) -> int:
    """Returns the most representable numbers between two matching elements. -0 is not 0; NaN equals NaN."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        raise ValueError(f"{a.dtype}{list(a.shape)} cannot be compared with {b.dtype}{list(b.shape)}.")
    first = _ranks(a.ravel())
    second = _ranks(b.ravel())
    gaps = np.maximum(first, second) - np.minimum(first, second)
    both_are_nan = np.isnan(a) & np.isnan(b)
    return int(gaps[~both_are_nan.ravel()].max(initial=0))


def _ranks(floats: Array) -> Array:
    """Returns unsigned integers in the order of the floats, with no gaps."""
    bits = floats.view(f"u{floats.itemsize}")
    sign = bits.dtype.type(1 << (8 * floats.itemsize - 1))
    return np.where(bits & sign, ~bits, bits | sign)


def scaled_ulps(a: Array, b: Array) -> float:
    """Returns the largest difference, in ULP of the largest element: a measure that survives cancellation."""
    return float(np.abs(a - b).max() / np.spacing(np.abs(b).max()))
