"""Name-based checkpoints: `w/Adam`, `w/Adam_1` and `beta1_power`, under any scopes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tfadam._messages import listed
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._optimizers import classes, slot_names
from tfadam.checkpoint._optimizers.classes import Rule
from tfadam.checkpoint._optimizers.inventory import Findings, Found, Hints, Partitions, SlotKeys, Topic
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


def find(source: Source, hints: Hints) -> Findings:
    findings = Findings(name_based=True)
    graph = TrainingGraph(source, source.graph) if source.graph else None
    scopes = _add_powers(source, findings)
    slots = [slot for key in source.tensors if (slot := slot_names.parse(key, source.tensors))]
    in_a_saver.add_optimizers(source, findings, slots)
    slots = [slot for slot in slots if slot.key not in findings.state]

    pairs = _adams_pairs(source, findings, slots, len(scopes), graph)
    if pairs and not scopes:
        findings.optimizers.append(Found("Adam", {"variant": "tf1"}))
        findings.notes.append("It has Adam's moments but not its powers.")
        scopes["Adam"] = ""
    if findings.other_optimizers and not pairs:  # then the powers are theirs
        findings.optimizers = [found for found in findings.optimizers if found.name not in scopes]
    _assign(pairs, scopes, graph.owners if graph else {}, hints, findings)
    _add_bert(source, findings, slots)
    _add_loss_scale(source, findings)
    _add_averages(findings, slots)
    findings.variable_of |= {slot.key: slot.variable for slot in slots if slot.key in findings.state}
    if graph:
        graph.add_to(findings)
    for key, stored in source.tensors.items():
        if stored.part_rows and key not in findings.variable_of:
            findings.partitioned[key] = Partitions(stored.part_rows, graph.lookup_strategy(key) if graph else None)
    return findings


def _add_powers(source: Source, findings: Findings) -> dict[str, str]:
    """An optimizer for each pair of powers, in the order of their creation. Returns the scope of each."""
    scopes = {}
    matches = [match for key in source.tensors if (match := _POWER.fullmatch(key)) and source.tensors[key].is_scalar]
    for match in sorted(matches, key=lambda match: (match["scope"] or "", int(match["number"] or 0))):
        keys = [match.string, "beta2_power".join(match.string.rsplit("beta1_power", 1))]
        findings.state.update(key for key in keys if key in source.tensors)
        if not all(key in source.tensors and source.tensors[key].is_scalar for key in keys):
            continue
        found = Found(match.string, {"variant": "tf1"}, powers=keys)
        for beta, key in zip(("beta1", "beta2"), keys):
            if not source.tensors[key].is_float:  # a power has the dtype of its beta, and the only integer beta is 0
                found.settings[beta] = 0.0
        scopes[found.name] = match["scope"] or ""
        findings.optimizers.append(found)
    return scopes


def _rule_of(family: str) -> Rule:
    """TensorFlow 1's Nadam, unlike Keras's, is Adam with Nesterov momentum."""
    return Rule.ADAM if family == "Nadam" else classes.rule_of(family)


def _adams_pairs(
    source: Source, findings: Findings, slots: Sequence[SlotName], optimizer_count: int, graph: TrainingGraph | None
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
    findings.state.update(key for pair in pairs for key in pair.keys.all())
    if graph:
        others += [slot for slot in slots if slot.key in graph.slots and slot.key not in findings.state]
    findings.state.update(slot.key for slot in others)
    findings.trained_otherwise |= {slot.variable: slot.family for slot in others}
    for family in sorted({slot.family for slot in others}):
        findings.not_adam(family)

    first_parts: dict[tuple[object, ...], _Pair] = {}
    for pair in pairs:
        first = first_parts.setdefault((*pair.lineage, pair.m.number), pair)
        if first is not pair:
            findings.partitions.update(zip(pair.keys.all(), first.keys.all()))
    return list(first_parts.values())


def _assign(
    pairs: list[_Pair], scopes: dict[str, str], graph_owners: dict[str, str], hints: Hints, findings: Findings
) -> None:
    optimizers = {found.name: found for found in findings.optimizers if found.name in scopes}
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
            findings.unpaired += pair.keys.all()
        else:
            optimizers[owner].slots[pair.m.variable] = pair.keys
            _note_family(optimizers[owner], pair.m.family, is_proven=owner in proven)
    if findings.unpaired and optimizers:
        sentence = (
            f"Ownership is ambiguous: names cannot tell which of {listed(optimizers)} owns "
            f"{len(findings.unpaired) // 2} pairs of moments. Put the .meta file beside the checkpoint, "
            "or give owners (--owner)."
        )
        findings.notes.append(sentence)
        for found in optimizers.values():
            found.lacks(Topic.PAIRING, sentence)


def _note_family(found: Found, family: str, is_proven: bool) -> None:
    """What the optimizer's name says of its class. `is_proven` if the graph shows Adam's own op."""
    if classes.plain(family) == "adamw":
        found.lacks(Topic.DECAY, "The run used AdamW, but its weight decay is not stored.")
    elif classes.plain(family) == "lazyadam":
        found.settings["lazy"] = True
    elif family == "Nadam":
        found.settings["nesterov"] = True
    elif _rule_of(family) is Rule.UNKNOWN and not is_proven and "class" not in found.assumed:
        found.assumed.append("class")
        found.lacks(Topic.CLASS, f"{family!r} has Adam's variables, but the file does not name it Adam.")


def _add_bert(source: Source, findings: Findings, slots: Sequence[SlotName]) -> None:
    by_variable: dict[str, dict[str, str]] = defaultdict(dict)
    for slot in slots:
        if slot.family in _BERT_SLOTS and slot.number == 0:
            by_variable[slot.variable][slot.family] = slot.key
    found = Found("AdamWeightDecayOptimizer", {"variant": "bert"})
    found.slots = {
        name: SlotKeys(keys["adam_m"], keys["adam_v"]) for name, keys in by_variable.items() if len(keys) == 2
    }
    if not found.slots:
        return
    in_a_saver.count_by_global_step(source, found)
    found.lacks(
        Topic.DECAY, "BERT's weight decay is not stored; create_optimizer uses 0.01, except for norms and biases."
    )
    found.lacks(Topic.CLIPPING, "BERT's clipping is not stored; create_optimizer uses a global norm of 1.0.")
    findings.optimizers.append(found)
    findings.state.update(key for keys in found.slots.values() for key in keys.all())


def _add_loss_scale(source: Source, findings: Findings) -> None:
    """A dynamic loss scale is a few scalars beside a count of good steps."""
    for match in filter(None, map(_GOOD_STEPS.fullmatch, source.tensors)):
        scope, number = match["scope"] or "", match["number"] or ""
        keys = [f"{scope}{name}{number}" for name in ("current_loss_scale", "loss_scale", "bad_steps")]
        if beside := [key for key in keys if key in source.tensors and source.tensors[key].is_scalar]:
            findings.state.update([match.string, *beside])
            for found in findings.optimizers:
                found.loss_scale = {"scale": beside[0], "good_steps": match.string}
                found.lacks(Topic.LOSS_SCALE)


def _add_averages(findings: Findings, slots: Sequence[SlotName]) -> None:
    """They are not an optimizer's state: a graph for inference often restores them in place of the weights."""
    for slot in slots:
        if _AVERAGE.fullmatch(slot.family):
            findings.variable_of[slot.key] = slot.variable
            first = findings.averages.setdefault(slot.variable, slot.key)
            if first != slot.key and slot.number == 0 and first.endswith(slot.family):
                findings.partitions[slot.key] = first
    for found in findings.optimizers:
        if findings.averages.keys() & found.slots.keys():
            found.lacks(Topic.AVERAGES)
