"""`scheduler`, for the training frameworks that insist on one."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from tfadam._backends.torch import compat
from tfadam.torch._optimizer import count_of, our_optimizer


class _OwnRate(compat.SchedulerWithoutState):
    """A scheduler that only reports. The optimizer applies its own rate or schedule, and keeps the count."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        # torch's constructor would claim the rate, and take a step.
        self.optimizer = optimizer
        self._adam = our_optimizer(optimizer)
        self.base_lrs = self.get_last_lr()

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        return count_of(self._adam) or 0

    def get_lr(self) -> list[float | Tensor]:
        return [
            group["lr"].clone() if isinstance(group["lr"], Tensor) else group["lr"] for group in self._adam.param_groups
        ]

    def step(self, epoch: int | None = None) -> None:
        if epoch is not None:
            raise ValueError("this scheduler follows the optimizer's own count. Call step() without an epoch.")

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Does nothing, since the optimizer's state dict brings the count."""


def scheduler(optimizer: torch.optim.Optimizer) -> LRScheduler:
    """Returns a scheduler that stands at the optimizer's step, and follows its own schedule or rate.

    Give it to Trainer or Lightning with what `resume` returns. Trainer's own would start the warm-up again.
    """
    return _OwnRate(optimizer)
