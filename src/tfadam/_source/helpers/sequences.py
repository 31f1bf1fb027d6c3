"""Masks and attention. The writer copies the helpers that a model needs."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def skip_padding(rnn, x, mask, first=None):
    """Runs the RNN over the steps that the mask keeps. Any other step repeats the output before it, as in Keras."""
    # A mask skips a step wherever it is, and Keras pads in front by default. torch needs the real steps first.
    x = x.take_along_dim((~mask).argsort(dim=1, stable=True)[..., None], 1)
    lengths = mask.sum(1)
    packed = pack_padded_sequence(x, lengths.clamp(min=1).cpu(), batch_first=True, enforce_sorted=False)
    outputs, last = rnn(packed, first)
    outputs, _ = pad_packed_sequence(outputs, batch_first=True, total_length=x.shape[1])
    seen = mask.cumsum(1)[..., None]
    outputs = outputs.take_along_dim((seen - 1).clamp(min=0), 1) * (seen > 0)
    has_steps = lengths[:, None] > 0  # an empty sequence keeps its first state
    if isinstance(rnn, nn.LSTM):
        return outputs, tuple(new.where(has_steps, old) for new, old in zip(last, first or (0, 0), strict=True))
    return outputs, last.where(has_steps, 0 if first is None else first)


def by_gate(linear, x, masks):
    """Applies a Linear, each of whose gates sees `x` under a dropout mask of its own."""
    weights = linear.weight.chunk(len(masks))
    y = torch.cat([F.linear(x * mask, weight) for mask, weight in zip(masks, weights, strict=True)], -1)
    return y if linear.bias is None else y + linear.bias


def masked_mean(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def causal_mask(query, key):
    return torch.ones(query.shape[1], key.shape[1], dtype=torch.bool, device=query.device).tril()


def masked_softmax(scores, allowed):
    """A query that may see nothing gets equal weights, where torch's attention would give NaN."""
    return scores.masked_fill(~allowed, torch.finfo(scores.dtype).min).softmax(-1)


def masked_softmax_or_zeros(scores, allowed):
    """A query that may see nothing gets zeros."""
    return masked_softmax(scores, allowed) * allowed


def penalized_softmax(scores, allowed):
    """Keras subtracts 1e9. A query that may see nothing then gets equal weights by rounding, but keeps a gradient."""
    return (scores - 1e9 * ~allowed).softmax(-1)


class Attention(nn.Module):
    """Keras's MultiHeadAttention, whose heads need not add up to the width of its input."""

    def __init__(self, heads, query, key, value, output, dropout=0.0):
        super().__init__()
        self.query, self.key, self.value, self.output = query, key, value, output
        self.heads, self.dropout = heads, dropout

    def by_head(self, query, key, value):
        projected = self.query(query), self.key(key), self.value(value)
        return [each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in projected]

    def forward(self, query, key, value, is_causal=False):
        dropout = self.dropout if self.training else 0.0
        x = F.scaled_dot_product_attention(*self.by_head(query, key, value), dropout_p=dropout, is_causal=is_causal)
        return self.output(x.transpose(1, 2).flatten(2))


class MaskedAttention(Attention):
    """It takes the keys that each query may see, and returns the weights of the keys too."""

    def __init__(self, softmax, **arguments):
        super().__init__(**arguments)
        self.softmax = softmax

    def forward(self, query, key, value, allowed=None):
        query, key, value = self.by_head(query, key, value)
        scores = query @ key.mT / query.shape[-1] ** 0.5
        weights = scores.softmax(-1) if allowed is None else self.softmax(scores, allowed)
        x = F.dropout(weights, self.dropout, self.training) @ value
        return self.output(x.transpose(1, 2).flatten(2)), weights


class AttentionScores(nn.Module):
    """The first half of Keras's MultiHeadAttention, for a model that uses only its scores."""

    def __init__(self, heads, query, key):
        super().__init__()
        self.heads, self.query, self.key = heads, query, key

    def forward(self, query, key):
        query, key = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in (self.query(query), self.key(key)))
        return query @ key.mT / query.shape[-1] ** 0.5
