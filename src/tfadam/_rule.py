"""Adam's arithmetic, in operators only.

Numba compiles these functions, and TensorFlow, JAX, Keras and torch trace them. Each operator
is one rounding, so every bracket is part of the result: do not regroup.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Number: TypeAlias = Any  # a scalar, or an array of any framework

# Three roundings of the same moving average.
GAP = 0  # m + (g - m) * (1 - beta)
SCALE = 1  # m * beta + g * (1 - beta)
SHRINK = 2  # (m - m * (1 - beta)) + g * (1 - beta)

# Where weight decay enters the step.
NEVER, BEFORE, INSIDE, AFTER = range(4)


class Ops(NamedTuple):
    """What operators cannot say, as each executor spells it."""

    sqrt: Callable[[Number], Number]
    guard: Callable[[Number], Number]  # makes a product round on its own: no FMA, no regrouping
    maximum: Callable[[Number, Number], Number]
    minimum: Callable[[Number, Number], Number]


def unguarded(product: Number) -> Number:
    """The guard of an executor that rounds every operation on its own anyway."""
    return product


class Form(NamedTuple):
    """The choices that are fixed when the rule is compiled or traced."""

    average: int = GAP
    decay: int = NEVER
    nesterov: bool = False
    amsgrad: bool = False
    clamps: bool = False
    scales: bool = False
    present: bool = True  # False for the rows that a sparse gradient leaves out


class Coefficients(NamedTuple):
    """The scalars of one step, in the dtype of the arithmetic."""

    alpha: Number = 0.0  # the learning rate, with the bias correction folded in
    beta1: Number = 0.0
    beta2: Number = 0.0
    gain1: Number = 0.0  # 1 - beta1
    gain2: Number = 0.0
    epsilon: Number = 0.0
    decay: Number = 0.0
    decay_rate: Number = 0.0  # the learning rate, or 1 where decay is not scaled by it
    limit: Number = 0.0  # of clipvalue


def update(
    form: Form, k: Coefficients, ops: Ops, w: Number, m: Number, v: Number, vhat: Number, g: Number
) -> tuple[Number, Number, Number, Number]:
    """One step: the new w, m, v and vhat. Only AMSGrad reads `vhat`, only present rows read `g`."""
    if form.decay == BEFORE:
        w = decayed(k, ops, w)

    m = average(form, ops, m, g, k.beta1, k.gain1)
    v = average(form, ops, v, ops.guard(g * g) if form.present else g, k.beta2, k.gain2)
    if form.amsgrad:
        vhat = ops.maximum(vhat, v)

    if form.present or not form.nesterov:  # TF's Nadam leaves absent rows where they are
        direction = ops.guard(g * k.gain1) + ops.guard(m * k.beta1) if form.nesterov else m
        root = ops.sqrt(vhat if form.amsgrad else v) + k.epsilon
        if form.decay == INSIDE:
            w = w - ops.guard((direction / root + ops.guard(w * k.decay)) * k.alpha)
        else:
            w = w - (direction * k.alpha) / root
    elif form.decay == INSIDE:
        w = decayed(k, ops, w)

    if form.decay == AFTER:
        w = decayed(k, ops, w)
    return w, m, v, vhat


def average(form: Form, ops: Ops, old: Number, new: Number, beta: Number, gain: Number) -> Number:
    if form.average == GAP:
        return old + ops.guard((new - old) * gain)
    kept = ops.guard(old * beta) if form.average == SCALE else old - ops.guard(old * gain)
    return kept + ops.guard(new * gain) if form.present else kept


def decayed(k: Coefficients, ops: Ops, w: Number) -> Number:
    return w - ops.guard(ops.guard(w * k.decay) * k.decay_rate)


def clip(form: Form, k: Coefficients, ops: Ops, g: Number, scale: Number) -> Number:
    """The gradient that `update` receives. Sparse slices come here before duplicates are summed."""
    if form.clamps:
        g = ops.maximum(ops.minimum(g, k.limit), -k.limit)
    if form.scales:
        g = ops.guard(g * scale)
    return g


def norm_scale(ops: Ops, squares: Number, limit: Number) -> Number:
    """What brings a gradient with this sum of squares within `limit`."""
    return limit / ops.maximum(ops.sqrt(squares), limit)


def global_norm_scale(ops: Ops, squares: Number, limit: Number) -> Number:
    """As `norm_scale`; but an infinite norm makes every gradient NaN, as it does in TensorFlow."""
    return norm_scale(ops, squares, limit) + (squares - squares)


def norm_scales(ops: Ops, squares: list[Number], each_limit: Number, global_limit: Number) -> list[Number]:
    """A scale for each sum of squares, under whichever limit is not None."""
    if global_limit is None:
        return [norm_scale(ops, each, each_limit) for each in squares]
    return [global_norm_scale(ops, sum(squares), global_limit)] * len(squares)


def step_size(ops: Ops, rate: Number, fill1: Number, fill2: Number, regrouped: bool) -> Number:
    """Alpha. A fill is 1 - beta ** t: how much of a moment is gradients, not its initial zero."""
    if regrouped:
        return ops.guard(rate * (ops.sqrt(fill2) / fill1))
    return ops.guard(rate * ops.sqrt(fill2)) / fill1


def advance(power: Number, beta: Number) -> Number:
    """A power starts at beta and advances after each step, so it reads beta ** (steps + 1)."""
    return power * beta
