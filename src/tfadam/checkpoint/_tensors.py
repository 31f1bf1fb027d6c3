"""Tensors that stay on disk until they are asked for."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import numpy.typing as npt

from tfadam._state import Array, DType, Shape

if TYPE_CHECKING:
    from tfadam.checkpoint._formats.tensorflow.bundle import Record

Chunk: TypeAlias = bytes | Array  # an array is a vector of bytes
Stream: TypeAlias = Callable[[], Iterator[Chunk]]

CHUNK_BYTES = 1 << 20  # stays in the cache between the read, the checksum and the write


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is read on demand. `dtype` is NumPy's name, "string" (bytes objects) or "opaque" (raw bytes)."""

    dtype: str
    shape: Shape
    nbytes: int
    load: Callable[[], Array]
    stream: Stream | None = None
    crc: int | None = None  # of its bytes, where reading them verifies it
    records: Sequence["Record"] = ()  # how a bundle holds it, so that another can hold it the same way
    quantized_code: int | None = None  # TensorFlow's code for a dtype that NumPy knows only as plain integers
    part_rows: tuple[int, ...] = ()  # how many rows each part has, if it is a variable that is partitioned by rows

    def chunks(self) -> Iterator[Chunk]:
        """Yields the bytes in C order, a piece at a time where the format allows."""
        if self.stream:
            return self.stream()
        return iter([as_bytes(self.load())])

    def blocks(self, length: int) -> Iterator[Array]:
        """Yields the numbers in C order, as vectors that all have this length but the last."""
        dtype = numpy_dtype(self.dtype)
        size = length * dtype.itemsize
        pending = np.empty(0, np.uint8)
        for chunk in self.chunks():
            arrived = np.frombuffer(chunk, np.uint8) if isinstance(chunk, bytes) else chunk
            pending = np.concatenate([pending, arrived]) if pending.size else arrived
            while pending.size >= size:
                yield pending[:size].view(dtype)
                pending = pending[size:]
        if pending.size:
            yield pending.view(dtype)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def is_numeric(self) -> bool:
        return self.dtype not in ("string", "opaque")

    @property
    def is_scalar(self) -> bool:
        return self.shape == () and self.is_numeric and "complex" not in self.dtype


class Tensors(Mapping[str, Array]):
    """A read-only dict that reads, and verifies, a tensor each time it is looked up."""

    def __init__(self, stored: Mapping[str, StoredTensor], object_graph: StoredTensor | None = None) -> None:
        self._stored = stored
        self._object_graph = object_graph

    def __getitem__(self, key: str) -> Array:
        return self._stored[key].load()

    def __contains__(self, key: object) -> bool:
        return key in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __repr__(self) -> str:
        return f"<{len(self)} stored tensors>"


def as_stored(arrays: Mapping[str, npt.ArrayLike]) -> dict[str, StoredTensor]:
    """Returns the arrays as stored tensors. What is stored stays on disk; arrays in memory are wrapped."""
    if isinstance(arrays, Tensors):
        return dict(arrays._stored)
    return {name: in_memory(array) for name, array in arrays.items()}


def object_graph_of(arrays: Mapping[str, npt.ArrayLike]) -> StoredTensor | None:
    """Returns the graph of the checkpoint that these tensors come from, if they are still as `read` gave them."""
    return arrays._object_graph if isinstance(arrays, Tensors) else None


def in_memory(value: npt.ArrayLike) -> StoredTensor:
    array = in_native_order(np.asarray(value))
    dtype = "string" if array.dtype.kind in "OSU" else array.dtype.name
    return StoredTensor(dtype, array.shape, array.nbytes, load=lambda: array)


def computed(dtype: str, shape: Shape, compute: Callable[[], npt.ArrayLike]) -> StoredTensor:
    """Returns a tensor that is made only when it is written."""
    return StoredTensor(dtype, shape, size_of(dtype, shape), load=lambda: np.asarray(compute(), numpy_dtype(dtype)))


def streamed(dtype: str, shape: Shape, stream: Stream, crc: int | None = None) -> StoredTensor:
    def load() -> Array:
        array = np.empty(shape, numpy_dtype(dtype))
        unfilled = as_bytes(array)
        for chunk in stream():
            unfilled[: len(chunk)] = np.frombuffer(chunk, np.uint8)
            unfilled = unfilled[len(chunk) :]
        return array

    return StoredTensor(dtype, shape, size_of(dtype, shape), load, stream, crc)


def zeros_like(stored: StoredTensor) -> StoredTensor:
    size = size_of(stored.dtype, stored.shape)

    def stream() -> Iterator[bytes]:
        return (bytes(min(CHUNK_BYTES, size - start)) for start in range(0, size, CHUNK_BYTES))

    return streamed(stored.dtype, stored.shape, stream)


def cast(stored: StoredTensor, dtype: str) -> StoredTensor:
    return stored if stored.dtype == dtype else computed(dtype, stored.shape, stored.load)


def as_bytes(array: Array) -> Array:
    """Returns a view, if the array is in C order."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def in_native_order(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


@functools.cache
def numpy_dtype(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def size_of(dtype: str, shape: Shape) -> int:
    return math.prod(shape) * numpy_dtype(dtype).itemsize
