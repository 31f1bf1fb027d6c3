"""`tfadam rename`: variables by regular expression. Slots follow their variable."""

import copy
import dataclasses
import re
from collections import defaultdict
from pathlib import Path

from tfadam._support.messages import listed
from tfadam.checkpoint._edits import edited
from tfadam.checkpoint._edits.edited import Edited
from tfadam.checkpoint._formats.source import Naming
from tfadam.checkpoint._formats.tensorflow.object_graph import OBJECT_GRAPH, SLOT_MARK, VARIABLE_SUFFIX
from tfadam.checkpoint._optimizers import slot_names
from tfadam.checkpoint._optimizers.inventory import Inventory, SlotKeys
from tfadam.checkpoint._read import Contents


def new_keys(contents: Contents, pattern: str, replacement: str) -> dict[str, str]:
    """Returns only the keys that change."""
    _check_replacement(replacement)
    inventory = contents.inventory
    variables = [key for key in contents.weights if key not in inventory.variable_of]
    try:
        substituted = {key: _substitute(pattern, replacement, key) for key in variables}
    except (re.error, IndexError) as error:
        raise ValueError(
            f"{pattern!r} and {replacement!r} are not a regular expression and its replacement: {error}."
        ) from None
    changes = {key: new for key, new in substituted.items() if new != key}
    if not changes:
        raise ValueError(f"no variable matches {pattern!r} and would change. `tfadam inspect` lists them.")

    for key, variable in inventory.variable_of.items():
        if variable in changes:
            changes[key] = _renamed_slot(key, variable, changes[variable])
    if inventory.name_based:
        changes |= _renamed_powers(inventory, changes)
    _check_distinct(contents, changes)
    return changes


def _check_replacement(replacement: str) -> None:
    """Refuses what other tools read as a group. Python would put it into the keys, as it is or as a control code."""
    if stray := re.search(r"\$[\w{&<]\w*[}>]?|\\(?![1-9]|g<).", replacement.replace("\\\\", "")):
        raise ValueError(
            f"the replacement has {stray[0]}, which is no group, and would end up in the keys. "
            r"Write \1 or \g<name> for a group, in single quotes for the shell."
        )


def _substitute(pattern: str, replacement: str, key: str) -> str:
    """Returns the key after the replacement. The ending of an object-based key belongs to the format."""
    name = key.removesuffix(VARIABLE_SUFFIX)
    if "ATTRIBUTES" in pattern:  # unless the caller is after it
        return re.sub(pattern, replacement, key)
    return re.sub(pattern, replacement, name) + key.removeprefix(name)


def _renamed_slot(key: str, variable: str, new_variable: str) -> str:
    if SLOT_MARK in key:
        return new_variable.removesuffix(VARIABLE_SUFFIX) + key.removeprefix(variable.removesuffix(VARIABLE_SUFFIX))
    return slot_names.renamed(key, variable, new_variable)


def _renamed_powers(inventory: Inventory, changes: dict[str, str]) -> dict[str, str]:
    """Returns the new keys of powers.

    Powers move only with a scope that held both the optimizer and all of its variables.
    """
    moved: dict[str, str] = {}
    for adam in inventory.optimizers:
        scope_changes = set()
        for variable, keys in adam.slots.items():
            scope = keys.m.rpartition("/")[0].rpartition(variable)[0]
            scope_changes.add((scope, slot_names.renamed_scope(scope, variable, changes.get(variable, variable))))
        if len(scope_changes) == 1:
            ((scope, new_scope),) = scope_changes
            if scope != new_scope:
                moved |= {key: new_scope + key.removeprefix(scope) for key in adam.powers if key.startswith(scope)}
    return moved


def _check_distinct(contents: Contents, changes: dict[str, str]) -> None:
    old_keys = defaultdict(list)
    for key in contents.source.tensors:
        old_keys[changes.get(key, key)].append(key)
    for new, olds in old_keys.items():
        if len(olds) > 1:
            raise ValueError(f"{listed(olds)} would collide in the name {new!r}. Choose another replacement.")
        if not new:
            raise ValueError(f"{olds[0]!r} would have an empty name. Choose another replacement.")


def rename(contents: Contents, destination: Path, changes: dict[str, str]) -> Edited:
    source = contents.source
    tensors = {changes.get(key, key): stored for key, stored in source.tensors.items()}
    if edited.asks_for_safetensors(destination):
        return edited.as_safetensors(tensors, _renamed_inventory(contents.inventory, changes))
    if source.naming is Naming.OBJECT_GRAPH:
        tensors[OBJECT_GRAPH] = source.object_graph.renamed(changes)
    elif not contents.inventory.name_based:
        raise ValueError(
            f"Keras finds the weights of {source.path} by their place in the model, so they cannot take other names. "
            "Give NAME.safetensors as the destination."
        )
    return edited.as_bundle(tensors)


def _renamed_inventory(original: Inventory, changes: dict[str, str]) -> Inventory:
    def new(key: str) -> str:
        return changes.get(key, key)

    def both_sides(keys: dict[str, str]) -> dict[str, str]:
        return {new(left): new(right) for left, right in keys.items()}

    adams = copy.deepcopy(original.optimizers)
    for adam in adams:
        adam.name = new(adam.name)
        adam.slots = {new(variable): SlotKeys(*map(new, keys.all())) for variable, keys in adam.slots.items()}
        adam.powers = list(map(new, adam.powers))
        adam.counter = adam.counter and new(adam.counter)
        adam.sparse_variables = list(map(new, adam.sparse_variables))
        adam.accumulators = both_sides(adam.accumulators)
        adam.unidentified = both_sides(adam.unidentified)
        if "exclude_from_weight_decay" in adam.settings:
            adam.settings["exclude_from_weight_decay"] = list(map(new, adam.settings["exclude_from_weight_decay"]))
    return dataclasses.replace(
        original,
        optimizers=adams,
        state=set(map(new, original.state)),
        unpaired=list(map(new, original.unpaired)),
        variable_of=both_sides(original.variable_of),
        averages=both_sides(original.averages),
        repeated_slots=both_sides(original.repeated_slots),
        trained_otherwise={new(key): name for key, name in original.trained_otherwise.items()},
        partitioned={new(key): parts for key, parts in original.partitioned.items()},
        penalties=[each._replace(weight=new(each.weight)) for each in original.penalties],
        constraints=[each._replace(weight=new(each.weight)) for each in original.constraints],
    )
