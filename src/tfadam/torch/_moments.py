"""Creating, checking and copying a parameter's moments."""

from typing import Any

import numpy as np
import torch

from tfadam.torch import _tensors
from tfadam.torch._groups import ParameterError

KEYS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def keys(amsgrad: bool) -> tuple[str, ...]:
    return KEYS if amsgrad else KEYS[:2]


def dtype_for(param: torch.Tensor) -> torch.dtype:
    if param.dtype.to_real() not in _tensors.DTYPE_NAMES:
        raise ParameterError(param, TypeError, f"has dtype {param.dtype}; Adam needs floats of 16 bits or more.")
    return torch.promote_types(param.dtype, torch.float32)


def specification(param: torch.Tensor) -> tuple[tuple[int, ...], np.dtype[Any]]:
    return tuple(param.shape), np.dtype(str(dtype_for(param)).removeprefix("torch."))


def fitted(value: torch.Tensor, param: torch.Tensor, key: str) -> torch.Tensor:
    """A copy of `value` with the device, layout and sharding of `param`."""
    if value.shape != param.shape:
        raise ParameterError(
            param,
            ValueError,
            f"has shape {tuple(param.shape)}, but its {key} has shape {tuple(value.shape)}.",
        )
    with torch.no_grad():
        return torch.empty_like(param, dtype=dtype_for(param)).copy_(_tensors.placed_like(value, param))


def ensure(state: dict[str, Any], param: torch.Tensor, amsgrad: bool) -> list[torch.Tensor]:
    """The moments, new or refitted: wrappers write to the state directly, and models move."""
    dtype = dtype_for(param)
    for key in keys(amsgrad):
        if (moment := state.get(key)) is None:
            state[key] = torch.zeros_like(param, dtype=dtype)
        elif (
            (moment.shape, moment.dtype, moment.device) != (param.shape, dtype, param.device)
            or getattr(moment, "placements", None) != getattr(param, "placements", None)
            or (not _tensors.same_order(moment, param) and _tensors.is_compact(param))
        ):
            state[key] = fitted(moment, param, key)
    return [state[key] for key in keys(amsgrad)]
