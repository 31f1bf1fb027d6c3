"""Object-based checkpoints, which `tf.train.Checkpoint` and SavedModel write."""

from collections import defaultdict
from typing import Any

import numpy as np

from tfadam.checkpoint import _bundle, _protos, _stored
from tfadam.checkpoint._pairing import keras_common
from tfadam.checkpoint._pairing.found import Findings, Found, Hints, scalar
from tfadam.checkpoint._stored import Source, Stored

_NOT_ADAMS_CHILDREN = {"_u_product", "_average_gradients", "momentum_cache", "_m_cache", "rho"}


class _Graph:
    def __init__(self, source: Source) -> None:
        self.proto = _protos.message("ObjectGraph").FromString(scalar(source, _bundle.OBJECT_GRAPH))
        self.children = [{_protos.text(c.name): c.node for c in node.children} for node in self.proto.nodes]
        self.keys: dict[int, str] = {}
        self.names: dict[str, str] = {}
        for index, node in enumerate(self.proto.nodes):
            for attribute in node.attributes:
                if attribute.name == b"VARIABLE_VALUE" and (key := _protos.text(attribute.key)) in source.tensors:
                    self.keys[index], self.names[key] = key, _protos.text(attribute.full_name)

    def variables(self, node: int) -> dict[str, str]:
        return {name: self.keys[child] for name, child in self.children[node].items() if child in self.keys}

    def members(self, node: int, name: str) -> list[str]:
        """The variables in the list that is attribute `name` of `node`, in order."""
        held = self.variables(self.children[node][name]) if name in self.children[node] else {}
        return [held[index] for index in sorted(filter(str.isdecimal, held), key=int)]

    def is_optimizer(self, node: int) -> bool:
        own = self.variables(node)
        return bool(
            self.proto.nodes[node].slots
            or ("_iterations" in own and "_variables" in self.children[node])
            or ("iter" in own and "decay" in own)
            or {"beta1_power", "beta2_power"} <= own.keys()
        )

    def state(self, node: int) -> set[str]:
        """Keras 3 can store the model's weights under `_trainable_variables`, and nowhere else."""
        keys = {self.keys[slot.node] for slot in self.proto.nodes[node].slots if slot.node in self.keys}
        keys |= set(self.variables(node).values()) | set(self.members(node, "_variables"))
        return keys - set(self.members(node, "_trainable_variables"))


def find(source: Source, hints: Hints) -> Findings:
    graph, findings = _Graph(source), Findings()
    nodes = list(filter(graph.is_optimizer, range(len(graph.children))))
    findings.state = {key for node in nodes for key in graph.state(node)}
    weights = {key: name for key, name in graph.names.items() if key not in findings.state}
    for node in nodes:
        if "inner_optimizer" not in graph.children[node]:
            _add(source, graph, node, weights, hints, findings)
    return findings


def _add(source: Source, graph: _Graph, node: int, weights: dict[str, str], hints: Hints, findings: Findings) -> None:
    own = graph.variables(node)
    slots: dict[str, dict[str, str]] = defaultdict(dict)
    for slot in graph.proto.nodes[node].slots:
        if slot.variable in graph.keys and slot.node in graph.keys:
            slots[graph.keys[slot.variable]][_protos.text(slot.name)] = graph.keys[slot.node]
    listed = {key: graph.names[key] for key in graph.members(node, "_variables")}
    named = keras_common.named_slots(listed)

    counter = own.get("iter") or own.get("_iterations")
    name = (counter or min(own.values(), default="")).rsplit("/", 3)[0] or "optimizer"
    hints_of_class = [graph.names[key].split("/") for key in (counter, *listed) if key]
    classes = [part for parts in hints_of_class[:3] for part in parts[:-1] if keras_common.is_adam(part) is not None]
    class_name = classes[0] if classes else "Adam" if "beta2_power" in own else ""
    has_layout = (
        all(kinds.keys() - {"vhat"} == {"m", "v"} for kinds in slots.values())
        and ("beta2_power" in own or "beta_2" in own or named or (classes and len(listed) <= 2))
        and not _NOT_ADAMS_CHILDREN & graph.children[node].keys()
    )
    if not has_layout or keras_common.is_adam(class_name) is False:
        findings.not_adam(class_name or name)
        return

    stored = {what.lstrip("_"): scalar(source, key) for what, key in own.items() if not source.tensors[key].shape}
    variant = "keras-legacy" if "iter" in own else "tf1" if "beta2_power" in own else "keras"
    found = Found(name, keras_common.settings(stored, variant), step=scalar(source, counter) if counter else None)
    found.powers = [own[what] for what in ("beta1_power", "beta2_power") if what in own]
    if "_count_is_known" in own:
        keras_common.add_own_clock(source, found, list(listed))
        found.assumed.append("variant")
    if graph.members(node, "_accumulated_gradients"):
        found.step = None
        findings.notes.append(f"{name!r} accumulates gradients, so its counter is not the number of updates.")
    if named:
        variables = keras_common.variables_by_name(source, named, weights, graph.members(node, "_trainable_variables"))
        keras_common.pair(source, findings, found, [keys for _, keys in named], variables, hints)
    else:
        found.slots = {key: [kinds[kind] for kind in sorted(kinds)] for key, kinds in slots.items()}
        found.settings |= {"amsgrad": True} if any("vhat" in kinds for kinds in slots.values()) else {}
    keras_common.add(findings, found, class_name)


def without(source: Source, state: set[str]) -> Stored:
    """The object graph with no trace of the `state` keys. TensorFlow would look for every one it names."""
    graph = _Graph(source)
    gone = {node for node, key in graph.keys.items() if key in state}
    for index, node in enumerate(graph.proto.nodes):
        kept: list[Any] = [child for child in node.children if child.node not in gone]
        del node.slots[:], node.children[:]
        node.children.extend(kept)
        if index in gone:
            del node.attributes[:]
    return _stored.in_memory(np.array(graph.proto.SerializeToString(), object))
