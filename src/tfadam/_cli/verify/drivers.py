"""One function for each front end: it runs a problem through the public interface."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tfadam._cli.verify.problems import Outcome, Problem
from tfadam._numpy import Adam, IndexedSlices
from tfadam._state import AdamState, Array, Shape

if TYPE_CHECKING:
    import jax
    import tensorflow as tf
    import torch

    from tfadam.jax._state import Tree

_SETTINGS_OF_THE_TENSORFLOW_CLASS = {"learning_rate", "beta1", "beta2", "epsilon", "lazy", "nesterov", "weight_decay"}


class UnsupportedError(Exception):
    """The problem has no meaning in this front end."""


def _renamed(settings: Mapping[str, Any], **new_names: str) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in settings.items()}


def run_numpy(problem: Problem) -> Outcome:
    weights = {name: np.array(w) for name, w in problem.weights.items()}
    optimizer = Adam(weights, **problem.keywords())
    if problem.state is not None:
        optimizer.import_state(problem.state)
    for gradients in problem.gradients:
        optimizer.step(gradients)
    return Outcome(weights, optimizer.export_state())


def run_tensorflow(
    problem: Problem,
    mode: Literal["eager", "function", "jit_compile"] = "eager",
    optimizer_class: type | None = None,
    device: str = "CPU",
    **options: object,
) -> Outcome:
    import tensorflow as tf

    from tfadam.tensorflow import AdamOptimizer

    settings = dict(problem.settings)
    if settings.pop("variant", "tf1") != "tf1" or not settings.keys() <= _SETTINGS_OF_THE_TENSORFLOW_CLASS:
        raise UnsupportedError
    with tf.device(device):
        schedules = {name: value for name, value in settings.items() if callable(value)}
        scheduled = {name: tf.Variable(schedule(0)) for name, schedule in schedules.items()}
        optimizer = (optimizer_class or AdamOptimizer)(**(settings | scheduled | options))
        variables = {name: tf.Variable(w) for name, w in problem.weights.items()}

        def step(gradients: dict[str, tf.Tensor]) -> None:
            optimizer.apply_gradients([(gradients[name], variable) for name, variable in variables.items()])

        run = step if mode == "eager" else tf.function(step, jit_compile=mode == "jit_compile", autograph=False)
        for count, gradients in enumerate(problem.gradients):
            for name, schedule in schedules.items():
                scheduled[name].assign(schedule(count))
            run({name: tensorflow_gradient(g) for name, g in gradients.items()})

    beta1_power, beta2_power = optimizer._get_beta_accumulators()
    state = AdamState(
        m={name: optimizer.get_slot(w, "m").numpy() for name, w in variables.items()},
        v={name: optimizer.get_slot(w, "v").numpy() for name, w in variables.items()},
        beta1_power=beta1_power.numpy(),
        beta2_power=beta2_power.numpy(),
    )
    return Outcome({name: w.numpy() for name, w in variables.items()}, state)


def tensorflow_gradient(gradient: Array | IndexedSlices | None) -> "tf.Tensor | tf.IndexedSlices | None":
    import tensorflow as tf

    if isinstance(gradient, IndexedSlices):
        return tf.IndexedSlices(tf.constant(gradient.values), tf.constant(gradient.indices))
    return None if gradient is None else tf.constant(gradient)


def run_torch(problem: Problem, device: str = "cpu", **options: Any) -> Outcome:
    from tfadam._backends.torch import tensors
    from tfadam.torch import Adam

    if device == "mps" and (problem.is_sparse or problem.is_float64):
        raise UnsupportedError
    settings = _renamed(problem.keywords(), learning_rate="lr", epsilon="eps")
    settings["betas"] = (settings.pop("beta1", 0.9), settings.pop("beta2", 0.999))
    excluded = settings.pop("exclude_from_weight_decay", ())
    params = {name: _torch_tensor(w, device) for name, w in problem.weights.items()}
    groups: list[dict[str, object]] = [{"params": [(name, w) for name, w in params.items() if name not in excluded]}]
    if excluded:
        groups.append({"params": [(name, params[name]) for name in excluded], "weight_decay": 0.0})
    optimizer = Adam(groups, **settings, **options)
    if problem.state is not None:
        optimizer.import_state(problem.state)
    for gradients in problem.gradients:
        for name, param in params.items():
            param.grad = _torch_gradient(gradients[name], tuple(param.shape), device)
        optimizer.step()
    return Outcome({name: tensors.whole_array(w) for name, w in params.items()}, optimizer.export_state())


def _torch_tensor(array: object, device: str) -> "torch.Tensor":
    from tfadam._backends.torch import tensors

    return tensors.from_array(np.array(array)).to(device)


def _torch_gradient(gradient: Array | IndexedSlices | None, shape: Shape, device: str) -> "torch.Tensor | None":
    import torch

    if isinstance(gradient, IndexedSlices):
        indices = _torch_tensor(gradient.indices, device).unsqueeze(0)
        return torch.sparse_coo_tensor(indices, _torch_tensor(gradient.values, device), shape, check_invariants=True)
    return None if gradient is None else _torch_tensor(gradient, device)


def run_jax(problem: Problem, mode: Literal["jit", "scan"] = "jit", device: "jax.Device | None" = None) -> Outcome:
    import jax
    import optax

    from tfadam.jax import adam

    settings = _renamed(problem.keywords(), beta1="b1", beta2="b2", epsilon="eps")
    settings.setdefault("learning_rate", 0.001)
    if problem.is_sparse or settings.pop("lazy", False):
        raise UnsupportedError
    excluded = settings.pop("exclude_from_weight_decay", ())
    with jax.enable_x64(problem.is_float64), jax.default_device(device or jax.devices("cpu")[0]):
        params = jax.tree.map(jax.numpy.asarray, dict(problem.weights))
        optimizer = adam(**settings, mask={name: name not in excluded for name in params})
        state: Tree = optimizer.init(params) if problem.state is None else optimizer.import_state(problem.state, params)

        @jax.jit
        def step(params: "Tree", state: "Tree", gradients: "Tree") -> tuple["Tree", "Tree"]:
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state

        if mode == "scan":
            stacked = jax.tree.map(lambda *steps: np.stack(steps), *problem.gradients)
            (params, state), _ = jax.lax.scan(lambda carried, g: (step(*carried, g), None), (params, state), stacked)
        else:
            for gradients in problem.gradients:
                params, state = step(params, state, gradients)
    return Outcome(jax.tree.map(np.array, params), optimizer.export_state(state))


def run_keras(problem: Problem) -> Outcome:
    import keras

    from tfadam.keras import Adam

    backend = keras.backend.backend()
    settings = _renamed(problem.keywords(), beta1="beta_1", beta2="beta_2")
    needs_sparse_gradients = problem.is_sparse or settings.get("lazy")
    if (needs_sparse_gradients and backend != "tensorflow") or (problem.is_float64 and backend == "jax"):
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

        def step(gradients: list[object]) -> None:
            optimizer.apply(gradients, list(variables.values()))

        if backend == "tensorflow":
            import tensorflow as tf

            step = tf.function(step, autograph=False)
        as_tensor = tensorflow_gradient if backend == "tensorflow" else _keras_gradient
        for count, gradients in enumerate(problem.gradients):
            if schedule:
                optimizer.learning_rate = schedule(count)
            step([as_tensor(gradients[name]) for name in variables])
    return Outcome({name: w.numpy() for name, w in variables.items()}, optimizer.export_state())


def _keras_gradient(gradient: Array | IndexedSlices | None) -> object:
    import keras

    if gradient is None:
        return None
    array = np.array(gradient)
    return keras.ops.convert_to_tensor(array, array.dtype.name)
