"""Tensors as the kernels see them: local, real, and as NumPy arrays."""

import sys
from typing import TYPE_CHECKING, TypeGuard

import ml_dtypes
import torch
from torch import Tensor

from tfadam._backends.torch import compat
from tfadam._cpu import memory
from tfadam._state import Array

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

DTYPE_NAMES = {torch.float64: "float64", torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}

address = Tensor.data_ptr


def is_distributed(tensor: Tensor) -> TypeGuard["DTensor"]:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if it is in use
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """Returns this process's part of `tensor`, sharing its memory, with complex numbers as pairs of reals."""
    if is_distributed(tensor):
        tensor = tensor.to_local()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def resolved(tensor: Tensor) -> Tensor:
    """Returns the tensor with its numbers written out.

    torch can merely note that one is negated, conjugated or zero.
    """
    if compat.is_symbolic_zero(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg()


def is_plain_memory(tensor: Tensor) -> bool:
    """Whether the tensor's address leads to its numbers. No other tensor may reach a kernel."""
    return is_ordinary(tensor) and not tensor.is_meta


def is_ordinary(tensor: Tensor) -> bool:
    return (
        tensor.layout == torch.strided
        and not (tensor.is_neg() or tensor.is_conj() or compat.is_symbolic_zero(tensor))
        and not compat.overrides_operations(tensor)
        and compat.has_own_storage(tensor)
    )


def span(tensor: Tensor) -> memory.Span:
    """Returns where the tensor lies. Two spans overlap only if their tensors may share memory."""
    size = tensor.element_size()
    if has_real_address(tensor):
        start = address(tensor)
    else:  # each storage gets a range of numbers that no other can reach
        start = (tensor.untyped_storage().data_ptr() << 64) + int(tensor.storage_offset()) * size
    return memory.span_of(start, tensor.shape, [stride * size for stride in tensor.stride()], size)


def has_real_address(tensor: Tensor) -> bool:
    """Whether `data_ptr` points at the data. On MPS it points at a small object that stands for the buffer.

    Where it does, storages alone would not tell: two of them can wrap the same NumPy or DLPack memory.
    """
    return tensor.device.type in ("cpu", "cuda", "xpu")


def has_lost_its_memory(tensor: Tensor) -> bool:
    """Returns whether the storage is too small for the tensor.

    Offloading and sharding wrappers free a tensor's storage and leave its shape.
    """
    if not tensor.numel() or not is_plain_memory(tensor):
        return False
    start, end = span(tensor)
    return tensor.storage_offset() * tensor.element_size() + (end - start) > tensor.untyped_storage().nbytes()


def is_compact(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order of the axes."""
    return tensor.is_contiguous() or tensor.permute(axes_in_memory_order(tensor)).is_contiguous()


def axes_in_memory_order(tensor: Tensor) -> list[int]:
    """Returns the axes from the longest stride to the shortest."""
    return sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)


def have_same_order(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one shape lay out their elements alike. An axis of size 1 may have any stride."""
    if first.stride() == second.stride():
        return True
    return all(size == 1 or a == b for size, a, b in zip(first.shape, first.stride(), second.stride()))


def as_array(tensor: Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def from_array(array: Array) -> Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def whole_array(tensor: Tensor) -> Array:
    return as_array(resolved(whole(tensor.detach())).cpu())


def placed_like(tensor: Tensor, param: Tensor) -> Tensor:
    """Returns `tensor`, sharded as `param` is. If it is whole, every process must hold the same values."""
    if not is_distributed(param):
        return whole(tensor)
    from torch.distributed.tensor import DTensor, Replicate

    mesh = param.device_mesh
    if is_distributed(tensor):
        return tensor.redistribute(mesh, param.placements)
    replicated = DTensor.from_local(tensor.to(param.device), mesh, [Replicate()] * mesh.ndim)
    return replicated.redistribute(mesh, param.placements)
