"""A parameter group as settings, and its parameters by name."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from tfadam._backends.torch import compat
from tfadam._backends.torch.arithmetic import on_host
from tfadam._backends.torch.dispatch import Path
from tfadam._rule import Number
from tfadam._settings import Settings, beta_pair, is_plain_number
from tfadam._variants import VARIANTS, Unstated, VariantName

Group: TypeAlias = dict[str, Any]  # as torch declares it

_SPELLED_ALIKE = [name for name in Settings._fields if name not in ("learning_rate", "beta1", "beta2", "epsilon")]
EXECUTION_KEYS = ("fused", "foreach")  # how to compute, which is no part of a run's state
OPTION_KEYS = ("lr", "betas", "eps", *_SPELLED_ALIKE, *EXECUTION_KEYS)
# Only a resumed run's groups have it: for each parameter, the rows that belong to each of the run's variables.
SHARES_KEY = "clipnorm_shares"

_values_spelled_alike = operator.itemgetter(*_SPELLED_ALIKE)
_HASHED_BY_VALUE = frozenset({float, int, bool, str, Unstated, type(None)})


def settings_of(group: Group) -> Settings:
    """Returns the settings as they are now, since schedulers write to groups. An `lr` on a device stays there."""
    beta1, beta2 = beta_pair(group["betas"])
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
    return Path.DEFAULT if group["fused"] is None else Path.OPERATIONS


def checked_settings(group: Group) -> Settings:
    """Returns the settings, after the checks that are made only once, when a group is added."""
    if isinstance(group["variant"], Unstated) and Settings(weight_decay=group["weight_decay"] or 0).decays:
        raise ValueError(
            f"weight_decay={group['weight_decay']!s} has several meanings, so it needs a variant. "
            "In torch.optim.Adam it is an L2 penalty, which no variant applies. For that, leave it out and add "
            "`weight_decay / 2 * sum(p.square().sum() for p in model.parameters())` to your loss. "
            'With variant="keras", or in tfadam.torch.AdamW, it is scaled by the learning rate, as in torch\'s AdamW. '
            'With variant="tf1" it is not: as in tf.contrib\'s AdamW, each step takes that share off every weight.'
        )
    settings = settings_of(group)
    settings.check_schedules()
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


def variant_for_torchs_decay(variant: VariantName) -> VariantName:
    """Returns the variant under which `weight_decay` means what it does in torch's AdamW."""
    if isinstance(variant, Unstated):
        return "keras"
    if variant in VARIANTS and not VARIANTS[variant].decay_scaled_by_rate:
        raise ValueError(
            f"the decoupled decay of torch is not the decay of variant={variant!r}, which the learning rate does not "
            "scale. Use tfadam.torch.AdamW. Nothing was changed."
        )
    return variant


def add_missing_options(group: Group) -> None:
    """Gives a group that an earlier release stored the defaults of the options that came later."""
    for name in _SPELLED_ALIKE:
        group.setdefault(name, Settings._field_defaults[name])


class Member(NamedTuple):
    name: str
    param: Tensor
    group: Group


def names_in(group: Group, first_position: int) -> Iterable[str]:
    """Returns each parameter's name, or else its position among those of all groups."""
    return group.get("param_names") or map(str, range(first_position, first_position + len(group["params"])))


def members(groups: Sequence[Group]) -> list[Member]:
    found: list[Member] = []
    for group in groups:
        found += [Member(name, param, group) for name, param in zip(names_in(group, len(found)), group["params"])]
    return found


def members_by_name(groups: Sequence[Group]) -> dict[str, Member]:
    named: dict[str, Member] = {}
    for member in members(groups):
        if named.setdefault(member.name, member).param is not member.param:
            raise ValueError(f"two parameters are named {member.name!r}. Give each its own name.")
    return named
