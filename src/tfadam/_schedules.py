"""The schedules that checkpoints describe. Each is plain data, and a function of the number of steps taken.

They compute as Keras's do, in float32. A Python count gives a float; a tensor gives a tensor, also under `jit`.
"""

import dataclasses
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfadam._rule import Number


class _Math(NamedTuple):
    """What operators cannot say, in the framework that the count belongs to."""

    float32: Callable[[Number], Number]
    where: Callable[[Number, Number, Number], Number]
    floor: Callable[[Number], Number]
    cos: Callable[[Number], Number]
    log: Callable[[Number], Number]

    def minimum(self, a: Number, b: Number) -> Number:
        return self.where(a < b, a, b)

    def periods(self, step: Number, length: float) -> Number:
        """Returns how many periods have passed.

        XLA would multiply by a constant's reciprocal, and so end some periods a step late. The select hides it.
        """
        return step / self.where(step >= 0, self.float32(length), step)


_HOST_MATH = _Math(
    float32=np.float32,
    where=lambda condition, if_true, if_false: if_true if condition else if_false,
    floor=np.floor,
    cos=lambda x: np.float32(math.cos(x)),
    log=lambda x: np.float32(np.log(np.float64(x))),
)


def _math_for(step: Number) -> _Math:
    tf = sys.modules.get("tensorflow")
    if tf and isinstance(step, (tf.Tensor, tf.Variable)):
        return _Math(lambda x: tf.cast(x, tf.float32), tf.where, tf.floor, tf.cos, tf.math.log)
    torch = sys.modules.get("torch")
    if torch and isinstance(step, torch.Tensor):

        def as_tensor(x: Number) -> Number:
            return x.float() if torch.is_tensor(x) else torch.full((), x, dtype=torch.float32, device=step.device)

        return _Math(as_tensor, torch.where, torch.floor, torch.cos, torch.log)
    jax = sys.modules.get("jax")
    if jax and isinstance(step, jax.Array):
        return _Math(jax.numpy.float32, jax.numpy.where, jax.numpy.floor, jax.numpy.cos, jax.numpy.log)
    return _HOST_MATH


@dataclass(frozen=True)
class StoredSchedule:
    def __call__(self, step: Number) -> Number:
        keras = sys.modules.get("keras")
        if keras and hasattr(keras, "Variable") and isinstance(step, keras.Variable):
            step = step.value
        functions = _math_for(step)
        with np.errstate(all="ignore"):  # both sides of a `where` are computed
            value = self.at(functions.float32(step), functions)
        return float(value) if functions is _HOST_MATH else value

    def at(self, step: Number, f: _Math) -> Number:
        raise NotImplementedError


def _value(rate: float | StoredSchedule, step: Number, f: _Math) -> Number:
    return rate.at(step, f) if isinstance(rate, StoredSchedule) else f.float32(rate)


def _cosine_from_1_to_0(fraction: Number, f: _Math) -> Number:
    return f.float32(0.5) * (f.float32(1) + f.cos(f.float32(math.pi) * fraction))


@dataclass(frozen=True)
class ExponentialDecay(StoredSchedule):
    initial_learning_rate: float
    decay_steps: float
    decay_rate: float
    staircase: bool = False

    def at(self, step: Number, f: _Math) -> Number:
        periods = f.periods(step, self.decay_steps)
        if self.staircase:
            periods = f.floor(periods)
        return f.float32(self.initial_learning_rate) * f.float32(self.decay_rate) ** periods


@dataclass(frozen=True)
class InverseTimeDecay(StoredSchedule):
    initial_learning_rate: float
    decay_steps: float
    decay_rate: float
    staircase: bool = False

    def at(self, step: Number, f: _Math) -> Number:
        periods = f.periods(step, self.decay_steps)
        if self.staircase:
            periods = f.floor(periods)
        return f.float32(self.initial_learning_rate) / (f.float32(1) + f.float32(self.decay_rate) * periods)


@dataclass(frozen=True)
class PiecewiseConstantDecay(StoredSchedule):
    boundaries: tuple[float, ...]
    values: tuple[float, ...]

    def at(self, step: Number, f: _Math) -> Number:
        rate = f.float32(self.values[0])
        for boundary, value in zip(self.boundaries, self.values[1:]):
            rate = f.where(step > f.float32(boundary), f.float32(value), rate)
        return rate


@dataclass(frozen=True)
class PolynomialDecay(StoredSchedule):
    initial_learning_rate: float
    decay_steps: float
    end_learning_rate: float = 0.0001
    power: float = 1.0
    cycle: bool = False

    def at(self, step: Number, f: _Math) -> Number:
        one = f.float32(1)
        length = f.float32(self.decay_steps)
        if self.cycle:
            cycles_begun = -f.floor(-f.periods(step, self.decay_steps))
            length = length * f.where(cycles_begun < one, one, cycles_begun)
        remaining = one - f.minimum(step, length) / length
        end = f.float32(self.end_learning_rate)
        return (f.float32(self.initial_learning_rate) - end) * remaining ** f.float32(self.power) + end


@dataclass(frozen=True)
class CosineDecay(StoredSchedule):
    initial_learning_rate: float
    decay_steps: float
    alpha: float = 0.0
    warmup_target: float | None = None
    warmup_steps: float = 0

    def at(self, step: Number, f: _Math) -> Number:
        initial = f.float32(self.initial_learning_rate)
        if self.warmup_target is None:
            return initial * self._share(step, f)
        target = f.float32(self.warmup_target)
        warmup_steps = f.float32(self.warmup_steps)
        rising = (target - initial) * (step / warmup_steps) + initial
        return f.where(step < warmup_steps, rising, target * self._share(step - warmup_steps, f))

    def _share(self, step: Number, f: _Math) -> Number:
        length = f.float32(self.decay_steps)
        cosine = _cosine_from_1_to_0(f.minimum(step, length) / length, f)
        return f.float32(1 - self.alpha) * cosine + f.float32(self.alpha)


@dataclass(frozen=True)
class CosineDecayRestarts(StoredSchedule):
    initial_learning_rate: float
    first_decay_steps: float
    t_mul: float = 2.0
    m_mul: float = 1.0
    alpha: float = 0.0

    def at(self, step: Number, f: _Math) -> Number:
        one = f.float32(1)
        periods = f.periods(step, self.first_decay_steps)
        if np.float32(self.t_mul) == 1:
            restarts = f.floor(periods)
            fraction = periods - restarts
        else:  # the lengths of the periods are a geometric series
            growth = f.float32(self.t_mul)
            restarts = f.floor(f.log(one - periods * (one - growth)) / f.log(growth))
            fraction = (periods - (one - growth**restarts) / (one - growth)) / growth**restarts
        cosine = f.float32(self.m_mul) ** restarts * _cosine_from_1_to_0(fraction, f)
        alpha = f.float32(self.alpha)
        return f.float32(self.initial_learning_rate) * ((one - alpha) * cosine + alpha)


@dataclass(frozen=True)
class LinearCosineDecay(StoredSchedule):
    initial_learning_rate: float
    decay_steps: float
    num_periods: float = 0.5
    alpha: float = 0.0
    beta: float = 0.001

    def at(self, step: Number, f: _Math) -> Number:
        length = f.float32(self.decay_steps)
        step = f.minimum(step, length)
        cosine = _cosine_from_1_to_0(f.float32(2 * self.num_periods) * (step / length), f)
        share = (f.float32(self.alpha) + (length - step) / length) * cosine + f.float32(self.beta)
        return f.float32(self.initial_learning_rate) * share


@dataclass(frozen=True)
class LegacyDecay(StoredSchedule):
    """The argument `decay=` of the optimizers before Keras 2.11."""

    learning_rate: float | StoredSchedule
    decay: float
    by_reciprocal: bool = False  # as Keras rounded it before it became part of TensorFlow

    def at(self, step: Number, f: _Math) -> Number:
        rate = _value(self.learning_rate, step, f)
        divisor = f.float32(1) + f.float32(self.decay) * step
        return rate * (f.float32(1) / divisor) if self.by_reciprocal else rate / divisor


@dataclass(frozen=True)
class LinearWarmup(StoredSchedule):
    """The rate of keras-bert's AdamWarmup, which counts from 1."""

    learning_rate: float
    warmup_steps: float
    decay_steps: float
    min_lr: float = 0.0

    def at(self, step: Number, f: _Math) -> Number:
        t = step + f.float32(1)
        peak = f.float32(self.learning_rate)
        lowest = f.float32(self.min_lr)
        warmup_steps = f.float32(self.warmup_steps)
        length = f.float32(self.decay_steps)
        falling = lowest + (peak - lowest) * (f.float32(1) - f.minimum(t, length) / length)
        return f.where(t <= warmup_steps, peak * (t / warmup_steps), falling)


@dataclass(frozen=True)
class WarmUp(StoredSchedule):
    """The rate of transformers' `create_optimizer`. The schedule after the warm-up starts from its own step 0."""

    initial_learning_rate: float
    decay_schedule_fn: StoredSchedule
    warmup_steps: float
    power: float = 1.0

    def at(self, step: Number, f: _Math) -> Number:
        warmup_steps = f.float32(self.warmup_steps)
        rising = f.float32(self.initial_learning_rate) * (step / warmup_steps) ** f.float32(self.power)
        return f.where(step < warmup_steps, rising, self.decay_schedule_fn.at(step - warmup_steps, f))


@dataclass(frozen=True)
class DecayByStepSize(StoredSchedule):
    """A weight decay that is scaled by the bias-corrected rate, as in keras-bert's AdamWarmup."""

    weight_decay: float
    learning_rate: float | StoredSchedule
    beta1: float
    beta2: float

    def at(self, step: Number, f: _Math) -> Number:
        one = f.float32(1)
        t = step + one
        correction = (one - f.float32(self.beta2) ** t) ** f.float32(0.5) / (one - f.float32(self.beta1) ** t)
        return _value(self.learning_rate, step, f) * correction * f.float32(self.weight_decay)


@dataclass(frozen=True)
class ByBatches(StoredSchedule):
    """A schedule of a run that accumulated gradients. Keras gives it the number of batches, and not of steps."""

    of_batches: StoredSchedule
    batches_per_step: int

    @classmethod
    def of(cls, of_batches: StoredSchedule, batches_per_step: int) -> StoredSchedule:
        if isinstance(of_batches, BySteps) and of_batches.batches_per_step == batches_per_step:
            return of_batches.of_steps
        return cls(of_batches, batches_per_step)

    def at(self, step: Number, f: _Math) -> Number:
        last_batch_of_the_step = (step + f.float32(1)) * f.float32(self.batches_per_step) - f.float32(1)
        return self.of_batches.at(last_batch_of_the_step, f)


@dataclass(frozen=True)
class BySteps(StoredSchedule):
    """The inverse of `ByBatches`: a function of the steps, for a Keras optimizer that calls it with the batches."""

    of_steps: StoredSchedule
    batches_per_step: int

    @classmethod
    def of(cls, of_steps: StoredSchedule, batches_per_step: int) -> StoredSchedule:
        if isinstance(of_steps, ByBatches) and of_steps.batches_per_step == batches_per_step:
            return of_steps.of_batches
        return cls(of_steps, batches_per_step)

    def at(self, step: Number, f: _Math) -> Number:
        return self.of_steps.at(f.floor(f.periods(step, self.batches_per_step)), f)


KERAS_SCHEDULES: dict[str, type[StoredSchedule]] = {
    kind.__name__: kind
    for kind in (
        ExponentialDecay,
        InverseTimeDecay,
        PiecewiseConstantDecay,
        PolynomialDecay,
        CosineDecay,
        CosineDecayRestarts,
        LinearCosineDecay,
    )
}
_KINDS = {kind.__name__: kind for kind in StoredSchedule.__subclasses__()}


def to_data(value: Any) -> Any:
    """Returns a stored schedule as a dict that JSON can hold. Any other value stays as it is."""
    if not isinstance(value, StoredSchedule):
        return value
    fields = {field.name: to_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return {"schedule": type(value).__name__, **fields}


def from_data(data: Any) -> Any:
    """Returns the inverse of `to_data`."""
    if not (isinstance(data, dict) and "schedule" in data):
        return data
    if data["schedule"] not in _KINDS:
        raise ValueError(f"the schedule {data['schedule']!r} is from a newer tfadam. Upgrade tfadam.")
    fields = {name: tuple(value) if isinstance(value, list) else from_data(value) for name, value in data.items()}
    del fields["schedule"]
    return _KINDS[data["schedule"]](**fields)
