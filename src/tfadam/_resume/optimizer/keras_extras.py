"""The parts of a run that only a Keras optimizer can carry on: its options, loss scale, averages and accumulators."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tfadam._state import Array
from tfadam.checkpoint._for_resuming import Contents, StoredAdam, Tensors, record_of


@dataclass(frozen=True)
class KerasExtras:
    options: dict[str, Any] = field(default_factory=dict)  # keywords of every Keras optimizer
    loss_scale_options: dict[str, float] = field(default_factory=dict)  # keywords of LossScaleOptimizer
    loss_scale: Mapping[str, Array] = field(default_factory=dict)  # "scale" and "good_steps"
    batches: int | None = None  # Keras's counter
    # These are keyed by their variable. The caller's options tell which kind the unidentified ones are.
    averages: Mapping[str, Array] = field(default_factory=dict)
    accumulators: Mapping[str, Array] = field(default_factory=dict)
    unidentified: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, contents: Contents, state: StoredAdam | None) -> "KerasExtras":
        if state is None:
            return cls()
        adam = record_of(state)

        def tensors(keys: Mapping[str, str]) -> Tensors:
            return Tensors({name: contents.source.tensors[key] for name, key in keys.items()})

        return cls(
            options=adam.keras_options,
            loss_scale_options=adam.loss_scale_options,
            loss_scale=tensors(adam.loss_scale),
            batches=contents.source.count(adam.counter) if adam.counter else None,
            averages=tensors(contents.inventory.averages),
            accumulators=tensors(adam.accumulators),
            unidentified=tensors(adam.unidentified),
        )
