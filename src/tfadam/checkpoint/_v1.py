"""The V1 format: tables with the tensors inside, one for each shard."""

import functools
import glob
import math
from collections import defaultdict
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfadam._state import Array
from tfadam.checkpoint import _protos, _stored, _table
from tfadam.checkpoint._errors import CheckpointError, check_expansion, parsing
from tfadam.checkpoint._stored import Piece, Progress, Source, Stored

FORMAT = "V1 checkpoint"


def files(prefix: Path) -> list[Path]:
    return [prefix] if prefix.is_file() else sorted(prefix.parent.glob(f"{glob.escape(prefix.name)}-?????-of-?????"))


def read(prefix: Path) -> Source:
    shards = files(prefix)
    if shards != [prefix] and len(shards) != int(count := shards[0].name[-5:]):
        raise CheckpointError(f"{prefix} has {len(shards)} of its {int(count)} shards. Copy the others beside them.")
    size = sum(path.stat().st_size for path in shards)
    tensors: dict[str, Stored] = {}
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for path in shards:
        table = _table.Table(path)
        with parsing(path):
            for tensor in _header(table).tensors:
                name, shape, dtype = (
                    _protos.text(tensor.name),
                    _protos.shape(tensor.shape),
                    _protos.DTYPES[tensor.dtype],
                )
                nbytes = math.prod(shape) if dtype == "string" else _stored.size_of(dtype, shape)
                check_expansion(path, repr(name), size, nbytes)
                for piece in tensor.slices:
                    load = functools.partial(_load, table, _table.slice_key(tensor.name, piece), dtype)
                    pieces[name].append(Piece(_table.extents(piece, shape), load))
                assemble = functools.partial(_stored.assembled, path, name, dtype, shape, pieces[name])
                tensors[name] = Stored(dtype, shape, nbytes, assemble)
    return Source(FORMAT, prefix, shards, dict(sorted(tensors.items())))


def _header(table: _table.Table) -> Any:
    return _protos.message("V1Record").FromString(table[b""]).header


def _load(table: _table.Table, key: bytes, dtype: str) -> Array:
    return numbers(_protos.message("V1Record").FromString(table[key]).piece.tensor, dtype)


def numbers(tensor: Any, dtype: str) -> Array:
    """The elements of a TensorProto, flat."""
    if dtype == "string":
        return np.array(list(tensor.string), object)
    if tensor.content or dtype in ("float32", "float64", "complex64", "complex128"):
        return np.frombuffer(tensor.content or getattr(tensor, dtype), _stored.numpy_dtype(dtype)).copy()
    if dtype in ("float16", "bfloat16"):
        return np.array(tensor.half, np.uint16).view(_stored.numpy_dtype(dtype))
    return np.array(getattr(tensor, dtype if dtype in ("int64", "bool") else "int32"), dtype)


def copy(source: Source, path: Path, kept: Container[str], progress: Progress) -> None:
    """Write the `kept` tensors of all shards to one file, record for record."""
    tables = [_table.Table(shard) for shard in source.files]
    merged = _protos.message("V1Record").FromString(tables[0][b""])
    holders: dict[bytes, _table.Table] = {}
    del merged.header.tensors[:]
    described: dict[bytes, Any] = {}
    for table in tables:
        for tensor in _header(table).tensors:
            if _protos.text(tensor.name) not in kept:
                continue
            holders |= {_table.slice_key(tensor.name, piece): table for piece in tensor.slices}
            if tensor.name in described:
                described[tensor.name].slices.extend(tensor.slices)
            else:
                described[tensor.name] = tensor
    merged.header.tensors.extend(described.values())

    def records() -> Iterator[tuple[bytes, bytes]]:
        yield b"", merged.SerializeToString()
        for key in sorted(holders):
            yield key, (value := holders[key][key])
            progress(len(value))

    _table.write(path, records())
