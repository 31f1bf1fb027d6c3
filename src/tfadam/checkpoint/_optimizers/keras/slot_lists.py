"""Keras's slots: what their names say, and recording their pairs with the weights."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._optimizers import classes
from tfadam.checkpoint._optimizers.inventory import AdamRecord, Hints, Inventory, SlotKeys, Topic

OWN_CLOCK_LENGTH = 3
_KINDS = {
    "m": "m", "momentum": "m", "v": "v", "velocity": "v", "vhat": "vhat", "velocity_hat": "vhat",
    "average": "average", "gradient_accumulator": "accumulator",
}  # fmt: skip
_SLOT_NAMES = [
    re.compile(
        r"(?:.*/)?(?P<variable>[^/]+)_(?P<kind>momentum|velocity|velocity_hat|average|gradient_accumulator)"
    ),  # Keras 3
    re.compile(r"(?:.*?/)??(?P<kind>m|v|vhat|average)/(?P<variable>.+)"),  # Keras 2.11 and later
    re.compile(r"(?P<variable>.+)/(?P<kind>m|v|vhat|average)"),  # OptimizerV2
]


class VariableSlots(NamedTuple):
    """All that an optimizer keeps for one variable."""

    moments: SlotKeys
    average: str | None = None
    accumulator: str | None = None
    unidentified: str | None = None  # one of those two
    variable_name: str = ""


def named_rows(names: Mapping[str, str]) -> list[VariableSlots]:
    """Returns each variable's slots, as their names tell.

    `names` has the name that Keras gave each key, in the optimizer's order.
    """
    return max((_rows_matching(pattern, names) for pattern in _SLOT_NAMES), key=len)


def _rows_matching(pattern: re.Pattern[str], names: Mapping[str, str]) -> list[VariableSlots]:
    columns: dict[str, list[str]] = defaultdict(list)
    variable_names = []
    for key, name in names.items():
        if match := pattern.fullmatch(name.removesuffix(":0")):
            kind = _KINDS[match["kind"]]
            columns[kind].append(key)
            if kind == "m":
                variable_names.append(match["variable"])
    count = len(variable_names)
    if len(columns["v"]) != count or len(columns["vhat"]) not in (0, count):
        return []

    def cell(kind: str, position: int) -> str | None:
        return columns[kind][position] if len(columns[kind]) == count else None

    return [
        VariableSlots(
            SlotKeys(m, v, cell("vhat", position)),
            cell("average", position),
            cell("accumulator", position),
            variable_name=name,
        )
        for position, (name, m, v) in enumerate(zip(variable_names, columns["m"], columns["v"]))
    ]


def variables_by_name(
    source: Source,
    rows: Sequence[VariableSlots],
    weight_names: Mapping[str, str],
    in_optimizers_order: Sequence[str] = (),
) -> list[str | None]:
    """Returns the key of each row's variable. `in_optimizers_order` settles a name that several variables have."""
    keys_by_name = defaultdict(list)
    for key, name in weight_names.items():
        keys_by_name[name.removesuffix(":0").replace("/", "_")].append(key)
    variables: list[str | None] = []
    taken = set()
    for row in rows:
        parts = row.variable_name.split("/")
        endings = ["_".join(parts[start:]) for start in range(len(parts))]  # without the optimizer's own scopes
        # Keras 3.2 names a moment by the variable's whole path, and the variable by its layer alone.
        words = re.sub(r"_(lstm|gru|simple_rnn)_cell(?=_(recurrent_)?kernel$|_bias$)", "", parts[-1]).split("_")
        endings += ["_".join(words[start:]) for start in range(len(words) - 1)]
        named = next((keys_by_name[ending] for ending in endings if ending in keys_by_name), [])
        fitting = [key for key in named if source.tensors[key].shape == source.tensors[row.moments.m].shape]
        if len(fitting) > 1:
            fitting = [key for key in in_optimizers_order if key in fitting]
        variables.append(next((key for key in fitting if key not in taken), None))
        taken.add(variables[-1])
    return variables


def fits_the_hint(source: Source, rows: Sequence[VariableSlots], hints: Hints) -> bool:
    if hints.trainable is None:
        return False
    return source.shapes(hints.trainable) == source.shapes([row.moments.m for row in rows])


def assign(
    source: Source, adam: AdamRecord, rows: Sequence[VariableSlots], variables: Sequence[str | None], hints: Hints
) -> Inventory:
    """Enters each variable's slots in the record, and returns what is left. The caller's `trainable` goes first."""
    notes = []
    if hints.trainable is not None and fits_the_hint(source, rows, hints):
        variables = hints.trainable
    elif hints.trainable is not None:
        notes.append(f"trainable does not have the shapes of the moments of {adam.name!r}.")
    placed = {variable: row for variable, row in zip(variables, rows) if variable is not None}
    lost = [row for variable, row in zip(variables, rows) if variable is None]

    adam.settings["amsgrad"] = any(row.moments.vhat for row in rows) or adam.settings.get("amsgrad", False)
    adam.slots |= {variable: row.moments for variable, row in placed.items()}
    adam.accumulators |= {variable: row.accumulator for variable, row in placed.items() if row.accumulator}
    adam.unidentified |= {variable: row.unidentified for variable, row in placed.items() if row.unidentified}
    _note_further_slots(adam, rows)
    if lost and Topic.PAIRING not in adam.unsupported:
        cause = f"the file cannot tell which weights {len(lost)} moments of {adam.name!r} belong to"
        notes.append(note_ambiguity(adam, cause))
    return Inventory(
        unpaired=[key for row in lost for key in row.moments.all()],
        notes=notes,
        averages={variable: row.average for variable, row in placed.items() if row.average},
    )


def _note_further_slots(adam: AdamRecord, rows: Sequence[VariableSlots]) -> None:
    if any(row.unidentified for row in rows):
        adam.lacks(
            Topic.AVERAGES,
            "The run either kept moving averages (EMA) of its weights, or accumulated the gradients of several batches "
            "for each step. The file does not tell which.",
        )
    if any(row.average for row in rows):
        adam.lacks(Topic.AVERAGES)
    if any(row.accumulator for row in rows):
        adam.lacks(Topic.ACCUMULATION)


def note_ambiguity(adam: AdamRecord, cause: str) -> str:
    """Notes in the record that its moments may belong to other weights, and returns the sentence."""
    sentence = (
        f"The pairing is ambiguous: {cause}. Give the weights' keys in the model's order as trainable (--trainable)."
    )
    adam.lacks(Topic.PAIRING, sentence)
    return sentence


def add_own_clock(source: Source, adam: AdamRecord, keys: Sequence[str]) -> None:
    """Adds the clock of our own Keras optimizer.

    `tfadam.keras.Adam` ends its variables with both powers, and whether its counter is the count.
    """
    if len(keys) < OWN_CLOCK_LENGTH:
        return
    *adam.powers, count_is_known = keys[-OWN_CLOCK_LENGTH:]
    if not source.number(count_is_known):
        adam.step = None


def note_unrecorded_decay(adam: AdamRecord, class_name: str) -> None:
    """Notes that AdamW's decay is unknown, in a file that names the class and keeps no configuration."""
    if classes.plain(class_name) == "adamw" and "weight_decay" not in adam.settings:
        adam.lacks(Topic.DECAY, "The run used AdamW, but its weight decay is not stored.")
