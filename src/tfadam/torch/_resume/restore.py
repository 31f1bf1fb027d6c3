"""`restore`: a checkpoint into a torch model and the caller's own optimizer, under names that the caller gives."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tfadam import _state
from tfadam._messages import listed
from tfadam._resume import clipping, corrections, differences, open_points, pairing, report, run, settings
from tfadam._resume.corrections import Corrections, Layouts, Names
from tfadam._resume.layers import Model
from tfadam._resume.match import Match
from tfadam._resume.open_points import Accept, OpenPoint, Word
from tfadam._settings import Settings
from tfadam._state import AdamState
from tfadam.checkpoint import Checkpoint, StoredAdam
from tfadam.checkpoint._optimizers.untrained import STATISTICS
from tfadam.checkpoint._read import Contents, contents_of
from tfadam.torch import _clocks, _groups
from tfadam.torch._optimizer import Adam, continue_from, groups_as_given, our_optimizer
from tfadam.torch._resume import loading
from tfadam.torch._resume.description import Described, describe


def restore(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    ck: Checkpoint,
    names: Names,
    *,
    example: Any = None,
    accept: Accept = (),
    layouts: Layouts | None = None,
    state: AdamState | None = None,
    strict: bool = True,
) -> None:
    """Load weights and optimizer state from `ck`. Every problem is listed before anything changes.

    The optimizer keeps its own settings, and it is an open point where the checkpoint's run had others.

    Args:
        optimizer: None loads the weights alone.
        names: From a stored key to the name of a parameter or buffer; None skips the key. A function
            is asked about every weight but counters, strings and untrained scalars.
        example, accept: As for `resume`.
        layouts: By stored key or torch name: an order of axes, a function of the array, or None for no
            change. It replaces the layout that the owning module's type gives, for m and v too.
        state: The stored optimizer to use, where several train these weights.
        strict: False lets parameters that nothing is mapped to keep their values.
    """
    adam = None if optimizer is None else our_optimizer(optimizer)
    accepted = open_points.accepted_words(accept)
    contents = contents_of(ck)
    described = describe(model, example)
    states: Sequence[AdamState] = [] if adam is None else contents.optimizers if state is None else [state]
    trained = dict.fromkeys(key for each in states for key in each.m)
    if callable(names):
        asked = [
            key for key, stored in contents.weights.items() if stored.is_float and (stored.shape or key in trained)
        ]
        names = {key: names(key) for key in asked}

    offered = pairing.offered_by(contents)
    given = corrections.read(names, layouts, offered.layers, offered.shapes, described.model)
    matched = pairing.as_named(contents, offered, described.model, given)
    problems = [*matched.problems, *_unplaced(matched, given, trained, described.model, strict)]
    if adam is not None and state is None:
        state = _owner(contents, matched, adam, described.tensors, problems)
    if problems:
        raise pairing.misfit_error(contents, problems)
    loading.check_can_be_filled(described.tensors, matched)

    points = [point for point in matched.open_points if adam is not None or point.word is not Word.LAYERS]
    if adam is not None and state is not None:
        groups = groups_as_given(adam)
        _state.check_amsgrad(state, any(group["amsgrad"] for group in groups))
        clock = _clocks.checked(state, groups)
        if isinstance(state, StoredAdam):
            points += _open_points(contents, matched, state, described, groups)
    run.check_open_points(contents, points, accepted)
    run.verify(contents, matched, state if adam else None)

    with run.changing_the_model(contents):
        loading.load_weights(model, described.tensors, matched, ck.tensors)
        loading.freeze(adam, [described.tensors[constant.name] for constant in matched.constants])
        if adam is not None and state is not None:
            links = report.by_name([link for link in matched.links if link.key in state.m])
            if any(group["clipnorm"] is not None for group in groups):
                loading.set_clipnorm_shares(adam, described, clipping.shares(matched.links))
            loading.load_moments(adam, described.tensors, links, _state.slots_of(state))
            continue_from(adam, clock)


def _open_points(
    contents: Contents, matched: Match, state: StoredAdam, described: Described, groups: Sequence[_groups.Group]
) -> Iterator[OpenPoint]:
    """The optimizer's settings count as given, so none of them is assumed."""
    own = [_settings_as_given(group) for group in groups]
    frozen = run.untrained(contents, matched, state)
    yield from run.points_of_training(contents, matched, state, described.model, frozen, own[0], given={})
    yield from differences.between(state, own, state.step)
    if "step" in state.assumed and settings.assumed_count(contents, state, {}, own[0]):
        yield OpenPoint(Word.ASSUMED, f"The file does not state the count, so it is taken to be {state.step}.")
    optimized = {id(member.param) for member in _groups.members(groups) if member.param.requires_grad}
    linked = dict.fromkeys(link.name for link in matched.links)
    if thawed := [name for name in linked if name in frozen and id(described.tensors[name]) in optimized]:
        yield OpenPoint(
            Word.LAYERS, f"The run did not train {listed(thawed, 4)}, which the optimizer would. Freeze them."
        )


def _settings_as_given(group: _groups.Group) -> Settings:
    """A scheduler keeps the rate that the user gave as `initial_lr`."""
    return _groups.settings_of(group | {"lr": group.get("initial_lr", group["lr"])})


def _unplaced(matched: Match, given: Corrections, trained: Mapping[str, None], model: Model, strict: bool) -> list[str]:
    problems = []
    placed = {link.key for link in matched.links} | given.mentioned | given.skipped_keys
    if forgotten := [key for key in trained if key not in placed]:
        problems.append(f"names does not place the trained {listed(forgotten, most=None)} (map to None to skip)")
    filled = (
        {link.name for link in matched.links} | {each.name for each in matched.constants} | {*given.tensors.values()}
    )
    needed = [name for layer in model.layers for name in (*layer.tensor_names(), layer.second_bias) if name]
    if strict and (empty := [name for name in dict.fromkeys(needed) if name not in filled | given.kept_names]):
        problems.append(f"nothing is mapped to {listed(empty, most=None)} (strict=False allows it)")
    return problems


def _owner(
    contents: Contents, matched: Match, adam: Adam, tensors: Mapping[str, Tensor], problems: list[str]
) -> AdamState | None:
    optimized = {id(member.param) for member in _groups.members(adam.param_groups)}
    keys = {link.key for link in matched.links if id(tensors[link.name]) in optimized and link.role not in STATISTICS}
    owners = [state for state in contents.optimizers if not keys.isdisjoint(state.m)] or contents.optimizers
    if contents.inventory.unpaired and not (len(owners) == 1 and keys <= owners[0].m.keys()):
        problems.append(" ".join(contents.inventory.notes))
    elif not owners:
        problems.append("the checkpoint has no Adam state; pass None as the optimizer to load the weights alone")
    elif len(owners) > 1:
        problems.append(f"{len(owners)} optimizers may own these weights; pass one of ck.optimizers as state")
    return owners[0] if owners else None
