"""Where a TensorFlow 1 model begins and ends. Its graph declares neither."""

import re
from collections.abc import Sequence

from tfadam._graph.graph import Graph, Node, inputs_first
from tfadam._state import Array

_LOSS_OP = re.compile(r"CrossEntropy|Loss")
_MOVING_ONLY = ("reshape", "squeeze", "expand_dims", "transpose", "cast", "identity", "move_axis")
# A loss may begin with one of these. An activation or a factor is still a part of the model.
_MAY_BEGIN_A_LOSS = (
    "subtract", "squared_difference", "square", "power", "abs", "log", "negative", "softmax", "log_softmax", "sigmoid",
)  # fmt: skip


def _from_weights(nodes: Sequence[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        if node.op == "weight" or (node.op != "shape" and not found.isdisjoint(node.operands)):
            found.add(node)
    return found


def make_inputs(nodes: Sequence[Node]) -> None:
    """Turns into inputs the places where data enters by other ways than a placeholder or a queue."""
    from_weights = _from_weights(nodes)
    for node in nodes:
        is_tower = node.op == "item" and node.inputs[0].op == "split" and _is_zero(node.inputs[0].named["axis"])
        is_preprocessed = node.op == "unknown" and node.attributes.get("shape")
        if node not in from_weights and (is_tower or is_preprocessed):
            _turn_into_input(node, node.attributes.get("shape"), "float32")
    from_inputs = Graph(list(nodes), outputs=[], declares_outputs=False).from_inputs
    if not any(node in from_inputs and operand.op == "weight" for node in nodes for operand in node.operands):
        for node in nodes:  # the data is in the graph itself
            if node.op == "constant" and _may_be_data(value := node.attributes["value"]):
                _turn_into_input(node, value.shape, value.dtype.name)


def _is_zero(node: Node) -> bool:
    return node.op == "constant" and not node.attributes["value"].any()


def _may_be_data(value: Array) -> bool:
    is_padding = value.dtype.kind == "i" and value.shape[1:] == (2,) and len(value) <= 5
    return value.ndim > 1 and value.size > 1 and any(value.strides) and not is_padding


def _turn_into_input(node: Node, shape: object, dtype: str) -> None:
    node.op = "input"
    node.inputs = []
    node.named = {}
    node.attributes = {"shape": shape, "dtype": dtype}


def outputs_and_loss(graph: Graph) -> tuple[list[Node], str]:
    """Returns every tensor at which the loss may begin, and the operations of the loss in words."""
    from_weights = _from_weights(graph.nodes)
    in_loss = _loss_nodes(graph, from_weights)
    outputs: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in from_weights and node in graph.from_inputs and node not in in_loss:
            consumers = [each for each in graph.consumers[node] if each.op != "shape"]
            if not consumers or any(
                each in in_loss or each.op in _MAY_BEGIN_A_LOSS or (each.op in _MOVING_ONLY and each in outputs)
                for each in consumers
            ):
                outputs.add(node)
    ops = [node.attributes.get("kind", node.op) for node in graph.nodes if node in in_loss and node in from_weights]
    loss = ", ".join(dict.fromkeys(op for op in ops if op not in _MOVING_ONLY))
    return [node for node in graph.nodes if node in outputs], loss


def _loss_nodes(graph: Graph, from_weights: set[Node]) -> set[Node]:
    """Returns the nodes that are surely a part of the loss: they meet a label, or reduce a batch to one number."""
    reduced: set[Node] = set()
    for node in graph.nodes:
        if _reduces_the_batch(node) or not reduced.isdisjoint(node.operands):
            reduced.add(node)

    def takes_weights(node: Node) -> bool:
        """Returns whether the data meets weights here.

        A penalty also adds something that comes from the weights alone, but has reduced it first.
        """
        of_weights_alone = [each for each in node.operands if each in from_weights and each not in graph.from_inputs]
        return node in graph.from_inputs and not reduced.issuperset(of_weights_alone)

    in_model = set(inputs_first(list(filter(takes_weights, graph.nodes)), lambda node: node.operands))
    labels: set[Node] = set()
    in_loss: set[Node] = set()
    for node in graph.nodes:
        if node in in_model:
            continue
        meets_labels = not labels.isdisjoint(node.operands)
        if (node.op == "input" and node.attributes.get("shape") != ()) or (meets_labels and node not in from_weights):
            labels.add(node)
        elif (
            meets_labels
            or _reduces_the_batch(node)
            or _LOSS_OP.search(node.attributes.get("kind", ""))
            or not in_loss.isdisjoint(node.operands)
        ):
            in_loss.add(node)
    return in_loss


def _reduces_the_batch(node: Node) -> bool:
    if node.op == "unknown":
        return node.attributes["kind"] == "L2Loss"
    if node.op not in ("sum", "mean") or len(node.inputs) < 2:
        return False
    axes = node.inputs[1]
    return axes.op == "range" or (axes.op == "constant" and 0 in axes.attributes["value"])
