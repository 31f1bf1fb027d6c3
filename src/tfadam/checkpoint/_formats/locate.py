"""From any path that people give for a checkpoint to the one file that its reader starts from."""

import os
import re
from pathlib import Path

from tfadam._messages import listed
from tfadam.checkpoint import _formats
from tfadam.checkpoint._errors import CheckpointError, damaged, is_lfs_pointer
from tfadam.checkpoint._formats import bundle, keras_files, state_file, v1
from tfadam.checkpoint._formats.source import Source

_PART = re.compile(r"(\.index|\.meta|(\.data)?-\d{5}-of-\d{5})$")


def open_source(given: str | os.PathLike[str]) -> Source:
    path = Path(given).expanduser().absolute()
    names_a_folder = os.fspath(given).endswith(("/", os.sep)) and path.is_dir()
    first_file = None if names_a_folder else _first_file(path)
    if first_file:
        return _read(first_file)
    if path.is_dir():
        return _in_folder(path)
    if path.name in (state_file.NAME, "saved_model.pb") and path.is_file():
        return _in_folder(path.parent)
    raise _not_found(path)


def _read(first_file: Path) -> Source:
    found = _formats.of_file(first_file)
    assert found is not None
    return found.read(first_file)


def _prefix_name(path: Path) -> str:
    return _PART.sub("", path.name)


def _first_file(path: Path) -> Path | None:
    """`path` is a prefix, or any file of a checkpoint."""
    for name in (_prefix_name(path), path.name):
        index = path.parent / f"{name}.index"
        if index.is_file():
            return index
        prefix = path.parent / name
        if prefix.is_file():
            candidates = [keras_files.shard_map_of(prefix) or prefix]
        else:
            candidates = v1.shards_at(prefix) if name else []
        for candidate in candidates:
            if candidate.is_file() and _formats.of_file(candidate):
                return candidate
    return None


def _not_found(path: Path) -> CheckpointError:
    index = path.parent / f"{_prefix_name(path)}.index"
    for file in (path, *v1.shards_at(path)):
        if is_lfs_pointer(file):
            return damaged(file, "it holds no data")
    if bundle.files(index):
        return CheckpointError(f"{index} is missing. Copy it beside the data.")
    if path.exists():
        return CheckpointError(f"{path} is truncated, or is not a TensorFlow, Keras or safetensors checkpoint.")
    return CheckpointError(f"there is no checkpoint at {path}. Give its prefix, one of its files, or its folder.")


def _in_folder(folder: Path) -> Source:
    saved_model_index = folder / "variables" / "variables.index"
    if saved_model_index.is_file():
        return _read(saved_model_index)
    found, skipped = _checkpoints_in(folder)
    latest = state_file.latest_name(folder)
    if latest is not None:
        latest = _PART.sub("", latest)
        if latest in found:
            return _read(found[latest])

    doubts = [f"{path} was passed over: {reason}." for path, reason in skipped.items()]
    if latest is not None:
        doubts.append(f"{folder / state_file.NAME} names {latest!r} as the latest, but its files are missing.")
    if not found:
        raise CheckpointError(" ".join([f"there is no checkpoint in {folder}.", *doubts]))
    if len(found) > 1:
        raise CheckpointError(
            " ".join([f"{folder} holds several checkpoints. Name one: {listed(found, 50)}.", *doubts])
        )
    ((name, first_file),) = found.items()
    source = _read(first_file)
    if doubts:
        source.doubts += [*doubts, f"{name or first_file.name!r} was opened instead."]
    return source


def _checkpoints_in(folder: Path) -> tuple[dict[str, Path], dict[Path, str]]:
    """The first file of each checkpoint, by name; and files that might have been one, with why they were not read."""
    found = {}
    skipped = {}
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") and path.name != ".index":
            continue
        try:
            first_file = _first_file(path)
            if first_file:
                found[_prefix_name(first_file)] = first_file
            elif is_lfs_pointer(path):
                skipped[path] = "it is only a Git LFS pointer, so run `git lfs pull`"
        except OSError as error:
            skipped[path] = str(error.strerror).lower()
    return found, skipped
