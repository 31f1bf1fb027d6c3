"""`tfadam convert`: any checkpoint as safetensors or as a bundle, perhaps with its moving averages for weights."""

from pathlib import Path

from tfadam.checkpoint import _destination, _tensors, _write
from tfadam.checkpoint._edits import edited, strip
from tfadam.checkpoint._edits.edited import Edited
from tfadam.checkpoint._formats.source import Naming
from tfadam.checkpoint._read import Contents
from tfadam.checkpoint._tensors import StoredTensor


def convert(contents: Contents, destination: Path, keep_state: bool | None, ema: bool = False) -> Edited:
    """Unless told, it keeps the state in a bundle, which is for training, and not in safetensors."""
    if not ema:
        return _convert(contents, destination, keep_state)
    source = contents.source
    averages = _averages(contents)
    weights = contents.weights | averages
    note = f"{len(averages)} weights were replaced by their moving averages."
    to_safetensors = edited.asks_for_safetensors(destination)
    to_same_keras_file = bool(source.hdf5_files) and _destination.ending_of(destination) not in (
        "",
        ".ckpt",
        ".safetensors",
    )
    if to_same_keras_file and keep_state:
        raise ValueError("a Keras file with the averages for weights holds no state. Leave --state out.")
    if to_same_keras_file or (source.naming is Naming.OBJECT_GRAPH and not (to_safetensors or keep_state)):
        return edited.weights_in_the_same_kind(contents, weights).noting(note)
    if source.naming is Naming.OBJECT_GRAPH and not to_safetensors:
        return edited.as_bundle(source.tensors | averages).noting(note)
    if to_safetensors and not keep_state:
        shadows = contents.inventory.variable_of
        weights = {key: stored for key, stored in weights.items() if key not in shadows}
    return _convert(contents._replace(weights=weights), destination, keep_state, is_averaged=True).noting(note)


def _averages(contents: Contents) -> dict[str, StoredTensor]:
    source, inventory = contents.source, contents.inventory
    # To ask for averages is to say that the slots which the file does not identify are those.
    averages = inventory.averages or {
        key: slot for each in inventory.optimizers for key, slot in each.unidentified.items()
    }
    if not averages:
        raise ValueError(" ".join([f"{source.path} holds no moving averages that can be placed.", *inventory.notes]))
    if any(state.step == 0 for state in contents.optimizers) and not inventory.name_based:
        raise ValueError(f"{source.path} was saved before the first step, so its moving averages are still empty.")
    return {
        variable: _tensors.cast(source.tensors[key], source.tensors[variable].dtype)
        for variable, key in averages.items()
    }


def _convert(contents: Contents, destination: Path, keep_state: bool | None, is_averaged: bool = False) -> Edited:
    inventory, weights = contents.inventory, contents.weights
    everything = weights | {key: contents.source.tensors[key] for key in inventory.state}
    dropped = [] if is_averaged else strip.note_on_dropped_averages(contents)
    if edited.asks_for_safetensors(destination):
        if keep_state:
            return edited.as_safetensors(everything, inventory)
        return edited.as_safetensors(weights, edited.without_state(inventory, weights)).noting(*dropped)
    meta = contents.source.meta_file if inventory.name_based else None
    if keep_state is False:
        return edited.as_bundle(weights, meta).noting(*dropped)
    if inventory.name_based:
        return edited.as_bundle(everything, meta)
    return _with_tensorflow_1_names(contents).noting(*dropped)


def _with_tensorflow_1_names(contents: Contents) -> Edited:
    inventory = contents.inventory
    if inventory.unpaired:
        raise ValueError(f"{' '.join(inventory.notes)} Or pass --no-state.")
    tensors = dict(contents.weights)
    notes = list(inventory.notes)
    for state in contents.optimizers:
        if (variant := state.settings["variant"]) != "tf1":
            raise ValueError(
                f"a bundle would turn the variant {variant!r} into 'tf1', whose rule differs. "
                "Write NAME.safetensors with --state, which keeps it, or pass --no-state."
            )
        if state.vhat is not None:
            raise ValueError(
                "TensorFlow's AdamOptimizer has no AMSGrad. Write NAME.safetensors with --state, or pass --no-state."
            )
        if state.beta1_power is None:
            remedy = (
                "Give the run's betas with --betas" if state.step is not None else "Write NAME.safetensors with --state"
            )
            raise ValueError(f"the powers of {state.name!r} cannot be worked out. {remedy}, or pass --no-state.")
        _write.add_under_default_names(tensors, state)
    if contents.optimizers:
        notes.append("A bundle keeps no settings and no schedule. NAME.safetensors with --state keeps them.")
    return edited.as_bundle(tensors).noting(*notes)
