"""A run that is ready to continue: its links, its clock, its settings, and its open points."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tfadam import _model, _state
from tfadam._clock import Clock
from tfadam._resume import arguments, open_points
from tfadam._resume import plan as plans
from tfadam._resume.copy.transfer import Transfer
from tfadam._resume.open_points import Accept, OpenPoint, Word
from tfadam._resume.optimizer import clipping, exclusions, owner, penalties, training
from tfadam._resume.optimizer import settings as run_settings
from tfadam._resume.optimizer.keras_extras import KerasExtras
from tfadam._resume.optimizer.settings import EXCLUSIONS
from tfadam._resume.pairing.corrections import Layouts, Names
from tfadam._resume.pairing.result import Pairing
from tfadam._resume.plan import Help, Plan
from tfadam._resume.port import Port
from tfadam._settings import Settings
from tfadam._state import Array
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import (
    STATISTICS,
    Checkpoint,
    Contents,
    StoredAdam,
    contents_of,
    is_from_a_file,
    read,
)

RunPath: TypeAlias = str | os.PathLike[str] | Checkpoint | StoredAdam
_ABOUT_INFERENCE = (Word.OUTPUTS, Word.ORDER, Word.UNCHECKED, Word.INPUTS)


@dataclass(frozen=True)
class Run(Transfer):
    """A transfer, with all that it takes to build the optimizer."""

    state: StoredAdam | None  # None if Adam starts afresh
    clock: Clock
    settings: dict[str, Any]  # keywords of `tfadam.Adam`, and any others that the caller gave
    frozen: set[str]  # names in the model, as are the next
    not_decayed: set[str]

    def moments(self) -> dict[str, Mapping[str, Array]]:
        """Returns the stored moments by slot. AMSGrad that is switched on midway starts from v."""
        if self.state is None:
            return {}
        stored = {"vhat": self.state.v} | _state.slots_of(self.state)
        return {slot: stored[slot] for slot in _state.slot_names(bool(self.settings.get("amsgrad")))}

    def statistics(self) -> set[str]:
        """Returns the names of the norms' moving statistics in the model."""
        return {link.name for link in self.pairing.links if link.role in STATISTICS}

    def keras_extras(self) -> KerasExtras:
        return KerasExtras.of(self.contents, self.state)


def open_run(path: RunPath) -> tuple[Contents, StoredAdam | None]:
    """Returns the checkpoint, and the optimizer in it if the caller chose one."""
    if is_from_a_file(path):
        return contents_of(path), path
    if isinstance(path, Checkpoint):
        return contents_of(path), None
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"the path is a {type(path).__name__}. Give a path, or what tfadam.checkpoint.read returns.")
    return contents_of(read(path)), None


def prepare_weights(
    path: RunPath, port: Port, *, expected: object, accept: Accept, names: Names | None, layouts: Layouts | None
) -> Transfer:
    """Works out all that `load_weights` will do, and changes nothing. It raises if there is no pairing."""
    accepted = open_points.accepted_words(accept)
    arguments.check_corrections(names, layouts)
    contents, chosen = open_run(path)
    help_ = Help(names, layouts, expected=expected, accepted=accepted)
    plan = plans.for_the_whole_port(contents, _model.read(contents), chosen, port, help_)
    points = [point for point in plan.points if point.word in _ABOUT_INFERENCE]
    return Transfer(contents, plan.pairing, plan.notes, None, points, accepted, is_for_inference=True)


def prepare_run(
    path: RunPath,
    port: Port,
    *,
    expected: object,
    accept: Accept,
    names: Names | None,
    layouts: Layouts | None,
    keywords: Mapping[str, Any],
) -> Run:
    """Works out all that `resume` will do, and changes nothing. It raises if there is no pairing."""
    accepted = open_points.accepted_words(accept)
    arguments.check_corrections(names, layouts)
    arguments.check_keywords(keywords, port.host.keywords)
    given = run_settings.in_our_spelling(keywords)
    contents, chosen = open_run(path)
    help_ = Help(names, layouts, given.pop("forget_bias", None), expected, accepted)
    plan = plans.for_the_whole_port(contents, _model.read(contents), chosen, port, help_)
    state = chosen or owner.owner_of(contents, plan.pairing.keys)
    state = state and run_settings.with_given_betas(state, given)
    settings = run_settings.merged(contents, state, given)
    not_decayed = _not_decayed(contents, settings, given, plan.pairing, port)
    checked = run_settings.checked(settings)
    frozen = training.untrained(contents, plan.stored, plan.pairing, state)

    missing = list(run_settings.missing(contents, state, given, checked))
    points = [*missing, *plan.points, *points_of_training(contents, plan, state, frozen, checked, given)]
    clock = Clock(0, None, None)
    if state is not None:
        points += run_settings.assumed(contents, state, given, checked)
        if not missing:
            clock = run_settings.clock(state, run_settings.count_of(contents, state, given), checked)
    return Run(
        contents=contents,
        pairing=plan.pairing,
        notes=plan.notes,
        state=state,
        open_points=points,
        accepted=accepted,
        is_for_inference=False,
        clock=clock,
        settings=settings,
        frozen=frozen,
        not_decayed=not_decayed,
    )


def points_of_training(
    contents: Contents,
    plan: Plan,
    state: StoredAdam | None,
    frozen: set[str],
    settings: Settings,
    given: Mapping[str, Any],
) -> Iterator[OpenPoint]:
    """Yields the ways in which the port would train otherwise than the run, whatever its settings."""
    stored, port, pairing = plan.stored, plan.port, plan.pairing
    checked = plans.check_training(
        plan, frozen, is_from_keras=settings.variant.startswith("keras") or bool(contents.source.config)
    )
    yield from checked.points
    yield from training.of_padding_rows(stored, port, pairing, frozen, checked.compared)
    yield from training.of_the_file(contents)
    yield from training.of_the_loss(stored)
    yield from training.of_other_optimizers(contents, pairing, state)
    yield from penalties.of_weights(stored, pairing, port, frozen)
    yield from () if checked.has_the_added_losses else penalties.of_activity(stored, pairing)
    yield from penalties.of_constraints(stored, pairing, port, frozen)
    if settings.clipnorm is not None:
        shares = clipping.clipnorm_shares(pairing.links)
        if unsupported := [name for name, own in shares.items() if not port.host.can_clip(own)]:
            yield OpenPoint(
                Word.GRADIENTS,
                f"clipnorm limited each of the run's variables, which {listed(unsupported, 4)} join or split. "
                "Here each of those is limited on its own.",
            )
    if state is None:
        return
    reproduced = training.reproduced_by_keras(state, given) if port.host.is_keras else []
    yield from training.of_the_optimizer(state, reproduced)
    yield from training.of_embeddings(port, pairing, state, settings)
    yield from training.of_keras_3(contents, stored, pairing, state)
    yield from training.of_untrainable_weights(port, pairing, state)
    yield from port.host.further_points(settings)


def _not_decayed(
    contents: Contents, settings: dict[str, Any], given: Mapping[str, Any], pairing: Pairing, port: Port
) -> set[str]:
    """Takes the exclusions out of the settings."""
    entries = settings.pop(EXCLUSIONS, None)
    if entries is None and settings.get("variant") == "bert" and settings.get("weight_decay") and "mask" not in given:
        return {link.name for link in pairing.links if any(word in link.key for word in exclusions.OF_BERT)}
    entries = [entries] if isinstance(entries, str) else list(entries or ())
    return exclusions.not_decayed(contents, pairing, port, entries, are_given=EXCLUSIONS in given)
