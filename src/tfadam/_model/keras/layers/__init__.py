"""Keras's layers as nodes: a function for each family of classes. Importing a module enters its functions."""

from tfadam._model.keras.layers import attention, convolutions, core, merges, norms, random, recurrent, wrappers
from tfadam._model.keras.layers.registry import build

__all__ = ["attention", "build", "convolutions", "core", "merges", "norms", "random", "recurrent", "wrappers"]
