"""The sorted table, in LevelDB's format, that holds a bundle's index or a whole V1 checkpoint."""

import bisect
import io
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tfadam.checkpoint._errors import check_expansion, damaged, damaged_if
from tfadam.checkpoint._formats.streams import crc32c

MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
LONGEST_KEY = 4096  # keys share prefixes, so without a limit a small file could hold huge ones
_FOOTER_SIZE = 48
_BLOCK_SIZE = 256 << 10
_TRAILER = struct.Struct("<cI")  # after each block: its compression, and its masked checksum
_UINT32 = struct.Struct("<I")
_NOT_COMPRESSED = b"\0"
_CRC_MASK = 0xA282EAD8


def masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + _CRC_MASK) & 0xFFFFFFFF


def unmasked(stored: int) -> int:
    rotated = (stored - _CRC_MASK) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def read_varint(stream: BinaryIO, path: Path) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise damaged(path, "an integer does not end")


def varints(*values: int) -> bytes:
    encoded = bytearray()
    for value in values:
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


class _Block(NamedTuple):
    offset: int
    size: int  # without the trailer


class SortedTable:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file_size = path.stat().st_size
        self._expanded_blocks: set[_Block] = set()
        self._expanded_bytes = 0
        with path.open("rb") as file:
            file.seek(max(self._file_size - _FOOTER_SIZE, 0))
            footer = file.read()
        if len(footer) < _FOOTER_SIZE or not footer.endswith(MAGIC):
            raise damaged(path, "it does not end as a TensorFlow table does")
        handles = io.BytesIO(footer)
        self._read_handle(handles)  # the meta-index, which TensorFlow leaves empty
        index = list(self._entries(self._read_handle(handles)))
        self._last_keys = [key for key, _ in index]
        self._blocks = [self._read_handle(io.BytesIO(handle)) for _, handle in index]
        end = 0
        for block in self._blocks:
            if not end <= block.offset <= self._file_size - block.size:
                raise damaged(path, "its blocks overlap or lie past its end")
            end = block.offset + block.size + _TRAILER.size

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        for block in self._blocks:
            yield from self._entries(block)

    def __getitem__(self, key: bytes) -> bytes:
        place = bisect.bisect_left(self._last_keys, key)
        if place < len(self._blocks):
            for found, value in self._entries(self._blocks[place]):
                if found == key:
                    return value
        raise damaged(self.path, f"the record {key!r} is missing")

    def _read_handle(self, stream: BinaryIO) -> _Block:
        return _Block(offset=read_varint(stream, self.path), size=read_varint(stream, self.path))

    def _entries(self, block: _Block) -> Iterator[tuple[bytes, bytes]]:
        content = self._content(block)
        restart_count = int.from_bytes(content[-_UINT32.size :], "little")
        end = len(content) - _UINT32.size * (restart_count + 1)
        stream = io.BytesIO(content)
        key = b""
        while stream.tell() < end:
            shared = read_varint(stream, self.path)  # the bytes that this key has in common with the last
            unshared = read_varint(stream, self.path)
            value_size = read_varint(stream, self.path)
            if shared > len(key) or shared + unshared > LONGEST_KEY or stream.tell() + unshared + value_size > end:
                raise damaged(self.path, f"a record leaves its block, or its key is over {LONGEST_KEY} bytes")
            key = key[:shared] + stream.read(unshared)
            yield key, stream.read(value_size)

    def _content(self, block: _Block) -> bytes:
        with damaged_if(self.path, OSError, struct.error), self.path.open("rb") as file:
            if block.offset + block.size + _TRAILER.size > self._file_size:
                raise damaged(self.path, "a block lies past its end")
            file.seek(block.offset)
            content = file.read(block.size)
            compression, crc = _TRAILER.unpack(file.read(_TRAILER.size))
        if masked(crc32c(compression, crc32c(content))) != crc:
            raise damaged(self.path, f"the checksum of the block at byte {block.offset} is wrong")
        if compression == _NOT_COMPRESSED:
            return content
        import cramjam

        if block not in self._expanded_blocks:
            self._expanded_blocks.add(block)
            self._expanded_bytes += read_varint(io.BytesIO(content), self.path)
        check_expansion(self.path, self._file_size, self._expanded_bytes)
        with damaged_if(self.path, cramjam.DecompressionError):
            return bytes(cramjam.snappy.decompress_raw(content))


def write(path: Path, records: Iterable[tuple[bytes, bytes]]) -> None:
    """Writes a table. `records` must be sorted by key: TensorFlow bisects them."""
    with path.open("wb") as file:
        index = []
        for block in _in_blocks(records):
            last_key, _ = block[-1]
            index.append((last_key, _write_block(file, block)))
        handles = _write_block(file, []) + _write_block(file, index)
        file.write(handles.ljust(_FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC)


def _in_blocks(records: Iterable[tuple[bytes, bytes]]) -> Iterator[list[tuple[bytes, bytes]]]:
    block = []
    size = 0
    for key, value in records:
        block.append((key, value))
        size += len(key) + len(value)
        if size >= _BLOCK_SIZE:
            yield block
            block = []
            size = 0
    if block:
        yield block


def _write_block(file: BinaryIO, records: list[tuple[bytes, bytes]]) -> bytes:
    """Returns its handle. No key shares a prefix, so every record is a restart point."""
    parts = []
    restarts = []
    size = 0
    for key, value in records:
        restarts.append(size)
        head = varints(0, len(key), len(value)) + key
        parts += [head, value]
        size += len(head) + len(value)
    restarts = restarts or [0]
    parts += [b"".join(map(_UINT32.pack, (*restarts, len(restarts)))), _NOT_COMPRESSED]

    offset = file.tell()
    crc = 0
    for part in parts:
        crc = crc32c(part, crc)
        file.write(part)
    file.write(_UINT32.pack(masked(crc)))
    return varints(offset, file.tell() - offset - _TRAILER.size)
