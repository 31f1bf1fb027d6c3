"""The clock of a parameter group.

It lives in the group. There it survives `load_state_dict`, which casts per-parameter state, and the distributed
wrappers, which know only groups and per-parameter state. `of` gives access to it in any of its forms.
"""

import math
import operator
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tfadam import _state
from tfadam._clock import Clock, as_power_of
from tfadam._rule import Number
from tfadam._settings import Settings
from tfadam._state import AdamState
from tfadam._support.interrupts import NativeCall
from tfadam.torch._groups import Group, settings_of

# The powers are seeded late, since OneCycleLR changes beta1 after the optimizer is made.
FRESH = Clock(step=0, beta1_power=None, beta2_power=None)
_NONE_IN_TENSORS = Clock(step=-1, beta1_power=math.nan, beta2_power=math.nan)
_fields_of = operator.itemgetter(*Clock._fields)


class GroupClock:
    """The usual form: three Python numbers."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def stored(self) -> Clock:
        """Returns Python numbers. The count is None if it is unknown, and the powers until they are seeded."""
        return Clock(*self._numbers())

    def _numbers(self) -> Sequence[Number]:
        return _fields_of(self._group)

    def store(self, clock: Clock) -> None:
        powers = [None if power is None else float(power) for power in (clock.beta1_power, clock.beta2_power)]
        self._group.update(Clock(clock.step, *powers)._asdict())

    def seeded(self, settings: Settings) -> Clock:
        """Returns the clock with its powers, in the dtypes of the betas."""
        step, beta1_power, beta2_power = self._numbers()
        if beta1_power is None:
            return Clock.after(step, settings)
        return Clock(step, as_power_of(settings.beta1, beta1_power), as_power_of(settings.beta2, beta2_power))

    def count(self) -> Number:
        """Returns the count that a step computes with."""
        return self.stored().step

    def evaluated(self, settings: Settings) -> Settings:
        """Returns the settings with their schedules at this count."""
        return settings.at(self.count())

    def for_step(self, settings: Settings) -> Clock:
        """Returns the clock that a step computes with."""
        return self.seeded(settings)

    def advancing(self, clock: Clock, settings: Settings) -> list[NativeCall]:
        """Returns the calls that move the clock on from what `for_step` gave."""
        step, beta1_power, beta2_power = clock.advanced(settings)
        return [partial(self._group.update, step=step, beta1_power=float(beta1_power), beta2_power=float(beta2_power))]


class _InTensors(GroupClock):
    """The form under `capturable=True`: three tensors, which are changed in place."""

    def _numbers(self) -> Sequence[Number]:
        numbers = [tensor.item() for tensor in _fields_of(self._group)]
        return [number if number >= 0 else None for number in numbers]

    def store(self, clock: Clock) -> None:
        for key, value, in_place_of_none in zip(Clock._fields, clock, _NONE_IN_TENSORS):
            self._group[key].fill_(in_place_of_none if value is None else value)

    def advancing(self, clock: Clock, settings: Settings) -> list[NativeCall]:
        advanced = clock.advanced(settings)._asdict()
        return [partial(self._group[key].fill_, value) for key, value in advanced.items() if value is not None]


class _OnADevice(_InTensors):
    """Tensors on an accelerator. A step computes with them as they are, since to read them would be to wait."""

    def count(self) -> Number:
        return self._group["step"]

    def evaluated(self, settings: Settings) -> Settings:
        return settings._replace(**{name: schedule(self.count()) for name, schedule in settings.schedules().items()})

    def for_step(self, settings: Settings) -> Clock:
        return Clock(
            step=self.count(),
            beta1_power=self._group["beta1_power"].nan_to_num(float(settings.beta1)),
            beta2_power=self._group["beta2_power"].nan_to_num(float(settings.beta2)),
        )

    def advancing(self, clock: Clock, settings: Settings) -> list[NativeCall]:
        return [
            partial(self._group["beta1_power"].copy_, clock.beta1_power * float(settings.beta1)),
            partial(self._group["beta2_power"].copy_, clock.beta2_power * float(settings.beta2)),
            partial(self._group["step"].add_, clock.step >= 0),
        ]


def of(group: Group) -> GroupClock:
    step = group["step"]
    if type(step) is int or not isinstance(step, Tensor):  # the first test is quicker
        return GroupClock(group)
    return _InTensors(group) if step.is_cpu else _OnADevice(group)


def move_to(group: Group, device: torch.device) -> None:
    """Puts the clock in tensors on this device."""
    if not isinstance(group["step"], Tensor):
        settings = settings_of(group)
        clock = of(group).seeded(settings) if group["step"] else of(group).stored()
        group["step"] = torch.zeros((), dtype=torch.int64, device=device)
        for key, beta in ("beta1_power", settings.beta1), ("beta2_power", settings.beta2):
            dtype = torch.float64 if type(beta) is np.float64 else torch.float32
            group[key] = torch.zeros((), dtype=dtype, device=device)
        of(group).store(clock)
    for key in Clock._fields:
        group[key] = group[key].to(device)


def set_count(group: Group, count: int) -> None:
    """Sets the count, and the powers that follow from it."""
    of(group).store(Clock.after(count, settings_of(group)) if count else FRESH)


def share(first: Group, group: Group) -> None:
    """Gives a group the first one's count. With betas of its own, it replays its powers from that."""
    clock = of(first).stored()
    theirs, ours = settings_of(first), settings_of(group)
    if clock.step is not None and (theirs.beta1, theirs.beta2) != (ours.beta1, ours.beta2):
        set_count(group, clock.step)
    else:
        of(group).store(clock)


def checked(state: AdamState, groups: Sequence[Group]) -> Clock:
    """Returns the clock of `state`, if it serves every group."""
    first, *others = groups
    clock = _state.checked_clock(state, settings_of(first))
    if clock.step is None:
        for group in others:
            _state.checked_clock(state, settings_of(group))  # raises if this group needs the count
    return clock


def set_all(groups: Sequence[Group], clock: Clock) -> None:
    first, *others = groups
    of(first).store(clock)
    for group in others:
        share(first, group)
