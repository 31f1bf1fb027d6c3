"""Which variant, if any, a user's own optimizer computes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfadam._state import Array
from tfadam._variants import VARIANTS
from tfadam._verify.problems import BY_ROUNDING, ROUNDING, recording, scaled_ulps, ulps


class Agreement(NamedTuple):
    """How an optimizer compares with one variant.

    Attributes:
        departs_at: The first step, counting from 1, whose weights break the variant's promise; or None.
        ulps: The largest distance over the run, in ULP of the largest weight. Under 8 is rounding.
    """

    departs_at: int | None
    ulps: float

    @property
    def matches(self) -> bool:
        return self.departs_at is None


def verify(step: Callable[[Array, Array, Any, float], tuple[Any, Any]]) -> dict[str, Agreement]:
    """Compare an optimizer with a recording of each variant's real implementation, by variant.

    `step(weights, gradient, state, learning_rate)` returns the new weights and state. The arrays are
    float32 vectors, and `state` is None at the first step. Use betas 0.9 and 0.999, and your usual epsilon.

    >>> def descend(w, g, state, learning_rate):
    ...     return w - learning_rate * g, None
    >>> verify(descend)["tf1"].departs_at
    1
    """
    return {variant: _agreement(step, variant) for variant in VARIANTS}


def _agreement(step: Callable[..., tuple[Any, Any]], variant: str) -> Agreement:
    _, problem, _, path = recording(variant)
    weights, state, departs_at, distances = _flat(problem.weights), None, None, []
    for count, (gradients, expected) in enumerate(zip(problem.gradients, map(_flat, path)), 1):
        result = step(weights, _flat(gradients), state, problem.settings["learning_rate"])
        if not isinstance(result, tuple) or len(result) != 2 or np.shape(result[0]) != expected.shape:
            raise TypeError(f"step must return (weights, state), with weights of shape {expected.shape}.")
        weights, state = np.asarray(result[0]), result[1]
        actual = weights.astype(np.float32)
        distances.append(scaled_ulps(actual, expected))
        agrees = distances[-1] <= ROUNDING if variant in BY_ROUNDING else not ulps(actual, expected)
        departs_at = departs_at or (None if agrees else count)
    return Agreement(departs_at, float(np.max(distances)))


def _flat(arrays: Mapping[str, Array]) -> Array:
    return np.concatenate([arrays[name].ravel() for name in sorted(arrays)])
