"""The clock of a parameter group.

It lives in the group. There it survives `load_state_dict`, which casts per-parameter state, and the distributed
wrappers, which know only groups and per-parameter state. It is three Python numbers; or, under `capturable=True`,
three tensors that are changed in place.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tfadam import _state
from tfadam._clock import Clock, as_power_of
from tfadam._interrupts import NativeCall
from tfadam._rule import Number
from tfadam._settings import Settings
from tfadam._state import AdamState
from tfadam.torch._groups import Group, settings_of

# The powers are seeded late, since OneCycleLR changes beta1 after the optimizer is made.
FRESH = Clock(step=0, beta1_power=None, beta2_power=None)
_NONE_IN_TENSORS = Clock(step=-1, beta1_power=math.nan, beta2_power=math.nan)


def stored(group: Group) -> Clock:
    """Returns the clock as Python numbers. The count is None if it is unknown, and the powers until they are seeded."""
    clock = Clock(group["step"], group["beta1_power"], group["beta2_power"])
    if not isinstance(clock.step, Tensor):
        return clock
    numbers = [tensor.item() for tensor in clock]
    return Clock._make(number if number >= 0 else None for number in numbers)


def store(group: Group, clock: Clock) -> None:
    if isinstance(group.get("step"), Tensor):
        for key, value, in_place_of_none in zip(Clock._fields, clock, _NONE_IN_TENSORS):
            group[key].fill_(in_place_of_none if value is None else value)
    elif clock.beta1_power is None:
        group.update(clock._asdict())
    else:
        group.update(step=clock.step, beta1_power=float(clock.beta1_power), beta2_power=float(clock.beta2_power))


def _move_into_tensors(group: Group, device: torch.device) -> None:
    clock = stored(group)
    settings = settings_of(group)
    group["step"] = torch.zeros((), dtype=torch.int64, device=device)
    for key, beta in ("beta1_power", settings.beta1), ("beta2_power", settings.beta2):
        dtype = torch.float64 if type(beta) is np.float64 else torch.float32
        group[key] = torch.zeros((), dtype=dtype, device=device)
    store(group, clock if not clock.step else _seeded(clock, settings))


def move_to(group: Group, device: torch.device) -> None:
    """Puts the clock in tensors on this device."""
    if not isinstance(group["step"], Tensor):
        _move_into_tensors(group, device)
    for key in Clock._fields:
        group[key] = group[key].to(device)


def clock_of(group: Group, settings: Settings) -> Clock:
    return _seeded(stored(group), settings)


def _seeded(clock: Clock, settings: Settings) -> Clock:
    step, beta1_power, beta2_power = clock
    if beta1_power is None:
        return Clock.after(step, settings)
    return Clock(step, as_power_of(settings.beta1, beta1_power), as_power_of(settings.beta2, beta2_power))


def _is_on_a_device(group: Group) -> bool:
    return isinstance(group["step"], Tensor) and not group["step"].is_cpu


def count_for_step(group: Group) -> Number:
    """Returns the count. On a device it stays a tensor, since to read it would be to wait."""
    return group["step"] if _is_on_a_device(group) else stored(group).step


def evaluated(settings: Settings, group: Group) -> Settings:
    if not _is_on_a_device(group):
        return settings.at(stored(group).step)
    return settings._replace(**{name: schedule(group["step"]) for name, schedule in settings.schedules().items()})


def for_step(group: Group, settings: Settings) -> Clock:
    """Returns the clock that a step computes with. On a device it is tensors, since to read them would be to wait."""
    step, beta1_power, beta2_power = group["step"], group["beta1_power"], group["beta2_power"]
    if type(beta1_power) is float:  # the usual case, which is a tenth of a small step
        return Clock(step, as_power_of(settings.beta1, beta1_power), as_power_of(settings.beta2, beta2_power))
    if not _is_on_a_device(group):
        return clock_of(group, settings)
    return Clock(step, beta1_power.nan_to_num(float(settings.beta1)), beta2_power.nan_to_num(float(settings.beta2)))


def advancing(group: Group, clock: Clock, settings: Settings) -> list[NativeCall]:
    """Returns the calls that move the group's clock on from what `for_step` gave."""
    if not isinstance(group["step"], Tensor):
        step, beta1_power, beta2_power = clock.advanced(settings)
        return [partial(group.update, step=step, beta1_power=float(beta1_power), beta2_power=float(beta2_power))]
    if _is_on_a_device(group):
        return [
            partial(group["beta1_power"].copy_, clock.beta1_power * float(settings.beta1)),
            partial(group["beta2_power"].copy_, clock.beta2_power * float(settings.beta2)),
            partial(group["step"].add_, clock.step >= 0),
        ]
    advanced = clock.advanced(settings)._asdict()
    return [partial(group[key].fill_, value) for key, value in advanced.items() if value is not None]


def share(first: Group, group: Group) -> None:
    """Gives a group the first one's count. With betas of its own, it replays its powers from that."""
    clock = stored(first)
    theirs, ours = settings_of(first), settings_of(group)
    if clock.step is not None and (theirs.beta1, theirs.beta2) != (ours.beta1, ours.beta2):
        clock = Clock.after(clock.step, ours) if clock.step else FRESH
    store(group, clock)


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
    store(first, clock)
    for group in others:
        share(first, group)
