"""Going on past a gap, which is a stored node that cannot be run, from the port's own value."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfadam._model import Node, ops
from tfadam._resume.compare import agreement
from tfadam._resume.compare.agreement import Axes
from tfadam._resume.compare.sides import KeySet, StoredSide, is_opaque
from tfadam._resume.compare.walk import Stage, Walk
from tfadam._resume.port import Value
from tfadam._state import Array
from tfadam._support.graphs import inputs_first

_MOST_TRIED = 12


class Substitute(NamedTuple):
    """The port's own value in place of a stored one that cannot be computed."""

    node: Node
    value: Value
    axes: Axes

    def array(self, stage: Stage) -> Array:
        return stage.values[self.value].transpose(self.axes)


class WayPast(NamedTuple):
    substitutes: list[Substitute]  # of one stage
    supplied: Mapping[Node, Array]  # their values, with those of all stages before


def ways_past(walk: Walk, number: int, stage: Stage, supplied: Mapping[Node, Array]) -> Iterator[WayPast]:
    """Yields each choice of values for the nodes of this stage that cannot be computed."""
    stored = walk.stored
    key_sets = dict.fromkeys(walk.upstream[value] for value in walk.side.stages[number] if walk.gaps)
    nodes = [node for keys in key_sets for node in stored.nodes_after.get(keys, ()) if _needs_a_value(walk, node)]

    def extended(position: int, so_far: WayPast) -> Iterator[WayPast]:
        walk.supply(so_far.supplied)
        while position < len(nodes) and walk.evaluation.is_known(nodes[position]):
            position += 1
        if position == len(nodes):
            yield so_far
            return
        node = nodes[position]
        options = _options(walk, number, stage, node)
        in_use = {each.value for each in so_far.substitutes}
        options.sort(key=lambda option: option.value in in_use)  # slices side by side each have a value of their own
        fitting = _fitting(walk, stage, node, options, so_far.supplied)
        for option in fitting or options:
            longer = WayPast([*so_far.substitutes, option], {**so_far.supplied, node: option.array(stage)})
            yield from extended(position + 1, longer)
        # Going on without a value leaves the next layer unchecked, and so would hide a fault in it.
        if not fitting and (not options or _may_lack_a_counterpart(stored, node)):
            yield from extended(position + 1, so_far)

    yield from extended(0, WayPast([], supplied))


def _needs_a_value(walk: Walk, node: Node) -> bool:
    stored = walk.stored
    takers = [each for each in stored.consumers[node] if not is_opaque(each)]
    if is_opaque(node) and (stored.graph.declares_outputs or node in stored.graph.outputs):
        return bool(takers) or node in stored.graph.outputs
    feeds_a_layer = any(
        stored.first_user.get(key) is each
        for each in takers
        for key in stored.keys_in(stored.upstream[each] & ~stored.upstream[node])[-4:]
    )
    return feeds_a_layer or _is_normalized(stored, node) or node in stored.graph.outputs


def _is_normalized(stored: StoredSide, node: Node) -> bool:
    """Whether it enters a layer norm that a TensorFlow 1 graph spells out, whose weights come only at its end."""
    consumers = stored.consumers
    means = [each for each in consumers[node] if each.op.name == "mean"]
    means += [each for mean in means for each in consumers[mean] if isinstance(each.op, ops.StopGradient)]
    if any(each.op.name in ("subtract", "squared_difference") and each.inputs[-1] in means for each in consumers[node]):
        return True
    reshaped = [later for each in consumers[node] if each.op.name == "reshape" for later in consumers[each]]
    return any(
        isinstance(later.op, ops.BatchNorm) and "moving_mean" not in later.named
        for each in reshaped
        for later in consumers[each]
    )


def _may_lack_a_counterpart(stored: StoredSide, node: Node) -> bool:
    may_be_a_mask = not stored.upstream[node]
    may_be_inside_a_layer = is_opaque(node) and not stored.graph.declares_outputs
    return may_be_a_mask or may_be_inside_a_layer or len(stored.consumers[node]) > 1


def _fitting(
    walk: Walk, stage: Stage, node: Node, options: Sequence[Substitute], supplied: Mapping[Node, Array]
) -> list[Substitute]:
    """Returns the options under which the most of the next layers can be computed, if there are any such layers."""
    layers = _next_layers(walk.stored, node)
    if not layers:
        return []
    counts = []
    for option in options:
        walk.supply({**supplied, node: option.array(stage)})
        counts.append(sum(map(walk.evaluation.is_known, layers)))
    most = max(counts, default=0)
    if most == 0:
        return []
    return [option for option, count in zip(options, counts) if count == most]


def _next_layers(stored: StoredSide, node: Node) -> list[Node]:
    """Returns the nodes at which this one first meets further weights, where a port must have it in the same form."""
    keys = stored.upstream[node]

    def takers(each: Node) -> list[Node]:
        if stored.upstream[each] != keys:
            return []
        return [taker for taker in stored.consumers[each] if each in taker.inputs and not is_opaque(taker)]

    if not stored.graph.declares_outputs and not _is_normalized(stored, node):  # it may be a step inside a layer
        return [each for each in takers(node) if _is_a_product(each) and stored.upstream[each] != keys]
    layers = [each for each in inputs_first([node], takers) if stored.upstream[each] & ~keys]
    if keys:
        return layers
    # What comes from the inputs alone and meets other activations is a mask, which has many forms.
    return [each for each in layers if not any(stored.upstream[operand] for operand in stored.data_operands(each))]


def _is_a_product(node: Node) -> bool:
    return node.op.name in ("Dense", "EinsumDense", "Convolution", "TransposedConvolution", "matmul", "einsum")


def nearest_gaps(stored: StoredSide, key: str) -> set[Node]:
    """Returns the nodes that cannot be run between a stored tensor's first use and the layers before it."""
    keys = stored.needs[key]

    def sources(node: Node) -> list[Node]:
        return [each for each in stored.data_operands(node) if stored.upstream[each] == keys]

    return {node for node in inputs_first(sources(stored.first_user[key]), sources) if is_opaque(node)}


def _options(walk: Walk, number: int, stage: Stage, node: Node) -> list[Substitute]:
    side = walk.side
    values = [
        value
        for value in side.stages[number]
        if walk.upstream[value] == walk.stored.upstream[node] and isinstance(stage.values[value], np.ndarray)
    ]
    if not is_opaque(node):
        taken = {operand for user in side.forward.uses for operand in user.operands} | set(side.outputs)
        values = [value for value in values if value in taken]
    known_axes = axes_before(walk, node)

    def unlikeliness(value: Value) -> tuple[bool, bool]:
        return value in walk.partners, known_axes is None or len(value.shape or ()) != len(known_axes)

    options = []
    for value in sorted(values[-_MOST_TRIED:] if len(values) > 4 * _MOST_TRIED else values, key=unlikeliness):
        rank = stage.values[value].ndim
        is_arranged_alike = known_axes is not None and len(known_axes) == rank and is_opaque(node)
        usual = agreement.usual_axes(rank)[: 2 if rank > 2 else 1]
        for axes in dict.fromkeys([known_axes, *usual] if is_arranged_alike and known_axes else usual):
            options.append(Substitute(node, value, axes))
    return options


def axes_before(walk: Walk, node: Node) -> agreement.Axes | None:
    """Returns how the port arranges what the node takes."""
    operands = walk.stored.data_operands(node)
    return next((axes for partner, axes in reversed(walk.partners.values()) if partner in operands[:1]), None)


def keeps_the_arrangement(walk: Walk, substitute: Substitute) -> bool:
    """Whether the port has steps of its own for the node, which leave the axes as they were."""
    return substitute.value not in walk.partners and substitute.axes == axes_before(walk, substitute.node)


def next_to(stored: StoredSide, nodes: Sequence[Node]) -> KeySet:
    """Returns the tensors of the layers that meet these nodes' features with no product or convolution between."""

    def neighbours(node: Node, of_it: Sequence[Node]) -> Sequence[Node]:
        mixes_features = _is_a_product(node) or isinstance(node.op, ops.Recurrent) or node.op.name in ("mean", "max")
        return () if mixes_features and node not in nodes else of_it

    after = inputs_first(nodes, lambda node: neighbours(node, stored.consumers[node]))
    before = inputs_first(nodes, lambda node: neighbours(node, stored.data_operands(node)))
    near = {*after, *before}
    return stored.set_of(key for key, user in stored.first_user.items() if user in near)
