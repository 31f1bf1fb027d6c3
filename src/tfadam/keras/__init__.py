"""TensorFlow 1's Adam, LazyAdam and their relatives as a Keras 3 optimizer."""

import typing as _typing

import keras as _keras

if not hasattr(_keras, "ops"):
    raise ImportError(
        "tfadam.keras needs Keras 3, but Keras 2 is installed. Upgrade Keras, or pass "
        "tfadam.tensorflow.AdamOptimizer to compile."
    )

from tfadam._support import lazy as _lazy
from tfadam.keras._optimizer import Adam, AdamW

if _typing.TYPE_CHECKING:
    from tfadam.keras._resume.resume import load_weights, match, resume
else:
    __getattr__ = _lazy.getter(__name__, load_weights="_resume.resume", match="_resume.resume", resume="_resume.resume")

__all__ = ["Adam", "AdamW", "load_weights", "match", "resume"]
