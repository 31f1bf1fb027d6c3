"""Rewriting the stored graph as a person would think of it: whole layers, and no steps that do nothing."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from tfadam._model import Layer, Node, ops
from tfadam._source import fused
from tfadam._support.graphs import inputs_first


def simplified(ends: Sequence[Node]) -> list[Node]:
    """Returns the node for each of `ends` in a new graph, which computes the same in both modes."""
    rewriter = _Rewriter(inputs_first(ends, lambda node: node.operands))
    new: dict[Node, Node] = {}
    for node in inputs_first(ends, rewriter.needs):
        new[node] = rewriter.rewritten(node, new)
    return [new[each] for each in ends]


def beside(node: Node, op: ops.Op, inputs: Sequence[Node], type_: ops.TensorType | None = None) -> Node:
    """Returns a further node without weights, in the same call of the same layer."""
    new = Node(dataclasses.replace(node.layer, op=op, weights={}), inputs, training=node.training, call=node.call)
    new.type = type_ or new.infer_type()
    return new


class _Rewriter:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._by_call: dict[Hashable, list[Node]] = defaultdict(list)
        for node in nodes:
            self._by_call[_call_of(node)].append(node)
        self._made: dict[Hashable, Node] = {}

    def needs(self, node: Node) -> list[Node]:
        return [operand for each in self._directions(node) or [node] for operand in each.operands]

    def rewritten(self, stored: Node, new: Mapping[Node, Node]) -> Node:
        if directions := self._directions(stored):
            return self._once(_call_of(stored), _in_both_directions(*(_copy(each, new) for each in directions)))
        node = _copy(stored, new)
        op, first = node.op, node.inputs[0] if node.inputs else node
        if _does_nothing(node) or node.layer.part == "output":
            return first
        if isinstance(op, ops.Opaque):
            return self._opaque(node)
        if isinstance(op, ops.Recurrent):
            return _with_its_dropout_outside(node)
        if isinstance(op, ops.Attention) and op.key_dim is not None:
            return self._multi_head_attention(node, op)
        if node.layer.part == "pointwise":
            layers = {"depthwise": first.layer, "pointwise": node.layer}
            return dataclasses.replace(node, layer=_joined(fused.Separable(**layers), layers), inputs=first.inputs)
        if isinstance(op, ops.Item) and isinstance(first.op, fused.Bidirectional):
            return self._of_one_direction(node, op.number)
        if isinstance(op, ops.SplitTime) and isinstance(node.inputs[1].op, ops.SplitTime):
            node.inputs = [first, node.inputs[1].inputs[1]]
        return _undone(node) or self._without_repeating(node)

    def _once(self, key: Hashable, node: Node) -> Node:
        return self._made.setdefault(key, node)

    def _without_repeating(self, node: Node) -> Node:
        """Some versions of Keras store the making of a mask beside the layer that makes it too."""
        op, around = node.op, (node.layer.path[:-1], node.call[:-1])
        if isinstance(op, ops.Constant):
            return self._once((around, op.value.dtype.kind, op.value.shape, op.value.tobytes()), node)
        if isinstance(op, ops.Primitive) and node.type.dtype == "bool":
            return self._once((around, op.function, repr(op.attributes), *node.inputs), node)
        return node

    def _opaque(self, node: Node) -> Node:
        outputs = self._by_call[_call_of(node)]
        if not any(each.output for each in outputs):
            return node
        types = {each.output: each.type for each in outputs}
        items = tuple(types.get(number, ops.UNKNOWN) for number in range(max(types) + 1))
        whole = self._once(_call_of(node), dataclasses.replace(node, type=ops.TensorType(None, items=items)))
        return beside(node, ops.Item(node.output), [whole])

    def _multi_head_attention(self, node: Node, op: ops.Attention) -> Node:
        outputs = [each for each in self._by_call[_call_of(node)] if each.layer.part == "output"]
        projected = node.inputs if outputs else node.inputs[:2]  # the scores alone need no values
        layers = {each.layer.part: each.layer for each in (*projected, *outputs)}
        attended = outputs[0].type if outputs else ops.UNKNOWN
        return dataclasses.replace(
            node,
            layer=_joined(fused.MultiHeadAttention(op, layers), layers),
            inputs=[each.inputs[0] for each in projected],
            type=ops.TensorType(None, items=(attended, node.type.items[1])) if op.returns_scores else attended,
        )

    def _directions(self, node: Node) -> list[Node]:
        """Returns both directions of the node's Bidirectional, if one of torch's modules can be that."""
        if not isinstance(node.op, ops.Recurrent):
            return []
        nodes = self._by_call[_call_of(node)]
        by_part = {each.layer.part: each for each in nodes if isinstance(each.op, ops.Recurrent)}
        if by_part.keys() != {"forward", "backward"}:
            return []
        forward, backward = by_part["forward"], by_part["backward"]
        op = _in_its_mode(forward).op
        assert isinstance(op, ops.Recurrent)
        are_alike = _in_its_mode(backward).op == dataclasses.replace(op, go_backwards=True) != op
        are_alike &= _shapes_of(forward.layer) == _shapes_of(backward.layer)
        repeats_outputs = forward.named and not op.zero_output_for_mask and any(ops.Item(0) == x.op for x in nodes)
        if are_alike and not (repeats_outputs or op.dropout or fused.what_torch_lacks(op)):
            return [forward, backward]
        return []

    def _of_one_direction(self, node: Node, number: int) -> Node:
        both, is_backward = node.inputs[0], node.layer.part == "backward"
        if number:
            return beside(node, ops.Item(2 * number - 1 + is_backward), [both])
        sequence = self._once((both, 0), beside(node, ops.Item(0), [both]))
        units = node.type.sizes(3)[2]
        half = slice(units, None) if is_backward else slice(None, units)
        own = beside(node, ops.Primitive("subscript", {"index": (..., half)}), [sequence], node.type)
        return beside(node, ops.Primitive("reverse", {"axis": 1}), [own], node.type) if is_backward else own


def _call_of(node: Node) -> Hashable:
    return node.layer.path, node.call


def _shapes_of(layer: Layer) -> list[tuple[int, ...]]:
    return [each.shape for each in layer.weights.values()]


def _copy(node: Node, new: Mapping[Node, Node]) -> Node:
    named = {name: new[each] for name, each in node.named.items()}
    return dataclasses.replace(node, layer=_in_its_mode(node), inputs=[new[each] for each in node.inputs], named=named)


def _in_its_mode(node: Node) -> Layer:
    """Returns the node's layer, without its dropout if the call turns that off."""
    op = node.op
    if node.training is False and isinstance(op, ops.Recurrent):
        op = dataclasses.replace(op, dropout=0.0, recurrent_dropout=0.0, drops_the_kept_state=False)
    elif node.training is False and isinstance(op, ops.Attention):
        op = dataclasses.replace(op, dropout=0.0)
    return dataclasses.replace(node.layer, op=op)


def _joined(op: ops.Op, parts: Mapping[str, Layer]) -> Layer:
    weights = {f"{part}_{role}": weight for part, layer in parts.items() for role, weight in layer.weights.items()}
    return dataclasses.replace(next(iter(parts.values())), op=op, weights=weights, part="")


def _does_nothing(node: Node) -> bool:
    op = node.op
    if isinstance(op, (ops.Dropout, ops.AlphaDropout)):
        return node.training is False or not op.rate
    if isinstance(op, ops.GaussianNoise):
        return node.training is False or not op.stddev
    if isinstance(op, ops.Augmentation):
        return node.training is False
    if isinstance(op, ops.Rescaling):
        return (op.scale, op.offset) == (1, 0) and node.inputs[0].type.is_float
    return type(op) is ops.Identity or op == ops.LINEAR


def _undone(node: Node) -> Node | None:
    """Returns what the node's input was made from, if the node only makes that again."""
    if not isinstance(node.op, ops.Primitive):
        return None
    first = node.inputs[0]
    if node.op.name == "merge_time" and isinstance(first.op, ops.SplitTime):
        return first.inputs[0]
    if node.op.name == first.op.name == "reverse" and str(node.op) == str(first.op):
        return first.inputs[0]
    if node.op.name == "concatenate" and all(each.op.name == "subscript" for each in node.inputs):
        whole = first.inputs[0]  # the halves that `_of_one_direction` took
        is_of_both_directions = whole.op == ops.Item(0) and isinstance(whole.inputs[0].op, fused.Bidirectional)
        return whole if is_of_both_directions and _call_of(node) == _call_of(whole) else None
    return None


def _with_its_dropout_outside(node: Node) -> Node:
    op = node.op
    assert isinstance(op, ops.Recurrent)
    if not op.dropout or fused.what_torch_lacks(op):
        return node
    x, *states = node.inputs
    shared_axes = () if op.masks is ops.DropoutMasks.ONE_FOR_EACH_STEP else (1,)
    dropped = beside(node, ops.Dropout(op.dropout, shared_axes), [x], ops.TensorType(x.type.sizes(3)))
    layer = dataclasses.replace(node.layer, op=dataclasses.replace(op, dropout=0.0))
    return dataclasses.replace(node, layer=layer, inputs=[dropped, *states])


def _in_both_directions(forward: Node, backward: Node) -> Node:
    layers = {"forward": forward.layer, "backward": backward.layer}
    sequence, *states = forward.type.items
    batch, length, units = sequence.sizes(3)
    types = (ops.TensorType((batch, length, units and 2 * units)), *states, *states)
    first_states = [each for pair in zip(forward.inputs[1:], backward.inputs[1:], strict=True) for each in pair]
    return dataclasses.replace(
        forward,
        layer=_joined(fused.Bidirectional(**layers), layers),
        inputs=[forward.inputs[0], *first_states],
        type=ops.TensorType(None, items=types),
    )
