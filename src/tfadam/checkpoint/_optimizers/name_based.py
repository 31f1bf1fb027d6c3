"""Name-based checkpoints: `w/Adam`, `w/Adam_1` and `beta1_power`, under any scopes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tfadam._messages import listed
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
        """Pairs that agree in this were numbered in one sequence."""
        return self.m.variable, self.m.scope, self.m.family


def find(source: Source, hints: Hints) -> Inventory:
    inventory = Inventory(name_based=True)
    graph = TrainingGraph(source, source.graph) if source.graph else None
    scopes = _add_powers(source, inventory)
    slots = [slot for key in source.tensors if (slot := slot_names.parse(key, source.tensors))]
    in_a_saver.add_optimizers(source, inventory, slots)
    slots = [slot for slot in slots if slot.key not in inventory.state]

    pairs = _adams_pairs(source, inventory, slots, len(scopes), graph)
    if pairs and not scopes:
        inventory.optimizers.append(AdamRecord("Adam", {"variant": "tf1"}))
        inventory.notes.append("It has Adam's moments but not its powers.")
        scopes["Adam"] = ""
    if inventory.other_optimizers and not pairs:  # then the powers are theirs
        inventory.optimizers = [adam for adam in inventory.optimizers if adam.name not in scopes]
    _assign(pairs, scopes, graph.owners if graph else {}, hints, inventory)
    _add_bert(source, inventory, slots)
    _add_loss_scale(source, inventory)
    _add_averages(inventory, slots)
    inventory.variable_of |= {slot.key: slot.variable for slot in slots if slot.key in inventory.state}
    if graph:
        graph.add_to(inventory)
    for key, stored in source.tensors.items():
        if stored.part_rows and key not in inventory.variable_of:
            inventory.partitioned[key] = Partitions(stored.part_rows, graph.lookup_strategy(key) if graph else None)
    return inventory


def _add_powers(source: Source, inventory: Inventory) -> dict[str, str]:
    """An optimizer for each pair of powers, in the order of their creation. Returns the scope of each."""
    scopes = {}
    matches = [match for key in source.tensors if (match := _POWER.fullmatch(key)) and source.tensors[key].is_scalar]
    for match in sorted(matches, key=lambda match: (match["scope"] or "", int(match["number"] or 0))):
        keys = [match.string, "beta2_power".join(match.string.rsplit("beta1_power", 1))]
        inventory.state.update(key for key in keys if key in source.tensors)
        if not all(key in source.tensors and source.tensors[key].is_scalar for key in keys):
            continue
        adam = AdamRecord(match.string, {"variant": "tf1"}, powers=keys)
        for beta, key in zip(("beta1", "beta2"), keys):
            if not source.tensors[key].is_float:  # a power has the dtype of its beta, and the only integer beta is 0
                adam.settings[beta] = 0.0
        scopes[adam.name] = match["scope"] or ""
        inventory.optimizers.append(adam)
    return scopes


def _rule_of(family: str) -> Rule:
    """TensorFlow 1's Nadam, unlike Keras's, is Adam with Nesterov momentum."""
    return Rule.ADAM if family == "Nadam" else classes.rule_of(family)


def _adams_pairs(
    source: Source, inventory: Inventory, slots: Sequence[SlotName], optimizer_count: int, graph: TrainingGraph | None
) -> list[_Pair]:
    """It also marks the slots of other optimizers as state."""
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
    inventory.state.update(key for pair in pairs for key in pair.keys.all())
    if graph:
        others += [slot for slot in slots if slot.key in graph.slots and slot.key not in inventory.state]
    inventory.state.update(slot.key for slot in others)
    inventory.trained_otherwise |= {slot.variable: slot.family for slot in others}
    for family in sorted({slot.family for slot in others}):
        inventory.not_adam(family)

    first_parts: dict[tuple[object, ...], _Pair] = {}
    for pair in pairs:
        first = first_parts.setdefault((*pair.lineage, pair.m.number), pair)
        if first is not pair:
            inventory.repeated_slots.update(zip(pair.keys.all(), first.keys.all()))
    return list(first_parts.values())


def _assign(
    pairs: list[_Pair], scopes: dict[str, str], graph_owners: dict[str, str], hints: Hints, inventory: Inventory
) -> None:
    optimizers = {adam.name: adam for adam in inventory.optimizers if adam.name in scopes}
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

    for pair in pairs:
        owner = owner_of(pair)
        if owner is None or pair.m.variable in optimizers[owner].slots:
            inventory.unpaired += pair.keys.all()
        else:
            optimizers[owner].slots[pair.m.variable] = pair.keys
            _note_family(optimizers[owner], pair.m.family, is_proven=owner in proven)
    if inventory.unpaired and optimizers:
        sentence = (
            f"Ownership is ambiguous: names cannot tell which of {listed(optimizers)} owns "
            f"{len(inventory.unpaired) // 2} pairs of moments. Put the .meta file beside the checkpoint, "
            "or give owners (--owner)."
        )
        inventory.notes.append(sentence)
        for adam in optimizers.values():
            adam.lacks(Topic.PAIRING, sentence)


def _note_family(adam: AdamRecord, family: str, is_proven: bool) -> None:
    """What the optimizer's name says of its class. `is_proven` if the graph shows Adam's own op."""
    if classes.plain(family) == "adamw":
        adam.lacks(Topic.DECAY, "The run used AdamW, but its weight decay is not stored.")
    elif classes.plain(family) == "lazyadam":
        adam.settings["lazy"] = True
    elif family == "Nadam":
        adam.settings["nesterov"] = True
    elif _rule_of(family) is Rule.UNKNOWN and not is_proven and "class" not in adam.assumed:
        adam.assumed.append("class")
        adam.lacks(Topic.CLASS, f"{family!r} has Adam's variables, but the file does not name it Adam.")


def _add_bert(source: Source, inventory: Inventory, slots: Sequence[SlotName]) -> None:
    by_variable: dict[str, dict[str, str]] = defaultdict(dict)
    for slot in slots:
        if slot.family in _BERT_SLOTS and slot.number == 0:
            by_variable[slot.variable][slot.family] = slot.key
    adam = AdamRecord("AdamWeightDecayOptimizer", {"variant": "bert"})
    adam.slots = {
        name: SlotKeys(keys["adam_m"], keys["adam_v"]) for name, keys in by_variable.items() if len(keys) == 2
    }
    if not adam.slots:
        return
    in_a_saver.count_by_global_step(source, adam)
    adam.lacks(
        Topic.DECAY, "BERT's weight decay is not stored; create_optimizer uses 0.01, except for norms and biases."
    )
    adam.lacks(Topic.CLIPPING, "BERT's clipping is not stored; create_optimizer uses a global norm of 1.0.")
    inventory.optimizers.append(adam)
    inventory.state.update(key for keys in adam.slots.values() for key in keys.all())


def _add_loss_scale(source: Source, inventory: Inventory) -> None:
    """A dynamic loss scale is a few scalars beside a count of good steps."""
    for match in filter(None, map(_GOOD_STEPS.fullmatch, source.tensors)):
        scope, number = match["scope"] or "", match["number"] or ""
        keys = [f"{scope}{name}{number}" for name in ("current_loss_scale", "loss_scale", "bad_steps")]
        if beside := [key for key in keys if key in source.tensors and source.tensors[key].is_scalar]:
            inventory.state.update([match.string, *beside])
            for adam in inventory.optimizers:
                adam.loss_scale = {"scale": beside[0], "good_steps": match.string}
                adam.lacks(Topic.LOSS_SCALE)


def _add_averages(inventory: Inventory, slots: Sequence[SlotName]) -> None:
    """They are not an optimizer's state: a graph for inference often restores them in place of the weights."""
    for slot in slots:
        if _AVERAGE.fullmatch(slot.family):
            inventory.variable_of[slot.key] = slot.variable
            first = inventory.averages.setdefault(slot.variable, slot.key)
            if first != slot.key and slot.number == 0 and first.endswith(slot.family):
                inventory.repeated_slots[slot.key] = first
    for adam in inventory.optimizers:
        if inventory.averages.keys() & adam.slots.keys():
            adam.lacks(Topic.AVERAGES)
