"""Keras's optimizers in a name-based checkpoint, as an Estimator or a Saver writes them: `training/Adam/w/m`."""

import re
from collections import defaultdict
from collections.abc import Sequence

from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._optimizers import classes
from tfadam.checkpoint._optimizers.classes import Rule
from tfadam.checkpoint._optimizers.inventory import AdamRecord, Inventory
from tfadam.checkpoint._optimizers.keras import optimizer_config, optimizer_v2
from tfadam.checkpoint._optimizers.slot_names import SlotName

_SLOTS = {
    "m", "v", "vhat", "accumulator", "linear", "rms", "mg", "momentum", "accum_grad", "accum_var", "slow", "average",
}  # fmt: skip
_WRAPPERS_SLOTS = ("slow", "average")
_UNNAMED_SLOT = re.compile(r"training(_\d+)?/(?P<class_name>[^/]+)/(Variable|m|v|vhat|accumulator|moment)(_\d+)*")


def add_optimizers(source: Source, inventory: Inventory, slots: Sequence[SlotName]) -> None:
    """Each keeps its settings as scalars in its scope, and `decay` is always among them."""
    scalars: dict[str, dict[str, str]] = defaultdict(dict)
    for key, stored in source.tensors.items():
        scope, slash, name = key.rpartition("/")
        if stored.is_scalar:
            scalars[scope + slash][name] = key
    scopes = [
        scope
        for scope, own in scalars.items()
        if "decay" in own and own.keys() & {"learning_rate", "lr", "beta_1", "iter"}
    ]
    for scope in scopes:
        is_alone = len(scopes) == 1
        own_slots = [
            slot for slot in slots if slot.family in _SLOTS and (slot.scope == scope or (is_alone and slot.scope))
        ]
        _add_optimizer(source, inventory, scope, scalars[scope], own_slots)
    _add_unnamed_slots(source, inventory)


def _add_optimizer(
    source: Source, inventory: Inventory, scope: str, scalars: dict[str, str], slots: list[SlotName]
) -> None:
    name = scope.removesuffix("/")
    class_name = name.rpartition("/")[2]
    if not scope or not (slots or classes.rule_of(class_name) is not Rule.UNKNOWN):
        return  # these scalars are the user's own
    inventory.state.update(scalars.values())
    if "lr" in scalars:  # Keras before TensorFlow 2, whose slots have no names
        return
    by_variable: dict[str, dict[str, str]] = defaultdict(dict)
    for slot in slots:
        inventory.state.add(slot.key)
        inventory.variable_of[slot.key] = slot.variable
        if slot.family == "average":
            inventory.averages[slot.variable] = slot.key
        if slot.family not in _WRAPPERS_SLOTS:
            first = by_variable[slot.variable].setdefault(slot.family, slot.key)
            if first != slot.key:
                inventory.repeated_slots[slot.key] = first
    adam = optimizer_v2.adam(source, inventory, name, class_name, scalars, by_variable)
    if adam is None:
        inventory.trained_otherwise |= dict.fromkeys(by_variable, class_name)
        return
    if adam.counter is None:
        count_by_global_step(source, adam)
    if any(slot.family in _WRAPPERS_SLOTS for slot in slots):
        optimizer_config.add_wrapper(adam, class_name)


def _add_unnamed_slots(source: Source, inventory: Inventory) -> None:
    matches = [match for match in map(_UNNAMED_SLOT.fullmatch, source.tensors) if match]
    for class_name in sorted({match["class_name"] for match in matches}):
        keys = [match.string for match in matches if match["class_name"] == class_name]
        if classes.rule_of(class_name) is Rule.OTHER:
            inventory.state.update(keys)
            inventory.not_adam(class_name)
        elif classes.rule_of(class_name) is Rule.ADAM:
            inventory.state.update(keys)
            inventory.unpaired += keys
            inventory.notes.append(
                "The pairing is ambiguous: Keras's moments have no names here. Use the run's .h5 file."
            )


def count_by_global_step(source: Source, adam: AdamRecord) -> None:
    """An Estimator makes `global_step` its optimizer's counter, and BERT's optimizer has no other."""
    if "global_step" in source.tensors and source.tensors["global_step"].is_scalar:
        adam.counter = "global_step"
        adam.step = source.count(adam.counter)
        adam.assumed.append("step")
