"""The graph of Python objects that `tf.train.Checkpoint` stores beside the tensors."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfadam.checkpoint import _tensors
from tfadam.checkpoint._errors import damaged
from tfadam.checkpoint._formats.tensorflow import protos
from tfadam.checkpoint._tensors import StoredTensor

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"  # the key under which it is stored
VARIABLE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
SLOT_MARK = "/.OPTIMIZER_SLOT/"
ROOT = 0


class Slot(NamedTuple):
    variable: str
    name: str
    key: str


class ObjectGraph:
    """The stored graph of Python objects. Nodes are numbers. Only variables that are among `keys` are seen."""

    def __init__(self, stored: StoredTensor, keys: Container[str], path: Path) -> None:
        if stored.dtype != "string" or stored.shape != ():
            raise damaged(path, "its object graph is not a string")
        self._proto = protos.parse("ObjectGraph", stored.load().item(), path)
        nodes = self._proto.nodes
        self.children = [{protos.text(child.name): child.node for child in node.children} for node in nodes]
        if any(not 0 <= child < len(nodes) for children in self.children for child in children.values()):
            raise damaged(path, "its object graph refers to a node that it lacks")
        self.key_of: dict[int, str] = {}
        self.full_names: dict[str, str] = {}  # by key: the name that the variable had in TensorFlow
        for number, node in enumerate(nodes):
            for attribute in node.attributes:
                key = protos.text(attribute.key)
                if attribute.name == b"VARIABLE_VALUE" and key in keys:
                    self.key_of[number] = key
                    self.full_names[key] = protos.text(attribute.full_name)
        self._all_full_names = set(self.full_names.values()) - {""}

    def is_full_name(self, name: str) -> bool:
        return name in self._all_full_names

    def nodes(self) -> range:
        return range(len(self.children))

    def variables(self, node: int) -> dict[str, str]:
        """Returns the keys of the variables that are attributes of `node`, by attribute."""
        return {name: self.key_of[child] for name, child in self.children[node].items() if child in self.key_of}

    def members(self, node: int, attribute: str) -> list[str]:
        """Returns the keys of the variables in the list that is this attribute of `node`, in order."""
        if attribute not in self.children[node]:
            return []
        held = self.variables(self.children[node][attribute])
        return [held[position] for position in sorted(filter(str.isdecimal, held), key=int)]

    def slots(self, optimizer: int) -> list[Slot]:
        return [
            Slot(variable=self.key_of[slot.variable], name=protos.text(slot.name), key=self.key_of[slot.node])
            for slot in self._proto.nodes[optimizer].slots
            if slot.variable in self.key_of and slot.node in self.key_of
        ]

    def restricted_to(self, keys: Container[str]) -> StoredTensor:
        """Returns the graph with no trace of other tensors. TensorFlow would look for every one that it names."""
        proto = protos.new("ObjectGraph")
        proto.CopyFrom(self._proto)
        gone = set()
        for number, node in enumerate(proto.nodes):
            attributes = [attribute for attribute in node.attributes if protos.text(attribute.key) in keys]
            if node.attributes and not attributes and not node.children:
                gone.add(number)
            _replace(node.attributes, attributes)
        for node in proto.nodes:
            _replace(node.children, [child for child in node.children if child.node not in gone])
            _replace(node.slots, [slot for slot in node.slots if not gone & {slot.node, slot.variable}])
        return _serialized(proto)

    def renamed(self, new_keys: Mapping[str, str]) -> StoredTensor:
        """Returns the graph under new keys.

        TensorFlow finds a variable by the attributes that lead to it, so those change with its key.
        """
        new_names: dict[tuple[int, str], str] = {}  # by the node and the name of its attribute
        for key in self.key_of.values():
            if SLOT_MARK in key:
                continue
            new_key = new_keys.get(key, key)
            old_path, new_path = attribute_path(key), attribute_path(new_key)
            if len(old_path) != len(new_path) or not new_key.endswith(VARIABLE_SUFFIX):
                raise ValueError(f"{key!r} cannot become {new_key!r}: {_ONLY_ATTRIBUTES}")
            node = ROOT
            for old, new in zip(old_path, new_path):
                if old not in self.children[node] or new_names.setdefault((node, old), new) != new:
                    raise ValueError(f"only some of the variables under {old!r} are renamed: {_ONLY_ATTRIBUTES}")
                node = self.children[node][old]

        proto = protos.new("ObjectGraph")
        proto.CopyFrom(self._proto)
        for number, message in enumerate(proto.nodes):
            for child in message.children:
                child.name = protos.encoded(new_names.get((number, protos.text(child.name)), protos.text(child.name)))
            if len({child.name for child in message.children}) < len(self.children[number]):
                raise ValueError("two attributes of one object would get the same name. Choose another replacement.")
            for attribute in message.attributes:
                key = protos.text(attribute.key)
                attribute.key = protos.encoded(new_keys.get(key, key))
        return _serialized(proto)


_ONLY_ATTRIBUTES = (
    "an object-based checkpoint can rename an attribute, but not move a variable. Write NAME.safetensors instead."
)


def attribute_path(key: str) -> list[str]:
    """Returns the attributes that lead from the root to a variable."""
    return [part.replace(".S", "/").replace("..", ".") for part in key.removesuffix(VARIABLE_SUFFIX).split("/")]


def _replace(repeated_field: protos.Message, items: list[protos.Message]) -> None:
    if len(items) < len(repeated_field):
        del repeated_field[:]
        repeated_field.extend(items)


def _serialized(proto: protos.Message) -> StoredTensor:
    return _tensors.in_memory(np.array(proto.SerializeToString(), object))
