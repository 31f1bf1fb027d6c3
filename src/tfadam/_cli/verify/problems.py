"""A run to replay, what it ends on, and recordings of both."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfadam import _state
from tfadam._numpy import IndexedSlices
from tfadam._state import AdamState, Array
from tfadam._variants import VARIANTS, Variant

RECORDINGS = Path(__file__).with_name("recordings")


class Problem(NamedTuple):
    weights: Mapping[str, Array]
    gradients: list[dict[str, Array | IndexedSlices | None]]  # for each step
    settings: dict[str, Any]  # keywords of `tfadam.Adam`
    state: AdamState | None = None

    @property
    def is_float64(self) -> bool:
        return any(w.dtype == np.float64 for w in self.weights.values())

    @property
    def is_sparse(self) -> bool:
        return any(isinstance(g, IndexedSlices) for step in self.gradients for g in step.values())

    def keywords(self) -> dict[str, Any]:
        """Returns the settings with their variant spelled out, as a decay needs."""
        return {"variant": "tf1"} | self.settings

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.settings.get("variant", "tf1")]


class Outcome(NamedTuple):
    weights: Mapping[str, Array]
    state: AdamState

    def arrays(self) -> dict[str, Array]:
        """Returns everything, under names such as "m[kernel]"."""
        slots = {"w": self.weights} | _state.slots_of(self.state)
        arrays = {f"{slot}[{name}]": array for slot, named in slots.items() for name, array in named.items()}
        if self.state.beta1_power is not None:
            arrays |= {"beta1_power": self.state.beta1_power, "beta2_power": self.state.beta2_power}
        return {name: np.asarray(array) for name, array in arrays.items()}


class Recording(NamedTuple):
    """What a real package computed. `scripts/record.py` makes these."""

    source: str
    problem: Problem
    outcome: Outcome
    weights_by_step: list[dict[str, Array]]


def recorded_names() -> list[str]:
    return sorted(path.stem for path in RECORDINGS.glob("*.npz"))


def recording(name: str, folder: Path = RECORDINGS) -> Recording:
    with np.load(folder / f"{name}.npz", allow_pickle=False) as file:
        stored = dict(file)

    def group(prefix: str) -> dict[str, Array]:
        return {key.removeprefix(f"{prefix}/"): array for key, array in stored.items() if key.startswith(f"{prefix}/")}

    about = json.loads(str(stored["about"]))
    steps = range(about["steps"])
    values = group("g")
    indices = group("indices")

    def gradient(name: str, step: int) -> Array | IndexedSlices:
        return IndexedSlices(values[name][step], indices[name][step]) if name in indices else values[name][step]

    weights_by_step = [{name: w[step] for name, w in group("w").items()} for step in steps]
    beta1_power, beta2_power = stored.get("powers", (None, None))
    state = AdamState(group("m"), group("v"), beta1_power, beta2_power, vhat=group("vhat") or None)
    gradients: list[dict[str, Array | IndexedSlices | None]]
    gradients = [{name: gradient(name, step) for name in values} for step in steps]
    return Recording(
        source=about["source"],
        problem=Problem(group("initial"), gradients, about["settings"]),
        outcome=Outcome(weights_by_step[-1], state),
        weights_by_step=weights_by_step,
    )
