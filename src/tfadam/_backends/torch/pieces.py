"""Cutting variables into batches of bounded size, so that temporaries stay small whatever the model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from tfadam._backends.torch import tensors
from tfadam._rule import VariableState
from tfadam._support.cuts import cuts


class Piece(NamedTuple):
    """Views of a part of one variable, or all of it."""

    position: int  # of the variable, among those that were cut
    state: VariableState[Tensor]
    gradient: Tensor


def batches(
    states: Sequence[VariableState[Tensor]], gradients: Sequence[Tensor], most_bytes: int
) -> Iterator[list[Piece]]:
    """Yields lists of pieces. One temporary for every piece of a list takes at most `most_bytes` together."""
    most_elements = most_bytes // states[0].m.element_size()
    batch: list[Piece] = []
    elements = 0
    for position, (state, gradient) in enumerate(zip(states, gradients)):
        for piece in _cut(Piece(position, state, gradient), most_elements):
            if elements + piece.gradient.numel() > most_elements:
                yield batch
                batch = []
                elements = 0
            batch.append(piece)
            elements += piece.gradient.numel()
    yield batch


def _cut(whole: Piece, most_elements: int) -> Iterator[Piece]:
    """Cuts in the order of the weights' memory, since fused kernels refuse a piece that has gaps."""
    if whole.gradient.numel() <= most_elements:
        yield whole
        return
    axes = tensors.axes_in_memory_order(whole.state.w)
    state = whole.state.map(lambda tensor: tensor.permute(axes))
    gradient = whole.gradient.permute(axes)
    for index in cuts(gradient.shape, most_elements):
        yield Piece(whole.position, part(state, index), gradient[index])


def part(state: VariableState[Tensor], index: tuple[slice, ...]) -> VariableState[Tensor]:
    return state.map(lambda tensor: tensor[index])
