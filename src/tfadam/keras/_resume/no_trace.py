"""Running a Keras model in float32, so that it leaves no trace."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from tfadam._resume.port import Snapshot, Undo
from tfadam._state import Array


def as_array(tensor: Any) -> Array:
    array = np.asarray(keras.ops.convert_to_numpy(tensor))
    return array.astype(np.float32, copy=False) if "float" in array.dtype.name else array


def layers_in(operation: keras.Operation) -> list[keras.Layer]:
    """Returns the layer and all that it holds. Keras has no public way, but for models."""
    return operation._flatten_layers() if isinstance(operation, keras.Layer) else []


@contextlib.contextmanager
def in_float32(operation: keras.Operation) -> Iterator[None]:
    layers = layers_in(operation)
    policies = {layer: layer.dtype_policy for layer in layers if layer.dtype_policy.name.startswith("mixed")}
    try:
        for layer in policies:
            layer.dtype_policy = "float32"
        yield
    finally:
        for layer, policy in policies.items():
            layer.dtype_policy = policy


class _ModelSnapshot(Snapshot):
    def is_a_layer(self, item: object) -> bool:
        return isinstance(item, keras.Operation)

    def undo_for(self, item: object) -> Undo | None:
        if isinstance(item, (keras.Variable, keras.KerasTensor, keras.optimizers.Optimizer)):
            return lambda: None  # a trial runs in a stateless scope, or on symbols
        return super().undo_for(item)


@contextlib.contextmanager
def leaving_no_trace(layer: keras.Operation) -> Iterator[None]:
    """Undoes what a call does. Keras itself notes a symbolic one in each layer, and so in the model's summary."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_ModelSnapshot(layer).undone())
        if keras.backend.backend() == "torch":
            stack.enter_context(importlib.import_module("torch").random.fork_rng([]))
        yield
