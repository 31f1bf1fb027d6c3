"""How the written model takes its inputs and gives its outputs."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tfadam._model import Node, Wiring, ops
from tfadam._source import fused, tensors
from tfadam._source.tensors import Order, Tensor
from tfadam._source.text.literals import Code, invocation
from tfadam._source.text.names import identifier
from tfadam._state import Shape
from tfadam._support.graphs import inputs_first

_DEFAULT_NAME = re.compile(r"(input|input_layer|keras_tensor|.*_input)(_\d+)?")
_WINDOWS = (ops.Convolution, ops.TransposedConvolution, ops.Pooling, ops.Resize, fused.Separable)
_EXAMPLE_BATCH = 2
_LENGTHS = tuple(2**power for power in range(4, 15))  # to try for an axis that the run left open
_ANY_LENGTH = range(1, 1025)  # for a model that flattens it
_MOST_PLACES = 1 << 18  # along all open axes together


class ModelInput(NamedTuple):
    name: str
    kind: str  # such as "images"
    type: ops.TensorType
    order: Order | None

    @property
    def shape(self) -> ops.Sizes:
        return Tensor(Code(), self.type, self.order).shape

    @property
    def open_axes(self) -> tuple[str, ...]:
        """A word for each axis after the batch, in case its length is open."""
        words = {
            "images": ("channels", "height", "width"),
            "volumes": ("channels", "depth", "height", "width"),
            "videos": ("time", "channels", "height", "width"),
            "ids": ("time",),
            "sequences": ("time",),
        }
        return words.get(self.kind, ())


def has_channels_first(wiring: Wiring) -> bool:
    """Whether Keras had them so already."""
    return any(node.op.name == "move_axis" for node in wiring.nodes)


def model_input(node: Node, wiring: Wiring) -> ModelInput:
    rank = node.type.rank
    first_users = _first_users(node, wiring)
    order = None if rank is None else tensors.as_stored(rank)
    if any(isinstance(each.op, ops.Embedding) for each in first_users):
        kind = "ids"
    elif any(each.op.name == "merge_time" for each in first_users) and rank != 5:
        kind = "sequences"
    elif rank in (4, 5):
        is_a_video = any(each.op.name == "merge_time" for each in first_users)
        kind = "images" if rank == 4 else "videos" if is_a_video else "volumes"
        # If only a flatten follows and all lengths are equal, numbers could not tell where the channels are.
        can_be_told = len(set(node.type.sizes(rank)[1:])) > 1 or any(isinstance(x.op, _WINDOWS) for x in first_users)
        if (is_a_video or can_be_told) and not has_channels_first(wiring):
            order = tensors.CHANNELS_AFTER_TIME if is_a_video else tensors.channels_first(rank)
    else:
        kind = "mask" if node.type.dtype == "bool" else "sequences" if rank == 3 else "features"
    name = (
        kind
        if _DEFAULT_NAME.fullmatch(node.name) and not _is_chosen(node.name)
        else identifier(node.name, kind).lower()
    )
    return ModelInput(name, kind, node.type, order)


def _is_chosen(name: str) -> bool:
    """A Sequential names its input after its first layer, but a name such as "title_input" is the user's."""
    return name.endswith("_input") and not re.match(
        r"dense|conv|lstm|gru|simple_rnn|embedding|flatten|bidirectional|sequential|rescaling|.*normalization|reshape",
        name,
    )


def _first_users(node: Node, wiring: Wiring) -> list[Node]:
    """Returns the nodes that the input reaches before a layer has mixed its numbers, and those layers."""

    def onwards(each: Node) -> list[Node]:
        mixes = isinstance(each.op, (*_WINDOWS, ops.Dense, ops.Embedding)) or each.op.name == "merge_time"
        return [] if mixes or each.type.rank != node.type.rank else wiring.consumers[each]

    return inputs_first([node], onwards)


def order_of_output(node: Node, tensor: Tensor, wiring: Wiring) -> Order | None:
    rank = tensor.type.rank
    if rank not in (4, 5) or has_channels_first(wiring) or isinstance(node.op, ops.Item):  # an attention's scores
        return None
    return tensor.order if tensor.order == tensors.CHANNELS_AFTER_TIME else tensors.channels_first(rank)


def example(inputs: Sequence[ModelInput], nodes: Sequence[Node], wiring: Wiring) -> Code | None:
    """Returns an input for the checks, or None if no shape is found that the stored layers take."""
    usual = _LENGTHS[1:] if any(each.type.rank in (4, 5) for each in inputs) else _LENGTHS
    widths = [node.layer.weights["kernel"].shape[0] for node in wiring.nodes if isinstance(node.op, ops.Dense)]
    open_axes = max((node.type.shape or (None, None))[1:].count(None) for node in nodes)
    lengths = [each for each in (*usual, *widths[:1], *_ANY_LENGTH) if each**open_axes <= _MOST_PLACES]
    length = next((each for each in lengths if _fits(each, nodes, wiring)), None)
    if length is None:
        return None
    made = []
    for each in inputs:
        shape = _filled(None if each.order is None else each.shape, length)
        if each.kind == "ids" or not each.type.is_float:
            dtype = {"bool": "torch.bool", "uint8": "torch.uint8"}.get(each.type.dtype, "torch.long")
            made.append(invocation("torch.ones", *shape, dtype=Code(dtype)))
        else:
            made.append(invocation("torch.zeros", *shape))
    return made[0] if len(made) == 1 else Code(f"({', '.join(made)})")


def _filled(shape: ops.Sizes | None, length: int) -> Shape:
    return tuple(size or (length if axis else _EXAMPLE_BATCH) for axis, size in enumerate(shape or (None, None)))


def _fits(length: int, inputs: Sequence[Node], stored: Wiring) -> bool:
    """Whether something is left of this length after every window, and each dense layer gets its width."""
    if all(each.type.shape and None not in each.type.shape[1:] for each in inputs):
        return True
    types = {each: ops.TensorType(_filled(each.type.shape, length), each.type.dtype) for each in inputs}
    for node in (each for each in stored.nodes if each not in types):
        named = {role: ops.TensorType(weight.shape) for role, weight in node.layer.weights.items()}
        given = [types[each] for each in node.inputs]
        if node.op == ops.Dense() and (given[0].shape or (None,))[-1] not in (None, named["kernel"].sizes(2)[0]):
            return False
        types[node] = node.op.output_type(given, named)
        if any(size is not None and size < 1 for size in types[node].shape or ()):
            return False
    return True
