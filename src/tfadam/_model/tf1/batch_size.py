"""Letting a TensorFlow 1 graph take any batch, where the run's size is baked into its constants."""

import dataclasses
from collections.abc import Sequence

from tfadam._model import ops
from tfadam._model.records import Node, Wiring
from tfadam._support.graphs import inputs_first


def set_free(last_nodes: Sequence[Node]) -> None:
    nodes = dict.fromkeys([*Wiring(last_nodes).nodes, *Wiring(last_nodes, training=True).nodes])
    batches = {node.type.shape[0] for node in nodes if isinstance(node.op, ops.Input) and node.type.shape}
    for node in nodes:
        if node.op.name == "reshape":
            _in_a_flatten(node, batches)
        elif isinstance(node.op, ops.BatchNorm) and "moving_mean" not in node.named:
            _in_a_layer_norm(node)


def _in_a_flatten(reshape: Node, batches: set[int | None]) -> None:
    """Mends `reshape(x, [384, -1])`. Where no size is left open, the primitive mends itself."""
    x, shape = reshape.inputs
    sizes = shape.op.value.tolist() if isinstance(shape.op, ops.Constant) and shape.op.value.ndim == 1 else []
    batch = x.type.shape[0] if x.type.shape else -1
    if -1 in sizes[1:] and batch in (sizes[0], None) and batch in batches:
        op = ops.Primitive("reshape", {"shape": tuple(sizes[1:]), "keeps_batch": True})
        reshape.layer, reshape.inputs = dataclasses.replace(reshape.layer, op=op), [x]


def _in_a_layer_norm(norm: Node) -> None:
    """Keras 2 reshapes for its layer norm by a `Shape`, which TensorFlow stores as a constant where it can."""
    reshape = norm.inputs[0].inputs[0] if norm.inputs[0].op.name == "move_axis" else norm
    if reshape.op.name != "reshape":
        return
    for node in inputs_first(reshape.inputs[1:], lambda each: [] if each.op.name == "shape" else each.operands):
        if isinstance(node.op, ops.Constant) and node.name.endswith("/Shape"):
            node.layer, node.inputs = dataclasses.replace(node.layer, op=ops.Primitive("shape")), reshape.inputs[:1]
