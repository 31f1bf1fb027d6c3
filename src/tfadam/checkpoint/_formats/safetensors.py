"""safetensors files. Ours describe their optimizers in one metadata entry; docs/checkpoints.md has its fields."""

import json
from pathlib import Path
from typing import NamedTuple

from tfadam._state import Shape
from tfadam._support import json_values
from tfadam.checkpoint import _tensors
from tfadam.checkpoint._errors import CheckpointError, damaged, damaged_if
from tfadam.checkpoint._formats import streams
from tfadam.checkpoint._formats.json_text import parse_object
from tfadam.checkpoint._formats.source import Draft, Naming, Progress, Source
from tfadam.checkpoint._formats.streams import crc32c

FORMAT = "safetensors"
VERSION = 3
DTYPE_CODES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64", "bool": "BOOL",
    "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
    "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64",
}  # fmt: skip
_DTYPES = {code: name for name, code in DTYPE_CODES.items()}
_OUR_ENTRY = "tfadam"
_CHECKSUM_ENTRY = "tfadam_crc32c"
_LENGTH_BYTES = 8  # the file starts with the length of its header


class _HeaderEntry(NamedTuple):
    """The header's checksum covers these as JSON lists, so their order is part of the format."""

    code: str
    shape: Shape


def is_safetensors(head: bytes) -> bool:
    """Returns whether a file starts as safetensors do.

    The header's length has four zero bytes at its top, and the header is a JSON object.
    """
    return head[4 : _LENGTH_BYTES + 1] == b"\0\0\0\0{"


def read(path: Path) -> Source:
    import safetensors

    # The library checks the header against the file. We read the bytes, since its map would hold them all.
    with damaged_if(path, safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as file:
        entries = file.metadata() or {}
        views = {key: file.get_slice(key) for key in file.offset_keys()}
        described = {key: _HeaderEntry(view.get_dtype(), tuple(view.get_shape())) for key, view in views.items()}
    if unknown := {each.code for each in described.values()} - _DTYPES.keys():
        raise CheckpointError(f"{path} has tensors of dtype {min(unknown)}, which TensorFlow's Adam lacks.")
    is_ours = _OUR_ENTRY in entries or _CHECKSUM_ENTRY in entries
    metadata = _our_metadata(path, entries, described) if is_ours else {}

    sizes = {key: _tensors.size_of(_DTYPES[each.code], each.shape) for key, each in described.items()}
    offset = path.stat().st_size - sum(sizes.values())
    tensors = {}
    for key, each in described.items():
        crc = int(metadata["crc32c"][key], 16) if is_ours else None
        data = streams.file_range(path, key, offset, sizes[key], crc)
        tensors[key] = _tensors.streamed(_DTYPES[each.code], each.shape, data, crc)
        offset += sizes[key]
    naming = Naming.METADATA if is_ours else Naming.SAVER
    return Source(FORMAT, naming, path, [path], dict(sorted(tensors.items())), metadata=metadata)


def _our_metadata(path: Path, entries: dict[str, str], described: dict[str, _HeaderEntry]) -> json_values.Object:
    text = entries.get(_OUR_ENTRY, "{}")
    metadata = parse_object(text, path)
    version = metadata.get("version")
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(f"{path} has metadata of version {version}, from a newer tfadam. Upgrade tfadam.")
    if entries.get(_CHECKSUM_ENTRY) != _header_checksum(text, described):
        raise damaged(path, "the checksum of its header is wrong")
    return metadata


def _header_checksum(metadata: str, described: dict[str, _HeaderEntry]) -> str:
    return f"{crc32c((metadata + json.dumps(described, sort_keys=True)).encode()):08x}"


def write(path: Path, draft: Draft, progress: Progress) -> None:
    """Streams, a tensor at a time; the library's writer wants them all in memory."""
    tensors = draft.tensors
    for key in tensors:
        if key == "__metadata__" or key != key.encode(errors="replace").decode():
            raise ValueError(f"safetensors cannot hold a tensor named {key!r}. Convert to a bundle instead.")
    # Widest first, so that every tensor is aligned.
    order = sorted(tensors, key=lambda key: (-_tensors.numpy_dtype(tensors[key].dtype).itemsize, key))
    described = {key: _HeaderEntry(DTYPE_CODES[tensors[key].dtype], tensors[key].shape) for key in order}
    crcs = dict.fromkeys(order, 0)
    with path.open("wb") as file:
        file.seek(len(_header(draft, described, crcs)))  # its length does not depend on the checksums
        with streams.Appender(file, progress) as data:
            for key in order:
                crcs[key] = data.append(tensors[key].chunks(), tensors[key].crc)
        file.seek(0)
        file.write(_header(draft, described, crcs))


def _header(draft: Draft, described: dict[str, _HeaderEntry], crcs: dict[str, int]) -> bytes:
    checksums = {key: f"{crc:08x}" for key, crc in crcs.items()}
    metadata = json.dumps({"version": VERSION, **(draft.metadata or {}), "crc32c": checksums})
    header: json_values.Object = {
        "__metadata__": {_OUR_ENTRY: metadata, _CHECKSUM_ENTRY: _header_checksum(metadata, described)}
    }
    offset = 0
    for key, each in described.items():
        end = offset + _tensors.size_of(_DTYPES[each.code], each.shape)
        header[key] = {"dtype": each.code, "shape": each.shape, "data_offsets": (offset, end)}
        offset = end
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded
