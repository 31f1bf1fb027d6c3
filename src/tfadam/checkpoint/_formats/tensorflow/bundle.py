"""The tensor bundle: `PREFIX.index` and `PREFIX.data-00000-of-0000N`."""

import copy
import dataclasses
import glob
import io
import math
import struct
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfadam._state import Array
from tfadam.checkpoint import _tensors
from tfadam.checkpoint._errors import CheckpointError, damaged
from tfadam.checkpoint._formats import streams
from tfadam.checkpoint._formats.keras import keras_metadata
from tfadam.checkpoint._formats.source import Draft, Naming, Progress, Source
from tfadam.checkpoint._formats.streams import Appender, crc32c
from tfadam.checkpoint._formats.tensorflow import protos, slices, sorted_table
from tfadam.checkpoint._formats.tensorflow.object_graph import OBJECT_GRAPH
from tfadam.checkpoint._formats.tensorflow.protos import Message
from tfadam.checkpoint._tensors import StoredTensor, Stream

NAME_BASED = "name-based bundle"
OBJECT_BASED = "object-based bundle"
_HEADER_KEY = b""
_DTYPE_CODES = {name: code for code, name in protos.DTYPES.items()}


class Record(NamedTuple):
    key: bytes
    entry: Message
    data: Stream | None  # None for the entry that only lists a tensor's slices


def is_index(path: Path) -> bool:
    return path.name.endswith(".index")


def _beside(index: Path, suffix: str) -> Path:
    """Returns another file of the bundle. A prefix that ends in a slash leaves nothing before the suffix."""
    return index.with_name(index.name.removesuffix(".index") + suffix)


def files(index: Path) -> list[Path]:
    """Returns the bundle's files that exist, with the index last."""
    pattern = glob.escape(index.name.removesuffix(".index")) + ".data-?????-of-?????"
    return [path for path in (*sorted(index.parent.glob(pattern)), index) if path.exists()]


def files_at(prefix: Path) -> list[Path]:
    return files(Path(f"{prefix}.index"))


def saved_model_of(prefix: Path) -> Path | None:
    path = prefix.parent.parent / "saved_model.pb"
    return path if prefix.parent.name == prefix.name == "variables" and path.is_file() else None


def read(index: Path) -> Source:
    records = dict(sorted_table.SortedTable(index))
    if _HEADER_KEY not in records:
        raise damaged(index, "it has no header")
    header = protos.parse("BundleHeader", records.pop(_HEADER_KEY), index)
    if header.big_endian:
        raise CheckpointError(f"{index} is big-endian, which tfadam does not read. Convert it there.")
    entries = {key: protos.parse("BundleEntry", value, index) for key, value in records.items()}
    with_data = {key: entry for key, entry in entries.items() if not entry.slices}
    shards = _shards(index, header.shards, list(with_data.values()))
    whole = {key: _whole(index, shards[entry.shard], key, entry) for key, entry in with_data.items()}

    tensors = {protos.text(key): stored for key, stored in whole.items() if not key.startswith(b"\0")}
    tensors |= _partitioned(index, {key: entry for key, entry in entries.items() if entry.slices}, whole)
    prefix = index if index.name == ".index" else _beside(index, "")
    meta = _beside(index, ".meta")
    source = Source(
        format=OBJECT_BASED if OBJECT_GRAPH in tensors else NAME_BASED,
        naming=Naming.OBJECT_GRAPH if OBJECT_GRAPH in tensors else Naming.SAVER,
        path=prefix,
        files=files(index),
        tensors=dict(sorted(tensors.items())),
        graph_file=meta if meta.is_file() else saved_model_of(prefix),
    )
    if (saved_model := saved_model_of(prefix)) and OBJECT_GRAPH in tensors:
        keras_metadata.add_to(source, saved_model)
    return source


def _shards(index: Path, count: int, entries: list[Message]) -> dict[int, Path]:
    """Returns the data files, checked against every size and offset before anything is read."""
    by_shard = defaultdict(list)
    for entry in entries:
        by_shard[entry.shard].append(entry)
    shards = {shard: _beside(index, f".data-{shard:05}-of-{count:05}") for shard in by_shard}
    for shard, path in shards.items():
        if not path.is_file():
            raise CheckpointError(f"{path} is missing. Copy it beside the index.")
        held = by_shard[shard]
        size = path.stat().st_size
        needed = max(sum(entry.size for entry in held), max(entry.offset + entry.size for entry in held))
        if needed > size or any(entry.offset < 0 or entry.size < 0 for entry in held):
            raise damaged(path, f"it has {size:,} bytes, but the index needs {needed:,}")
    return shards


def _whole(index: Path, shard: Path, key: bytes, entry: Message) -> StoredTensor:
    name = protos.text(key)
    shape = protos.shape(entry.shape, index)
    dtype = protos.DTYPES.get(entry.dtype, "opaque")
    has_own_checksum = dtype == "string" or entry.dtype == protos.VARIANT_DTYPE  # not that of their bytes
    crc = None if has_own_checksum else sorted_table.unmasked(entry.crc)
    data = streams.file_range(shard, name, entry.offset, entry.size, crc)
    if dtype == "string":
        stored = StoredTensor(dtype, shape, entry.size, load=lambda: _read_strings(shard, name, entry, data))
    elif dtype == "opaque":
        stored = StoredTensor(dtype, shape, entry.size, load=_tensors.streamed("uint8", (entry.size,), data).load)
    else:
        stored = _tensors.streamed(dtype, shape, data, crc)
        if stored.nbytes != entry.size:
            raise damaged(index, f"{name!r} is {dtype}{list(shape)}, but has {entry.size} bytes")
    return dataclasses.replace(stored, records=[Record(key, entry, data)])


def _partitioned(
    index: Path, entries: dict[bytes, Message], whole: dict[bytes, StoredTensor]
) -> dict[str, StoredTensor]:
    tensors = {}
    scattered: dict[tuple[bytes, bytes], list[slices.Slice]] = defaultdict(list)
    for key, entry in entries.items():
        name = protos.text(key)
        shape = protos.shape(entry.shape, index)
        own = [_slice(index, key, proto, shape, whole) for proto in entry.slices]
        every_slice = own
        if sum(math.prod(each.content.shape) for each in own) < math.prod(shape):
            # Under a variable scope, TensorFlow files each slice of a slot under a name of its own: w/t_0/Adam.
            every_slice = scattered[_variable_before(key, entries), key.rpartition(b"/")[2]]
            every_slice += own
        dtype = protos.DTYPES.get(entry.dtype, "opaque")
        tensor = slices.Partitioned(index, name, dtype, shape, every_slice)
        tensors[name] = StoredTensor(
            dtype,
            shape,
            nbytes=sum(each.content.nbytes for each in own),
            load=tensor.load if dtype != "opaque" else own[0].content.load,
            stream=tensor.stream,
            records=[Record(key, entry, data=None), *(each.content.records[0] for each in own)],
            part_rows=tensor.part_rows(),
        )
    return tensors


def _slice(
    index: Path, key: bytes, proto: Message, shape: tuple[int, ...], whole: dict[bytes, StoredTensor]
) -> slices.Slice:
    start, slice_shape = slices.start_and_shape(proto, shape, index)
    content = whole.get(slices.key(key, proto))
    if content is None or content.shape != slice_shape:
        raise damaged(index, f"a slice of {protos.text(key)!r} is missing, or has the wrong shape")
    return slices.Slice(start, content)


def _variable_before(slot: bytes, partitioned: dict[bytes, Message]) -> bytes:
    prefix = slot.rpartition(b"/")[0]
    while prefix and prefix not in partitioned:
        prefix = prefix.rpartition(b"/")[0]
    return prefix or slot


def _read_strings(path: Path, name: str, entry: Message, data: Stream) -> Array:
    content = b"".join(map(bytes, data()))
    stream = io.BytesIO(content)
    shape = protos.shape(entry.shape, path)
    lengths = [sorted_table.read_varint(stream, path) for _ in range(math.prod(shape))]
    stream.seek(4, io.SEEK_CUR)  # the checksum of the lengths
    strings = [stream.read(min(length, len(content))) for length in lengths]
    if _encode_strings(strings) != (content, entry.crc):
        raise damaged(path, f"the checksum of {name!r} is wrong")
    return np.array(strings, object).reshape(shape)


def _encode_strings(strings: list[bytes]) -> tuple[bytes, int]:
    """Returns the bytes and the masked checksum, which takes each length as 32 bits and not as it is stored."""
    lengths = [len(string) for string in strings]
    lengths_crc = crc32c(struct.pack(f"<{len(lengths)}I", *lengths))
    body = struct.pack("<I", sorted_table.masked(lengths_crc)) + b"".join(strings)
    return sorted_table.varints(*lengths) + body, sorted_table.masked(crc32c(body, lengths_crc))


def write(prefix: Path, draft: Draft, progress: Progress) -> None:
    index = {_HEADER_KEY: protos.new("BundleHeader", shards=1, version={"producer": 1}).SerializeToString()}
    with Path(f"{prefix}.data-00000-of-00001").open("wb") as file, Appender(file, progress) as data:
        for name, stored in sorted(draft.tensors.items()):
            for record in _records(protos.encoded(name), stored):
                index[record.key] = _append(data, record)
    sorted_table.write(Path(f"{prefix}.index"), sorted(index.items()))


def _records(key: bytes, stored: StoredTensor) -> list[Record]:
    if not 0 < len(key) <= sorted_table.LONGEST_KEY or b"\0" in key:
        raise ValueError(
            f"{protos.text(key)!r} cannot name a tensor: use 1 to {sorted_table.LONGEST_KEY} bytes, and no NUL."
        )
    if not stored.records:
        return [_new_record(key, stored)]
    own, *of_slices = stored.records
    slice_keys = [slices.key(key, proto) for proto in own.entry.slices]
    return [own._replace(key=key), *(record._replace(key=new) for record, new in zip(of_slices, slice_keys))]


def _new_record(key: bytes, stored: StoredTensor) -> Record:
    name = protos.text(key)
    if stored.dtype not in _DTYPE_CODES:
        raise ValueError(f"{name!r} has dtype {stored.dtype}. Convert it to one of {', '.join(_DTYPE_CODES)}.")
    shape = {"dim": [{"size": size} for size in stored.shape]}
    entry = protos.new("BundleEntry", dtype=stored.quantized_code or _DTYPE_CODES[stored.dtype], shape=shape)
    if stored.dtype != "string":
        if stored.crc is not None:
            entry.crc = sorted_table.masked(stored.crc)
        return Record(key, entry, stored.chunks)
    strings = [item.encode() if isinstance(item, str) else item for item in stored.load().ravel().tolist()]
    if not all(isinstance(item, bytes) for item in strings):
        raise ValueError(f"{name!r} holds Python objects. Pass an array of numbers, str or bytes.")
    data, entry.crc = _encode_strings(strings)
    return Record(key, entry, lambda: iter([data]))


def _append(data: Appender, record: Record) -> bytes:
    """Writes the record's data, and returns its entry for the index."""
    entry = copy.copy(record.entry)
    if record.data:
        entry.shard = 0
        entry.offset = data.position
        crc = data.append(record.data(), known_crc=sorted_table.unmasked(entry.crc) if entry.HasField("crc") else None)
        entry.size = data.position - entry.offset
        entry.crc = sorted_table.masked(crc)
    return entry.SerializeToString()
