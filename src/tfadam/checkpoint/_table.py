"""The sorted table, in LevelDB's format, that holds a bundle's index or a whole V1 checkpoint."""

import bisect
import io
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from tfadam.checkpoint._errors import check_expansion, damaged, parsing
from tfadam.checkpoint._stored import crc32c

MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
LONGEST_KEY = 4096  # keys share prefixes, so without a limit a small file could hold huge ones
_FOOTER, _TRAILER, _BLOCK_SIZE, _MASK = 48, 5, 256 << 10, 0xA282EAD8


def masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF


def unmasked(stored: int) -> int:
    rotated = (stored - _MASK) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def read_varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = stream.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("an integer is too long")


def varints(*values: int) -> bytes:
    encoded = bytearray()
    for value in values:
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


class Table:
    def __init__(self, path: Path) -> None:
        self.path, self._size = path, path.stat().st_size
        with parsing(path), path.open("rb") as file:
            file.seek(max(self._size - _FOOTER, 0))
            if not (footer := file.read()).endswith(MAGIC) or len(footer) < _FOOTER:
                raise damaged(path, "it does not end as a TensorFlow table does")
            handles = io.BytesIO(footer)
            _, index = _read_handle(handles), _read_handle(handles)
            self._blocks = [(key, _read_handle(io.BytesIO(value))) for key, value in self._entries(*index)]
        end = 0
        for _, (offset, size) in self._blocks:
            if not end <= offset <= self._size - size:
                raise damaged(path, "its blocks overlap or lie past its end")
            end = offset + size + _TRAILER

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        for _, handle in self._blocks:
            yield from self._entries(*handle)

    def __getitem__(self, key: bytes) -> bytes:
        place = bisect.bisect_left(self._blocks, key, key=lambda block: block[0])
        for _, handle in self._blocks[place : place + 1]:
            for found, value in self._entries(*handle):
                if found == key:
                    return value
        raise damaged(self.path, f"the record {key!r} is missing")

    def _entries(self, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
        with parsing(self.path):
            block = self._block(offset, size)
            end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
            stream, key = io.BytesIO(block), b""
            while stream.tell() < end:
                shared, fresh, length = read_varint(stream), read_varint(stream), read_varint(stream)
                if shared > len(key) or shared + fresh > LONGEST_KEY or stream.tell() + fresh + length > end:
                    raise damaged(self.path, f"a record leaves its block, or its key is over {LONGEST_KEY} bytes")
                key = key[:shared] + stream.read(fresh)
                yield key, stream.read(length)

    def _block(self, offset: int, size: int) -> bytes:
        if offset + size + _TRAILER > self._size:
            raise damaged(self.path, "a block lies past its end")
        with self.path.open("rb") as file:
            file.seek(offset)
            block, (compression, crc) = file.read(size), struct.unpack("<cI", file.read(_TRAILER))
        if masked(crc32c(compression, crc32c(block))) != crc:
            raise damaged(self.path, f"the checksum of the block at byte {offset} is wrong")
        if compression == b"\0":
            return block
        import cramjam

        check_expansion(self.path, "a Snappy block", size, read_varint(io.BytesIO(block)))
        return bytes(cramjam.snappy.decompress_raw(block))


def _read_handle(stream: IO[bytes]) -> tuple[int, int]:
    return read_varint(stream), read_varint(stream)


def write(path: Path, records: Iterable[tuple[bytes, bytes]]) -> None:
    """`records` must be sorted by key: TensorFlow bisects them."""
    with path.open("wb") as file:
        index, block, size = [], [], 0
        for key, value in records:
            block.append((key, value))
            if (size := size + len(key) + len(value)) >= _BLOCK_SIZE:
                index.append((key, _write_block(file, block)))
                block, size = [], 0
        if block:
            index.append((block[-1][0], _write_block(file, block)))
        handles = _write_block(file, []) + _write_block(file, index)
        file.write(handles.ljust(_FOOTER - len(MAGIC), b"\0") + MAGIC)


def _write_block(file: IO[bytes], records: list[tuple[bytes, bytes]]) -> bytes:
    parts, restarts, size = [], [], 0
    for key, value in records:
        restarts.append(size)
        parts += [varints(0, len(key), len(value)) + key, value]
        size += len(parts[-2]) + len(value)
    restarts = restarts or [0]
    parts.append(struct.pack(f"<{len(restarts) + 1}Ix", *restarts, len(restarts)))  # x: not compressed
    offset, crc = file.tell(), 0
    for part in parts:
        crc = crc32c(part, crc)
        file.write(part)
    file.write(struct.pack("<I", masked(crc)))
    return varints(offset, file.tell() - offset - _TRAILER)


def slice_key(name: bytes, piece: Any) -> bytes:
    """The key of one slice of a tensor, in TensorFlow's order-preserving code."""
    escaped = b"".join({0: b"\0\xff", 255: b"\xff\0"}.get(byte, bytes([byte])) for byte in name)
    rank = bytes([1, len(piece.extent)]) if piece.extent else b"\0"
    numbers = (n for axis in piece.extent for n in (axis.start, axis.length if axis.HasField("length") else -1))
    return b"\0" + escaped + b"\0\1" + rank + b"".join(map(_ordered, numbers))


def _ordered(number: int) -> bytes:
    if number < 0:
        return b"\x7f"
    size = number.bit_length() // 7 + 1
    return (number | ((1 << size) - 1) << 7 * size).to_bytes(size, "big")


def extents(piece: Any, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    return [
        (axis.start, axis.length if axis.HasField("length") else size)
        for axis, size in zip(piece.extent, shape, strict=True)
    ]
