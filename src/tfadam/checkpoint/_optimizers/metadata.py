"""Findings as the JSON in our safetensors files. docs/checkpoints.md describes the fields."""

import dataclasses

from tfadam import _schedules
from tfadam.checkpoint import _json
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._optimizers import name_based
from tfadam.checkpoint._optimizers.inventory import (
    Constraint,
    Findings,
    Found,
    Hints,
    Partitions,
    Penalty,
    SlotKeys,
    Topic,
)

_PLAIN_FIELDS = (
    "unpaired",
    "notes",
    "name_based",
    "partitions",
    "variable_of",
    "averages",
    "other_optimizers",
    "trained_otherwise",
    "is_incomplete",
)


def of(findings: Findings) -> _json.Object:
    return {
        "optimizers": [_optimizer_as_data(found) for found in findings.optimizers],
        "state": sorted(findings.state),
        "penalties": [each._asdict() for each in findings.penalties],
        "constraints": [each._asdict() for each in findings.constraints],
        "partitioned": {key: each._asdict() for key, each in findings.partitioned.items()},
        **{name: getattr(findings, name) for name in _PLAIN_FIELDS},
    }


def _optimizer_as_data(found: Found) -> _json.Object:
    return {field.name: getattr(found, field.name) for field in dataclasses.fields(found)} | {
        "settings": {name: _schedules.to_data(value) for name, value in found.settings.items()},
        "slots": {variable: keys.all() for variable, keys in found.slots.items()},
        "unsupported": {topic.value: sentence for topic, sentence in found.unsupported.items()},
    }


def find(source: Source, hints: Hints) -> Findings:
    """The layout's checksum has been verified, so it is as tfadam wrote it. Earlier layouts lack some fields."""
    layout = source.layout
    if layout["name_based"] and hints.owners:
        return name_based.find(source, hints)
    findings = Findings(
        optimizers=[_optimizer_from(data) for data in layout["optimizers"]],
        state=set(layout["state"]),
        penalties=[Penalty(**each | {"layer": tuple(each["layer"])}) for each in layout.get("penalties", ())],
        constraints=[Constraint(**each | {"layer": tuple(each["layer"])}) for each in layout.get("constraints", ())],
        partitioned={
            key: Partitions(tuple(each["rows"]), each["strategy"])
            for key, each in layout.get("partitioned", {}).items()
        },
        **{name: layout[name] for name in _PLAIN_FIELDS if name in layout},
    )
    if layout["version"] == 1:
        _complete_layout_1(source, findings)
    if layout["version"] <= 2:
        _correct_layout_2(findings)
    return findings


def _optimizer_from(data: _json.Object) -> Found:
    found = Found(**data)
    found.settings = {name: _schedules.from_data(value) for name, value in data["settings"].items()}
    found.slots = {variable: SlotKeys(*keys) for variable, keys in data["slots"].items()}
    found.unsupported = {Topic(topic): sentence for topic, sentence in data.get("unsupported", {}).items()}
    return found


def _correct_layout_2(findings: Findings) -> None:
    findings.is_incomplete = True
    findings.notes = [note for note in findings.notes if not note.startswith("The graph file was not used")]  # a path
    for found in findings.optimizers:
        # An .h5 from Keras 2.11 or later was taken for a legacy one. Only the later optimizers have this option.
        if found.settings["variant"] == "keras-legacy" and "use_ema" in found.keras_options and not found.powers:
            found.settings["variant"] = "keras"


def _complete_layout_1(source: Source, findings: Findings) -> None:
    if findings.name_based:
        by_names = name_based.find(source, Hints())
        findings.variable_of = by_names.variable_of
        findings.averages = by_names.averages
    for found in findings.optimizers:
        if found.settings["variant"] != "tf1":
            found.lacks(
                Topic.OLD_LAYOUT,
                "An earlier tfadam wrote this file, and left out any schedule or wrapper. Convert the original again.",
            )
