"""The real frameworks, run live. None of tfadam's arithmetic takes part."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tfadam import AdamState
from tfadam._cli.verify.drivers import run_tensorflow, tensorflow_gradient
from tfadam._cli.verify.problems import Outcome


def oracle(problem):
    variant = problem.settings.get("variant", "tf1")
    if variant != "tf1":
        return _keras(problem, variant)
    if problem.settings.keys() & {"nesterov", "amsgrad"}:
        return _raw_op(problem)
    return run_tensorflow(problem, optimizer_class=tf.compat.v1.train.AdamOptimizer)


def _keras(problem, variant):
    names = {"beta1": "beta_1", "beta2": "beta_2"}
    settings = {names.get(key, key): value for key, value in problem.settings.items() if key != "variant"}
    schedule = settings.pop("learning_rate") if callable(settings.get("learning_rate")) else None
    excluded = list(settings.pop("exclude_from_weight_decay", ()))
    if variant == "keras-legacy":
        optimizer = tf_keras.optimizers.legacy.Adam(**settings)
    elif problem.is_sparse:
        optimizer = tf_keras.optimizers.Adam(**settings, jit_compile=False)
    else:
        optimizer = keras.optimizers.Adam(**settings)
    variables = {name: tf.Variable(w, name=name) for name, w in problem.weights.items()}
    if excluded:
        optimizer.exclude_from_weight_decay([variables[name] for name in excluded])
    if variant == "keras":
        optimizer.build(list(variables.values()))

    for count, gradients in enumerate(problem.gradients):
        if schedule:
            optimizer.learning_rate = schedule(count)
        pairs = [(tensorflow_gradient(gradients[name]), w) for name, w in variables.items()]
        optimizer.apply_gradients([(g, w) for g, w in pairs if g is not None])

    lists = {"m": "_momentums", "v": "_velocities"} | ({"vhat": "_velocity_hats"} if optimizer.amsgrad else {})
    if variant == "keras":
        slots = {slot: dict(zip(variables, getattr(optimizer, lists[slot]))) for slot in lists}
    else:
        slots = {slot: {name: optimizer.get_slot(w, slot) for name, w in variables.items()} for slot in lists}
    return Outcome(_arrays(variables), AdamState(**{slot: _arrays(slots[slot]) for slot in slots}))


def _raw_op(problem):
    settings = problem.settings
    variables = {name: tf.Variable(w) for name, w in problem.weights.items()}
    names = ("m", "v", "vhat") if settings.get("amsgrad") else ("m", "v")
    slots = {slot: {name: tf.Variable(tf.zeros_like(w)) for name, w in variables.items()} for slot in names}
    scalars = {"lr": settings["learning_rate"], "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
    scalars = {key: tf.constant(value) for key, value in scalars.items()}
    powers = {"beta1_power": scalars["beta1"], "beta2_power": scalars["beta2"]}
    for gradients in problem.gradients:
        for name, w in variables.items():
            inputs = {key: tf.cast(value, w.dtype) for key, value in (scalars | powers).items()}
            inputs |= {slot: slots[slot][name].handle for slot in slots} | {
                "var": w.handle,
                "grad": gradients[name],
            }
            if settings.get("amsgrad"):
                tf.raw_ops.ResourceApplyAdamWithAmsgrad(**inputs)
            else:
                tf.raw_ops.ResourceApplyAdam(**inputs, use_nesterov=True)
        powers = {key: power * scalars[key.removesuffix("_power")] for key, power in powers.items()}
    return Outcome(_arrays(variables), AdamState(**{slot: _arrays(slots[slot]) for slot in slots}))


def _arrays(variables):
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}
