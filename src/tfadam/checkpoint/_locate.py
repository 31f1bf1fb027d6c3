"""From any path that people give for a checkpoint to its reader. Content decides, not the suffix."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from tfadam._state import listed
from tfadam.checkpoint import _bundle, _hdf5, _protos, _safetensors, _table, _v1
from tfadam.checkpoint._errors import CheckpointError
from tfadam.checkpoint._stored import Source

_PART = re.compile(r"(\.index|\.meta|(\.data)?-\d{5}-of-\d{5})$")


def open_source(path: Path) -> Source:
    path = path.expanduser().absolute()
    for prefix in (_without_part(path), path):
        if reader := _reader(prefix):
            return reader(prefix)
    if path.is_dir():
        return _in_folder(path)
    if path.name in ("checkpoint", "saved_model.pb") and path.is_file():
        return _in_folder(path.parent)
    if path.is_file() and _head(path).startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is only a Git LFS pointer. Run `git lfs pull`.")
    if _bundle.files(_without_part(path)):
        raise CheckpointError(f"{_without_part(path)}.index is missing. Copy it beside the data.")
    if path.exists():
        raise CheckpointError(f"{path} is truncated, or is not a TensorFlow, Keras or safetensors checkpoint.")
    raise CheckpointError(f"there is no checkpoint at {path}. Give its prefix, one of its files, or its folder.")


def _without_part(path: Path) -> Path:
    return path.parent / _PART.sub("", path.name)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def _reader(path: Path) -> Callable[[Path], Source] | None:
    if Path(f"{path}.index").is_file():
        return _bundle.read
    if not path.is_file():
        return _v1.read if _v1.files(path) else None
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_table.MAGIC), 0))
        if file.read() == _table.MAGIC:
            return _v1.read
    if (head := _head(path)).startswith(b"\x89HDF"):
        return _hdf5.read
    if head.startswith(b"PK\3\4"):
        return _hdf5.read_zip
    return _safetensors.read if head[4:9] == b"\0\0\0\0{" else None


def _in_folder(folder: Path) -> Source:
    if (folder / "variables" / "variables.index").is_file():
        return _bundle.read(folder / "variables" / "variables")
    prefixes = {_without_part(path) for path in folder.iterdir() if not path.name.startswith(".")}
    found = {prefix.name: reader for prefix in sorted(prefixes) if (reader := _reader(prefix))}
    if (name := _latest(folder / "checkpoint")) not in found:
        if not found:
            raise CheckpointError(f"there is no checkpoint in {folder}.")
        if len(found) > 1:
            raise CheckpointError(f"{folder} holds several checkpoints. Name one: {listed(list(found), 50)}.")
        (name,) = found
    return found[name](folder / name)


def _latest(state_file: Path) -> str:
    """The name that the `checkpoint` file gives. It is only a hint, often to another machine's folder."""
    from google.protobuf import text_format

    state = _protos.message("CheckpointState")()
    with contextlib.suppress(OSError, UnicodeError, text_format.ParseError):
        text_format.Merge(state_file.read_text("utf-8-sig"), state, allow_unknown_field=True)
    return _PART.sub("", PureWindowsPath(state.model_checkpoint_path).name)
