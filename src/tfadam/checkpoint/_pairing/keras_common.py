"""What Keras's formats share: optimizer classes, configurations, and the names of slots."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from tfadam.checkpoint._pairing.found import Findings, Found, Hints, scalar
from tfadam.checkpoint._stored import Source

_ADAMS = {"adam", "adamw", "lazyadam", "tfadam"}
_OTHERS = {
    "adabelief", "adadelta", "adafactor", "adagrad", "adamax", "ftrl", "lamb", "lion", "muon", "nadam",
    "novograd", "rectifiedadam", "rmsprop", "schedulefreeadamw", "sgd", "yogi",
}  # fmt: skip
_RENAMED = {"lr": "learning_rate", "beta_1": "beta1", "beta_2": "beta2"}
_SETTINGS = {
    "learning_rate", "beta1", "beta2", "epsilon", "weight_decay", "amsgrad", "clipvalue", "clipnorm",
    "global_clipnorm", "variant", "lazy", "nesterov",
}  # fmt: skip
_KINDS = {"m": 0, "v": 1, "vhat": 2, "momentum": 0, "velocity": 1, "velocity_hat": 2}
_SLOT_NAMES = [
    re.compile(r"(?:.*/)?(?P<variable>[^/]+)_(?P<kind>momentum|velocity|velocity_hat)"),  # Keras 3
    re.compile(r"(?:.*?/)??(?P<kind>m|v|vhat)/(?P<variable>.+)"),  # Keras 2.11 and later
    re.compile(r"(?P<variable>.+)/(?P<kind>m|v|vhat)"),  # OptimizerV2
]


def is_adam(name: str) -> bool | None:
    """From a class or an instance's name. None for a name of the user's own."""
    plain = re.sub(r"(_\d+)+$", "", name.rpartition(">")[2].lower()).replace("_", "")
    return True if plain in _ADAMS else False if plain in _OTHERS else None


def configured(config: Any) -> tuple[str, dict[str, Any]]:
    """The class and configuration of a serialised optimizer, from inside any loss scaler."""
    if not isinstance(config, dict):
        return config or "", {}
    own = config.get("config", {})
    if inner := own.get("inner_optimizer") or own.get("optimizer"):
        return configured(inner)
    return config.get("class_name", ""), own


def settings(config: Mapping[str, Any], variant: str) -> dict[str, Any]:
    """Those that are plain values. A schedule is code, and is left out."""
    renamed = {_RENAMED.get(name, name): value for name, value in config.items()}
    plain = {name: value for name, value in renamed.items() if isinstance(value, (int, float, str))}
    return {"variant": variant} | {name: value for name, value in plain.items() if name in _SETTINGS}


def add(findings: Findings, found: Found, class_name: str) -> None:
    if is_adam(class_name) is None:
        found.assumed.append("class")
        findings.notes.append(f"{found.name!r} has Adam's layout, but the file does not name it Adam.")
    findings.optimizers.append(found)


def add_own_clock(source: Source, found: Found, keys: Sequence[str]) -> None:
    """`tfadam.keras.Adam` ends its variables with both powers, and whether its counter is the count."""
    *found.powers, is_known = keys[-3:]
    found.step = found.step if scalar(source, is_known) else None


def named_slots(names: Mapping[str, str]) -> list[tuple[str, list[str]]]:
    """From {key: the name Keras gave it} to each variable's name with the keys of m, v and vhat."""
    best: list[tuple[str, list[str]]] = []
    for pattern in _SLOT_NAMES:
        columns: list[list[tuple[str, str]]] = [[], [], []]
        for key, name in names.items():
            if match := pattern.fullmatch(name.removesuffix(":0")):
                columns[_KINDS[match["kind"]]].append((match["variable"], key))
        columns = columns if columns[2] else columns[:2]
        if len(columns[0]) > len(best) and len({len(column) for column in columns}) == 1:
            best = [(row[0][0], [key for _, key in row]) for row in zip(*columns)]
    return best


def variables_by_name(
    source: Source, slots: list[tuple[str, list[str]]], weights: Mapping[str, str], listed: Sequence[str] = ()
) -> list[str | None]:
    """`listed` are the optimizer's own variables in order, which settle a name that several have."""
    keys = defaultdict(list)
    for key, name in weights.items():
        keys[name.removesuffix(":0").replace("/", "_")].append(key)
    variables: list[str | None] = []
    for name, (m, *_) in slots:
        parts = name.split("/")
        matches = next((keys[end] for i in range(len(parts)) if (end := "_".join(parts[i:])) in keys), [])
        matches = [key for key in matches if source.tensors[key].shape == source.tensors[m].shape]
        if len(matches) > 1:
            matches = [key for key in listed if key in matches and key not in variables][:1]
        variables.append(matches[0] if matches and matches[0] not in variables else None)
    return variables


def pair(
    source: Source,
    findings: Findings,
    found: Found,
    slots: list[list[str]],
    variables: Sequence[str | None],
    hints: Hints,
) -> None:
    """Record the pairs; the caller's `trainable` replaces what the file suggests, if its shapes fit."""
    if hints.trainable is not None:
        if shapes(source, hints.trainable) == shapes(source, [keys[0] for keys in slots]):
            variables = hints.trainable
            found.assumed = [what for what in found.assumed if what != "pairing"]
        else:
            findings.notes.append(f"trainable does not have the shapes of the moments of {found.name!r}.")
    lost = [keys for variable, keys in zip(variables, slots) if variable is None]
    found.slots = {variable: keys for variable, keys in zip(variables, slots) if variable is not None}
    found.settings["amsgrad"] = any(len(keys) == 3 for keys in slots) or found.settings.get("amsgrad", False)
    if lost:
        findings.unpaired += [key for keys in lost for key in keys]
        findings.notes.append(
            f"The pairing is ambiguous: the file cannot tell which weights {len(lost)} moments of {found.name!r} "
            "belong to. Give the weights' keys in the model's order as trainable (--trainable)."
        )


def shapes(source: Source, keys: Sequence[str]) -> list[tuple[int, ...]]:
    return [source.tensors[key].shape for key in keys]
