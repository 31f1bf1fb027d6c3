"""A function as `lr`. Loggers read `group["lr"]`, so that holds the next step's number, and the function is here."""

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from tfadam._settings import Schedule, Settings
from tfadam.torch._groups import Group


@dataclass
class _Scheduled:
    group: Group
    schedule: Schedule
    shown: float = 0.0

    def rate(self) -> float:
        rate = Settings(learning_rate=self.schedule).at(self.group["step"]).learning_rate
        return rate if isinstance(rate, float) else float(rate)  # a float64 stays one

    def show(self) -> None:
        self.shown = self.rate()
        self.group["lr"] = self.shown


class Schedules:
    def __init__(self) -> None:
        self._by_group: dict[int, _Scheduled] = {}

    def of(self, group: Group) -> Schedule | None:
        if callable(group["lr"]):
            return group["lr"]
        scheduled = self._by_group.get(id(group))
        return scheduled.schedule if scheduled and _is_still_in_charge(scheduled) else None

    def with_functions(self, groups: Sequence[Group]) -> list[Group]:
        """The groups as the user gave them. Those with a schedule are copies."""
        return [group | {"lr": schedule} if (schedule := self.of(group)) else group for group in groups]

    def show_next(self, groups: Sequence[Group]) -> None:
        """After a function was put in a group, or its clock has moved."""
        for group in groups:
            if callable(group["lr"]):
                self._by_group[id(group)] = _Scheduled(group, group["lr"])
                group["lr"] = 0.0
            scheduled = self._by_group.get(id(group))
            if scheduled and group["lr"] == scheduled.shown:
                with contextlib.suppress(Exception):  # a schedule may end with the run; a further step would raise
                    scheduled.show()

    def before_step(self, groups: Sequence[Group]) -> None:
        for group in groups:
            if callable(group["lr"]):
                self.show_next([group])
            scheduled = self._by_group.get(id(group))
            if scheduled is None:
                continue
            if "initial_lr" in group:
                raise ValueError(
                    "lr is a function of the step, and a scheduler sets it too. Keep one: drop the scheduler, or "
                    "pass a number as lr. Nothing was changed."
                )
            if _is_still_in_charge(scheduled):
                scheduled.show()
            else:
                del self._by_group[id(group)]
                warnings.warn(
                    f"lr was a function of the step, but was set to {group['lr']}, as by a scheduler. "
                    "That number replaces the function from now on.",
                    stacklevel=2,
                )


def _is_still_in_charge(scheduled: _Scheduled) -> bool:
    """Wrappers copy groups to and fro, and so may write the schedule's own number."""
    lr = scheduled.group["lr"]
    return bool(lr == scheduled.shown or lr == scheduled.rate())
