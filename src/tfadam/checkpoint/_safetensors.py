"""safetensors files. Ours describe their optimizers in one metadata entry; docs/checkpoints.md has the layout."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfadam.checkpoint import _stored
from tfadam.checkpoint._errors import CheckpointError, damaged, parsing
from tfadam.checkpoint._stored import Progress, Source, Stored, crc32c

FORMAT, _VERSION = "safetensors", 1
CODES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64", "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_DTYPES = {code: name for name, code in CODES.items()}


def read(path: Path) -> Source:
    import safetensors

    with parsing(path):
        # The library checks the header against the file. We read the bytes, since its map would hold them all.
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            slices = {key: file.get_slice(key) for key in file.offset_keys()}
            kinds = {key: (item.get_dtype(), tuple(item.get_shape())) for key, item in slices.items()}
        if unknown := {code for code, _ in kinds.values()} - _DTYPES.keys():
            raise CheckpointError(f"{path} has tensors of dtype {min(unknown)}, which TensorFlow's Adam lacks.")
        layout = _layout(path, metadata, kinds) if metadata.keys() & {"tfadam", "tfadam_crc32c"} else {}

        tensors, offset = (
            {},
            path.stat().st_size - sum(_stored.size_of(_DTYPES[c], s) for c, s in kinds.values()),
        )
        for key, (code, shape) in kinds.items():
            size, crc = (
                _stored.size_of(_DTYPES[code], shape),
                int(layout["crc32c"][key], 16) if layout else None,
            )
            tensors[key] = _stored.streamed(
                path, _DTYPES[code], shape, _stored.file_range(path, key, offset, size, crc), crc
            )
            offset += size
    return Source(FORMAT, path, [path], dict(sorted(tensors.items())), layout)


def _layout(path: Path, metadata: dict[str, str], kinds: dict[str, Any]) -> dict[str, Any]:
    layout = json.loads(metadata["tfadam"])
    if layout["version"] > _VERSION:
        raise CheckpointError(f"{path} has layout {layout['version']}, from a newer tfadam. Upgrade tfadam.")
    if metadata["tfadam_crc32c"] != _header_crc(metadata["tfadam"], kinds):
        raise damaged(path, "the checksum of its header is wrong")
    return layout


def _header_crc(layout: str, kinds: dict[str, Any]) -> str:
    return f"{crc32c((layout + json.dumps(kinds, sort_keys=True)).encode()):08x}"


def write(path: Path, tensors: Mapping[str, Stored], layout: dict[str, Any], progress: Progress) -> None:
    """Streams, a tensor at a time; the library's writer wants them all in memory."""
    for key in tensors:
        if key == "__metadata__" or key != key.encode(errors="replace").decode():
            raise ValueError(f"safetensors cannot hold a tensor named {key!r}. Convert to a bundle instead.")
    # Widest first, so that every tensor is aligned.
    order = sorted(tensors, key=lambda key: (-_stored.numpy_dtype(tensors[key].dtype).itemsize, key))
    kinds = {key: (CODES[tensors[key].dtype], tensors[key].shape) for key in order}
    entries, offset = {}, 0
    for key, (code, shape) in kinds.items():
        end = offset + _stored.size_of(tensors[key].dtype, shape)
        entries[key], offset = {"dtype": code, "shape": shape, "data_offsets": (offset, end)}, end
    crcs = dict.fromkeys(order, 0)

    def header() -> bytes:
        text = json.dumps({"version": _VERSION, **layout, "crc32c": {key: f"{crc:08x}" for key, crc in crcs.items()}})
        metadata = {"tfadam": text, "tfadam_crc32c": _header_crc(text, kinds)}
        encoded = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)
        return len(encoded).to_bytes(8, "little") + encoded

    with path.open("wb") as file:
        file.seek(len(header()))
        with _stored.Appender(file, progress) as data:
            for key in order:
                crcs[key] = data.append(tensors[key].chunks(), tensors[key].crc)
        file.seek(0)
        file.write(header())
