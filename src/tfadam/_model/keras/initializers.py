"""Keras's initializers, as the distributions that they draw from."""

import math
import re
from collections.abc import Mapping
from typing import Any

from tfadam._model.keras import objects
from tfadam._model.keras.dialect import Dialect
from tfadam._model.records import Distribution, Initializer, VarianceScaling, Weight

_FAMILIES = {"glorot": (1.0, "fan_avg"), "he": (2.0, "fan_in"), "lecun": (1.0, "fan_in")}
_DISTRIBUTIONS = {
    "uniform": Distribution.UNIFORM,
    "normal": Distribution.TRUNCATED_NORMAL,
    "truncated_normal": Distribution.TRUNCATED_NORMAL,
    "untruncated_normal": Distribution.NORMAL,
}
_NUMBERS = ("value", "minval", "maxval", "mean", "stddev", "gain", "scale")
_EARLY_NAMES = {"zero": "zeros", "one": "ones", "uniform": "random_uniform", "normal": "random_normal"}


def read(serialized: object, weight: Weight, dialect: Dialect) -> Initializer:
    stored = objects.object_of(serialized)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", stored.name).lower().removesuffix("_initializer")
    name = _EARLY_NAMES.get(name, name)
    settings = stored.settings
    if not all(isinstance(value, (int, float)) for key, value in settings.items() if key in _NUMBERS):
        return Initializer(name)
    if name in ("zeros", "ones", "constant"):
        return Initializer(name, Distribution.CONSTANT, mean=settings.get("value", float(name == "ones")))
    if name == "random_uniform":
        low, high = settings.get("minval", -0.05), settings.get("maxval", 0.05)
        return Initializer(name, Distribution.UNIFORM, mean=(low + high) / 2, spread=(high - low) / 2)
    if name in ("random_normal", "truncated_normal"):
        distribution = Distribution.NORMAL if name == "random_normal" else Distribution.TRUNCATED_NORMAL
        return Initializer(name, distribution, mean=settings.get("mean", 0.0), spread=settings.get("stddev", 0.05))
    if name in ("orthogonal", "identity"):
        return Initializer(name, Distribution[name.upper()], spread=settings.get("gain", 1.0))
    return _scaled_by_a_fan(name, settings, weight, dialect) or Initializer(name or stored.description)


def _scaled_by_a_fan(name: str, settings: Mapping[str, Any], weight: Weight, dialect: Dialect) -> Initializer | None:
    family, _, distribution = name.partition("_")
    if name == "variance_scaling":
        scale, mode = settings.get("scale", 1.0), settings.get("mode", "fan_in")
        distribution = settings.get("distribution", "normal")
    elif family in _FAMILIES:
        scale, mode = _FAMILIES[family]
    else:
        return None
    if distribution not in _DISTRIBUTIONS or mode not in ("fan_in", "fan_out", "fan_avg"):
        return None
    for family, usual in _FAMILIES.items():  # early versions store each of these as a VarianceScaling
        if usual == (scale, mode) and distribution != "untruncated_normal":
            name = f"{family}_{distribution.removeprefix('truncated_')}"
    shape = weight.shape if len(weight.shape) > 1 else (math.prod(weight.shape),) * 2
    fan_in, fan_out = math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]
    if settings.get("input_axes") and settings.get("output_axes"):
        fan_in, fan_out = (math.prod(shape[axis] for axis in settings[key]) for key in ("input_axes", "output_axes"))
    spread = VarianceScaling(scale, mode, _fan(mode, fan_in, fan_out), makes_up_for_the_cut=dialect.since(2, 2))
    return Initializer(name, _DISTRIBUTIONS[distribution], spread=spread)


def _fan(mode: str, fan_in: int, fan_out: int) -> float:
    return max({"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode], 1)


def count_fans_by_axes(kernel: Weight, input_axes: list[int], dialect: Dialect) -> None:
    """Up to Keras 3.14, an einsum takes the first axes of its kernel for a window, as a convolution does."""
    initializer = kernel.initializer
    if initializer and isinstance(initializer.spread, VarianceScaling) and dialect.since(3, 15):
        fan_in = math.prod(kernel.shape[axis] for axis in input_axes)
        fan = _fan(initializer.spread.mode, fan_in, math.prod(kernel.shape) // fan_in)
        kernel.initializer = initializer._replace(spread=initializer.spread._replace(fan=fan))
