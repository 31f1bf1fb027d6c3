"""A match run backwards: a model and its optimizer as a TensorFlow checkpoint."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfadam import _state
from tfadam._clock import Clock
from tfadam._messages import listed
from tfadam._settings import Settings
from tfadam._state import Array
from tfadam.checkpoint import _formats, _output, _read, _stored, _write
from tfadam.checkpoint._edits import plan
from tfadam.checkpoint._formats.source import Draft, Naming
from tfadam.checkpoint._matching import run, table
from tfadam.checkpoint._matching.links import Link
from tfadam.checkpoint._matching.match import Match
from tfadam.checkpoint._read import Contents, StoredAdam
from tfadam.checkpoint._stored import Stored, Tensors


class Trained(NamedTuple):
    """What a front end tells of its run. The functions take a parameter's name."""

    weight: Callable[[str], Array]
    moments: Mapping[str, Callable[[str], Array]]  # by slot
    has_moments: set[str]
    clock: Clock
    settings: Settings


def check_format(like: Contents) -> None:
    if not (like.findings.name_based or like.source.naming is Naming.OBJECT_GRAPH):
        raise ValueError(
            f"{like.source.path} is a {like.source.format} file, which save does not write. It takes a name-based "
            "or object-based bundle as like: write one with tf.train.Checkpoint or a Saver."
        )


def write(
    destination: str | os.PathLike[str],
    like: Contents,
    state: StoredAdam | None,
    found: Match,
    ours: Trained,
    force: bool,
) -> list[str]:
    """Returns sentences for a warning. Each tensor is made only as it is written."""
    prefix = Path(destination)
    if plan.asks_for_safetensors(prefix) or prefix.suffix in (".h5", ".hdf5", ".keras"):
        raise ValueError(f"save does not write {prefix.suffix}. Give a bundle's prefix, such as model.ckpt.")
    stored = like.source.tensors
    links_by_key = defaultdict(list)
    for link in found.links:
        links_by_key[link.key].append(link)

    def backwards(key: str, parameter: Callable[[str], Array]) -> Stored:
        compute = functools.partial(table.backwards, links_by_key[key], stored[key].shape, parameter)
        return _stored.computed(stored[key].dtype, stored[key].shape, compute)

    tensors = dict(stored) | {key: backwards(key, ours.weight) for key in links_by_key}
    moved = [key for key, links in links_by_key.items() if _has_moments(links, ours)]
    origin = _read.origin_of(state)
    keys = [key for key in links_by_key if key in state.m] if state and state.m else moved
    slots = {slot: Tensors({key: backwards(key, moment) for key in keys}) for slot, moment in ours.moments.items()}
    new_state = _state.state_from(slots, ours.clock, ours.settings.variant)

    remarks = []
    if origin is not None and state is not None and (state.m or like.findings.name_based):
        remarks += _write.add_under_stored_names(tensors, new_state, origin)
    elif like.findings.name_based:
        remarks += _write.add_under_default_names(tensors, new_state)
    else:
        keys = []
    if lost := [key for key in moved if key not in keys]:
        remarks.append(f"The moments of {listed(lost)} are lost: {like.source.path} has no slots for them.")
    if like.findings.averages.keys() & links_by_key.keys():
        remarks.append("The moving averages were copied as they were, and have not followed the training.")
    remarks += _advance_global_step(tensors, like, state, ours)
    graph_file = like.source.graph_file
    draft = Draft(tensors, graph_file=graph_file if graph_file and graph_file.name.endswith(".meta") else None)
    return remarks + _output.write(prefix, _formats.BUNDLE, draft, force=force, protected=like.source)


def _has_moments(links: list[Link], ours: Trained) -> bool:
    return any(link.name in ours.has_moments for link in links)


def _advance_global_step(
    tensors: dict[str, Stored], like: Contents, state: StoredAdam | None, ours: Trained
) -> list[str]:
    """By the steps taken since. It need not be Adam's own count: two optimizers may both advance it."""
    source = like.source
    origin = _read.origin_of(state)
    own_counter = origin.found.counter if origin else None
    keys = [key for key in like.weights if run.is_global_step(key, source.tensors[key]) and key != own_counter]
    if not keys:
        return []
    before: int | None = 0
    if state is not None:
        before = run.count_of(like, run.with_given_betas(state, ours.settings._asdict()))
    if before is None or ours.clock.step is None or ours.clock.step < before:
        return [f"{listed(keys)} stays as it was, since the steps taken after {source.path} cannot be told."]
    for key in keys:
        advanced = source.count(key) + ours.clock.step - before
        tensors[key] = _stored.in_memory(np.array(advanced, source.tensors[key].dtype))
    return []
