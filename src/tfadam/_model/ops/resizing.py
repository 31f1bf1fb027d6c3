"""Resizing an image, as TensorFlow does it."""

from dataclasses import dataclass

import numpy as np

from tfadam._model.ops.base import Context, NamedTypes, Op, TensorType, Types, checked
from tfadam._state import Array


@dataclass(frozen=True)
class Resize(Op):
    """It has either a size or factors. In a TensorFlow 1 graph, the size is an input."""

    method: str  # "nearest", "bilinear" or "bicubic"
    size: tuple[int, ...] = ()
    factors: tuple[int, ...] = ()
    align_corners: bool = False
    half_pixel_centers: bool = True

    @property
    def tolerance(self) -> float:  # type: ignore[override]
        return 2e-3 if self.method == "bicubic" else 0.0  # TensorFlow reads its weights from a table of 1,024

    def run(self, context: Context, x: Array, size: Array | tuple[()] = ()) -> Array:
        new_sizes = np.multiply(x.shape[1:-1], self.factors) if self.factors else self.size or np.ravel(size)
        checked([len(x), *new_sizes, x.shape[-1]])
        for axis, (old, new) in enumerate(zip(x.shape[1:-1], new_sizes, strict=True), start=1):
            x = self._along(x, axis, old, int(new))
        return x

    def _along(self, x: Array, axis: int, old: int, new: int) -> Array:
        scale = np.float32((old - 1) / (new - 1) if self.align_corners and new > 1 else old / new)
        half = np.float32(0.5 if self.half_pixel_centers else 0)
        centres = (np.arange(new, dtype=np.float32) + half) * scale
        if self.method == "nearest":
            return x.take(np.floor(centres + 0.5 * self.align_corners).astype(int), axis, mode="clip")
        positions = centres - half
        reach = np.arange(-1, 3) if self.method == "bicubic" else np.arange(2)
        taps = np.floor(positions).astype(int) + reach[:, None]
        distances = np.abs(taps - positions)
        weights = (_cubic(distances) if self.method == "bicubic" else 1 - distances) * ((taps >= 0) & (taps < old))
        weights = (weights / weights.sum(axis=0)).astype(x.dtype).reshape(len(taps), -1, *[1] * (x.ndim - axis - 1))
        return np.sum([x.take(tap, axis, mode="clip") * weight for tap, weight in zip(taps, weights)], axis=0)

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        batch, *sizes, channels = inputs[0].sizes(len(self.size or self.factors) + 2)
        new_sizes = self.size or [size and size * factor for size, factor in zip(sizes, self.factors)]
        return TensorType((batch, *new_sizes, channels))


def _cubic(distance: Array) -> Array:
    """Returns the weights of Keys's kernel, with a = -0.5."""
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return np.where(distance <= 1, near, far)
