"""What a graph file beside a checkpoint says about its optimizers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tfadam.checkpoint._formats import protos
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._pairing.found import Found, Topic

_FORWARDING = {b"Identity", b"ReadVariableOp", b"Cast", b"Switch", b"RefSwitch", b"Enter", b"RefEnter"}
_UPDATE_OF_ANY_RULE = re.compile(rb"(Resource)?(Sparse)?Apply\w+")
_CLIPPING_SCOPE = re.compile(r"(?!gradients)(?:.*/)?(clip_by_(?:global_norm|average_norm|norm|value))(?:_\d+)?(?:/.*)?")
_SETTINGS = ("learning_rate", "beta1", "beta2", "epsilon")


class _AdamInputs(NamedTuple):
    """Those of the op ApplyAdam, in its order."""

    variable: bytes
    m: bytes
    v: bytes
    beta1_power: bytes
    beta2_power: bytes
    learning_rate: bytes
    beta1: bytes
    beta2: bytes
    epsilon: bytes
    gradient: bytes


class _Update(NamedTuple):
    inputs: _AdamInputs
    nesterov: bool


class Graph:
    def __init__(self, path: Path) -> None:
        self._path = path
        if path.name.endswith(".meta"):
            meta_graphs = [protos.parse("MetaGraph", path.read_bytes(), path)]
        else:
            meta_graphs = protos.parse("SavedModel", path.read_bytes(), path).meta_graphs
        self._nodes = {protos.text(node.name): node for meta in meta_graphs for node in meta.graph.nodes}
        self._updates: dict[str, list[_Update]] = defaultdict(list)
        self.owners: dict[str, str] = {}  # from the key of each m to that of its beta1_power
        self.slots: set[str] = set()  # what any optimizer's op takes after its variable
        for node in self._nodes.values():
            if _UPDATE_OF_ANY_RULE.fullmatch(node.op):
                self.slots.update(_without_partition(self._origin(name)) for name in node.inputs[1:])
            if node.op in (b"ApplyAdam", b"ResourceApplyAdam") and len(node.inputs) >= len(_AdamInputs._fields):
                inputs = _AdamInputs._make(node.inputs[: len(_AdamInputs._fields)])
                nesterov = any(item.name == b"use_nesterov" and item.value.flag for item in node.attributes)
                power = self._origin(inputs.beta1_power)
                self.owners[_without_partition(self._origin(inputs.m))] = power
                self._updates[power].append(_Update(inputs, nesterov))

    def add_settings(self, source: Source, found: Found) -> None:
        """Those that are constants or stored variables. Sparse updates leave no op, but powers start at the betas."""
        for beta, key in zip(("beta1", "beta2"), found.powers):
            for name in (f"{key}/initial_value", f"{key}/Initializer/initial_value"):
                if (value := self._constant(name)) is not None:
                    found.settings[beta] = value
        updates = self._updates.get(found.powers[0], [])
        if not updates:
            return
        for setting in _SETTINGS:
            origins = {self._origin(getattr(update.inputs, setting)) for update in updates}
            values = {self._value(source, origin) for origin in origins}
            if len(values) == 1 and None not in values:
                (found.settings[setting],) = values
            else:
                sentence = f"The graph computes {setting} in {min(origins)!r}, or is fed it, so it is not stored."
                found.lacks(Topic.RATE if setting == "learning_rate" else Topic.OWN_OPTIONS, sentence)
        if updates[0].nesterov:
            found.settings["nesterov"] = True
        for update in updates:
            for name in self._forwarded_from(update.inputs.gradient):
                if clipping := _CLIPPING_SCOPE.fullmatch(name):
                    found.lacks(Topic.CLIPPING, f"The graph clips the gradients with tf.{clipping[1]}.")

    def _forwarded_from(self, tensor: bytes) -> Iterator[str]:
        """The node that makes this tensor, and then each that it merely passes on."""
        for _ in self._nodes:  # bounded, in case of a cycle
            name = protos.text(tensor).partition(":")[0]
            yield name
            node = self._nodes.get(name)
            if node is None or node.op not in _FORWARDING or not node.inputs:
                return
            tensor = node.inputs[0]

    def _origin(self, tensor: bytes) -> str:
        *_, last = self._forwarded_from(tensor)
        return last

    def _value(self, source: Source, name: str) -> float | None:
        is_stored_variable = name in source.tensors and source.tensors[name].is_scalar
        return float(source.number(name)) if is_stored_variable else self._constant(name)

    def _constant(self, name: str) -> float | None:
        node = self._nodes.get(name)
        if node is None or node.op != b"Const":
            return None
        for item in node.attributes:
            dtype = protos.DTYPES.get(item.value.tensor.dtype)
            if item.name == b"value" and dtype in ("float32", "float64", "int32"):
                values = protos.elements(item.value.tensor, dtype, self._path)
                return float(values[0]) if len(values) else 0.0
        return None


def _without_partition(name: str) -> str:
    return re.sub(r"/part_\d+(?=/|$)", "", name)
