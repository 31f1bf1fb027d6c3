"""Reading and writing bytes a chunk at a time, with their checksum."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from typing_extensions import Self

from tfadam.checkpoint._errors import damaged, damaged_if
from tfadam.checkpoint._formats.source import Progress
from tfadam.checkpoint._tensors import CHUNK_BYTES, Chunk, Stream

_MOST_PENDING_WRITES = 4
_LARGEST_PENDING_BYTES = 128 << 20


def crc32c(data: Chunk, crc_so_far: int = 0) -> int:
    import google_crc32c

    return google_crc32c.extend(crc_so_far, data)


def file_range(path: Path, name: str, offset: int, size: int, expected_crc: int | None) -> Stream:
    def stream() -> Iterator[bytes]:
        crc = 0
        with damaged_if(path, OSError), path.open("rb") as file:
            file.seek(offset)
            for start in range(0, size, CHUNK_BYTES):
                wanted = min(CHUNK_BYTES, size - start)
                chunk = file.read(wanted)
                if len(chunk) < wanted:
                    raise damaged(path, f"it ends inside {name!r}")
                crc = crc32c(chunk, crc)
                yield chunk
        if expected_crc is not None and crc != expected_crc:
            raise damaged(path, f"the checksum of {name!r} is wrong")

    return stream


class Appender:
    """Writes on a second thread, while the caller reads and verifies what comes next."""

    def __init__(self, file: BinaryIO, progress: Progress) -> None:
        self.position = file.tell()
        self._file = file
        self._progress = progress
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[Future[int]] = deque()

    def append(self, chunks: Iterable[Chunk], known_crc: int | None) -> int:
        """Returns the checksum."""
        crc = 0
        for chunk in chunks:
            self._pending.append(self._thread.submit(self._file.write, memoryview(chunk)))  # type: ignore[arg-type]
            self.position += len(chunk)
            if known_crc is None:
                crc = crc32c(chunk, crc)
            if len(chunk) <= CHUNK_BYTES:
                self._wait(leaving=_MOST_PENDING_WRITES)
            else:  # a whole tensor, which stays in memory while the next is made
                self._wait(leaving=1 if len(chunk) <= _LARGEST_PENDING_BYTES else 0)
        return crc if known_crc is None else known_crc

    def _wait(self, leaving: int) -> None:
        while len(self._pending) > leaving:
            self._progress(self._pending.popleft().result())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        with self._thread:
            self._wait(leaving=0)
