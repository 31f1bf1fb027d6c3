"""The text file `checkpoint`, in which TensorFlow notes a folder's latest bundle."""

import time
from pathlib import Path, PureWindowsPath

from tfadam.checkpoint._formats import protos
from tfadam.checkpoint._formats.protos import Message

NAME = "checkpoint"
_LARGEST = 16 << 20  # bytes; a larger file of this name is someone's model


def _read(folder: Path) -> Message | None:
    """None if it is missing, or is no such file."""
    from google.protobuf import text_format

    path = folder / NAME
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST:
            return None
        return text_format.Merge(path.read_text("utf-8-sig"), protos.new("CheckpointState"), allow_unknown_field=True)
    except (OSError, UnicodeError, text_format.ParseError):
        return None


def latest_name(folder: Path) -> str | None:
    """The last part of the latest prefix. The rest is often the folder of another machine."""
    state = _read(folder)
    if state is None or not state.model_checkpoint_path:
        return None
    prefix = state.model_checkpoint_path
    return "" if prefix.endswith(("/", "\\")) else PureWindowsPath(prefix).name


def text_with(prefix: Path) -> str | None:
    """The file's new text, once `prefix` is the latest. None if something else has the file's name."""
    from google.protobuf import text_format

    folder = prefix.parent
    state = _read(folder) if (folder / NAME).exists() else protos.new("CheckpointState")
    if state is None:
        return None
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
