"""`tfadam reset`: zero slots and fresh powers in a name-based checkpoint."""

import dataclasses
import fnmatch
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfadam._support.messages import listed
from tfadam.checkpoint import _tensors, _write
from tfadam.checkpoint._edits import edited
from tfadam.checkpoint._edits.edited import Edited
from tfadam.checkpoint._formats.source import Naming
from tfadam.checkpoint._optimizers import name_based
from tfadam.checkpoint._optimizers.inventory import Hints
from tfadam.checkpoint._optimizers.untrained import GLOBAL_STEP, is_global_step, is_statistic
from tfadam.checkpoint._read import Contents
from tfadam.checkpoint._tensors import StoredTensor

_DEFAULT_BETAS = {"beta1": 0.9, "beta2": 0.999}


def reset(
    contents: Contents,
    destination: Path,
    patterns: Sequence[str],
    betas: Sequence[float] | None,
    scope: str,
    global_step: int | None,
) -> Edited:
    source, inventory = contents.source, contents.inventory
    if not inventory.name_based:
        raise ValueError(
            f"{source.path} is not name-based ({source.format}). Use `tfadam strip`: such a checkpoint then restores "
            "with a fresh optimizer."
        )
    if inventory.unpaired and patterns:
        raise ValueError(" ".join(inventory.notes))
    _check_can_restart(contents, betas, global_step)
    scope = f"{scope.rstrip('/')}/" if scope else ""
    tensors = dict(source.tensors)
    chosen = _chosen(contents, patterns)
    for key in _slots_to_clear(contents, set(chosen) if patterns else None):
        tensors[key] = _tensors.zeros_like(tensors[key])

    creates_slots = bool(patterns) or not inventory.optimizers
    without_slots = [name for name in chosen if not any(name in adam.slots for adam in inventory.optimizers)]
    if creates_slots and without_slots and any(adam.settings["variant"] != "tf1" for adam in inventory.optimizers):
        raise ValueError(
            f"{listed(without_slots)} have no slots, and reset can name new ones only as tf.train.AdamOptimizer does, "
            "which this run did not use. Leave them out of --variables."
        )
    if creates_slots:
        for variable in dict.fromkeys(without_slots):
            for _slot in ("m", "v"):
                tensors[_write.unused(f"{scope}{variable}/Adam", tensors)] = _tensors.zeros_like(tensors[variable])
    notes = _restart_clocks(contents, tensors, betas, scope, has_new_slots=creates_slots and bool(without_slots))
    notes += _set_global_step(contents, tensors, global_step)

    if edited.asks_for_safetensors(destination):
        as_written = dataclasses.replace(source, tensors=tensors, naming=Naming.SAVER)
        return edited.as_safetensors(tensors, name_based.find(as_written, Hints())).noting(*notes)
    return edited.as_bundle(tensors).noting(*notes)


def _check_can_restart(contents: Contents, betas: Sequence[float] | None, global_step: int | None) -> None:
    if contents.inventory.unpaired and not contents.optimizers:
        raise ValueError("the counter of its Keras optimizer cannot be told, so it would run on. Use `tfadam strip`.")
    for state, adam in zip(contents.optimizers, contents.inventory.optimizers):
        if adam.powers and not betas and "beta2" in state.assumed and state.step is None:
            raise ValueError(
                f"fresh powers are the run's betas, which are not stored, and the powers of {adam.name!r} do not "
                "show them to be 0.9 and 0.999. Give them with --betas."
            )
        counts_in_global_step = adam.counter and is_global_step(adam.counter, contents.source.tensors[adam.counter])
        if counts_in_global_step and adam.settings["variant"] != "bert" and global_step != 0:
            raise ValueError(
                f"{adam.name!r} counts its steps in global_step, so zero moments need --global-step 0. "
                "Otherwise the first steps would be several times too long."
            )


def _chosen(contents: Contents, patterns: Sequence[str]) -> list[str]:
    floats = [key for key, stored in contents.weights.items() if stored.is_float]
    if not patterns:
        shadows = contents.inventory.variable_of
        return [key for key in floats if not is_statistic(key) and key not in shadows]
    matches = {
        pattern: [pattern] if pattern in floats else [key for key in floats if fnmatch.fnmatchcase(key, pattern)]
        for pattern in patterns
    }
    if unmatched := [pattern for pattern, keys in matches.items() if not keys]:
        raise ValueError(f"no variable matches {listed(unmatched)}. `tfadam inspect` lists them.")
    return [key for keys in matches.values() for key in keys]


def _slots_to_clear(contents: Contents, variables: set[str] | None) -> set[str]:
    inventory = contents.inventory
    keys = set(inventory.unpaired)
    for adam in inventory.optimizers:
        for variable, slots in adam.slots.items():
            if variables is None or variable in variables:
                keys.update(slots.all())
    return keys | {key for key, first_part in inventory.repeated_slots.items() if first_part in keys}


def _restart_clocks(
    contents: Contents, tensors: dict[str, StoredTensor], betas: Sequence[float] | None, scope: str, has_new_slots: bool
) -> list[str]:
    optimizers = contents.inventory.optimizers
    for adam in optimizers:
        if adam.counter and not is_global_step(adam.counter, tensors[adam.counter]):
            tensors[adam.counter] = _tensors.zeros_like(tensors[adam.counter])
    settings_by_powers = {tuple(adam.powers): adam.settings for adam in optimizers if adam.powers}
    needs_powers = has_new_slots or any(adam.settings["variant"] == "tf1" for adam in optimizers)
    if needs_powers and not settings_by_powers:
        settings_by_powers[f"{scope}beta1_power", f"{scope}beta2_power"] = {}

    notes = []
    for keys, settings in settings_by_powers.items():
        if not betas and "beta2" not in settings:
            notes.append(f"Assumed betas 0.9 and 0.999 for {keys[0]!r}; --betas sets others.")
        for key, beta in zip(keys, betas or [settings.get(name, default) for name, default in _DEFAULT_BETAS.items()]):
            tensors[key] = _tensors.in_memory(np.array(beta, tensors[key].dtype if key in tensors else np.float32))
    return notes


def _set_global_step(contents: Contents, tensors: dict[str, StoredTensor], value: int | None) -> list[str]:
    keys = [key for key, stored in tensors.items() if is_global_step(key, stored)]
    if value is None:
        return [f"{key} stays at {contents.source.number(key):.0f}; --global-step sets it." for key in keys]
    keys = [GLOBAL_STEP] if GLOBAL_STEP in keys or not keys else keys
    if len(keys) > 1:
        raise ValueError(f"there are several counters, {listed(keys)}. Rename the one to set to 'global_step'.")
    (key,) = keys
    dtype = tensors[key].dtype if key in tensors else "int64"
    largest = np.iinfo(dtype).max if "int" in dtype else 2**24
    if not 0 <= value <= largest:
        raise ValueError(f"--global-step is {value}, but must be from 0 to {largest} for a counter of dtype {dtype}.")
    was_stored = key in tensors
    tensors[key] = _tensors.in_memory(np.array(value, dtype))
    return [f"{key} is now {value}." if was_stored else f"There was no global_step, so one was added, at {value}."]
