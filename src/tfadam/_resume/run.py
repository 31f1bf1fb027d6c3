"""A run that is ready to continue: its links, its clock, its settings, and its open points."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tfadam import _state
from tfadam._clock import Clock
from tfadam._resume import arguments, clipping, copying, exclusions, open_points, pairing, penalties, training
from tfadam._resume import settings as run_settings
from tfadam._resume.clipping import Share
from tfadam._resume.corrections import Layouts, Names
from tfadam._resume.keras_extras import KerasExtras
from tfadam._resume.layers import Model
from tfadam._resume.match import Match
from tfadam._resume.open_points import Accept, OpenPoint, Word
from tfadam._resume.refusals import misfit_error
from tfadam._resume.settings import EXCLUSIONS
from tfadam._resume.transfer import Transfer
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

    def clipnorm_shares(self) -> dict[str, list[Share]]:
        return clipping.clipnorm_shares(self.match.links) if self.settings.get("clipnorm") is not None else {}

    def statistics(self) -> set[str]:
        """Returns the names of the norms' moving statistics in the model."""
        return {link.name for link in self.match.links if link.role in STATISTICS}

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


def prepare_run(
    path: RunPath,
    model: Model,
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
    arguments.check_keywords(keywords, model.host.keywords)
    given = run_settings.in_our_spelling(keywords)
    contents, chosen = open_run(path)
    help_ = pairing.Help(names, layouts, given.pop("forget_bias", None), expected, accepted)
    matched, state = pairing.resolve(contents, chosen, model, help_)
    state = state and run_settings.with_given_betas(state, given)
    settings = run_settings.merged(contents, state, given)
    not_decayed = _not_decayed(contents, settings, given, matched, model)
    checked = run_settings.checked(settings)
    frozen = untrained(contents, matched, state)

    missing = list(run_settings.missing(contents, state, given, checked))
    points = [
        *missing,
        *matched.open_points,
        *matched.unchecked,
        *points_of_training(contents, matched, state, model, frozen, checked, given),
    ]
    clock = Clock(0, None, None)
    if state is not None:
        points += run_settings.assumed(contents, state, given, checked)
        if not missing:
            clock = run_settings.clock(state, run_settings.count_of(contents, state, given), checked)
    return Run(
        contents=contents,
        match=matched,
        state=state,
        open_points=points,
        accepted=accepted,
        clock=clock,
        settings=settings,
        frozen=frozen,
        not_decayed=not_decayed,
    )


def points_of_training(
    contents: Contents,
    matched: Match,
    state: StoredAdam | None,
    model: Model,
    frozen: set[str],
    settings: Settings,
    given: Mapping[str, Any],
) -> Iterator[OpenPoint]:
    """Yields the ways in which the model would train otherwise than the run, whatever its settings."""
    yield from training.of_the_file(contents)
    yield from training.of_other_optimizers(contents, matched, state)
    yield from penalties.open_points(contents, matched, model, frozen)
    if settings.clipnorm is not None:
        shares = clipping.clipnorm_shares(matched.links)
        if unsupported := [name for name, own in shares.items() if not model.host.can_clip(own)]:
            yield OpenPoint(
                Word.GRADIENTS,
                f"clipnorm limited each of the run's variables, which {listed(unsupported, 4)} join or split. "
                "Here each of those is limited on its own.",
            )
    if state is None:
        return
    reproduced = training.reproduced_by_keras(state, given) if model.host.is_keras else []
    yield from training.of_the_optimizer(state, reproduced)
    yield from training.of_embeddings(model, matched, state, settings)
    yield from training.of_keras_3(contents, matched, state)
    trained = dict.fromkeys(link.name for link in matched.links if link.key in state.m)
    yield from training.of_frozen_layers(model, trained, frozen - {each.name for each in matched.constants}, settings)
    yield from model.host.further_points(settings)


def _not_decayed(
    contents: Contents, settings: dict[str, Any], given: Mapping[str, Any], matched: Match, model: Model
) -> set[str]:
    """Takes the exclusions out of the settings."""
    entries = settings.pop(EXCLUSIONS, None)
    if entries is None and settings.get("variant") == "bert" and settings.get("weight_decay") and "mask" not in given:
        return {link.name for link in matched.links if any(word in link.key for word in exclusions.OF_BERT)}
    entries = [entries] if isinstance(entries, str) else list(entries or ())
    return exclusions.not_decayed(contents, matched, model, entries, are_given=EXCLUSIONS in given)


def untrained(contents: Contents, matched: Match, state: StoredAdam | None) -> set[str]:
    """Returns the names of the weights that the run did not train."""
    frozen = {constant.name for constant in matched.constants}
    if state is None or not state.m:
        return frozen | matched.flagged_frozen
    trained = state.m.keys() | training.trained_otherwise(contents, matched).keys()
    for name, links in copying.links_by_name(matched.links).items():
        are_trained = {link.key in trained for link in links}
        if len(are_trained) > 1 or len({link.key in state.m for link in links}) > 1:
            problem = f"only some of {listed(link.key for link in links)} were trained, but {name!r} holds them all"
            raise misfit_error(contents, [problem])
        if are_trained == {False} and links[0].role not in STATISTICS:
            frozen.add(name)
    return frozen
