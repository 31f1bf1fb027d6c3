"""Keras's files: `.h5`, `.weights.h5`, and the `.keras` zip around one of those."""

import contextlib
import functools
import json
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Container, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from tfadam._state import Array
from tfadam.checkpoint._errors import CheckpointError, check_expansion, damaged, parsing
from tfadam.checkpoint._stored import CHUNK, Progress, Source, Stored, in_memory, numpy_dtype

H5, WEIGHTS_H5, ZIP = "Keras .h5", "Keras .weights.h5", "Keras .keras"
_WEIGHTS = "model.weights.h5"


class _File:
    """Opened only while it is read, so that Keras can still overwrite it."""

    def __init__(self, path: Path, unpacked: IO[bytes] | None = None) -> None:
        self.path, self._unpacked = path, unpacked
        if unpacked:
            weakref.finalize(self, unpacked.close)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        import h5py

        with h5py.File(self._unpacked or self.path, "r") as file:
            yield file

    def load(self, key: str) -> Array:
        with parsing(self.path), self.opened() as file:
            return in_memory(np.asarray(file[key][()], file[key].dtype)).load()


def read(path: Path) -> Source:
    source = _source(_File(path))
    if (config := path.with_name("config.json")).is_file() and path.name == _WEIGHTS:  # an unzipped .keras
        with parsing(config):
            source.details["config"] = json.loads(config.read_bytes())
    return source


def read_zip(path: Path) -> Source:
    with parsing(path), zipfile.ZipFile(path) as archive:
        if _WEIGHTS not in archive.namelist():
            raise CheckpointError(f"{path} is a zip without {_WEIGHTS}, so it is not a .keras file. Unpack it first.")
        for member in archive.infolist():
            check_expansion(path, member.filename, min(member.compress_size, path.stat().st_size), member.file_size)
        config = json.loads(archive.read("config.json"))
        # Unpacking verifies the checksum, and gives HDF5 a file in which seeking is cheap.
        file = _File(path, unpacked := tempfile.TemporaryFile())  # noqa: SIM115
        with archive.open(_WEIGHTS) as packed:
            shutil.copyfileobj(packed, unpacked, CHUNK)
    source = _source(file)
    source.format, source.details["config"] = ZIP, config
    return source


def _source(file: _File) -> Source:
    import h5py

    with parsing(file.path), file.opened() as opened:
        links: dict[str, Any] = {}
        opened.visititems_links(links.__setitem__)
        tensors, attributes = {}, {"": _attributes(opened)}
        for key, link in links.items():
            if isinstance(link, h5py.SoftLink):  # its target is listed, and checked, under its own name
                continue
            item = opened[key] if isinstance(link, h5py.HardLink) else None
            if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
                raise CheckpointError(f"{file.path}: {key!r} links to another file. Save it as one file.")
            if isinstance(item, h5py.Group):
                attributes[key] = _attributes(item)
            elif isinstance(item, h5py.Dataset) and item.shape is not None:
                if (size := item.id.get_storage_size()) > opened.id.get_filesize():
                    raise damaged(file.path, f"{key!r} is larger than the file")
                check_expansion(file.path, repr(key), size, item.nbytes)
                dtype = _dtype(item)
                tensors[key] = Stored(dtype, item.shape, item.nbytes, functools.partial(_load, file, key, dtype))
    is_legacy = "model_weights" in attributes or any(name.startswith("layer_names") for name in attributes[""])
    details = {"attributes": attributes, "file": file}
    return Source(H5 if is_legacy else WEIGHTS_H5, file.path, [file.path], tensors, details)


def _dtype(dataset: Any) -> str:
    if dataset.attrs.get("dtype") == "bfloat16":
        return "bfloat16"
    return {"O": "string", "S": "string", "V": "opaque"}.get(dataset.dtype.kind, dataset.dtype.name)


def _load(file: _File, key: str, dtype: str) -> Array:
    return file.load(key).view(numpy_dtype(dtype)) if dtype == "bfloat16" else file.load(key)


def _attributes(group: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return list(map(plain, value.ravel()))
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value

    return {name: plain(value) for name, value in group.attrs.items()}


def copy(source: Source, path: Path, dropped: Container[str], progress: Progress) -> None:
    """Write the same kind of file, without the `dropped` groups."""
    if source.format != ZIP:
        _copy_hdf5(source, path, dropped, progress)
        return
    _copy_hdf5(source, weights := path.with_name(f"{path.name}.h5"), dropped, progress)
    with zipfile.ZipFile(source.path) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            if name == _WEIGHTS:
                new.write(weights, name)
            else:
                with parsing(source.path):
                    content = old.read(name)
                new.writestr(name, content)
    weights.unlink()


def _copy_hdf5(source: Source, path: Path, dropped: Container[str], progress: Progress) -> None:
    import h5py

    # Through a Python file, a full disk is an ordinary OSError.
    with source.details["file"].opened() as old, path.open("w+b") as raw, h5py.File(raw, "w") as new:
        for key in source.details["attributes"]:
            if not _is_within(key, dropped):
                group, original = new.require_group(key or "/"), old[key or "/"]
                for name, value in original.attrs.items():
                    group.attrs.create(name, value, dtype=original.attrs.get_id(name).dtype)
        for key, stored in source.tensors.items():
            if not _is_within(key, dropped):
                old.copy(key, new, key)
                progress(stored.nbytes)


def _is_within(key: str, groups: Container[str]) -> bool:
    parts = key.split("/")
    return any("/".join(parts[:depth]) in groups for depth in range(1, len(parts) + 1))
