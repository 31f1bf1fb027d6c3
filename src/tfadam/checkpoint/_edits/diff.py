"""`tfadam diff`: how two checkpoints differ, a block of numbers at a time."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tfadam._state import Array
from tfadam._support.ulp import ulps
from tfadam.checkpoint._formats.source import Progress
from tfadam.checkpoint._tensors import StoredTensor

_BLOCK = 1 << 16


class Gap(NamedTuple):
    """How two tensors of one name differ."""

    largest: float | None = None  # infinite if only one side is NaN or infinite; None if it has no meaning
    largest_ulps: int | None = None  # only for floats of one dtype
    mismatch: str | None = None  # of shape, dtype or text


class Difference(NamedTuple):
    only_in_a: list[str]
    only_in_b: list[str]
    gaps: dict[str, Gap]
    identical: int

    @property
    def exists(self) -> bool:
        return bool(self.only_in_a or self.only_in_b or self.gaps)


def difference(a: Mapping[str, StoredTensor], b: Mapping[str, StoredTensor], progress: Progress) -> Difference:
    shared = [key for key in a if key in b]
    gaps = {}
    for key in shared:
        if gap := _gap(a[key], b[key]):
            gaps[key] = gap
        progress(a[key].nbytes)
    return Difference(
        only_in_a=[key for key in a if key not in b],
        only_in_b=[key for key in b if key not in a],
        gaps=gaps,
        identical=len(shared) - len(gaps),
    )


def _gap(a: StoredTensor, b: StoredTensor) -> Gap | None:
    """Returns how two tensors differ, or None if they are identical. Any NaN equals any other, and -0 is not 0."""
    if a.shape != b.shape:
        return Gap(mismatch=f"shape {list(a.shape)} against {list(b.shape)}")
    other_dtype = f"dtype {a.dtype} against {b.dtype}" if a.dtype != b.dtype else None
    if not (a.is_numeric and b.is_numeric):
        if other_dtype is None and np.array_equal(a.load(), b.load()):
            return None
        return Gap(mismatch=other_dtype or "other contents")

    counts_ulps = a.is_float and other_dtype is None
    largest = 0.0
    largest_ulps = 0
    for first, second in zip(a.blocks(_BLOCK), b.blocks(_BLOCK), strict=True):
        if other_dtype is None and np.array_equal(first.view(np.uint8), second.view(np.uint8)):
            continue
        largest = max(largest, _largest_gap(first, second))
        if counts_ulps:
            largest_ulps = max(largest_ulps, ulps(first.view(first.real.dtype), second.view(second.real.dtype)))
    if other_dtype is None and largest == 0 and largest_ulps == 0:
        return None
    return Gap(largest, largest_ulps if counts_ulps else None, other_dtype)


def _largest_gap(a: Array, b: Array) -> float:
    if a.dtype.kind in "iub" and b.dtype.kind in "iub":  # as Python's integers, which neither round nor overflow
        differs = a != b
        return float(np.abs(a[differs].astype(object) - b[differs].astype(object)).max(initial=0))
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    with np.errstate(invalid="ignore", over="ignore"):
        a, b = a.astype(wide), b.astype(wide)
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        largest = float(np.abs(a[differs] - b[differs]).max(initial=0))
    return math.inf if math.isnan(largest) else largest
