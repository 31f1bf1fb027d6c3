"""The inventory as our safetensors files store it. docs/checkpoints.md describes the fields.

`_File` and `_Optimizer` are the format. Their keys never change, whatever the code calls these things.
"""

import dataclasses
from typing import Any, TypedDict, cast

from tfadam import _schedules
from tfadam._support import json_values
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._optimizers import name_based
from tfadam.checkpoint._optimizers.inventory import (
    AdamRecord,
    Constraint,
    Hints,
    Inventory,
    Partitions,
    Penalty,
    SlotKeys,
    Topic,
)


class _Optimizer(TypedDict, total=False):
    name: str
    settings: dict[str, Any]
    slots: dict[str, list[str]]
    powers: list[str]
    counter: str | None
    step: int | None
    assumed: list[str]
    unsupported: dict[str, str]
    setting_keys: dict[str, str]
    sparse_variables: list[str]
    keras_options: dict[str, Any]
    accumulators: dict[str, str]
    loss_scale: dict[str, str]
    loss_scale_options: dict[str, float]
    unidentified: dict[str, str]


class _File(TypedDict, total=False):
    """Versions 1 and 2 lack some of these keys, here and in each optimizer."""

    version: int
    optimizers: list[_Optimizer]
    state: list[str]
    unpaired: list[str]
    notes: list[str]
    name_based: bool
    partitions: dict[str, str]
    variable_of: dict[str, str]
    averages: dict[str, str]
    other_optimizers: list[str]
    trained_otherwise: dict[str, str]
    is_incomplete: bool
    penalties: list[json_values.Object]
    constraints: list[json_values.Object]
    partitioned: dict[str, json_values.Object]


_STORED_TOPICS = {
    Topic.RATE_NOT_STORED: "rate_not_stored",
    Topic.RATE: "rate",
    Topic.DECAY: "decay",
    Topic.DECAY_EXCLUSIONS: "decay_exclusions",
    Topic.CLIPPING: "clipping",
    Topic.GRADIENTS: "gradients",
    Topic.SETTING: "setting",
    Topic.REPEATED: "repeated",
    Topic.CLASS: "class",
    Topic.OWN_OPTIONS: "own_options",
    Topic.WRAPPER: "wrapper",
    Topic.LOSS_SCALE: "loss_scale",
    Topic.AVERAGES: "averages",
    Topic.ACCUMULATION: "accumulation",
    Topic.PAIRING: "pairing",
    Topic.COUNT: "count",
    Topic.OLD_METADATA: "old_layout",
}


def of(inventory: Inventory) -> json_values.Object:
    """Returns what to store. The writer adds the version and the checksums."""
    stored = _File(
        optimizers=list(map(_stored_optimizer, inventory.optimizers)),
        state=sorted(inventory.state),
        unpaired=inventory.unpaired,
        notes=inventory.notes,
        name_based=inventory.name_based,
        partitions=inventory.repeated_slots,
        variable_of=inventory.variable_of,
        averages=inventory.averages,
        other_optimizers=inventory.other_optimizers,
        trained_otherwise=inventory.trained_otherwise,
        is_incomplete=inventory.is_incomplete,
        penalties=[
            {"layer": each.layer, "weight": each.weight, "l1": each.l1, "l2": each.l2, "description": each.description}
            for each in inventory.penalties
        ],
        constraints=[
            {"layer": each.layer, "weight": each.weight, "description": each.description}
            for each in inventory.constraints
        ],
        partitioned={
            key: {"rows": each.rows, "strategy": each.strategy} for key, each in inventory.partitioned.items()
        },
    )
    return dict(stored)


def _stored_optimizer(adam: AdamRecord) -> _Optimizer:
    return _Optimizer(
        name=adam.name,
        settings={name: _schedules.to_data(value) for name, value in adam.settings.items()},
        slots={variable: keys.all() for variable, keys in adam.slots.items()},
        powers=adam.powers,
        counter=adam.counter,
        step=adam.step,
        assumed=adam.assumed,
        unsupported={_STORED_TOPICS[topic]: sentence for topic, sentence in adam.unsupported.items()},
        setting_keys=adam.setting_keys,
        sparse_variables=adam.sparse_variables,
        keras_options=adam.keras_options,
        accumulators=adam.accumulators,
        loss_scale=adam.loss_scale,
        loss_scale_options=adam.loss_scale_options,
        unidentified=adam.unidentified,
    )


def find(source: Source, hints: Hints) -> Inventory:
    """Returns the stored inventory, brought up to date. Its checksum has been verified, so it is as we wrote it."""
    stored = cast(_File, source.metadata)
    if stored["name_based"] and hints.owners:
        return name_based.find(source, hints)
    inventory = _read_inventory(stored)
    if stored["version"] == 1:
        inventory = _from_version_1(source, inventory)
    if stored["version"] <= 2:
        inventory = _from_version_2(inventory)
    return inventory


def _read_inventory(stored: _File) -> Inventory:
    return Inventory(
        optimizers=list(map(_read_optimizer, stored["optimizers"])),
        state=set(stored["state"]),
        unpaired=stored.get("unpaired", []),
        notes=stored.get("notes", []),
        name_based=stored["name_based"],
        repeated_slots=stored.get("partitions", {}),
        variable_of=stored.get("variable_of", {}),
        averages=stored.get("averages", {}),
        other_optimizers=stored.get("other_optimizers", []),
        trained_otherwise=stored.get("trained_otherwise", {}),
        is_incomplete=stored.get("is_incomplete", False),
        penalties=[
            Penalty(tuple(each["layer"]), each["weight"], each["l1"], each["l2"], each["description"])
            for each in stored.get("penalties", [])
        ],
        constraints=[
            Constraint(tuple(each["layer"]), each["weight"], each["description"])
            for each in stored.get("constraints", [])
        ],
        partitioned={
            key: Partitions(tuple(each["rows"]), each["strategy"])
            for key, each in stored.get("partitioned", {}).items()
        },
    )


def _read_optimizer(stored: _Optimizer) -> AdamRecord:
    topics = {word: topic for topic, word in _STORED_TOPICS.items()}
    return AdamRecord(
        name=stored["name"],
        settings={name: _schedules.from_data(value) for name, value in stored["settings"].items()},
        slots={variable: SlotKeys(*keys) for variable, keys in stored["slots"].items()},
        powers=stored.get("powers", []),
        counter=stored.get("counter"),
        step=stored.get("step"),
        assumed=stored.get("assumed", []),
        unsupported={topics[word]: sentence for word, sentence in stored.get("unsupported", {}).items()},
        setting_keys=stored.get("setting_keys", {}),
        sparse_variables=stored.get("sparse_variables", []),
        keras_options=stored.get("keras_options", {}),
        accumulators=stored.get("accumulators", {}),
        loss_scale=stored.get("loss_scale", {}),
        loss_scale_options=stored.get("loss_scale_options", {}),
        unidentified=stored.get("unidentified", {}),
    )


def _from_version_1(source: Source, inventory: Inventory) -> Inventory:
    for adam in inventory.optimizers:
        if adam.settings["variant"] != "tf1":
            adam.lacks(
                Topic.OLD_METADATA,
                "An earlier tfadam wrote this file, and left out any schedule or wrapper. Convert the original again.",
            )
    if not inventory.name_based:
        return inventory
    by_names = name_based.find(source, Hints())
    return dataclasses.replace(inventory, variable_of=by_names.variable_of, averages=by_names.averages)


def _from_version_2(inventory: Inventory) -> Inventory:
    for adam in inventory.optimizers:
        # An .h5 from Keras 2.11 or later was taken for a legacy one. Only the later optimizers have this option.
        if adam.settings["variant"] == "keras-legacy" and "use_ema" in adam.keras_options and not adam.powers:
            adam.settings["variant"] = "keras"
    notes = [note for note in inventory.notes if not note.startswith("The graph file was not used")]  # it has a path
    return dataclasses.replace(inventory, notes=notes, is_incomplete=True)
