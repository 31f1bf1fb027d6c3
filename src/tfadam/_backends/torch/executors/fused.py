"""The default on accelerators: torch's fused Adam kernel, fed our coefficients. It agrees with the rule to rounding."""

from typing import NamedTuple

import torch
from torch import Tensor

from tfadam._backends.torch import arithmetic, compat, pieces
from tfadam._backends.torch.executors import operations
from tfadam._clock import Clock
from tfadam._rule import Coefficients, Decay, Number, Options, VariableState
from tfadam._settings import Settings

_TEMPORARY_BYTES = 250_000_000
_KNOWN_OPTIONS = ("average", "decay", "amsgrad", "clips_by_value", "scales_gradient")


class FusedBatch(NamedTuple):
    """Variables on one device, with one dtype, whose tensors each fill a block of memory in the same order."""

    states: list[VariableState[Tensor]]
    gradients: list[Tensor]

    def recipe(self) -> type["FusedBatch"]:
        return FusedBatch

    def sums_of_squares(self, settings: Settings) -> Tensor:
        return operations.sums_of_squares(self.gradients, settings)

    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None:
        first = self.states[0]
        options = settings.options()
        scalars = arithmetic.coefficients(settings, clock, first.m)
        if not _can_express(options, scalars):
            operations.DenseBatch(self.states, self.gradients).apply(settings, clock, scale)
        elif first.w.dtype != first.m.dtype:
            self._apply_to_widened_copies(options, scalars, scale)
        else:
            self._apply_in_place(options, scalars, scale)

    def _apply_in_place(self, options: Options, scalars: Coefficients, scale: Number) -> None:
        weights = [state.w for state in self.states]
        if options.decay in (Decay.BEFORE_STEP, Decay.IN_UPDATE):
            _decay(weights, scalars)
        if options.clips_by_value or isinstance(scale, Tensor):
            # `.grad` must stay as it is, so the clipped gradients are temporaries.
            for batch in pieces.batches(self.states, self.gradients, _TEMPORARY_BYTES // _temporaries(options)):
                _step(
                    [piece.state for piece in batch],
                    operations.clipped(options, scalars, batch, scale).members,
                    scalars,
                )
        else:
            _step(self.states, self.gradients, scalars, maximize=scale < 0)
        if options.decay == Decay.AFTER_STEP:
            _decay(weights, scalars)

    def _apply_to_widened_copies(self, options: Options, scalars: Coefficients, scale: Number) -> None:
        """Steps on float32 copies of the weights.

        The kernel takes one dtype, and 16-bit weights have float32 moments.
        """
        for batch in pieces.batches(self.states, self.gradients, _TEMPORARY_BYTES // (_temporaries(options) + 2)):
            _step_widened(batch, options, scalars, scale)


def _step_widened(batch: list[pieces.Piece], options: Options, scalars: Coefficients, scale: Number) -> None:
    states = [piece.state._replace(w=piece.state.w.float()) for piece in batch]
    gradients = operations.clipped(options, scalars, batch, scale).members
    unclipped = options._replace(clips_by_value=False, scales_gradient=False)
    FusedBatch(states, gradients)._apply_in_place(unclipped, scalars, scale=1.0)
    compat.foreach_copy_([piece.state.w for piece in batch], [state.w for state in states])


def _can_express(options: Options, scalars: Coefficients) -> bool:
    has_float64_tensor = isinstance(scalars.step_size, Tensor) and scalars.step_size.dtype == torch.float64
    return options.uses_only(_KNOWN_OPTIONS) and not has_float64_tensor


def _temporaries(options: Options) -> int:
    """Returns how many copies of a gradient clipping holds at once."""
    return 2 if options.clips_by_value else 1


def _step(
    states: list[VariableState[Tensor]], gradients: list[Tensor], scalars: Coefficients, maximize: bool = False
) -> None:
    compat.fused_adam_without_correction(
        states,
        gradients,
        step_size=scalars.step_size if isinstance(scalars.step_size, Tensor) else float(scalars.step_size),
        beta1=1 - float(scalars.one_minus_beta1),  # so that the kernel's own 1 - beta is the variant's
        beta2=1 - float(scalars.one_minus_beta2),
        epsilon=float(scalars.epsilon),
        maximize=maximize,
    )


def _decay(weights: list[Tensor], scalars: Coefficients) -> None:
    """Subtracts a share of the weights. The kernel's own factor, 1 - share, loses a small share's digits in float32."""
    share = scalars.weight_decay * scalars.decay_scale
    if isinstance(share, Tensor):
        compat.foreach_addcmul_(weights, weights, [share] * len(weights), value=-1)
    else:
        compat.foreach_add_(weights, weights, alpha=-float(share))
