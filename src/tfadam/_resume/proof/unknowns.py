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
        for option in options:
            yield from extended(position + 1, [*choices, option], {**so_far, node: adopted_array(option, stage)})
        # One node stands for all results of a layer, so with several takers no one value may serve.
        if (
            not options
            or len(stored.graph.consumers[node]) > 1
            or (not stored.graph.declares_outputs and node.op == "unknown")
        ):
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
    return feeds_a_layer or node in stored.graph.outputs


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
        mixes_features = (
            node.op in ("dense", "matmul", "einsum", "recurrent", "mean", "max") or "convolution" in node.op
        )
        return () if mixes_features and node not in nodes else of_it

    after = inputs_first(nodes, lambda node: neighbours(node, stored.graph.consumers[node]))
    before = inputs_first(nodes, lambda node: neighbours(node, stored.data_operands(node)))
    near = {*after, *before}
    return stored.set_of(key for key, user in stored.first_user.items() if user in near)
