"""Primitives that move numbers, or compute with shapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from tfadam._model.ops.base import Context, NamedTypes, Op, TensorType, Types, checked
from tfadam._model.ops.primitive import primitive, tensorflow_op
from tfadam._state import Array


def _integers(value: npt.ArrayLike) -> list[int]:
    return np.ravel(value).astype(np.int64).tolist()


@tensorflow_op("Shape")
def shape(x: Array) -> Array:
    return np.array(x.shape, np.int64)


@tensorflow_op("Reshape")
def reshape(x: Array, shape: npt.ArrayLike, keeps_batch: bool = False) -> Array:
    sizes = [len(x), *_integers(shape)] if keeps_batch else _integers(shape)
    if sizes and -1 not in sizes and math.prod(sizes) != x.size:  # the run's batch size is baked in
        sizes[0] = -1
    return x.reshape(sizes)


@tensorflow_op("Transpose")
def transpose(x: Array, axes: npt.ArrayLike | None = None) -> Array:
    return x.transpose(None if axes is None else _integers(axes))


@primitive
def move_axis(x: Array, source: int, destination: int) -> Array:
    return np.moveaxis(x, source, destination)


@tensorflow_op("ExpandDims")
def expand_dims(x: Array, axis: npt.ArrayLike) -> Array:
    return np.expand_dims(x, _integers(axis))


@primitive
def squeeze(x: Array, axis: npt.ArrayLike = ()) -> Array:
    return x.squeeze(tuple(_integers(axis)) or None)


@primitive
def concatenate(*parts: Array, axis: npt.ArrayLike = -1) -> Array:
    checked([sum(part.size for part in parts)])
    return np.concatenate(parts, _integers(axis)[0])


@tensorflow_op("Pack")
def stack(*parts: Array, axis: int = 0) -> Array:
    checked([sum(part.size for part in parts)])
    return np.stack(parts, axis)


@primitive
def unstack(x: Array, axis: int = 0) -> tuple[Array, ...]:
    return tuple(np.moveaxis(x, axis, 0))


@primitive
def split(x: Array, axis: npt.ArrayLike, count: int = 0, sizes: npt.ArrayLike = ()) -> tuple[Array, ...]:
    (axis,) = _integers(axis)
    given = _integers(sizes)
    lengths = [x.shape[axis] - sum(given) - 1 if size == -1 else size for size in given]
    return tuple(np.split(x, np.cumsum(lengths)[:-1] if lengths else min(count, x.shape[axis] + 1), axis))


@tensorflow_op("Slice")
def slice_(x: Array, begin: npt.ArrayLike, size: npt.ArrayLike) -> Array:
    return x[tuple(slice(start, None if n < 0 else start + n) for start, n in zip(_integers(begin), _integers(size)))]


@primitive
def strided_slice(x: Array, begin: Array, end: Array, strides: Array, **masks: int) -> Array:
    return subscript(x, index_of_a_strided_slice(begin, end, strides, **masks))


def index_of_a_strided_slice(
    begin: Array,
    end: Array,
    strides: Array,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> list[object]:
    index: list[object] = []
    for position, (start, stop, step) in enumerate(zip(*map(_integers, (begin, end, strides)))):
        bit = 1 << position
        if ellipsis_mask & bit:
            index.append(...)
        elif new_axis_mask & bit:
            index.append(None)
        elif shrink_axis_mask & bit:
            index.append(start)
        else:
            index.append(slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step))
    return index


@primitive
def subscript(x: Array, index: Sequence[Any]) -> Array:
    return x[tuple(index)]


@tensorflow_op("ReverseV2")
def reverse(x: Array, axis: npt.ArrayLike) -> Array:
    return np.flip(x, tuple(_integers(axis)))


@tensorflow_op("Pad", "PadV2", "MirrorPad")
def pad(x: Array, widths: npt.ArrayLike, value: npt.ArrayLike = 0, *, mode: str = "constant") -> Array:
    pairs = np.reshape(_integers(widths), (x.ndim, 2))
    checked(pairs.sum(axis=1) + x.shape)
    if mode.lower() == "constant":
        return np.pad(x, pairs, constant_values=np.asarray(value, x.dtype))
    return np.pad(x, pairs, "reflect" if mode.lower() == "reflect" else "symmetric")


@primitive
def crop(x: Array, widths: npt.ArrayLike) -> Array:
    pairs = np.reshape(_integers(widths), (x.ndim, 2))
    return x[tuple(slice(before, size - after) for size, (before, after) in zip(x.shape, pairs))]


@tensorflow_op("Tile")
def tile(x: Array, multiples: npt.ArrayLike) -> Array:
    checked([x.size, *_integers(multiples)])
    return np.tile(x, _integers(multiples))


@tensorflow_op("Fill")
def fill(shape: Array, value: Array) -> Array:
    return np.broadcast_to(value, checked(_integers(shape)))


@tensorflow_op("Range")
def range_(start: Array, stop: Array, step: Array) -> Array:
    checked([int((stop - start) / step)])
    return np.arange(start.item(), stop.item(), step.item(), dtype=start.dtype)


@tensorflow_op("OneHot")
def one_hot(ids: Array, depth: Array, on: Array, off: Array, *, axis: int = -1) -> Array:
    checked([ids.size, int(depth)])
    return np.moveaxis(np.where(ids[..., None] == np.arange(int(depth)), on, off), -1, axis)


@primitive
def depth_to_space(x: Array, block_size: int) -> Array:
    batch, height, width, _ = x.shape
    blocks = x.reshape(batch, height, width, block_size, block_size, -1).swapaxes(2, 3)
    return blocks.reshape(batch, height * block_size, width * block_size, -1)


@primitive
def space_to_depth(x: Array, block_size: int) -> Array:
    batch, height, width, channels = x.shape
    blocks = x.reshape(batch, height // block_size, block_size, width // block_size, block_size, channels).swapaxes(
        2, 3
    )
    return blocks.reshape(batch, height // block_size, width // block_size, -1)


@tensorflow_op("SpaceToBatchND")
def space_to_batch(x: Array, blocks: Array, paddings: Array) -> Array:
    """Moves blocks of an image into the batch.

    With `batch_to_space`, this is how TensorFlow 1 dilates a convolution.
    """
    rank = len(blocks)
    x = pad(x, [(0, 0), *paddings, *[(0, 0)] * (x.ndim - rank - 1)])
    coarse, rest = x.shape[1 : rank + 1] // blocks, x.shape[rank + 1 :]
    x = x.reshape(len(x), *np.stack([coarse, blocks], axis=1).ravel(), *rest)
    return np.moveaxis(x, range(2, 2 * rank + 1, 2), range(rank)).reshape(-1, *coarse, *rest)


@tensorflow_op("BatchToSpaceND")
def batch_to_space(x: Array, blocks: Array, crops: Array) -> Array:
    rank = len(blocks)
    coarse, rest = x.shape[1 : rank + 1], x.shape[rank + 1 :]
    x = np.moveaxis(x.reshape(*blocks, -1, *coarse, *rest), range(rank), range(2, 2 * rank + 1, 2))
    return crop(x.reshape(-1, *(coarse * blocks), *rest), [(0, 0), *crops, *[(0, 0)] * len(rest)])


@primitive
def merge_time(x: Array) -> Array:
    """Makes each time of each sample a sample of its own, as `TimeDistributed` does."""
    return x.reshape(-1, *x.shape[2:])


@primitive
def broadcast_to(x: Array, shape: Sequence[int | None]) -> Array:
    return np.broadcast_to(x, checked(own if size is None else size for size, own in zip(shape, x.shape, strict=True)))


@dataclass(frozen=True)
class SplitTime(Op):
    """Undoes `merge_time`. Its second input is the tensor that was merged, of which only the shape counts."""

    def run(self, context: Context, x: Array, original: Array) -> Array:
        return x.reshape(*original.shape[:2], *x.shape[1:])

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        x, original = inputs
        if x.shape is None:
            return x
        return TensorType((*(original.shape or (None, None))[:2], *x.shape[1:]), x.dtype)
