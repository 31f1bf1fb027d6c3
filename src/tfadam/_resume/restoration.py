"""What `restore` will copy, under names that the caller gives and into an optimizer that the caller has built."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tfadam import _model
from tfadam._resume import arguments, open_points, run
from tfadam._resume import plan as plans
from tfadam._resume.copy.transfer import Transfer
from tfadam._resume.open_points import Accept, OpenPoint, Word, misfit_error
from tfadam._resume.optimizer import differences, owner, settings, training
from tfadam._resume.pairing import corrections
from tfadam._resume.pairing.corrections import Corrections, Layouts, Names
from tfadam._resume.pairing.result import Pairing
from tfadam._resume.plan import Plan
from tfadam._resume.port import Port
from tfadam._resume.run import RunPath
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
    port: Port,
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

    stored = _model.read(contents)
    given = corrections.read(names, layouts, stored, port)
    plan = plans.for_the_named(stored, port, given)
    pairing = plan.pairing
    problems = [*pairing.problems, *_unplaced(pairing, given, trained, port, strict)]
    if optimizer is None:
        state = None
    elif state is None:
        state, doubts = _owner(contents, pairing, optimizer)
        problems += doubts
    if problems:
        raise misfit_error(contents.source.path, problems)

    points = list(plan.points)
    if optimizer is not None and isinstance(state, StoredAdam):
        points += _open_points(contents, plan, state, optimizer)
    points = [point for point in points if point.word is not Word.UNCHECKED]  # its caller has given every name
    return Transfer(contents, pairing, plan.notes, state, points, accepted, is_for_inference=False)


def _unplaced(
    pairing: Pairing, given: Corrections, trained: Collection[str], port: Port, strict: bool
) -> Iterator[str]:
    placed = {link.key for link in pairing.links} | given.mentioned | given.skipped_keys
    if forgotten := [key for key in trained if key not in placed]:
        yield f"names does not place the trained {listed(forgotten, most=None)} (map to None to skip)"
    filled = {*pairing.filling.names, *given.tensors.values(), *given.kept_names}
    needed = [name for layer in port.layers for name in layer.all_names()]
    if strict and (empty := [name for name in dict.fromkeys(needed) if name not in filled]):
        yield f"nothing is mapped to {listed(empty, most=None)} (strict=False allows it)"


def _owner(contents: Contents, pairing: Pairing, optimizer: OwnOptimizer) -> tuple[StoredAdam | None, list[str]]:
    """Returns the stored optimizer, or else why none can be taken. Among several, the caller chooses."""
    keys = {link.key for link in pairing.links if link.name in optimizer.names and link.role not in STATISTICS}
    owners = owner.owners_of(contents, keys) or contents.optimizers
    if owner.is_in_doubt(contents, owners, keys):
        return None, [" ".join(contents.inventory.notes)]
    if not owners:
        return None, ["the checkpoint has no Adam state; pass None as the optimizer to load the weights alone"]
    if len(owners) > 1:
        return None, [f"{len(owners)} optimizers may own these weights; pass one of ck.optimizers as state"]
    return owners[0], []


def _open_points(contents: Contents, plan: Plan, state: StoredAdam, optimizer: OwnOptimizer) -> Iterator[OpenPoint]:
    """Yields how the run may differ. The optimizer's settings count as given, so none of them is assumed."""
    first_group = optimizer.groups[0]
    pairing, port = plan.pairing, plan.port
    frozen = training.untrained(contents, plan.stored, pairing, state)
    yield from run.points_of_training(contents, plan, state, frozen, first_group, given={})
    yield from differences.between(state, optimizer.groups, state.step)
    if "step" in state.assumed and settings.assumed_count(contents, state, {}, first_group):
        yield OpenPoint(Word.ASSUMED, f"The file does not state the count, so it is taken to be {state.step}.")

    optimized = optimizer.names - set(port.untrainable)
    linked = dict.fromkeys(link.name for link in pairing.links)
    trained = dict.fromkeys(link.name for link in pairing.links if link.key in state.m)
    if left_out := [name for name in trained if name not in optimizer.names and name not in port.untrainable]:
        yield OpenPoint(
            Word.OPTIMIZER,
            f"The run trained {listed(left_out, 4)}, which the optimizer lacks, so their moments stay behind. "
            "Build it from all of the model's parameters.",
        )
    if thawed := [name for name in linked if name in frozen and name in optimized]:
        yield OpenPoint(
            Word.LAYERS, f"The run did not train {listed(thawed, 4)}, which the optimizer would. Freeze them."
        )
