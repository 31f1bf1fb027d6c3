"""The state that front ends and checkpoints exchange, and the checks on it when it is imported."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from tfadam._clock import Clock, as_power_of, count_steps  # pickles of format 1 look for Clock here
from tfadam._rule import Number
from tfadam._settings import Settings
from tfadam._support.messages import listed

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]


@dataclass(eq=False)
class AdamState:
    """All that Adam remembers, in NumPy arrays.

    Attributes:
        m: The first moments, by variable name.
        v: The second moments, by variable name.
        beta1_power: TensorFlow's running product, beta1 ** (step + 1). None where only the count is known;
            an optimizer that imports the state replays it.
        beta2_power: The same for beta2.
        step: The number of steps taken, or None where it cannot be known.
        vhat: AMSGrad's running maximum of v, or None without AMSGrad.
    """

    m: Mapping[str, Array]
    v: Mapping[str, Array]
    beta1_power: Number = None
    beta2_power: Number = None
    step: int | None = None
    vhat: Mapping[str, Array] | None = None
    _variant: str | None = field(default=None, init=False)  # of the optimizer that exported it

    def __repr__(self) -> str:
        return (
            f"AdamState({len(self.m)} variables, step={self.step}, beta1_power={self.beta1_power!s}, "
            f"beta2_power={self.beta2_power!s}, amsgrad={self.vhat is not None})"
        )


def slot_names(amsgrad: bool) -> tuple[str, ...]:
    """Returns the names of the slots, which is TensorFlow's word for the kinds of moment."""
    return ("m", "v", "vhat") if amsgrad else ("m", "v")


def slots_of(state: AdamState) -> dict[str, Mapping[str, Array]]:
    return {slot: getattr(state, slot) for slot in slot_names(amsgrad=state.vhat is not None)}


def state_from(slots: Mapping[str, Mapping[str, Array]], clock: Clock, variant: str) -> AdamState:
    state = AdamState(m=slots["m"], v=slots["v"], vhat=slots.get("vhat"), **clock._asdict())
    state._variant = variant
    return state


def exporting_variant(state: AdamState) -> str | None:
    return state._variant


def moment_dtype(weights: npt.DTypeLike) -> DType:
    """Returns float32 for 16-bit weights, and their own dtype for all others."""
    return np.dtype(np.float32 if np.dtype(weights).itemsize == 2 else weights)


def checked_clock(state: AdamState, settings: Settings) -> Clock:
    """Returns the clock of `state`, with the missing half worked out as far as `settings` need it."""
    step = None if state.step is None else operator.index(state.step)
    if step is not None and step < 0:
        raise ValueError(f"state.step is {step}, but must be 0 or more.")
    if state.beta1_power is None or state.beta2_power is None:
        if step is None:
            raise ValueError("the state has neither powers nor a count. Set state.step to the number of steps taken.")
        return Clock.after(step, settings)

    beta1_power = _checked_power("beta1_power", state.beta1_power, settings.beta1)
    beta2_power = _checked_power("beta2_power", state.beta2_power, settings.beta2)
    if step is None:
        step = count_steps(beta1_power=beta1_power, beta2_power=beta2_power, beta1=settings.beta1, beta2=settings.beta2)
    if step is None and (settings.has_schedule or settings.traits.needs_step_count):
        user = "a schedule" if settings.has_schedule else f"variant={settings.variant!r}"
        raise ValueError(
            f"{user} needs the step count, and the powers ({beta1_power!s}, {beta2_power!s}) do not tell it "
            f"for betas {settings.beta1!s} and {settings.beta2!s}. Set state.step to the number of steps taken."
        )
    return Clock(step, beta1_power, beta2_power)


def _checked_power(name: str, power: Number, beta: Number) -> Number:
    if not 0 <= power < 1:
        raise ValueError(f"state.{name} is {power}, but must be in [0, 1): after t steps it is beta ** (t + 1).")
    return as_power_of(beta, power)


class MomentSpec(NamedTuple):
    """What the moments of one variable must look like."""

    shape: Shape
    dtype: DType


def _amsgrad_problems(state: AdamState, amsgrad: bool) -> list[str]:
    if amsgrad and state.vhat is None:
        return ["amsgrad=True needs state.vhat (to switch AMSGrad on midway, set it to state.v)"]
    if state.vhat is not None and not amsgrad:
        return ["the state has AMSGrad's vhat (pass amsgrad=True, or set state.vhat to None)"]
    return []


def check_amsgrad(state: AdamState, amsgrad: bool) -> None:
    for problem in _amsgrad_problems(state, amsgrad):
        raise ValueError(f"{problem}. Nothing was changed.")


def checked_moments(state: AdamState, specs: Mapping[str, MomentSpec], amsgrad: bool) -> dict[str, dict[str, Array]]:
    """Returns copies of the moments, by slot and then by variable."""
    if not isinstance(state, AdamState):
        raise TypeError(f"the state is a {type(state).__name__}, but must be a tfadam.AdamState.")
    problems = _amsgrad_problems(state, amsgrad)
    copies: dict[str, dict[str, Array]] = {}
    for slot, moments in slots_of(state).items():
        if missing := [name for name in specs if name not in moments]:
            problems.append(f"state.{slot} lacks {listed(missing)}")
        if unknown := [name for name in moments if name not in specs]:
            problems.append(f"state.{slot} has {listed(unknown)}, which the optimizer does not")
        copies[slot] = {}
        for name, spec in specs.items():
            if name not in moments:
                continue
            moment = np.asarray(moments[name])
            subject = f"state.{slot}[{name!r}]"
            if moment.shape != spec.shape:
                problems.append(f"{subject} has shape {moment.shape}, but the variable has shape {spec.shape}")
            elif moment.dtype.kind in "iub" or not np.can_cast(moment.dtype, spec.dtype, "same_kind"):
                problems.append(f"{subject} has dtype {moment.dtype}, but must be {spec.dtype}")
            else:
                copies[slot][name] = moment.astype(spec.dtype, order="C")
    if problems:
        raise ValueError(f"{'; '.join(problems)}. Nothing was changed.")
    return copies
