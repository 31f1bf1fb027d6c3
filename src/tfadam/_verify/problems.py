"""A run to replay, what it ends on, and how far apart two ends are."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfadam._numpy import IndexedSlices
from tfadam._state import AdamState, Array

RECORDINGS = Path(__file__).with_name("recordings")
ROUNDING = 8  # what "agrees to rounding" allows, in ULP of an array's largest element
BY_ROUNDING = ("bert", "transformers")


class Problem(NamedTuple):
    weights: Mapping[str, Array]
    gradients: list[dict[str, Any]]  # for each step, as `tfadam.Adam.step` takes them
    settings: dict[str, Any]  # keywords of `tfadam.Adam`
    state: AdamState | None = None

    @property
    def is_wide(self) -> bool:
        return any(w.dtype == np.float64 for w in self.weights.values())

    @property
    def is_sparse(self) -> bool:
        return any(isinstance(g, IndexedSlices) for step in self.gradients for g in step.values())


class Outcome(NamedTuple):
    weights: Mapping[str, Array]
    state: AdamState

    def arrays(self) -> dict[str, Array]:
        slots = {"w": self.weights, "m": self.state.m, "v": self.state.v, "vhat": self.state.vhat or {}}
        arrays = {f"{slot}[{name}]": slots[slot][name] for slot in slots for name in slots[slot]}
        if self.state.beta1_power is not None:
            arrays |= {"beta1_power": self.state.beta1_power, "beta2_power": self.state.beta2_power}
        return {name: np.asarray(array) for name, array in arrays.items()}


class Recording(NamedTuple):
    """What a real package computed. `scripts/record.py` makes these."""

    source: str
    problem: Problem
    outcome: Outcome
    path: list[dict[str, Array]]  # the weights after each step


def recording(name: str) -> Recording:
    with np.load(RECORDINGS / f"{name}.npz", allow_pickle=False) as file:
        stored = dict(file)

    def group(prefix: str) -> dict[str, Array]:
        return {key.partition("/")[2]: array for key, array in stored.items() if key.startswith(f"{prefix}/")}

    about, values, indices, weights = (
        json.loads(str(stored["about"])),
        group("g"),
        group("indices"),
        group("w"),
    )
    steps = range(about["steps"])
    gradients = [
        {name: IndexedSlices(g[t], indices[name][t]) if name in indices else g[t] for name, g in values.items()}
        for t in steps
    ]
    path = [{name: w[t] for name, w in weights.items()} for t in steps]
    powers = stored.get("powers", (None, None))
    state = AdamState(group("m"), group("v"), powers[0], powers[1], vhat=group("vhat") or None)
    problem = Problem(group("initial"), gradients, about["settings"])
    return Recording(about["source"], problem, Outcome(path[-1], state), path)


def ulps(a: Array, b: Array) -> int:
    """The most representable numbers between two matching elements. -0 is not 0; NaN equals NaN."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        raise ValueError(f"{a.dtype}{list(a.shape)} cannot be compared with {b.dtype}{list(b.shape)}.")
    first, second = (_ranks(array.ravel()) for array in (a, b))
    gaps = np.maximum(first, second) - np.minimum(first, second)
    return int(gaps[~(np.isnan(a) & np.isnan(b)).ravel()].max(initial=0))


def _ranks(floats: Array) -> Array:
    bits = floats.view(f"u{floats.itemsize}")
    sign = bits.dtype.type(1 << (8 * floats.itemsize - 1))
    return np.where(bits & sign, ~bits, bits | sign)


def scaled_ulps(a: Array, b: Array) -> float:
    """The largest difference, in ULP of the largest element: a measure that survives cancellation."""
    return float(np.abs(a - b).max() / np.spacing(np.abs(b).max()))
