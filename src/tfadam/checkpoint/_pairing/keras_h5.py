"""Keras's `.h5`, where attributes give the order and the names of the tensors."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tfadam.checkpoint._pairing import keras_common
from tfadam.checkpoint._pairing.found import Findings, Found, Hints, scalar
from tfadam.checkpoint._stored import Source

_GROUP = "optimizer_weights"


def find(source: Source, hints: Hints) -> Findings:
    findings = Findings(state={key for key in source.tensors if key.startswith(f"{_GROUP}/")}, groups={_GROUP})
    root = source.details["attributes"][""]
    if not (names := {f"{_GROUP}/{name}": name for name in _listed(source, _GROUP, "weight_names")}):
        return findings
    training = json.loads(root.get("training_config", "{}"))
    class_name, config = keras_common.configured(training.get("optimizer_config"))
    if keras_common.is_adam(class_name) is False or (class_name and "beta_2" not in config):
        findings.not_adam(class_name)
        return findings

    counters = [key for key, name in names.items() if re.search(r"(^|/)iter(ations?)?(_\d+)?(:0)?$", name)]
    is_new = "use_ema" in config and not config.get("is_legacy_optimizer")
    found = Found(_GROUP, keras_common.settings(config, "keras" if is_new else "keras-legacy"))
    if counters:  # under a loss scaler, the last is the inner optimizer's
        found.step = int(scalar(source, counters[-1])) // (config.get("gradient_accumulation_steps") or 1)
    if clock := [key for key in names if re.search(r"/(beta[12]_power|count_is_known)$", key)]:
        keras_common.add_own_clock(source, found, clock)

    layers = [*_listed(source, "model_weights", "layer_names"), "top_level_model_weights"]
    weights = {
        f"model_weights/{layer}/{name}": name
        for layer in layers
        for name in _listed(source, f"model_weights/{layer}", "weight_names")
    }
    if named := keras_common.named_slots(names):
        slots, variables = [keys for _, keys in named], keras_common.variables_by_name(source, named, weights)
    else:
        slots = _anonymous_slots(source, [key for key in names if key not in counters], config)
        variables = _by_position(source, slots, weights)
        found.assumed += ["pairing"] * bool(slots)
    keras_common.pair(source, findings, found, slots, variables, hints)
    keras_common.add(findings, found, class_name)
    return findings


def _listed(source: Source, group: str, attribute: str) -> list[str]:
    """A long list is split over `name0`, `name1`, ..."""
    attributes = source.details["attributes"].get(group, {})
    parts = (attribute, *(f"{attribute}{index}" for index in range(len(attributes))))
    return [name for part in parts for name in attributes.get(part, ())]


def _anonymous_slots(source: Source, keys: list[str], config: dict[str, Any]) -> list[list[str]]:
    """All m, then all v; then, in versions that know AMSGrad, all vhat or placeholders for them."""
    for blocks in (3, 2) if "amsgrad" in config else (2, 3):
        count, rest = divmod(len(keys), blocks)
        if not rest and keras_common.shapes(source, keys[:count]) == keras_common.shapes(
            source, keys[count : 2 * count]
        ):
            return [keys[index::count][: 3 if config.get("amsgrad") else 2] for index in range(count)]
    return []


def _by_position(source: Source, slots: list[list[str]], weights: dict[str, str]) -> list[str | None]:
    root = source.details["attributes"][""]
    frozen = set(_frozen(json.loads(root.get("model_config", "{}"))))
    trainable = [key for key, name in weights.items() if "/moving_" not in name and not frozen & set(key.split("/"))]
    orders = [trainable, sorted(trainable, key=weights.__getitem__)]
    version = [int(number) for number in re.findall(r"\d+", root.get("keras_version", ""))]
    for order in reversed(orders) if version < [2, 0, 7] else orders:  # early versions sorted by name
        if keras_common.shapes(source, order) == keras_common.shapes(source, [keys[0] for keys in slots]):
            return list(order)
    return [None] * len(slots)


def _frozen(layer: Any) -> Iterator[str]:
    config = layer.get("config", {})
    if isinstance(config, dict) and config.get("trainable") is False:
        yield config["name"]
    for inner in config if isinstance(config, list) else config.get("layers", ()):
        yield from _frozen(inner)
