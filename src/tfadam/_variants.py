"""The variants, as rows of data; settings, their validation, and what they feed to the rule."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from tfadam import _rule
from tfadam._rule import AFTER, BEFORE, GAP, INSIDE, NEVER, SCALE, SHRINK, Coefficients, Form, Number, Ops

Schedule: TypeAlias = Callable[[Any], Any]


class Variant(NamedTuple):
    epsilon: float
    correction: Literal["product", "pow", "pow64", "none"]
    dense: int
    sparse: int
    decay: int
    decay_follows_rate: bool  # if not, a sparse step also decays only the rows of its batch
    wide_gain: bool  # 1 - beta is taken in float64
    through_float32: tuple[str, ...] = ()  # where a Python float is rounded even for float64 weights
    legacy: bool = False  # OptimizerV2: regroups sparse alpha, stacks clips, reads epsilon=0 as unset


_RATES = ("learning_rate", "beta1", "beta2")

VARIANTS = {
    "tf1": Variant(1e-8, "product", GAP, SCALE, BEFORE, False, False, (*_RATES, "epsilon")),
    "keras": Variant(1e-7, "pow", GAP, SHRINK, BEFORE, True, True, (*_RATES, "weight_decay")),
    "keras-legacy": Variant(1e-7, "pow", GAP, SCALE, BEFORE, False, False, (*_RATES, "weight_decay"), True),
    "bert": Variant(1e-6, "none", SCALE, SCALE, INSIDE, True, True),
    "transformers": Variant(1e-6, "pow64", SCALE, SCALE, AFTER, True, True),
}


class Executor(NamedTuple):
    """How a framework computes the scalars of a step in one dtype."""

    ops: Ops
    cast: Callable[[Number], Number]
    fill: Any = None  # for "pow64": (beta, t) to 1 - beta ** t, without the cancellation of float32


class Settings(NamedTuple):
    """Hyper-parameters, under the names of `tfadam.Adam`."""

    learning_rate: Number = 0.001
    beta1: Number = 0.9
    beta2: Number = 0.999
    epsilon: Number = None
    weight_decay: Number = 0.0
    variant: str = "tf1"
    lazy: bool = False
    nesterov: bool = False
    amsgrad: bool = False
    clipvalue: Number = None
    clipnorm: Number = None
    global_clipnorm: Number = None
    maximize: bool = False

    def checked(self, traced: Callable[[Any], bool] = lambda value: False) -> Self:
        """These settings as plain numbers, with defaults filled in. Traced values pass unread."""
        if not isinstance(self.variant, str) or self.variant not in VARIANTS:
            raise ValueError(f"variant is {self.variant!r}, but must be one of {', '.join(VARIANTS)}.")
        variant = VARIANTS[self.variant]
        values: dict[str, Any] = {}
        for name in _RANGES:
            value = getattr(self, name)
            unset = value is None and name in ("epsilon", "weight_decay", *_CLIPS)
            if not (unset or traced(value) or (callable(value) and name in _SCHEDULED)):
                values[name] = _number(name, value)
        if self.weight_decay is None:
            values["weight_decay"] = 0.0
        if self.epsilon is None or (variant.legacy and values.get("epsilon") == 0):
            values["epsilon"] = variant.epsilon

        clips = [name for name in _CLIPS if getattr(self, name) is not None]
        if len(clips) > 1 and not (variant.legacy and clips in (list(_CLIPS[:2]), list(_CLIPS[::2]))):
            raise ValueError(
                f"{' and '.join(clips)} are set together. Keep one: only variant='keras-legacy' "
                "applies clipvalue and then one kind of norm clipping."
            )
        return self._replace(**values)

    def at(self, step: int | None) -> Self:
        """These settings with their schedules evaluated after `step` steps."""
        for name in _SCHEDULED if self.scheduled else ():
            if callable(schedule := getattr(self, name)):
                if step is None:
                    raise ValueError(f"{name} is a schedule, but the number of steps taken is unknown.")
                self = self._replace(**{name: _number(f"{name}({step})", schedule(step), name)})
        return self

    @property
    def scheduled(self) -> bool:
        return callable(self.learning_rate) or callable(self.weight_decay)

    @property
    def clips_norm(self) -> bool:
        return self.clipnorm is not None or self.global_clipnorm is not None

    @property
    def decays(self) -> bool:
        return not isinstance(self.weight_decay, (int, float, np.number)) or self.weight_decay != 0

    def form(self, sparse: bool = False) -> Form:
        variant = VARIANTS[self.variant]
        return Form(
            variant.sparse if sparse else variant.dense,
            variant.decay if self.decays else NEVER,
            bool(self.nesterov),
            bool(self.amsgrad),
            self.clipvalue is not None,
            bool(self.maximize or self.clips_norm),
        )

    def absent_form(self) -> Form | None:
        """The form for rows that a sparse gradient leaves out; None if they are not touched."""
        if self.lazy:
            return None
        form = self.form(sparse=True)._replace(present=False, clamps=False, scales=False)
        return form if VARIANTS[self.variant].decay_follows_rate else form._replace(decay=NEVER)

    def coefficients(
        self, executor: Executor, step: Number, beta1_power: Number, beta2_power: Number, sparse: bool = False
    ) -> Coefficients:
        """The scalars of the step that follows `step` earlier ones."""
        return self.corrected(self.uncorrected(executor), executor, step, beta1_power, beta2_power, sparse)

    def uncorrected(self, executor: Executor) -> Coefficients:
        """All that does not depend on the clock: alpha is still the bare learning rate."""
        variant, cast = VARIANTS[self.variant], executor.cast
        rate, beta1, beta2, epsilon, decay = (
            cast(as_tensorflow_reads(value) if name in variant.through_float32 else value)
            for name, value in zip(self._fields[:5], self)
        )
        gains = (cast(1 - self.beta1), cast(1 - self.beta2)) if variant.wide_gain else (1 - beta1, 1 - beta2)
        decay_rate = rate if variant.decay_follows_rate else cast(1.0)
        limit = cast(math.inf if self.clipvalue is None else self.clipvalue)
        return Coefficients(rate, beta1, beta2, *gains, epsilon, decay, decay_rate, limit)

    def corrected(
        self, k: Coefficients, executor: Executor, step: Number, power1: Number, power2: Number, sparse: bool = False
    ) -> Coefficients:
        variant, (ops, cast, fill) = VARIANTS[self.variant], executor
        if variant.correction == "none":
            return k
        if variant.correction == "product":
            fill1, fill2 = 1 - cast(power1), 1 - cast(power2)
        elif variant.correction == "pow":
            fill1, fill2 = 1 - k.beta1 ** cast(step + 1), 1 - k.beta2 ** cast(step + 1)
        else:
            fill1, fill2 = fill(self.beta1, step + 1), fill(self.beta2, step + 1)
        return Coefficients(_rule.step_size(ops, k.alpha, fill1, fill2, sparse and variant.legacy), *k[1:])


def power_type(beta: Number) -> Any:
    """A power has the dtype of its beta."""
    return np.float64 if type(beta) is np.float64 else np.float32


def as_tensorflow_reads(value: Number) -> Number:
    """TensorFlow makes a float32 of a Python number, and leaves NumPy's and tensors their dtype."""
    return np.float32(value) if type(value) in (float, int) else value


_SCHEDULED = ("learning_rate", "weight_decay")
_CLIPS = ("clipvalue", "clipnorm", "global_clipnorm")
_BETA = (lambda x: 0 <= x < 1 and as_tensorflow_reads(x) < 1, "in [0, 1), also as a float32")
_NOT_NEGATIVE = (lambda x: 0 <= x < math.inf, "finite and not negative")
_RANGES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "learning_rate": (math.isfinite, "finite"),
    "beta1": _BETA,
    "beta2": _BETA,
    "epsilon": _NOT_NEGATIVE,
    "weight_decay": _NOT_NEGATIVE,
    **dict.fromkeys(_CLIPS, (lambda x: 0 < x < math.inf, "positive and finite, or None for no clipping")),
}


def _number(label: str, value: Any, name: str | None = None) -> Number:
    if type(value) not in (float, int):
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "fiu":
            raise TypeError(f"{label} is {value!r}, but must be one real number.")
        value = array.reshape(())[()] if array.dtype in (np.float32, np.float64) else array.item()
    allows, allowed = _RANGES[name or label]
    if not allows(value):
        raise ValueError(f"{label} is {value}, but must be {allowed}.")
    return value


def _host(dtype: type[np.floating[Any]]) -> Executor:
    tiny = np.finfo(dtype).tiny

    def flushed(product: Number) -> Number:
        return product * 0 if abs(product) < tiny else product

    # A float64 root rounds to the correct float32 one, and is quicker than a ufunc.
    ops = Ops(lambda x: dtype(math.sqrt(x)), flushed, np.maximum, np.minimum)
    return Executor(ops, dtype, lambda beta, t: dtype(1 - float(beta) ** t))


# NumPy scalars: their `**` is the C library's pow, as TensorFlow's is. That of arrays is not.
HOST = {np.dtype(dtype): _host(dtype) for dtype in (np.float32, np.float64)}


def traced_executor(ops: Ops, cast: Callable[[Number], Number], numpy: Any) -> Executor:
    """For a framework that may lack float64. `numpy` is its module with expm1 and log1p."""
    return Executor(ops, cast, lambda beta, t: -numpy.expm1(cast(t) * numpy.log1p(cast(beta - 1))))
