"""The settings and the clock of a resumed run: the file's, under the caller's keywords, with what remains assumed."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfadam import _state
from tfadam._clock import Clock, has_underflowed
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._settings import CLIP_LIMITS, Settings, beta_pair
from tfadam._state import AdamState
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import (
    Contents,
    StoredAdam,
    Topic,
    compiled_settings,
    is_global_step,
    record_of,
    with_settings,
)

EXCLUSIONS = "exclude_from_weight_decay"
OTHER_SPELLINGS = {
    "lr": "learning_rate", "eps": "epsilon", "b1": "beta1", "b2": "beta2", "beta_1": "beta1", "beta_2": "beta2",
}  # fmt: skip


def in_our_spelling(keywords: Mapping[str, Any]) -> dict[str, Any]:
    given = {OTHER_SPELLINGS.get(name, name): value for name, value in keywords.items()}
    if len(given) < len(keywords):
        raise TypeError(f"one setting is given under two names, among {listed(keywords, most=None)}. Keep one.")
    if "betas" in given:
        if given.keys() & {"beta1", "beta2"}:
            raise TypeError("betas is given beside one of the two betas. Keep one.")
        given["beta1"], given["beta2"] = beta_pair(given.pop("betas"))
    return given


def merged(contents: Contents, state: StoredAdam | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored settings, overridden by the given ones. A new kind of clipping replaces the old."""
    stored = compiled_settings(contents.source) if state is None else dict(state.settings)
    if any(given.get(limit) is not None for limit in CLIP_LIMITS):
        stored = {name: value for name, value in stored.items() if name not in CLIP_LIMITS}
    return stored | {name: value for name, value in given.items() if name != "step"}


def checked(settings: Mapping[str, Any]) -> Settings:
    def is_tensor(value: object) -> bool:
        return hasattr(value, "shape") and not isinstance(value, (np.generic, np.ndarray))

    result = Settings.from_arguments(settings).checked(is_traced=is_tensor)
    result.check_schedules()
    return result


def with_given_betas(state: StoredAdam, given: Mapping[str, Any]) -> StoredAdam:
    """Returns the state as it reads with the caller's betas, which also tell what its powers mean."""
    betas: dict[str, float] = {
        name: float(given[name]) for name in ("beta1", "beta2") if name in given and name in state.assumed
    }
    if not betas:
        return state
    again = with_settings(state, betas)
    return again if again.step is not None or state.step is None else state


def _have_underflowed(state: StoredAdam) -> bool:
    return state.beta1_power is not None and has_underflowed(state.beta1_power) and has_underflowed(state.beta2_power)


def count_of(contents: Contents, state: StoredAdam, given: Mapping[str, Any]) -> int | None:
    """Returns the number of steps taken. Once the powers have underflowed, `global_step` is the best guess."""
    adam = record_of(state)
    if "step" in given:
        return given["step"]
    if _counts_batches(state) and adam.counter and given.get("gradient_accumulation_steps"):
        return contents.source.count(adam.counter) // given["gradient_accumulation_steps"]
    if state.step is None and _have_underflowed(state):
        counters = [key for key, stored in contents.weights.items() if is_global_step(key, stored)]
        return contents.source.count(counters[0]) if len(counters) == 1 else None
    return state.step


def _counts_batches(state: StoredAdam) -> bool:
    """Whether the counter may count batches, of which the file does not tell how many make a step."""
    adam = record_of(state)
    return bool(adam.accumulators or adam.unidentified) and "gradient_accumulation_steps" not in adam.keras_options


def needs_count(state: StoredAdam, settings: Settings) -> bool:
    uses_powers = settings.variant == "tf1" and not record_of(state).powers
    return settings.has_schedule or settings.traits.needs_step_count or uses_powers


def clock(state: StoredAdam, count: int | None, settings: Settings) -> Clock:
    clock_alone = AdamState(m={}, v={}, step=count)
    if record_of(state).powers:
        clock_alone.beta1_power, clock_alone.beta2_power = state.beta1_power, state.beta2_power
    return _state.checked_clock(clock_alone, settings)


def missing(
    contents: Contents, state: StoredAdam | None, given: Mapping[str, Any], settings: Settings
) -> Iterator[OpenPoint]:
    """Yields what the run cannot do without, and for which there is no value to assume."""
    how_to_give_the_rate = "Pass it as learning_rate (or lr), a number or a function of the steps taken."
    if state is None:
        if "learning_rate" not in given:
            yield OpenPoint(
                None,
                "The file has no Adam state for these weights. To start Adam afresh, give it a learning rate. "
                + how_to_give_the_rate,
            )
        return
    adam = record_of(state)
    if "learning_rate" not in state.settings and "learning_rate" not in given:
        cause = adam.unsupported.get(Topic.RATE, "")
        yield OpenPoint(None, " ".join(f"The learning rate is unknown. {cause} {how_to_give_the_rate}".split()))
    if adam.powers and state.step is None and "beta2" in state.assumed and not _have_underflowed(state):
        if not given.keys() >= {"beta1", "beta2", "step"}:
            yield OpenPoint(
                None,
                f"The betas are not stored, and the powers do not fit {settings.beta1} and {settings.beta2}. "
                "Pass the run's as beta1 and beta2.",
            )
    elif count_of(contents, state, given) is None and (needs_count(state, settings) or not adam.powers):
        yield OpenPoint(None, "The number of steps taken cannot be told from the file. Pass it as step.")


def assumed_count(
    contents: Contents, state: StoredAdam, given: Mapping[str, Any], settings: Settings
) -> dict[str, object]:
    """Returns the count under its keyword, if the run needs it and it is only a guess."""
    count = count_of(contents, state, given)
    if _counts_batches(state):
        is_averages = given.get("use_ema") and record_of(state).unidentified
        is_guessed = not (is_averages or given.get("gradient_accumulation_steps"))
    else:
        is_guessed = count != state.step or "step" in state.assumed
    is_open = is_guessed and count is not None and "step" not in given and needs_count(state, settings)
    return {"step": count} if is_open else {}


def assumed(contents: Contents, state: StoredAdam, given: Mapping[str, Any], settings: Settings) -> Iterator[OpenPoint]:
    """Yields the values that the file does not state and the caller has not given."""
    unsupported = record_of(state).unsupported
    values = {name: state.settings[name] for name in state.assumed if name in state.settings and name not in given}
    values |= assumed_count(contents, state, given, settings)
    if values:
        text = (
            f"The file does not state these, so they are taken to be "
            f"{', '.join(f'{name}={value!r}' for name, value in values.items())}. Pass the run's as keywords."
        )
        if "epsilon" in state.assumed:
            text += " In such a file, clipping, weight decay, regularizers and constraints leave no trace."
        yield OpenPoint(Word.ASSUMED, text)
    if Topic.DECAY in unsupported and "weight_decay" not in given:
        yield OpenPoint(Word.ASSUMED, f"{unsupported[Topic.DECAY]} It is taken to be 0. Pass weight_decay.")
    if Topic.CLIPPING in unsupported and given.keys().isdisjoint(CLIP_LIMITS):
        taken = [f"{name}={value}" for name in CLIP_LIMITS if (value := getattr(settings, name)) is not None]
        yield OpenPoint(
            Word.ASSUMED,
            f"{unsupported[Topic.CLIPPING]} It is taken to be {' and '.join(taken) or 'off'}. "
            "Pass clipvalue, clipnorm or global_clipnorm, as a number or None.",
        )
    may_exclude = Topic.DECAY_EXCLUSIONS in unsupported or (Topic.DECAY in unsupported and "weight_decay" in given)
    if may_exclude and settings.decays and given.keys().isdisjoint({EXCLUSIONS, "mask"}):
        cause = unsupported.get(Topic.DECAY_EXCLUSIONS, "The file does not record which variables did not decay.")
        taken_to_decay = "all but norms and biases, as in create_optimizer" if settings.variant == "bert" else "all"
        yield OpenPoint(
            Word.ASSUMED, f"{cause} The weights that decay are taken to be {taken_to_decay}. Pass {EXCLUSIONS}, or []."
        )
