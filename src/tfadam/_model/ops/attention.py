"""Attention over one axis. The projections of a MultiHeadAttention are dense layers around it."""

import enum
from dataclasses import dataclass, field

import numpy as np

from tfadam._model.ops.activations import MASKED_SCORE, softmax
from tfadam._model.ops.arithmetic import matmul
from tfadam._model.ops.base import Context, NamedTypes, Op, TensorType, Types, checked
from tfadam._model.ops.random import dropout_factor
from tfadam._state import Array


class EmptyRows(enum.Enum):
    """What a query gets whose mask lets it see nothing."""

    MEAN_BY_ROUNDING = enum.auto()  # -1e9 is added to its scores, which float32 then loses, though not their gradient
    MEAN = enum.auto()  # of the values
    ZEROS = enum.auto()


@dataclass(frozen=True)
class Attention(Op):
    """It takes a query, a key and a value, each as (batch, time, heads, width) or, without heads, with three axes."""

    key_dim: int | None = None  # the scores are divided by its root; None if there are no heads
    is_additive: bool = False  # Bahdanau's scores, and not a product
    is_causal: bool = False
    dropout: float = 0.0
    empty_rows: EmptyRows = field(default=EmptyRows.MEAN, repr=False)
    returns_scores: bool = False

    def run(
        self,
        context: Context,
        query: Array,
        key: Array,
        value: Array,
        scale: Array | None = None,
        query_mask: Array | None = None,
        key_mask: Array | None = None,
        attention_mask: Array | None = None,
    ) -> Array | tuple[Array, Array]:
        has_heads = self.key_dim is not None
        query, key, value = (each.swapaxes(1, 2) if has_heads else each[:, None] for each in (query, key, value))
        scores = self._scores(query, key, scale)
        is_allowed = np.tril(np.ones(scores.shape[-2:], bool)) if self.is_causal else np.ones((), bool)
        if query_mask is not None:
            is_allowed = is_allowed & query_mask[:, None, :, None].astype(bool)
        if key_mask is not None:
            is_allowed = is_allowed & key_mask[:, None, None].astype(bool)
        if attention_mask is not None:
            is_allowed = is_allowed & np.expand_dims(attention_mask, (1,) * (attention_mask.ndim == 3)).astype(bool)
        weights = softmax(np.where(is_allowed, scores, MASKED_SCORE))
        weights = weights * is_allowed if self.empty_rows is EmptyRows.ZEROS else weights
        factor = dropout_factor(context, self.dropout, weights.shape if has_heads else weights[:, 0].shape)
        dropped = weights if factor is None else weights * factor.reshape(weights.shape)
        attended = (dropped @ value).swapaxes(1, 2) if has_heads else (dropped @ value)[:, 0]
        if not self.returns_scores:
            return attended
        return attended, weights if has_heads else dropped[:, 0]

    def _scores(self, query: Array, key: Array, scale: Array | None) -> Array:
        factor = 1 if scale is None else scale
        if self.is_additive:
            checked([*query.shape, key.shape[-2]])
            return (factor * np.tanh(query[..., None, :] + key[..., None, :, :])).sum(-1)
        return matmul(query, key, transpose_b=True) * factor / (self.key_dim or 1) ** 0.5

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        query, key, value = (each.sizes(3 if self.key_dim is None else 4) for each in inputs)
        attended = TensorType((*query[:2], *value[2:]))
        scores = TensorType((query[0], *query[2:-1], query[1], key[1]))
        return TensorType(None, items=(attended, scores)) if self.returns_scores else attended
