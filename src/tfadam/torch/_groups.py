"""A parameter group as settings and a clock.

The clock lives in the group, as Python numbers. There it survives `load_state_dict`, which casts
per-parameter state, and the distributed wrappers, which know only groups and per-parameter state.
"""

import functools
import operator
from typing import Any, TypeAlias

import numpy as np
import torch

from tfadam._state import Clock
from tfadam._variants import Settings, power_type

Group: TypeAlias = dict[str, Any]

CLOCK_KEYS = Clock._fields
FRESH_CLOCK = {"step": 0, "beta1_power": None, "beta2_power": None}
_after_betas = operator.itemgetter("eps", *Settings._fields[4:])


def settings_of(group: Group) -> Settings:
    """Read anew at every step, since schedulers write to groups. An `lr` on a device stays there."""
    try:
        beta1, beta2 = group["betas"]
    except (TypeError, ValueError):
        raise ValueError(f"betas is {group['betas']!r}, but must be a pair such as (0.9, 0.999).") from None
    lr = group["lr"]
    values = (lr, beta1, beta2, *_after_betas(group))
    if _HASHED_BY_VALUE.issuperset(map(type, values)):
        return _checked(*values)
    stays = torch.is_tensor(lr) and not lr.is_cpu and lr.numel() == 1
    return Settings(lr if stays else on_host(lr), *map(on_host, values[1:])).checked(
        lambda value: stays and value is lr
    )


_HASHED_BY_VALUE = frozenset({float, int, bool, str, type(None)})


@functools.lru_cache(maxsize=256, typed=True)
def _checked(*values: Any) -> Settings:
    return Settings(*values).checked()


def on_host(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    return np.float64(value.tolist()) if value.dtype == torch.float64 else np.float32(value.tolist())


def clock_of(group: Group, settings: Settings) -> Clock:
    if group["beta1_power"] is None:  # seeded late: OneCycleLR changes beta1 after construction
        return Clock.after(group["step"], settings.beta1, settings.beta2)
    return Clock(
        group["step"],
        power_type(settings.beta1)(group["beta1_power"]),
        power_type(settings.beta2)(group["beta2_power"]),
    )


def set_clock(group: Group, clock: Clock) -> None:
    group["step"] = clock.step
    group["beta1_power"], group["beta2_power"] = float(clock.beta1_power), float(clock.beta2_power)


def share_clock(first: Group, group: Group) -> None:
    """There is one count. A group with betas of its own replays its powers from it."""
    group.update({key: first[key] for key in CLOCK_KEYS})
    if first["step"] is not None and settings_of(first)[1:3] != settings_of(group)[1:3]:
        group["beta1_power"] = group["beta2_power"] = None


def named(groups: list[Group]) -> list[tuple[str, torch.Tensor, Group]]:
    """Each parameter with its name, or else its position among all parameters, and its group."""
    found: list[tuple[str, torch.Tensor, Group]] = []
    for group in groups:
        names = group.get("param_names") or map(str, range(len(found), len(found) + len(group["params"])))
        found += [(name, param, group) for name, param in zip(names, group["params"])]
    return found


class ParameterError(Exception):
    """Raised where only the tensor is at hand. The optimizer adds its name."""

    def __init__(self, param: torch.Tensor, kind: type[Exception], message: str) -> None:
        self.param, self.kind, self.message = param, kind, message

    def with_name(self, groups: list[Group]) -> Exception:
        name = next(name for name, param, _ in named(groups) if param is self.param)
        return self.kind(f"parameter {name!r} {self.message} Nothing was changed.")
