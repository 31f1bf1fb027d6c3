"""The ways in which a port's inputs may enter the stored graph."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tfadam._model import Node, ops
from tfadam._resume.compare import agreement
from tfadam._resume.compare.agreement import Axes
from tfadam._resume.compare.sides import StoredSide
from tfadam._state import Array, Shape
from tfadam._support.graphs import inputs_first

MOST_FEEDS = 24
_BATCH = 2
_LENGTH_BY_RANK = {4: 32, 5: 16}  # of an axis that the stored input leaves open
_DEFAULT_LENGTH = 12
_LARGEST_EXAMPLE = 1 << 26  # elements
_RESCALING = ("Rescaling", "Normalization", "multiply", "divide", "subtract", "add", "cast")


class InputRoute(NamedTuple):
    """Where one of the port's inputs enters the stored graph."""

    node: Node
    axes: Axes
    vocabulary: int | None  # the rows of the smallest table that it is looked up in
    sample_shape: Shape | None = None  # of the stored input, where one side takes it flat

    def arranged(self, array: Array) -> Array:
        moved = array.transpose(self.axes)
        moved = moved if self.sample_shape is None else moved.reshape(len(moved), *self.sample_shape)
        return moved.astype(np.float32) if self.node.type.is_float else moved


Feed: TypeAlias = Sequence[InputRoute | None]  # for each of the port's inputs


def fed_by(feed: Feed, inputs: Sequence[Array]) -> dict[Node, Array]:
    return {route.node: route.arranged(array) for route, array in zip(feed, inputs) if route}


def made_up_examples(stored: StoredSide, may_move_axes: bool) -> Iterator[list[list[Array]]]:
    """Yields inputs of the stored shapes, in each usual order of their axes.

    A TensorFlow 1 graph also has inputs that a port does without, so the first yield may be followed by fewer.
    """
    nodes = stored.graph.inputs
    choices = [nodes]
    if not stored.graph.declares_outputs:
        choices += [[node for node in nodes if node.op == ops.Input()], nodes[:1]]
    for chosen in filter(None, dict.fromkeys(map(tuple, choices))):
        arrays = [array for node in chosen if (array := _made_up_input(node, stored)) is not None]
        if len(arrays) == len(chosen):
            examples = [arrays, *(_with_axes_moved(arrays, stored) if may_move_axes else ())]
            yield list({tuple(each.shape for each in example): example for example in examples}.values())


def _made_up_input(node: Node, stored: StoredSide) -> Array | None:
    if not node.type.shape:
        return None
    open_length = _LENGTH_BY_RANK.get(len(node.type.shape), _DEFAULT_LENGTH)
    shape = (_BATCH, *(open_length if size is None else size for size in node.type.shape[1:]))
    if math.prod(shape) > _LARGEST_EXAMPLE or min(shape) < 1:
        return None
    if node.type.dtype == "bool":
        return np.ones(shape, bool)
    is_integer = _vocabulary(node, stored) is not None or "int" in node.type.dtype.removeprefix("uint8")
    return np.ones(shape, np.int64 if is_integer else np.float32)


def _with_axes_moved(arrays: list[Array], stored: StoredSide) -> Iterator[list[Array]]:
    """Yields them with the channels first, with the time first, and with the channels after the time."""
    yield [np.moveaxis(each, -1, 1) if each.ndim > 2 else each for each in arrays]
    is_a_sequence = [each.ndim == 3 or (each.dtype == np.int64 and each.ndim == 2) for each in arrays]
    yield [each.swapaxes(0, 1) if swaps else each for each, swaps in zip(arrays, is_a_sequence)]
    yield [np.moveaxis(each, -1, 2) if _may_be_frames(each.ndim, stored) else each for each in arrays]


def _may_be_frames(rank: int, stored: StoredSide) -> bool:
    return rank == 5 or (rank == 4 and any(isinstance(node.op, ops.SplitTime) for node in stored.graph.nodes))


def feeds(example: Sequence[Array], stored: StoredSide) -> list[Feed]:
    """Returns the ways to give the port's inputs to the stored graph, those in the declared order first."""
    nodes = stored.graph.inputs
    options = [[route for node in nodes for route in _routes(array.shape, node, stored)] for array in example]

    def extended(feed: list[InputRoute | None]) -> Iterator[Feed]:
        if len(feed) == len(example):
            yield feed
            return
        taken = {route.node for route in feed if route}
        free = [route for route in options[len(feed)] if route.node not in taken]
        for route in [*free, *([None] if not free or len(example) > len(nodes) else [])]:
            yield from extended([*feed, route])

    found = [feed for feed in itertools.islice(extended([]), MOST_FEEDS) if any(feed)]
    return sorted(found, key=lambda feed: list(feed).count(None))


def past_the_rescaling(feed: Feed, stored: StoredSide) -> Feed | None:
    """Returns the feed for a port that leaves a leading rescaling to its loader."""

    def moved_on(route: InputRoute) -> InputRoute:
        node = last_rescaling = route.node
        while len(users := stored.consumers[node]) == 1 and not stored.upstream[users[0]]:
            if stored.data_operands(users[0]) != [node]:
                break
            if users[0].op.name in _RESCALING:
                last_rescaling = users[0]
            elif not users[0].op.is_idle_in_inference:
                break
            node = users[0]
        return route._replace(node=last_rescaling)

    moved = [route and moved_on(route) for route in feed]
    return moved if moved != list(feed) else None


def _routes(shape: Shape, node: Node, stored: StoredSide) -> list[InputRoute]:
    declared, vocabulary = node.type.shape, _vocabulary(node, stored)
    orders = agreement.usual_axes(len(shape))[: None if _may_be_frames(len(shape), stored) else 4]
    distinct: dict[object, tuple[Axes, Shape]] = {}  # moving an axis of length 1 changes nothing
    for axes in orders:
        moved = tuple(shape[axis] for axis in axes)
        distinct.setdefault((moved, tuple(axis for axis in axes if shape[axis] > 1)), (axes, moved))
    shapes = {InputRoute(node, axes, vocabulary): moved for axes, moved in distinct.values()}
    if not declared:  # early versions of TensorFlow write () for an unknown shape
        return list(shapes)

    def fits(route: InputRoute) -> bool:
        return all(size in (None, own) for size, own in zip(declared[1:], shapes[route][1:]))

    of_its_rank = list(shapes) if len(shape) == len(declared) else []
    if fitting := list(filter(fits, of_its_rank)):
        return [each for each in fitting if len(shape) > 2 or each.axes[:1] == (0,) or vocabulary] or fitting
    sample_shape = tuple(size or 0 for size in declared[1:])
    if math.prod(sample_shape) == math.prod(shape[1:]):  # one side takes it flat
        reshaped = [each._replace(sample_shape=sample_shape) for each in list(shapes)[:2] if each.axes[0] == 0]
        return reshaped if len(agreement.squeezed(shape[1:])) > 2 else reshaped[:1]
    # It is of another length or resolution.
    return [each for each in of_its_rank if vocabulary or (len(shape) > 2 and shapes[each][-1] == declared[-1])]


def _vocabulary(node: Node, stored: StoredSide) -> int | None:
    def takers(each: Node) -> list[Node]:
        return [] if stored.upstream[each] or each.op.name == "shape" else stored.consumers[each]

    reached = inputs_first([node], takers)
    lookups = [each for each in reached if isinstance(each.op, ops.Embedding) and each.inputs[0] in reached]
    rows = [stored.shapes[key][0] for each in lookups for key in stored.keys_in(stored.upstream[each])]
    # A layer of the user's own that takes ids has its table inside.
    inside = [weight for each in reached if isinstance(each.op, ops.Opaque) for weight in each.layer.weights.values()]
    rows += [each.shape[0] for each in inside if "embeddings" in stored.group_of[each.key].parts]
    return min(rows, default=None)
