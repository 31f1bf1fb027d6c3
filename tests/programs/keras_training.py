"""`tfadam.keras.Adam` in `fit`, on whichever backend KERAS_BACKEND names."""

import signal
import sys

import keras
import numpy as np
import pytest
from support import assert_same_outcome

from tfadam import checkpoint
from tfadam._cli.verify.drivers import run_numpy
from tfadam._cli.verify.problems import Outcome, Problem
from tfadam.keras import Adam

folder, schedules = sys.argv[1], keras.optimizers.schedules
random = np.random.default_rng(0)
x, y = random.standard_normal((16, 3), np.float32), random.standard_normal((16, 2), np.float32)


def compiled(optimizer, dtype=None, loss="mse"):
    layers = [
        keras.layers.Dense(n, kernel_initializer=keras.initializers.HeNormal(n), dtype=dtype, name=f"d{n}")
        for n in (4, 2)
    ]
    model = keras.Sequential([keras.Input((3,)), *layers], name="net")
    model.compile(optimizer, loss)
    return model


def fit(model, epochs=1, targets=y):
    model.fit(x, targets, batch_size=4, epochs=epochs, shuffle=False, verbose=0)
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    state = optimizer.export_state()
    short = lambda arrays: {"/".join(name.split("/")[-2:]): array for name, array in arrays.items()}
    state.m, state.v, state.vhat = short(state.m), short(state.v), state.vhat and short(state.vhat)
    return Outcome(short({w.path: w.numpy() for w in model.weights}), state)


# The loss is linear in the last bias, so its gradient is known, and the compiled step can be compared in bits.
ours = fit(compiled(Adam(0.01), loss=lambda targets, outputs: keras.ops.sum(outputs * targets[0], axis=-1)), 3)
gradients = [{"d2/bias": y[4 * (step % 4)]} for step in range(12)]
assert_same_outcome(ours, run_numpy(Problem({"d2/bias": np.zeros(2, "f")}, gradients, {"learning_rate": 0.01})))

for make, dtype, steps in (
    (
        lambda: Adam(
            schedules.CosineDecay(0.1, 20), weight_decay=schedules.CosineDecay(0.01, 20), clipnorm=0.5, variant="tf1"
        ),
        None,
        8,
    ),
    (lambda: Adam(variant="keras", amsgrad=True, global_clipnorm=0.5, gradient_accumulation_steps=2), None, 4),
    (lambda: keras.optimizers.LossScaleOptimizer(Adam(nesterov=True)), None, 8),
    (lambda: Adam(0.1), "bfloat16", 8),
):
    expected = fit(compiled(make(), dtype), epochs=2)
    assert expected.state.step == steps
    assert expected.state.beta1_power == pytest.approx(0.9 ** (steps + 1))
    half = fit(model := compiled(make(), dtype))
    model.save(f"{folder}/model.keras")
    assert_same_outcome(fit(keras.models.load_model(f"{folder}/model.keras")), expected)
    (stored,) = checkpoint.read(f"{folder}/model.keras").optimizers
    assert (stored.step, stored.beta2_power, len(stored.m)) == (steps // 2, half.state.beta2_power, 4)

model = compiled(keras.optimizers.LossScaleOptimizer(Adam()))
before = fit(model)
assert_same_outcome(fit(model, targets=y * np.inf), before)

if keras.backend.backend() != "tensorflow":
    with pytest.raises(ValueError, match="needs sparse gradients"):
        Adam(lazy=True)
if keras.backend.backend() == "jax":
    from jax.experimental import sparse

    gradient = np.float32([[1, 2], [0, 0], [3, 0]])
    ours, theirs = keras.Variable(np.ones((3, 2), "f")), keras.Variable(np.ones((3, 2), "f"))
    our_adam, their_adam = Adam(0.1, variant="keras", clipvalue=1.5), keras.optimizers.Adam(0.1, clipvalue=1.5)
    for scale in 1, 0.1:  # a first step does not depend on the gradient's scale
        our_adam.apply([sparse.BCOO.fromdense(gradient * scale)], [ours])
        their_adam.apply([keras.ops.array(gradient * scale)], [theirs])
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-6)
if keras.backend.backend() == "torch":
    w, seen = keras.Variable(np.ones(1 << 18, "f")), []
    optimizer, gradients = Adam(0.5, 0.0, 0.0, 0.0), [keras.ops.ones(1 << 18)]  # each step takes 0.5 off
    optimizer.apply(gradients, [w])
    signal.signal(signal.SIGALRM, lambda *_: seen.append((float(w.value[-1]), int(optimizer.iterations.value))))
    while len(seen) < 20:
        count = len(seen)
        signal.setitimer(signal.ITIMER_REAL, 0.001 + count / 7000)
        while len(seen) == count:
            optimizer.apply(gradients, [w])
    assert all(weight == 1 - steps / 2 for weight, steps in seen), "a signal's handler saw a torn step"
print("trained on", keras.backend.backend())
