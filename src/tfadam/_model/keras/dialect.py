"""What depends on the version of Keras that wrote a file."""

from typing import NamedTuple

from tfadam._support import json_values
from tfadam.checkpoint._for_resuming import Source, is_standalone_keras, version_numbers

_NEWEST = {2: (2, 22, 0), 3: (3, 16, 0)}  # for a file that tells only its generation


class Dialect(NamedTuple):
    version: tuple[int, ...]
    is_standalone: bool = False  # Keras 1, or Keras 2 from before it became a part of TensorFlow
    is_on_theano: bool = False
    may_be_2_3: bool = False  # TensorFlow 2.3 calls its Keras 2.4.0, as TensorFlow 2.4 does

    @classmethod
    def of(cls, source: Source) -> "Dialect":
        numbers = tuple(version_numbers(source.keras_version)[:3])
        if len(numbers) < 2:
            return cls.newest(3 if source.is_from_keras_3 else 2)
        is_2_3 = _is_from_tensorflow_2_3(source) if numbers == (2, 4, 0) else False
        return cls(
            (2, 3, 0) if is_2_3 else numbers,
            may_be_2_3=is_2_3 is None,
            is_standalone=is_standalone_keras(source.keras_version),
            is_on_theano=json_values.as_text(source.attributes.get("", {}).get("backend")) == "theano",
        )

    @classmethod
    def newest(cls, generation: int) -> "Dialect":
        return cls(_NEWEST[generation])

    def since(self, *version: int) -> bool:
        return self.version >= version

    @property
    def is_keras_3(self) -> bool:
        return self.since(3)

    @property
    def obeys_training_in_a_call(self) -> bool:
        """Keras 3 up to 3.15 writes `training=False` on every dropout, and `fit` overrides it."""
        return not self.is_keras_3 or self.since(3, 16)

    @property
    def keeps_training_after_a_call(self) -> bool:
        """Whether a call's `training=` also holds for every layer that runs after it, in any model."""
        return self.since(3, 16)

    @property
    def loses_masks_in_merges(self) -> bool:
        return self.is_keras_3 and not self.joins_masks_by_or

    @property
    def joins_masks_by_or(self) -> bool:
        """Whether a merge keeps each time that any of its inputs has, and not only those that all have."""
        return self.since(3, 4, 1)

    @property
    def divides_activity_by_the_batch(self) -> bool:
        return self.since(3, 14) if self.is_keras_3 else not self.is_standalone

    @property
    def hard_sigmoid_slope(self) -> float:
        return 1 / 6 if self.is_keras_3 else 0.2


def _is_from_tensorflow_2_3(source: Source) -> bool | None:
    """Returns None if the file does not tell. Only 2.3 keeps metrics as they were given, and 2.4 by output."""
    if source.keras_model.name.startswith("functional_"):
        return True
    metrics = source.training.get("metrics")
    if not metrics:
        return None
    by_output = json_values.as_list(metrics)
    return not (by_output and all(isinstance(x, list) and str not in map(type, x) for x in by_output))
