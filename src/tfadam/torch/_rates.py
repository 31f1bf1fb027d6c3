"""A function as `lr`. Loggers read `group["lr"]`, so that holds the next step's number, and the function is here."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tfadam._settings import Schedule, Settings
from tfadam.torch import _clocks
from tfadam.torch._groups import Group


@dataclass
class _Scheduled:
    group: Group
    schedule: Schedule
    shown: float | Tensor

    def rate(self) -> float:
        rate = Settings(learning_rate=self.schedule).at(_clocks.of(self.group).stored().step).learning_rate
        return rate if isinstance(rate, float) else float(rate)  # a float64 stays one

    def show(self) -> None:
        if isinstance(self.shown, Tensor):
            self.shown.fill_(self.rate())
        else:
            self.shown = self.rate()
            self.group["lr"] = self.shown

    def is_in_charge(self) -> bool:
        """Returns whether nothing else has set the rate.

        Wrappers copy groups to and fro, and so may write the schedule's own number.
        """
        lr = self.group["lr"]
        return lr is self.shown or bool(lr == self.shown or lr == self.rate())


class Schedules:
    def __init__(self) -> None:
        self._by_group: dict[int, _Scheduled] = {}

    def of(self, group: Group) -> Schedule | None:
        if callable(group["lr"]):
            return group["lr"]
        scheduled = self._by_group.get(id(group))
        return scheduled.schedule if scheduled and scheduled.is_in_charge() else None

    def with_functions(self, groups: Sequence[Group]) -> list[Group]:
        """Returns the groups as the user gave them. Those with a schedule are copies."""
        return [group | {"lr": schedule} if (schedule := self.of(group)) else group for group in groups]

    def show_next(self, groups: Sequence[Group]) -> None:
        """Puts the next step's rate in each group that has a schedule."""
        for group in groups:
            if callable(group["lr"]):
                self._by_group[id(group)] = _Scheduled(group, schedule=group["lr"], shown=0.0)
                group["lr"] = 0.0
            scheduled = self._by_group.get(id(group))
            if scheduled and (group["lr"] is scheduled.shown or group["lr"] == scheduled.shown):
                with contextlib.suppress(Exception):  # a schedule may end with the run; a further step would raise
                    scheduled.show()

    def follow_into_tensors(self, groups: Sequence[Group]) -> None:
        for group in groups:
            if scheduled := self._by_group.get(id(group)):
                scheduled.shown = group["lr"]

    def in_charge_of(self, group: Group) -> Schedule | None:
        """Returns the group's function, before a step. It raises if something else has claimed the rate."""
        scheduled = self._by_group.get(id(group))
        if scheduled is None:
            return None
        if "initial_lr" in group or not scheduled.is_in_charge():  # ReduceLROnPlateau shows only once it writes
            raise ValueError(
                "lr is a function of the step, and a scheduler sets it too, or a number was written to the group. "
                "Where a scheduler is required, use tfadam.torch.scheduler(optimizer). Or pass a number as lr. "
                "Nothing was changed."
            )
        return scheduled.schedule

    def before_step(self, groups: Sequence[Group]) -> None:
        for group in groups:
            if callable(group["lr"]):
                self.show_next([group])
            if self._by_group and self.in_charge_of(group):
                self._by_group[id(group)].show()

    def after_step(self, groups: Sequence[Group]) -> None:
        if self._by_group:
            self.show_next(groups)
