"""One step over NumPy arrays: each variable takes the way to the CPU kernel that its strides allow."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfadam import _rule
from tfadam._clock import Clock
from tfadam._cpu import memory
from tfadam._cpu.dense import ContiguousBatch, StridedVariable, as_reals, dtype_name
from tfadam._cpu.job import address
from tfadam._cpu.sparse import SparseVariable
from tfadam._cpu.threads import ThreadPool
from tfadam._gradients import clipping
from tfadam._numpy import gradients
from tfadam._numpy.gradients import Gradient, IndexedSlices
from tfadam._rule import Number, VariableState
from tfadam._settings import Settings
from tfadam._state import Array
from tfadam._support import interrupts
from tfadam._support.interrupts import NativeCall

_POOL = ThreadPool()
_ARRAY_OPS = _rule.Ops(sqrt=np.sqrt, guard=_rule.unguarded, maximum=np.maximum, minimum=np.minimum)


class _BatchKey(NamedTuple):
    """What the variables of one batch have in common."""

    dtype: str
    decays: bool


class _Parameter:
    def __init__(self, name: str, state: VariableState[Array], decays: bool, shares_memory: bool) -> None:
        self.name = name
        self.decays = decays
        self.callers_array = state.w
        # A view of our own: it keeps its shape, and NumPy will not move memory that has a view.
        self.state = state._replace(w=state.w.view(np.ndarray))
        self.shape = state.w.shape
        self.dtype = state.w.dtype
        reals = as_reals(self.state.w)
        self.length = reals.size
        self.batch_key = _BatchKey(dtype_name(reals.dtype), decays)
        # The strides that a gradient needs to join a batch. Moments are contiguous, so weights in their order are too.
        is_contiguous = all(_element_strides(array) == _element_strides(state.m) for array in state.tensors())
        self.batch_strides = state.w.strides if is_contiguous and not shares_memory else None


def _element_strides(array: Array) -> list[float]:
    return [stride / array.itemsize for size, stride in zip(array.shape, array.strides) if size > 1]


class _Work(NamedTuple):
    work: ContiguousBatch | StridedVariable | SparseVariable
    decays: bool


class _Members(NamedTuple):
    """The variables of one batch in this step, and where their gradients are."""

    variables: list[_Parameter]
    gradient_addresses: list[int]


class Stepper:
    def __init__(self, states: Mapping[str, VariableState[Array]], excluded_from_decay: frozenset[str]) -> None:
        spans = {name: memory.span_of_array(state.w) for name, state in states.items()}
        self._weight_spans = memory.Spans(list(spans.values()))
        self._variables = [
            _Parameter(
                name,
                state,
                decays=name not in excluded_from_decay,
                shares_memory=self._weight_spans.is_shared(spans[name]),
            )
            for name, state in states.items()
        ]
        self._last_batches: dict[_BatchKey, tuple[list[_Parameter], ContiguousBatch]] = {}

    def step(self, grads: list[Gradient], settings: Settings, clock: Clock, count_it: NativeCall) -> None:
        tasks = self._tasks(grads)
        scales = _norm_scales(tasks, settings) if settings.clips_by_norm else [1.0 for _ in tasks]
        updates = [
            (task.work, settings if task.decays else settings.without_decay(), scale)
            for task, scale in zip(tasks, scales)
        ]
        calls = [
            call
            for work, own, scale in updates
            if isinstance(work, ContiguousBatch) and (call := work.native_call(own, clock, scale))
        ]
        if len(calls) == len(updates):
            interrupts.at_once([*calls, count_it])
            return

        def in_python() -> None:
            for work, own, scale in updates:
                work.apply(own, clock, scale)
            count_it()

        interrupts.aside(in_python)

    def _tasks(self, grads: list[Gradient]) -> list[_Work]:
        """Checks every gradient. One that is converted replaces the original in `grads`, which keeps it alive."""
        tasks = []
        batches: dict[_BatchKey, _Members] = {}
        for position, (variable, g) in enumerate(zip(self._variables, grads)):
            if g is None:
                continue
            if not variable.callers_array.flags.writeable:
                raise gradients.read_only(variable.name)
            if isinstance(g, IndexedSlices):
                tasks.append(_Work(self._sparse(variable, g), variable.decays))
                continue
            if type(g) is not np.ndarray or g.dtype is not variable.dtype or g.shape != variable.shape:
                g = gradients.checked_dense(variable.name, g, variable.state.w)
                grads[position] = g

            start = address(g)
            if g.strides != variable.batch_strides or self._weight_spans.count_overlapping(start, start + g.nbytes) > 0:
                tasks.append(
                    _Work(StridedVariable(variable.state, self._apart_from_weights(g), _POOL), variable.decays)
                )
                continue
            members = batches.get(variable.batch_key)
            if members is None:
                members = batches[variable.batch_key] = _Members([], [])
            members.variables.append(variable)
            members.gradient_addresses.append(start)
        return tasks + [_Work(self._batch(key, members), key.decays) for key, members in batches.items()]

    def _sparse(self, variable: _Parameter, gradient: IndexedSlices) -> SparseVariable:
        slices = gradients.checked_sparse(variable.name, gradient, variable.state.w)
        return SparseVariable(
            variable.state, self._apart_from_weights(slices.values), slices.indices[np.newaxis], _POOL
        )

    def _batch(self, key: _BatchKey, members: _Members) -> ContiguousBatch:
        """Returns the batch of these variables.

        The last step's batch serves again if the same variables have gradients.
        """
        last_variables, batch = self._last_batches.get(key, (None, None))
        if batch is None or last_variables != members.variables:
            batch = ContiguousBatch(
                dtype=key.dtype,
                gradient_dtype=key.dtype,
                lengths=[variable.length for variable in members.variables],
                addresses=[variable.state.map(address) for variable in members.variables],
                pool=_POOL,
            )
            self._last_batches[key] = (members.variables, batch)
        batch.set_gradients(members.gradient_addresses)
        return batch

    def _apart_from_weights(self, gradient: Array) -> Array:
        """Returns the gradient, or a copy if it shares memory with weights.

        A gradient can be a view of weights, as in a bilinear loss. The step must not change it.
        """
        span = memory.span_of_array(gradient)
        return gradient.copy() if self._weight_spans.count_overlapping(span.start, span.end) > 0 else gradient


def _norm_scales(tasks: Sequence[_Work], settings: Settings) -> list[Number]:
    sums_of_squares = [task.work.sums_of_squares(settings) for task in tasks]
    with np.errstate(invalid="ignore"):
        return clipping.norm_scales(
            _ARRAY_OPS, sums_of_squares, settings, total=lambda vectors: sum(vector.sum() for vector in vectors)
        )
