"""A TensorFlow 1 graph, from a `.meta` or a `saved_model.pb`, as plain records. Nothing in it is run by TensorFlow."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfadam._state import Array
from tfadam.checkpoint._errors import CheckpointError, damaged
from tfadam.checkpoint._formats.tensorflow import protos
from tfadam.checkpoint._formats.tensorflow.protos import Message

VARIABLE_OPS = frozenset({"Variable", "VariableV2", "VarHandleOp"})
SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape"})
_FORWARDING_OPS = frozenset({
    "Identity", "ReadVariableOp", "Cast", "Switch", "RefSwitch", "Enter", "RefEnter", "CheckNumerics", "Print",
    "StopGradient", "EnsureShape", "Snapshot",
})  # fmt: skip
_LONGEST_FORWARDING = 100


class Output(NamedTuple):
    """A tensor: one output of a node."""

    node: str
    number: int = 0


@dataclass(eq=False)
class NodeDef:
    name: str
    op: str
    inputs: list[Output]
    waits_for: list[str]  # its control inputs
    _proto: Message
    _path: Path

    @functools.cached_property
    def attributes(self) -> dict[str, object]:
        """Its attributes as Python values.

        A shape is a tuple, or None if its rank is unknown; a dtype is NumPy's name.
        """
        return {protos.text(each.name): self._plain(each.value) for each in self._proto.attributes}

    def _plain(self, value: Message) -> object:
        if value.HasField("tensor"):
            return self._array(value.tensor)
        if value.HasField("shape"):
            return None if value.shape.unknown_rank else tuple(each.size for each in value.shape.dim)
        if value.HasField("values"):
            return tuple(value.values.integers)
        if value.HasField("dtype"):
            return protos.DTYPES.get(value.dtype)
        if value.HasField("text"):
            return protos.text(value.text)
        return next((getattr(value, field) for field in ("integer", "real", "flag") if value.HasField(field)), None)

    def _array(self, tensor: Message) -> Array | None:
        """Returns a constant as an array, if it is numeric.

        A tensor that is all one number stores it once, and becomes a view that takes no memory.
        """
        dtype = protos.DTYPES.get(tensor.dtype)
        shape = protos.shape(tensor.shape, self._path)
        if dtype in (None, "string") or math.prod(shape) >= 2**48:
            return None
        elements = protos.elements(tensor, dtype, self._path)
        if elements.size == math.prod(shape):
            return elements.reshape(shape)
        if elements.size > 1:
            return None
        return np.broadcast_to(elements.reshape(()) if elements.size else np.zeros((), elements.dtype), shape)

    def output_shapes(self) -> list[tuple[int, ...] | None]:
        """Returns what TensorFlow inferred, which a `.meta` records. A size that it does not know is -1."""
        shapes = [
            shape
            for each in self._proto.attributes
            if each.name == b"_output_shapes"
            for shape in each.value.values.shapes
        ]
        return [None if shape.unknown_rank else tuple(each.size for each in shape.dim) for shape in shapes]

    def constant(self) -> Array | None:
        value = self.attributes.get("value") if self.op == "Const" else None
        return value if isinstance(value, np.ndarray) else None

    @property
    def key(self) -> str:
        """The key of a variable in the checkpoint, which joins the parts of a partitioned one."""
        return re.sub(r"/part_\d+(?=/|$)", "", self.name)


class GraphDef:
    def __init__(self, path: Path) -> None:
        try:
            self.nodes = {node.name: node for node in _read_nodes(path)}
            self.consumers: dict[str, list[NodeDef]] = defaultdict(list)
            for node in self.nodes.values():
                for each in node.inputs:
                    if each.node not in self.nodes:
                        raise damaged(path, f"{node.name!r} takes {each.node!r}, which it lacks")
                    self.consumers[each.node].append(node)
        except PermissionError:
            raise CheckpointError(f"{path} cannot be read: permission denied. {_WITHOUT_IT}") from None
        except CheckpointError as error:
            raise CheckpointError(f"{error} {_WITHOUT_IT}") from None

    def origin(self, tensor: Output) -> Output:
        """Returns the tensor that this one merely passes on."""
        for _ in range(_LONGEST_FORWARDING):  # bounded, in case of a cycle
            node = self.nodes[tensor.node]
            if node.op not in _FORWARDING_OPS or not node.inputs:
                break
            tensor = node.inputs[0]
        return tensor

    def maker(self, tensor: Output) -> NodeDef:
        """Returns the node that computes this tensor."""
        return self.nodes[self.origin(tensor).node]

    def computed_from(self, is_source: Callable[[NodeDef], bool]) -> set[str]:
        """Returns the sources, and every node that depends on their values and not just on their shapes."""
        waiting = [node for node in self.nodes.values() if is_source(node)]
        reached = {node.name for node in waiting}
        while waiting:
            for consumer in self.consumers[waiting.pop().name]:
                if consumer.name not in reached and consumer.op not in SHAPE_OPS:
                    reached.add(consumer.name)
                    waiting.append(consumer)
        return reached

    def ancestors(self, tensor: Output, most: int) -> list[Output]:
        """Returns this tensor and the nearest of those that it is computed from, the nearest first."""
        found = {self.origin(tensor): None}
        in_order = list(found)
        for each in in_order:
            if len(in_order) >= most:
                break
            node = self.nodes[each.node]
            for earlier in map(self.origin, [] if node.op in SHAPE_OPS else node.inputs):
                if earlier not in found:
                    found[earlier] = None
                    in_order.append(earlier)
        return in_order


_WITHOUT_IT = "It holds the run's settings. To go on without them, move it away."


def _read_nodes(path: Path) -> Iterable[NodeDef]:
    if path.name.endswith(".meta"):
        meta_graphs = [protos.parse("MetaGraph", path.read_bytes(), path)]
    else:
        meta_graphs = protos.parse("SavedModel", path.read_bytes(), path).meta_graphs
    if not any(meta.graph.nodes for meta in meta_graphs):
        raise damaged(path, "it holds no graph")
    # A SavedModel may have one graph for training and one for serving. The larger has the optimizer.
    for proto in max((meta.graph.nodes for meta in meta_graphs), key=len):
        names = [protos.text(name) for name in proto.inputs]
        inputs = [_output(name) for name in names if not name.startswith("^")]
        waits_for = [name[1:] for name in names if name.startswith("^")]
        yield NodeDef(protos.text(proto.name), protos.text(proto.op), inputs, waits_for, proto, path)


def _output(name: str) -> Output:
    numbered = re.fullmatch(r"(.*):(\d{1,9})", name, re.DOTALL)
    return Output(numbered[1], int(numbered[2])) if numbered else Output(name)
