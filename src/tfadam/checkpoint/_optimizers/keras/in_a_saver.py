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
from tfadam.checkpoint._optimizers.untrained import GLOBAL_STEP, is_global_step

_SLOTS = {
    "m", "v", "vhat", "accumulator", "linear", "rms", "mg", "momentum", "accum_grad", "accum_var", "slow", "average",
}  # fmt: skip
_WRAPPERS_SLOTS = ("slow", "average")
_UNNAMED_SLOT = re.compile(r"training(_\d+)?/(?P<class_name>[^/]+)/(Variable|m|v|vhat|accumulator|moment)(_\d+)*")


def find(source: Source, slots: Sequence[SlotName]) -> Inventory:
    """Returns Keras's optimizers. Each keeps its settings as scalars in its scope, and `decay` is always among them."""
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
    inventory = Inventory()
    for scope in scopes:
        is_alone = len(scopes) == 1
        own_slots = [
            slot for slot in slots if slot.family in _SLOTS and (slot.scope == scope or (is_alone and slot.scope))
        ]
        inventory |= _optimizer(source, scope, scalars[scope], own_slots)
    return inventory | _unnamed_slots(source)


def _optimizer(source: Source, scope: str, scalars: dict[str, str], slots: list[SlotName]) -> Inventory:
    name = scope.removesuffix("/")
    class_name = name.rpartition("/")[2]
    if not scope or not (slots or classes.rule_of(class_name) is not Rule.UNKNOWN):
        return Inventory()  # these scalars are the user's own
    if "lr" in scalars:  # Keras before TensorFlow 2, whose slots have no names
        return Inventory(state=set(scalars.values()))

    by_variable: dict[str, dict[str, str]] = defaultdict(dict)
    repeated_slots = {}
    for slot in slots:
        if slot.family not in _WRAPPERS_SLOTS:
            first = by_variable[slot.variable].setdefault(slot.family, slot.key)
            if first != slot.key:
                repeated_slots[slot.key] = first
    own = optimizer_v2.find(source, name, class_name, scalars, by_variable)
    for adam in own.optimizers:
        if adam.counter is None:
            count_by_global_step(source, adam)
        if any(slot.family in _WRAPPERS_SLOTS for slot in slots):
            optimizer_config.add_wrapper(adam, class_name)
    return own | Inventory(
        state={*scalars.values(), *(slot.key for slot in slots)},
        variable_of={slot.key: slot.variable for slot in slots},
        averages={slot.variable: slot.key for slot in slots if slot.family == "average"},
        repeated_slots=repeated_slots,
        trained_otherwise={} if own.optimizers else dict.fromkeys(by_variable, class_name),
    )


def _unnamed_slots(source: Source) -> Inventory:
    inventory = Inventory()
    matches = [match for match in map(_UNNAMED_SLOT.fullmatch, source.tensors) if match]
    for class_name in sorted({match["class_name"] for match in matches}):
        keys = [match.string for match in matches if match["class_name"] == class_name]
        if classes.rule_of(class_name) is Rule.OTHER:
            inventory |= Inventory(state=set(keys)) | Inventory.of_another_rule(class_name)
        elif classes.rule_of(class_name) is Rule.ADAM:
            note = "The pairing is ambiguous: Keras's moments have no names here. Use the run's .h5 file."
            inventory |= Inventory(state=set(keys), unpaired=keys, notes=[note])
    return inventory


def count_by_global_step(source: Source, adam: AdamRecord) -> None:
    """Takes the count from the global step.

    An Estimator makes `global_step` its optimizer's counter, and BERT's optimizer has no other.
    """
    if GLOBAL_STEP in source.tensors and is_global_step(GLOBAL_STEP, source.tensors[GLOBAL_STEP]):
        adam.counter = GLOBAL_STEP
        adam.step = source.count(adam.counter)
        adam.assumed.append("step")
