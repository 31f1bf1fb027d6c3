"""A pairing run backwards: a model and its optimizer as a TensorFlow checkpoint."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tfadam import _model, _state
from tfadam._clock import Clock
from tfadam._resume import arguments, open_points
from tfadam._resume import plan as plans
from tfadam._resume.copy import backwards
from tfadam._resume.open_points import Accept, OpenPoint, Word
from tfadam._resume.optimizer import differences, owner, settings
from tfadam._resume.pairing.corrections import Layouts, Names, misfit
from tfadam._resume.pairing.result import Pairing
from tfadam._resume.port import Link, Port
from tfadam._resume.run import RunPath, open_run
from tfadam._settings import Settings, is_plain_number
from tfadam._state import Array, Shape
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import (
    Contents,
    Naming,
    StoredAdam,
    StoredTensor,
    Tensors,
    Topic,
    add_under_default_names,
    add_under_stored_names,
    cast,
    computed,
    in_memory,
    is_global_step,
    parse_destination,
    record_of,
    write_like,
)


class Trained(NamedTuple):
    """What a front end tells of its run. The functions take a parameter's name."""

    shapes: Mapping[str, Shape]
    weight: Callable[[str], Array]
    moments: Mapping[str, Callable[[str], Array]]  # by slot
    has_moments: set[str]
    clock: Clock
    groups: list[Settings]


def write_back(
    destination: str | os.PathLike[str],
    like: RunPath,
    ours: Trained,
    *,
    latest: Pairing | None,
    describe: Callable[[], Port],
    names: Names | None,
    layouts: Layouts | None,
    accept: Accept,
    force: bool,
) -> None:
    """Does the work of `save`. `latest` is the pairing by which the model was filled, and serves if it still fits."""
    accepted = open_points.accepted_words(accept)
    arguments.check_corrections(names, layouts)
    contents, chosen = open_run(like)
    if not (contents.inventory.name_based or contents.source.naming is Naming.OBJECT_GRAPH):
        raise ValueError(
            f"{contents.source.path} is a {contents.source.format} file, which save does not write. It takes a "
            "name-based or object-based bundle as like: write one with tf.train.Checkpoint or a Saver."
        )
    if latest and _still_fits(latest, contents, ours.shapes):
        pairing, points = latest, []  # they were accepted then
    else:
        help_ = plans.Help(names, layouts, accepted=accepted)
        plan = plans.for_the_whole_port(contents, _model.read(contents), chosen, describe(), help_)
        pairing, points = plan.pairing, [point for point in plan.points if point.word in (Word.ORDER, Word.OUTPUTS)]
    state = chosen or owner.owner_of(contents, pairing.keys)
    for fixed in pairing.fixed:
        if not np.array_equal(ours.weight(fixed.name), fixed.value):
            raise ValueError(
                f"{fixed.name!r} has no place in {contents.source.path}, and must keep the value that resume gives "
                "it, frozen. Nothing was written."
            )
    _write_bundle(destination, contents, state, pairing._replace(open_points=points), ours, accepted, force)


def _still_fits(pairing: Pairing, contents: Contents, port_shapes: Mapping[str, Shape]) -> bool:
    shapes = {key: tensor.shape for key, tensor in contents.source.tensors.items()}
    return all(
        link.key in shapes and link.name in port_shapes and not misfit(link, shapes, port_shapes)
        for link in pairing.links
    )


def _write_bundle(
    destination: str | os.PathLike[str],
    like: Contents,
    state: StoredAdam | None,
    pairing: Pairing,
    ours: Trained,
    accepted: frozenset[Word],
    force: bool,
) -> None:
    """Writes the checkpoint, unless a point is open. Each tensor is made only as it is written."""
    prefix = parse_destination(destination)
    stored = like.source.tensors
    links_by_key = defaultdict(list)
    for link in pairing.links:
        links_by_key[link.key].append(link)

    def from_the_port(key: str, parameter: Callable[[str], Array]) -> StoredTensor:
        compute = functools.partial(backwards.stored_tensor, links_by_key[key], stored[key].shape, parameter)
        return computed(stored[key].dtype, stored[key].shape, compute)

    tensors = dict(stored) | {key: from_the_port(key, ours.weight) for key in links_by_key}
    moved = [key for key, links in links_by_key.items() if _has_moments(links, ours)]
    keys = [key for key in links_by_key if key in state.m] if state and state.m else moved
    slots = {slot: Tensors({key: from_the_port(key, moment) for key in keys}) for slot, moment in ours.moments.items()}
    new_state = _state.state_from(slots, ours.clock, ours.groups[0].variant)

    if state is not None and (state.m or like.inventory.name_based):
        add_under_stored_names(tensors, new_state, like, record_of(state))
    elif like.inventory.name_based:
        add_under_default_names(tensors, new_state)
    else:
        keys = []

    points = list(pairing.open_points)
    if lost := [key for key in moved if key not in keys]:
        points.append(
            OpenPoint(Word.OPTIMIZER, f"The moments of {listed(lost, 4)} would be lost: like has no slots for them.")
        )
    points += _stale_averages(like, state, pairing, ours)
    points += _advance_global_step(tensors, like, state, ours)
    if state is not None:
        written = _write_settings(tensors, state, ours)
        points += differences.between(state, ours.groups, ours.clock.step, written)
    elif keys and ours.groups[0].variant != "tf1":
        text = f"The optimizer has variant={ours.groups[0].variant!r}, but its state would be written as that of 'tf1'."
        points.append(OpenPoint(Word.SETTINGS, text))
    open_points.check(
        points, accepted, f"TensorFlow may not go on from {prefix} as this run would. Nothing was written."
    )
    write_like(prefix, tensors, like, force)


def _has_moments(links: list[Link], ours: Trained) -> bool:
    return any(link.name in ours.has_moments for link in links)


def _stale_averages(like: Contents, state: StoredAdam | None, pairing: Pairing, ours: Trained) -> Iterator[OpenPoint]:
    if state is not None and ours.clock.step is not None and ours.clock.step == state.step:
        return
    unsupported = record_of(state).unsupported if state else {}
    if Topic.AVERAGES in unsupported or any(link.key in like.inventory.averages for link in pairing.links):
        yield OpenPoint(
            Word.AVERAGES,
            "The moving averages in like have not followed the training, and would be copied as they are. "
            "Whatever puts them in place of the weights, as Keras's fit does, would undo it.",
        )
    if Topic.ACCUMULATION in unsupported:
        yield OpenPoint(
            Word.AVERAGES, "The run accumulates gradients, and its counter of batches would be set to the steps."
        )


def _write_settings(tensors: dict[str, StoredTensor], state: StoredAdam, ours: Trained) -> list[str]:
    """Writes each setting that `like` keeps in a variable, if the optimizer has one number for it. Returns those."""
    written = []
    for name, key in record_of(state).setting_keys.items():
        values = [getattr(group, name) for group in ours.groups if name != "weight_decay" or group.decays] or [0.0]
        are_numbers = all(is_plain_number(value) or hasattr(value, "device") for value in values)
        if are_numbers and len(set(map(float, values))) == 1 and not callable(state.settings.get(name)):
            tensors[key] = cast(in_memory(np.float64(float(values[0]))), tensors[key].dtype)
            written.append(name)
    return written


def _advance_global_step(
    tensors: dict[str, StoredTensor], like: Contents, state: StoredAdam | None, ours: Trained
) -> list[OpenPoint]:
    """Adds the steps taken since. It need not be Adam's own count: two optimizers may both advance it."""
    source = like.source
    own_counter = record_of(state).counter if state else None
    keys = [key for key in like.weights if is_global_step(key, source.tensors[key]) and key != own_counter]
    if not keys:
        return []
    before: int | None = 0
    if state is not None:
        before = settings.count_of(like, settings.with_given_betas(state, ours.groups[0]._asdict()), given={})
    if before is None or ours.clock.step is None or ours.clock.step < before:
        return [
            OpenPoint(Word.ASSUMED, f"The steps taken since like cannot be told, so {listed(keys)} stays as it was.")
        ]
    for key in keys:
        advanced = source.count(key) + ours.clock.step - before
        tensors[key] = in_memory(np.array(advanced, source.tensors[key].dtype))
    return []
