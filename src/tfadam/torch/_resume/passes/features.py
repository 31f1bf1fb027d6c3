"""Where a model flattens or unflattens an image. TensorFlow has the channels last, and torch has them first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from torch import Tensor

from tfadam._model.weights.layouts import positions_when_channels_first
from tfadam._state import Array

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as", "ravel"}
_PERMUTATIONS = {"permute", "transpose", "t", "movedim", "moveaxis", "swapaxes", "swapdims", "__get__"}
_PROJECTIONS = {
    "linear",
    "matmul",
    "__matmul__",
    "mm",
    "addmm",
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
    "lstm_cell",
    "gru_cell",
}
_CONCATENATIONS = {"cat", "concat", "concatenate", "hstack"}


@dataclass
class FeatureOrders:
    """The position in torch of each of TensorFlow's features, by parameter."""

    of_inputs: dict[str, Array] = field(default_factory=dict)
    of_outputs: dict[str, Array] = field(default_factory=dict)
    unknown: set[str] = field(default_factory=set)
    unknown_outputs: set[str] = field(default_factory=set)
    shuffled_widths: set[int] = field(default_factory=set)  # the numbers of channels that a pixel shuffle takes
    unshuffled_widths: set[int] = field(default_factory=set)  # and those that its inverse gives


class Image(NamedTuple):
    channel_axis: int | None  # None for an input that may have them first or last


class Flattened(NamedTuple):
    """An image's features along the last axis."""

    positions: Array | None  # None if the channels were merged from the middle


class Projected(NamedTuple):
    """The output of a dense layer, perhaps normalised."""

    params: tuple[str, ...]


class Unflattened(NamedTuple):
    """The output of a dense layer, split into channels and then places."""

    params: tuple[str, ...]
    positions: Array


Form: TypeAlias = Image | Flattened | Projected | Unflattened | None


def of_input(tensor: Tensor) -> Form:
    """Returns the form of an input. Only a colour image shows by its shape where its channels are."""
    if tensor.ndim < 4 or 1 in (tensor.shape[1], tensor.shape[-1]) or tensor.shape[-1] == 3 != tensor.shape[1]:
        return None
    return Image(channel_axis=1 if tensor.shape[1] == 3 != tensor.shape[-1] else None)


def after(
    operation: str, inputs: Sequence[tuple[Tensor, Form]], params: Sequence[str], output: Tensor, orders: FeatureOrders
) -> Form:
    """Returns the form of an operation's output. It notes in `orders` which parameters meet reordered features."""
    tensor, form = next(((tensor, form) for tensor, form in inputs if form is not None), inputs[0])
    if operation.startswith("conv") and operation[-1] == "d":
        if isinstance(form, Unflattened):
            orders.of_outputs |= dict.fromkeys(form.params, form.positions)
        return Image(channel_axis=max(output.ndim - int(operation[-2]) - 1, 0))
    if operation == "pixel_shuffle" and output.shape[-3] > 1:
        orders.shuffled_widths.add(tensor.shape[-3])
    if operation == "pixel_unshuffle" and tensor.shape[-3] > 1:
        orders.unshuffled_widths.add(output.shape[-3])
    if operation in _CONCATENATIONS and any(isinstance(each, Flattened) for _, each in inputs):
        return _joined(inputs, output)
    if isinstance(form, Flattened) and params:
        if form.positions is None:
            orders.unknown.update(params)
        else:
            orders.of_inputs |= dict.fromkeys(params, form.positions)
    if operation in _PROJECTIONS:
        return Projected(tuple(params)) if params else None
    if isinstance(form, Image) and form.channel_axis is None:
        if operation in _RESHAPES and output.ndim == 2:
            return Flattened(None)
        return form if output.ndim == tensor.ndim and operation not in _PERMUTATIONS else None
    if isinstance(form, Image) and form.channel_axis is not None:
        return _image_after(operation, tensor, form.channel_axis, output)
    if isinstance(form, Unflattened):
        return form if output.ndim == tensor.ndim and operation not in _PERMUTATIONS else None
    if isinstance(form, Projected) and operation in _RESHAPES and _splits_into_channels(tensor, output):
        return Unflattened(form.params, positions_when_channels_first(output.shape[1], math.prod(output.shape[2:])))
    if output.shape[-1:] != tensor.shape[-1:]:
        return None
    return Projected((*form.params, *params)) if isinstance(form, Projected) else form


def _splits_into_channels(features: Tensor, output: Tensor) -> bool:
    return (
        features.ndim == 2
        and output.ndim > 2
        and len(output) == len(features)
        and 1 < output.shape[1] < features.shape[1]
    )


def _image_after(operation: str, image: Tensor, axis: int, output: Tensor) -> Form:
    channels = image.shape[axis]
    if operation in _PERMUTATIONS:  # a view, in which the axis keeps its size and its stride
        moved = [
            each
            for each in range(output.ndim)
            if (output.shape[each], output.stride(each)) == (channels, image.stride(axis))
        ]
        return Image(moved[-1]) if moved else None
    if operation not in _RESHAPES:
        keeps_axis = output.ndim == image.ndim or (
            output.ndim > axis + 1 and output.shape[: axis + 1] == image.shape[: axis + 1]
        )
        return Image(axis) if keeps_axis else None

    before = math.prod(image.shape[:axis])
    places = math.prod(image.shape[axis + 1 :])
    for each in range(output.ndim):
        if math.prod(output.shape[:each]) == before and output.shape[each] == channels:
            return Image(each)
    if places == 1 or channels == 1 or output.ndim == 0:
        return None  # the channels are last, as in TensorFlow
    if output.shape[-1] == channels * places:
        return Flattened(positions_when_channels_first(channels, places))
    return Flattened(None) if output.shape[-1] > channels * places else None


def _joined(inputs: Sequence[tuple[Tensor, Form]], output: Tensor) -> Form:
    if sum(tensor.shape[-1] for tensor, _ in inputs) != output.shape[-1]:  # along the batch
        return inputs[0][1]
    parts: list[Array] = []
    for tensor, form in inputs:
        positions = form.positions if isinstance(form, Flattened) else np.arange(tensor.shape[-1])
        if positions is None:
            return Flattened(None)
        parts.append(sum(map(len, parts)) + positions)
    return Flattened(np.concatenate(parts))
