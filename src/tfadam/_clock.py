"""How many steps have been taken: as a count, and as TensorFlow's running products of the betas."""

import math
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

from tfadam import _rule
from tfadam._rule import Number
from tfadam._settings import Settings, as_tensorflow_reads

_SMALLEST_NORMAL = {dtype: np.finfo(dtype).tiny for dtype in (np.float32, np.float64)}
_STEPS_REPLAYED_AT_ONCE = 1 << 16


class Clock(NamedTuple):
    """Both ways of counting. Every variant keeps both, so that its state can move to any other.

    The methods are for NumPy scalars. Front ends that trace the step put tensors in the fields.
    """

    step: Number  # None if it is unknown
    beta1_power: Number
    beta2_power: Number

    @classmethod
    def after(cls, steps: int, settings: Settings) -> Self:
        return cls(steps, replay_power(settings.beta1, steps), replay_power(settings.beta2, steps))

    def advanced(self, settings: Settings) -> "Clock":
        return Clock(
            None if self.step is None else self.step + 1,
            next_power(self.beta1_power, settings.beta1),
            next_power(self.beta2_power, settings.beta2),
        )


def as_power_of(beta: Number, power: Number) -> Number:
    """Returns the power in the dtype of its beta."""
    return np.float64(power) if type(beta) is np.float64 else np.float32(power)


def next_power(power: Number, beta: Number) -> Number:
    """Returns the product, flushed to zero where TensorFlow flushes it."""
    dtype = type(power)
    smallest_normal = _SMALLEST_NORMAL[dtype]
    product = _rule.next_power(power, dtype(beta))
    if product > smallest_normal or not power:
        return product
    # What counts is whether it is subnormal after rounding at full precision. Four times larger, it has that precision.
    four = dtype(4)
    is_normal = _rule.next_power(four * power, dtype(beta)) >= four * smallest_normal
    return product if is_normal else dtype(0)


def replay_power(beta: Number, steps: int) -> Number:
    """Returns what TensorFlow's running product reads after `steps` steps. It is not `beta ** (steps + 1)`."""
    beta = as_tensorflow_reads(beta)
    power = beta
    while steps and power:
        replayed = min(steps, _STEPS_REPLAYED_AT_ONCE)
        factors = np.full(replayed, beta)
        factors[0] = power
        with np.errstate(under="ignore"):
            all_but_the_last = np.multiply.accumulate(factors)[-1]
            power = next_power(all_but_the_last, beta)
        steps -= replayed
    return power


def has_underflowed(power: Number) -> bool:
    return bool(abs(power) < _SMALLEST_NORMAL[np.float32])


class _Power(NamedTuple):
    value: Number
    beta: Number

    def tells_the_count(self) -> bool:
        return bool(_SMALLEST_NORMAL[type(self.beta)] <= self.value <= self.beta)

    def agrees_with(self, steps: int) -> bool:
        expected = replay_power(self.beta, steps)
        return math.isclose(self.value, expected, rel_tol=2e-5, abs_tol=_SMALLEST_NORMAL[type(self.beta)])


def count_steps(*, beta1_power: Number, beta2_power: Number, beta1: Number, beta2: Number) -> int | None:
    """Returns the count that the powers record. None if they have underflowed or belong to other betas."""
    powers = [_Power(beta1_power, as_tensorflow_reads(beta1)), _Power(beta2_power, as_tensorflow_reads(beta2))]
    usable = [power for power in powers if power.tells_the_count()]
    if not usable:
        return None
    slowest = max(usable, key=lambda power: power.beta)
    steps = round(math.log(slowest.value) / math.log(slowest.beta)) - 1
    return steps if all(power.agrees_with(steps) for power in powers) else None
