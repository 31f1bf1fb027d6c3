"""Products, lookups, norms and attention."""

import numpy as np
import numpy.typing as npt

from tfadam._graph.operations.arithmetic import softmax
from tfadam._graph.operations.registry import checked, operation, tensorflow_op
from tfadam._state import Array


def with_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias


@operation
def dense(x: Array, kernel: Array, bias: Array | None = None, axes: int = 1) -> Array:
    checked([*x.shape[:-axes], *kernel.shape[axes:]])
    return with_bias(np.tensordot(x.astype(np.float32, copy=False), kernel, axes), bias)


@tensorflow_op("MatMul")
def matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    a, b = a.swapaxes(-1, -2) if transpose_a else a, b.swapaxes(-1, -2) if transpose_b else b
    checked([*a.shape[:-1], b.shape[-1]])
    return a @ b


@tensorflow_op("Einsum")
def einsum(a: Array, kernel: Array, bias: Array | None = None, *, equation: str) -> Array:
    # Two operands can give at most their outer product.
    checked([a.size * kernel.size // max(*a.shape, *kernel.shape, 1) ** 2])
    return with_bias(np.einsum(equation, a, kernel, optimize=True), bias)


@operation
def dot(a: Array, b: Array, axes: tuple[int, int]) -> Array:
    """Computes Keras's `Dot`, of two vectors or of two matrices for each sample."""
    a, b = np.moveaxis(a, axes[0], -1), np.moveaxis(b, axes[1], 1)
    if a.ndim == b.ndim == 2:
        return (a * b).sum(axis=1, keepdims=True)
    return matmul(a if a.ndim == 3 else a[:, None], b if b.ndim == 3 else b[..., None]).reshape(
        *a.shape[:-1], *b.shape[2:]
    )


@operation
def embedding(ids: Array, embeddings: Array, axis: npt.ArrayLike = 0) -> Array:
    (number,) = np.ravel(axis)
    checked([ids.size, embeddings.size // embeddings.shape[number]])
    return np.take(embeddings, ids.astype(np.int64), number)


def _along(x: Array, axes: tuple[int, ...], values: Array | None, default: float) -> Array:
    """Returns the values in the shape that broadcasts over all other axes of `x`."""
    if values is None:
        return np.array(default, np.float32)
    positive = [axis % x.ndim for axis in axes]
    return values.reshape([size if axis in positive else 1 for axis, size in enumerate(x.shape)])


@operation
def batch_norm(
    x: Array,
    moving_mean: Array,
    moving_variance: Array,
    epsilon: float,
    gamma: Array | None = None,
    beta: Array | None = None,
    axis: tuple[int, ...] = (-1,),
) -> Array:
    scale = _along(x, axis, gamma, 1) / np.sqrt(_along(x, axis, moving_variance, 1) + np.float32(epsilon))
    return (x - _along(x, axis, moving_mean, 0)) * scale + _along(x, axis, beta, 0)


@operation
def norm_of_this_batch(x: Array, epsilon: float, gamma: Array, beta: Array) -> Array:
    """Computes a batch norm as in training, which is how Keras 2 computes a layer norm in a graph."""
    return layer_norm(x, epsilon, axis=tuple(range(x.ndim - 1))) * gamma + beta


@operation
def normalization(x: Array, moving_mean: Array, moving_variance: Array, axis: tuple[int, ...] = (-1,)) -> Array:
    deviation = np.maximum(np.sqrt(_along(x, axis, moving_variance, 1)), np.float32(1e-7))
    return (x - _along(x, axis, moving_mean, 0)) / deviation


@operation
def layer_norm(
    x: Array, epsilon: float, gamma: Array | None = None, beta: Array | None = None, axis: tuple[int, ...] = (-1,)
) -> Array:
    centred = x - x.mean(axis, keepdims=True)
    return rms_norm(centred, epsilon, gamma, axis) + _along(x, axis, beta, 0)


@operation
def rms_norm(x: Array, epsilon: float, gamma: Array | None = None, axis: tuple[int, ...] = (-1,)) -> Array:
    return x / np.sqrt(np.square(x).mean(axis, keepdims=True) + np.float32(epsilon)) * _along(x, axis, gamma, 1)


@operation
def group_norm(x: Array, groups: int, epsilon: float, gamma: Array | None = None, beta: Array | None = None) -> Array:
    groups = x.shape[-1] if groups == -1 else groups
    normalized = layer_norm(x.reshape(len(x), -1, groups, x.shape[-1] // groups), epsilon, axis=(1, 3)).reshape(x.shape)
    return normalized * _along(x, (-1,), gamma, 1) + _along(x, (-1,), beta, 0)


@tensorflow_op("LRN")
def local_response_norm(
    x: Array, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Array:
    channels = np.arange(checked(x.shape[-1:] * 2)[0])
    is_near = (np.abs(channels[:, None] - channels) <= depth_radius).astype(np.float32)
    return x / (bias + alpha * (np.square(x) @ is_near)) ** beta


@operation
def masked_mean(x: Array, mask: Array, keepdims: bool = False) -> Array:
    weights = mask[..., None].astype(np.float32)
    return (x * weights).sum(axis=1, keepdims=keepdims) / weights.sum(axis=1, keepdims=keepdims)


@operation
def attention(
    query: Array,
    key: Array,
    value: Array,
    key_dim: int | None = None,
    scale: Array | None = None,
    value_mask: Array | None = None,
    attention_mask: Array | None = None,
    is_causal: bool = False,
    dropout: float = 0.0,
) -> Array:
    """Attends over (batch, time, heads, width), scaled by `key_dim`; or, without that, over (batch, time, width)."""
    has_heads = key_dim is not None
    query, key, value = (each.swapaxes(1, 2) if has_heads else each[:, None] for each in (query, key, value))
    if query.ndim != 4:
        raise ValueError("only attention over one axis is known")
    scores = matmul(query, key, transpose_b=True) * (1 if scale is None else scale) / (key_dim or 1) ** 0.5
    is_allowed = np.tril(np.ones(scores.shape[-2:], bool)) if is_causal else np.ones((), bool)
    if value_mask is not None:
        is_allowed = is_allowed & value_mask[:, None, None].astype(bool)
    if attention_mask is not None:
        is_allowed = is_allowed & (attention_mask[:, None] if attention_mask.ndim == 3 else attention_mask).astype(bool)
    attended = softmax(np.where(is_allowed, scores, np.float32(-1e9))) @ value
    return attended.swapaxes(1, 2) if has_heads else attended[:, 0]
