"""`read`, and what it returns."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tfadam._state import AdamState, Array, count_steps, replay_power
from tfadam._variants import VARIANTS, Settings
from tfadam.checkpoint import _locate, _pairing
from tfadam.checkpoint._errors import parsing
from tfadam.checkpoint._pairing.found import Findings, Found, Hints
from tfadam.checkpoint._stored import Source, Tensors


@dataclass(eq=False, repr=False)
class StoredAdam(AdamState):
    """An `AdamState` in a checkpoint. Its moments are keyed by their variable, and read when looked up.

    Attributes:
        name: The key of its `beta1_power`, or its path in the file.
        settings: Keywords for `tfadam.Adam`. `learning_rate` is there only if it is stored.
        assumed: Which of the settings, and of "step", "class" and "pairing", the file does not state.
    """

    name: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    assumed: tuple[str, ...] = ()
    _saver_names: Found | None = None


class Checkpoint:
    """An open checkpoint. It holds no tensor in memory.

    Attributes:
        path: Its prefix or file.
        format: Its kind, in words.
        tensors: Every tensor by its stored key; in HDF5 files, by the dataset's path.
        weights: The same, less the state of every optimizer.
        unpaired: The keys of Adam's moments whose variable or owner cannot be told.
        notes: Sentences on what was found and could not be told.
    """

    def __init__(self, source: Source, findings: Findings, betas: Sequence[float] | None) -> None:
        self._source, self._findings = source, findings
        self.path: Path = source.path
        self.format: str = source.format
        self.tensors: Mapping[str, Array] = Tensors(source.tensors)
        self.weights: Mapping[str, Array] = Tensors(
            {key: stored for key, stored in source.tensors.items() if key not in findings.state}
        )
        with parsing(source.path):
            for found in findings.optimizers if betas else ():
                found.settings = dict(zip(("beta1", "beta2"), betas or ())) | found.settings
            self._optimizers = [_state(source, found, findings.name_based) for found in findings.optimizers]
        self.unpaired = tuple(findings.unpaired)
        self.notes = tuple(findings.notes)

    @property
    def optimizers(self) -> list[StoredAdam]:
        """Each Adam optimizer. It warns if some moments are `unpaired`, and so missing here."""
        if self.unpaired:
            warnings.warn(f"{self.path}: {' '.join(self.notes)}", stacklevel=2)
        return list(self._optimizers)

    def __repr__(self) -> str:
        return f"<{self.format} at {self.path}: {len(self.tensors)} tensors, {len(self._optimizers)} Adam>"


def read(
    path: str | os.PathLike[str],
    *,
    betas: tuple[float, float] | None = None,
    owners: Mapping[str, str] | Callable[[str], str | None] | None = None,
    trainable: Sequence[str] | None = None,
) -> Checkpoint:
    """Open a TensorFlow, Keras or safetensors checkpoint by its prefix, any of its files, or its folder.

    The keywords supply what a file cannot tell.

    Args:
        betas: Those of the run, for optimizers whose own are not stored.
        owners: From a variable's key to the name of its optimizer, where several share a scope.
        trainable: The keys of the trainable weights in the model's order, for Keras's unnamed moments.

    Raises:
        CheckpointError: It is missing, truncated, corrupt or of an unknown kind.
    """
    if betas is not None:
        beta1, beta2 = betas
        Settings(beta1=beta1, beta2=beta2).checked()
    source = _locate.open_source(Path(path))
    hints = Hints(owners.get if isinstance(owners, Mapping) else owners, trainable)
    return Checkpoint(source, _pairing.find(source, hints), betas)


def _state(source: Source, found: Found, name_based: bool) -> StoredAdam:
    defaults = {"beta1": 0.9, "beta2": 0.999, "epsilon": VARIANTS[found.settings["variant"]].epsilon}
    settings = defaults | found.settings
    assumed = [name for name in defaults if name not in found.settings] + found.assumed
    betas = [settings["beta1"], settings["beta2"]]
    are_usable, are_assumed = all(0 <= np.float32(beta) < 1 for beta in betas), "beta2" in assumed

    step, powers = found.step, [source.tensors[key].load()[()] for key in found.powers]
    if step is not None and step < 0:
        raise ValueError(f"the count of {found.name!r} is {step}")
    if powers and step is None and are_usable:
        typed = [np.float64(beta) if power.dtype == np.float64 else beta for power, beta in zip(powers, betas)]
        step = count_steps(*zip(powers, typed))
        assumed += ["step"] * (step is not None and are_assumed)
    if not powers and step is not None and are_usable and not are_assumed:
        powers = [replay_power(beta, step) for beta in betas]

    m, v, vhat = (
        Tensors({name: source.tensors[keys[slot]] for name, keys in found.slots.items() if keys[slot:]})
        for slot in range(3)
    )
    beta1_power, beta2_power = powers or (None, None)
    saver_names = found if name_based and found.powers else None
    return StoredAdam(
        m, v, beta1_power, beta2_power, step, vhat or None, found.name, settings, tuple(assumed), saver_names
    )
