"""From bytes to tensors and back: a module for each format, and one table of them."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tfadam.checkpoint._formats import safetensors
from tfadam.checkpoint._formats.keras import hdf5, keras_files
from tfadam.checkpoint._formats.source import Draft, Progress, Source
from tfadam.checkpoint._formats.tensorflow import bundle, v1


def _the_file(path: Path) -> list[Path]:
    return [path] if path.exists() else []


class Format(NamedTuple):
    names: tuple[str, ...]  # what its reader may give as `Source.format`
    recognises: Callable[[Path], bool]  # by content, wherever the content tells
    read: Callable[[Path], Source]
    write: Callable[[Path, Draft, Progress], None]
    files_at: Callable[[Path], list[Path]] = _the_file  # those that writing to this path would replace


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


BUNDLE = Format(
    names=(bundle.NAME_BASED, bundle.OBJECT_BASED),
    recognises=bundle.is_index,
    read=bundle.read,
    write=bundle.write,
    files_at=bundle.files_at,
)
V1 = Format(names=(v1.FORMAT,), recognises=v1.is_table, read=v1.read, write=v1.write)
KERAS_HDF5 = Format(
    names=(keras_files.H5, keras_files.WEIGHTS_H5),
    recognises=lambda path: _head(path).startswith(hdf5.SIGNATURE),
    read=keras_files.read_hdf5,
    write=keras_files.write_hdf5,
)
KERAS_SHARDED = Format(
    names=(keras_files.SHARDED,),
    recognises=keras_files.is_shard_map,
    read=keras_files.read_sharded,
    write=keras_files.write_sharded,
    files_at=keras_files.sharded_files_at,
)
KERAS_ZIP = Format(
    names=(keras_files.ZIP,),
    recognises=lambda path: _head(path).startswith(keras_files.ZIP_SIGNATURE),
    read=keras_files.read_zip,
    write=keras_files.write_zip,
)
SAFETENSORS = Format(
    names=(safetensors.FORMAT,),
    recognises=lambda path: safetensors.is_safetensors(_head(path)),
    read=safetensors.read,
    write=safetensors.write,
)
FORMATS = (BUNDLE, V1, KERAS_HDF5, KERAS_SHARDED, KERAS_ZIP, SAFETENSORS)


def of_file(path: Path) -> Format | None:
    return next((each for each in FORMATS if each.recognises(path)), None)


def of_source(source: Source) -> Format:
    return next(each for each in FORMATS if source.format in each.names)
