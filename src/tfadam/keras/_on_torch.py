"""A step on Keras's torch backend, by the same tasks as `tfadam.torch.Adam`."""

from collections.abc import Callable, Sequence

import keras
import numpy as np
import torch
from keras.src.backend.common.stateless_scope import in_stateless_scope
from torch import Tensor

from tfadam import _clock, _gradients
from tfadam._backends.torch import arithmetic, dispatch, norms
from tfadam._backends.torch.plan import Plan
from tfadam._clock import Clock
from tfadam._rule import Number
from tfadam._settings import Settings
from tfadam.keras import _traced
from tfadam.keras._variables import Update, name_of, unwrapped


class Stepper:
    takes_sparse_gradients = False
    clips_while_updating = True

    def __init__(self) -> None:
        self._plans: dict[bool, Plan | None] = {}  # for the variables that decay, and for the others

    def __reduce__(self) -> tuple[type["Stepper"], tuple[()]]:
        return Stepper, ()  # a copy must not keep the addresses of the original's tensors

    def run_whole(self, step: Callable[[], object], gradients: Sequence[object]) -> None:
        is_on_the_cpu = all(each.is_cpu for each in gradients if isinstance(each, Tensor))
        if _must_assign() or not is_on_the_cpu:
            step()
        else:
            dispatch.run_whole(step, tasks=())

    def clipped(self, gradients: Sequence[Tensor], settings: Settings) -> list[Tensor]:
        return _traced.clipped(arithmetic.TENSOR_OPS, gradients, settings)

    def needs_keras_loop(self) -> bool:
        return False

    def checked(self, gradient: Tensor, variable: keras.Variable) -> Tensor:
        weights = variable.value
        if not isinstance(gradient, Tensor) or gradient.device != weights.device:
            gradient = keras.ops.convert_to_tensor(gradient).to(weights.device)
        if gradient.shape != weights.shape:
            _gradients.check_dense_shape(name_of(variable), gradient.shape, weights.shape)
        if gradient.dtype != weights.dtype:
            gradient = gradient.to(torch.promote_types(weights.dtype, torch.float32))
        return gradient

    def update(self, updates: Sequence[Update], settings: Settings, clock: Clock) -> None:
        if _must_assign():
            _update_by_assignment(updates, settings, clock)
            return
        settings = settings._replace(
            learning_rate=_scalar(settings.learning_rate), weight_decay=_scalar(settings.weight_decay)
        )
        clock = Clock._make(map(_scalar, clock))
        groups = [
            self._gather([update for update in updates if update.decays == decays], settings, decays)
            for decays in dict.fromkeys(update.decays for update in updates)
        ]
        for group, scales in zip(groups, norms.scales(groups)):
            dispatch.apply(group.tasks, group.settings, clock, scales)
            torch.autograd.graph.increment_version(group.params)

    def _gather(self, updates: list[Update], settings: Settings, decays: bool) -> norms.GroupUpdate:
        states = [update.variables.map(unwrapped) for update in updates]
        updated = [tensor for column in zip(*(state.tensors() for state in states)) for tensor in column]
        gradients = [update.gradient for update in updates]
        plan = self._plans.get(decays)
        tasks = plan.tasks(updated, gradients) if plan else None
        if tasks is None:
            tasks = dispatch.sort(states, gradients, dispatch.Path.DEFAULT)
            self._plans[decays] = Plan.if_possible(tasks, updated, gradients)
        params = [state.w for state in states]
        return norms.GroupUpdate(settings if decays else settings.without_decay(), params, gradients, tasks)

    def advance(self, power: keras.Variable, beta: float) -> None:
        tensor = power.value
        if _must_assign():
            with arithmetic.flushing_subnormals(tensor.device):
                power.assign(_traced.next_power(power, beta))
        elif tensor.is_cpu:
            tensor.fill_(float(_clock.next_power(np.float32(tensor.item()), beta)))
        else:
            tensor.mul_(beta)


def _must_assign() -> bool:
    """A stateless scope and torch.compile record assignments, and would miss what a kernel writes."""
    return torch.compiler.is_compiling() or in_stateless_scope()


def _update_by_assignment(updates: Sequence[Update], settings: Settings, clock: Clock) -> None:
    with arithmetic.flushing_subnormals(updates[0].gradient.device):
        gradients = _traced.clipped(arithmetic.TENSOR_OPS, [update.gradient for update in updates], settings)
        clipped = [update._replace(gradient=g) for update, g in zip(updates, gradients)]
        _traced.update(arithmetic.TENSOR_OPS, clipped, settings.without_clipping(), clock)


def _scalar(value: Number) -> Number:
    """A tensor on the CPU is read. One on a device stays there, since reading it would wait."""
    tensor = unwrapped(value)
    if not isinstance(tensor, Tensor) or not tensor.is_cpu:
        return tensor
    return arithmetic.on_host(tensor) if tensor.is_floating_point() else int(tensor)
