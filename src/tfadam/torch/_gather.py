"""Sorting a group's parameters into work for the CPU kernel, the CUDA kernel or tensor operations."""

import importlib.util
import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import TensorGuards

from tfadam._kernels import cpu, foreach
from tfadam.torch import _moments, _tensors
from tfadam.torch._groups import Group, ParameterError

_address, _gradient = torch.Tensor.data_ptr, operator.attrgetter("grad")
_MOMENTS = [operator.itemgetter(key) for key in _moments.KEYS]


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
    """Gathers for one group. A small step's time goes here, so it sorts again only when a layout changes.

    It reads every address at every step and holds no tensor, so storage may be replaced at any time.
    """

    def __init__(self) -> None:
        self._plan: _Plan | None = None

    def __call__(self, group: Group, state: dict[Any, Any]) -> Gathered:
        params = group["params"]
        gradients = list(map(_gradient, params))
        if type(None) in map(type, gradients):
            params = [param for param, gradient in zip(params, gradients) if gradient is not None]
            gradients = [gradient for gradient in gradients if gradient is not None]
        if self._plan and self._plan.count == len(params) and uses_kernels(group):
            tasks = self._plan.tasks(_operands(group, state, params, gradients))
            if tasks:
                return Gathered(params, gradients, tasks)

        with torch.no_grad():
            tasks = _sort(group, state, params, gradients)
        is_simple = all(isinstance(task.work, cpu.Flat) for task in tasks) and all(map(_is_as_stored, params))
        self._plan = (
            _Plan(tasks, _operands(group, state, params, gradients), len(params)) if is_simple and tasks else None
        )
        return Gathered(params, gradients, tasks)


def _is_as_stored(param: torch.Tensor) -> bool:
    return _tensors.is_plain(param) and not param.is_complex()


def _operands(
    group: Group, state: dict[Any, Any], params: list[torch.Tensor], gradients: list[torch.Tensor]
) -> list[torch.Tensor]:
    """All weights, then each moment of all, then all gradients."""
    states = list(map(state.__getitem__, params))
    try:
        vhats = map(_MOMENTS[2], states) if group["amsgrad"] else ()
        return [*params, *map(_MOMENTS[0], states), *map(_MOMENTS[1], states), *vhats, *gradients]
    except KeyError:
        return []


class _Plan:
    """Tasks for the CPU kernel, for any operands that are laid out as these are."""

    def __init__(self, tasks: list[Task], operands: list[torch.Tensor], count: int) -> None:
        # torch.compile's own check of type, device, dtype, shape and strides: one call for all tensors.
        self._matches = TensorGuards(*operands, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self._size, self.count = len(operands), count
        self._distinct = len(set(map(_address, operands[:count])))
        self._addresses: list[int] = []
        self._latest: list[Task] = []
        last = len(operands) - count
        starts = (0, count, 2 * count, last - count, last)  # without AMSGrad, vhat's column repeats v's
        self._tasks = [
            (
                task,
                cpu.column(task.work.lengths),
                struct.Struct(f"{len(starts) * len(task.members)}q").pack,
                operator.itemgetter(*(start + member for start in starts for member in task.members)),
            )
            for task in tasks
        ]

    def tasks(self, operands: list[torch.Tensor]) -> list[Task] | None:
        if len(operands) != self._size or not self._matches(*operands):
            return None
        if (addresses := list(map(_address, operands))) != self._addresses:
            if len(set(addresses[: self.count])) != self._distinct:  # weights have been tied
                return None
            self._addresses = addresses
            self._latest = [
                Task(cpu.Flat(work[0], work[1], work[2], lengths + pack(*pick(addresses))), members)
                for (work, members), lengths, pack, pick in self._tasks
            ]
        return self._latest


def _sort(group: Group, state: dict[Any, Any], params: list[torch.Tensor], gradients: list[torch.Tensor]) -> list[Task]:
    tasks: list[Task] = []
    batches: dict[tuple[Any, ...], list[tuple[int, list[torch.Tensor], torch.Tensor]]] = {}
    seen: set[int] = set()
    for member, (param, gradient) in enumerate(zip(params, gradients)):
        _check(param, gradient)
        tensors = list(map(_tensors.local, (param, *_moments.ensure(state[param], param, group["amsgrad"]))))
        w, g = tensors[0], _tensors.gradient_values(gradient)
        if _tensors.is_distributed(param):  # its local tensor has a version counter of its own
            torch.autograd.graph.increment_version(w)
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
    w, m, v, *vhat = (list(map(_address, column)) for column in zip(*states))
    columns = cpu.column([*lengths, *w, *m, *v, *(vhat[0] if vhat else v), *map(_address, gradients)])
    return cpu.Flat(
        _tensors.DTYPE_NAMES[states[0][0].dtype], _tensors.DTYPE_NAMES[gradients[0].dtype], lengths, columns
    )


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
