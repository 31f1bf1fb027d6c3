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


def run_tensorflow(problem: Problem, mode: str = "eager", optimizer_class: Any = None, device: str = "CPU") -> Outcome:
    """`mode` is "eager", "function" or "jit_compile"."""
    import tensorflow as tf

    from tfadam.tensorflow import AdamOptimizer

    settings = dict(problem.settings)
    known = {"learning_rate", "beta1", "beta2", "epsilon", "lazy", "nesterov", "weight_decay"}
    if settings.pop("variant", "tf1") != "tf1" or settings.keys() - known:
        raise UnsupportedError
    with tf.device(device):
        schedules = {name: value for name, value in settings.items() if callable(value)}
        scheduled = {name: tf.Variable(schedule(0)) for name, schedule in schedules.items()}
        optimizer = (optimizer_class or AdamOptimizer)(**settings | scheduled)
        variables = {name: tf.Variable(w) for name, w in problem.weights.items()}

        def step(gradients: dict[str, Any]) -> None:
            optimizer.apply_gradients([(gradients[name], variable) for name, variable in variables.items()])

        run = step if mode == "eager" else tf.function(step, jit_compile=mode == "jit_compile", autograph=False)
        for count, gradients in enumerate(problem.gradients):
            for name, schedule in schedules.items():
                scheduled[name].assign(schedule(count))
            run({name: tensorflow_gradient(g) for name, g in gradients.items()})

    m, v = ({name: optimizer.get_slot(w, slot).numpy() for name, w in variables.items()} for slot in "mv")
    beta1_power, beta2_power = (power.numpy() for power in optimizer._get_beta_accumulators())
    return Outcome({name: w.numpy() for name, w in variables.items()}, AdamState(m, v, beta1_power, beta2_power))


def tensorflow_gradient(gradient: Any) -> Any:
    import tensorflow as tf

    if isinstance(gradient, IndexedSlices):
        return tf.IndexedSlices(tf.constant(gradient.values), tf.constant(gradient.indices))
    return None if gradient is None else tf.constant(gradient)


def run_torch(problem: Problem, device: str = "cpu", **options: Any) -> Outcome:
    import torch

    from tfadam.torch import Adam, _tensors

    if device == "mps" and (problem.is_sparse or problem.is_wide):
        raise UnsupportedError

    def tensor(array: Any) -> Any:
        return _tensors.from_array(np.array(array)).to(device)

    def gradient(g: Any, shape: Any) -> Any:
        if isinstance(g, IndexedSlices):
            return torch.sparse_coo_tensor(tensor(g.indices)[None], tensor(g.values), shape, check_invariants=True)
        return None if g is None else tensor(g)

    settings = renamed(problem.settings, learning_rate="lr", epsilon="eps")
    betas = settings.pop("beta1", 0.9), settings.pop("beta2", 0.999)
    excluded = settings.pop("exclude_from_weight_decay", ())
    params = {name: tensor(w) for name, w in problem.weights.items()}
    groups: list[dict[str, Any]] = [{"params": [item for item in params.items() if item[0] not in excluded]}]
    if excluded:
        groups.append({"params": [(name, params[name]) for name in excluded], "weight_decay": 0.0})
    optimizer = Adam(groups, betas=betas, **settings, **options)
    if problem.state is not None:
        optimizer.import_state(problem.state)
    for gradients in problem.gradients:
        for name, param in params.items():
            param.grad = gradient(gradients[name], param.shape)
        optimizer.step()
    return Outcome({name: _tensors.as_array(w.cpu()) for name, w in params.items()}, optimizer.export_state())


def renamed(settings: dict[str, Any], **names: str) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in settings.items()}


def run_jax(problem: Problem, mode: str = "jit", device: Any = None) -> Outcome:
    """`mode` is "jit" or "scan"."""
    import jax
    import optax

    from tfadam.jax import adam

    settings = renamed(problem.settings, beta1="b1", beta2="b2", epsilon="eps")
    if problem.is_sparse or settings.pop("lazy", False):
        raise UnsupportedError
    excluded = settings.pop("exclude_from_weight_decay", ())
    with jax.enable_x64(problem.is_wide), jax.default_device(device or jax.devices("cpu")[0]):
        params = jax.tree.map(jax.numpy.asarray, dict(problem.weights))
        optimizer = adam(
            settings.pop("learning_rate", 0.001), **settings, mask={name: name not in excluded for name in params}
        )

        def step(carried: Any, gradients: Any) -> tuple[Any, None]:
            updates, state = optimizer.update(gradients, carried[1], carried[0])
            return (optax.apply_updates(carried[0], updates), state), None

        state = optimizer.init(params) if problem.state is None else optimizer.import_state(problem.state, params)
        carried, compiled = (params, state), jax.jit(step)
        if mode == "scan":
            carried, _ = jax.lax.scan(step, carried, jax.tree.map(lambda *g: np.stack(g), *problem.gradients))
        for gradients in problem.gradients if mode == "jit" else ():
            carried, _ = compiled(carried, gradients)
    return Outcome(jax.tree.map(np.array, carried[0]), optimizer.export_state(carried[1]))


def run_keras(problem: Problem) -> Outcome:
    import keras

    from tfadam.keras import Adam

    backend, settings = keras.backend.backend(), renamed(problem.settings, beta1="beta_1", beta2="beta_2")
    if backend != "tensorflow" and (
        problem.is_sparse or settings.get("lazy") or (problem.is_wide and backend == "jax")
    ):
        raise UnsupportedError
    excluded = settings.pop("exclude_from_weight_decay", ())
    schedule = settings.pop("learning_rate") if callable(settings.get("learning_rate")) else None
    with keras.device("cpu:0"):
        variables = {
            name: keras.Variable(np.array(w), dtype=w.dtype.name, name=name) for name, w in problem.weights.items()
        }
        optimizer = Adam(**settings)
        optimizer.exclude_from_weight_decay([variables[name] for name in excluded])
        optimizer.build(list(variables.values()))
        if problem.state is not None:
            optimizer.import_state(problem.state)

        def step(gradients: list[Any]) -> None:
            optimizer.apply(gradients, list(variables.values()))

        def tensor(g: Any) -> Any:
            if backend == "tensorflow":
                return tensorflow_gradient(g)
            return None if g is None else keras.ops.convert_to_tensor(np.array(g), g.dtype.name)

        if backend == "tensorflow":
            import tensorflow as tf

            step = tf.function(step, autograph=False)
        for count, gradients in enumerate(problem.gradients):
            if schedule:
                optimizer.learning_rate = schedule(count)
            step([tensor(gradients[name]) for name in variables])
    return Outcome({name: w.numpy() for name, w in variables.items()}, optimizer.export_state())
