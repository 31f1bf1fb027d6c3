"""Writing state dicts that `weights_only=True` opens, and reading ours and `torch.optim.Adam`'s."""

import warnings
from typing import Any

import numpy as np
import torch

from tfadam.torch import _groups, _moments
from tfadam.torch._groups import Group

FORMAT_KEY, FORMAT = "tfadam_format", 1


def storable(value: Any) -> Any:
    """Schedules are code, so they are left out. A float64 setting stays one as a tensor."""
    if isinstance(value, tuple):
        return tuple(map(storable, value))
    if isinstance(value, np.float64):
        return torch.tensor(value, device="cpu")
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    return value


def stored_group(group: Group) -> Group:
    stored = {key: storable(value) for key, value in group.items()}
    return stored | {key: None for key in ("lr", "weight_decay") if callable(group[key])}


def read(saved: dict[str, Any], groups: list[Group]) -> tuple[dict[str, Any], dict[Any, dict[str, Any]]]:
    """What torch may load as usual; and copies of the moments, which it would round to 16 bits."""
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved["param_groups"]))
    if sizes != saved_sizes:
        raise ValueError(
            f"the state dict has groups of {saved_sizes} parameters, but the optimizer has {sizes}. "
            "Build it from the same groups. Nothing was changed."
        )
    torch_steps = max((int(state["step"]) for state in saved["state"].values() if "step" in state), default=0)
    loaded = [_read_group(stored, own, torch_steps) for stored, own in zip(saved["param_groups"], groups)]

    moments = {}
    for group, own in zip(loaded, groups):
        for key, param in zip(group["params"], own["params"]):
            if state := saved["state"].get(key):
                names = _moments.keys(group["amsgrad"])
                if missing := [name for name in names if name not in state]:
                    raise _groups.ParameterError(param, ValueError, f"has no {missing[0]} in the state dict.")
                moments[param] = {name: _moments.fitted(state[name], param, name) for name in names}
    rest = {
        key: {name: value for name, value in state.items() if name not in ("step", *_moments.KEYS)}
        for key, state in saved["state"].items()
    }
    return saved | {"state": rest, "param_groups": loaded}, moments


def _read_group(stored: Group, own: Group, torch_steps: int) -> Group:
    if stored.get(FORMAT_KEY, FORMAT) > FORMAT:
        raise ValueError(f"the state dict has format {stored[FORMAT_KEY]}, from a newer tfadam. Upgrade tfadam.")
    if "betas" not in stored:
        raise ValueError("the state dict has no betas, so it is not Adam's. Nothing was changed.")
    # How to compute is this run's choice, not part of the state.
    group = own | stored | {"fused": own["fused"], "foreach": own["foreach"]}
    if FORMAT_KEY not in stored:
        group |= _groups.FRESH_CLOCK | {"step": torch_steps, "weight_decay": own["weight_decay"]}
        if stored.get("weight_decay", 0) != own["weight_decay"]:
            warnings.warn(
                f"torch's weight_decay={stored.get('weight_decay', 0)} means something else in tfadam, so this "
                f"optimizer keeps its own, {own['weight_decay']}. variant='keras' decays as torch's AdamW does.",
                stacklevel=2,
            )
    for key in ("lr", "weight_decay"):
        if group[key] is None:
            if not callable(own[key]):
                raise ValueError(f"the run had a schedule as its {key}. Build the optimizer with it again.")
            group[key] = own[key]
    _groups.settings_of(group)
    return group
