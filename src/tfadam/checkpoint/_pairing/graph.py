"""What a graph file beside a checkpoint says about its optimizers."""

from pathlib import Path
from typing import Any

from tfadam.checkpoint import _protos, _v1
from tfadam.checkpoint._errors import parsing

_FORWARDING = {b"Identity", b"ReadVariableOp", b"Cast", b"Switch", b"RefSwitch", b"Enter", b"RefEnter"}
_SETTINGS = ("learning_rate", "beta1", "beta2", "epsilon")


def saved_model_of(prefix: Path) -> Path | None:
    path = prefix.parent.parent / "saved_model.pb"
    return path if prefix.parent.name == prefix.name == "variables" and path.is_file() else None


def file_of(prefix: Path) -> Path | None:
    return meta if (meta := Path(f"{prefix}.meta")).is_file() else saved_model_of(prefix)


class Graph:
    def __init__(self, path: Path) -> None:
        self.owners: dict[str, str] = {}  # the key of m: that of its beta1_power
        self._updates: dict[str, list[dict[str, Any]]] = {}
        with parsing(path):
            if path.suffix == ".meta":
                graphs = [_protos.message("MetaGraph").FromString(path.read_bytes())]
            else:
                graphs = _protos.message("SavedModel").FromString(path.read_bytes()).meta_graphs
            self._nodes = {_protos.text(node.name): node for meta in graphs for node in meta.graph.nodes}
            for node in self._nodes.values():
                if node.op in (b"ApplyAdam", b"ResourceApplyAdam"):
                    _, m, _, power, _, *settings = (self._origin(name) for name in node.inputs[:9])
                    self.owners["/".join(part for part in m.split("/") if not _is_partition(part))] = power
                    values = dict(zip(_SETTINGS, map(self._constant, settings)))
                    nesterov = any(item.name == b"use_nesterov" and item.value.flag for item in node.attributes)
                    self._updates.setdefault(power, []).append(values | {"nesterov": nesterov or None})

    def settings(self, powers: list[str]) -> dict[str, Any]:
        """Those that are constants. Sparse updates leave no op, but the powers start at the betas."""
        found = {
            beta: self._constant(f"{key}{scope}/initial_value")
            for beta, key in zip(("beta1", "beta2"), powers)
            for scope in ("", "/Initializer")
            if f"{key}{scope}/initial_value" in self._nodes
        }
        found |= self._updates.get(powers[0], [{}])[0]
        return {name: value for name, value in found.items() if value is not None}

    def _origin(self, tensor: bytes) -> str:
        for _ in self._nodes:  # bounded, in case of a cycle
            name = _protos.text(tensor).partition(":")[0]
            if name not in self._nodes or self._nodes[name].op not in _FORWARDING:
                break
            tensor = self._nodes[name].inputs[0]
        return name

    def _constant(self, name: str) -> float | None:
        node = self._nodes.get(name)
        for item in node.attributes if node is not None and node.op == b"Const" else ():
            if item.name == b"value" and item.value.tensor.dtype in (1, 2, 3):
                values = _v1.numbers(item.value.tensor, _protos.DTYPES[item.value.tensor.dtype])
                return float(values[0]) if len(values) else 0.0
        return None


def _is_partition(part: str) -> bool:
    return part.startswith("part_") and part[5:].isdecimal()
