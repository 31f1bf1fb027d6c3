"""Creating, checking and copying a parameter's moments."""

from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from tfadam import _state
from tfadam._backends.torch import tensors
from tfadam._rule import VariableState
from tfadam._state import MomentSpec

ParameterState: TypeAlias = dict[str, Tensor]

KEY_OF_SLOT = {"m": "exp_avg", "v": "exp_avg_sq", "vhat": "max_exp_avg_sq"}  # as in torch's Adam


def keys(amsgrad: bool) -> list[str]:
    return [KEY_OF_SLOT[slot] for slot in _state.slot_names(amsgrad)]


def dtype_for(name: str, param: Tensor) -> torch.dtype:
    if param.dtype.to_real() not in tensors.DTYPE_NAMES:
        raise TypeError(
            f"parameter {name!r} has dtype {param.dtype}; Adam needs floats of 16 bits or more. Nothing was changed."
        )
    return torch.promote_types(param.dtype, torch.float32)


def spec(name: str, param: Tensor) -> MomentSpec:
    return MomentSpec(tuple(param.shape), np.dtype(str(dtype_for(name, param)).removeprefix("torch.")))


def fitted(moment: Tensor, key: str, name: str, param: Tensor) -> Tensor:
    """Returns a copy of `moment` with the device, strides and sharding of `param`."""
    if moment.shape != param.shape:
        raise ValueError(
            f"parameter {name!r} has shape {tuple(param.shape)}, but its {key} has shape {tuple(moment.shape)}. "
            "Nothing was changed."
        )
    with torch.no_grad():
        return _zeros_for(name, param).copy_(tensors.placed_like(moment, param))


def ensure(state: ParameterState, name: str, param: Tensor, amsgrad: bool) -> VariableState[Tensor]:
    """Returns `param` with its moments, new or refitted: wrappers write to the state directly, and models move."""
    for key in keys(amsgrad):
        if state.get(key) is None:
            state[key] = _zeros_for(name, param)
        elif not _fits(state[key], name, param):
            state[key] = fitted(state[key], key, name, param)
    return VariableState(param, *[state[key] for key in keys(amsgrad)])


def if_ready(state: ParameterState | None, name: str, param: Tensor, amsgrad: bool) -> VariableState[Tensor] | None:
    """Returns `param` with its moments, if it is in plain memory on the CPU and they fit it as they are."""
    if not (state and param.is_cpu and param.dtype in tensors.DTYPE_NAMES and tensors.is_plain_memory(param)):
        return None
    moments = [state[key] for key in keys(amsgrad) if state.get(key) is not None and _fits(state[key], name, param)]
    if len(moments) < len(keys(amsgrad)) or any(map(tensors.has_lost_its_memory, (param, *moments))):
        return None
    return VariableState(param, *moments)


def _zeros_for(name: str, param: Tensor) -> Tensor:
    return tensors.resolved(torch.zeros_like(param, dtype=dtype_for(name, param)))


def _fits(moment: Tensor, name: str, param: Tensor) -> bool:
    return (
        moment.shape == param.shape
        and moment.dtype == dtype_for(name, param)
        and moment.device == param.device
        and getattr(moment, "placements", None) == getattr(param, "placements", None)
        and (tensors.have_same_order(moment, param) or not tensors.is_compact(param))
        and tensors.resolved(moment) is moment
    )
