"""The layouts in which stored tensors could fill a port's layer. Numbers judge them, so a silly one is harmless."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tfadam._model import Node, ops
from tfadam._model.weights import layouts
from tfadam._model.weights.groups import LOOSE, Kind, Part, WeightGroup
from tfadam._model.weights.layouts import AS_IS, Layout
from tfadam._resume.compare.agreement import squeezed
from tfadam._resume.compare.sides import PortSide, StoredSide
from tfadam._resume.port import PortLayer
from tfadam._resume.port.filling import Filling, Link
from tfadam._state import Array, Shape

_LEADING_ROLES = ("kernel", "embeddings", "moving_variance", "gamma", "beta", LOOSE)
_MOST_PIECES = 4  # of a concatenation, for which each choice of flattened pieces is tried


def leading_role(layer: WeightGroup) -> str:
    return next(role for role in _LEADING_ROLES if role in layer.shapes)


def of_one_tensor(
    key: str, group: WeightGroup, shape: Shape, layer: PortLayer, role: str, is_given: bool
) -> list[Layout]:
    """Returns the layouts that lead from a stored tensor to the shape of the layer's role, the customary one first."""
    wanted, own_role = layer.shapes[role], group.role_of(key)
    if len(wanted) == 1 and own_role != role and LOOSE not in (own_role, role):  # a mean is never a variance
        return []
    if own_role == role and (group.shapes[role] == wanted or (role == "bias" and layer.second_bias)):
        forms = [group.parts[role][0].layout]
    else:
        forms = [AS_IS] if is_given or _merges_axes(shape, wanted) or _merges_axes(wanted, shape) else []
    for axes in _other_orders(shape, is_a_window=layer.kind is Kind.CONVOLUTION and role == "kernel"):
        if squeezed(tuple(shape[axis] for axis in axes)) == squeezed(wanted):
            forms.append(layouts.with_axes(axes))
    if layer.kind is Kind.CONVOLUTION and math.prod(shape[:-2]) > 1:
        forms += [layouts.flipped(len(shape) - 2).then(form) for form in forms]
    return forms


def _other_orders(shape: Shape, is_a_window: bool) -> list[tuple[int, ...]]:
    rank = len(shape)
    if is_a_window and rank > 2:
        return [(*range(rank - 2), rank - 1, rank - 2)]
    long_axes = [axis for axis in range(rank) if shape[axis] > 1]
    short_axes = [axis for axis in range(rank) if shape[axis] <= 1]
    return [(*each, *short_axes) for each in itertools.permutations(long_axes)][1:] if rank <= 4 else []


def _merges_axes(shape: Shape, merged: Shape) -> bool:
    """Whether some neighbouring axes of `shape` give `merged`."""
    boundaries, merged_boundaries = ({1, *np.cumprod(each).tolist()} for each in (shape, merged))
    return math.prod(shape) == math.prod(merged) and merged_boundaries <= boundaries


def with_features_regrouped(source: WeightGroup, stored: StoredSide, side: PortSide) -> Iterator[WeightGroup]:
    """Yields the layer with its features in other orders.

    The port may flatten, unflatten or shuffle with the channels at the other end.
    """
    main_role = leading_role(source)
    leading = source.shapes[main_role]
    user = stored.first_user[source.parts[main_role][0].name]

    def orders(length: int, takes_them: bool) -> list[tuple[str, Array]]:
        counts = side.channel_counts.get(length, ())
        whole = [(f"{count} channels", _channels_first(count, length)) for count in counts]
        return [*whole, *(_of_joined_flattens(user, length, stored) if takes_them else ())]

    of_inputs = orders(leading[-2], takes_them=True) if len(leading) > 1 else []
    of_outputs = orders(leading[-1], takes_them=len(leading) == 1) if leading and not source.is_recurrent else []
    for before, after in sorted(itertools.product([None, *of_inputs], [None, *of_outputs]), key=all)[1:]:
        parts = {}
        for role, (part,) in source.parts.items():
            shape = source.shapes[role]
            layout = part.layout.then(layouts.reshaped(part.layout.shape_of_result(stored.shapes[part.name]), shape))
            if before and role == main_role:
                layout = layout.then(layouts.regrouped(-2, *before))
            if after and shape[-1:] == leading[-1:]:
                layout = layout.then(layouts.regrouped(-1, *after))
            parts[role] = [Part(part.name, layout)]
        yield dataclasses.replace(source, parts=parts)


def _channels_first(channels: int, length: int) -> Array:
    return np.argsort(layouts.positions_when_channels_first(channels, length // channels))


def _of_joined_flattens(user: Node, length: int, stored: StoredSide) -> Iterator[tuple[str, Array]]:
    """Yields the orders of a stored concatenation, had the port flattened some of its pieces by channel."""
    joined = _source_of_features(user.inputs[0], stored) if user.inputs else user
    widths = [(piece.type.shape or (0,))[-1] or 0 for piece in joined.inputs]
    if joined.op.name != "concatenate" or sum(widths) != length:
        return
    choices = []
    for piece, width, start in zip(joined.inputs, widths, itertools.accumulate(widths, initial=0)):
        flatten = _source_of_features(piece, stored)
        image = flatten.inputs[0].type.shape if flatten.op.name == "reshape" else None
        channels = image[-1] if image and len(image) > 2 else None
        regrouped = [start + _channels_first(channels, width)] if channels and not width % channels else []
        choices.append([*regrouped, start + np.arange(width)])
    for chosen in itertools.islice(itertools.product(*choices), 2**_MOST_PIECES):
        if not np.array_equal(order := np.concatenate(chosen), np.arange(length)):
            yield "the channels of each piece", order


def _source_of_features(node: Node, stored: StoredSide) -> Node:
    """Goes back over the steps that leave each feature in its place."""
    while len(operands := stored.data_operands(node)) == 1 and node.op.name != "concatenate":
        mixes = isinstance(node.op, ops.Dense) or node.op.name == "matmul"
        if mixes or operands[0].type.shape != node.type.shape:
            break
        node = operands[0]
    return node


def side_by_side(
    layer: PortLayer, keys: Mapping[str, Sequence[str]], axis: int, shapes: Mapping[str, Shape]
) -> Filling:
    """Fills each role of a dense layer from several tensors, joined along this axis of Keras's form."""
    filling = Filling()
    for role, own in keys.items():
        (part,) = layer.parts[role]
        whole = layer.shapes[role]
        joined_axis = axis % len(whole)
        axis_in_port = len(whole) - 1 - joined_axis if part.layout is layouts.TRANSPOSED else joined_axis
        start = 0
        for key in own:
            length = math.prod(shapes[key]) * whole[joined_axis] // math.prod(whole)
            piece = (*whole[:joined_axis], length, *whole[joined_axis + 1 :])
            where = (*[slice(None)] * axis_in_port, slice(start, start + length)) if len(own) > 1 else ()
            filling.links.append(
                Link(key, part.name, role, layouts.reshaped(shapes[key], piece).then(part.layout), where)
            )
            start += length
    return filling
