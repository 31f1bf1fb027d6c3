"""Sorting variables into tasks: each takes the fastest way that its device and its memory allow."""

import enum
import functools
import importlib.util
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from tfadam._backends.torch import arithmetic, compat, tensors
from tfadam._backends.torch.executors import fused, operations, trial
from tfadam._clock import Clock
from tfadam._cpu import memory
from tfadam._cpu.dense import ContiguousBatch, StridedVariable
from tfadam._cpu.sparse import SparseVariable
from tfadam._rule import Number, VariableState
from tfadam._settings import Settings
from tfadam._support.interrupts import NativeCall


class Path(enum.Enum):
    """What the caller asks for."""

    DEFAULT = enum.auto()
    OPERATIONS = enum.auto()
    TRITON = enum.auto()


class Work(Protocol):
    """The update of one or several variables. `scale` is one number, or a vector with one for each variable."""

    def sums_of_squares(self, settings: Settings) -> Number: ...

    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None: ...


class Task(NamedTuple):
    work: Work
    members: list[int]  # the positions of its variables among those that were sorted

    def sums_of_squares(self, settings: Settings) -> Tensor:
        return torch.as_tensor(self.work.sums_of_squares(settings))

    @property
    def is_for_the_cpu_kernel(self) -> bool:
        return isinstance(self.work, (ContiguousBatch, StridedVariable, SparseVariable, _Empty))

    def scale(self, settings: Settings, norm_scales: Tensor | None) -> float | Tensor:
        """Returns the factor for its gradients. `norm_scales` is one for the group, or a vector with one for each."""
        sign = -1.0 if settings.maximize else 1.0
        if norm_scales is None:
            return sign
        if norm_scales.ndim and len(self.members) < len(norm_scales):
            return sign * torch.stack([norm_scales[each] for each in self.members])  # to index by a list would wait
        return sign * norm_scales

    def apply(self, settings: Settings, clock: Clock, scale: float | Tensor) -> None:
        if not self.is_for_the_cpu_kernel:
            with torch.no_grad():
                self.work.apply(settings, clock, scale)
        elif not isinstance(self.work, _Empty):
            self.work.apply(_with_rate_on_host(settings), clock, _on_host(scale))

    def native_call(self, settings: Settings, clock: Clock, scale: float | Tensor) -> NativeCall | None:
        """Returns what `apply` would do as a call that runs no Python code, if there is one. It writes nothing."""
        if not isinstance(self.work, (ContiguousBatch, SparseVariable)):
            return None
        return self.work.native_call(_with_rate_on_host(settings), clock, _on_host(scale))


def _with_rate_on_host(settings: Settings) -> Settings:
    if not isinstance(settings.learning_rate, Tensor):
        return settings
    return settings._replace(learning_rate=arithmetic.on_host(settings.learning_rate.reshape(())))


def _on_host(scale: float | Tensor) -> Number:
    return scale if isinstance(scale, float) else scale.cpu().numpy()


class GroupStep(NamedTuple):
    """One step's work for the variables that have a gradient and share their settings."""

    settings: Settings
    clock: Clock
    weights: list[Tensor]
    gradients: list[Tensor]
    tasks: list[Task]
    variables: Sequence[Hashable] = ()  # if given, gradients with the same entry have one norm under clipnorm


class _LocalPart(NamedTuple):
    """This process's part of a variable and of its gradient, in real numbers."""

    state: VariableState[Tensor]
    gradient: Tensor  # if it is sparse, its values
    indices: Tensor | None
    is_ordinary: bool  # plain memory, or the meta device's stand-in for it
    gradient_is_a_copy: bool

    def is_contiguous(self) -> bool:
        """Whether all its tensors fill blocks of memory in the same order."""
        w = self.state.w
        others = (*self.state.tensors(), self.gradient)
        return tensors.is_compact(w) and all(tensors.have_same_order(w, other) for other in others)


_MakeWork: TypeAlias = Callable[[list[_LocalPart]], Work]


class _BatchKey(NamedTuple):
    """What the variables of one task have in common."""

    make_work: _MakeWork
    device: torch.device
    dtype: torch.dtype
    gradient_dtype: torch.dtype
    only_member: int | None


@torch.no_grad()
def sort(states: Sequence[VariableState[Tensor]], gradients: Sequence[Tensor], path: Path) -> list[Task]:
    """Returns tasks to apply in their order.

    Weights that share memory are updated in turn, each by a task of its own.
    """
    weights = _WeightMemory([state.w for state in states])
    variables = [_variable(state, gradient, weights) for state, gradient in zip(states, gradients)]
    batches: dict[_BatchKey, list[int]] = {}
    for member, variable in enumerate(variables):
        make_work = _choose(variable, path)
        is_alone = make_work not in _BATCHED or weights.is_shared(member) or _is_lazy_view(states[member].w)
        w = variable.state.w
        key = _BatchKey(make_work, w.device, w.dtype, variable.gradient.dtype, member if is_alone else None)
        batches.setdefault(key, []).append(member)

    tasks = []
    for key, members in batches.items():
        work = key.make_work([variables[member] for member in members])
        first = members[0]
        if _is_lazy_view(states[first].w):
            work = _ThroughCopy(work, view=states[first].w, copy=variables[first].state.w)
        tasks.append(Task(work, members))
    return tasks


class _WeightMemory:
    """Where the weights of a step lie."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._identities: list[Hashable] = [id(w) for w in weights]
        self._times_listed = Counter(self._identities)
        self._own_spans = [_span_if_known(w) for w in weights]
        self._spans = memory.Spans([span for span in self._own_spans if span is not None])

    def is_shared(self, member: int) -> bool:
        span = self._own_spans[member]
        return self._times_listed[self._identities[member]] > 1 or (span is not None and self._spans.is_shared(span))

    def overlaps(self, tensor: Tensor) -> bool:
        span = _span_if_known(tensor)
        return span is not None and self._spans.count_overlapping(span.start, span.end) > 0


def _span_if_known(tensor: Tensor) -> memory.Span | None:
    if tensors.is_distributed(tensor):
        tensor = tensor.to_local()
    if not tensor.numel() or not (tensors.is_plain_memory(tensor) or _is_lazy_view(tensor)):
        return None
    return tensors.span(tensor)


def _is_lazy_view(tensor: Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def _variable(state: VariableState[Tensor], gradient: Tensor, weights: _WeightMemory) -> _LocalPart:
    given = compat.sparse_values(gradient) if gradient.is_sparse else gradient
    values = tensors.resolved(given)
    if weights.overlaps(values):  # as in a bilinear loss; the step must not change a gradient
        values = values.clone()
    local_state = state.map(lambda tensor: tensors.local(tensors.resolved(tensor)))
    local_values = tensors.local(values)
    return _LocalPart(
        state=local_state,
        gradient=local_values,
        indices=compat.sparse_indices(gradient) if gradient.is_sparse else None,
        is_ordinary=all(map(tensors.is_ordinary, (*local_state.tensors(), local_values))),
        gradient_is_a_copy=values is not given,
    )


def _choose(variable: _LocalPart, path: Path) -> _MakeWork:
    w = variable.state.w
    is_sparse = variable.indices is not None
    if not w.numel():
        return _Empty
    if path is Path.OPERATIONS or not variable.is_ordinary:
        return _sparse_operations if is_sparse else _dense_operations
    # A batch for a kernel holds only addresses, which would not keep a copy alive.
    is_addressable = not is_sparse and variable.is_contiguous() and not variable.gradient_is_a_copy
    if path is Path.TRITON and is_addressable and runs_triton(w):
        return _triton_batch if _may_use_triton(w.device) else _dense_operations
    if is_addressable and runs_fused_adam(w):
        return _fused_batch if _may_use_fused_adam(w.device) else _dense_operations
    if w.is_cpu:
        if is_sparse:
            return _cpu_sparse
        return _cpu_batch if is_addressable else _cpu_strided
    return _sparse_operations if is_sparse else _dense_operations


def runs_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


def runs_fused_adam(tensor: Tensor) -> bool:
    return tensor.device.type in compat.FUSED_ADAM_DEVICES


def _may_use_fused_adam(device: torch.device) -> bool:
    return not trial.is_postponed(fused.FusedBatch, device) and trial.fault_of(fused.FusedBatch, device) is None


def _may_use_triton(device: torch.device) -> bool:
    """Returns False only while the trial is postponed. The user asked for this kernel, so its failure is an error."""
    if trial.is_postponed(_triton_kernel(), device):
        return False
    if fault := trial.fault_of(_triton_kernel(), device):
        raise RuntimeError(
            f"fused=True needs the Triton kernel, which failed its trial step on {device}: {fault}. "
            "Leave fused unset. Nothing was updated."
        )
    return True


def try_before_capture(tensor: Tensor) -> None:
    """Takes the default kernel's trial step now. A graph that is captured before it holds the slow operations."""
    if runs_fused_adam(tensor):
        _may_use_fused_adam(tensor.device)


def _cpu_batch(variables: list[_LocalPart]) -> Work:
    batch = ContiguousBatch(
        dtype=tensors.DTYPE_NAMES[variables[0].state.w.dtype],
        gradient_dtype=tensors.DTYPE_NAMES[variables[0].gradient.dtype],
        lengths=[variable.gradient.numel() for variable in variables],
        addresses=[variable.state.map(tensors.address) for variable in variables],
        pool=compat.THREADS,
    )
    batch.set_gradients([tensors.address(variable.gradient) for variable in variables])
    return batch


def _cpu_strided(variables: list[_LocalPart]) -> Work:
    (variable,) = variables
    return StridedVariable(variable.state.map(tensors.as_array), tensors.as_array(variable.gradient), compat.THREADS)


def _cpu_sparse(variables: list[_LocalPart]) -> Work:
    (variable,) = variables
    assert variable.indices is not None
    state = variable.state.map(tensors.as_array)
    return SparseVariable(state, tensors.as_array(variable.gradient), variable.indices.numpy(), compat.THREADS)


def _dense_operations(variables: list[_LocalPart]) -> Work:
    return operations.DenseBatch([each.state for each in variables], [each.gradient for each in variables])


def _fused_batch(variables: list[_LocalPart]) -> Work:
    return fused.FusedBatch([each.state for each in variables], [each.gradient for each in variables])


def _sparse_operations(variables: list[_LocalPart]) -> Work:
    (variable,) = variables
    assert variable.indices is not None
    return operations.SparseSlices(variable.state, variable.gradient, variable.indices)


def _triton_batch(variables: list[_LocalPart]) -> Work:
    return _triton_kernel()([each.state for each in variables], [each.gradient for each in variables])


@functools.cache
def _triton_kernel() -> Callable[[list[VariableState[Tensor]], list[Tensor]], Work]:
    if importlib.util.find_spec("triton") is None:
        raise ImportError("fused=True on CUDA needs Triton. Install triton, or leave fused unset.")
    from tfadam._backends.torch.executors import triton_batch

    return triton_batch.TritonBatch


class _Empty(NamedTuple):
    """Variables with no elements here. Other processes may hold some, so they keep their place among the norms."""

    variables: list[_LocalPart]

    def sums_of_squares(self, settings: Settings) -> Tensor:
        moment = self.variables[0].state.m
        return torch.zeros(
            len(self.variables), dtype=torch.float64 if moment.is_cpu else moment.dtype, device=moment.device
        )

    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None:
        pass


class _ThroughCopy(NamedTuple):
    """A negated or conjugated view of weights, whose memory holds other numbers than the view stands for."""

    work: Work
    view: Tensor
    copy: Tensor

    def sums_of_squares(self, settings: Settings) -> Number:
        return self.work.sums_of_squares(settings)

    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None:
        copy = torch.view_as_complex(self.copy) if self.view.is_complex() else self.copy
        copy.copy_(self.view)
        Task(self.work, members=[]).apply(settings, clock, scale)
        self.view.copy_(copy)


_BATCHED: tuple[_MakeWork, ...] = (_cpu_batch, _dense_operations, _fused_batch, _triton_batch, _Empty)
