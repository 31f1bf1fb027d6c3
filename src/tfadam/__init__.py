"""TensorFlow's Adam optimizer, bit for bit, in TensorFlow, NumPy, PyTorch, JAX and Keras.

Importing this package loads no framework. `tfadam.tensorflow`, `tfadam.torch`, `tfadam.jax`,
`tfadam.keras` and `tfadam.checkpoint` load when they are first used.
"""

import importlib as _importlib
import typing as _typing

from tfadam._kernels.threads import get_num_threads, set_num_threads
from tfadam._numpy import Adam, IndexedSlices
from tfadam._state import AdamState
from tfadam._verify.identify import verify

__all__ = ["Adam", "AdamState", "IndexedSlices", "get_num_threads", "set_num_threads", "verify"]


def __getattr__(name: str) -> _typing.Any:
    if name in ("checkpoint", "jax", "keras", "tensorflow", "torch"):
        return _importlib.import_module(f"tfadam.{name}")
    raise AttributeError(f"module 'tfadam' has no attribute {name!r}")
