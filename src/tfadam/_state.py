"""The state that front ends and checkpoints exchange, and the clock inside it."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from tfadam import _rule
from tfadam._rule import Number
from tfadam._variants import VARIANTS, Settings, as_tensorflow_reads, power_type

Array: TypeAlias = npt.NDArray[Any]


@dataclass(eq=False)
class AdamState:
    """All that Adam remembers, in NumPy arrays.

    Attributes:
        m, v: The first and second moments, by variable name.
        beta1_power, beta2_power: TensorFlow's running products, beta ** (step + 1). None where
            only the count is known; an optimizer that imports the state replays them.
        step: The number of steps taken, or None where it cannot be known.
        vhat: AMSGrad's running maximum of v, or None without AMSGrad.
    """

    m: Mapping[str, Array]
    v: Mapping[str, Array]
    beta1_power: Number = None
    beta2_power: Number = None
    step: int | None = None
    vhat: Mapping[str, Array] | None = None

    def __repr__(self) -> str:
        return (
            f"AdamState({len(self.m)} variables, step={self.step}, beta1_power={self.beta1_power!s}, "
            f"beta2_power={self.beta2_power!s}, amsgrad={self.vhat is not None})"
        )


class Clock(NamedTuple):
    """Both ways of counting. Every variant keeps both, so that its state can move to any other."""

    step: int | None
    beta1_power: Number
    beta2_power: Number

    @classmethod
    def after(cls, steps: int, beta1: Number, beta2: Number) -> Self:
        return cls(steps, replay_power(beta1, steps), replay_power(beta2, steps))

    @classmethod
    def of(cls, state: AdamState, settings: Settings) -> Self:
        """The clock of `state`, with the missing half worked out as far as `settings` need it."""
        step, betas = state.step, (settings.beta1, settings.beta2)
        if step is not None and (step := operator.index(step)) < 0:
            raise ValueError(f"state.step is {step}, but must be 0 or more.")
        if state.beta1_power is None or state.beta2_power is None:
            if step is None:
                raise ValueError(
                    "the state has neither powers nor a count. Set state.step to the number of steps taken."
                )
            return cls.after(step, *betas)

        powers = [_power(name, getattr(state, name), beta) for name, beta in zip(cls._fields[1:], betas)]
        if step is None:
            step = count_steps(*zip(powers, betas))
        if step is None and (settings.scheduled or VARIANTS[settings.variant].correction.startswith("pow")):
            user = "a schedule" if settings.scheduled else f"variant={settings.variant!r}"
            raise ValueError(
                f"{user} needs the step count, and the powers ({powers[0]!s}, {powers[1]!s}) do not tell it "
                f"for betas {betas[0]!s} and {betas[1]!s}. Set state.step to the number of steps taken."
            )
        return cls(step, *powers)

    def advanced(self, settings: Settings) -> "Clock":
        return Clock(
            None if self.step is None else self.step + 1,
            _advanced(self.beta1_power, settings.beta1),
            _advanced(self.beta2_power, settings.beta2),
        )


def _power(name: str, power: Number, beta: Number) -> Number:
    if not 0 <= power < 1:
        raise ValueError(f"state.{name} is {power}, but must be in [0, 1): after t steps it is beta ** (t + 1).")
    return power_type(beta)(power)


_TINY = {dtype: np.finfo(dtype).tiny for dtype in (np.float32, np.float64)}


def _advanced(power: Number, beta: Number) -> Number:
    dtype = type(power)
    if (product := _rule.advance(power, dtype(beta))) > (tiny := _TINY[dtype]):
        return product
    # TensorFlow flushes what is subnormal after rounding at full precision; the 4 keeps that precision.
    return product if power and _rule.advance(4 * power, dtype(beta)) >= 4 * tiny else dtype(0)


def replay_power(beta: Number, steps: int) -> Number:
    """What TensorFlow's running product reads after `steps` steps. It is not `beta ** (steps + 1)`."""
    power = beta = as_tensorflow_reads(beta)
    while steps and power:
        products = np.full(min(steps, 1 << 16) + 1, beta)
        products[0] = power
        with np.errstate(under="ignore"):
            power = _advanced(np.multiply.accumulate(products[:-1])[-1], beta)
        steps -= len(products) - 1
    return power


def count_steps(*powers_and_betas: tuple[Number, Number]) -> int | None:
    """The count that these powers record. None if they have underflowed or belong to other betas."""
    pairs = [(power, as_tensorflow_reads(beta)) for power, beta in powers_and_betas]
    usable = [(power, beta) for power, beta in pairs if _TINY[type(beta)] <= power <= beta]
    if not usable:
        return None
    power, beta = max(usable, key=operator.itemgetter(1))
    steps = round(math.log(power) / math.log(beta)) - 1
    agree = all(
        math.isclose(power, replay_power(beta, steps), rel_tol=2e-5, abs_tol=_TINY[type(beta)]) for power, beta in pairs
    )
    return steps if agree else None


def moment_dtype(weights: npt.DTypeLike) -> np.dtype[Any]:
    """16-bit weights get float32 moments; all others their own dtype."""
    return np.dtype(np.float32 if np.dtype(weights).itemsize == 2 else weights)


def checked_moments(
    state: AdamState, variables: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]], amsgrad: bool
) -> dict[str, list[Array]]:
    """Copies of m, v (and vhat) for each of `variables`, given as the shape and dtype of its moments."""
    if not isinstance(state, AdamState):
        raise TypeError(f"the state is a {type(state).__name__}, but must be a tfadam.AdamState.")
    slots = {"m": state.m, "v": state.v} | ({} if state.vhat is None else {"vhat": state.vhat})
    problems = []
    if amsgrad and state.vhat is None:
        problems.append("amsgrad=True needs state.vhat (to switch AMSGrad on midway, set it to state.v)")
    if state.vhat is not None and not amsgrad:
        problems.append("the state has AMSGrad's vhat (pass amsgrad=True, or set state.vhat to None)")

    moments: dict[str, list[Array]] = {name: [] for name in variables}
    for slot, stored in slots.items():
        if missing := [name for name in variables if name not in stored]:
            problems.append(f"state.{slot} lacks {listed(missing)}")
        if unknown := [name for name in stored if name not in variables]:
            problems.append(f"state.{slot} has {listed(unknown)}, which the optimizer does not")
        for name, (shape, dtype) in variables.items():
            if name not in stored:
                continue
            array = np.asarray(stored[name])
            if array.shape != shape:
                problems.append(f"state.{slot}[{name!r}] has shape {array.shape}, but the variable has shape {shape}")
            elif array.dtype.kind in "iub" or not np.can_cast(array.dtype, dtype, "same_kind"):
                problems.append(f"state.{slot}[{name!r}] has dtype {array.dtype}, but must be {dtype}")
            else:
                moments[name].append(array.astype(dtype, order="C"))
    if problems:
        raise ValueError(f"{'; '.join(problems)}. Nothing was changed.")
    return moments


def listed(names: list[Any], most: int = 10) -> str:
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
