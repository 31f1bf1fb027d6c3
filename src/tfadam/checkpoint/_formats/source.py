"""What the reader of every format returns."""

import enum
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tfadam.checkpoint import _json
from tfadam.checkpoint._errors import damaged
from tfadam.checkpoint._formats.graph_def import GraphDef
from tfadam.checkpoint._tensors import Stored

if TYPE_CHECKING:
    from tfadam.checkpoint._formats import hdf5

Progress: TypeAlias = Callable[[int], object]  # it is told of each number of bytes written


class Naming(enum.Enum):
    """How a file's keys relate moments to their variables."""

    SAVER = enum.auto()  # w/Adam
    OBJECT_GRAPH = enum.auto()  # a stored graph of Python objects
    KERAS_H5 = enum.auto()  # lists of names, in attributes
    KERAS_VARS = enum.auto()  # optimizer/vars/N
    LAYOUT = enum.auto()  # our own description, in a safetensors file


@dataclass
class Source:
    format: str  # its kind in words, which is its key in the table of formats
    naming: Naming
    path: Path
    files: list[Path]
    tensors: dict[str, Stored]
    graph_file: Path | None = None  # a .meta or saved_model.pb beside a checkpoint
    attributes: dict[str, _json.Object] = field(default_factory=dict)  # of each HDF5 group
    hdf5_files: Sequence["hdf5.File"] = ()
    config: _json.Object = field(default_factory=dict)  # Keras's description of the model
    layout: _json.Object = field(default_factory=dict)
    training: _json.Object = field(default_factory=dict)  # the arguments of Keras's `compile`
    keras_version: str = ""
    keras_nodes: dict[int, _json.Object] = field(default_factory=dict)  # the layers in an object graph, serialized

    @functools.cached_property
    def graph(self) -> GraphDef | None:
        """The TensorFlow 1 graph beside a name-based checkpoint."""
        return GraphDef(self.graph_file) if self.graph_file and self.naming is Naming.SAVER else None

    @property
    def meta_file(self) -> Path | None:
        return self.graph_file if self.graph_file and self.graph_file.name.endswith(".meta") else None

    def number(self, key: str) -> float:
        if not self.tensors[key].is_scalar:
            raise damaged(self.path, f"{key!r} should be one number")
        return self.tensors[key].load().item()

    def count(self, key: str) -> int:
        value = self.number(key)
        if not 0 <= value < 2**63:
            raise damaged(self.path, f"the count {key!r} is {value}")
        return int(value)

    def shapes(self, keys: Collection[str]) -> list[tuple[int, ...]]:
        return [self.tensors[key].shape for key in keys]


class Draft(NamedTuple):
    """What is to be written. Each format takes the parts that it can hold."""

    tensors: Mapping[str, Stored]
    source: Source | None = None  # for formats that are written as an edited copy
    layout: _json.Object | None = None
    dropped_groups: Collection[str] = ()
    drops_compile_config: bool = False
    graph_file: Path | None = None  # a .meta to copy beside a bundle
