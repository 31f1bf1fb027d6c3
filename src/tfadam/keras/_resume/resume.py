"""`resume` and `match`: a TensorFlow or Keras run into a Keras 3 model, in one call."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tfadam._resume import report, run
from tfadam._resume.corrections import Layouts, Names
from tfadam._resume.links import Link
from tfadam._resume.open_points import Accept
from tfadam._resume.report import Report
from tfadam._resume.run import Path, Run
from tfadam._schedules import StoredSchedule
from tfadam._state import Array
from tfadam.checkpoint._tensors import Tensors
from tfadam.keras import _optimizer
from tfadam.keras._optimizer import Adam
from tfadam.keras._resume.description import Described, describe
from tfadam.keras._schedules import OfTheStep

_KERAS_SPELLING = {"beta1": "beta_1", "beta2": "beta_2"}


def resume(
    model: keras.Model,
    path: Path,
    *,
    example: Any = None,
    expected: Any = None,
    accept: Accept = (),
    names: Names | None = None,
    layouts: Layouts | None = None,
    **settings: Any,
) -> keras.optimizers.Optimizer:
    """Load a run's weights into a built `model`, and return the optimizer to pass to `compile`.

    It is an `Adam`; for a `mixed_float16` model, inside the `LossScaleOptimizer` that `compile` would add.
    `tfadam.torch.resume` describes the arguments. Variables are named by their `path`.
    """
    described = describe(model, example, needs_whole_example=expected is not None)
    prepared = run.prepare(
        path, described.model, expected=expected, accept=accept, names=names, layouts=layouts, keywords=settings
    )
    prepared.check()
    adam = Adam(**_keywords(prepared))
    adam.exclude_from_weight_decay([described.variables[name] for name in prepared.not_decayed])
    _optimizer.allow_late_exclusions(adam)
    optimizer = adam
    if model.dtype_policy.name == "mixed_float16":
        options = prepared.record.loss_scale_options if prepared.record else {}
        optimizer = keras.optimizers.LossScaleOptimizer(adam, **options)

    with run.changing_the_model(prepared.contents):
        _assign(described.variables, report.by_name(prepared.match.links), prepared.weights, are_weights=True)
        for constant in prepared.match.constants:
            described.variables[constant.name].assign(constant.value)
        for layer in dict.fromkeys(described.layers.values()):
            if isinstance(layer, keras.layers.Normalization):  # it computes with a copy of its weights
                layer.finalize_state()
        _freeze(described, prepared.frozen)
        optimizer.build(model.trainable_variables)
        _continue_the_state(adam, described, prepared)
        if optimizer is not adam and prepared.record and len(prepared.record.loss_scale) == 2:
            optimizer.dynamic_scale.assign(prepared.weights[prepared.record.loss_scale["scale"]])
            optimizer.step_counter.assign(int(prepared.weights[prepared.record.loss_scale["good_steps"]]))
    return optimizer


def match(
    model: keras.Model,
    path: Path,
    *,
    example: Any = None,
    expected: Any = None,
    accept: Accept = (),
    names: Names | None = None,
    layouts: Layouts | None = None,
    **settings: Any,
) -> Report:
    """Return the table of source, target, layout and evidence that `resume` would follow, with its open points."""
    return run.prepare(
        path,
        describe(model, example, needs_whole_example=expected is not None).model,
        expected=expected,
        accept=accept,
        names=names,
        layouts=layouts,
        keywords=settings,
    ).report()


def _keywords(prepared: Run) -> dict[str, Any]:
    stored_options = prepared.record.keras_options if prepared.record else {}
    keywords = stored_options | {_KERAS_SPELLING.get(name, name): value for name, value in prepared.settings.items()}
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
            value = report.assembled(links[name], stored, tuple(variable.shape), are_weights)
            variable.assign(np.asarray(value, order="C"))
            del value  # before the next is read


def _freeze(described: Described, frozen: set[str]) -> None:
    """A layer is frozen as a whole where it can be, since a batch norm then also stops its statistics."""
    for name in frozen:
        layer = described.layers[name]
        if all(variable.path in frozen for variable in layer.trainable_weights):
            layer.trainable = False
        else:
            described.variables[name].trainable = False


def _continue_the_state(adam: Adam, described: Described, prepared: Run) -> None:
    averages = _optimizer.averages_of(adam)
    for name, average in averages.items():
        average.assign(described.variables[name])
    found = prepared.record
    if found is None:
        return
    links = report.by_name(prepared.match.links)
    source = prepared.contents.source

    def by_variable(keys: Mapping[str, str]) -> Tensors:
        return Tensors({variable: source.tensors[key] for variable, key in keys.items()})

    for slot, stored in prepared.moments().items():
        moments = {name: getattr(state, slot) for name, state in _optimizer.moments_of(adam).items()}
        _assign(moments, links, stored, are_weights=False)
    # The caller's options tell what the slots are that the file does not identify.
    _assign(averages, links, by_variable(prepared.contents.inventory.averages or found.unidentified), are_weights=True)
    accumulators = found.accumulators or ({} if adam.use_ema else found.unidentified)

    pending_batches = 0
    batches_per_step = adam.gradient_accumulation_steps
    if (
        batches_per_step
        and found.counter
        and batches_per_step == found.keras_options.get("gradient_accumulation_steps", batches_per_step)
        and accumulators
    ):
        pending_batches = source.count(found.counter) % batches_per_step
        _assign(_optimizer.accumulators_of(adam), links, by_variable(accumulators), are_weights=False)
    _optimizer.set_clock(adam, prepared.clock, pending_batches)
