"""The datasets and attributes of an HDF5 file."""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from tfadam._state import Array
from tfadam._support import json_values
from tfadam._support.cuts import cuts
from tfadam.checkpoint import _tensors
from tfadam.checkpoint._errors import CheckpointError, damaged, damaged_if
from tfadam.checkpoint._formats.source import Draft, Progress
from tfadam.checkpoint._tensors import CHUNK_BYTES, StoredTensor

if TYPE_CHECKING:
    import h5py

SIGNATURE = b"\x89HDF"
DEEPEST_GROUP = 64  # HDF5 finds each object from the root, so the time grows with the square of the depth
_RAISED_BY_H5PY = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError, SystemError)


class File:
    """An HDF5 file. It is open only while it is read, so that Keras can still overwrite it."""

    def __init__(self, path: Path, unpacked: IO[bytes] | None = None) -> None:
        """Opens nothing yet. If `path` is an archive, `unpacked` holds the member."""
        self.path = path
        self._unpacked = unpacked
        if unpacked:
            weakref.finalize(self, unpacked.close)

    def open(self) -> "h5py.File":
        import h5py

        with self.reading():
            return h5py.File(self._unpacked or self.path, "r")

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return damaged_if(self.path, *_RAISED_BY_H5PY)


class Listing(NamedTuple):
    tensors: dict[str, StoredTensor]
    attributes: dict[str, json_values.Object]  # of each group; the root is ""


def listing(file: File) -> Listing:
    import h5py

    with file.open() as opened, file.reading():
        links: dict[str, object] = {}

        def add_link(key: str, link: object) -> str | None:
            """Notes a link, and returns its key if it is too deep, which ends the visit."""
            links[key] = link
            return key if str(key).count("/") >= DEEPEST_GROUP else None

        if opened.visititems_links(add_link):
            raise CheckpointError(f"{file.path} nests its groups more than {DEEPEST_GROUP} deep, which is the limit.")
        found = Listing(tensors={}, attributes={"": _attributes(opened)})
        for key, link in links.items():
            if isinstance(link, h5py.SoftLink):  # its target is listed, and checked, under its own name
                continue
            if not isinstance(key, str):
                raise damaged(file.path, f"the name {key!r} is not text")
            item = opened[key] if isinstance(link, h5py.HardLink) else None
            if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
                raise CheckpointError(f"{file.path}: {key!r} links to another file. Save it as one file.")
            if isinstance(item, h5py.Group):
                found.attributes[key] = _attributes(item)
            elif isinstance(item, h5py.Dataset) and item.shape is not None:
                found.tensors[key] = _tensor(file, key, item, file_size=opened.id.get_filesize())
    return found


def _attributes(group: "h5py.Group") -> json_values.Object:
    for name in group.attrs:
        _check_type(name, group.attrs.get_id(name).get_type())
    return {name: _plain(value) for name, value in group.attrs.items()}


def _check_type(name: str, stored_type: "h5py.h5t.TypeID") -> None:
    """Refuses a type of variable length that is neither text nor a sequence, since HDF5 crashes on reading one."""
    import h5py

    # Text has a class of its own here. In the encoding, these four bits are 0 for a sequence.
    if stored_type.get_class() == h5py.h5t.VLEN and stored_type.encode()[3] & 0x0F:
        raise ValueError(f"the attribute {name!r} has an impossible type")


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray):
        return [_plain(item) for item in value.ravel()]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _tensor(file: File, key: str, dataset: "h5py.Dataset", file_size: int) -> StoredTensor:
    stored_size = dataset.id.get_storage_size()
    if stored_size > file_size:
        raise damaged(file.path, f"{key!r} is larger than the file")
    if _plain(dataset.attrs.get("dtype")) == "bfloat16":  # Keras stores it as raw bytes
        dtype = "bfloat16"
    else:
        dtype = {"O": "string", "S": "string", "V": "opaque"}.get(dataset.dtype.kind, dataset.dtype.name)
    is_large = dataset.nbytes > CHUNK_BYTES and dataset.ndim > 0
    stream = functools.partial(_stream, file, key) if is_large else None
    return StoredTensor(dtype, dataset.shape, dataset.nbytes, functools.partial(_load, file, key, dtype), stream)


def _load(file: File, key: str, dtype: str) -> Array:
    with file.open() as opened, file.reading():
        array = _tensors.in_native_order(np.asarray(opened[key][()], opened[key].dtype))
        return array.view(_tensors.numpy_dtype(dtype)) if dtype == "bfloat16" else array


def _stream(file: File, key: str) -> Iterator[Array]:
    with file.open() as opened, file.reading():
        dataset = opened[key]
        elements = CHUNK_BYTES // dataset.dtype.itemsize
        if dataset.chunks:  # HDF5 unpacks a whole chunk for any part of it, so read whole rows of chunks
            row_of_chunks = dataset.chunks[0] * math.prod(dataset.shape[1:])
            elements = row_of_chunks * max(elements // row_of_chunks, 1)
        for index in cuts(dataset.shape, elements):
            yield _tensors.as_bytes(_tensors.in_native_order(dataset[index]))


def write_copy(path: Path, originals: Sequence[File], draft: Draft, progress: Progress) -> None:
    """Writes one file with the groups of the originals, which may be shards, and the draft's tensors."""
    import h5py

    assert draft.source is not None
    dropped = [f"{group}/" for group in draft.dropped_groups]
    groups = [key or "/" for key in draft.source.attributes if not f"{key}/".startswith(tuple(dropped))]
    # Through a Python file, a full disk is an ordinary OSError.
    with path.open("w+b") as raw, h5py.File(raw, "w") as new:
        for original in originals:
            with original.open() as old:
                for key in filter(old.__contains__, groups):
                    _copy_attributes(old[key], new.require_group(key))
        if draft.drops_compile_config:
            new.attrs.pop("training_config", None)
        for key, stored in draft.tensors.items():
            _write_dataset(new, key, stored)
            progress(stored.nbytes)


def _copy_attributes(old: "h5py.Group", new: "h5py.Group") -> None:
    for name, value in old.attrs.items():
        new.attrs.create(name, value, dtype=old.attrs.get_id(name).dtype)


def _write_dataset(file: "h5py.File", key: str, stored: StoredTensor) -> None:
    if not stored.is_numeric:
        file[key] = stored.load()
        return
    dtype = np.dtype("V2" if stored.dtype == "bfloat16" else stored.dtype)
    dataset = file.create_dataset(key, stored.shape, dtype)
    if stored.dtype == "bfloat16":
        dataset.attrs["dtype"] = "bfloat16"
    if stored.nbytes <= CHUNK_BYTES:
        dataset[()] = stored.load().view(dtype)
        return
    row_length = math.prod(stored.shape[1:])
    rows_at_once = max(CHUNK_BYTES // (row_length * dtype.itemsize), 1)
    for number, block in enumerate(stored.blocks(rows_at_once * row_length)):
        dataset[number * rows_at_once : (number + 1) * rows_at_once] = block.view(dtype).reshape(-1, *stored.shape[1:])
