"""The batches on which the port itself is run: of a size that we choose, small where the model allows, and padded."""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfadam._model import Node, ops
from tfadam._resume.compare import probes
from tfadam._resume.compare.feeds import InputRoute
from tfadam._resume.pairing.result import Correspondence
from tfadam._state import Array, Shape

_SHORTEST = 8  # of an axis of time or space
_SMALLEST_MAP = 3  # that a network's strides leave of such an axis


class Template(NamedTuple):
    """Inputs of the sizes to run on."""

    arrays: list[Array]
    is_shrunk: bool


class Padding(enum.Enum):
    BEHIND = "that end in zeros"
    IN_FRONT = "that begin with zeros"
    BETWEEN = "with zeros between their steps"

    def places(self, length: int) -> range:
        if self is Padding.BETWEEN:
            return range(length // 2, min(length // 2 + 1, length - 1))
        count = min(max(length // 4, 1), length - 1)
        return range(count) if self is Padding.IN_FRONT else range(length - count, length)


def templates(found: Correspondence) -> Iterator[Template]:
    """Yields the cheapest first. A port may be written for one length, or even for one size of batch."""
    example = found.side.forward.example
    batched = _with_a_batch_of(_batch_size(found), found)
    shrunk = _shrunk(batched, found)
    if _shapes(shrunk) != _shapes(batched):
        yield Template(shrunk, is_shrunk=True)
    yield Template(batched, is_shrunk=False)
    if _shapes(example) != _shapes(batched):
        yield Template(example, is_shrunk=False)


def _shapes(arrays: Sequence[Array]) -> list[Shape]:
    return [each.shape for each in arrays]


def _batch_size(found: Correspondence) -> int:
    nodes = found.stored.graph.in_training.nodes
    declared = (found.stored.graph.inputs[0].type.shape or (None,))[0]
    if declared and any(isinstance(node.op, ops.Recurrent) and node.op.stateful for node in nodes):
        return declared
    # Over two numbers, a norm gives 1 and -1 whatever they are.
    has_few_numbers = any(
        isinstance(node.op, ops.MovingStatistic) or (isinstance(node.op, ops.BatchNorm) and _has_few_places(node))
        for node in nodes
    )
    return 4 if has_few_numbers else 2


def _has_few_places(node: Node) -> bool:
    shape = node.type.shape or ()
    return len(shape) < 4 or set(shape[1:-1]) == {1}


def _with_a_batch_of(size: int, found: Correspondence) -> list[Array]:
    example = found.side.forward.example
    axes = [route.axes[0] if route and route.axes else 0 for route in found.feed]
    given = next(
        (array.shape[axis] for array, axis, route in zip(example, axes, found.feed) if route and array.ndim), 0
    )
    return [
        array.take(range(size), axis, mode="wrap") if array.ndim and array.shape[axis] == given else array
        for array, axis in zip(example, axes)
    ]


def _shrunk(arrays: Sequence[Array], found: Correspondence) -> list[Array]:
    """Cuts each long axis of time or space, by a multiple of all strides, so that SAME pads as it did."""
    strides: dict[Node, int] = {}
    for node in found.stored.graph.nodes:
        own = max(node.op.strides) if isinstance(node.op, (ops.Convolution, ops.Pooling)) else 1
        strides[node] = own * max((strides[each] for each in node.operands), default=1)
    stride = max(strides.values())
    least = stride * max(_SMALLEST_MAP, _SHORTEST // stride)
    sequences = probes.sequence_shape(arrays, found.feed)
    shrunk = []
    for array, route in zip(arrays, found.feed):
        index = [slice(None)] * array.ndim
        for axis in _axes_of_time_and_space(array, route, sequences):
            index[axis] = slice(least + array.shape[axis] % stride)
        shrunk.append(array[tuple(index)])
    return shrunk


def _axes_of_time_and_space(array: Array, route: InputRoute | None, sequences: Shape) -> Sequence[int]:
    if probes.is_a_mask(array, sequences) and not (route and route.vocabulary):
        return [1]
    if route is None or route.sample_shape is not None:
        return []
    return route.axes[1:] if route.vocabulary else route.axes[1:-1]


def has_sequences(found: Correspondence) -> bool:
    """Whether zeros in an input may mean padding to either side."""
    takes_ids = any(route and route.vocabulary for route in found.feed)
    may_mask = any(
        isinstance(node.op, ops.Recurrent) or node.op.name in ("any", "where") for node in found.stored.graph.nodes
    )
    length = probes.sequence_shape(found.side.forward.example, found.feed)[1:]
    return (takes_ids or may_mask) and length > (1,)


def random_inputs(template: Template, found: Correspondence, seed: int, padding: Sequence[Padding] = ()) -> list[Array]:
    inputs = [each.copy() for each in probes.inputs(template.arrays, found.feed, seed=seed)]
    for array, route in zip(inputs, found.feed):
        if route and route.vocabulary and array.ndim:  # a gradient may treat repeated ids in its own way
            by_sample = array.transpose(route.axes)
            by_sample[-1:].flat[::2] = by_sample[:1].flat[::2]
    if padding:
        _pad_the_last_sample(inputs, found, padding)
    return inputs


def _pad_the_last_sample(inputs: Sequence[Array], found: Correspondence, padding: Sequence[Padding]) -> None:
    def places(length: int) -> list[int]:
        return sorted({place for each in padding for place in each.places(length)})[: length - 1]

    sequences = probes.sequence_shape(inputs, found.feed)
    for array, route in zip(inputs, found.feed):
        if route:
            by_sample = array.transpose(route.axes)
            is_a_sequence = array.ndim >= (2 if route.vocabulary else 3) and route.sample_shape is None
            if is_a_sequence or probes.is_a_mask(by_sample, sequences):
                by_sample[-1, places(by_sample.shape[1])] = _padding_value(route, found)
        elif probes.are_lengths(array, sequences):
            array[-1] -= len(places(sequences[1]))
        elif probes.is_a_mask(array, sequences):
            array[-1, places(sequences[1])] = not array[0, 0]


def _padding_value(route: InputRoute, found: Correspondence) -> float:
    """Returns zero, unless a `Masking` layer has another number."""
    comparisons = [node for node in found.stored.consumers[route.node] if node.op.name == "not_equal"]
    constants = [each.op.value for node in comparisons for each in node.inputs if isinstance(each.op, ops.Constant)]
    return next((float(each) for each in constants if each.ndim == 0), 0.0)
