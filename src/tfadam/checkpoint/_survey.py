"""What `tfadam inspect` learns from the numbers in a checkpoint. It holds only a block of them at a time."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfadam._clock import replay_power
from tfadam._state import Array
from tfadam._variants import VARIANTS, BiasCorrection
from tfadam.checkpoint._formats.source import Progress
from tfadam.checkpoint._optimizers.inventory import AdamRecord
from tfadam.checkpoint._read import Contents, StoredAdam

_TORCH_EPSILON = 1e-8  # optax's default too
_BLOCK = 1 << 16


class UpdateGap(NamedTuple):
    """How far torch's or optax's next update would be from TensorFlow's, as a share of its length."""

    same_epsilon: float
    default_epsilon: float


class Survey:
    """Reads every tensor once, which also verifies it."""

    def __init__(self, contents: Contents, progress: Progress) -> None:
        self._tensors = contents.source.tensors
        self._progress = progress
        self._unread = dict.fromkeys(self._tensors)
        self.not_finite: Counter[str] = Counter()
        pairs = zip(contents.optimizers, contents.inventory.optimizers)
        self.update_gaps = [self._update_gap(state, adam) for state, adam in pairs]
        for key in list(self._unread):
            if self._tensors[key].is_numeric:
                for _ in self._blocks(key):
                    pass

    def _blocks(self, key: str) -> Iterator[Array]:
        is_first_reading = key in self._unread
        self._unread.pop(key, None)
        stored = self._tensors[key]
        for block in stored.blocks(_BLOCK):
            if is_first_reading and stored.is_float and (count := block.size - np.count_nonzero(np.isfinite(block))):
                self.not_finite[key] += int(count)
            self._progress(block.nbytes)
            yield block

    def _update_gap(self, state: StoredAdam, adam: AdamRecord) -> UpdateGap | None:
        """Returns how far the next update by torch's or optax's rule would be.

        Their step is TensorFlow's with epsilon multiplied by sqrt(1 - beta2 ** t); all else cancels.
        """
        power = _beta2_power(state)
        if power is None or VARIANTS[state.settings["variant"]].bias_correction is BiasCorrection.NONE:
            return None
        epsilon = state.settings["epsilon"]
        their_epsilons = [each * math.sqrt(1 - power) for each in (epsilon, _TORCH_EPSILON)]
        squared_length = 0.0
        squared_gaps = np.zeros(len(their_epsilons))
        with np.errstate(all="ignore"):
            for keys in adam.slots.values():
                divisor = keys.vhat or keys.v
                if self._tensors[keys.m].shape != self._tensors[divisor].shape or not self._tensors[keys.m].is_float:
                    continue
                for m_block, v_block in zip(self._blocks(keys.m), self._blocks(divisor), strict=True):
                    m = np.abs(m_block).astype(np.float64)
                    root = np.sqrt(np.abs(v_block).astype(np.float64))
                    update = m / (root + epsilon)
                    squared_length += np.square(update).sum()
                    squared_gaps += [np.square(m / (root + theirs) - update).sum() for theirs in their_epsilons]
            return UpdateGap(*np.sqrt(squared_gaps / squared_length).tolist()) if squared_length else None


def _beta2_power(state: StoredAdam) -> float | None:
    power = state.beta2_power
    if power is None and state.step is not None and 0 <= np.float32(state.settings["beta2"]) < 1:
        power = replay_power(state.settings["beta2"], state.step)
    return float(power) if power is not None and 0 <= power < 1 else None
