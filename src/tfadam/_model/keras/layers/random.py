"""Dropout, noise and augmentation."""

import math
from typing import Any

from tfadam._model import ops
from tfadam._model.keras.call import LayerCall, NotKnownError
from tfadam._model.keras.layers.convolutions import with_channels_last
from tfadam._model.keras.layers.registry import ALWAYS, layer
from tfadam._model.records import Node

_RESAMPLING = {"fill_mode": "reflect", "interpolation": "bilinear", "fill_value": 0.0}
# The settings of the usual augmentations, with the defaults that hold where a version does not state one.
_AUGMENTATIONS: dict[str, dict[str, Any]] = {
    "RandomFlip": {"mode": "horizontal_and_vertical"},
    "RandomRotation": {"factor": 0.0, **_RESAMPLING},
    "RandomZoom": {"height_factor": 0.0, "width_factor": None, **_RESAMPLING},
    "RandomTranslation": {"height_factor": 0.0, "width_factor": 0.0, **_RESAMPLING},
    "RandomContrast": {"factor": 0.0, "value_range": (0, 255)},
    "RandomBrightness": {"factor": 0.0, "value_range": (0, 255)},
}
_OTHER_AUGMENTATIONS = (
    "RandomHeight", "RandomWidth", "RandomShear", "RandomHue", "RandomSaturation", "RandomSharpness", "RandomInvert",
    "RandomGrayscale", "RandomColorJitter", "RandomColorDegeneration", "RandomPosterization", "RandomErasing",
    "RandomGaussianBlur", "RandomPerspective", "RandomElasticTransform", "RandAugment", "AugMix",
)  # fmt: skip


@layer("Dropout", passes_masks=ALWAYS)
def _dropout(call: LayerCall) -> Node:
    noise_shape = call.setting("noise_shape", None) or ()
    if noise_shape and len(noise_shape) != call.rank:
        raise NotKnownError(f"it has noise_shape={noise_shape}")
    shared_axes = tuple(axis for axis, size in enumerate(noise_shape) if size == 1)
    return call.apply(ops.Dropout(call.number("rate"), shared_axes), call.x)


@layer("SpatialDropout([123])D", passes_masks=ALWAYS)
def _spatial_dropout(call: LayerCall, rank: str) -> Node:
    call.without_effect("noise_shape")
    first = 2 if call.setting("data_format", None) == "channels_first" else 1
    return call.apply(ops.Dropout(call.number("rate"), tuple(range(first, first + int(rank)))), call.x)


@layer("AlphaDropout", passes_masks=ALWAYS)
def _alpha_dropout(call: LayerCall) -> Node:
    call.only_by_default("noise_shape")
    return call.apply(ops.AlphaDropout(call.number("rate")), call.x)


@layer("GaussianNoise", passes_masks=ALWAYS)
def _gaussian_noise(call: LayerCall) -> Node:
    return call.apply(ops.GaussianNoise(call.number("stddev")), call.x)


@layer("GaussianDropout", passes_masks=ALWAYS)
def _gaussian_dropout(call: LayerCall) -> Node:
    rate = call.number("rate")
    return call.apply(ops.GaussianNoise((rate / (1 - rate)) ** 0.5 if rate < 1 else 0.0, multiplies=True), call.x)


@layer(f"({'|'.join([*_AUGMENTATIONS, *_OTHER_AUGMENTATIONS])})")
def _augmentation(call: LayerCall, kind: str) -> Node:
    return with_channels_last(call, lambda x: call.apply(augmentation_of(call, kind), x))


def augmentation_of(call: LayerCall, kind: str) -> ops.Augmentation:
    call.without_effect("bounding_box_format")
    if kind not in _AUGMENTATIONS:  # it is only compared with its like, so its settings need no meaning
        names = [name for name in call.layer.config if name not in call.accounted_for]
        return ops.Augmentation(kind, {name: call.setting(name, None) for name in names})
    settings = {name: call.setting(name, default) for name, default in _AUGMENTATIONS[kind].items()}
    for name, value in settings.items():
        if name.endswith("factor") and isinstance(value, (int, float)):
            settings[name] = (value, value) if kind == "RandomContrast" else (-value, value)
    since = call.dialect.since
    if kind == "RandomContrast" and not since(2, 9):
        settings["value_range"] = (-math.inf, math.inf)
    is_by_image = kind != "RandomContrast" or since(3, 6) or (since(2, 9) and not since(2, 12))
    return ops.Augmentation(kind, settings, flips_both_or_none=since(3, 6), is_alike_for_a_batch=not is_by_image)
