"""What both sides are run on: random inputs, the way in which they enter the stored graph, and stand-in weights."""

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfadam._graph import Node, inputs_first
from tfadam._resume.proof import agreement
from tfadam._resume.proof.agreement import Axes
from tfadam._resume.proof.sides import StoredSide
from tfadam._state import Array, Shape

MOST_FEEDS = 24
_BATCH = 2
_LENGTH_BY_RANK = {4: 32, 5: 16}  # of an axis that the stored input leaves open
_DEFAULT_LENGTH = 12
_RESCALING = ("rescale", "normalization", "multiply", "divide", "subtract", "add", "cast")


class InputRoute(NamedTuple):
    """Where one of the model's inputs enters the stored graph."""

    node: Node
    axes: Axes
    shape: Shape
    vocabulary: int | None  # the rows of the smallest table that it is looked up in

    def arranged(self, array: Array) -> Array:
        moved = array.transpose(self.axes).reshape(self.shape)
        is_float = "float" in self.node.attributes.get("dtype", "float")
        return moved.astype(np.float32) if is_float else moved


Feed = Sequence[InputRoute | None]  # for each of the model's inputs


def made_up_examples(stored: StoredSide, may_move_axes: bool) -> list[list[Array]]:
    """Returns inputs of the stored shapes: as they are, with the channels first, and with the time first."""
    arrays = []
    for node in stored.graph.inputs:
        declared = node.attributes.get("shape")
        if not declared:
            return []
        open_length = _LENGTH_BY_RANK.get(len(declared), _DEFAULT_LENGTH)
        shape = (_BATCH, *(open_length if size is None else size for size in declared[1:]))
        if math.prod(shape) > 1 << 26 or min(shape) < 1:
            return []
        is_integer = _vocabulary(node, stored) is not None or "int" in node.attributes["dtype"].removeprefix("uint8")
        arrays.append(np.ones(shape, np.int64 if is_integer else np.float32))
    examples = [arrays]
    if may_move_axes:
        examples.append([np.moveaxis(each, -1, 1) if each.ndim > 2 else each for each in arrays])
        examples.append(
            [
                each.swapaxes(0, 1) if each.ndim == 3 or (each.dtype == np.int64 and each.ndim == 2) else each
                for each in arrays
            ]
        )
    return list({tuple(each.shape for each in example): example for example in examples}.values())


def feeds(example: Sequence[Array], stored: StoredSide) -> list[Feed]:
    """Returns the ways to give the model's inputs to the stored graph, those in the declared order first."""
    nodes = stored.graph.inputs
    options = [[[*_entries(array.shape, node, stored)] for node in nodes] for array in example]

    def extended(feed: list[InputRoute | None]) -> Iterator[Feed]:
        if len(feed) == len(example):
            yield feed
            return
        taken = {entry.node for entry in feed if entry}
        free = [entry for entries in options[len(feed)] for entry in entries if entry.node not in taken]
        for entry in [*free, *([None] if not free or len(example) > len(nodes) else [])]:
            yield from extended([*feed, entry])

    found = [feed for feed in itertools.islice(extended([]), MOST_FEEDS) if any(feed)]
    return sorted(found, key=lambda feed: list(feed).count(None))


def past_the_rescaling(feed: Feed, stored: StoredSide) -> Feed | None:
    """Returns the feed for a model that leaves a leading rescaling to its loader."""

    def moved_on(entry: InputRoute) -> InputRoute:
        node = entry.node
        while len(users := stored.graph.consumers[node]) == 1 and users[0].op in _RESCALING:
            if stored.upstream[users[0]] or stored.data_operands(users[0]) != [node]:
                break
            node = users[0]
        return entry._replace(node=node)

    moved = [entry and moved_on(entry) for entry in feed]
    return moved if moved != list(feed) else None


def _entries(shape: Shape, node: Node, stored: StoredSide) -> Iterator[InputRoute]:
    declared = node.attributes.get("shape")
    vocabulary = _vocabulary(node, stored)
    by_order: dict[object, InputRoute] = {}  # moving an axis of length 1 changes nothing
    for axes in agreement.usual_axes(len(shape)):
        moved = tuple(shape[axis] for axis in axes)
        by_order.setdefault(
            (moved, tuple(axis for axis in axes if shape[axis] > 1)), InputRoute(node, axes, moved, vocabulary)
        )
    entries = list(by_order.values())
    if not declared:  # early versions of TensorFlow write () for an unknown shape
        yield from entries
        return
    of_its_rank = [each for each in entries if len(each.shape) == len(declared)]
    fitting = [
        each for each in of_its_rank if all(size in (None, own) for size, own in zip(declared[1:], each.shape[1:]))
    ]
    if fitting:
        yield from [each for each in fitting if len(shape) > 2 or each.axes[:1] == (0,) or vocabulary] or fitting
    elif None not in declared[1:] and math.prod(declared[1:]) == math.prod(shape[1:]):  # one side takes it flat
        reshaped = [each._replace(shape=(shape[0], *declared[1:])) for each in entries[:2] if each.axes[0] == 0]
        yield from reshaped if len(agreement.squeezed(shape[1:])) > 2 else reshaped[:1]
    else:  # of another length or resolution
        yield from (each for each in of_its_rank if vocabulary or (len(shape) > 2 and each.shape[-1] == declared[-1]))


def _vocabulary(node: Node, stored: StoredSide) -> int | None:
    consumers = stored.graph.consumers
    reached = inputs_first([node], lambda each: [] if stored.upstream[each] or each.op == "shape" else consumers[each])
    tables = [each for each in reached if each.op == "embedding" and each.inputs[0] in reached]
    return min(
        (stored.shapes[key][0] for each in tables for key in stored.keys_in(stored.upstream[each])), default=None
    )


def inputs(example: Sequence[Array], feed: Feed, loudness: float = 1.0, padded: bool = False) -> list[Array]:
    """Returns random inputs, since users pass zeros. Integers that are no ids may be lengths or masks, and stay."""
    random = np.random.default_rng(0)
    probes = []
    for array, entry in zip(example, feed):
        if entry and entry.vocabulary:
            probe = random.integers(min(1, entry.vocabulary - 1), entry.vocabulary, array.shape).astype(array.dtype)
        elif array.dtype == np.uint8:
            probe = random.integers(0, 256, array.shape, np.uint8)
        elif entry and array.dtype.kind == "f":
            probe = random.standard_normal(array.shape, np.float32) * np.float32(loudness)
            probe = np.abs(probe) if array.size > 64 and 0 < array.min() < array.max() else probe
        else:
            probe = array
        if padded and entry and probe is not array and probe.ndim > 1:
            sequences = probe.transpose(entry.axes)
            sequences[-1, (sequences.shape[1] + 1) // 2 :] = 0
        probes.append(probe)
    return probes


class StandIns:
    """Random weights. Real ones have zero biases, equal norms and dead units, which make wrong pairings agree."""

    def __init__(self, stored: StoredSide, is_never_negative: set[str]) -> None:
        self._stored = stored
        self._is_never_negative = is_never_negative

    def __call__(self, key: str) -> Array:
        shape = self._stored.shapes[key]
        uniform = np.random.default_rng(zlib.crc32(key.encode(errors="replace"))).random(shape, np.float32)
        if key in self._is_never_negative or key not in self._stored.bits:
            return np.asarray(uniform + np.float32(0.5))
        user = self._stored.first_user.get(key)
        if user and user.op == "embedding":
            fan_in = 1
        elif user and user.op == "depthwise_convolution" and len(shape) > 2:
            fan_in = math.prod(shape[:-2])
        else:
            fan_in = math.prod(shape[:-1]) if len(agreement.squeezed(shape)) > 1 else 9
        return np.asarray((uniform - np.float32(0.5)) * np.float32(math.sqrt(12 / max(fan_in, 1))))
