"""Which variant, if any, a user's own optimizer computes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from tfadam._cli.verify.problems import Recording, recorded_names, recording
from tfadam._state import Array
from tfadam._support.ulp import ROUNDING, scaled_ulps, ulps
from tfadam._variants import VARIANTS

# From the weights, a gradient, the caller's own state and the learning rate to new weights and state.
_Step: TypeAlias = Callable[[Array, Array, Any, float], tuple[npt.ArrayLike, Any]]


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


def verify(step: _Step) -> dict[str, Agreement]:
    """Compares an optimizer with a recording of each variant's real implementation, by variant.

    `step(weights, gradient, state, learning_rate)` returns the new weights and state. The arrays are
    float32 vectors, and `state` is None at the first step. Use betas 0.9 and 0.999, and your usual epsilon.

    Each result has `matches`; `departs_at`, the first step whose weights break the variant's promise; and `ulps`,
    the largest distance over the run.

    >>> def descend(w, g, state, learning_rate):
    ...     return w - learning_rate * g, None
    >>> verify(descend)["tf1"].departs_at
    1
    """
    return {variant: _agreement(step, recording(variant)) for variant in VARIANTS if variant in recorded_names()}


def _agreement(step: _Step, recorded: Recording) -> Agreement:
    problem = recorded.problem
    weights = _flat(problem.weights)
    state = None
    departs_at = None
    distances = []
    for count, (gradients, recorded_weights) in enumerate(zip(problem.gradients, recorded.weights_by_step), start=1):
        expected = _flat(recorded_weights)
        result = step(weights, _flat(gradients), state, problem.settings["learning_rate"])
        if not isinstance(result, tuple) or len(result) != 2 or np.shape(result[0]) != expected.shape:
            raise TypeError(f"step must return (weights, state), with weights of shape {expected.shape}.")
        new_weights, state = result
        weights = np.asarray(new_weights)
        actual = weights.astype(np.float32)
        distances.append(scaled_ulps(actual, expected))
        agrees = ulps(actual, expected) == 0 if problem.variant.agrees_in_bits else distances[-1] <= ROUNDING
        if departs_at is None and not agrees:
            departs_at = count
    return Agreement(departs_at, float(np.max(distances)))


def _flat(arrays: Mapping[str, object]) -> Array:
    return np.concatenate([np.asarray(arrays[name]).ravel() for name in sorted(arrays)])
