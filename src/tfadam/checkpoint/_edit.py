"""What `strip`, `convert` and `reset` write. Each returns a plan; none touches the source."""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfadam._state import listed
from tfadam.checkpoint import _bundle, _hdf5, _safetensors, _stored, _v1, _write
from tfadam.checkpoint._pairing import graph, objects
from tfadam.checkpoint._pairing.found import Findings
from tfadam.checkpoint._read import Checkpoint
from tfadam.checkpoint._stored import Progress, Stored


class Plan(NamedTuple):
    tensors: dict[str, Stored]
    write: Callable[[Path, Progress], None]
    notes: Sequence[str] = ()


def strip(ck: Checkpoint, destination: Path) -> Plan:
    source, findings, weights = ck._source, ck._findings, _stored.describe(ck.weights)
    if graph.saved_model_of(source.path):
        raise ValueError(
            f"{source.path.parent.parent} is a SavedModel, whose graph restores every variable, so it cannot be "
            "stripped. Use `tfadam convert` to extract the weights."
        )
    if destination.suffix == ".safetensors" and source.format != _safetensors.FORMAT:
        raise ValueError("strip keeps the kind of checkpoint. Use `tfadam convert` to write safetensors.")
    if source.format == _safetensors.FORMAT:
        return _to_safetensors(weights, Findings(name_based=findings.name_based))
    if source.format == _v1.FORMAT:
        return Plan(weights, lambda path, progress: _v1.copy(source, path, weights, progress))
    if source.format in (_hdf5.H5, _hdf5.WEIGHTS_H5, _hdf5.ZIP):
        return Plan(weights, lambda path, progress: _hdf5.copy(source, path, findings.groups, progress))
    if source.format == _bundle.OBJECT_BASED:
        weights[_bundle.OBJECT_GRAPH] = objects.without(source, findings.state)
    return _to_bundle(weights)


def convert(ck: Checkpoint, destination: Path, state: bool | None) -> Plan:
    """Unless told, it keeps the state in a bundle, which is for training, and not in safetensors."""
    findings = ck._findings
    if destination.suffix in (".h5", ".hdf5", ".keras", ".pt", ".pth", ".npz"):
        raise ValueError(f"convert does not write {destination.suffix}. Give NAME.safetensors or a bundle's prefix.")
    if destination.suffix == ".safetensors":
        tensors = _stored.describe(ck.tensors if state else ck.weights)
        return _to_safetensors(tensors, findings if state else Findings(name_based=findings.name_based))
    if state is False or findings.name_based:
        return _to_bundle(_write.with_state(_stored.describe(ck.weights if state is False else ck.tensors), []))
    try:
        if ck.unpaired:
            raise ValueError(" ".join(ck.notes))
        return _to_bundle(_write.with_state(_stored.describe(ck.weights), ck._optimizers), ck.notes)
    except ValueError as error:
        raise ValueError(f"{error} Or pass --no-state.") from None


def reset(ck: Checkpoint, patterns: Sequence[str], betas: Sequence[float] | None, scope: str) -> Plan:
    findings, tensors = ck._findings, _stored.describe(ck.tensors)
    if not findings.name_based:
        raise ValueError(
            f"{ck.path} is not name-based ({ck.format}). Use `tfadam strip`: such a checkpoint then restores "
            "with a fresh optimizer."
        )
    chosen = _chosen(ck, patterns)
    slots = [(variable, keys) for found in findings.optimizers for variable, keys in found.slots.items()]
    fresh = [key for variable, keys in slots if variable in chosen or not patterns for key in keys]
    if findings.unpaired and patterns:
        raise ValueError(" ".join(ck.notes))
    fresh += [key for key, first in findings.partitions.items() if first in fresh]
    for key in (*fresh, *findings.unpaired):
        tensors[key] = _zeros_like(tensors[key])
    scope = f"{scope.rstrip('/')}/" if scope else ""
    creates = bool(patterns) or not findings.optimizers
    for variable in set(chosen) - {variable for variable, _ in slots} if creates else ():
        for _ in "mv":
            tensors[_write.unused(f"{scope}{variable}/Adam", tensors)] = _zeros_like(tensors[variable])

    stored = {tuple(found.powers): found.settings for found in findings.optimizers if found.powers}
    if not stored and (creates or findings.optimizers[0].settings["variant"] == "tf1"):
        stored[f"{scope}beta1_power", f"{scope}beta2_power"] = {}
    notes = []
    for keys, settings in stored.items():
        if not betas and "beta2" not in settings:
            notes.append(f"Assumed betas 0.9 and 0.999 for {keys[0]!r}; --betas sets others.")
        for key, beta in zip(keys, betas or (settings.get("beta1", 0.9), settings.get("beta2", 0.999))):
            tensors[key] = _stored.in_memory(np.array(beta, tensors[key].dtype if key in tensors else np.float32))
    return _to_bundle(tensors, notes)


def _chosen(ck: Checkpoint, patterns: Sequence[str]) -> list[str]:
    floats = [key for key, stored in _stored.describe(ck.weights).items() if stored.is_float]
    if not patterns:
        untrained = ("moving_mean", "moving_variance", "ExponentialMovingAverage")
        return [key for key in floats if key.rpartition("/")[2] not in untrained]
    matches = {p: [p] if p in floats else [key for key in floats if fnmatch.fnmatchcase(key, p)] for p in patterns}
    if unmatched := [pattern for pattern, keys in matches.items() if not keys]:
        raise ValueError(f"no variable matches {listed(unmatched)}. `tfadam inspect` lists them.")
    return [key for keys in matches.values() for key in keys]


def _zeros_like(stored: Stored) -> Stored:
    size = _stored.size_of(stored.dtype, stored.shape)

    def stream() -> Iterator[bytes]:
        return (bytes(min(_stored.CHUNK, size - start)) for start in range(0, size, _stored.CHUNK))

    load = functools.partial(np.zeros, stored.shape, _stored.numpy_dtype(stored.dtype))
    return Stored(stored.dtype, stored.shape, size, load, stream)


def _to_bundle(tensors: dict[str, Stored], notes: Sequence[str] = ()) -> Plan:
    return Plan(tensors, lambda prefix, progress: _bundle.write(prefix, tensors, progress), notes)


def _to_safetensors(tensors: dict[str, Stored], findings: Findings) -> Plan:
    kept = {key: stored for key, stored in tensors.items() if stored.dtype in _safetensors.CODES}
    left_out = [key for key in tensors if key not in kept and key != _bundle.OBJECT_GRAPH]
    if numeric := [key for key in left_out if tensors[key].is_float]:
        raise ValueError(f"safetensors has no {tensors[numeric[0]].dtype}, the dtype of {numeric[0]!r}.")
    layout = {
        "optimizers": [dataclasses.asdict(found) for found in findings.optimizers],
        "state": sorted(findings.state),
        "unpaired": findings.unpaired,
        "notes": findings.notes,
        "partitions": findings.partitions,
        "name_based": findings.name_based,
    }
    notes = [f"Left out, since safetensors holds only numbers: {listed(left_out)}."] * bool(left_out)
    return Plan(kept, lambda path, progress: _safetensors.write(path, kept, layout, progress), notes + findings.notes)
