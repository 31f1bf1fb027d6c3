"""Tensors that stay on disk until they are asked for."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, TypeAlias

import numpy as np

from tfadam._state import Array
from tfadam.checkpoint._errors import damaged, parsing

Chunks: TypeAlias = Callable[[], Iterator[Any]]
Progress: TypeAlias = Callable[[int], object]  # told of each number of bytes done

CHUNK = 1 << 20  # stays in the cache between the read, the checksum and the write


@dataclass(frozen=True)
class Stored:
    """`dtype` is NumPy's name, "string" (an array of bytes objects) or "opaque" (raw bytes)."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    load: Callable[[], Array]
    stream: Chunks | None = None
    crc: int | None = None  # of its bytes, where reading them verifies it
    records: Sequence[Any] = ()  # how a bundle holds it, so that another can hold it the same way

    def chunks(self) -> Iterator[Any]:
        """The bytes in C order, a piece at a time where the format allows."""
        if self.stream:
            return self.stream()
        return iter([np.ascontiguousarray(self.load()).reshape(-1).view(np.uint8)])

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype


class Tensors(Mapping[str, Array]):
    """A read-only dict that reads, and verifies, a tensor each time it is looked up."""

    def __init__(self, stored: Mapping[str, Stored]) -> None:
        self._stored = stored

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


def describe(arrays: Mapping[str, Any]) -> dict[str, Stored]:
    """What is stored stays on disk; arrays in memory are wrapped."""
    if isinstance(arrays, Tensors):
        return dict(arrays._stored)
    return {name: in_memory(array) for name, array in arrays.items()}


def in_memory(value: Any) -> Stored:
    array = np.asarray(value)
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    return Stored("string" if array.dtype.kind in "OSU" else array.dtype.name, array.shape, array.nbytes, lambda: array)


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def size_of(dtype: str, shape: Iterable[int]) -> int:
    return math.prod(shape) * numpy_dtype(dtype).itemsize


def streamed(path: Path, dtype: str, shape: tuple[int, ...], stream: Chunks, crc: int | None = None) -> Stored:
    def load() -> Array:
        with parsing(path):
            array, position = np.empty(shape, numpy_dtype(dtype)), 0
            raw = array.reshape(-1).view(np.uint8)
            for chunk in stream():
                raw[position : (position := position + len(chunk))] = np.frombuffer(chunk, np.uint8)
            return array

    return Stored(dtype, shape, size_of(dtype, shape), load, stream, crc)


def crc32c(data: Any, crc: int = 0) -> int:
    import google_crc32c

    return google_crc32c.extend(crc, data)


def file_range(path: Path, name: str, offset: int, size: int, expected_crc: int | None) -> Chunks:
    def stream() -> Iterator[bytes]:
        crc = 0
        with parsing(path), path.open("rb") as file:
            file.seek(offset)
            for start in range(0, size, CHUNK):
                if len(chunk := file.read(wanted := min(CHUNK, size - start))) < wanted:
                    raise damaged(path, f"it ends inside {name!r}")
                crc = crc32c(chunk, crc)
                yield chunk
        if expected_crc not in (None, crc):
            raise damaged(path, f"the checksum of {name!r} is wrong")

    return stream


class Appender:
    """Writes on a second thread, while the caller reads and verifies what comes next."""

    def __init__(self, file: IO[bytes], progress: Progress) -> None:
        self.position, self._file, self._progress = file.tell(), file, progress
        self._thread, self._writes = ThreadPoolExecutor(1), deque[Future[int]]()

    def append(self, chunks: Iterable[Any], known_crc: int | None) -> int:
        """Returns the checksum."""
        crc = 0
        for chunk in chunks:
            self._writes.append(self._thread.submit(self._file.write, chunk))
            self.position += len(chunk)
            if known_crc is None:
                crc = crc32c(chunk, crc)
            self._wait(leaving=4 if len(chunk) <= CHUNK else 0)
        return crc if known_crc is None else known_crc

    def _wait(self, leaving: int) -> None:
        while len(self._writes) > leaving:
            self._progress(self._writes.popleft().result())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        with self._thread:
            self._wait(leaving=0)


class Piece(NamedTuple):
    extents: list[tuple[int, int]]  # start and length on each axis
    load: Callable[[], Array]


def assembled(path: Path, name: str, dtype: str, shape: tuple[int, ...], pieces: Sequence[Piece]) -> Array:
    """A partitioned tensor. Its pieces must cover it exactly."""
    with parsing(path):
        extents = np.array([piece.extents for piece in pieces], np.int64).reshape(len(pieces), len(shape), 2)
        starts, ends = extents[..., 0], extents.sum(axis=-1)
        held = sum(math.prod(length for _, length in piece.extents) for piece in pieces)
        overlap = any(((starts[:i] < ends[i]) & (starts[i] < ends[:i])).all(axis=1).any() for i in range(len(pieces)))
        if held != math.prod(shape) or overlap or (starts < 0).any() or (ends > shape).any():
            raise damaged(path, f"the slices of {name!r} do not cover its shape {shape} exactly")
        if len(pieces) == 1:
            return pieces[0].load().reshape(shape)
        array = np.empty(shape, object if dtype == "string" else numpy_dtype(dtype))
        for piece, start, end in zip(pieces, starts, ends):
            array[tuple(map(slice, start, end))] = piece.load().reshape(end - start)
        return array


@dataclass
class Source:
    """What a format's reader finds."""

    format: str
    path: Path
    files: list[Path]
    tensors: dict[str, Stored]
    details: dict[str, Any] = field(default_factory=dict)  # attributes and configuration, for pairing
