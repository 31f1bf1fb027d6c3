"""From any path that people give for a checkpoint to the one file that its reader starts from."""

import filecmp
import os
import re
from pathlib import Path, PureWindowsPath

from tfadam._support.messages import listed
from tfadam.checkpoint import _formats
from tfadam.checkpoint._errors import CheckpointError, damaged, is_lfs_pointer
from tfadam.checkpoint._formats.keras import keras_files
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._formats.tensorflow import bundle, state_file, v1

_PART = re.compile(r"(\.index|\.meta|(\.data)?-\d{5}-of-\d{5})$")
_MAY_BE_A_CHECKPOINT = re.compile(r"(\.(index|h5|hdf5|keras|safetensors|weights\.json)|\.ckpt(-\d+)?)$", re.IGNORECASE)


def open_source(given: str | os.PathLike[str]) -> Source:
    path = absolute(given)
    names_a_folder = os.fspath(given).endswith(("/", os.sep)) and path.is_dir()
    first_file = None if names_a_folder else _first_file(path)
    if first_file:
        return _read(first_file)
    if path.is_dir():
        return _in_folder(path)
    if path.name in (state_file.NAME, "saved_model.pb") and path.is_file():
        return _in_folder(path.parent)
    raise _not_found(path)


def absolute(given: str | os.PathLike[str]) -> Path:
    """Expands `~` as a shell does: a name that starts with it and means no user's home stays as it is."""
    return Path(os.path.expanduser(given)).absolute()


def _read(first_file: Path) -> Source:
    found = _formats.of_file(first_file)
    assert found is not None
    return found.read(first_file)


def _prefix_name(path: Path) -> str:
    return _PART.sub("", path.name)


def _first_file(path: Path) -> Path | None:
    """Returns the file to read first, given a prefix or any file of a checkpoint."""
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
    if path.is_file() and path.suffix.lower() == ".json":
        return CheckpointError(
            f"{path} holds no weights. If it is from Keras's to_json, give the weights file, and this one as "
            "--architecture (architecture= in tfadam.checkpoint.read)."
        )
    if path.exists():
        return CheckpointError(f"{path} is truncated, or is not a TensorFlow, Keras or safetensors checkpoint.")
    return CheckpointError(f"there is no checkpoint at {path}. Give its prefix, one of its files, or its folder.")


def _in_folder(folder: Path) -> Source:
    saved_model_index = folder / "variables" / "variables.index"
    if saved_model_index.is_file():
        return _read(saved_model_index)
    if (latest := state_file.latest(folder)) is not None:
        return _read(_latest_in(folder, latest))
    found = checkpoints_in(folder)
    if not found:
        raise CheckpointError(f"there is no checkpoint in {folder}.")
    if len(found) > 1:
        raise CheckpointError(f"{folder} holds several checkpoints. Name one: {listed(found, 50)}.")
    return _read(*found.values())


def _latest_in(folder: Path, latest: str) -> Path:
    """Returns the first file of the checkpoint that the folder's `checkpoint` file names."""
    named = PureWindowsPath(re.sub(r"-\?{5}-of-\d{5}$", "", latest))  # it splits at either slash
    parts = [*named.parts[bool(named.anchor) :], *([".index"] if latest == "." or latest.endswith(("/", "\\")) else [])]
    literal = Path(os.path.normpath(folder / named.anchor.replace("\\", "/") / Path(*parts)))
    is_of_windows = bool(named.drive) and os.name != "nt"
    if named.anchor:
        leads_into_folder = literal.is_relative_to(folder) and not is_of_windows
    else:  # early versions wrote a path from the working folder, which ends in this folder's own name
        starts_outside = len(parts) > 1 and parts[-2] == folder.name and not literal.parent.is_dir()
        leads_into_folder = literal.is_relative_to(folder) and not starts_outside
    # A path that leads elsewhere is mostly from before the folder was moved, so any end of it may lie here.
    ends = [folder.joinpath(*parts[start:]) for start in range(len(parts)) if ".." not in parts[start:]]
    here = [first for path in ([literal] if leads_into_folder else ends) if (first := _existing_first_file(path))]

    subject = f"{folder / state_file.NAME} names {latest!r} as the latest"
    elsewhere = None if leads_into_folder else _existing_first_file(literal)
    if not here:
        if is_lfs_pointer(literal):
            raise damaged(literal, "it holds no data")
        if elsewhere:
            raise CheckpointError(f"{subject}, which is outside the folder. If you mean that one, give its path.")
        others = f" Name another: {listed(found, 50)}." if (found := checkpoints_in(folder)) else ""
        raise CheckpointError(f"{subject}, but its files are missing.{others}")
    for other in (*here[1:], *filter(None, [elsewhere])):
        if not filecmp.cmp(here[0], other, shallow=False):  # an index has the checksum of every tensor
            raise CheckpointError(f"{subject}, and two different checkpoints fit: {here[0]} and {other}. Name one.")
    return here[0]


def _existing_first_file(path: Path) -> Path | None:
    """Returns the first file, or None if there is none within reach.

    A file's text may name a path that is too long, or in someone else's folder.
    """
    try:
        return _first_file(path)
    except (OSError, ValueError):
        return None


def checkpoints_in(folder: Path) -> dict[str, Path]:
    """Returns the first file of each checkpoint, by name. It raises if a file that may be one cannot be read."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        is_hidden = path.name.startswith(".") and path.name != ".index"
        if is_hidden or not path.is_file() or _prefix_name(path) in found:
            continue
        try:
            if _formats.of_file(path):
                first_file = keras_files.shard_map_of(path) or path
                found[_prefix_name(first_file)] = first_file
            elif _MAY_BE_A_CHECKPOINT.search(path.name) and is_lfs_pointer(path):
                raise damaged(path, "it holds no data")
        except PermissionError:
            if _MAY_BE_A_CHECKPOINT.search(path.name):
                raise CheckpointError(f"{path} cannot be read: permission denied. Name another checkpoint.") from None
    return found
