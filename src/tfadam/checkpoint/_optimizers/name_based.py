"""Name-based checkpoints: `w/Adam`, `w/Adam_1` and `beta1_power`, under any scopes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tfadam._support.messages import listed
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._optimizers import classes, slot_names
from tfadam.checkpoint._optimizers.classes import Rule
from tfadam.checkpoint._optimizers.inventory import AdamRecord, Hints, Inventory, Partitions, SlotKeys, Topic
from tfadam.checkpoint._optimizers.keras import in_a_saver
from tfadam.checkpoint._optimizers.slot_names import SlotName
from tfadam.checkpoint._optimizers.tf1_graph import TrainingGraph

_POWER = re.compile(r"(?P<scope>.*/)?beta1_power(?:_(?P<number>\d{1,4}))?", re.DOTALL)
_GOOD_STEPS = re.compile(r"(?P<scope>.*/)?good_steps(?P<number>_\d+)?", re.DOTALL)
_AVERAGE = re.compile(r"(Exponential)?Moving_?Average|EMA|average|avg", re.IGNORECASE)
_BERT_SLOTS = ("adam_m", "adam_v")


class _Pair(NamedTuple):
    m: SlotName
    keys: SlotKeys

    @property
    def lineage(self) -> tuple[str, str, str]:
        """What the pairs that were numbered in one sequence have in common."""
        return self.m.variable, self.m.scope, self.m.family


def find(source: Source, hints: Hints) -> Inventory:
    graph = TrainingGraph(source, source.graph) if source.graph else None
    adams, power_keys = _adams_with_powers(source)
    all_slots = [slot for key in source.tensors if (slot := slot_names.parse(key, source.tensors))]
    inventory = Inventory(name_based=True, state=power_keys) | in_a_saver.find(source, all_slots)
    slots = [slot for slot in all_slots if slot.key not in inventory.state]

    pairs, of_slots = _adams_pairs(slots, len(adams), graph)
    inventory |= of_slots
    if pairs and not adams:
        adams = [AdamRecord("Adam", {"variant": "tf1"})]
        inventory |= Inventory(notes=["It has Adam's moments but not its powers."])
    if inventory.other_optimizers and not pairs:  # then the powers are theirs
        adams = []
    inventory = Inventory(optimizers=adams) | inventory | _assign(pairs, adams, graph.owners if graph else {}, hints)

    inventory |= _of_bert(source, slots)
    inventory |= _of_loss_scales(source, inventory.optimizers)
    inventory |= _of_averages(slots)
    inventory |= Inventory(variable_of={slot.key: slot.variable for slot in slots if slot.key in inventory.state})
    for adam in inventory.optimizers:
        if inventory.averages.keys() & adam.slots.keys():
            adam.lacks(Topic.AVERAGES)
    if graph:
        inventory |= graph.complete(inventory)
    partitioned = {
        key: Partitions(tensor.part_rows, graph.lookup_strategy(key) if graph else None)
        for key, tensor in source.tensors.items()
        if tensor.part_rows and key not in inventory.variable_of
    }
    return inventory | Inventory(partitioned=partitioned)


def _adams_with_powers(source: Source) -> tuple[list[AdamRecord], set[str]]:
    """Returns an optimizer for each pair of powers, in the order of their creation, and the keys of all powers."""
    adams = []
    power_keys: set[str] = set()
    matches = [match for key in source.tensors if (match := _POWER.fullmatch(key)) and source.tensors[key].is_scalar]
    for match in sorted(matches, key=lambda match: (match["scope"] or "", int(match["number"] or 0))):
        keys = [match.string, "beta2_power".join(match.string.rsplit("beta1_power", 1))]
        power_keys.update(key for key in keys if key in source.tensors)
        if not all(key in source.tensors and source.tensors[key].is_scalar for key in keys):
            continue
        adam = AdamRecord(match.string, {"variant": "tf1"}, powers=keys)
        for beta, key in zip(("beta1", "beta2"), keys):
            if not source.tensors[key].is_float:  # a power has the dtype of its beta, and the only integer beta is 0
                adam.settings[beta] = 0.0
        adams.append(adam)
    return adams, power_keys


def _rule_of(family: str) -> Rule:
    """Returns the rule that a slot's name tells.

    TensorFlow 1's Nadam, unlike Keras's, is Adam with Nesterov momentum.
    """
    return Rule.ADAM if family == "Nadam" else classes.rule_of(family)


def _adams_pairs(
    slots: Sequence[SlotName], optimizer_count: int, graph: TrainingGraph | None
) -> tuple[list[_Pair], Inventory]:
    """Returns each m with its v, and the inventory of those and of other optimizers' slots."""
    owners = graph.owners if graph else {}
    by_key = {slot.key: slot for slot in slots}
    candidates = []
    others = []
    for slot in slots:
        partner = slot.sibling(slot.number + 1)
        if _rule_of(slot.family) is Rule.OTHER and slot.key not in owners:
            others.append(slot)
        elif slot.number % 2 == 0 and partner in by_key and not _AVERAGE.fullmatch(slot.family):
            candidates.append(_Pair(slot, SlotKeys(slot.key, partner)))

    # Slots under a name of the user's own are Adam's only if there are powers left over to own them.
    families = {pair.m.family for pair in candidates if _rule_of(pair.m.family) is Rule.ADAM or pair.m.key in owners}
    pairs = [pair for pair in candidates if pair.m.family in families or optimizer_count > len(families)]
    adams_keys = {key for pair in pairs for key in pair.keys.all()}
    if graph:
        others += [slot for slot in slots if slot.key in graph.slots and slot.key not in adams_keys]

    first_parts: dict[tuple[object, ...], _Pair] = {}
    repeated_slots: dict[str, str] = {}
    for pair in pairs:
        first = first_parts.setdefault((*pair.lineage, pair.m.number), pair)
        if first is not pair:
            repeated_slots.update(zip(pair.keys.all(), first.keys.all()))
    inventory = Inventory(
        state=adams_keys | {slot.key for slot in others},
        trained_otherwise={slot.variable: slot.family for slot in others},
        repeated_slots=repeated_slots,
    )
    for family in sorted({slot.family for slot in others}):
        inventory |= Inventory.of_another_rule(family)
    return list(first_parts.values()), inventory


def _assign(pairs: list[_Pair], adams: list[AdamRecord], graph_owners: dict[str, str], hints: Hints) -> Inventory:
    """Enters each pair in the record of its optimizer, and returns those whose optimizer cannot be told."""
    optimizers = {adam.name: adam for adam in adams}
    scopes = {name: "".join(name.rpartition("/")[:2]) for name in optimizers}
    by_lineage = defaultdict(list)
    for pair in sorted(pairs, key=lambda pair: pair.m.number):
        by_lineage[pair.lineage].append(pair)
    # A name scope inside a variable scope is in the powers' names only.
    under = {scope: [name for name in scopes if scopes[name].startswith(scope)] for _, scope, _ in by_lineage}
    claimed = {name for scope, names in under.items() if scope for name in names}

    proven = set(graph_owners.values())

    def owner_of(pair: _Pair) -> str | None:
        if graph_owners.get(pair.m.key) in optimizers:
            return graph_owners[pair.m.key]
        candidates = [name for name in under[pair.m.scope] if pair.m.scope or name not in claimed] or list(scopes)
        siblings = by_lineage[pair.lineage]
        if len(candidates) == len(siblings) and len({scopes[name] for name in candidates}) == 1:
            return candidates[siblings.index(pair)]
        owner = hints.owners(pair.m.variable) if hints.owners else None
        if owner is not None and owner not in optimizers:
            raise ValueError(f"owners gives {owner!r}, but the optimizers are {listed(optimizers)}.")
        return owner

    unpaired: list[str] = []
    for pair in pairs:
        owner = owner_of(pair)
        if owner is None or pair.m.variable in optimizers[owner].slots:
            unpaired += pair.keys.all()
        else:
            optimizers[owner].slots[pair.m.variable] = pair.keys
            _note_family(optimizers[owner], pair.m.family, is_proven=owner in proven)
    if not unpaired:
        return Inventory()
    sentence = (
        f"Ownership is ambiguous: names cannot tell which of {listed(optimizers)} owns {len(unpaired) // 2} pairs of "
        "moments. Put the .meta file beside the checkpoint, or give owners (--owner)."
    )
    for adam in adams:
        adam.lacks(Topic.PAIRING, sentence)
    return Inventory(unpaired=unpaired, notes=[sentence])


def _note_family(adam: AdamRecord, family: str, is_proven: bool) -> None:
    """Notes what the optimizer's name says of its class. `is_proven` is set if the graph shows Adam's own op."""
    if classes.plain(family) == "adamw":
        adam.lacks(Topic.DECAY, "The run used AdamW, but its weight decay is not stored.")
    elif classes.plain(family) == "lazyadam":
        adam.settings["lazy"] = True
    elif family == "Nadam":
        adam.settings["nesterov"] = True
    elif _rule_of(family) is Rule.UNKNOWN and not is_proven and "class" not in adam.assumed:
        adam.assumed.append("class")
        adam.lacks(Topic.CLASS, f"{family!r} has Adam's variables, but the file does not name it Adam.")


def _of_bert(source: Source, slots: Sequence[SlotName]) -> Inventory:
    by_variable: dict[str, dict[str, str]] = defaultdict(dict)
    for slot in slots:
        if slot.family in _BERT_SLOTS and slot.number == 0:
            by_variable[slot.variable][slot.family] = slot.key
    adam = AdamRecord("AdamWeightDecayOptimizer", {"variant": "bert"})
    adam.slots = {
        name: SlotKeys(keys["adam_m"], keys["adam_v"]) for name, keys in by_variable.items() if len(keys) == 2
    }
    if not adam.slots:
        return Inventory()
    in_a_saver.count_by_global_step(source, adam)
    adam.lacks(
        Topic.DECAY, "BERT's weight decay is not stored; create_optimizer uses 0.01, except for norms and biases."
    )
    adam.lacks(Topic.CLIPPING, "BERT's clipping is not stored; create_optimizer uses a global norm of 1.0.")
    return Inventory(optimizers=[adam], state={key for keys in adam.slots.values() for key in keys.all()})


def _of_loss_scales(source: Source, adams: Sequence[AdamRecord]) -> Inventory:
    """Returns the scalars of each dynamic loss scale, and notes it in every Adam."""
    state = set()
    for match in filter(None, map(_GOOD_STEPS.fullmatch, source.tensors)):
        scope, number = match["scope"] or "", match["number"] or ""
        keys = [f"{scope}{name}{number}" for name in ("current_loss_scale", "loss_scale", "bad_steps")]
        if beside := [key for key in keys if key in source.tensors and source.tensors[key].is_scalar]:
            state.update([match.string, *beside])
            for adam in adams:
                adam.loss_scale = {"scale": beside[0], "good_steps": match.string}
                adam.lacks(Topic.LOSS_SCALE)
    return Inventory(state=state)


def _of_averages(slots: Sequence[SlotName]) -> Inventory:
    """Returns the moving averages. They are not state: a graph for inference often restores them as the weights."""
    shadows = [slot for slot in slots if _AVERAGE.fullmatch(slot.family)]
    averages: dict[str, str] = {}
    repeated_slots = {}
    for slot in shadows:
        first = averages.setdefault(slot.variable, slot.key)
        if first != slot.key and slot.number == 0 and first.endswith(slot.family):
            repeated_slots[slot.key] = first
    variable_of = {slot.key: slot.variable for slot in shadows}
    return Inventory(variable_of=variable_of, averages=averages, repeated_slots=repeated_slots)
