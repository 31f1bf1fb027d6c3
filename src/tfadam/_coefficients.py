"""From settings and a clock to the scalars that the rule multiplies by, rounded as each variant rounds them."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

from tfadam import _rule
from tfadam._clock import Clock
from tfadam._rule import Coefficients, Number, Ops
from tfadam._settings import Settings, as_tensorflow_reads
from tfadam._variants import BiasCorrection


class ScalarMath(NamedTuple):
    """How one framework computes with scalars of one dtype."""

    ops: Ops
    cast: Callable[[Number], Number]
    # From beta and t to 1 - beta ** t, without the cancellation that float32 suffers.
    precise_bias_correction: Callable[[Number, Number], Number]


def coefficients(settings: Settings, scalar_math: ScalarMath, clock: Clock, sparse: bool = False) -> Coefficients:
    """Returns the scalars of the step that follows those on the clock."""
    uncorrected = uncorrected_coefficients(settings, scalar_math)
    return uncorrected._replace(step_size=corrected_step_size(settings, scalar_math, uncorrected, clock, sparse))


def uncorrected_coefficients(settings: Settings, scalar_math: ScalarMath) -> Coefficients:
    """Returns all that does not depend on the clock. The step size is still the bare learning rate."""
    variant = settings.traits
    cast = scalar_math.cast

    def read(name: str) -> Number:
        value = getattr(settings, name)
        return cast(as_tensorflow_reads(value) if name in variant.rounded_to_float32 else value)

    one = cast(1.0)  # under NumPy 1, a Python 1 would turn a float32 scalar into a float64
    rate, beta1, beta2 = read("learning_rate"), read("beta1"), read("beta2")
    return Coefficients(
        step_size=rate,
        beta1=beta1,
        beta2=beta2,
        one_minus_beta1=cast(_one_minus(settings.beta1)) if variant.one_minus_beta_in_float64 else one - beta1,
        one_minus_beta2=cast(_one_minus(settings.beta2)) if variant.one_minus_beta_in_float64 else one - beta2,
        epsilon=read("epsilon"),
        weight_decay=read("weight_decay"),
        decay_scale=rate if variant.decay_scaled_by_rate else one,
        clipvalue=cast(math.inf if settings.clipvalue is None else settings.clipvalue),
    )


def _one_minus(beta: Number) -> Number:
    """Returns 1 - beta in the beta's own precision, which for a Python float is float64."""
    return np.float32(1) - beta if isinstance(beta, np.float32) else 1 - beta


def corrected_step_size(
    settings: Settings, scalar_math: ScalarMath, uncorrected: Coefficients, clock: Clock, sparse: bool = False
) -> Number:
    variant = settings.traits
    cast = scalar_math.cast
    one = cast(1.0)
    if variant.bias_correction is BiasCorrection.RUNNING_PRODUCT:
        correction1 = one - cast(clock.beta1_power)
        correction2 = one - cast(clock.beta2_power)
    elif variant.bias_correction is BiasCorrection.POW:
        t = cast(clock.step + 1)
        correction1 = one - uncorrected.beta1**t
        correction2 = one - uncorrected.beta2**t
    elif variant.bias_correction is BiasCorrection.POW_IN_FLOAT64:
        correction1 = scalar_math.precise_bias_correction(settings.beta1, clock.step + 1)
        correction2 = scalar_math.precise_bias_correction(settings.beta2, clock.step + 1)
    else:
        return uncorrected.step_size
    regrouped = sparse and variant.regroups_sparse_step_size and not settings.lazy  # Addons' LazyAdam does not
    return _rule.step_size(scalar_math.ops, uncorrected.step_size, correction1, correction2, regrouped)


def _host_math(dtype: type[np.float32] | type[np.float64]) -> ScalarMath:
    """Returns the arithmetic of NumPy's scalars.

    Their `**`, unlike that of arrays, is the C pow that TensorFlow uses.
    """
    smallest_normal = np.finfo(dtype).tiny

    def sqrt(value: Number) -> Number:
        return dtype(math.sqrt(value))  # a float64 root rounds to the correct float32 one, and is quicker than a ufunc

    def flushed(product: Number) -> Number:
        return product * dtype(0) if abs(product) < smallest_normal else product

    return ScalarMath(
        ops=Ops(sqrt=sqrt, guard=flushed, maximum=np.maximum, minimum=np.minimum),
        cast=dtype,
        precise_bias_correction=lambda beta, t: dtype(1 - float(beta) ** t),
    )


_HOST_FLOAT32 = _host_math(np.float32)
_HOST_FLOAT64 = _host_math(np.float64)


def host_math(weight_dtype: str) -> ScalarMath:
    """Returns the arithmetic for scalars that are computed in Python. 16-bit weights get float32."""
    return _HOST_FLOAT64 if weight_dtype == "float64" else _HOST_FLOAT32


def traced_math(ops: Ops, cast: Callable[[Number], Number], functions: ModuleType) -> ScalarMath:
    """Returns the arithmetic of a framework that may lack float64. `functions` is its module with expm1 and log1p."""

    def precise_bias_correction(beta: Number, t: Number) -> Number:
        return -functions.expm1(cast(t) * functions.log1p(cast(beta - 1)))

    return ScalarMath(ops=ops, cast=cast, precise_bias_correction=precise_bias_correction)
