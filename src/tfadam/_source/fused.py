"""Operations that only the writer has. Most stand for several stored ones that are one module in torch."""

from collections.abc import Mapping
from dataclasses import dataclass

from tfadam._model import Layer, Regularizer, ops
from tfadam._model.ops.recurrent import SIGMOID, TANH


@dataclass(frozen=True)
class Separable(ops.Op):
    depthwise: Layer
    pointwise: Layer


@dataclass(frozen=True)
class Bidirectional(ops.Op):
    """It takes and gives each state for both directions in turn. Its sequence has them side by side, as torch's has."""

    forward: Layer
    backward: Layer


@dataclass(frozen=True, eq=False)
class MultiHeadAttention(ops.Op):
    attention: ops.Attention
    projections: Mapping[str, Layer]  # "query" and "key"; unless only the scores are used, also "value" and "output"


@dataclass(frozen=True)
class ActivityPenalty(ops.Op):
    regularizer: Regularizer
    is_divided_by_the_batch: bool


def what_torch_lacks(op: ops.Recurrent) -> str:
    """Returns why torch's own recurrent layers will not do, as in "has no recurrent dropout", or nothing."""
    activations = [TANH, ops.Activation("relu")] if op.cell == "SimpleRNN" else [TANH]
    if op.activation not in activations:
        return f"has no {op.activation.function} activation"
    if op.cell != "SimpleRNN" and op.recurrent_activation != SIGMOID:
        return f"has no {op.recurrent_activation.function} gates"
    if op.cell == "GRU" and not op.reset_after:
        return "resets the state after the product, and not before"
    if op.recurrent_dropout:
        return "has no recurrent dropout"
    return "has no dropout by gate" if op.dropout and op.masks is ops.DropoutMasks.ONE_FOR_EACH_GATE else ""
