"""Going on past a stored layer that cannot be run, such as a Lambda, from the model's own value."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tfadam._graph import Node, inputs_first
from tfadam._resume.forward_pass import Value
from tfadam._resume.proof import agreement
from tfadam._resume.proof.sides import KeySet, StoredSide
from tfadam._resume.proof.walk import Adoption, Stage, Walk
from tfadam._state import Array

_MOST_TRIED = 12


def ways_past(
    walk: Walk, number: int, stage: Stage, adopted: Mapping[Node, Array]
) -> Iterator[tuple[list[Adoption], Mapping[Node, Array]]]:
    """Yields each choice of values for the nodes of this stage that cannot be computed, with all adopted so far."""
    stored = walk.stored
    if not stored.has_unknown_nodes:
        yield [], adopted
        return
    key_sets = dict.fromkeys(walk.upstream[value] for value in walk.side.stages[number])
    nodes = [node for keys in key_sets for node in stored.nodes_after.get(keys, ()) if _needs_a_value(walk, node)]

    def extended(
        position: int, choices: list[Adoption], so_far: Mapping[Node, Array]
    ) -> Iterator[tuple[list[Adoption], Mapping[Node, Array]]]:
        walk.adopt(so_far)
        while position < len(nodes) and walk.evaluation.value(nodes[position]) is not None:
            position += 1
        if position == len(nodes):
            yield choices, so_far
            return
        node = nodes[position]
        options = _options(walk, number, stage, node)
        in_use = {each.value for each in choices}
        options.sort(key=lambda option: option.value in in_use)  # slices side by side each have a value of their own
        fitting = _fitting(walk, stage, node, options, so_far)
        for option in fitting or options:
            yield from extended(position + 1, [*choices, option], {**so_far, node: adopted_array(option, stage)})
        # Going on without a value leaves the next layer unchecked, and so would hide a fault in it.
        if not fitting and (not options or _may_lack_a_counterpart(stored, node)):
            yield from extended(position + 1, choices, so_far)

    yield from extended(0, [], adopted)


def adopted_array(adoption: Adoption, stage: Stage) -> Array:
    return stage.values[adoption.value].transpose(adoption.axes)


def _needs_a_value(walk: Walk, node: Node) -> bool:
    stored = walk.stored
    takers = [each for each in stored.graph.consumers[node] if each.op != "unknown"]
    if node.op == "unknown" and (stored.graph.declares_outputs or node in stored.graph.outputs):
        return bool(takers) or node in stored.graph.outputs
    feeds_a_layer = any(
        stored.first_user.get(key) is each
        for each in takers
        for key in stored.keys_in(stored.upstream[each] & ~stored.upstream[node])[-4:]
    )
    return feeds_a_layer or _is_normalized(stored, node) or node in stored.graph.outputs


def _is_normalized(stored: StoredSide, node: Node) -> bool:
    """Whether it enters a layer norm that a TensorFlow 1 graph spells out, whose weights come only at its end."""
    consumers = stored.graph.consumers
    means = [each for each in consumers[node] if each.op == "mean"]
    if any(each.op in ("subtract", "squared_difference") and each.inputs[-1] in means for each in consumers[node]):
        return True
    reshaped = [later for each in consumers[node] if each.op == "reshape" for later in consumers[each]]
    return any(later.op == "norm_of_this_batch" for each in reshaped for later in consumers[each])


def _may_lack_a_counterpart(stored: StoredSide, node: Node) -> bool:
    may_be_a_mask = not stored.upstream[node]
    may_be_inside_a_layer = node.op == "unknown" and not stored.graph.declares_outputs
    return may_be_a_mask or may_be_inside_a_layer or len(stored.graph.consumers[node]) > 1


def _fitting(
    walk: Walk, stage: Stage, node: Node, options: Sequence[Adoption], adopted: Mapping[Node, Array]
) -> list[Adoption]:
    """Returns the options under which the most of the next layers can be computed, if there are any such layers."""
    layers = _next_layers(walk.stored, node)
    if not layers:
        return []
    counts = []
    for option in options:
        walk.adopt({**adopted, node: adopted_array(option, stage)})
        counts.append(sum(map(walk.evaluation.is_known, layers)))
    most = max(counts, default=0)
    if most == 0:
        return []
    return [option for option, count in zip(options, counts) if count == most]


def _next_layers(stored: StoredSide, node: Node) -> list[Node]:
    """Returns the nodes at which this one first meets further weights, where a model must have it in the same form."""
    keys = stored.upstream[node]

    def takers(each: Node) -> list[Node]:
        if stored.upstream[each] != keys:
            return []
        return [taker for taker in stored.graph.consumers[each] if each in taker.inputs and taker.op != "unknown"]

    if not stored.graph.declares_outputs and not _is_normalized(stored, node):  # it may be a step inside a layer
        return [each for each in takers(node) if _is_a_product(each) and stored.upstream[each] != keys]
    layers = [each for each in inputs_first([node], takers) if stored.upstream[each] & ~keys]
    if keys:
        return layers
    # What comes from the inputs alone and meets other activations is a mask, which has many forms.
    return [each for each in layers if not any(stored.upstream[operand] for operand in stored.data_operands(each))]


def _is_a_product(node: Node) -> bool:
    return node.op in ("dense", "matmul", "einsum") or "convolution" in node.op


def nearest_unknowns(stored: StoredSide, key: str) -> set[Node]:
    """Returns the nodes that cannot be run between a stored tensor's first use and the layers before it."""
    keys = stored.needs[key]

    def sources(node: Node) -> list[Node]:
        return [each for each in stored.data_operands(node) if stored.upstream[each] == keys]

    return {node for node in inputs_first(sources(stored.first_user[key]), sources) if node.op == "unknown"}


def _options(walk: Walk, number: int, stage: Stage, node: Node) -> list[Adoption]:
    side = walk.side
    values = [
        value
        for value in side.stages[number]
        if walk.upstream[value] == walk.stored.upstream[node] and isinstance(stage.values[value], np.ndarray)
    ]
    if node.op != "unknown":
        taken = {operand for user in side.forward.uses for operand in user.operands} | set(side.outputs)
        values = [value for value in values if value in taken]
    known_axes = axes_before(walk, node)

    def unlikeliness(value: Value) -> tuple[bool, bool]:
        return value in walk.partners, known_axes is None or len(value.shape or ()) != len(known_axes)

    options = []
    for value in sorted(values[-_MOST_TRIED:] if len(values) > 4 * _MOST_TRIED else values, key=unlikeliness):
        rank = stage.values[value].ndim
        is_arranged_alike = known_axes is not None and len(known_axes) == rank and node.op == "unknown"
        usual = agreement.usual_axes(rank)[: 2 if rank > 2 else 1]
        for axes in dict.fromkeys([known_axes, *usual] if is_arranged_alike and known_axes else usual):
            options.append(Adoption(node, value, axes))
    return options


def axes_before(walk: Walk, node: Node) -> agreement.Axes | None:
    """Returns how the model arranges what the node takes."""
    operands = walk.stored.data_operands(node)
    return next((axes for partner, axes in reversed(walk.partners.values()) if partner in operands[:1]), None)


def keeps_the_arrangement(walk: Walk, adoption: Adoption) -> bool:
    """Whether the model has steps of its own for the node, which leave the axes as they were."""
    return adoption.value not in walk.partners and adoption.axes == axes_before(walk, adoption.node)


def next_to(stored: StoredSide, nodes: Sequence[Node]) -> KeySet:
    """Returns the tensors of the layers that meet these nodes' features with no product or convolution between."""

    def neighbours(node: Node, of_it: Sequence[Node]) -> Sequence[Node]:
        mixes_features = _is_a_product(node) or node.op in ("recurrent", "mean", "max")
        return () if mixes_features and node not in nodes else of_it

    after = inputs_first(nodes, lambda node: neighbours(node, stored.graph.consumers[node]))
    before = inputs_first(nodes, lambda node: neighbours(node, stored.data_operands(node)))
    near = {*after, *before}
    return stored.set_of(key for key, user in stored.first_user.items() if user in near)
