"""The exact path: the rule in tensor operations, for any device and any kind of tensor."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tfadam import _rule
from tfadam._backends.torch import arithmetic, compat, pieces
from tfadam._backends.torch.arithmetic import LIST_OPS, TensorList
from tfadam._clock import Clock
from tfadam._gradients import sparse_order
from tfadam._rule import Coefficients, Number, Options, VariableState
from tfadam._settings import Settings
from tfadam._support.cuts import cuts

_BATCH_BYTES = 16 << 20  # the rule holds about ten temporaries of this size at once


class DenseBatch(NamedTuple):
    """Variables on one device, with one dtype."""

    states: list[VariableState[Tensor]]
    gradients: list[Tensor]

    def sums_of_squares(self, settings: Settings) -> Tensor:
        return sums_of_squares(self.gradients, settings)

    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None:
        moment = self.states[0].m
        options = settings.options()
        scalars = arithmetic.coefficients(settings, clock, moment)
        with arithmetic.flushing_subnormals(moment.device):
            for batch in pieces.batches(self.states, self.gradients, _BATCH_BYTES):
                _update(options, scalars, [piece.state for piece in batch], clipped(options, scalars, batch, scale))


def clipped(options: Options, scalars: Coefficients, batch: Sequence[pieces.Piece], scale: Number) -> TensorList:
    """Returns the gradients in the dtype of the moments.

    `scale` is one number, or a vector with one for each variable.
    """
    moment = batch[0].state.m
    if isinstance(scale, Tensor):
        scale = scale.to(moment)
        if scale.ndim:
            scale = TensorList(scale[piece.position] for piece in batch)
    gradients = TensorList(piece.gradient.to(moment.dtype) for piece in batch)
    return _rule.clip(options, scalars, LIST_OPS, gradients, scale)


def _update(
    options: Options, scalars: Coefficients, states: Sequence[VariableState[Tensor]], g: TensorList | None
) -> None:
    columns = VariableState(*map(TensorList, zip(*(state.tensors() for state in states))))
    widened = columns._replace(w=TensorList(state.w.to(state.m.dtype) for state in states))
    for column, updated in zip(columns.tensors(), _rule.update(options, scalars, LIST_OPS, widened, g).tensors()):
        compat.foreach_copy_(column.members, updated.members)


class SparseSlices(NamedTuple):
    """One variable, and slices of its gradient."""

    state: VariableState[Tensor]
    values: Tensor
    indices: Tensor  # of shape (sparse axes, slices): the sparse axes are the variable's leading ones

    def sums_of_squares(self, settings: Settings) -> Tensor:
        return sums_of_squares([self.values], settings)

    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None:
        moment = self.state.m
        scalars = arithmetic.coefficients(settings, clock, moment, sparse=True)
        with arithmetic.flushing_subnormals(moment.device):
            (slices,) = clipped(settings.options(), scalars, [pieces.Piece(0, self.state, self.values)], scale).members
            table = _TensorRows(self.state, tuple(self.indices), self._row_totals(slices), scalars)
            sparse_order.update_table(table, settings)

    def _row_totals(self, slices: Tensor) -> Tensor:
        """Returns, for each slice, the sum of all in its row.

        Duplicates write equal results; dropping them needs a sync.
        """
        rows = self.indices[0]
        for size, index in zip(self.state.m.shape[1:], self.indices[1:]):
            rows = rows * size + index
        places = torch.searchsorted(rows.sort().values, rows.contiguous())
        return torch.zeros_like(slices).index_put_((places,), slices, accumulate=True)[places]


class _TensorRows(NamedTuple):
    state: VariableState[Tensor]
    row_index: tuple[Tensor, ...]
    gradients: Tensor
    scalars: Coefficients

    def updated_rows(self, options: Options) -> VariableState[Tensor]:
        rows = self.state.map(lambda tensor: tensor[self.row_index])
        for batch in pieces.batches([rows], [self.gradients], _BATCH_BYTES):
            gradients = TensorList(piece.gradient for piece in batch)
            _update(options, self.scalars, [piece.state for piece in batch], gradients)
        return rows

    def update_as_absent(self, options: Options) -> None:
        for index in cuts(self.state.m.shape, _BATCH_BYTES // self.state.m.element_size()):
            _update(options, self.scalars, [pieces.part(self.state, index)], None)

    def write_rows(self, rows: VariableState[Tensor]) -> None:
        for tensor, values in zip(self.state.tensors(), rows.tensors()):
            tensor[self.row_index] = values


def sums_of_squares(gradients: list[Tensor], settings: Settings) -> Tensor:
    """Returns the sum of squares of each gradient, after clipvalue."""
    first = gradients[0]
    if not first.is_cpu and settings.clipvalue is None:
        # In float32, since a float64 norm would copy each gradient.
        norms = compat.foreach_norm(gradients, 2, dtype=torch.promote_types(first.dtype, torch.float32))
        return torch.stack(norms).square()
    return torch.stack([_sum_of_squares_in_pieces(gradient, settings) for gradient in gradients])


def _sum_of_squares_in_pieces(gradient: Tensor, settings: Settings) -> Tensor:
    dtype = torch.float64 if gradient.is_cpu else torch.promote_types(gradient.dtype, torch.float32)
    norms = []
    for index in cuts(gradient.shape, _BATCH_BYTES // dtype.itemsize):
        piece = gradient[index]
        if settings.clipvalue is not None:
            piece = piece.clamp(-settings.clipvalue, settings.clipvalue)
        norms.append(torch.linalg.vector_norm(piece, dtype=dtype))
    return torch.stack(norms).square().sum()
