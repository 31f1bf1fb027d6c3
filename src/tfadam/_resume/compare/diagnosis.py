"""The sentences that tell where the port first differs from the stored graph, by how much, and why."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfadam._model import Node, ops
from tfadam._model.ops import windows
from tfadam._resume.compare import agreement, endings
from tfadam._resume.compare.sides import KeySet, is_within
from tfadam._resume.compare.walk import Stage, Values, Walk
from tfadam._resume.port import PortLayer, Value
from tfadam._state import Array
from tfadam._support.graphs import inputs_first
from tfadam._support.messages import in_brackets, listed

_MOST_SHOWN = 5
_STEPS_WITHOUT_INTEREST = ("item", "identity", "dropout", "cast", "shape", "input", "")
_USUAL_EPSILONS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-12)
_HINTS = {
    "hard_sigmoid": "hard_sigmoid has the slope 0.2 in Keras 2, but 1/6 in Keras 3 and torch.",
    "concatenate": "Check the order of the concatenation, which `tfadam inspect --model` shows.",
    "gelu": "GELU has an exact form and one with tanh.",
    "average_pool": "TensorFlow does not count padding towards an average.",
    "bicubic": "TensorFlow's cubic is torch's with antialias=True.",
}


def of_layer(walk: Walk, number: int, stage: Stage, keys: KeySet) -> str:
    layer = walk.side.layers[number - 1]
    pairs = list(walk.counterparts(number, stage, keys))
    if not pairs:
        error = next((walk.errors[each] for each in walk.side.stages[number] if each in walk.errors), None)
        cause = f": {error!r:.200}" if error else ""
        return f"The model's {walk.side.named(layer)} failed on random weights and inputs{cause}."
    # The run may have kept only the last output of a recurrent layer.
    fitting = (pair for pair in pairs if agreement.fitting_axes(pair[0].shape or (), pair[2].shape))
    value, node, theirs = next((pair for pair in fitting if layer.is_recurrent or pair[0] is pairs[0][0]), pairs[0])
    return _difference(walk, repr(layer.name), value, stage.values[value], node, theirs)


def of_output(walk: Walk, output: Value, values: Values, of_others: KeySet) -> str:
    stored = walk.stored
    place = "the output" if len(walk.side.outputs) == 1 else f"output {walk.side.forward.outputs.index(output)}"
    keys = walk.upstream[output]
    nodes = endings.stored_outputs(stored, keys, of_others)
    theirs = walk.evaluation.value(nodes[0]) if nodes else None
    if theirs is not None and values[output] is not None:
        return _difference(walk, place, output, values[output], nodes[0], theirs)
    if lacking := of_unfed_inputs(walk, nodes or stored.nodes_after.get(keys, ())):
        return lacking
    later = [
        stored.group_of[key].name for key, needs in stored.needs.items() if needs & keys and not stored.bits[key] & keys
    ]
    if later:
        return (
            f"The model ends at {place}{_line([output])}, but the run has {listed(dict.fromkeys(later), 3)} after it."
        )
    return f"The run has nothing like the model's {place.removeprefix('the ')}{_line([output])}."


def of_unfed_inputs(walk: Walk, nodes: Sequence[Node]) -> str:
    """Names the inputs that these nodes need, and that the port does not have."""
    unfed = [node for node in walk.stored.leading_to(nodes) if node in walk.unfed and node not in walk.gaps]
    if not unfed:
        return ""
    shown = " and ".join(f"{node.name!r} of shape {node.type.shape}" for node in unfed[:_MOST_SHOWN])
    return f"The run's output also depends on its input {shown}, which the model does not take. Give it that input."


def of_activation(node: Node, last_agreeing: Value) -> str:
    return (
        f"The outputs agree up to a {last_agreeing.name}{_line([last_agreeing])}, but nothing in the model is like the "
        f"result of the run's {node.op} in {node.name!r}, which follows."
    )


def of_missing_partner(walk: Walk, layer: PortLayer, placed: KeySet) -> str:
    stored = walk.stored
    keys = [key for key, needs in stored.needs.items() if not stored.bits[key] & placed and is_within(needs, placed)]
    text = f"Nothing in the run fits the model's {layer.summary()}{_line(walk.side.users[layer][:1])}."
    if not keys:
        return f"{text} The run has no layer left there."
    summaries = list(dict.fromkeys(stored.group_of[key].summary() for key in keys))
    text += f" There it has {' and '.join(summaries[:2])}."
    for other in (stored.group_of[key] for key in keys):
        if other.kind is layer.kind and "bias" in layer.parts.keys() - other.parts.keys():
            return f"{text} Only the model's has a bias."
    for node in (each for key in keys for each in stored.consumers[stored.first_user[key]]):
        if isinstance(node.op, ops.Attention) and node.op.key_dim:
            return f"{text} Each head of that attention has the width key_dim={node.op.key_dim}."
    return text


def of_missing_weights(walk: Walk, layer: PortLayer, own: KeySet, placed: KeySet) -> str:
    stored = walk.stored
    first_key = stored.keys_in(own)[0]
    group = stored.group_of[first_key]
    text = f"No stored tensor is like the output of {walk.side.named(layer)}."
    names = {role: parts[0].name for role, parts in group.parts.items()}
    if lacking := [role or key for role, key in names.items() if not stored.set_of([key]) & placed]:
        return f"{text} The stored {group.name!r} has a {' and a '.join(lacking)}, which the model's lacks."
    before = [stored.group_of[key].name for key in stored.keys_in(stored.needs[first_key])]
    follows = listed(dict.fromkeys(before[::-1]), 2) if before else "the input"
    return f"{text} It takes other layers' outputs than the stored {group.name!r}, which follows {follows}."


def _difference(walk: Walk, place: str, value: Value, ours: Array, node: Node, theirs: Array) -> str:
    side, stored = walk.side, walk.stored

    def earlier_values(each: Value) -> list[Value]:
        return [] if each in walk.partners and each is not value else side.data_operands(each)

    values = inputs_first([value], earlier_values)
    agreeing = [each for each in values if each in walk.partners and each is not value]
    agreed = {walk.partners[each].node for each in agreeing}
    steps = [each for each in values if earlier_values(each) and each.name not in _STEPS_WITHOUT_INTEREST]

    def earlier_nodes(each: Node) -> list[Node]:
        is_far = (stored.upstream[node] & ~stored.upstream[each]).bit_count() > 4 * _MOST_SHOWN
        return [] if each in agreed or is_far else stored.data_operands(each)

    nodes = [each for each in inputs_first([node], earlier_nodes) if earlier_nodes(each) and _is_of_interest(each)]
    last_stage = max((side.stage_of[each] for each in values if each in walk.partners), default=0)
    up_to = f"agree up to {side.layers[last_stage - 1].name!r} and " if last_stage else ""
    found = agreement.closest(ours.astype(np.float32), theirs.astype(np.float32))
    how = f"differ by {found[0]:.2g}" if found else f"have the shapes {ours.shape} and, in the run, {theirs.shape}"
    cause = (
        _swapped_concatenation(walk, [*agreeing, value])
        or _other_epsilon(walk, node, ours)
        or _uneven_padding(walk, steps, nodes)
        or _both_sides(steps, nodes)
    )
    return f"The outputs {up_to}{how} at {place}{_line(steps or [value])}. {cause}"


def _is_of_interest(node: Node) -> bool:
    return not node.op.is_idle_in_inference and node.op.name not in ("Item", "cast", "shape")


def _swapped_concatenation(walk: Walk, last_agreeing: Sequence[Value]) -> str:
    """Looks for a value that has the numbers of a stored concatenation in another order, though its pieces agree."""

    def is_out_of_order(value: Value) -> bool:
        return value in walk.partners and walk.partners[value].axes is None

    def earlier(value: Value) -> list[Value]:
        return walk.side.data_operands(value) if is_out_of_order(value) else []

    for value in filter(is_out_of_order, inputs_first(last_agreeing, earlier)):
        node, pieces = walk.partners[value].node, walk.side.data_operands(value)
        if node.op.name == "concatenate" and len(pieces) > 1 and not any(map(is_out_of_order, pieces)):
            return (
                f"The model's concatenation{_line([value])} has its pieces in another order than the run's "
                f"{node.name!r}, which joins {', '.join(repr(each.name) for each in node.inputs)}."
            )
    return ""


def _other_epsilon(walk: Walk, node: Node, ours: Array) -> str:
    op = node.op
    if not isinstance(op, (ops.BatchNorm, ops.LayerNorm, ops.GroupNorm)):
        return ""
    variants = {
        each: walk.evaluation.with_another_op(node, dataclasses.replace(op, epsilon=each)) for each in _USUAL_EPSILONS
    }
    distances = {
        epsilon: found[0]
        for epsilon, theirs in variants.items()
        if theirs is not None and (found := agreement.closest(ours, theirs))
    }
    if min(distances.values(), default=np.inf) > agreement.limit(ours, walk.tolerance):
        return ""
    side = "smaller" if min(distances, key=distances.__getitem__) < op.epsilon else "larger"
    return f"The run's {node.name!r} has epsilon {op.epsilon:g}, and the model's norm computes as with a {side} one."


def _uneven_padding(walk: Walk, steps: Sequence[Value], nodes: Sequence[Node]) -> str:
    ours = next((step.settings["padding"] for step in steps if "padding" in step.settings), 0)
    if isinstance(ours, str) or any("pad" in step.name.lower() for step in steps):
        return ""
    for node in nodes:
        op, kernel, shape = node.op, node.weight("kernel"), walk.evaluation.shapes.get(node.inputs[0])
        if isinstance(op, ops.Pooling):
            spans = list(op.window)
        elif isinstance(op, ops.Convolution) and kernel and len(kernel.shape) == len(op.strides) + 2:
            spans = windows.spans_of(kernel.shape[:-2], op.dilation_rate)
        else:
            continue
        pads = windows.pads(op.padding, shape[1:-1], spans, op.strides) if shape else []
        if any(before != after for before, after in pads):
            last_axis_first = tuple(each for pair in pads[::-1] for each in pair)  # as torch's `pad` takes them
            return (
                f"The stored {node.name!r} pads {str(op.padding).upper()} with strides {op.strides}, which is "
                f"{last_axis_first} here; the model pads {ours} on each side."
            )
    return ""


def _both_sides(steps: Sequence[Value], nodes: Sequence[Node]) -> str:
    theirs = ", then ".join(str(node.op) for node in nodes[-_MOST_SHOWN:]) or "nothing more"
    ours = ", then ".join(map(repr, steps[-_MOST_SHOWN:])) or "nothing more"
    hints = [hint for word, hint in _HINTS.items() if word in theirs]
    return " ".join([f"There the run has {theirs}; the model has {ours}.", *hints[:1]])


def _line(values: Sequence[Value]) -> str:
    return in_brackets(values[0].line if values else "")
