"""One step over all groups, and what is kept from one step to the next."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from tfadam import _interrupts
from tfadam._backends.torch import dispatch, norms
from tfadam._backends.torch.norms import GroupUpdate
from tfadam._interrupts import NativeCall
from tfadam.torch import _checks, _clocks
from tfadam.torch._gather import Gatherer
from tfadam.torch._groups import Group
from tfadam.torch._moments import ParameterState


class Stepper:
    def __init__(self) -> None:
        self._gatherers: dict[int, Gatherer] = defaultdict(Gatherer)
        self.has_checked_lazy = False

    def gather(self, groups: Sequence[Group], state: Mapping[Tensor, ParameterState]) -> list[GroupUpdate]:
        """It checks everything and makes the missing moments, but updates nothing."""
        return [self._gatherers[index].gather(group, groups, state) for index, group in enumerate(groups)]

    def update(
        self, groups: Sequence[Group], updates: Sequence[GroupUpdate], finish: Callable[[], None] | None = None
    ) -> None:
        """Moves the weights and the clocks, and then calls `finish`. On the CPU kernel, no signal comes between."""
        all_scales = norms.scales(updates)
        if not self.has_checked_lazy:
            self.has_checked_lazy = _checks.check_lazy_has_work(updates)
        for update in updates:
            torch.autograd.graph.increment_version(update.params)  # kernels write behind autograd's back
        if finish is None and (calls := _native_calls(groups, updates, all_scales)):
            _interrupts.at_once(calls)
            return

        def in_python() -> None:
            for group, update, scales in zip(groups, updates, all_scales):
                clock = _clocks.for_step(group, update.settings)
                dispatch.apply(update.tasks, update.settings, clock, scales)
                _clocks.advance(group, clock, update.settings)
            if finish is not None:
                finish()

        dispatch.run_whole(in_python, [task for update in updates for task in update.tasks])


def _native_calls(
    groups: Sequence[Group], updates: Sequence[GroupUpdate], all_scales: Sequence[Tensor | None]
) -> list[NativeCall] | None:
    """Returns the whole step, its counting included, unless some part needs Python."""
    calls = []
    for group, update, scales in zip(groups, updates, all_scales):
        clock = _clocks.for_step(group, update.settings)
        own = (
            None
            if isinstance(group["step"], Tensor)
            else dispatch.native_calls(update.tasks, update.settings, clock, scales)
        )
        if own is None:
            return None
        step, beta1_power, beta2_power = clock.advanced(update.settings)
        calls += own
        calls.append(
            functools.partial(group.update, step=step, beta1_power=float(beta1_power), beta2_power=float(beta2_power))
        )
    return calls
