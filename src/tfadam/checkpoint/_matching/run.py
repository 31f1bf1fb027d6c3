"""A run that is ready to continue: its links, its clock, its settings, and all that the user must be told."""

import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfadam import _state
from tfadam._clock import Clock, has_underflowed
from tfadam._messages import listed
from tfadam._settings import CLIP_LIMITS, Settings
from tfadam._state import AdamState, Array
from tfadam.checkpoint import _json, _read, _stored
from tfadam.checkpoint._formats.object_graph import VARIABLE_SUFFIX
from tfadam.checkpoint._matching import owner, table
from tfadam.checkpoint._matching.corrections import Layouts, Names
from tfadam.checkpoint._matching.layers import STATISTICS, Model
from tfadam.checkpoint._matching.links import Link
from tfadam.checkpoint._matching.match import Match
from tfadam.checkpoint._pairing import keras_config
from tfadam.checkpoint._pairing.classes import Rule
from tfadam.checkpoint._pairing.found import Found, Topic
from tfadam.checkpoint._read import Checkpoint, Contents, StoredAdam
from tfadam.checkpoint._stored import Stored, Tensors

Path: TypeAlias = str | os.PathLike[str] | Checkpoint | StoredAdam

_EXCLUSIONS = "exclude_from_weight_decay"
_NOT_DECAYED_IN_BERT = re.compile("LayerNorm|layer_norm|bias")
_OTHER_SPELLINGS = {
    "lr": "learning_rate", "eps": "epsilon", "b1": "beta1", "b2": "beta2", "beta_1": "beta1", "beta_2": "beta2",
}  # fmt: skip
_TOPICS_OF_SETTING = {
    "learning_rate": (Topic.RATE, Topic.RATE_NOT_STORED),
    "weight_decay": (Topic.DECAY,),
    _EXCLUSIONS: (Topic.DECAY_EXCLUSIONS,),
    "mask": (Topic.DECAY_EXCLUSIONS,),
    **dict.fromkeys(CLIP_LIMITS, (Topic.CLIPPING,)),
}


class Run(NamedTuple):
    contents: Contents
    match: Match
    state: StoredAdam | None  # None if Adam starts afresh
    clock: Clock
    settings: dict[str, Any]  # keywords of `tfadam.Adam`, and any others that the caller gave
    frozen: set[str]  # names in the model, as are the next
    not_decayed: set[str]
    remarks: list[str]

    @property
    def weights(self) -> Mapping[str, Array]:
        return Tensors(self.contents.source.tensors)

    @property
    def found(self) -> Found | None:
        origin = _read.origin_of(self.state)
        return origin.found if origin else None

    def moments(self) -> dict[str, Mapping[str, Array]]:
        """By slot. AMSGrad that is switched on midway starts from v."""
        if self.state is None:
            return {}
        stored = {"vhat": self.state.v} | _state.slots_of(self.state)
        return {slot: stored[slot] for slot in _state.slot_names(bool(self.settings.get("amsgrad")))}

    def trained_links(self) -> dict[str, list[Link]]:
        """By name in the model: the links whose stored tensor has moments."""
        return table.by_name([link for link in self.match.links if self.state and link.key in self.state.m])

    def warn(self, stacklevel: int) -> None:
        if self.remarks:
            heading = f"The run from {self.contents.source.path} may not continue as it would have:"
            warnings.warn("\n- ".join([heading, *self.remarks]), stacklevel=stacklevel + 1)


def open_run(path: Path) -> tuple[Contents, StoredAdam | None]:
    """The checkpoint, and the optimizer in it if the caller chose one."""
    if isinstance(path, StoredAdam) and (origin := _read.origin_of(path)):
        return _read.contents_from(origin.source, origin.findings), path
    if isinstance(path, Checkpoint):
        return _read.contents_of(path), None
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"the path is a {type(path).__name__}. Give a path, or what tfadam.checkpoint.read returns.")
    return _read.contents_of(_read.read(path)), None


def prepare(
    path: Path,
    model: Model,
    names: Names | None,
    layouts: Layouts | None,
    keywords: Mapping[str, Any],
    reproduced: Callable[[Mapping[str, Any]], Collection[Topic]] = lambda keras_options: (),
) -> Run:
    """All that can fail does so here, before the model changes. `reproduced` tells what the front end carries on."""
    contents, chosen = open_run(path)
    found, state = owner.resolve(contents, chosen, model, names, layouts)
    overrides = _in_our_spelling(keywords)
    remarks = list(found.remarks)
    if state is None:
        settings = _settings_for_a_fresh_start(contents, overrides, remarks)
    else:
        state = with_given_betas(state, overrides)
        settings = _merged(state.settings, overrides)
        _check_nothing_is_unknown(contents, state, overrides)
        remarks += _remarks_on(state, overrides, reproduced)
    not_decayed = _not_decayed(settings, overrides, found, model, remarks)
    checked = Settings.from_arguments(settings).checked(is_traced=_is_tensor)
    clock = Clock(0, None, None) if state is None else _clock(contents, state, checked, remarks)
    frozen = _frozen(contents, found, state)
    verify(contents, found, state)
    return Run(contents, found, state, clock, settings, frozen, not_decayed, remarks)


def _is_tensor(value: object) -> bool:
    return hasattr(value, "shape") and not isinstance(value, (np.generic, np.ndarray))


def _in_our_spelling(keywords: Mapping[str, Any]) -> dict[str, Any]:
    overrides = {_OTHER_SPELLINGS.get(name, name): value for name, value in keywords.items()}
    if len(overrides) < len(keywords):
        raise TypeError(f"one setting is given under two names, among {listed(keywords, most=None)}. Keep one.")
    if "betas" in overrides:
        overrides["beta1"], overrides["beta2"] = overrides.pop("betas")
    return overrides


def _merged(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A new kind of clipping replaces the old."""
    replaces_clipping = any(overrides.get(limit) is not None for limit in CLIP_LIMITS)
    return {name: value for name, value in stored.items() if not (replaces_clipping and name in CLIP_LIMITS)} | dict(
        overrides
    )


def with_given_betas(state: StoredAdam, overrides: Mapping[str, Any]) -> StoredAdam:
    """Betas that the file lacks also tell what its powers mean."""
    given = {name: float(overrides[name]) for name in ("beta1", "beta2") if name in overrides and name in state.assumed}
    origin = _read.origin_of(state)
    if not given or origin is None:
        return state
    again = _read.stored_adam(
        origin._replace(found=dataclasses.replace(origin.found, settings=origin.found.settings | given))
    )
    return again if again.step is not None or state.step is None else state


def _settings_for_a_fresh_start(contents: Contents, overrides: Mapping[str, Any], remarks: list[str]) -> dict[str, Any]:
    compiled = keras_config.Compiled.of(_json.as_object(contents.source.config.get("compile_config")).get("optimizer"))
    stored = keras_config.new_found("", compiled, "keras").settings if compiled.rule is Rule.ADAM else {}
    settings = _merged(stored, overrides)
    remarks.append(
        " ".join(["It has no Adam state for these weights, so Adam starts afresh.", *contents.findings.notes])
    )
    if "learning_rate" not in settings:
        settings["learning_rate"] = Settings().learning_rate
        remarks.append(f"No learning rate is stored or given, so it is {settings['learning_rate']}.")
    return settings


def _check_nothing_is_unknown(contents: Contents, state: StoredAdam, overrides: Mapping[str, Any]) -> None:
    path = contents.source.path
    if "learning_rate" not in state.settings and "learning_rate" not in overrides:
        raise ValueError(
            f"{path} does not tell the learning rate. {' '.join(state.unsupported)} "
            "Pass the run's as learning_rate (or lr), a number or a function of the steps taken. Nothing was changed."
        )
    has_powers = state.beta1_power is not None
    if has_powers and state.step is None and "beta2" in state.assumed and not _have_underflowed(state):
        raise ValueError(
            f"{path} does not tell the betas, and its powers do not fit {state.settings['beta1']} and "
            f"{state.settings['beta2']}. Pass the run's as beta1 and beta2. Nothing was changed."
        )


def _have_underflowed(state: StoredAdam) -> bool:
    return has_underflowed(state.beta1_power) and has_underflowed(state.beta2_power)


def _remarks_on(
    state: StoredAdam, overrides: Mapping[str, Any], reproduced: Callable[[Mapping[str, Any]], Collection[Topic]]
) -> list[str]:
    origin = _read.origin_of(state)
    assert origin is not None
    supplied = {
        *reproduced(origin.found.keras_options | dict(overrides)),
        *(topic for name in overrides for topic in _TOPICS_OF_SETTING.get(name, ())),
    }
    if "weight_decay" in overrides and not overrides["weight_decay"]:
        supplied.add(Topic.DECAY_EXCLUSIONS)
    remarks = [sentence for topic, sentence in origin.found.unsupported.items() if topic not in supplied]
    values = {name: state.settings[name] for name in state.assumed if name in state.settings and name not in overrides}
    if "step" in state.assumed and (origin.found.counter or values.keys() & {"beta1", "beta2"}):
        values["step"] = state.step
    if values:
        remarks.append(
            f"Not stored, and so assumed: {', '.join(f'{name}={value!r}' for name, value in values.items())}."
        )
    if "pairing" in state.assumed and Topic.PAIRING not in origin.found.unsupported:
        remarks.append("The moments have no names, and are assumed to follow the order of the weights.")
    return remarks


def _not_decayed(
    settings: dict[str, Any], overrides: Mapping[str, Any], found: Match, model: Model, remarks: list[str]
) -> set[str]:
    """It takes the exclusions out of the settings. They may be stored keys or names in the model."""
    given = settings.pop(_EXCLUSIONS, None)
    if given is None and settings.get("variant") == "bert" and settings.get("weight_decay") and "mask" not in overrides:
        remarks.append("As in BERT's create_optimizer, norms and biases are assumed not to decay.")
        return {link.name for link in found.links if _NOT_DECAYED_IN_BERT.search(link.key)}
    entries = {given} if isinstance(given, str) else set(given or ())
    names = {model.aliases.get(entry, entry) for entry in entries} & model.shapes.keys()
    keys = {link.key for link in found.links}
    unknown = [entry for entry in entries if entry not in keys and model.aliases.get(entry, entry) not in names]
    if unknown and _EXCLUSIONS in overrides:
        raise ValueError(
            f"{_EXCLUSIONS} has {listed(unknown)}, but takes whole names, such as {next(iter(model.shapes))!r}."
        )
    return names | {link.name for link in found.links if link.key in entries}


def is_global_step(key: str, stored: Stored) -> bool:
    return stored.is_scalar and key.removesuffix(VARIABLE_SUFFIX).rpartition("/")[2] == "global_step"


def count_of(contents: Contents, state: StoredAdam) -> int | None:
    """Once the powers have underflowed, `global_step` is the best that a TensorFlow 1 run has."""
    if state.step is None and state.beta1_power is not None and _have_underflowed(state):
        counters = [key for key, stored in contents.weights.items() if is_global_step(key, stored)]
        return contents.source.count(counters[0]) if len(counters) == 1 else None
    return state.step


def _clock(contents: Contents, state: StoredAdam, settings: Settings, remarks: list[str]) -> Clock:
    origin = _read.origin_of(state)
    assert origin is not None
    step = count_of(contents, state)
    if step != state.step and settings.has_schedule:
        remarks.append(f"The powers have underflowed, so the count is assumed to be global_step, {step}.")
    has_own_powers = bool(origin.found.powers)
    clock_alone = AdamState(m={}, v={}, step=step)
    if has_own_powers:
        clock_alone.beta1_power, clock_alone.beta2_power = state.beta1_power, state.beta2_power
    return _state.checked_clock(clock_alone, settings)


def _frozen(contents: Contents, found: Match, state: StoredAdam | None) -> set[str]:
    """What the run's optimizer had no moments for."""
    frozen = {constant.name for constant in found.constants}
    if state is None or not state.m:
        return frozen
    for name, links in table.by_name(found.links).items():
        are_trained = {link.key in state.m for link in links}
        if len(are_trained) > 1:
            problem = f"only some of {listed(link.key for link in links)} were trained, but {name!r} holds them all"
            raise owner.misfit_error(contents, [problem])
        if are_trained == {False} and links[0].role not in STATISTICS:
            frozen.add(name)
    return frozen


def verify(contents: Contents, found: Match, state: AdamState | None) -> None:
    """Read every tensor once, so that a damaged one is met before anything has changed."""
    keys = dict.fromkeys(link.key for link in found.links)
    tensors = {key: [contents.source.tensors[key]] for key in keys}
    for moments in _state.slots_of(state).values() if state else ():
        described = _stored.describe(moments)
        for key in keys.keys() & described.keys():
            tensors[key].append(described[key])
    for key, (weight, *its_moments) in tensors.items():
        if not weight.is_numeric or any(moment.shape != weight.shape for moment in its_moments):
            raise owner.misfit_error(contents, [f"{key!r} is not numeric, or its moments have another shape"])
        for tensor in (weight, *its_moments):
            for _ in tensor.chunks():
                pass
