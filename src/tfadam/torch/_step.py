"""One step over all groups, and what is kept from one step to the next."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tfadam._backends.torch import dispatch, norms
from tfadam._backends.torch.norms import GroupUpdate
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

    def update(self, groups: Sequence[Group], updates: Sequence[GroupUpdate]) -> None:
        all_scales = norms.scales(updates)
        if not self.has_checked_lazy:
            self.has_checked_lazy = _checks.check_lazy_has_work(updates)
        for group, update, scales in zip(groups, updates, all_scales):
            clock = _clocks.for_step(group, update.settings)
            dispatch.apply(update.tasks, update.settings, clock, scales)
            _clocks.advance(group, clock, update.settings)
            torch.autograd.graph.increment_version(update.params)  # kernels write behind autograd's back
