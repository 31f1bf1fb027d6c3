"""The stored model: what the run computed, in training and in inference, and running that in NumPy."""

from tfadam._model import ops
from tfadam._model.evaluation import Evaluation, Pass
from tfadam._model.keras.objects import object_of, regularizer_of
from tfadam._model.outline import Outline, outline_of
from tfadam._model.reading import StoredModel, ops_of_a_keras_layer, read
from tfadam._model.records import (
    ActivityPenalty,
    Distribution,
    Graph,
    Initializer,
    KerasObject,
    Layer,
    Loss,
    LossTerm,
    Node,
    NoGraph,
    Regularizer,
    VarianceScaling,
    Weight,
    Wiring,
)
from tfadam.checkpoint._for_resuming import KerasLayer, LayerName

__all__ = [
    "ActivityPenalty",
    "Distribution",
    "Evaluation",
    "Graph",
    "Initializer",
    "KerasLayer",
    "KerasObject",
    "Layer",
    "LayerName",
    "Loss",
    "LossTerm",
    "NoGraph",
    "Node",
    "Outline",
    "Pass",
    "Regularizer",
    "StoredModel",
    "VarianceScaling",
    "Weight",
    "Wiring",
    "object_of",
    "ops",
    "ops_of_a_keras_layer",
    "outline_of",
    "read",
    "regularizer_of",
]
