"""`read`, and what it returns."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from tfadam._clock import Clock, count_steps, replay_power
from tfadam._schedules import ByBatches, StoredSchedule
from tfadam._settings import Settings, beta_pair
from tfadam._state import AdamState, Array
from tfadam._support.messages import Caution
from tfadam._variants import VARIANTS
from tfadam.checkpoint import _architecture, _optimizers
from tfadam.checkpoint._formats import locate
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._formats.tensorflow.object_graph import OBJECT_GRAPH
from tfadam.checkpoint._optimizers.inventory import AdamRecord, Hints, Inventory, Topic
from tfadam.checkpoint._tensors import StoredTensor, Tensors


@dataclass(eq=False, repr=False)
class StoredAdam(AdamState):
    """An `AdamState` in a checkpoint. Its moments are keyed by their variable, and read when looked up.

    Its powers are None if the file has only the count, and does not state the betas.

    Attributes:
        name: The key of its `beta1_power`, or its path in the file.
        settings: Keywords for `tfadam.Adam`. `learning_rate` is there only if it is stored: as a number, or as a
            schedule, which is a function of the number of steps taken.
        assumed: Which of the settings, and of "step", "class" and "pairing", the file does not state.
        unsupported: Sentences on whatever the run used that `settings` do not reproduce.
    """

    name: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    assumed: tuple[str, ...] = ()
    unsupported: tuple[str, ...] = ()
    # Not the checkpoint's `Contents`, which lists this object: a cycle would keep its temporary files alive.
    _source: Source | None = None
    _inventory: Inventory | None = None
    _record: AdamRecord | None = None


class Contents(NamedTuple):
    """All that the rest of tfadam may use of an open checkpoint, beyond its public attributes."""

    source: Source
    inventory: Inventory
    optimizers: list[StoredAdam]  # one for each of `inventory.optimizers`
    weights: dict[str, StoredTensor]


class Checkpoint:
    """An open checkpoint. It holds no tensor in memory.

    Attributes:
        path: Its prefix or file.
        format: Its kind, in words.
        tensors: Every tensor by its stored key; in HDF5 files, by the dataset's path.
        weights: The same, less the state of every optimizer and the object graph.
        unpaired: The keys of Adam's moments whose variable or owner cannot be told.
        notes: Sentences on what was found and could not be told.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        source = contents.source
        object_graph = source.tensors.get(OBJECT_GRAPH)
        self.path: Path = source.path
        self.format: str = source.format
        self.tensors: Mapping[str, Array] = Tensors(source.tensors, object_graph)
        self.weights: Mapping[str, Array] = Tensors(contents.weights, object_graph)
        self.unpaired = tuple(contents.inventory.unpaired)
        self.notes = tuple(contents.inventory.notes)

    @property
    def optimizers(self) -> list[StoredAdam]:
        """Lists each Adam optimizer. It warns if some moments are `unpaired`, or may belong to other weights."""
        if self.unpaired or any(Topic.PAIRING in adam.unsupported for adam in self._contents.inventory.optimizers):
            warnings.warn(f"{self.path}: {' '.join(self.notes)}", Caution, stacklevel=2)
        return list(self._contents.optimizers)

    def __repr__(self) -> str:
        return f"<{self.format} at {self.path}: {len(self.tensors)} tensors, {len(self._contents.optimizers)} Adam>"


def is_from_a_file(state: object) -> TypeGuard[StoredAdam]:
    return isinstance(state, StoredAdam) and state._record is not None


def contents_of(opened: Checkpoint | StoredAdam) -> Contents:
    """Returns the contents of a checkpoint, or of the one that an optimizer comes from."""
    if isinstance(opened, Checkpoint):
        return opened._contents
    assert opened._source is not None and opened._inventory is not None
    return _contents(opened._source, opened._inventory)


def record_of(state: StoredAdam) -> AdamRecord:
    assert state._record is not None
    return state._record


def with_settings(state: StoredAdam, settings: Mapping[str, Any]) -> StoredAdam:
    """Returns the optimizer as it would read if the file stated these too."""
    assert state._source is not None and state._inventory is not None
    adam = record_of(state)
    return _stored_adam(
        state._source, state._inventory, dataclasses.replace(adam, settings={**adam.settings, **settings})
    )


def read(
    path: str | os.PathLike[str],
    *,
    architecture: str | os.PathLike[str] | None = None,
    betas: tuple[float, float] | None = None,
    owners: Mapping[str, str] | Callable[[str], str | None] | None = None,
    trainable: Sequence[str] | None = None,
) -> Checkpoint:
    """Opens a TensorFlow, Keras or safetensors checkpoint by its prefix, any of its files, or its folder.

    The keywords supply what a file cannot tell.

    >>> checkpoint = read("examples/run/model.ckpt")
    >>> checkpoint.weights["dense/kernel"].shape
    (144, 3)
    >>> (adam,) = checkpoint.optimizers
    >>> adam.step, adam.settings["variant"], adam.m["dense/kernel"].shape
    (10, 'tf1', (144, 3))

    Args:
        architecture: The file with the text of Keras's `model.to_json()`, for weights from `save_weights`.
        betas: Those of the run, for optimizers whose own are not stored.
        owners: From a variable's key, or a prefix, to the name of its optimizer, where several share a scope.
        trainable: The keys of the trainable weights in the model's order, for Keras's unnamed moments.

    Raises:
        CheckpointError: It is missing, truncated, corrupt or of an unknown kind.
    """
    given = {}
    if betas is not None:
        beta1, beta2 = beta_pair(betas)
        Settings(beta1=beta1, beta2=beta2).checked()
        given = {"beta1": beta1, "beta2": beta2}
    source = locate.open_source(path)
    if architecture is not None:
        _architecture.add_to(source, locate.absolute(architecture))
    inventory = _optimizers.find(
        source, Hints(_by_prefix(owners) if isinstance(owners, Mapping) else owners, trainable)
    )
    for adam in inventory.optimizers:
        adam.settings = given | adam.settings
    return Checkpoint(_contents(source, inventory))


def _contents(source: Source, inventory: Inventory) -> Contents:
    weights = {
        key: stored for key, stored in source.tensors.items() if key not in inventory.state and key != OBJECT_GRAPH
    }
    optimizers = [_stored_adam(source, inventory, adam) for adam in inventory.optimizers]
    return Contents(source, inventory, optimizers, weights)


def _stored_adam(source: Source, inventory: Inventory, adam: AdamRecord) -> StoredAdam:
    defaults = {"beta1": 0.9, "beta2": 0.999, "epsilon": VARIANTS[adam.settings["variant"]].default_epsilon}
    settings = defaults | adam.settings
    assumed = [name for name in defaults if name not in adam.settings] + adam.assumed
    batches_per_step = int(adam.keras_options.get("gradient_accumulation_steps", 1))
    if batches_per_step > 1 and isinstance(rate := settings.get("learning_rate"), StoredSchedule):
        settings["learning_rate"] = ByBatches.of(rate, batches_per_step)
    betas_are_assumed = "beta2" in assumed
    clock = _clock(source, adam, settings["beta1"], settings["beta2"], betas_are_assumed)
    if adam.step is None and clock.step is not None and betas_are_assumed:
        assumed.append("step")
    if "learning_rate" not in settings and Topic.RATE not in adam.unsupported:
        adam.lacks(Topic.RATE_NOT_STORED)
    if clock.step is None and clock.beta1_power is None:
        adam.lacks(Topic.COUNT)

    def moments(slot: str) -> Tensors:
        keys = {variable: getattr(keys, slot) for variable, keys in adam.slots.items()}
        return Tensors({variable: source.tensors[key] for variable, key in keys.items() if key is not None})

    return StoredAdam(
        m=moments("m"),
        v=moments("v"),
        vhat=moments("vhat") or None,
        **clock._asdict(),
        name=adam.name,
        settings=settings,
        assumed=tuple(assumed),
        unsupported=tuple(adam.unsupported.values()),
        _source=source,
        _inventory=inventory,
        _record=adam,
    )


def _clock(source: Source, adam: AdamRecord, beta1: float, beta2: float, betas_are_assumed: bool) -> Clock:
    """Returns the stored half of the clock, and the other half where the betas give it."""
    betas_are_usable = all(0 <= beta < 1 and np.float32(beta) < 1 for beta in (beta1, beta2))
    if not adam.powers:
        if adam.step is None or betas_are_assumed or not betas_are_usable:
            return Clock(adam.step, beta1_power=None, beta2_power=None)
        return Clock(adam.step, replay_power(beta1, adam.step), replay_power(beta2, adam.step))

    beta1_power, beta2_power = (source.tensors[key].load().dtype.type(source.number(key)) for key in adam.powers)
    step = adam.step
    if step is None and betas_are_usable:
        step = count_steps(
            beta1_power=beta1_power,
            beta2_power=beta2_power,
            beta1=np.float64(beta1) if beta1_power.dtype == np.float64 else beta1,
            beta2=np.float64(beta2) if beta2_power.dtype == np.float64 else beta2,
        )
    return Clock(step, beta1_power, beta2_power)


def _by_prefix(owners: Mapping[str, str]) -> Callable[[str], str | None]:
    """Returns the function that finds a key's owner. The longest entry that the key begins with counts."""
    longest_first = sorted(owners, key=len, reverse=True)
    return lambda key: owners.get(key) or next((owners[each] for each in longest_first if key.startswith(each)), None)
