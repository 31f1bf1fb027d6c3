"""TensorFlow's Adam optimizer, bit for bit, in TensorFlow, NumPy, PyTorch, JAX and Keras.

Importing this package loads no framework. `tfadam.tensorflow`, `tfadam.torch`, `tfadam.jax`,
`tfadam.keras` and `tfadam.checkpoint` load when they are first used.
"""

import importlib as _importlib
import typing as _typing

from tfadam._cpu.threads import get_num_threads, set_num_threads
from tfadam._numpy import Adam, IndexedSlices
from tfadam._state import AdamState

__version__ = "0.4.0"
__all__ = ["Adam", "AdamState", "IndexedSlices", "get_num_threads", "set_num_threads", "verify"]

if _typing.TYPE_CHECKING:
    from tfadam import checkpoint as checkpoint
    from tfadam import jax as jax
    from tfadam import keras as keras
    from tfadam import tensorflow as tensorflow
    from tfadam import torch as torch
    from tfadam._cli.verify.identify import verify
else:

    def __getattr__(name: str) -> object:
        if name in ("checkpoint", "jax", "keras", "tensorflow", "torch"):
            return _importlib.import_module(f"tfadam.{name}")
        if name == "verify":
            return _importlib.import_module("tfadam._cli.verify.identify").verify
        raise AttributeError(f"module 'tfadam' has no attribute {name!r}")
