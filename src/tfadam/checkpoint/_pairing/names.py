"""Name-based checkpoints: `w/Adam`, `w/Adam_1` and `beta1_power`, under any scopes."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from tfadam._state import listed
from tfadam.checkpoint._errors import CheckpointError
from tfadam.checkpoint._pairing import graph
from tfadam.checkpoint._pairing.found import Findings, Found, Hints, scalar
from tfadam.checkpoint._stored import Source, Stored

_SLOT = re.compile(r"(.+)/([^/]+?)(?:_([1-9]\d{0,3}))?", re.DOTALL)
_POWER = re.compile(r"(.*/)?beta1_power(?:_(\d{1,4}))?", re.DOTALL)
_ADAMS = {"Adam", "AdamW", "LazyAdam", "Nadam"}
_OTHERS = {"AdaMax", "Adadelta", "Adagrad", "AdagradDA", "Ftrl", "Momentum", "ProximalAdagrad", "RMSProp"}


class _Pair(NamedTuple):
    variable: str
    scope: str  # what precedes the variable's name in its slots' names
    family: str  # the optimizer's name
    number: int
    keys: list[str]


def find(source: Source, hints: Hints) -> Findings:
    findings, tensors = Findings(name_based=True), source.tensors
    known = None
    if path := graph.file_of(source.path):
        try:
            known = graph.Graph(path)
        except CheckpointError:
            findings.notes.append(f"The graph file {path} is damaged, and was not used.")

    scopes: dict[str, str] = {}  # the key of each beta1_power: its scope
    powers = [match for key in tensors if (match := _POWER.fullmatch(key)) and tensors[key].shape == ()]
    for match in sorted(powers, key=lambda match: (match[1] or "", int(match[2] or 0))):
        keys = [match[0], "beta2_power".join(match[0].rsplit("beta1_power", 1))]
        findings.state.update(key for key in keys if key in tensors)
        if all(key in tensors and tensors[key].shape == () and tensors[key].dtype != "string" for key in keys):
            scopes[match[0]] = match[1] or ""
            # A power has the dtype of its beta, and the only integer beta is 0.
            settings: dict[str, Any] = {
                beta: 0.0 for beta, key in zip(("beta1", "beta2"), keys) if not tensors[key].is_float
            }
            settings |= {"variant": "tf1"} | (known.settings(keys) if known else {})
            findings.optimizers.append(Found(match[0], settings, powers=keys))

    evidence = known.owners if known else {}
    pairs = _pairs(tensors, findings, len(scopes), evidence)
    if pairs and not scopes:
        findings.optimizers.append(Found("Adam", {"variant": "tf1"}))
        findings.notes.append("It has Adam's moments but not its powers.")
        scopes["Adam"] = ""
    _assign(pairs, scopes, evidence, hints, findings)
    _find_bert(source, findings)
    return findings


def _variable_of(rest: str, slot: Stored, tensors: dict[str, Stored]) -> tuple[str, str] | None:
    """The longest key that ends `rest` and has the slot's shape, and the scope before it."""
    for candidate in (rest, re.sub(r"/(part_)?\d+$", "", rest)):  # partitions have a number
        parts = candidate.split("/")
        for dropped in range(len(parts)):
            key = "/".join(parts[dropped:])
            if key in tensors and tensors[key].shape == slot.shape and tensors[key].is_float:
                return key, candidate.removesuffix(key)
    return None


def _pairs(tensors: dict[str, Stored], findings: Findings, optimizers: int, evidence: dict[str, str]) -> list[_Pair]:
    pairs, others = [], set()
    for key, stored in tensors.items():
        match = _SLOT.fullmatch(key)
        if not (match and stored.is_float and (owner := _variable_of(match[1], stored, tensors))):
            continue
        family, number = match[2], int(match[3] or 0)
        keys = [key, f"{match[1]}/{family}_{number + 1}"]
        if family in _OTHERS and key not in evidence:
            findings.state.add(key)
            others.add(family)
        elif number % 2 == 0 and keys[1] in tensors and tensors[keys[1]].shape == stored.shape:
            pairs.append(_Pair(*owner, family, number, keys))
    for family in sorted(others):
        findings.not_adam(family)

    # Slots under any other name are Adam's only if there are powers left over to own them.
    families = _ADAMS | {pair.family for pair in pairs if pair.keys[0] in evidence}
    if optimizers <= len(families & {pair.family for pair in pairs}):
        pairs = [pair for pair in pairs if pair.family in families]
    pairs = [pair for pair in pairs if pair.family != "ExponentialMovingAverage"]
    findings.state.update(key for pair in pairs for key in pair.keys)
    firsts: dict[tuple[object, ...], _Pair] = {}
    for pair in pairs:
        if (first := firsts.setdefault(pair[:4], pair)) is not pair:
            findings.partitions.update(zip(pair.keys, first.keys))
    return list(firsts.values())


def _assign(
    pairs: list[_Pair], scopes: dict[str, str], evidence: dict[str, str], hints: Hints, findings: Findings
) -> None:
    optimizers = {found.name: found for found in findings.optimizers}
    siblings = defaultdict(list)
    for pair in sorted(pairs, key=lambda pair: pair.number):
        siblings[pair[:3]].append(pair)
    # A name scope inside a variable scope is in the powers' names only.
    under = {pair.scope: [name for name in scopes if scopes[name].startswith(pair.scope)] for pair in pairs}
    claimed = {name for scope, names in under.items() if scope for name in names}

    for pair in pairs:
        candidates = [name for name in under[pair.scope] if pair.scope or name not in claimed] or list(scopes)
        same_variable = siblings[pair[:3]]
        if (owner := evidence.get(pair.keys[0])) in optimizers:
            pass
        elif len(candidates) == len(same_variable) and len({scopes[name] for name in candidates}) == 1:
            owner = candidates[same_variable.index(pair)]
        else:
            owner = hints.owners(pair.variable) if hints.owners else None
            if owner is not None and owner not in optimizers:
                raise ValueError(f"owners gives {owner!r}, but the optimizers are {listed(list(optimizers))}.")
        if owner is None or pair.variable in optimizers[owner].slots:
            findings.unpaired += pair.keys
        else:
            optimizers[owner].slots[pair.variable] = pair.keys
    if findings.unpaired:
        findings.notes.append(
            f"Ownership is ambiguous: names cannot tell which of {listed(list(optimizers))} owns "
            f"{len(findings.unpaired) // 2} pairs of moments. Put the .meta file beside the checkpoint, "
            "or give owners (--owner)."
        )


def _find_bert(source: Source, findings: Findings) -> None:
    slots = {key: [f"{key}/adam_m", f"{key}/adam_v"] for key in source.tensors}
    if slots := {key: keys for key, keys in slots.items() if all(slot in source.tensors for slot in keys)}:
        found = Found("AdamWeightDecayOptimizer", {"variant": "bert"}, slots)
        if "global_step" in source.tensors and source.tensors["global_step"].shape == ():
            found.step, found.assumed = int(scalar(source, "global_step")), ["step"]
        findings.optimizers.append(found)
        findings.state.update(key for keys in slots.values() for key in keys)
