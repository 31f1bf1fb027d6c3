"""What the reader of every format returns."""

import enum
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tfadam._support import json_values
from tfadam.checkpoint._errors import damaged
from tfadam.checkpoint._formats.keras.keras_config import KerasLayer
from tfadam.checkpoint._formats.tensorflow.graph_def import GraphDef
from tfadam.checkpoint._formats.tensorflow.object_graph import OBJECT_GRAPH, ObjectGraph
from tfadam.checkpoint._tensors import StoredTensor

if TYPE_CHECKING:
    from tfadam.checkpoint._formats.keras import hdf5

Progress: TypeAlias = Callable[[int], object]  # it is told of each number of bytes written


class Naming(enum.Enum):
    """How a file's keys relate moments to their variables."""

    SAVER = enum.auto()  # w/Adam
    OBJECT_GRAPH = enum.auto()  # a stored graph of Python objects
    KERAS_H5 = enum.auto()  # lists of names, in attributes
    KERAS_VARS = enum.auto()  # optimizer/vars/N
    METADATA = enum.auto()  # our own description, in a safetensors file


@dataclass
class Source:
    format: str  # its kind in words, which is its key in the table of formats
    naming: Naming
    path: Path
    files: list[Path]
    tensors: dict[str, StoredTensor]
    graph_file: Path | None = None  # a .meta or saved_model.pb beside a checkpoint
    attributes: dict[str, json_values.Object] = field(default_factory=dict)  # of each HDF5 group
    hdf5_files: Sequence["hdf5.File"] = ()
    config: json_values.Object = field(default_factory=dict)  # Keras's description of the model
    metadata: json_values.Object = field(default_factory=dict)  # our own, in a safetensors file
    training: json_values.Object = field(default_factory=dict)  # the arguments of Keras's `compile`
    keras_version: str = ""
    keras_nodes: dict[int, KerasLayer] = field(default_factory=dict)  # the layers among an object graph's nodes

    @functools.cached_property
    def graph(self) -> GraphDef | None:
        """The TensorFlow 1 graph beside a name-based checkpoint."""
        return GraphDef(self.graph_file) if self.graph_file and self.naming is Naming.SAVER else None

    @functools.cached_property
    def keras_model(self) -> KerasLayer:
        """The configuration as records. It has no layers if the file has none."""
        return KerasLayer.parse(self.config)

    @functools.cached_property
    def is_from_keras_3(self) -> bool | None:
        """None if the file does not tell."""
        if self.keras_version:
            return self.keras_version.startswith("3")
        if self.config:
            return any("batch_shape" in layer.config for _, layer in self.keras_model.walk())
        if self.naming is Naming.OBJECT_GRAPH:
            return any(name.endswith("_momentum") for name in self.object_graph.full_names.values())
        if self.naming is Naming.KERAS_VARS and any("name" in each for each in self.attributes.values()):
            return True
        if self.naming is Naming.KERAS_VARS and any(group.startswith("metrics") for group in self.attributes):
            return False
        return None if self.naming in (Naming.KERAS_VARS, Naming.METADATA) else False

    @functools.cached_property
    def object_graph(self) -> ObjectGraph:
        """The graph of Python objects in an object-based checkpoint."""
        return ObjectGraph(self.tensors[OBJECT_GRAPH], self.tensors, self.path)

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

    tensors: Mapping[str, StoredTensor]
    source: Source | None = None  # for formats that are written as an edited copy
    metadata: json_values.Object | None = None
    dropped_groups: Collection[str] = ()
    drops_compile_config: bool = False
    graph_file: Path | None = None  # a .meta to copy beside a bundle
