"""Where a TensorFlow 1 model begins and ends. Its graph declares neither."""

import dataclasses
import re
from collections.abc import Sequence

from tfadam._model import ops
from tfadam._model.records import Graph, KerasObject, Loss, LossTerm, Node, UnreadableError, Wiring
from tfadam._state import Array
from tfadam._support.graphs import inputs_first

_LOSS_OP = re.compile(r"CrossEntropy|Loss")
_NO_SOURCE_OF_DATA = re.compile(r"TensorArray|TensorList|Exit|While|Variable|VarHandle")
_MOVING_ONLY = ("reshape", "squeeze", "expand_dims", "transpose", "cast", "move_axis")
# A loss may begin with one of these. Another activation, or a factor, is still a part of the model.
_LAST_ACTIVATIONS = ("softmax", "log_softmax", "sigmoid")
_LOGARITHMS = ("log", "log1p", "log_softmax", "softplus")
_DISTANCES = ("squared_difference", "square", "power", "abs")
_ARITHMETIC_OF_A_LOSS = ("subtract", "log", "negative", *_DISTANCES)
_CROSSENTROPY = LossTerm(KerasObject("a crossentropy", "crossentropy"))
_DISTANCE = LossTerm(KerasObject("a distance", "distance"))


def _from_weights(wiring: Wiring) -> set[Node]:
    found: set[Node] = set()
    for node in wiring.nodes:
        if isinstance(node.op, ops.ReadVariable) or (node.op.name != "shape" and not found.isdisjoint(node.operands)):
            found.add(node)
    return found


def make_inputs(last_nodes: Sequence[Node]) -> None:
    """Turns into inputs the places where data enters by other ways than a placeholder or a queue."""
    wiring = Wiring(last_nodes)
    from_weights = _from_weights(wiring)
    for node in wiring.nodes:
        if node in from_weights:
            continue
        if _splits_into_towers(node, wiring):
            for piece in wiring.consumers[node]:
                _turn_into_input(piece, ops.Input())
        elif _prepares_data(node, wiring):
            _turn_into_input(node, ops.Input(after=node.layer.kind))
    wiring = Wiring(last_nodes)
    if not any(isinstance(each.op, ops.ReadVariable) for node in wiring.from_inputs for each in node.operands):
        for node in wiring.nodes:  # the data is in the graph itself
            if isinstance(node.op, ops.Constant) and _may_be_data(node.op.value):
                node.type = node.infer_type()
                _turn_into_input(node, ops.Input())


def _splits_into_towers(node: Node, wiring: Wiring) -> bool:
    """Whether it deals a batch out to copies of the model. The times of a `static_rnn` meet again at its weights."""
    axis = node.named["axis"].op if node.op.name == "split" else None
    if not isinstance(axis, ops.Constant) or axis.value.any():
        return False
    pieces = wiring.consumers[node]
    after_first, after_last = (
        set(inputs_first([each], wiring.consumers.__getitem__)) for each in pieces[:1] + pieces[-1:]
    )
    return not any(
        isinstance(operand.op, ops.ReadVariable) for each in after_first & after_last for operand in each.operands
    )


def _prepares_data(node: Node, wiring: Wiring) -> bool:
    """Whether it is an op that we cannot run, such as one that decodes an image or draws a generator's noise."""
    if not isinstance(node.op, ops.Opaque) or not node.type.shape or _NO_SOURCE_OF_DATA.search(node.layer.kind):
        return False
    return not any(_NO_SOURCE_OF_DATA.search(each.layer.kind) for each in (*node.operands, *wiring.consumers[node]))


def _may_be_data(value: Array) -> bool:
    is_padding = value.dtype.kind == "i" and value.shape[1:] == (2,) and len(value) <= 5
    return value.ndim > 1 and value.size > 1 and any(value.strides) and not is_padding


def _turn_into_input(node: Node, op: ops.Input) -> None:
    node.layer, node.inputs, node.named = dataclasses.replace(node.layer, op=op), (), {}


def model_and_loss(last_nodes: Sequence[Node]) -> tuple[Graph, Loss | None]:
    wiring = Wiring(last_nodes)
    from_weights = _from_weights(wiring)
    in_loss = _loss_nodes(wiring, from_weights)
    terms = _terms(wiring)
    outputs: dict[Node, None] = {}  # every tensor at which the loss may begin, the last first

    def may_begin_the_loss(node: Node) -> bool:
        if node.op.name in _LAST_ACTIVATIONS:
            return terms.get(node) is not _DISTANCE
        return node in in_loss or node.op.name in _ARITHMETIC_OF_A_LOSS or (_only_moves(node) and node in outputs)

    for node in reversed(wiring.nodes):
        if node in from_weights and node in wiring.from_inputs and node not in in_loss:
            consumers = [each for each in wiring.consumers[node] if each.op.name != "shape"]
            if not consumers or any(map(may_begin_the_loss, consumers)):
                outputs[node] = None
    if not outputs:
        raise UnreadableError("its graph does not lead from an input through the weights")
    in_order = [*reversed(outputs)]
    graph = Graph(
        inputs=[node for node in Wiring(in_order).nodes if isinstance(node.op, ops.Input)],
        outputs=in_order,
        likely_outputs=_likely_outputs(in_order, wiring, in_loss),
    )
    of_the_model = set(Wiring(graph.likely_outputs or ()).nodes)
    of_the_loss = [node for node in wiring.nodes if node in from_weights and node not in of_the_model]
    steps = dict.fromkeys(
        node.layer.kind for node in of_the_loss if node in wiring.from_inputs and not _only_moves(node)
    )
    return graph, Loss({node: terms[node] for node in outputs if node in terms}, ", ".join(steps)) if steps else None


def _only_moves(node: Node) -> bool:
    return node.op.name in _MOVING_ONLY or type(node.op) is ops.Identity


def _likely_outputs(outputs: Sequence[Node], wiring: Wiring, in_loss: set[Node]) -> list[Node]:
    """Returns the last of the outputs that come before any arithmetic of a loss. Within a layer, weights come later."""
    of_weights = [
        node for node in wiring.from_inputs if any(isinstance(each.op, ops.ReadVariable) for each in node.operands)
    ]
    before_weights = set(Wiring([node for node in of_weights if node not in in_loss]).nodes)
    arithmetic = [node for node in wiring.nodes if node.op.name in _ARITHMETIC_OF_A_LOSS and node not in before_weights]
    of_the_loss = set(inputs_first(arithmetic, wiring.consumers.__getitem__))
    of_the_model = [node for node in outputs if node not in of_the_loss] or outputs
    earlier = set(Wiring([operand for node in of_the_model for operand in node.operands]).nodes)
    return [node for node in of_the_model if node not in earlier]


def _terms(wiring: Wiring) -> dict[Node, LossTerm]:
    """Returns the kind of loss that each node leads to, as far as the ops after it show."""
    terms: dict[Node, LossTerm] = {}
    for node in reversed(wiring.nodes):
        later = [terms.get(each) for each in wiring.consumers[node]]
        if _CROSSENTROPY in later or node.op.name in _LOGARITHMS or "Entropy" in node.layer.kind:
            terms[node] = _CROSSENTROPY
        elif _DISTANCE in later or node.op.name in _DISTANCES or node.layer.kind == "L2Loss":
            terms[node] = _DISTANCE
    return terms


def _loss_nodes(wiring: Wiring, from_weights: set[Node]) -> set[Node]:
    """Returns the nodes that are surely a part of the loss: they meet a label, or reduce a batch to one number."""
    reduced: set[Node] = set()
    for node in wiring.nodes:
        if _reduces_the_batch(node) or not reduced.isdisjoint(node.operands):
            reduced.add(node)

    def takes_weights(node: Node) -> bool:
        """Returns whether the data meets weights here.

        A penalty also adds something that comes from the weights alone, but has reduced it first.
        """
        of_weights_alone = [each for each in node.operands if each in from_weights and each not in wiring.from_inputs]
        return node in wiring.from_inputs and not reduced.issuperset(of_weights_alone)

    in_model = set(Wiring([node for node in wiring.nodes if takes_weights(node)]).nodes)
    labels: set[Node] = set()
    in_loss: set[Node] = set()
    for node in wiring.nodes:
        if node in in_model:
            continue
        meets_labels = not labels.isdisjoint(node.operands)
        is_a_loss = _reduces_the_batch(node) or _LOSS_OP.search(node.layer.kind)
        if (isinstance(node.op, ops.Input) and node.type.shape != ()) or (meets_labels and node not in from_weights):
            labels.add(node)
        elif meets_labels or is_a_loss or not in_loss.isdisjoint(node.operands):
            in_loss.add(node)
    return in_loss


def _reduces_the_batch(node: Node) -> bool:
    if node.op.name not in ("sum", "mean") or len(node.inputs) < 2:
        return node.layer.kind == "L2Loss"
    axes = node.inputs[1].op
    return axes.name == "range" or (isinstance(axes, ops.Constant) and 0 in axes.value)
