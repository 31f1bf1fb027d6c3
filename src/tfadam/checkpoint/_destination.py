"""What the name of an output says that it is. An output is that, or is refused."""

import difflib
import os
import re
from pathlib import Path

from tfadam.checkpoint._formats import locate, safetensors
from tfadam.checkpoint._formats.keras import keras_files
from tfadam.checkpoint._formats.tensorflow import bundle, v1

# The longest that fits counts, in any letter case. A name with none of these claims nothing.
_FORMATS_OF_ENDING = {
    ".weights.h5": (keras_files.WEIGHTS_H5, keras_files.SHARDED),
    ".h5": (keras_files.H5,),
    ".hdf5": (keras_files.H5,),
    ".keras": (keras_files.ZIP,),
    ".weights.json": (keras_files.SHARDED,),
    ".safetensors": (safetensors.FORMAT,),
    ".ckpt": (bundle.NAME_BASED, bundle.OBJECT_BASED, v1.FORMAT),
    **dict.fromkeys(
        (
            ".pt",
            ".pth",
            ".bin",
            ".pkl",
            ".npz",
            ".npy",
            ".pb",
            ".onnx",
            ".tflite",
            ".gguf",
            ".msgpack",
            ".json",
            ".zip",
        ),
        (),
    ),
}
_OFTEN_MISSPELT = (".safetensors", ".keras", ".hdf5", ".h5")
_PART_OF_A_BUNDLE = re.compile(r"(\.index|\.meta|-\d{5}-of-\d{5})$", re.IGNORECASE)


def parse_destination(given: str | os.PathLike[str]) -> Path:
    """Returns the absolute path, unless it is that of a folder."""
    path = locate.absolute(given)
    if os.path.basename(given) in ("", ".", "..") or path.is_dir():
        raise IsADirectoryError(f"{given} is a folder. Give a name inside it, such as {Path(given, 'model')}.")
    return path


def ending_of(path: Path) -> str:
    return max((ending for ending in _FORMATS_OF_ENDING if path.name.lower().endswith(ending)), key=len, default="")


def asks_for(path: Path, format_name: str) -> bool:
    return format_name in _FORMATS_OF_ENDING.get(ending_of(path), ())


def check_name(path: Path, format_name: str, original: Path | None) -> None:
    """Raises if the name claims another format.

    `original` is the file of which this is a copy in the same format. Whatever read that reads the same ending.
    """
    if part := _PART_OF_A_BUNDLE.search(path.name):
        raise ValueError(f"{path} is named as one file of a bundle. Give the prefix, without {part[0]}.")
    ending = ending_of(path)
    if not ending and (original is None or original.suffix != path.suffix):
        _check_spelling(path, format_name)
    is_like_the_original = original is not None and ending == ending_of(original) and format_name != keras_files.SHARDED
    if ending and not asks_for(path, format_name) and not is_like_the_original:
        right_ending = next(each for each, names in _FORMATS_OF_ENDING.items() if format_name in names)
        raise ValueError(
            f"{path} would be a {format_name} file under the ending {ending}. Give a name that ends in {right_ending}. "
            "`tfadam convert` writes bundles and NAME.safetensors from any checkpoint."
        )


def _check_spelling(path: Path, format_name: str) -> None:
    for meant in difflib.get_close_matches(path.suffix.lower(), _OFTEN_MISSPELT, n=1, cutoff=0.8):
        if format_name not in _FORMATS_OF_ENDING[meant]:
            raise ValueError(
                f"{path} would be a {format_name} file, though its ending is nearly {meant}. "
                "Spell that ending out, or choose one that is unlike it."
            )
