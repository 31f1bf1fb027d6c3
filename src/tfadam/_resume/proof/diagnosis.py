"""The sentences that tell where the model first differs from the stored graph, by how much, and why."""

from collections.abc import Sequence

import numpy as np

from tfadam._graph import Node, inputs_first, padding_of
from tfadam._resume.forward_pass import Value
from tfadam._resume.layers import Layer
from tfadam._resume.proof import agreement, endings
from tfadam._resume.proof.proposals import Proposal
from tfadam._resume.proof.sides import KeySet, is_within
from tfadam._resume.proof.walk import Stage, Values, Walk
from tfadam._state import Array
from tfadam._support.messages import listed

_MOST_SHOWN = 5
_WITHOUT_INTEREST = ("item", "identity", "dropout", "cast", "shape", "input", "")
_HINTS = {
    "hard_sigmoid": "hard_sigmoid has the slope 0.2 in Keras 2, but 1/6 in Keras 3 and torch.",
    "concatenate": "Check the order of the concatenation, which `tfadam inspect --model` shows.",
    "gelu": "GELU has an exact form and one with tanh.",
    "average_pool": "TensorFlow does not count padding towards an average.",
}


def of_layer(walk: Walk, number: int, stage: Stage, proposal: Proposal) -> str:
    layer = walk.side.layers[number - 1]
    pairs = list(walk.counterparts(number, stage, proposal.keys))
    if not pairs:
        return f"The model's {layer.name!r}{_line([walk.side.users[layer][0]])} failed on random weights and inputs."
    is_recurrent = "recurrent_kernel" in layer.shapes  # the run may have kept only its last output
    fitting = (pair for pair in pairs if agreement.fitting_axes(pair[0].shape or (), pair[2].shape))
    value, node, theirs = next((pair for pair in fitting if is_recurrent or pair[0] is pairs[0][0]), pairs[0])
    return _difference(walk, repr(layer.name), value, stage.values[value], node, theirs)


def of_output(walk: Walk, output: Value, values: Values, of_others: KeySet) -> str:
    place = "the output" if len(walk.side.outputs) == 1 else f"output {walk.side.forward.outputs.index(output)}"
    keys = walk.upstream[output]
    nodes = endings.stored_outputs(walk.stored, keys, of_others)
    theirs = walk.evaluation.value(nodes[0]) if nodes else None
    if theirs is not None and values[output] is not None:
        return _difference(walk, place, output, values[output], nodes[0], theirs)
    later = [
        walk.stored.layer_of[key].name
        for key in walk.stored.needs
        if not walk.stored.bits[key] & keys and walk.stored.needs[key] & keys
    ]
    if later:
        return (
            f"The model ends at {place}{_line([output])}, but the run has {listed(dict.fromkeys(later), 3)} after it."
        )
    return f"The run has nothing like the model's {place.removeprefix('the ')}{_line([output])}."


def of_activation(node: Node, last_agreeing: Value) -> str:
    return (
        f"The outputs agree up to a {last_agreeing.name}{_line([last_agreeing])}, but nothing in the model is like the "
        f"result of the run's {node!r} in {node.name!r}, which follows."
    )


def of_missing_partner(walk: Walk, layer: Layer, taken: KeySet, refusals: Sequence[str]) -> str:
    if refusals:
        return refusals[0]
    stored = walk.stored
    keys = [key for key, needs in stored.needs.items() if not stored.bits[key] & taken and is_within(needs, taken)]
    text = f"Nothing in the run fits the model's {layer.summary()}{_line(walk.side.users[layer][:1])}."
    if not keys:
        return f"{text} The run has no layer left there."
    summaries = list(dict.fromkeys(stored.layer_of[key].summary() for key in keys))
    text += f" There it has {' and '.join(summaries[:2])}."
    for other in (stored.layer_of[key] for key in keys):
        if other.kind is layer.kind and "bias" in layer.parts.keys() - other.parts.keys():
            return f"{text} Only the model's has a bias."
    for node in (each for key in keys for each in stored.graph.consumers[stored.first_user[key]]):
        if node.op == "attention" and "key_dim" in node.attributes:
            return f"{text} Each head of that attention has the width key_dim={node.attributes['key_dim']}."
    return text


def of_missing_weights(walk: Walk, layer: Layer, proposal: Proposal, taken: KeySet) -> str:
    stored = walk.stored
    keys = stored.keys_in(proposal.keys)
    home = stored.layer_of[keys[0]]
    text = f"No stored tensor is like the output of {layer.name!r}{_line(walk.side.users[layer][:1])}."
    if lacking := [
        role or parts[0].name for role, parts in home.parts.items() if not stored.set_of([parts[0].name]) & taken
    ]:
        return f"{text} The stored {home.name!r} has a {' and a '.join(lacking)}, which the model's lacks."
    before = [stored.layer_of[key].name for key in stored.keys_in(stored.needs[keys[0]])]
    follows = listed(dict.fromkeys(before[::-1]), 2) if before else "the input"
    return f"{text} It takes other layers' outputs than the stored {home.name!r}, which follows {follows}."


def _difference(walk: Walk, place: str, value: Value, ours: Array, node: Node, theirs: Array) -> str:
    side, stored = walk.side, walk.stored

    def earlier_values(each: Value) -> list[Value]:
        return [] if each in walk.partners and each is not value else side.data_operands(each)

    values = inputs_first([value], earlier_values)
    agreed = {walk.partners[each][0] for each in values if each in walk.partners and each is not value}
    steps = [each for each in values if earlier_values(each) and each.name not in _WITHOUT_INTEREST]

    def earlier_nodes(each: Node) -> list[Node]:
        is_far = (stored.upstream[node] & ~stored.upstream[each]).bit_count() > 4 * _MOST_SHOWN
        return [] if each in agreed or is_far else stored.data_operands(each)

    nodes = [
        each for each in inputs_first([node], earlier_nodes) if earlier_nodes(each) and each.op not in _WITHOUT_INTEREST
    ]
    last_stage = max((side.stage_of[each] for each in values if each in walk.partners), default=0)
    agreeing = f"agree up to {side.layers[last_stage - 1].name!r} and " if last_stage else ""
    found = agreement.closest(ours.astype(np.float32), theirs.astype(np.float32))
    how = f"differ by {found[0]:.2g}" if found else f"have the shapes {ours.shape} and, in the run, {theirs.shape}"
    return f"The outputs {agreeing}{how} at {place}{_line(steps or [value])}. {_cause(walk, steps, nodes)}"


def _cause(walk: Walk, steps: Sequence[Value], nodes: Sequence[Node]) -> str:
    for node in nodes:
        shape = walk.evaluation.shapes.get(node.inputs[0]) if node.inputs else None
        kernels = [
            walk.stored.shapes[key] for key in walk.stored.keys_in(walk.stored.upstream[node.named.get("kernel", node)])
        ]
        pads = padding_of(node, shape, kernels[0] if kernels else None) if shape else None
        if (
            pads
            and any(before != after for before, after in pads)
            and not any("pad" in step.name.lower() for step in steps)
        ):
            ours = next((step.settings["padding"] for step in steps if "padding" in step.settings), 0)
            last_axis_first = tuple(each for pair in pads[::-1] for each in pair)  # as torch's `pad` takes them
            if not isinstance(ours, str):
                return (
                    f"The stored {node.name!r} pads {str(node.attributes['padding']).upper()} with strides "
                    f"{tuple(node.attributes['strides'])}, which is {last_axis_first} "
                    f"here; the model pads {ours} on each side."
                )
    theirs = ", then ".join(map(repr, nodes[-_MOST_SHOWN:])) or "nothing more"
    ours = ", then ".join(map(repr, steps[-_MOST_SHOWN:])) or "nothing more"
    hints = [hint for op, hint in _HINTS.items() if op in theirs]
    return " ".join([f"There the run has {theirs}; the model has {ours}.", *hints[:1]])


def _line(values: Sequence[Value]) -> str:
    return f" ({values[0].line})" if values and values[0].line else ""
