"""What `restore` will copy, under names that the caller gives and into an optimizer that the caller has built."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tfadam._resume import arguments, corrections, differences, open_points, owner, pairing, run, settings
from tfadam._resume.corrections import Corrections, Layouts, Names
from tfadam._resume.layers import Model
from tfadam._resume.match import Match
from tfadam._resume.open_points import Accept, OpenPoint, Word
from tfadam._resume.refusals import misfit_error
from tfadam._resume.run import RunPath
from tfadam._resume.transfer import Transfer
from tfadam._settings import Settings
from tfadam._state import AdamState
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import STATISTICS, Contents, StoredAdam


class OwnOptimizer(NamedTuple):
    """What a front end tells of the caller's optimizer."""

    names: set[str]  # of its parameters in the model
    groups: list[Settings]


def prepare_restoration(
    path: RunPath,
    model: Model,
    optimizer: OwnOptimizer | None,
    *,
    names: Names,
    layouts: Layouts | None,
    accept: Accept,
    state: AdamState | None,
    strict: bool,
) -> Transfer:
    """Works out all that `restore` will do, and changes nothing. It raises if `names` does not fit."""
    accepted = open_points.accepted_words(accept)
    arguments.check_corrections(names, layouts)
    if not (state is None or isinstance(state, AdamState)):
        raise TypeError(f"state is a {type(state).__name__}, but must be one of the checkpoint's optimizers.")
    contents, chosen = run.open_run(path)
    state = state or chosen
    states: Sequence[AdamState] = [] if optimizer is None else contents.optimizers if state is None else [state]
    trained = dict.fromkeys(key for each in states for key in each.m)
    if callable(names):
        asked = [
            key for key, tensor in contents.weights.items() if tensor.is_float and (tensor.shape or key in trained)
        ]
        names = {key: names(key) for key in asked}

    offered = pairing.offered_by(contents)
    given = corrections.read(names, layouts, offered.layers, offered.shapes, model)
    matched = pairing.as_named(contents, offered, model, given)
    problems = [*matched.problems, *_unplaced(matched, given, trained, model, strict)]
    if optimizer is None:
        state = None
    elif state is None:
        state, doubts = _owner(contents, matched, optimizer)
        problems += doubts
    if problems:
        raise misfit_error(contents, problems)

    points = [point for point in matched.open_points if optimizer is not None or point.word is not Word.LAYERS]
    if optimizer is not None and isinstance(state, StoredAdam):
        points += _open_points(contents, matched, state, model, optimizer)
    return Transfer(contents, matched, state, points, accepted)


def _unplaced(
    matched: Match, given: Corrections, trained: Collection[str], model: Model, strict: bool
) -> Iterator[str]:
    placed = {link.key for link in matched.links} | given.mentioned | given.skipped_keys
    if forgotten := [key for key in trained if key not in placed]:
        yield f"names does not place the trained {listed(forgotten, most=None)} (map to None to skip)"
    filled = {each.name for each in matched.links} | {each.name for each in matched.constants}
    filled |= {*given.tensors.values(), *given.kept_names}
    needed = [name for layer in model.layers for name in (*layer.tensor_names(), layer.second_bias) if name]
    if strict and (empty := [name for name in dict.fromkeys(needed) if name not in filled]):
        yield f"nothing is mapped to {listed(empty, most=None)} (strict=False allows it)"


def _owner(contents: Contents, matched: Match, optimizer: OwnOptimizer) -> tuple[StoredAdam | None, list[str]]:
    """Returns the stored optimizer, or else why none can be taken. Among several, the caller chooses."""
    keys = {link.key for link in matched.links if link.name in optimizer.names and link.role not in STATISTICS}
    owners = owner.owners_of(contents, keys) or contents.optimizers
    if owner.is_in_doubt(contents, owners, keys):
        return None, [" ".join(contents.inventory.notes)]
    if not owners:
        return None, ["the checkpoint has no Adam state; pass None as the optimizer to load the weights alone"]
    if len(owners) > 1:
        return None, [f"{len(owners)} optimizers may own these weights; pass one of ck.optimizers as state"]
    return owners[0], []


def _open_points(
    contents: Contents, matched: Match, state: StoredAdam, model: Model, optimizer: OwnOptimizer
) -> Iterator[OpenPoint]:
    """Yields how the run may differ. The optimizer's settings count as given, so none of them is assumed."""
    first_group = optimizer.groups[0]
    frozen = run.untrained(contents, matched, state)
    yield from run.points_of_training(contents, matched, state, model, frozen, first_group, given={})
    yield from differences.between(state, optimizer.groups, state.step)
    if "step" in state.assumed and settings.assumed_count(contents, state, {}, first_group):
        yield OpenPoint(Word.ASSUMED, f"The file does not state the count, so it is taken to be {state.step}.")

    optimized = optimizer.names - set(model.untrainable)
    linked = dict.fromkeys(link.name for link in matched.links)
    trained = dict.fromkeys(link.name for link in matched.links if link.key in state.m)
    if left_out := [name for name in trained if name not in optimizer.names and name not in model.untrainable]:
        yield OpenPoint(
            Word.OPTIMIZER,
            f"The run trained {listed(left_out, 4)}, which the optimizer lacks, so their moments stay behind. "
            "Build it from all of the model's parameters.",
        )
    if thawed := [name for name in linked if name in frozen and name in optimized]:
        yield OpenPoint(
            Word.LAYERS, f"The run did not train {listed(thawed, 4)}, which the optimizer would. Freeze them."
        )
