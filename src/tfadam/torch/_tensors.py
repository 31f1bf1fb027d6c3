"""Tensors as the kernels see them: local, real, and as NumPy arrays."""

import sys
from typing import Any

import ml_dtypes
import torch

from tfadam._state import Array

DTYPE_NAMES = {getattr(torch, name): name for name in ("float64", "float32", "float16", "bfloat16")}


def is_distributed(tensor: torch.Tensor) -> bool:
    module: Any = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if it is in use
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This process's part of `tensor`, sharing its memory, with complex numbers as pairs of reals."""
    if is_distributed(tensor):
        tensor = tensor.to_local()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def gradient_values(gradient: torch.Tensor) -> torch.Tensor:
    """The numbers in a dense or sparse gradient. Duplicate indices stay apart, in their order."""
    values = gradient._values() if gradient.is_sparse else gradient
    return local(values.resolve_conj().resolve_neg())


def is_plain_cpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and is_plain(tensor)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether `data_ptr` leads to the numbers, which a subclass with its own dispatch need not honour."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def is_compact(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of the axes."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def same_order(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.stride() == b.stride() or all(n == 1 or i == j for n, i, j in zip(a.shape, a.stride(), b.stride()))


def as_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def from_array(array: Array) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def placed_like(tensor: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
    """`tensor`, sharded as `param` is. If it is whole, every process must hold the same values."""
    if not is_distributed(param):
        return whole(tensor)
    from torch.distributed.tensor import DTensor, Replicate

    mesh = param.device_mesh
    if not is_distributed(tensor):
        tensor = DTensor.from_local(tensor.to(param.device), mesh, [Replicate()] * mesh.ndim)
    return tensor.redistribute(mesh, param.placements)
