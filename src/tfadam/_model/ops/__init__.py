"""The operations of a stored model. Each is a frozen record that tells its output's type, and runs in NumPy."""

from tfadam._model.ops.activations import LINEAR, Activation, PReLU, Rescaling
from tfadam._model.ops.attention import Attention, EmptyRows
from tfadam._model.ops.base import (
    UNKNOWN,
    BatchStatistic,
    Branch,
    Constant,
    Context,
    Draw,
    DrawKind,
    Identity,
    Input,
    Item,
    MovingStatistic,
    Op,
    Opaque,
    ReadVariable,
    Sizes,
    StopGradient,
    TensorType,
    UnknownInTraining,
)
from tfadam._model.ops.norms import BatchNorm, GroupNorm, LayerNorm, Normalization
from tfadam._model.ops.primitive import Primitive
from tfadam._model.ops.products import Dense, EinsumDense, Embedding
from tfadam._model.ops.random import AlphaDropout, Augmentation, Dropout, GaussianNoise
from tfadam._model.ops.recurrent import DropoutMasks, Recurrent
from tfadam._model.ops.resizing import Resize
from tfadam._model.ops.shapes import SplitTime
from tfadam._model.ops.windows import Convolution, Pooling, TransposedConvolution

__all__ = [
    "LINEAR",
    "UNKNOWN",
    "Activation",
    "AlphaDropout",
    "Attention",
    "Augmentation",
    "BatchNorm",
    "BatchStatistic",
    "Branch",
    "Constant",
    "Context",
    "Convolution",
    "Dense",
    "Draw",
    "DrawKind",
    "Dropout",
    "DropoutMasks",
    "EinsumDense",
    "Embedding",
    "EmptyRows",
    "GaussianNoise",
    "GroupNorm",
    "Identity",
    "Input",
    "Item",
    "LayerNorm",
    "MovingStatistic",
    "Normalization",
    "Op",
    "Opaque",
    "PReLU",
    "Pooling",
    "Primitive",
    "ReadVariable",
    "Recurrent",
    "Rescaling",
    "Resize",
    "Sizes",
    "SplitTime",
    "StopGradient",
    "TensorType",
    "TransposedConvolution",
    "UnknownInTraining",
]
