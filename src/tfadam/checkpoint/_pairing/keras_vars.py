"""`.keras` and `.weights.h5`, where state is `optimizer/vars/N` and has no names."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfadam.checkpoint._pairing import keras_common, keras_order
from tfadam.checkpoint._pairing.found import Findings, Found, Hints, scalar
from tfadam.checkpoint._stored import Source


class _Reading(NamedTuple):
    """One way to divide an optimizer's variables."""

    rate: list[str]
    extras: int  # lists of averages or accumulators
    slots: list[list[str]]


def find(source: Source, hints: Hints) -> Findings:
    findings, groups = Findings(), keras_order.variable_groups(source)
    optimizers = {
        group: keys
        for group, keys in groups.items()
        if "optimizer" in group.rpartition("/")[2]
        and (source.tensors[keys[0]].shape, source.tensors[keys[0]].is_float) == ((), False)
    }
    findings.groups = {f"{group}/vars" for group in optimizers}
    findings.state = {key for keys in optimizers.values() for key in keys}
    layers = {group: keys for group, keys in groups.items() if group not in optimizers}
    chains = keras_order.chains(source, layers)
    compiled = (source.details.get("config", {}).get("compile_config") or {}).get("optimizer")
    for group, keys in optimizers.items():
        if f"{group}/inner_optimizer" not in optimizers:
            is_models = group.partition("/")[0] == "optimizer"
            _add(source, group, keys, compiled if is_models else None, chains, hints, findings)
    if compiled and not optimizers:
        findings.notes.append(f"It was compiled with {keras_common.configured(compiled)[0]!r}, but holds no state.")
    return findings


def _add(
    source: Source, group: str, keys: list[str], compiled: Any, chains: Any, hints: Hints, findings: Findings
) -> None:
    class_name, config = keras_common.configured(compiled)
    class_name = class_name or source.details["attributes"].get(f"{group}/vars", {}).get("name", "")
    is_ours = "variant" in config or bool(re.fullmatch(r"tfadam(_\d+)?", class_name))
    readings = [reading for reading in _readings(source, keys[1 : -3 if is_ours else None]) if _agrees(reading, config)]
    is_adam = keras_common.is_adam(class_name)
    if is_adam is False or (config and "beta_2" not in config) or not (is_adam or any(r.slots for r in readings)):
        findings.not_adam(class_name or group)
        return

    def orders(reading: _Reading) -> list[list[str]]:
        wanted = keras_common.shapes(source, [slots[0] for slots in reading.slots])
        if hints.trainable is not None and keras_common.shapes(source, hints.trainable) == wanted:
            return [list(hints.trainable)]
        return keras_order.orders(source, chains, wanted)

    options = [(reading, order) for reading in readings for order in orders(reading)]
    if most := max((len(order) for _, order in options), default=0):  # freezing is rarer than training
        options = [option for option in options if len(option[1]) == most]
    reading = options[0][0] if options else readings[0] if readings else _Reading([], 0, [])
    certain = options and all(other == reading for other, _ in options)
    variables = options[0][1] if certain and len(options) == 1 else [None] * len(reading.slots)
    if not readings:
        findings.unpaired += keys[1:]
        findings.notes.append(f"The variables of {group!r} are in a layout that tfadam does not know.")

    found = Found(group, keras_common.settings(config, "keras"))
    if reading.rate:
        found.settings["learning_rate"] = scalar(source, reading.rate[0])
    found.step = scalar(source, keys[0]) // (config.get("gradient_accumulation_steps") or 1)
    found.assumed += ["step"] if reading.extras and not config else []  # it may count accumulated batches
    if is_ours:
        keras_common.add_own_clock(source, found, keys)
        found.assumed += [] if config else ["variant"]
    keras_common.pair(source, findings, found, reading.slots, variables, hints if certain else Hints())
    keras_common.add(findings, found, class_name)


def _readings(source: Source, keys: list[str]) -> Iterator[_Reading]:
    """[rate], extras, then m and v alternating, [all vhat]: every way that the shapes allow."""
    for rates, extras, amsgrad in itertools.product((1, 0), range(3), (0, 1)):
        rate, rest = keys[:rates], keys[rates:]
        count, remainder = divmod(len(rest), extras + 2 + amsgrad)
        if remainder or keras_common.shapes(source, rate) != [()] * rates or (not count and extras + amsgrad):
            continue
        pairs = rest[extras * count : (extras + 2) * count]
        slots = [pairs[::2], pairs[1::2], *[rest[(extras + 2) * count :]] * amsgrad]
        lists = slots + [rest[index * count : (index + 1) * count] for index in range(extras)]
        if all(keras_common.shapes(source, each) == keras_common.shapes(source, slots[0]) for each in lists):
            yield _Reading(rate, extras, list(map(list, zip(*slots))))


def _agrees(reading: _Reading, config: dict[str, Any]) -> bool:
    if not config or not reading.slots:
        return True
    extras = bool(config.get("use_ema")) + bool(config.get("gradient_accumulation_steps"))
    return (reading.extras, len(reading.slots[0])) == (extras, 3 if config.get("amsgrad") else 2)
