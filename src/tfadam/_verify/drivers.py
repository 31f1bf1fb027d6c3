"""One function for each front end: it runs a problem through the public interface."""

from typing import Any

import numpy as np

from tfadam._numpy import Adam, IndexedSlices
from tfadam._state import AdamState
from tfadam._verify.problems import Outcome, Problem


class UnsupportedError(Exception):
    """The problem has no meaning in this front end."""


def run_numpy(problem: Problem) -> Outcome:
    weights = {name: np.array(w) for name, w in problem.weights.items()}
    optimizer = Adam(weights, **problem.settings)
    if problem.state is not None:
        optimizer.import_state(problem.state)
    for gradients in problem.gradients:
        optimizer.step(gradients)
    return Outcome(weights, optimizer.export_state())


def run_tensorflow(problem: Problem, mode: str = "eager", optimizer_class: Any = None) -> Outcome:
    """`mode` is "eager", "function" or "jit_compile"."""
    import tensorflow as tf

    from tfadam.tensorflow import AdamOptimizer

    settings = dict(problem.settings)
    known = {"learning_rate", "beta1", "beta2", "epsilon", "lazy", "nesterov", "weight_decay"}
    if settings.pop("variant", "tf1") != "tf1" or settings.keys() - known:
        raise UnsupportedError
    with tf.device("CPU"):
        schedules = {name: value for name, value in settings.items() if callable(value)}
        scheduled = {name: tf.Variable(schedule(0)) for name, schedule in schedules.items()}
        optimizer = (optimizer_class or AdamOptimizer)(**settings | scheduled)
        variables = {name: tf.Variable(w) for name, w in problem.weights.items()}

        def step(gradients: dict[str, Any]) -> None:
            optimizer.apply_gradients([(gradients[name], variable) for name, variable in variables.items()])

        run = (
            step if mode == "eager" else tf.function(step, jit_compile=mode == "jit_compile", autograph=False)
        )
        for count, gradients in enumerate(problem.gradients):
            for name, schedule in schedules.items():
                scheduled[name].assign(schedule(count))
            run({name: tensorflow_gradient(g) for name, g in gradients.items()})

    m, v = ({name: optimizer.get_slot(w, slot).numpy() for name, w in variables.items()} for slot in "mv")
    beta1_power, beta2_power = (power.numpy() for power in optimizer._get_beta_accumulators())
    return Outcome(
        {name: w.numpy() for name, w in variables.items()}, AdamState(m, v, beta1_power, beta2_power)
    )


def tensorflow_gradient(gradient: Any) -> Any:
    import tensorflow as tf

    if isinstance(gradient, IndexedSlices):
        return tf.IndexedSlices(tf.constant(gradient.values), tf.constant(gradient.indices))
    return None if gradient is None else tf.constant(gradient)
