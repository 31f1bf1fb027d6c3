"""Pieces of a step that any backend can trace.

`keras.ops` promotes dtypes and hides the guard, so the rule runs on the backend's own operators: `ops`.
"""

from collections.abc import Sequence

import keras

from tfadam import _coefficients, _rule
from tfadam._clock import Clock
from tfadam._gradients import clipping
from tfadam._rule import Number, Ops, VariableState
from tfadam._settings import Settings
from tfadam.keras._variables import Update, cast, dtype_of, widened


def clipped(ops: Ops, gradients: Sequence[Number], settings: Settings) -> list[Number]:
    return clipping.clipped(
        ops,
        [widened(gradient) for gradient in gradients],
        settings,
        cast_like=lambda value, like: cast(value, dtype_of(like)),
        reduce_sum=keras.ops.sum,
    )


def update(ops: Ops, updates: Sequence[Update], settings: Settings, clock: Clock) -> None:
    """Updates by assignment alone, so that it works in a stateless scope."""
    scalars = {
        dtype: _coefficients.coefficients(settings, _scalar_math(ops, dtype), clock)
        for dtype in {dtype_of(each.variables.m) for each in updates}
    }
    for variables, gradient, decays in updates:
        dtype = dtype_of(variables.m)
        options = (settings if decays else settings.without_decay()).options()
        old = VariableState(*[cast(variable, dtype) for variable in variables.tensors()])
        new = _rule.update(options, scalars[dtype], ops, old, cast(gradient, dtype))
        for variable, value in zip(variables.tensors(), new.tensors()):
            variable.assign(value)


def _scalar_math(ops: Ops, dtype: str) -> _coefficients.ScalarMath:
    return _coefficients.traced_math(ops, lambda value: cast(value, dtype), keras.ops)


def next_power(power: keras.Variable, beta: float) -> Number:
    return _rule.next_power(cast(power, "float32"), cast(beta, "float32"))
