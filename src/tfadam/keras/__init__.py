"""TensorFlow 1's Adam, LazyAdam and their relatives as a Keras 3 optimizer."""

import keras as _keras

if not hasattr(_keras, "ops"):
    raise ImportError(
        "tfadam.keras needs Keras 3, but Keras 2 is installed. Upgrade Keras, or pass "
        "tfadam.tensorflow.AdamOptimizer to compile."
    )

from tfadam.keras._optimizer import Adam, AdamW
from tfadam.keras._resume import match, resume

__all__ = ["Adam", "AdamW", "match", "resume"]
