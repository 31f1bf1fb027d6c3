"""A step on Keras's TensorFlow backend."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import keras
import tensorflow as tf

from tfadam import _coefficients
from tfadam._backends import tensorflow as backend
from tfadam._clock import Clock
from tfadam._gradients import sparse_order
from tfadam._rule import Coefficients, Options
from tfadam._settings import Settings
from tfadam.keras import _traced
from tfadam.keras._variables import Update, cast, dtype_of, name_of, unwrapped

_Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


class _BatchKey(NamedTuple):
    """What the variables of one batch have in common."""

    device: str
    moment_dtype: str
    repetition: int  # a variable that is listed twice is updated twice, in turn


class Stepper:
    takes_sparse_gradients = True
    clips_while_updating = False

    def needs_keras_loop(self) -> bool:
        return tf.distribute.has_strategy()

    def can_count_the_step(self) -> bool:
        return False

    def run_whole(self, work: Callable[[], object], gradients: Sequence[object]) -> None:
        work()

    def clipped(self, gradients: Sequence[_Gradient], settings: Settings) -> list[_Gradient]:
        """Returns the clipped gradients. Unlike Keras's own clipping, it keeps sparse ones sparse."""
        values = [tf.convert_to_tensor(g.values if isinstance(g, tf.IndexedSlices) else g) for g in gradients]
        return [
            tf.IndexedSlices(new, old.indices, old.dense_shape) if isinstance(old, tf.IndexedSlices) else new
            for old, new in zip(gradients, _traced.clipped(backend.OPS, values, settings))
        ]

    def checked(self, gradient: _Gradient, variable: keras.Variable) -> _Gradient:
        if isinstance(gradient, tf.IndexedSlices):
            gradient = tf.IndexedSlices(tf.convert_to_tensor(gradient.values), gradient.indices, gradient.dense_shape)
        else:
            gradient = tf.convert_to_tensor(gradient)
        # Keras runs eagerly or in a tf.function, and both keep the checks ahead of the updates.
        return backend.checked_gradient(name_of(variable), gradient, unwrapped(variable), run_time_checks=[])

    def update(self, updates: Sequence[Update], settings: Settings, clock: Clock, counts: bool = False) -> None:
        batches: dict[_BatchKey, list[Update]] = {}
        times_seen: Counter[int] = Counter()
        for variables, gradient, decays in updates:
            update = Update(variables.map(unwrapped), gradient, decays)
            w = update.variables.w
            times_seen[id(w)] += 1
            if isinstance(gradient, tf.IndexedSlices):
                _update_sparse(update, _settings_of(update, settings), clock)
            elif backend.can_fuse(w) and not tf.distribute.has_strategy():
                batches.setdefault(_BatchKey(w.device, dtype_of(variables.m), times_seen[id(w)]), []).append(update)
            else:
                _update_alone(update, _settings_of(update, settings), clock)
        for key, batch in batches.items():
            with tf.device(key.device):
                _update_together(batch, settings, clock, key.moment_dtype)

    def advance(self, power: keras.Variable, beta: float) -> None:
        power.value.assign(_traced.next_power(power, beta))


def _settings_of(update: Update, settings: Settings) -> Settings:
    return settings if update.decays else settings.without_decay()


def _scalars(settings: Settings, clock: Clock, dtype: str, sparse: bool = False) -> Coefficients:
    return _coefficients.coefficients(settings, backend.scalar_math(lambda value: cast(value, dtype)), clock, sparse)


def _update_together(batch: Sequence[Update], settings: Settings, clock: Clock, dtype: str) -> None:
    """Updates a batch by TensorFlow's kernel, which costs least to launch, if that has the same bits; else by XLA."""
    scalars = _scalars(settings, clock, dtype)
    if _suits_tensorflows_kernel(batch, settings, dtype):
        for variables, gradient, _ in batch:
            backend.update_in_tensorflows_kernel(scalars, variables, cast(gradient, dtype), bool(settings.nesterov))
    else:
        backend.update_fused(
            options=[_settings_of(update, settings).options() for update in batch],
            scalars=scalars,
            states=[update.variables for update in batch],
            gradients=[cast(update.gradient, dtype) for update in batch],
        )


def _suits_tensorflows_kernel(batch: Sequence[Update], settings: Settings, dtype: str) -> bool:
    return (
        settings.options() == Options(nesterov=bool(settings.nesterov))
        and not settings.traits.one_minus_beta_in_float64
        and all(dtype_of(update.variables.w) == dtype for update in batch)
        and not backend.is_being_compiled()  # XLA's version of the kernel rounds differently
    )


def _update_alone(update: Update, settings: Settings, clock: Clock) -> None:
    dtype = dtype_of(update.variables.m)
    scalars = _scalars(settings, clock, dtype)
    backend.update(settings.options(), scalars, update.variables, cast(update.gradient, dtype), locking=False)


def _update_sparse(update: Update, settings: Settings, clock: Clock) -> None:
    dtype = dtype_of(update.variables.m)
    rows, places = tf.unique(update.gradient.indices)
    totals = tf.math.unsorted_segment_sum(cast(update.gradient.values, dtype), places, tf.size(rows))
    scalars = _scalars(settings, clock, dtype, sparse=True)
    table = backend.TensorFlowRows(
        update.variables, tf.IndexedSlices(totals, rows), scalars, may_fuse=not tf.distribute.has_strategy()
    )
    sparse_order.update_table(table, settings)
