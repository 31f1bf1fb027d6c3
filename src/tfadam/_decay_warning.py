"""The warning for those who pass a `weight_decay` that was meant for their framework's own AdamW."""

import contextlib
import warnings
from collections.abc import Iterator

from tfadam._rule import Number
from tfadam._settings import Settings, is_plain_number

_SAMPLED_STEPS = [0, *(round(1.5**power) for power in range(35))]


class DecayWarning(UserWarning):
    pass


def warn_if_too_strong(settings: Settings, stacklevel: int) -> bool:
    """In torch, optax and Keras, the rate scales the decay. Returns whether it warned."""
    decay = settings.weight_decay
    if settings.traits.decay_scaled_by_rate or not is_plain_number(decay) or not decay:
        return False
    rate = _highest_rate(settings.learning_rate)
    if rate is None or decay <= rate:
        return False
    warnings.warn(
        f"weight_decay={decay:g} takes {100 * decay:g}% off each weight at every step: variant={settings.variant!r} "
        f'does not scale it by the learning rate, {rate:g}. For the decay of AdamW, pass variant="keras".',
        DecayWarning,
        stacklevel=stacklevel + 1,
    )
    return True


def _highest_rate(rate: Number) -> float | None:
    """A schedule may start with a warm-up, so it is sampled, for as far as it goes."""
    if not callable(rate):
        return float(rate) if is_plain_number(rate) else None
    rates = []
    with contextlib.suppress(Exception):  # it is the user's code, and need not expect these steps
        for step in _SAMPLED_STEPS:
            rates.append(float(rate(step)))
    return max(rates, default=None)


@contextlib.contextmanager
def silenced(is_silenced: bool = True) -> Iterator[None]:
    """A decay that a checkpoint stores is meant as it stands."""
    with warnings.catch_warnings():
        if is_silenced:
            warnings.simplefilter("ignore", DecayWarning)
        yield
