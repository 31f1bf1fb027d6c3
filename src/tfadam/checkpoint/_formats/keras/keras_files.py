"""Keras's files: `.h5`, `.weights.h5`, its sharded form with a `.weights.json`, and the `.keras` zip around either."""

import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath

from tfadam._support import json_values
from tfadam.checkpoint._errors import CheckpointError, check_expansion, damaged, damaged_if
from tfadam.checkpoint._formats.json_text import parse_object
from tfadam.checkpoint._formats.keras import hdf5
from tfadam.checkpoint._formats.source import Draft, Naming, Progress, Source
from tfadam.checkpoint._tensors import CHUNK_BYTES

H5 = "Keras .h5"
WEIGHTS_H5 = "Keras .weights.h5"
SHARDED = "Keras sharded weights"
ZIP = "Keras .keras"

ZIP_SIGNATURE = b"PK\3\4"
_WEIGHTS = "model.weights.h5"
_SHARD_MAP = "model.weights.json"
_CONFIG = "config.json"
_METADATA = "metadata.json"
_SHARD = re.compile(r"(?P<base>.*)_(?P<number>\d{5})\.weights\.h5")
_RAISED_BY_ZIPFILE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, ValueError, RuntimeError)


def shard_map_of(path: Path) -> Path | None:
    """Returns the `.weights.json` beside a shard."""
    shard = _SHARD.fullmatch(path.name)
    shard_map = path.with_name(f"{shard['base']}.weights.json") if shard else None
    return shard_map if shard_map and shard_map.is_file() else None


def is_shard_map(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return False
    with path.open("rb") as file:
        head = file.read(200)
    return b'"weight_map"' in head and not path.name.endswith(".index.json")  # those are Hugging Face's


def read_hdf5(path: Path) -> Source:
    source = _source(WEIGHTS_H5, path, [hdf5.File(path)])
    root = source.attributes[""]
    if "model_weights" in source.attributes or any(name.startswith("layer_names") for name in map(str, root)):
        source.format = H5
        source.naming = Naming.KERAS_H5
        source.config = parse_object(root.get("model_config", "{}"), path)
        source.training = parse_object(root.get("training_config", "{}"), path)
        _name_the_nameless(source)
        source.keras_version = json_values.as_text(root.get("keras_version"))
        return source
    if _is_lone_shard(source):
        raise CheckpointError(
            f"{path} is one shard of a model's weights. Put it beside the other shards and their .weights.json."
        )
    if path.name == _WEIGHTS:
        _add_unzipped_config(source)
    return source


def _is_lone_shard(source: Source) -> bool:
    """Returns whether the file is only one shard of several.

    Only the first shard has the model's own group, and a shard may begin inside a list of variables.
    """
    if shard := _SHARD.fullmatch(source.path.name):
        return int(shard["number"]) == 0 or "vars" not in source.attributes
    numbers = defaultdict(set)
    for key in source.tensors:
        group, _, number = key.rpartition("/vars/")
        if group.endswith("optimizer"):
            numbers[group].add(number)
    return any("0" not in found for found in numbers.values())


def _name_the_nameless(source: Source) -> None:
    """Gives the configuration the names that the weights have.

    A layer of the user's own that was given `name=None` keeps that in a Sequential's configuration.
    """
    listed = json_values.as_list(json_values.as_object(source.config.get("config")).get("layers"))
    layers = [each for each in map(json_values.as_object, listed) if each.get("class_name") != "InputLayer"]
    names = json_values.as_list(source.attributes.get("model_weights", {}).get("layer_names"))
    if source.config.get("class_name") == "Sequential" and len(names) == len(layers):
        for layer, name in zip(layers, names):
            if isinstance(config := layer.get("config"), dict) and not config.get("name"):
                config["name"] = name


def _add_unzipped_config(source: Source) -> None:
    path = source.path.with_name(_CONFIG)
    if not path.is_file():
        return
    try:
        _add_config(source, parse_object(path.read_bytes(), path))
        if (path := path.with_name(_METADATA)).is_file():
            _add_version(source, path.read_bytes())
    except (CheckpointError, OSError):
        raise CheckpointError(
            f"{path} cannot be read, and holds the run's settings. Mend it, or move it away."
        ) from None


def read_sharded(shard_map: Path) -> Source:
    shards = [shard_map.with_name(name) for name in _shard_names(shard_map.read_bytes(), shard_map)]
    for shard in shards:
        if not shard.is_file():
            raise CheckpointError(f"{shard} is missing. Copy it beside {shard_map.name}.")
    source = _source(SHARDED, shard_map, [hdf5.File(shard) for shard in shards])
    source.files = [*shards, shard_map]
    if shard_map.name == _SHARD_MAP:
        _add_unzipped_config(source)
    return source


def _shard_names(shard_map: bytes, path: Path) -> list[str]:
    weight_map = json_values.as_object(parse_object(shard_map, path).get("weight_map"))
    names = [name for value in weight_map.values() for name in (json_values.as_list(value) or [value])]
    if not names or not all(isinstance(name, str) and name and PurePath(name).name == name for name in names):
        raise damaged(path, "it does not name shards in its own folder")
    return sorted(set(names))


def read_zip(path: Path) -> Source:
    source = _source(ZIP, path, _unpack_weights(path))
    with damaged_if(path, *_RAISED_BY_ZIPFILE), zipfile.ZipFile(path) as archive:
        top = _top_folder(archive, path)
        config = archive.read(top + _CONFIG)
        if top + _METADATA in archive.namelist():
            _add_version(source, archive.read(top + _METADATA))
    _add_config(source, parse_object(config, path))
    return source


def _add_version(source: Source, metadata: bytes) -> None:
    source.keras_version = json_values.as_text(parse_object(metadata, source.path).get("keras_version"))


def _add_config(source: Source, config: json_values.Object) -> None:
    source.config = config
    source.training = json_values.as_object(config.get("compile_config"))


def _top_folder(archive: zipfile.ZipFile, path: Path) -> str:
    """Returns what precedes the members' names: nothing, unless someone unpacked the file and zipped its folder."""
    folders = {
        name.removesuffix(last)
        for name in archive.namelist()
        for last in (_WEIGHTS, _SHARD_MAP)
        if PurePath(name).name == last
    }
    if "" in folders:
        return ""
    if len(folders) != 1:
        raise CheckpointError(
            f"{path} is a zip with {len(folders)} files named {_WEIGHTS}, so it is not a .keras file. "
            "Unpack it, and give the checkpoint inside."
        )
    return folders.pop()


def _weight_members(archive: zipfile.ZipFile, path: Path) -> list[str]:
    top = _top_folder(archive, path)
    if top + _WEIGHTS in archive.namelist():
        return [top + _WEIGHTS]
    return [top + name for name in _shard_names(archive.read(top + _SHARD_MAP), path)]


def _unpack_weights(path: Path) -> list[hdf5.File]:
    """Unpacks the weights to temporary files.

    Unpacking verifies the checksum, and gives HDF5 a file in which seeking is cheap.
    """
    files = []
    with damaged_if(path, *_RAISED_BY_ZIPFILE), zipfile.ZipFile(path) as archive:
        check_expansion(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
        for name in _weight_members(archive, path):
            unpacked = tempfile.TemporaryFile()  # noqa: SIM115  (the File closes it)
            files.append(hdf5.File(path, unpacked))
            with archive.open(name) as packed:
                shutil.copyfileobj(packed, unpacked, CHUNK_BYTES)
    return files


def _source(format_name: str, path: Path, files: Sequence[hdf5.File]) -> Source:
    source = Source(format_name, Naming.KERAS_VARS, path, files=[path], tensors={}, hdf5_files=files)
    for file in files:
        found = hdf5.listing(file)
        source.tensors |= found.tensors
        for group, attributes in found.attributes.items():
            source.attributes.setdefault(group, {}).update(attributes)
    size_on_disk = sum(each.stat().st_size for each in {file.path for file in files})
    check_expansion(path, size_on_disk, sum(stored.nbytes for stored in source.tensors.values()))
    return source


def write_hdf5(path: Path, draft: Draft, progress: Progress) -> None:
    assert draft.source is not None
    hdf5.write_copy(path, draft.source.hdf5_files, draft, progress)


def _only_shard(shard_map: Path) -> Path:
    return shard_map.with_name(f"{shard_map.stem.removesuffix('.weights')}_00000.weights.h5")


def sharded_files_at(path: Path) -> list[Path]:
    return [each for each in ([_only_shard(path), path] if path.suffix.lower() == ".json" else [path]) if each.exists()]


def write_sharded(path: Path, draft: Draft, progress: Progress) -> None:
    """Writes one `.weights.h5`; or, if `path` names a `.json`, one shard with its map."""
    if path.suffix.lower() != ".json":
        write_hdf5(path, draft, progress)
        return
    shard = _only_shard(path)
    write_hdf5(shard, draft, progress)
    weight_map = {f"/{key.rpartition('/')[0]}": [shard.name] for key in draft.tensors}
    total_size = sum(stored.nbytes for stored in draft.tensors.values())
    path.write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=4))


def write_zip(path: Path, draft: Draft, progress: Progress) -> None:
    assert draft.source is not None
    original = draft.source.path
    weights = path.with_name(f"{path.name}.h5")
    write_hdf5(weights, draft, progress)
    with zipfile.ZipFile(path, "w") as new:
        written = {_WEIGHTS}
        if draft.drops_compile_config:
            config = {name: value for name, value in draft.source.config.items() if name != "compile_config"}
            new.writestr(_CONFIG, json.dumps(config))
            written.add(_CONFIG)
        _copy_other_members(original, new, written)
        new.write(weights, _WEIGHTS)
    weights.unlink()


def _copy_other_members(original: Path, new: zipfile.ZipFile, written: set[str]) -> None:
    with damaged_if(original, *_RAISED_BY_ZIPFILE), zipfile.ZipFile(original) as old:
        top = _top_folder(old, original)
        replaced = {*(top + name for name in (_SHARD_MAP, *written)), *_weight_members(old, original)}
        for name in old.namelist():
            if name.startswith(top) and name not in replaced and not name.endswith("/"):
                with old.open(name) as member, new.open(name.removeprefix(top), "w", force_zip64=True) as copy:
                    shutil.copyfileobj(member, copy, CHUNK_BYTES)
