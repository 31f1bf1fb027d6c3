"""Stored schedules, against Keras's own classes."""

import jax
import keras
import numpy as np
import oracles
import pytest
import scenarios
import tensorflow as tf
import tf_keras
import torch
from support import assert_same_outcome

import tfadam
from tfadam import checkpoint
from tfadam._cli.verify import drivers
from tfadam._cli.verify.problems import Outcome

schedules = keras.optimizers.schedules
SCHEDULES = [
    schedules.ExponentialDecay(0.01, 7, 0.9),
    schedules.ExponentialDecay(0.01, 7, 0.5, staircase=True),
    schedules.ExponentialDecay(0.01, 41, 0.5, staircase=True),  # 41 * (1 / 41) is below 1 in float32
    schedules.PiecewiseConstantDecay([3, 20], [0.1, 0.01, 0.001]),
    schedules.PiecewiseConstantDecay((3,), (0.1, 0.01)),
    schedules.PolynomialDecay(0.01, 30, 0.001, power=2),
    schedules.PolynomialDecay(0.01, 9, cycle=True),
    schedules.InverseTimeDecay(0.01, 4, 0.3),
    schedules.InverseTimeDecay(0.01, 4, 0.3, staircase=True),
    schedules.CosineDecay(0.01, 30, alpha=0.1),
    schedules.CosineDecay(0.0, 20, warmup_target=0.01, warmup_steps=8),
    schedules.CosineDecayRestarts(0.01, 5, m_mul=0.8, alpha=0.1),
    schedules.CosineDecayRestarts(0.01, 6, t_mul=1.0),
]
STEPS = range(45)


def stored(k, optimizer, path):
    model = k.Sequential([k.Input((1,)), k.layers.Dense(1)])
    model.compile(optimizer, "mse")
    optimizer.apply_gradients([(tf.ones_like(w), w) for w in model.trainable_variables])
    model.save(str(path))
    (state,) = checkpoint.read(path).optimizers
    return state


@pytest.mark.parametrize("original", SCHEDULES, ids=lambda schedule: type(schedule).__name__)
def test_each_of_keras_schedules_in_every_framework(original, tmp_path):
    state = stored(keras, keras.optimizers.Adam(original), tmp_path / "m.keras")
    schedule = state.settings["learning_rate"]
    in_tensorflow = tf.function(schedule, jit_compile=True, autograph=False)
    evaluations = [
        schedule,
        jax.jit(schedule),
        lambda step: in_tensorflow(tf.constant(step)),
        lambda step: schedule(torch.tensor(step)),
    ]
    expected = [float(original(step)) for step in STEPS]
    for evaluate in evaluations:
        np.testing.assert_allclose([float(evaluate(step)) for step in STEPS], expected, rtol=5e-7, atol=1e-9)
    assert state.unsupported == ()


def test_the_legacy_decay_over_a_schedule_continues_in_every_front_end(tmp_path):
    make = lambda: tf_keras.optimizers.legacy.Adam(
        tf_keras.optimizers.schedules.InverseTimeDecay(0.1, 2, 0.5), decay=0.25
    )
    problem = scenarios.problem(steps=6, tiny=False, **stored(tf_keras, make(), tmp_path / "m.h5").settings)

    def in_tensorflow(optimizer):
        variables = {name: tf.Variable(w) for name, w in problem.weights.items()}

        @tf.function
        def step(gradients):
            optimizer.apply_gradients([(gradients[name], w) for name, w in variables.items()])

        for gradients in problem.gradients:
            step({name: tf.constant(g) for name, g in gradients.items()})
        return Outcome({name: np.asarray(w) for name, w in variables.items()}, tfadam.AdamState({}, {}))

    expected, schedule = in_tensorflow(make()), problem.settings["learning_rate"]
    for run in drivers.run_numpy, drivers.run_torch, drivers.run_jax:
        assert_same_outcome(run(problem), expected, tolerance=2)
    by_tensorflow_1 = oracles.oracle(scenarios.problem(steps=6, tiny=False, learning_rate=schedule))
    in_the_class = in_tensorflow(tfadam.tensorflow.AdamOptimizer(schedule))  # which has no other variant
    assert_same_outcome(in_the_class, by_tensorflow_1._replace(state=in_the_class.state), tolerance=2)
    in_keras = tfadam.keras.Adam(schedule, variant="keras-legacy")
    assert (
        stored(keras, tfadam.keras.Adam.from_config(in_keras.get_config()), tmp_path / "m.keras").settings[
            "learning_rate"
        ]
        == schedule
    )
    assert_same_outcome(in_tensorflow(in_keras), expected, tolerance=2)


class Custom(schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1

    def get_config(self):
        return {}


class WithOptions(keras.optimizers.Adam):
    def get_config(self):
        return super().get_config() | {"trust": 0.5}


@pytest.mark.parametrize(
    ("make", "word"),
    [
        (lambda: keras.optimizers.Adam(Custom()), "custom schedule 'Custom'"),
        (lambda: keras.optimizers.Adam(use_ema=True), "moving averages"),
        (lambda: keras.optimizers.Adam(gradient_accumulation_steps=2), "accumulated"),
        (keras.optimizers.AdamW, "excluded from weight decay"),
        (WithOptions, "trust=0.5"),
    ],
)
def test_what_the_settings_do_not_reproduce_is_listed(make, word, tmp_path, command):
    assert word in " ".join(stored(keras, make(), tmp_path / "m.keras").unsupported)
    assert word in command("inspect", tmp_path / "m.keras")
