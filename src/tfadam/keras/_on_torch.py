"""A step on Keras's torch backend, by the same tasks as `tfadam.torch.Adam`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import keras
import numpy as np
import torch
from keras.src.backend.common.stateless_scope import in_stateless_scope
from torch import Tensor

from tfadam import _clock
from tfadam._backends.torch import arithmetic, step
from tfadam._backends.torch.dispatch import GroupStep, Path
from tfadam._backends.torch.planner import Planner
from tfadam._clock import Clock
from tfadam._gradients import gradient_checks
from tfadam._rule import Number, VariableState
from tfadam._settings import Settings
from tfadam._support.interrupts import NativeCall
from tfadam.keras import _traced
from tfadam.keras._variables import Update, name_of


class Stepper:
    takes_sparse_gradients = False
    clips_while_updating = True

    def __init__(self) -> None:
        self._planners: dict[bool, Planner] = defaultdict(Planner)  # for the variables that decay, and for the others

    def __reduce__(self) -> tuple[type["Stepper"], tuple[()]]:
        return Stepper, ()  # a copy must not keep the addresses of the original's tensors

    def can_count_the_step(self) -> bool:
        return not _must_assign()

    def run_whole(self, work: Callable[[], object], gradients: Sequence[object]) -> None:
        is_on_the_cpu = all(each.is_cpu for each in gradients if isinstance(each, Tensor))
        if _must_assign() or not is_on_the_cpu:
            work()
        else:
            step.run_whole(work)

    def clipped(self, gradients: Sequence[Tensor], settings: Settings) -> list[Tensor]:
        return _traced.clipped(arithmetic.TENSOR_OPS, gradients, settings)

    def needs_keras_loop(self) -> bool:
        return False

    def checked(self, gradient: Tensor, variable: keras.Variable) -> Tensor:
        weights = _tensor_of(variable)
        if not isinstance(gradient, Tensor) or gradient.device != weights.device:
            gradient = keras.ops.convert_to_tensor(gradient).to(weights.device)
        if gradient.shape != weights.shape:
            gradient_checks.check_dense_shape(name_of(variable), gradient.shape, weights.shape)
        if gradient.dtype != weights.dtype:
            gradient = gradient.to(torch.promote_types(weights.dtype, torch.float32))
        return gradient

    def update(self, updates: Sequence[Update], settings: Settings, clock: Clock, counts: bool = False) -> None:
        if _must_assign():
            _update_by_assignment(updates, settings, clock)
            return
        settings = settings._replace(
            learning_rate=_scalar(settings.learning_rate), weight_decay=_scalar(settings.weight_decay)
        )
        numbers = Clock._make(map(_scalar, clock))
        steps = [
            self._gather([update for update in updates if update.decays == decays], settings, numbers, decays)
            for decays in dict.fromkeys(update.decays for update in updates)
        ]
        advance_clock: list[NativeCall] = []
        if counts:
            advance_clock = [
                partial(_tensor_of(clock.step).add_, 1),
                _advancing(clock.beta1_power, settings.beta1),
                _advancing(clock.beta2_power, settings.beta2),
            ]
        step.take(steps, advance_clock)

    def _gather(self, updates: list[Update], settings: Settings, clock: Clock, decays: bool) -> GroupStep:
        settings = settings if decays else settings.without_decay()
        variables = zip(*[update.variables for update in updates])
        columns = [list(map(_tensor_of, column)) for column in variables if column[0] is not None]
        gradients = [update.gradient for update in updates]
        planner = self._planners[decays]
        if repeated := planner.repeat(settings, clock, range(len(updates)), columns, gradients, Path.DEFAULT):
            return repeated
        states = dict(enumerate(map(VariableState, *columns)))
        return planner.plan(settings, clock, states, dict(enumerate(gradients)), Path.DEFAULT)

    def advance(self, power: keras.Variable, beta: float) -> None:
        if _must_assign():
            with arithmetic.flushing_subnormals(power.value.device):
                power.assign(_traced.next_power(power, beta))
        else:
            _advancing(power, beta)()


def _tensor_of(variable: keras.Variable) -> Tensor:
    """Returns the variable's own tensor. `value` looks for Keras's scopes, which would be half of a small step."""
    return variable._value


def _advancing(power: keras.Variable, beta: float) -> NativeCall:
    tensor = _tensor_of(power)
    if tensor.is_cpu:
        return partial(tensor.fill_, float(_clock.next_power(np.float32(tensor.item()), beta)))
    return partial(tensor.mul_, beta)


def _must_assign() -> bool:
    """Returns whether the step must be made of assignments.

    A stateless scope and torch.compile record assignments, and would miss what a kernel writes.
    """
    return torch.compiler.is_compiling() or in_stateless_scope()


def _update_by_assignment(updates: Sequence[Update], settings: Settings, clock: Clock) -> None:
    with arithmetic.flushing_subnormals(updates[0].gradient.device):
        gradients = _traced.clipped(arithmetic.TENSOR_OPS, [update.gradient for update in updates], settings)
        clipped = [update._replace(gradient=g) for update, g in zip(updates, gradients)]
        _traced.update(arithmetic.TENSOR_OPS, clipped, settings.without_clipping(), clock)


def _scalar(value: Number) -> Number:
    """Returns a tensor on the CPU as a number. One on a device stays there, since reading it would wait."""
    tensor = _tensor_of(value) if isinstance(value, keras.Variable) else value
    if not isinstance(tensor, Tensor) or not tensor.is_cpu:
        return tensor
    return arithmetic.on_host(tensor) if tensor.is_floating_point() else int(tensor)
