"""A parameter group as settings and a clock.

The clock lives in the group, as Python numbers. There it survives `load_state_dict`, which casts
per-parameter state, and the distributed wrappers, which know only groups and per-parameter state.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from tfadam import _state
from tfadam._backends.torch import compat
from tfadam._backends.torch.arithmetic import on_host
from tfadam._backends.torch.dispatch import Path
from tfadam._clock import Clock, as_power_of
from tfadam._rule import Number
from tfadam._settings import Settings, is_plain_number
from tfadam._state import AdamState

Group: TypeAlias = dict[str, Any]  # as torch declares it

_SPELLED_ALIKE = [name for name in Settings._fields if name not in ("learning_rate", "beta1", "beta2", "epsilon")]
EXECUTION_KEYS = ("fused", "foreach")  # how to compute, which is no part of a run's state
OPTION_KEYS = ("lr", "betas", "eps", *_SPELLED_ALIKE, *EXECUTION_KEYS)
FRESH_CLOCK = Clock(step=0, beta1_power=None, beta2_power=None)._asdict()

_values_spelled_alike = operator.itemgetter(*_SPELLED_ALIKE)
_HASHED_BY_VALUE = frozenset({float, int, bool, str, type(None)})


def settings_of(group: Group) -> Settings:
    """Read anew at every step, since schedulers write to groups. An `lr` on a device stays there."""
    try:
        beta1, beta2 = group["betas"]
    except (TypeError, ValueError):
        raise ValueError(f"betas is {group['betas']!r}, but must be a pair such as (0.9, 0.999).") from None
    lr = group["lr"]
    values = (lr, beta1, beta2, group["eps"], *_values_spelled_alike(group))
    if _HASHED_BY_VALUE.issuperset(map(type, values)):
        return _remembered_settings(*values)
    if isinstance(lr, Tensor) and not lr.is_cpu and lr.numel() == 1:
        others = Settings(0.0, *map(on_host, values[1:])).checked()
        return others._replace(learning_rate=lr)
    return Settings(*map(on_host, values)).checked()


@functools.lru_cache(maxsize=256, typed=True)
def _remembered_settings(*values: Number) -> Settings:
    return Settings(*values).checked()


def path_of(group: Group) -> Path:
    if group["fused"]:
        return Path.TRITON
    return Path.DEFAULT if group["fused"] is None and not group["foreach"] else Path.OPERATIONS


def checked_settings(group: Group) -> Settings:
    """The checks that are made once, when a group is added."""
    settings = settings_of(group)
    if is_plain_number(settings.learning_rate) and settings.learning_rate < 0:
        raise ValueError(f"lr is {settings.learning_rate}, but must not be negative. To ascend, pass maximize=True.")
    if group["fused"] and group["foreach"]:
        raise ValueError("fused and foreach are both True. Keep one.")
    if settings.global_clipnorm is not None and compat.is_built_by_zero_redundancy_optimizer():
        raise ValueError(
            "under ZeroRedundancyOptimizer, global_clipnorm would see only this process's parameters. "
            "Call torch.nn.utils.clip_grad_norm_ before the step instead."
        )
    return settings


def add_missing_options(group: Group) -> None:
    """A group that an earlier release stored lacks the options that came later."""
    for name in _SPELLED_ALIKE:
        group.setdefault(name, Settings._field_defaults[name])


def clock_of(group: Group, settings: Settings) -> Clock:
    if group["beta1_power"] is None:  # seeded late: OneCycleLR changes beta1 after construction
        return Clock.after(group["step"], settings)
    return Clock(
        group["step"],
        as_power_of(settings.beta1, group["beta1_power"]),
        as_power_of(settings.beta2, group["beta2_power"]),
    )


def set_clock(group: Group, clock: Clock) -> None:
    group["step"] = clock.step
    group["beta1_power"] = float(clock.beta1_power)
    group["beta2_power"] = float(clock.beta2_power)


def share_clock(first: Group, group: Group) -> None:
    """There is one count. A group with betas of its own replays its powers from it."""
    group.update({key: first[key] for key in Clock._fields})
    theirs, ours = settings_of(first), settings_of(group)
    if first["step"] is not None and (theirs.beta1, theirs.beta2) != (ours.beta1, ours.beta2):
        group.update(beta1_power=None, beta2_power=None)


def checked_clock(state: AdamState, groups: Sequence[Group]) -> Clock:
    """The clock of `state`, if it serves every group."""
    first, *others = groups
    clock = _state.checked_clock(state, settings_of(first))
    if clock.step is None:
        for group in others:
            _state.checked_clock(state, settings_of(group))  # raises if this group needs the count
    return clock


def set_all_clocks(groups: Sequence[Group], clock: Clock) -> None:
    first, *others = groups
    set_clock(first, clock)
    for group in others:
        share_clock(first, group)


class Member(NamedTuple):
    name: str
    param: Tensor
    group: Group


def members(groups: Sequence[Group]) -> list[Member]:
    """Each parameter with its name, or else its position among all parameters."""
    found: list[Member] = []
    for group in groups:
        positions = range(len(found), len(found) + len(group["params"]))
        names = group.get("param_names") or map(str, positions)
        found += [Member(name, param, group) for name, param in zip(names, group["params"])]
    return found


def members_by_name(groups: Sequence[Group]) -> dict[str, Member]:
    named: dict[str, Member] = {}
    for member in members(groups):
        if named.setdefault(member.name, member).param is not member.param:
            raise ValueError(f"two parameters are named {member.name!r}. Give each its own name.")
    return named
