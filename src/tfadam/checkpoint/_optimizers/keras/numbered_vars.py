"""`.keras` and `.weights.h5`, where state is `optimizer/vars/N` and has no names."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tfadam._support import json_values
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._optimizers import classes
from tfadam.checkpoint._optimizers.classes import Rule
from tfadam.checkpoint._optimizers.inventory import AdamRecord, Hints, Inventory, SlotKeys, Topic
from tfadam.checkpoint._optimizers.keras import layer_groups, optimizer_config, slot_lists, weight_order
from tfadam.checkpoint._optimizers.keras.optimizer_config import Compiled
from tfadam.checkpoint._optimizers.keras.slot_lists import VariableSlots
from tfadam.checkpoint._optimizers.keras.weight_order import WeightOrder

_INNER = "/inner_optimizer"
_BY_NAMES = (
    "within a layer of your own, layers of one shape are taken in the order of their names, which is wrong unless "
    "its __init__ makes them in that order"
)


class _Division(NamedTuple):
    """One way to divide an optimizer's variables after its counter."""

    rate: str | None
    extra_lists: list[list[str]]  # averages, accumulators or both, in that order
    moments: list[SlotKeys]


def find(source: Source, hints: Hints) -> Inventory:
    groups = layer_groups.variable_groups(source.tensors)
    optimizers = {group: keys for group, keys in groups.items() if _is_optimizer(source, group, keys)}
    compiled = Compiled.of_model(source)
    inventory = Inventory(
        state={key for keys in optimizers.values() for key in keys},
        groups={f"{group}/vars" for group in optimizers},
        names_custom_optimizer=compiled.is_custom,
        keeps_averages=bool(compiled.config.get("use_ema")),
    )
    chains = layer_groups.chains(source, {group: keys for group, keys in groups.items() if group not in optimizers})
    for group in optimizers:
        if group + _INNER not in optimizers:
            is_the_models = group.partition("/")[0] == "optimizer"
            inventory |= _optimizer(source, group, optimizers, compiled if is_the_models else Compiled(), chains, hints)
    if compiled.class_name and not optimizers:
        inventory |= Inventory(notes=[f"It was compiled with {compiled.class_name!r}, but holds no state."])
    return inventory


def _is_optimizer(source: Source, group: str, keys: list[str]) -> bool:
    """Returns whether the group is an optimizer's.

    An optimizer starts with its counter. A model may hold one under any attribute, but a layer list holds none.
    """
    counter = source.tensors[keys[0]]
    if not counter.is_scalar or counter.is_float:
        return False
    return "optimizer" in group.rpartition("/")[2] or classes.rule_of(_name(source, group)) is not Rule.UNKNOWN


def _name(source: Source, group: str) -> str:
    return json_values.as_text(source.attributes.get(f"{group}/vars", {}).get("name"))


def _optimizer(
    source: Source,
    group: str,
    optimizers: dict[str, list[str]],
    compiled: Compiled,
    chains: layer_groups.Chains,
    hints: Hints,
) -> Inventory:
    compiled = compiled._replace(class_name=compiled.class_name or _name(source, group))
    counter, *keys = optimizers[group]
    is_ours = "variant" in compiled.config or (not compiled.config and _ends_in_our_clock(source, keys))
    keys_before_clock = keys[: -slot_lists.OWN_CLOCK_LENGTH] if is_ours else keys
    divisions = [division for division in _divisions(source, keys_before_clock) if _agrees(division, compiled)]
    if compiled.rule is Rule.OTHER or (compiled.rule is Rule.UNKNOWN and not any(each.moments for each in divisions)):
        return Inventory.of_another_rule(compiled.class_name or group)

    adam = optimizer_config.new_record(group, compiled, default_variant="keras")
    adam.counter = counter
    adam.step = source.count(counter) // compiled.batches_per_step
    if is_ours:
        slot_lists.add_own_clock(source, adam, keys)
    if is_ours and not compiled.config:
        adam.assumed.append("variant")
    if not compiled.config:
        slot_lists.note_unrecorded_decay(adam, compiled.class_name)
    if group.endswith(_INNER) and group.removesuffix(_INNER) in optimizers:
        _add_loss_scale(adam, optimizers[group.removesuffix(_INNER)])
    if divisions:
        inventory = _assign(source, adam, divisions, compiled, chains, hints)
    else:
        inventory = Inventory.of_unknown_order(group, keys)
    return inventory | Inventory.of_adam(adam, is_named_adam=compiled.rule is Rule.ADAM)


def _ends_in_our_clock(source: Source, keys: list[str]) -> bool:
    """Whether the last variables are the two powers and the flag of `tfadam.keras.Adam`, whatever it was named."""
    clock = keys[-slot_lists.OWN_CLOCK_LENGTH :]
    if len(clock) < slot_lists.OWN_CLOCK_LENGTH or not all(source.tensors[key].is_scalar for key in clock):
        return False
    beta1_power, beta2_power, count_is_known = map(source.number, clock)
    return 0 <= beta1_power < 1 and 0 <= beta2_power < 1 and (count_is_known == 1 or beta2_power == count_is_known == 0)


def _add_loss_scale(adam: AdamRecord, wrappers_keys: list[str]) -> None:
    adam.lacks(Topic.LOSS_SCALE)
    if len(wrappers_keys) >= 4:  # the inner optimizer's variables may follow once more
        _counter, _rate, good_steps, scale = wrappers_keys[:4]
        adam.loss_scale = {"scale": scale, "good_steps": good_steps}


def _divisions(source: Source, keys: list[str]) -> Iterator[_Division]:
    """Yields each division that fits: perhaps the rate, the extra lists, m and v alternating, perhaps all vhat."""
    for has_rate, extra_count, amsgrad in itertools.product((True, False), range(3), (False, True)):
        if has_rate and not (keys and source.tensors[keys[0]].is_scalar):
            continue
        rest = keys[1:] if has_rate else keys
        count, remainder = divmod(len(rest), extra_count + (3 if amsgrad else 2))
        if remainder or (count == 0 and (extra_count or amsgrad)):
            continue
        remaining = iter(rest)
        extra_lists = [list(itertools.islice(remaining, count)) for _ in range(extra_count)]
        alternating = list(itertools.islice(remaining, 2 * count))
        columns = [alternating[0::2], alternating[1::2]]
        if amsgrad:
            columns.append(list(remaining))
        if all(source.shapes(column) == source.shapes(columns[0]) for column in columns + extra_lists):
            yield _Division(keys[0] if has_rate else None, extra_lists, [SlotKeys(*row) for row in zip(*columns)])


def _agrees(division: _Division, compiled: Compiled) -> bool:
    if not compiled.config or not division.moments:
        return True
    extra_count = bool(compiled.config.get("use_ema")) + (compiled.batches_per_step > 1)
    has_vhat = division.moments[0].vhat is not None
    return len(division.extra_lists) == extra_count and has_vhat == bool(compiled.config.get("amsgrad"))


def _assign(
    source: Source,
    adam: AdamRecord,
    divisions: list[_Division],
    compiled: Compiled,
    chains: layer_groups.Chains,
    hints: Hints,
) -> Inventory:
    def order_of(division: _Division) -> WeightOrder:
        rows = [VariableSlots(moments) for moments in division.moments]
        if hints.trainable is not None and slot_lists.fits_the_hint(source, rows, hints):
            return WeightOrder(list(hints.trainable), is_possible=True)
        known = weight_order.find(source, chains.known, rows)
        if known.variables is None and known.is_possible and chains.by_names != chains.known:
            guessed = weight_order.find(source, chains.by_names, rows)
            return guessed._replace(doubt=_BY_NAMES) if guessed.variables else known
        return known

    possible = [(division, order) for division in divisions if (order := order_of(division)).is_possible]
    most = max((len(division.moments) for division, _ in possible), default=0)  # freezing is rarer than training
    possible = [(division, order) for division, order in possible if len(division.moments) == most]
    division, order = possible[0] if possible else (divisions[0], WeightOrder(None, is_possible=False))
    if len(possible) != 1:
        order = order._replace(variables=None)
        hints = Hints()  # the order of the weights would not tell which division is right

    if division.rate:
        adam.settings["learning_rate"] = source.number(division.rate)
        adam.setting_keys["learning_rate"] = division.rate
    rows = _rows(source, division, compiled)
    if not compiled.config and division.extra_lists:
        adam.assumed.append("step")  # with accumulators, the counter counts batches
    return weight_order.assign(source, adam, rows, order, hints)


def _rows(source: Source, division: _Division, compiled: Compiled) -> list[VariableSlots]:
    kinds = ["average", "accumulator"]
    if len(division.extra_lists) == 1:
        if compiled.config:
            kinds = ["average" if compiled.config.get("use_ema") else "accumulator"]
        else:  # accumulators are zero after each update, and averages never are; other numbers prove nothing
            are_zero = not any(source.tensors[key].load().any() for key in division.extra_lists[0])
            kinds = ["accumulator" if are_zero else "unidentified"]
    return [
        VariableSlots(moments, **{kind: keys[position] for kind, keys in zip(kinds, division.extra_lists)})
        for position, moments in enumerate(division.moments)
    ]
