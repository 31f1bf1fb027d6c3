"""The text file `checkpoint`, in which TensorFlow notes a folder's latest bundle."""

import time
from pathlib import Path

from tfadam.checkpoint import _formats
from tfadam.checkpoint._errors import CheckpointError
from tfadam.checkpoint._formats.tensorflow import protos
from tfadam.checkpoint._formats.tensorflow.protos import Message

NAME = "checkpoint"
_LARGEST = 16 << 20  # bytes


def _is_something_else(path: Path) -> bool:
    """Returns whether the path is not TensorFlow's list. People also give this name to a folder, or to a model."""
    return path.exists() and (not path.is_file() or _formats.of_file(path) is not None)


def _read(path: Path) -> Message:
    from google.protobuf import text_format

    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST)
        state = text_format.Merge(text, protos.new("CheckpointState"), allow_unknown_field=True)
    except (UnicodeError, RecursionError, text_format.ParseError):
        state = None
    if state is None or not state.model_checkpoint_path:
        raise CheckpointError(
            f"{path} should name the latest checkpoint, but cannot be read. Mend it, or move it away."
        )
    return state


def latest(folder: Path) -> str | None:
    """Returns the latest prefix as the file spells it, or None if the folder has no such file."""
    path = folder / NAME
    try:
        return _read(path).model_checkpoint_path if path.exists() and not _is_something_else(path) else None
    except PermissionError:
        raise CheckpointError(f"{path} cannot be read: permission denied. Name a checkpoint, not its folder.") from None


def text_with(prefix: Path) -> str | None:
    """Returns the file's new text, once `prefix` is the latest. None if something else has the file's name."""
    from google.protobuf import text_format

    folder = prefix.parent
    if _is_something_else(folder / NAME):
        return None
    state = _read(folder / NAME) if (folder / NAME).exists() else protos.new("CheckpointState")
    paths = list(state.all_model_checkpoint_paths)
    timestamps = list(state.all_model_checkpoint_timestamps)
    if state.model_checkpoint_path and state.model_checkpoint_path not in paths:
        paths.append(state.model_checkpoint_path)
    kept = [position for position, path in enumerate(paths) if folder / path != prefix]

    state.model_checkpoint_path = prefix.name
    state.all_model_checkpoint_paths[:] = [*(paths[position] for position in kept), prefix.name]
    if timestamps and len(timestamps) == len(paths):  # CheckpointManager pairs the two lists
        state.all_model_checkpoint_timestamps[:] = [*(timestamps[position] for position in kept), time.time()]
    return text_format.MessageToString(state)
