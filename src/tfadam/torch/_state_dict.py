"""Writing state dicts that `weights_only=True` opens, and reading ours and `torch.optim.Adam`'s."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from tfadam import _schedules
from tfadam._backends.torch.arithmetic import on_host
from tfadam._variants import Unstated
from tfadam.torch import _clocks, _counts, _frozen, _groups, _moments
from tfadam.torch._groups import Group
from tfadam.torch._moments import ParameterState

FORMAT_KEY = "tfadam_format"
FORMAT = 3
_FIRST_WITH_STEPS = 3  # the format from which each entry has a step
_SCHEDULABLE_KEYS = ("lr", "weight_decay")


def stored_group(packed: Group, own: Group) -> Group:
    """Returns the group as plain data. `packed` is torch's copy of it, and `own` has its parameters and its schedule.

    A checkpoint's schedule is data. Any other is code, so None stands in its place.
    """
    group = packed | _frozen.still_frozen(own) | ({"lr": own["lr"]} if callable(own["lr"]) else {})
    stored = {key: _storable(_schedules.to_data(value)) for key, value in group.items()}
    stored |= _clocks.of(group).stored()._asdict()
    if group.get("capturable") and isinstance(group["lr"], Tensor):
        stored["lr"] = _storable(on_host(group["lr"]))
    return stored | {key: None for key in _SCHEDULABLE_KEYS if callable(stored[key])}


def _storable(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_storable, value))
    if isinstance(value, Unstated):
        return str(value)
    if isinstance(value, np.float64):  # as a Python float, it would be rounded to float32
        return torch.tensor(value, device="cpu")
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    return value


class Loaded(NamedTuple):
    without_moments: StateDict  # for torch to load as usual
    moments: dict[Tensor, ParameterState]  # copies, kept from torch, which would round them to the parameter's dtype


def read(saved: StateDict, own_groups: Sequence[Group]) -> Loaded:
    own_sizes = [len(group["params"]) for group in own_groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if own_sizes != saved_sizes:
        raise ValueError(
            f"the state dict has groups of {saved_sizes} parameters, but the optimizer has {own_sizes}. "
            "Build it from the same groups. Nothing was changed."
        )
    groups = [_read_group(stored, own) for stored, own in zip(saved["param_groups"], own_groups)]
    if (count := _count_in_the_entries(saved)) is not None:
        for group in groups:
            _clocks.set_count(group, count)
    moments = {}
    saved_members = [(key, group) for group in groups for key in group["params"]]
    for (key, group), own in zip(saved_members, _groups.members(own_groups)):
        if state := saved["state"].get(key):
            moments[own.param] = _read_moments(state, own, group["amsgrad"])
    taken = (_counts.KEY, *_moments.KEY_OF_SLOT.values())
    rest = {
        key: {name: value for name, value in state.items() if name not in taken}
        for key, state in saved["state"].items()
    }
    return Loaded(saved | {"state": rest, "param_groups": groups}, moments)


def _count_in_the_entries(saved: StateDict) -> int | None:
    """Returns None if the groups' own clock stands. As in torch, the entries may come from another state dict."""
    first = saved["param_groups"][0]
    entries = [entry for entry in saved["state"].values() if entry]
    steps = [entry[_counts.KEY] for entry in entries if _counts.KEY in entry]
    if FORMAT_KEY not in first:
        return max(map(int, steps), default=0)
    if first[FORMAT_KEY] < _FIRST_WITH_STEPS:  # a step here is left from the dict that a checkpoint was loaded into
        return None
    if (
        not steps
        and first["step"] == 0
        and any(entry["exp_avg_sq"].any() for entry in entries if "exp_avg_sq" in entry)
    ):
        raise ValueError(
            "the state has moments but no count, as one from tfadam 0.3 or earlier has without its own param_groups. "
            "Load that state dict whole and change the settings afterwards, or give each entry a step. "
            "Nothing was changed."
        )
    return _counts.written_count(steps, shown=_counts.as_shown(first["step"]))


def _read_moments(saved: ParameterState, member: _groups.Member, amsgrad: bool) -> ParameterState:
    moments = {}
    for key in _moments.keys(amsgrad):
        if key not in saved:
            raise ValueError(f"parameter {member.name!r} has no {key} in the state dict. Nothing was changed.")
        moments[key] = _moments.fitted(saved[key], key, member.name, member.param)
    return moments


def _read_group(stored: Group, own: Group) -> Group:
    if stored.get(FORMAT_KEY, FORMAT) > FORMAT:
        raise ValueError(f"the state dict has format {stored[FORMAT_KEY]}, from a newer tfadam. Upgrade tfadam.")
    if "betas" not in stored:
        raise ValueError("the state dict has no betas, so it is not Adam's. Nothing was changed.")
    group = own | stored | {key: own[key] for key in _groups.EXECUTION_KEYS}
    group[FORMAT_KEY] = FORMAT
    if not own.get("capturable"):
        group.pop("capturable", None)
    else:
        group["capturable"] = True
    if FORMAT_KEY not in stored:
        _take_over_from_torch(group, own)
    for key in _SCHEDULABLE_KEYS:
        group[key] = _schedules.from_data(group[key])
        if group[key] is None:
            if not callable(own[key]):
                raise ValueError(f"the run had a schedule as its {key}. Build the optimizer with it again.")
            group[key] = own[key]
    _groups.settings_of(group)  # raises if a value is out of range
    return group


def _take_over_from_torch(group: Group, own: Group) -> None:
    group.update(_clocks.FRESH._asdict())
    decay = group["weight_decay"]
    if not decay:
        return
    variant = _groups.variant_for_torchs_decay(own["variant"])
    # Before torch 2.7, the state dicts of Adam and AdamW look alike. An optimizer with the same decay tells.
    if not group.get("decoupled_weight_decay", decay == own["weight_decay"]):
        raise ValueError(
            f"the state dict has weight_decay={decay}, and does not say that it is AdamW's. torch's Adam adds that "
            "decay to the gradient, which no variant does: set it to 0 in the state dict, and add the penalty to "
            f"your loss. If it is AdamW's, load it into tfadam.torch.AdamW(weight_decay={decay}). Nothing was changed."
        )
    group["variant"] = variant
