"""The hyper-parameters: their defaults, their ranges, and the options of the rule that they select."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import NamedTuple, TypeAlias

import numpy as np
from typing_extensions import Self

from tfadam._rule import Decay, Number, Options
from tfadam._variants import DEFAULT_VARIANT, VARIANTS, Unstated, Variant, VariantName

Schedule: TypeAlias = Callable[[Number], Number]  # from the number of steps taken to a value

SCHEDULABLE = ("learning_rate", "weight_decay")
CLIP_LIMITS = ("clipvalue", "clipnorm", "global_clipnorm")


class Settings(NamedTuple):
    """Hyper-parameters, under the names of `tfadam.Adam`. Pickles hold them by position, so add new ones last."""

    learning_rate: Number = 0.001
    beta1: Number = 0.9
    beta2: Number = 0.999
    epsilon: Number = None
    weight_decay: Number = 0.0
    variant: VariantName = DEFAULT_VARIANT
    lazy: bool = False
    nesterov: bool = False
    amsgrad: bool = False
    clipvalue: Number = None
    clipnorm: Number = None
    global_clipnorm: Number = None
    maximize: bool = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Number], **renamed: Number) -> Self:
        """Picks the settings from a constructor's `locals()`. `renamed` has those that its host spells differently."""
        same_name = {name: arguments[name] for name in cls._fields if name in arguments}
        return cls(**(same_name | renamed))

    def checked(self, is_traced: Callable[[object], bool] = lambda value: False) -> Self:
        """Returns these settings as plain numbers, with defaults filled in. Traced values pass unread."""
        if not isinstance(self.variant, str) or self.variant not in VARIANTS:
            raise ValueError(f"variant is {self.variant!r}, but must be one of {', '.join(VARIANTS)}.")
        numbers: dict[str, Number] = {}
        for name, allowed in _RANGES.items():
            value = getattr(self, name)
            is_unset = value is None and allowed.may_be_none
            is_schedule = callable(value) and name in SCHEDULABLE
            if not (is_unset or is_schedule or is_traced(value)):
                numbers[name] = _checked_number(name, value, allowed)

        if self.weight_decay is None:
            numbers["weight_decay"] = 0.0
        if self.epsilon is None or (self.traits.zero_epsilon_means_default and numbers.get("epsilon") == 0):
            numbers["epsilon"] = self.traits.default_epsilon
        self._check_clip_limits()
        checked = self._replace(**numbers)
        if not is_traced(self.weight_decay):
            checked.check_meaning_of_decay()
        return checked

    def check_meaning_of_decay(self) -> None:
        """Raises if there is a decay and no chosen variant. The two meanings differ by a factor of the rate."""
        if self.decays and isinstance(self.variant, Unstated):
            raise ValueError(
                f"weight_decay={self.weight_decay!s} has two meanings, so it needs a variant. "
                'With variant="keras" it is scaled by the learning rate, as in the AdamW of torch, optax and Keras. '
                'With variant="tf1" it is not: as in tf.contrib\'s AdamW, each step takes that share off every weight.'
            )

    def check_schedules(self) -> None:
        """Raises unless each function takes the number of steps. It is too slow to be asked at every step."""
        for name, schedule in self.schedules().items():
            if not isinstance(schedule, (FunctionType, MethodType, functools.partial)):  # others may have no signature
                continue
            try:
                inspect.signature(schedule).bind(0)
            except TypeError:
                raise TypeError(
                    f"{name} is a function of {inspect.signature(schedule)}, but must take one argument, the number of "
                    "steps taken. Write it as `lambda step: ...`, or pass a number."
                ) from None

    def _check_clip_limits(self) -> None:
        limits = [name for name in CLIP_LIMITS if getattr(self, name) is not None]
        most = 2 if self.traits.clips_by_value_and_norm and "clipvalue" in limits else 1
        if len(limits) > most:
            raise ValueError(
                f"{' and '.join(limits)} are set together. Keep one: only variant='keras-legacy' "
                "applies clipvalue and then one kind of norm clipping."
            )

    def at(self, step: int | None) -> Self:
        """Returns these settings with their schedules evaluated after `step` steps."""
        if not self.has_schedule:
            return self
        values = {}
        for name, schedule in self.schedules().items():
            if step is None:
                raise ValueError(f"{name} is a schedule, but the number of steps taken is unknown.")
            values[name] = _checked_number(f"{name}({step})", schedule(step), _RANGES[name])
        return self._replace(**values)

    def schedules(self) -> dict[str, Schedule]:
        return {name: getattr(self, name) for name in SCHEDULABLE if callable(getattr(self, name))}

    def without_decay(self) -> Self:
        return self._replace(weight_decay=0.0) if self.decays else self

    def without_clipping(self) -> Self:
        return self._replace(clipvalue=None, clipnorm=None, global_clipnorm=None)

    @property
    def traits(self) -> Variant:
        """The variant's row of the table."""
        return VARIANTS[self.variant]

    @property
    def has_schedule(self) -> bool:
        return callable(self.learning_rate) or callable(self.weight_decay)

    @property
    def clips_by_norm(self) -> bool:
        return self.clipnorm is not None or self.global_clipnorm is not None

    @property
    def decays(self) -> bool:
        """Whether there may be a decay. A schedule or a tensor may be anything."""
        return not (is_plain_number(self.weight_decay) and self.weight_decay == 0)

    def options(self, sparse: bool = False) -> Options:
        switches: dict[str, Number] = {name: bool(getattr(self, name)) for name in _SWITCHES_OF_THE_RULE}
        return Options(
            average=self.traits.sparse_average if sparse else self.traits.dense_average,
            decay=self.traits.decay if self.decays else Decay.NONE,
            clips_by_value=self.clipvalue is not None,
            scales_gradient=bool(self.maximize) or self.clips_by_norm,
            **switches,
        )

    def absent_row_options(self) -> Options | None:
        """Returns the options for rows that a sparse gradient leaves out, or None if those are not touched."""
        if self.lazy:
            return None
        options = self.options(sparse=True)._replace(has_gradient=False, clips_by_value=False, scales_gradient=False)
        return options if self.traits.decay_scaled_by_rate else options._replace(decay=Decay.NONE)


# A field that both records have goes straight from the settings to the rule.
_SWITCHES_OF_THE_RULE = [name for name in Options._fields if name in Settings._fields]


def beta_pair(betas: Number) -> tuple[Number, Number]:
    try:
        beta1, beta2 = betas
    except (TypeError, ValueError):
        raise ValueError(f"betas is {betas!r}, but must be a pair such as (0.9, 0.999).") from None
    return beta1, beta2


def is_plain_number(value: object) -> bool:
    return isinstance(value, (int, float, np.number))


def as_tensorflow_reads(value: Number) -> Number:
    """Returns the value in the dtype that TensorFlow gives it.

    TensorFlow makes a float32 of a Python number, and leaves NumPy's and tensors their dtype.
    """
    return np.float32(value) if type(value) in (float, int) else value


class _Range(NamedTuple):
    contains: Callable[[float], bool]
    description: str
    may_be_none: bool = False


_BETA = _Range(lambda beta: 0 <= beta < 1 and as_tensorflow_reads(beta) < 1, "in [0, 1), also as a float32")
_NOT_NEGATIVE = _Range(lambda value: 0 <= value < math.inf, "finite and not negative", may_be_none=True)
_CLIP_LIMIT = _Range(
    lambda limit: 0 < limit < math.inf, "positive and finite, or None for no clipping", may_be_none=True
)
_RANGES = {
    "learning_rate": _Range(math.isfinite, "finite"),
    "beta1": _BETA,
    "beta2": _BETA,
    "epsilon": _NOT_NEGATIVE,
    "weight_decay": _NOT_NEGATIVE,
    "clipvalue": _CLIP_LIMIT,
    "clipnorm": _CLIP_LIMIT,
    "global_clipnorm": _CLIP_LIMIT,
}


def _checked_number(label: str, value: Number, allowed: _Range) -> Number:
    if type(value) not in (float, int):
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "fiu":
            raise TypeError(f"{label} is {value!r}, but must be one real number.")
        # A float32 or float64 keeps its type, since TensorFlow treats those apart from a Python float.
        value = array.flat[0] if array.dtype in (np.float32, np.float64) else array.item()
    if not allowed.contains(value):
        raise ValueError(f"{label} is {value}, but must be {allowed.description}.")
    return value
