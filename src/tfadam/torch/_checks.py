"""Whether a parameter and its gradient can take a step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tfadam._backends.torch import compat, tensors
from tfadam._backends.torch.dispatch import GroupStep
from tfadam._gradients import gradient_checks
from tfadam._rule import VariableState
from tfadam.torch import _moments


def check_gradient(name: str, param: Tensor, gradient: Tensor) -> None:
    if param.layout != torch.strided or gradient.layout not in (torch.strided, torch.sparse_coo):
        remedy = "Only gradients may be sparse, as COO."
        raise TypeError(gradient_checks.mismatch(name, "layout", gradient.layout, param.layout, remedy))
    gradient_checks.check_dense_shape(name, gradient.shape, param.shape)
    if gradient.dtype not in (param.dtype, _moments.dtype_for(name, param)):
        raise gradient_checks.wrong_dtype(name, gradient.dtype, param.dtype, converter="to")
    if gradient.device != param.device:
        raise ValueError(gradient_checks.mismatch(name, "device", gradient.device, param.device))
    gradient_placements = getattr(gradient, "placements", None)
    param_placements = getattr(param, "placements", None)
    if gradient_placements != param_placements:
        remedy = "Redistribute the gradient first."
        raise ValueError(gradient_checks.mismatch(name, "placements", gradient_placements, param_placements, remedy))
    if gradient.is_sparse:
        _check_sparse(name, param, gradient)


def _check_sparse(name: str, param: Tensor, gradient: Tensor) -> None:
    if not gradient.sparse_dim():
        raise ValueError(f"the gradient of {name!r} is sparse, but has no sparse axis. Make it dense.")
    if gradient.is_cpu:  # elsewhere, looking would wait for the device
        for size, indices in zip(param.shape, compat.sparse_indices(gradient).numpy()):
            gradient_checks.check_indices(name, indices, rows=size)


def check_memory(name: str, state: VariableState[Tensor], gradient: Tensor) -> None:
    if any(map(tensors.has_lost_its_memory, (*state.tensors(), gradient))):
        raise ValueError(
            f"the storage of {name!r}, of its gradient or of a moment has been freed or shrunk. "
            "Restore it before the step. Nothing was updated."
        )
    param = state.w
    if param.numel() and any(size > 1 and stride == 0 for size, stride in zip(param.shape, param.stride())):
        raise ValueError(f"parameter {name!r} is expanded: its elements share memory. Clone it. Nothing was updated.")


def check_lazy_has_work(steps: Sequence[GroupStep]) -> bool:
    """Returns whether the matter is settled, as it is once a lazy group has had a sparse gradient."""
    lazy = [step for step in steps if step.settings.lazy]
    gradients = [gradient for step in lazy for gradient in step.gradients]
    if gradients and not any(gradient.is_sparse for gradient in gradients):
        raise ValueError(
            "lazy=True would move every row, since every gradient is dense. Use nn.Embedding(..., sparse=True), "
            "or leave lazy out. Nothing was updated."
        )
    return bool(gradients) or not lazy
