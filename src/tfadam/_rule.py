"""Adam's arithmetic, in operators only.

Numba compiles these functions, and TensorFlow, JAX, Keras and torch trace them. Each operator
is one rounding, so every bracket is part of the result: do not regroup.
"""

import enum
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeAlias, TypeVar

from typing_extensions import NamedTuple

# A scalar, or an array of any framework. They share operators, but no base class.
Number: TypeAlias = Any

_Tensor = TypeVar("_Tensor")
_Other = TypeVar("_Other")


class Average(enum.IntEnum):
    """Three ways to write the same moving average. Each rounds differently."""

    ADD_GAP = enum.auto()  # m + (g - m) * (1 - beta)
    WEIGHTED_SUM = enum.auto()  # m * beta + g * (1 - beta)
    SHRINK_THEN_ADD = enum.auto()  # (m - m * (1 - beta)) + g * (1 - beta)


class Decay(enum.IntEnum):
    """Where weight decay enters the step."""

    NONE = enum.auto()
    BEFORE_STEP = enum.auto()
    IN_UPDATE = enum.auto()
    AFTER_STEP = enum.auto()


class Options(NamedTuple):
    """The choices that are fixed when the rule is compiled or traced."""

    average: Average = Average.ADD_GAP
    decay: Decay = Decay.NONE
    nesterov: bool = False
    amsgrad: bool = False
    clips_by_value: bool = False
    scales_gradient: bool = False  # for norm clipping, and for torch's `maximize`
    has_gradient: bool = True  # False for the rows that a sparse gradient leaves out

    def uses_only(self, known: Iterable[str]) -> bool:
        """Whether every other option has its default. A kernel that restates the rule must ask this first."""
        return self == Options(**{name: getattr(self, name) for name in known})


class Coefficients(NamedTuple):
    """The scalars of one step, in the dtype of the arithmetic."""

    step_size: Number = 0.0  # the learning rate with the bias correction folded in: TensorFlow's alpha
    beta1: Number = 0.0
    beta2: Number = 0.0
    one_minus_beta1: Number = 0.0
    one_minus_beta2: Number = 0.0
    epsilon: Number = 0.0
    weight_decay: Number = 0.0
    decay_scale: Number = 0.0  # the learning rate, or 1 where decay is not scaled by it
    clipvalue: Number = 0.0


class VariableState(NamedTuple, Generic[_Tensor]):
    """A variable's weights and their moments. Only AMSGrad has `vhat`, the largest v so far."""

    w: _Tensor
    m: _Tensor
    v: _Tensor
    vhat: _Tensor | None = None

    def tensors(self) -> list[_Tensor]:
        return [tensor for tensor in (self.w, self.m, self.v, self.vhat) if tensor is not None]

    def map(self, function: Callable[[_Tensor], _Other]) -> "VariableState[_Other]":
        return VariableState(*[function(tensor) for tensor in self.tensors()])


class Ops(NamedTuple):
    """What operators cannot say, as each backend spells it."""

    sqrt: Callable[[Number], Number]
    guard: Callable[[Number], Number]  # makes a product round on its own: no fused multiply-add, no regrouping
    maximum: Callable[[Number, Number], Number]
    minimum: Callable[[Number, Number], Number]


def unguarded(product: Number) -> Number:
    """Returns the guard of a backend that rounds every operation on its own anyway."""
    return product


def update(
    options: Options, scalars: Coefficients, ops: Ops, state: VariableState[Number], g: Number
) -> VariableState[Number]:
    """Returns one variable's state after a step with the gradient `g`."""
    w, m, v, vhat = state
    if options.decay == Decay.BEFORE_STEP:
        w = decayed(scalars, ops, w)

    g_squared = ops.guard(g * g) if options.has_gradient else g
    m = moving_average(options, ops, m, g, scalars.beta1, scalars.one_minus_beta1)
    v = moving_average(options, ops, v, g_squared, scalars.beta2, scalars.one_minus_beta2)
    if options.amsgrad:
        vhat = ops.maximum(vhat, v)

    if options.has_gradient or not options.nesterov:  # TensorFlow's Nadam leaves absent rows where they are
        direction = m
        if options.nesterov:
            direction = ops.guard(g * scalars.one_minus_beta1) + ops.guard(m * scalars.beta1)
        denominator = ops.sqrt(vhat if options.amsgrad else v) + scalars.epsilon
        if options.decay == Decay.IN_UPDATE:
            w = w - ops.guard((direction / denominator + ops.guard(w * scalars.weight_decay)) * scalars.step_size)
        else:
            w = w - (direction * scalars.step_size) / denominator
    elif options.decay == Decay.IN_UPDATE:
        w = decayed(scalars, ops, w)

    if options.decay == Decay.AFTER_STEP:
        w = decayed(scalars, ops, w)
    return VariableState(w, m, v, vhat)


def moving_average(
    options: Options, ops: Ops, old: Number, new: Number, beta: Number, one_minus_beta: Number
) -> Number:
    if options.average == Average.ADD_GAP:
        return old + ops.guard((new - old) * one_minus_beta)
    if options.average == Average.WEIGHTED_SUM:
        kept = ops.guard(old * beta)
    else:
        kept = old - ops.guard(old * one_minus_beta)
    return kept + ops.guard(new * one_minus_beta) if options.has_gradient else kept


def decayed(scalars: Coefficients, ops: Ops, w: Number) -> Number:
    return w - ops.guard(ops.guard(w * scalars.weight_decay) * scalars.decay_scale)


def clip(options: Options, scalars: Coefficients, ops: Ops, g: Number, scale: Number) -> Number:
    """Returns the gradient that `update` receives. Sparse slices come here before duplicates are summed."""
    if options.clips_by_value:
        g = ops.maximum(ops.minimum(g, scalars.clipvalue), -scalars.clipvalue)
    if options.scales_gradient:
        g = ops.guard(g * scale)
    return g


def step_size(ops: Ops, rate: Number, bias_correction1: Number, bias_correction2: Number, regrouped: bool) -> Number:
    """Returns the learning rate, corrected for moments that started at zero. Each correction is 1 - beta ** t."""
    if regrouped:
        return ops.guard(rate * (ops.sqrt(bias_correction2) / bias_correction1))
    return ops.guard(rate * ops.sqrt(bias_correction2)) / bias_correction1


def next_power(power: Number, beta: Number) -> Number:
    """Returns the next running product.

    A power starts at beta and advances after each step, so it reads beta ** (steps + 1).
    """
    return power * beta
