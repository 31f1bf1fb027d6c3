"""`resume`, `match` and `load_weights`: a TensorFlow or Keras run into a Keras 3 model, in one call."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tfadam._resume import (
    Accept,
    KerasExtras,
    Layouts,
    Names,
    Report,
    Run,
    RunPath,
    Transfer,
    prepare_run,
    prepare_weights,
)
from tfadam._resume.port import Link, assembled
from tfadam._schedules import StoredSchedule
from tfadam._state import Array
from tfadam.keras import _optimizer
from tfadam.keras._optimizer import Adam
from tfadam.keras._resume.description import Described, describe
from tfadam.keras._schedules import OfTheStep

_KERAS_SPELLING = {"beta1": "beta_1", "beta2": "beta_2"}


def resume(
    model: keras.Model,
    path: RunPath,
    *,
    example: Any = None,
    expected: Any = None,
    accept: Accept = (),
    names: Names | None = None,
    layouts: Layouts | None = None,
    **settings: Any,
) -> keras.optimizers.Optimizer:
    """Loads a run's weights into a built `model`, and returns the optimizer to pass to `compile`.

    It is an `Adam`; for a `mixed_float16` model, inside the `LossScaleOptimizer` that `compile` would add.
    `tfadam.torch.resume` describes the arguments. Variables are named by their `path`.

    >>> from keras.layers import Conv2D, Dense, Flatten
    >>> model = keras.Sequential([keras.Input((8, 8, 1)), Conv2D(4, 3, activation="relu"), Flatten(), Dense(3)])
    >>> model.compile(resume(model, "examples/run/model.h5"), "mse")
    >>> int(model.optimizer.iterations)
    10
    """
    described = describe(model, example, needs_whole_example=expected is not None)
    prepared = prepare_run(
        path, described.port, expected=expected, accept=accept, names=names, layouts=layouts, keywords=settings
    )
    prepared.check()
    extras = prepared.keras_extras()
    adam = Adam(**_keywords(prepared, extras))
    adam.exclude_from_weight_decay([described.variables[name] for name in prepared.not_decayed])
    _optimizer.allow_late_exclusions(adam)
    optimizer = adam
    if model.dtype_policy.name == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(adam, **extras.loss_scale_options)

    with prepared.changing_the_model():
        _fill(described, prepared)
        _freeze(described, prepared.frozen)
        optimizer.build(model.trainable_variables)
        _continue_the_state(adam, described, prepared, extras)
        if optimizer is not adam and len(extras.loss_scale) == 2:
            optimizer.dynamic_scale.assign(extras.loss_scale["scale"])
            optimizer.step_counter.assign(int(extras.loss_scale["good_steps"]))
    return optimizer


def match(
    model: keras.Model,
    path: RunPath,
    *,
    example: Any = None,
    expected: Any = None,
    accept: Accept = (),
    names: Names | None = None,
    layouts: Layouts | None = None,
    **settings: Any,
) -> Report:
    """Returns the table that `resume` would follow, as `tfadam.torch.match` does.

    >>> from keras.layers import Conv2D, Dense, Flatten
    >>> model = keras.Sequential([keras.Input((8, 8, 1)), Conv2D(4, 3, activation="relu"), Flatten(), Dense(3)])
    >>> {row.evidence for row in match(model, "examples/run/model.h5")}
    {'outputs agree'}
    """
    return prepare_run(
        path,
        describe(model, example, needs_whole_example=expected is not None).port,
        expected=expected,
        accept=accept,
        names=names,
        layouts=layouts,
        keywords=settings,
    ).report()


def load_weights(
    model: keras.Model,
    path: RunPath,
    *,
    example: Any = None,
    expected: Any = None,
    accept: Accept = (),
    names: Names | None = None,
    layouts: Layouts | None = None,
) -> keras.Model:
    """Fills a built `model` with a file's weights, and returns it, as `tfadam.torch.load_weights` does.

    >>> from keras.layers import Conv2D, Dense, Flatten
    >>> model = keras.Sequential([keras.Input((8, 8, 1)), Conv2D(4, 3, activation="relu"), Flatten(), Dense(3)])
    >>> load_weights(model, "examples/run/model.ckpt") is model
    True
    """
    described = describe(model, example, needs_whole_example=expected is not None)
    transfer = prepare_weights(path, described.port, expected=expected, accept=accept, names=names, layouts=layouts)
    transfer.check()
    with transfer.changing_the_model():
        _fill(described, transfer)
    return model


def _fill(described: Described, transfer: Transfer) -> None:
    _assign(described.variables, transfer.links(), transfer.weights, are_weights=True)
    for fixed in transfer.pairing.fixed:
        described.variables[fixed.name].assign(fixed.value)
    for layer in dict.fromkeys(described.layers.values()):
        if isinstance(layer, keras.layers.Normalization):  # it computes with a copy of its weights
            layer.finalize_state()


def _keywords(prepared: Run, extras: KerasExtras) -> dict[str, Any]:
    keywords = extras.options | {_KERAS_SPELLING.get(name, name): value for name, value in prepared.settings.items()}
    rate = keywords["learning_rate"]
    if callable(rate) and not isinstance(rate, (StoredSchedule, keras.optimizers.schedules.LearningRateSchedule)):
        keywords["learning_rate"] = OfTheStep(rate, keywords.get("gradient_accumulation_steps"))
    return keywords


def _assign(
    variables: Mapping[str, keras.Variable],
    links: Mapping[str, Sequence[Link]],
    stored: Mapping[str, Array],
    are_weights: bool,
) -> None:
    for name, variable in variables.items():
        if name in links and all(link.key in stored for link in links[name]):
            value = assembled(links[name], stored.__getitem__, tuple(variable.shape), are_weights)
            variable.assign(np.asarray(value, order="C"))
            del value  # before the next is read


def _freeze(described: Described, frozen: set[str]) -> None:
    """Stops these variables from training.

    A layer is frozen as a whole where it can be, since a batch norm then also stops its statistics.
    """
    for name in frozen:
        layer = described.layers[name]
        if all(variable.path in frozen for variable in layer.trainable_weights):
            layer.trainable = False
        else:
            described.variables[name].trainable = False


def _continue_the_state(adam: Adam, described: Described, prepared: Run, extras: KerasExtras) -> None:
    averages = _optimizer.averages_of(adam)
    for name, average in averages.items():
        average.assign(described.variables[name])
    if prepared.state is None:
        return

    links = prepared.links()
    for slot, stored in prepared.moments().items():
        moments = {name: getattr(state, slot) for name, state in _optimizer.moments_of(adam).items()}
        _assign(moments, links, stored, are_weights=False)
    _assign(averages, links, extras.averages or extras.unidentified, are_weights=True)

    accumulators = extras.accumulators or ({} if adam.use_ema else extras.unidentified)
    batches_per_step = adam.gradient_accumulation_steps
    is_as_stored = batches_per_step == extras.options.get("gradient_accumulation_steps", batches_per_step)
    pending_batches = 0
    if batches_per_step and is_as_stored and accumulators and extras.batches is not None:
        pending_batches = extras.batches % batches_per_step
        _assign(_optimizer.accumulators_of(adam), links, accumulators, are_weights=False)
    _optimizer.set_clock(adam, prepared.clock, pending_batches)
