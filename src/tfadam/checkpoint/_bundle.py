"""The tensor bundle: `PREFIX.index` and `PREFIX.data-00000-of-0000N`."""

import copy
import dataclasses
import functools
import glob
import io
import math
import re
import struct
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfadam._state import Array
from tfadam.checkpoint import _protos, _stored, _table
from tfadam.checkpoint._errors import CheckpointError, damaged, parsing
from tfadam.checkpoint._stored import Appender, Chunks, Piece, Progress, Source, Stored, crc32c

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
NAME_BASED, OBJECT_BASED = "name-based bundle", "object-based bundle"
_CODES = {name: code for code, name in _protos.DTYPES.items()}


class _Record(NamedTuple):
    key: bytes
    entry: Any
    data: Chunks | None  # None for the entry that only lists a tensor's slices


def files(prefix: Path) -> list[Path]:
    """Those that exist, with the index last."""
    found = sorted(prefix.parent.glob(f"{glob.escape(prefix.name)}.data-?????-of-?????"))
    return [path for path in (*found, Path(f"{prefix}.index")) if path.exists()]


def read(prefix: Path) -> Source:
    index = Path(f"{prefix}.index")
    with parsing(index):
        raw = dict(_table.Table(index))
        header = _protos.message("BundleHeader").FromString(raw.pop(b""))
        if header.big_endian:
            raise CheckpointError(f"{index} is big-endian, which tfadam does not read. Convert it there.")
        entries = {key: _protos.message("BundleEntry").FromString(value) for key, value in raw.items()}
        shards = _shards(prefix, header.shards, entries)
        whole = {key: _whole(shards[entry.shard], key, entry) for key, entry in entries.items() if not entry.slices}

        tensors = {_protos.text(key): stored for key, stored in whole.items() if not key.startswith(b"\0")}
        pools: dict[str, list[Piece]] = defaultdict(list)
        for key, entry in entries.items():
            if entry.slices:
                tensors[_protos.text(key)] = _partitioned(index, key, entry, whole, pools)
    kind = OBJECT_BASED if OBJECT_GRAPH in tensors else NAME_BASED
    return Source(kind, prefix, files(prefix), dict(sorted(tensors.items())))


def _shards(prefix: Path, count: int, entries: dict[bytes, Any]) -> dict[int, Path]:
    """The data files, checked against every size and offset before anything is read."""
    held = defaultdict(list)
    for entry in entries.values():
        if not entry.slices:
            held[entry.shard].append(entry)
    shards = {shard: Path(f"{prefix}.data-{shard:05}-of-{count:05}") for shard in held}
    for shard, path in shards.items():
        if not path.is_file():
            raise CheckpointError(f"{path} is missing. Copy it beside the index.")
        needed = max(sum(e.size for e in held[shard]), *(e.offset + e.size for e in held[shard]))
        if needed > (size := path.stat().st_size) or any(min(e.offset, e.size) < 0 for e in held[shard]):
            raise damaged(path, f"it has {size:,} bytes, but the index needs {needed:,}")
    return shards


def _whole(path: Path, key: bytes, entry: Any) -> Stored:
    name, shape, dtype = (
        _protos.text(key),
        _protos.shape(entry.shape),
        _protos.DTYPES.get(entry.dtype, "opaque"),
    )
    # The checksums of strings and of variants (dtype 21) are not those of their bytes.
    crc = None if dtype == "string" or entry.dtype == 21 else _table.unmasked(entry.crc)
    data = _stored.file_range(path, name, entry.offset, entry.size, crc)
    if dtype == "string":
        stored = Stored(dtype, shape, entry.size, lambda: _decode_strings(path, name, entry, b"".join(data())))
    elif dtype == "opaque":
        stored = Stored(dtype, shape, entry.size, _stored.streamed(path, "uint8", (entry.size,), data).load)
    elif (stored := _stored.streamed(path, dtype, shape, data, crc)).nbytes != entry.size:
        raise ValueError(f"{name!r} is {dtype}{list(shape)}, but has {entry.size} bytes")
    return dataclasses.replace(stored, records=[_Record(key, entry, data)])


def _partitioned(
    index: Path, key: bytes, entry: Any, whole: dict[bytes, Stored], pools: dict[str, list[Piece]]
) -> Stored:
    name, shape, dtype = (
        _protos.text(key),
        _protos.shape(entry.shape),
        _protos.DTYPES.get(entry.dtype, "opaque"),
    )
    parts = [whole[_table.slice_key(key, piece)] for piece in entry.slices]
    pieces = [Piece(_table.extents(piece, shape), part.load) for piece, part in zip(entry.slices, parts)]
    if any(part.shape != tuple(length for _, length in piece.extents) for piece, part in zip(pieces, parts)):
        raise ValueError(f"a slice of {name!r} has the wrong shape")
    if sum(math.prod(part.shape) for part in parts) < math.prod(shape):
        # Under a variable scope, TF files each slice of a slot under a name of its own, such as w/0/Adam.
        pool = pools[re.sub(r"/\d+(/[^/]+)$", r"\1", name)]
        pool += pieces
        pieces = pool
    load = functools.partial(_stored.assembled, index, name, dtype, shape, pieces)
    records = [_Record(key, entry, None), *(part.records[0] for part in parts)]
    return Stored(dtype, shape, sum(part.nbytes for part in parts), load, records=records)


def _decode_strings(path: Path, name: str, entry: Any, data: bytes) -> Array:
    with parsing(path):
        stream, shape = io.BytesIO(data), _protos.shape(entry.shape)
        lengths = [_table.read_varint(stream) for _ in range(math.prod(shape))]
        stream.seek(4, io.SEEK_CUR)
        strings = [stream.read(length) for length in lengths]
        if _encode_strings(strings) != (data, entry.crc):
            raise damaged(path, f"the checksum of {name!r} is wrong")
        return np.array(strings, object).reshape(shape)


def _encode_strings(strings: list[bytes]) -> tuple[bytes, int]:
    lengths = list(map(len, strings))
    lengths_crc = crc32c(struct.pack(f"<{len(lengths)}I", *lengths))
    body = struct.pack("<I", _table.masked(lengths_crc)) + b"".join(strings)
    return _table.varints(*lengths) + body, _table.masked(crc32c(body, lengths_crc))


def write(prefix: Path, tensors: Mapping[str, Stored], progress: Progress) -> None:
    index = {b"": _protos.message("BundleHeader")(shards=1, version={"producer": 1}).SerializeToString()}
    with Path(f"{prefix}.data-00000-of-00001").open("wb") as file, Appender(file, progress) as data:
        for name, stored in sorted(tensors.items()):
            key = _protos.encoded(name)
            is_copy = stored.records and stored.records[0].key == key
            for record in stored.records if is_copy else [_new_record(key, stored)]:
                index[record.key] = _append(data, record)
    _table.write(Path(f"{prefix}.index"), sorted(index.items()))


def _new_record(key: bytes, stored: Stored) -> _Record:
    name = _protos.text(key)
    if not 0 < len(key) <= _table.LONGEST_KEY or b"\0" in key:
        raise ValueError(f"{name!r} cannot name a tensor: use 1 to {_table.LONGEST_KEY} bytes, and no NUL.")
    if stored.dtype not in _CODES:
        raise ValueError(f"{name!r} has dtype {stored.dtype}. Convert it to one of {', '.join(_CODES)}.")
    entry = _protos.message("BundleEntry")(
        dtype=_CODES[stored.dtype], shape={"dim": [{"size": n} for n in stored.shape]}
    )
    if stored.dtype != "string":
        if stored.crc is not None:
            entry.crc = _table.masked(stored.crc)
        return _Record(key, entry, stored.chunks)
    strings = [item.encode() if isinstance(item, str) else item for item in stored.load().ravel().tolist()]
    if not all(isinstance(item, bytes) for item in strings):
        raise ValueError(f"{name!r} holds Python objects. Pass an array of numbers, str or bytes.")
    data, entry.crc = _encode_strings(strings)
    return _Record(key, entry, lambda: iter([data]))


def _append(data: Appender, record: _Record) -> bytes:
    entry = copy.copy(record.entry)
    if record.data:
        entry.shard, entry.offset = 0, data.position
        crc = data.append(record.data(), _table.unmasked(entry.crc) if entry.HasField("crc") else None)
        entry.size, entry.crc = data.position - entry.offset, _table.masked(crc)
    return entry.SerializeToString()
