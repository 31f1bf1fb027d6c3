"""Sorting a group's parameters into work for the CPU kernel, the CUDA kernel or tensor operations."""

import importlib.util
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tfadam._kernels import cpu, foreach
from tfadam.torch import _moments, _tensors
from tfadam.torch._groups import Group, ParameterError

_address, _stride = torch.Tensor.data_ptr, torch.Tensor.stride
_gradient, _bytes, _dtype, _is_cpu = map(operator.attrgetter, ("grad", "nbytes", "dtype", "is_cpu"))


class Task(NamedTuple):
    work: Any
    members: list[int]  # positions among the group's parameters that have a gradient


class Gathered(NamedTuple):
    params: list[torch.Tensor]
    gradients: list[torch.Tensor]
    tasks: list[Task]


def uses_kernels(group: Group) -> bool:
    return group["fused"] or (group["fused"] is None and not group["foreach"])


def _takes_cuda_kernel(group: Group, tensor: torch.Tensor) -> bool:
    return bool(group["fused"]) and tensor.is_cuda


class Gatherer:
    """Gathers for one group. While nothing moves, it reuses the last step's sorting."""

    def __init__(self) -> None:
        self._fingerprint: list[Any] | None = None
        self._tasks: list[Task] = []
        self._storages: list[torch.UntypedStorage] = []

    def __call__(self, group: Group, state: dict[Any, Any]) -> Gathered:
        params = group["params"]
        gradients = list(map(_gradient, params))
        if type(None) in map(type, gradients):
            params = [param for param, gradient in zip(params, gradients) if gradient is not None]
            gradients = [gradient for gradient in gradients if gradient is not None]
        if self._fingerprint and self._fingerprint == _fingerprint(group, state, params, gradients):
            return Gathered(params, gradients, [_with_gradients(task, gradients) for task in self._tasks])

        self._fingerprint, self._storages = None, []
        with torch.no_grad():
            tasks = _sort(group, state, params, gradients)
        if all(isinstance(task.work, cpu.Flat) for task in tasks) and all(map(_is_as_stored, params)):
            self._fingerprint, self._tasks = _fingerprint(group, state, params, gradients), tasks
            # Held, so that an address which is seen again is still the same memory.
            names = _moments.keys(group["amsgrad"])
            self._storages = [state[param][name].untyped_storage() for param in params for name in names]
        return Gathered(params, gradients, tasks)


def _is_as_stored(param: torch.Tensor) -> bool:
    return _tensors.is_plain(param) and not param.is_complex()


def _fingerprint(
    group: Group, state: dict[Any, Any], params: list[torch.Tensor], gradients: list[torch.Tensor]
) -> list[Any] | None:
    """All that the sorting depends on. `map` keeps the loops out of Python, where a small step's time goes."""
    states, both = list(map(state.__getitem__, params)), params + gradients
    try:
        found = [uses_kernels(group), *map(_address, params), *map(_stride, both), *map(_bytes, both)]
        found += map(_dtype, gradients)
        found.append(all(map(_is_cpu, gradients)))
        for name in _moments.keys(group["amsgrad"]):
            found += map(_address, map(operator.itemgetter(name), states))
    except (KeyError, RuntimeError):  # a moment has gone, or a gradient has become sparse
        return None
    return found


def _with_gradients(task: Task, gradients: list[torch.Tensor]) -> Task:
    if len(task.members) < len(gradients):
        gradients = [gradients[member] for member in task.members]
    return Task(task.work._replace(gradients=cpu.column(list(map(_address, gradients)))), task.members)


def _sort(group: Group, state: dict[Any, Any], params: list[torch.Tensor], gradients: list[torch.Tensor]) -> list[Task]:
    tasks: list[Task] = []
    batches: dict[tuple[Any, ...], list[tuple[int, list[torch.Tensor], torch.Tensor]]] = {}
    seen: set[int] = set()
    for member, (param, gradient) in enumerate(zip(params, gradients)):
        _check(param, gradient)
        tensors = list(map(_tensors.local, (param, *_moments.ensure(state[param], param, group["amsgrad"]))))
        w, g = tensors[0], _tensors.gradient_values(gradient)
        if not w.numel():
            continue
        raw = _tensors.is_plain(w) and _tensors.is_plain(g) and uses_kernels(group)
        on_cuda = raw and _takes_cuda_kernel(group, w)
        on_cpu = raw and w.is_cpu and not on_cuda
        identity = w.data_ptr() if raw and not w.is_meta else id(param)
        repeated = identity in seen  # then it is updated twice, in turn, as TensorFlow does
        seen.add(identity)

        if gradient.is_sparse:
            kind = cpu.Sparse if on_cpu else foreach.Sparse
            convert: Any = _tensors.as_array if on_cpu else lambda tensor: tensor
            tasks.append(Task(kind(list(map(convert, tensors)), convert(g), convert(gradient._indices())), [member]))
            continue
        flat = _tensors.is_compact(w) and all(_tensors.same_order(w, other) for other in (g, *tensors[1:]))
        is_copy = gradient.is_conj() or gradient.is_neg()  # which an address alone would not keep alive
        if on_cpu and (repeated or is_copy or not flat):
            tasks.append(Task(cpu.Strided(list(map(_tensors.as_array, tensors)), _tensors.as_array(g)), [member]))
            continue
        make = _cpu_flat if on_cpu else _cuda_flat if on_cuda and flat else foreach.Dense
        key = (make, w.device, w.dtype, g.dtype, member if repeated else None)
        batches.setdefault(key, []).append((member, tensors, g))

    for (make, *_), batch in batches.items():
        members, states, values = map(list, zip(*batch))
        tasks.append(Task(make(states, values), members))
    return sorted(tasks, key=lambda task: task.members[0])


def _cpu_flat(states: Sequence[list[torch.Tensor]], gradients: list[torch.Tensor]) -> cpu.Flat:
    lengths = [gradient.numel() for gradient in gradients]
    addresses = [list(map(_address, column)) for column in zip(*states)]
    columns = b"".join(map(cpu.column, [lengths, *addresses, lengths][:5]))  # vhat's is unread without AMSGrad
    dtypes = _tensors.DTYPE_NAMES[states[0][0].dtype], _tensors.DTYPE_NAMES[gradients[0].dtype]
    return cpu.Flat(*dtypes, lengths, columns, cpu.column(list(map(_address, gradients))))


def _cuda_flat(states: list[list[torch.Tensor]], gradients: list[torch.Tensor]) -> Any:
    if importlib.util.find_spec("triton") is None:
        raise ImportError("fused=True on CUDA needs Triton. Install triton, or leave fused unset.")
    from tfadam._kernels import cuda

    return cuda.Flat(states, gradients)


def _check(param: torch.Tensor, gradient: torch.Tensor) -> None:
    def refuse(kind: type[Exception], what: str, theirs: object, ours: object, remedy: str = "") -> None:
        raise ParameterError(param, kind, f"has {what} {ours}, but its gradient has {what} {theirs}.{remedy}")

    if param.layout != torch.strided or gradient.layout not in (torch.strided, torch.sparse_coo):
        refuse(TypeError, "layout", gradient.layout, param.layout, " Only gradients may be sparse, as COO.")
    if gradient.shape != param.shape:
        refuse(ValueError, "shape", tuple(gradient.shape), tuple(param.shape))
    if gradient.dtype != param.dtype and gradient.dtype != _moments.dtype_for(param):
        refuse(TypeError, "dtype", gradient.dtype, param.dtype)
    if gradient.device != param.device:
        refuse(ValueError, "device", gradient.device, param.device)
    if (theirs := getattr(gradient, "placements", None)) != (ours := getattr(param, "placements", None)):
        refuse(ValueError, "placements", theirs, ours, " Redistribute the gradient first.")
    if gradient.is_sparse and not gradient.sparse_dim():
        raise ParameterError(param, ValueError, "has a sparse gradient with no sparse axis. Make it dense.")
    if gradient.is_sparse and gradient.is_cpu:  # elsewhere, looking would wait for the device
        for size, indices in zip(param.shape, gradient._indices().numpy()):
            if (outside := (indices < 0) | (indices >= size)).any():
                raise ParameterError(
                    param, ValueError, f"has {size} rows, but its gradient has index {indices[outside][0]}."
                )
