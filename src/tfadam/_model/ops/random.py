"""Layers that draw random numbers in training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tfadam._model.ops.activations import SELU_ALPHA, SELU_SCALE
from tfadam._model.ops.base import Context, Draw, DrawKind, Identity, as_call
from tfadam._state import Array, Shape


def dropout_factor(context: Context, rate: float, shape: Shape, is_shared: bool = False) -> Array | None:
    """Returns what dropout multiplies by, or None where there is none."""
    kept = context.draw(Draw(DrawKind.MASK, shape, rate, is_shared)) if context.is_training and rate else None
    return None if kept is None else kept / (1 - rate)


@dataclass(frozen=True)
class Dropout(Identity):
    rate: float | None  # None if the run fed it
    shared_axes: tuple[int, ...] = ()  # along which the mask is the same, as the places of a SpatialDropout

    def run(self, context: Context, x: Array) -> Array:
        shape = tuple(1 if axis in self.shared_axes else size for axis, size in enumerate(x.shape))
        factor = dropout_factor(context, self.rate or 0.0, shape, is_shared=shape != x.shape)
        return x if factor is None else x * factor

    def why_unknown_in_training(self) -> str:
        return "is a dropout whose rate the run fed" if self.rate is None else ""


@dataclass(frozen=True)
class AlphaDropout(Identity):
    rate: float

    def run(self, context: Context, x: Array) -> Array:
        kept = context.draw(Draw(DrawKind.MASK, x.shape, self.rate)) if context.is_training and self.rate else None
        if kept is None:
            return x
        saturated = -SELU_ALPHA * SELU_SCALE
        scale = ((1 - self.rate) * (1 + self.rate * saturated**2)) ** -0.5
        return scale * (x * kept + saturated * (1 - kept) - saturated * self.rate)


@dataclass(frozen=True)
class GaussianNoise(Identity):
    stddev: float
    multiplies: bool = False  # by one plus the noise, as a GaussianDropout does

    def run(self, context: Context, x: Array) -> Array:
        noise = context.draw(Draw(DrawKind.NORMAL, x.shape)) if context.is_training and self.stddev else None
        if noise is None:
            return x
        return x * (1 + self.stddev * noise) if self.multiplies else x + self.stddev * noise


@dataclass(frozen=True)
class Augmentation(Identity):
    """A random change to an image. Two are compared by their settings, and neither is run."""

    kind: str  # Keras's class, such as "RandomFlip"
    settings: Mapping[str, Any] = field(hash=False)  # under Keras's names, with each factor as a range
    flips_both_or_none: bool = field(default=False, compare=False)  # as a RandomFlip does from Keras 3.6
    is_alike_for_a_batch: bool = field(default=False, compare=False)  # as a RandomContrast is in most versions

    @property
    def name(self) -> str:
        return self.kind

    def __str__(self) -> str:
        return as_call(self.kind, self.settings)

    def why_unknown_in_training(self) -> str:
        return "augments the data"
