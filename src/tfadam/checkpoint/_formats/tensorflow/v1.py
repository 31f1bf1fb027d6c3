"""The V1 format: tables with the tensors inside, one for each shard."""

import functools
import glob
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tfadam._state import Array, Shape
from tfadam.checkpoint import _tensors
from tfadam.checkpoint._errors import CheckpointError, check_expansion, damaged
from tfadam.checkpoint._formats.source import Draft, Naming, Progress, Source
from tfadam.checkpoint._formats.tensorflow import protos, slices, sorted_table
from tfadam.checkpoint._formats.tensorflow.protos import Message
from tfadam.checkpoint._formats.tensorflow.sorted_table import SortedTable
from tfadam.checkpoint._tensors import StoredTensor

FORMAT = "V1 checkpoint"
_HEADER_KEY = b""
_SHARD = re.compile(r"(?P<prefix>.*)-\d{5}-of-(?P<count>\d{5})")


def is_table(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(sorted_table.MAGIC), 0))
        return file.read() == sorted_table.MAGIC


def shards_at(prefix: Path) -> list[Path]:
    found = sorted(prefix.parent.glob(f"{glob.escape(prefix.name)}-?????-of-?????"))
    return [path for path in found if _SHARD.fullmatch(path.name)]


def read(path: Path) -> Source:
    """Reads a checkpoint, given its only file or any one shard."""
    prefix, files = path, [path]
    if shard := _SHARD.fullmatch(path.name):
        prefix = path.with_name(shard["prefix"])
        files = shards_at(prefix)
        if len(files) != int(shard["count"]):
            raise CheckpointError(
                f"{prefix} has {len(files)} of its {int(shard['count'])} shards. Copy the others beside them."
            )
    total_size = sum(file.stat().st_size for file in files)
    tensors = {}
    slices_by_name: dict[str, list[slices.Slice]] = defaultdict(list)
    for shard_table in map(SortedTable, files):
        for described in _header(shard_table).header.tensors:
            name = protos.text(described.name)
            tensors[name] = _tensor(shard_table, described, slices_by_name[name])
    check_expansion(prefix, total_size, sum(stored.nbytes for stored in tensors.values()))
    meta = Path(f"{prefix}.meta")
    graph_file = meta if meta.is_file() else None
    return Source(FORMAT, Naming.SAVER, prefix, files, dict(sorted(tensors.items())), graph_file)


def _header(shard: SortedTable) -> Message:
    record = protos.parse("V1Record", shard[_HEADER_KEY], shard.path)
    if not record.HasField("header"):
        raise CheckpointError(f"{shard.path} looks like the index of a bundle. Name it PREFIX.index, beside its data.")
    return record


def _tensor(shard: SortedTable, described: Message, all_slices: list[slices.Slice]) -> StoredTensor:
    """Returns the tensor, and adds this shard's slices to those of the others."""
    name = protos.text(described.name)
    shape = protos.shape(described.shape, shard.path)
    dtype = (protos.DTYPES | protos.QUANTIZED_DTYPES).get(described.dtype)
    if dtype is None:
        raise CheckpointError(f"{shard.path}: {name!r} has TensorFlow's dtype {described.dtype}, which tfadam lacks.")
    for proto in described.slices:
        start, slice_shape = slices.start_and_shape(proto, shape, shard.path)
        load = functools.partial(_load, shard, slices.key(described.name, proto), dtype, slice_shape)
        all_slices.append(slices.Slice(start, StoredTensor(dtype, slice_shape, _size(dtype, slice_shape), load)))
    tensor = slices.Partitioned(shard.path, name, dtype, shape, all_slices)
    quantized_code = described.dtype if described.dtype in protos.QUANTIZED_DTYPES else None
    return StoredTensor(
        dtype,
        shape,
        _size(dtype, shape),
        tensor.load,
        tensor.stream,
        quantized_code=quantized_code,
        part_rows=tensor.part_rows(),
    )


def _size(dtype: str, shape: Shape) -> int:
    return math.prod(shape) if dtype == "string" else _tensors.size_of(dtype, shape)


def _load(shard: SortedTable, key: bytes, dtype: str, shape: Shape) -> Array:
    elements = protos.elements(protos.parse("V1Record", shard[key], shard.path).piece.tensor, dtype, shard.path)
    if elements.size != math.prod(shape):
        raise damaged(shard.path, f"a slice of shape {shape} has {elements.size} elements")
    return elements.reshape(shape)


def write(path: Path, draft: Draft, progress: Progress) -> None:
    """Copies the draft's tensors from all shards of its source to one file, record for record."""
    assert draft.source is not None
    shards = [SortedTable(file) for file in draft.source.files]
    shard_of_slice: dict[bytes, SortedTable] = {}
    kept: dict[bytes, Message] = {}
    for shard in shards:
        for described in _header(shard).header.tensors:
            if protos.text(described.name) not in draft.tensors:
                continue
            shard_of_slice |= {slices.key(described.name, proto): shard for proto in described.slices}
            if described.name in kept:
                kept[described.name].slices.extend(described.slices)
            else:
                kept[described.name] = described
    first_record = _header(shards[0])
    first_record.header.ClearField("tensors")
    first_record.header.tensors.extend(kept.values())

    def records() -> Iterator[tuple[bytes, bytes]]:
        yield _HEADER_KEY, first_record.SerializeToString()
        for key, shard in sorted(shard_of_slice.items()):
            value = shard[key]
            yield key, value
            progress(len(value))

    sorted_table.write(path, records())
