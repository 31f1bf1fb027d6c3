"""A checkpoint's schedules, as Keras takes them."""

import dataclasses
from typing import Any

import keras
from keras.optimizers import schedules
from typing_extensions import Self

from tfadam import _schedules
from tfadam._rule import Number


@keras.saving.register_keras_serializable(package="tfadam")
class StoredSchedule(schedules.LearningRateSchedule):
    """A stored schedule that Keras 3 has no class for."""

    def __init__(self, schedule: _schedules.StoredSchedule) -> None:
        self.schedule = schedule

    def __call__(self, step: Number) -> Number:
        return self.schedule(keras.ops.convert_to_tensor(step))

    def get_config(self) -> dict[str, Any]:
        return _schedules.to_data(self.schedule)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(_schedules.from_data(config))


class OfTheStep(schedules.LearningRateSchedule):
    """A function of the steps taken. Keras would call a plain function without them."""

    def __init__(self, function: Number, batches_per_step: int | None) -> None:
        self.function = function
        self.batches_per_step = batches_per_step or 1

    def __call__(self, step: Number) -> Number:
        return self.function(keras.ops.cast(step // self.batches_per_step, "float32"))

    def get_config(self) -> dict[str, Any]:
        raise NotImplementedError("a function cannot be saved. Pass a keras.optimizers.schedules.LearningRateSchedule.")


def for_keras(value: Number, batches_per_step: int | None = None) -> Number:
    """Returns a stored schedule as one of Keras's, and anything else as it is."""
    if not isinstance(value, _schedules.StoredSchedule):
        return value
    if batches_per_step:
        value = _schedules.BySteps.of(value, batches_per_step)
    keras_own = getattr(schedules, type(value).__name__, None)
    return keras_own(**dataclasses.asdict(value)) if keras_own else StoredSchedule(value)
