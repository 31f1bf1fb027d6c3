"""Partitioned tensors, which both of TensorFlow's formats store as slices."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfadam._state import Array, Shape
from tfadam.checkpoint._errors import damaged
from tfadam.checkpoint._formats.tensorflow.protos import Message
from tfadam.checkpoint._tensors import Chunk, StoredTensor, as_bytes, numpy_dtype

_ESCAPES = {0x00: b"\x00\xff", 0xFF: b"\xff\x00"}


class Slice(NamedTuple):
    start: Shape
    content: StoredTensor

    @property
    def end(self) -> Shape:
        return tuple(start + length for start, length in zip(self.start, self.content.shape))


def key(name: bytes, proto: Message) -> bytes:
    """Returns the key of one slice of a tensor, in TensorFlow's order-preserving code."""
    escaped = b"".join(_ESCAPES.get(byte, bytes([byte])) for byte in name)
    rank = bytes([1, len(proto.extent) & 0xFF]) if proto.extent else b"\0"
    extents = [_ordered(axis.start) + _ordered(axis.length if axis.HasField("length") else -1) for axis in proto.extent]
    return b"\0" + escaped + b"\0\1" + rank + b"".join(extents)


def _ordered(number: int) -> bytes:
    """Returns a number in a code that keeps its order. One of n bytes starts with n one-bits."""
    if number < 0:
        return b"\x7f"
    size = number.bit_length() // 7 + 1
    leading_ones = ((1 << size) - 1) << (7 * size)
    return (leading_ones | number).to_bytes(size, "big")


def start_and_shape(proto: Message, whole: Shape, path: Path) -> tuple[Shape, Shape]:
    if len(proto.extent) != len(whole) or any(axis.length < 0 for axis in proto.extent):
        raise damaged(path, f"a slice does not fit the shape {whole}")
    shape = tuple(axis.length if axis.HasField("length") else size for axis, size in zip(proto.extent, whole))
    return tuple(axis.start for axis in proto.extent), shape


class Partitioned(NamedTuple):
    path: Path
    name: str
    dtype: str
    shape: Shape
    slices: Sequence[Slice]

    def load(self) -> Array:
        self._check_cover()
        if len(self.slices) == 1:
            return self.slices[0].content.load()
        array = np.empty(self.shape, object if self.dtype == "string" else numpy_dtype(self.dtype))
        for each in self.slices:
            array[tuple(map(slice, each.start, each.end))] = each.content.load()
        return array

    def stream(self) -> Iterator[Chunk]:
        self._check_cover()
        are_whole_rows = all(each.content.shape[1:] == self.shape[1:] for each in self.slices)
        if not are_whole_rows:
            yield as_bytes(self.load())
            return
        for each in sorted(self.slices, key=lambda each: each.start):
            yield from each.content.chunks()

    def part_rows(self) -> tuple[int, ...]:
        """Returns how many rows each part has, if the tensor is divided by rows into several."""
        if len(self.slices) < 2 or any(each.content.shape[1:] != self.shape[1:] for each in self.slices):
            return ()
        return tuple(each.content.shape[0] for each in sorted(self.slices, key=lambda each: each.start) if self.shape)

    def _check_cover(self) -> None:
        rank = len(self.shape)
        starts = np.array([each.start for each in self.slices], np.float64).reshape(len(self.slices), rank)
        ends = np.array([each.end for each in self.slices], np.float64).reshape(len(self.slices), rank)
        overlap = any(((starts[:i] < ends[i]) & (starts[i] < ends[:i])).all(axis=1).any() for i in range(len(starts)))
        held = sum(math.prod(each.content.shape) for each in self.slices)
        if held != math.prod(self.shape) or overlap or (starts < 0).any() or (ends > self.shape).any():
            raise damaged(self.path, f"the slices of {self.name!r} do not cover its shape {self.shape} exactly")
