"""`tfadam.keras.resume`."""

import keras
import numpy as np
import pytest
import tf_keras
from networks import KERAS_2, NETWORKS, cells, chain
from resuming import STOP, assert_same_losses, batches, keras_losses, keras_run, session_run
from support import ROOT, python

import tfadam

DATA = batches((4,), (4,))


@pytest.mark.parametrize("network", ["square layers", "convolutions", "recurrent", "attention", "residual"])
def test_from_keras_2_into_keras_3(network, tmp_path):
    _, make_optimizer, _ = KERAS_2
    build, _, data, _ = NETWORKS[network]
    expected = keras_run(build(tf_keras), make_optimizer(), data, tmp_path / "old.h5")
    model = build(keras)
    assert_same_losses(keras_losses(model, tfadam.keras.resume(model, tmp_path / "old.h5"), data[STOP:]), expected)


def test_tensorflow_1s_cells_into_keras_3(tmp_path):
    data = batches((3, 4), (4,))
    expected, _ = session_run(cells, data, save_to=tmp_path / "model.ckpt")
    model = chain(keras, (3, 4), keras.layers.LSTM(4, return_sequences=True), keras.layers.LSTM(4))
    assert_same_losses(
        keras_losses(model, tfadam.keras.resume(model, tmp_path, forget_bias=1.0), data[STOP:]), expected
    )


def fit_losses(model, data):
    return [model.train_on_batch(x, y, return_dict=True)["loss"] for x, y in data if not model.reset_metrics()]


@pytest.mark.parametrize(("policy", "name"), [("float32", "m.h5"), ("mixed_float16", "m.keras")])
def test_averages_accumulation_frozen_layers_and_the_loss_scale_carry_on(policy, name, tmp_path):
    def build(frozen=False):
        keras.config.set_dtype_policy(policy)
        try:
            first = keras.layers.Dense(5, "tanh", trainable=not frozen)
            return chain(keras, (4,), first, keras.layers.BatchNormalization(), keras.layers.Dense(4))
        finally:
            keras.config.set_dtype_policy("float32")

    source, model = build(frozen=True), build()
    schedule = keras.optimizers.schedules.ExponentialDecay(0.01, 5, 0.5)
    optimizer = keras.optimizers.Adam(schedule, use_ema=True, gradient_accumulation_steps=3)
    if policy == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=4.0, dynamic_growth_steps=4)
    source.compile(optimizer, "mse")
    fit_losses(source, DATA[:STOP])
    source.save(tmp_path / name)
    model.compile(tfadam.keras.resume(model, tmp_path / name), "mse")
    if policy == "mixed_float16":  # it has doubled twice in ten batches
        assert (float(model.optimizer.dynamic_scale), int(model.optimizer.step_counter)) == (16, 2)
    assert_same_losses(fit_losses(model, DATA[STOP:]), fit_losses(source, DATA[STOP:]))
    for each in model, source:
        each.optimizer.finalize_variable_values(each.trainable_variables)
    np.testing.assert_allclose(model.get_weights()[-2], source.get_weights()[-2], atol=1e-6)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_into_keras_3_on_another_backend(backend, tmp_path):
    norm = tf_keras.layers.BatchNormalization(momentum=0.9)
    source = chain(tf_keras, (4,), tf_keras.layers.Dense(4, "tanh"), norm, tf_keras.layers.Dense(4))
    expected = keras_run(source, tf_keras.optimizers.legacy.Adam(0.01, decay=0.1), DATA, tmp_path / "old.h5")
    np.savez(tmp_path / "data", x=[x for x, _ in DATA[STOP:]], y=[y for _, y in DATA[STOP:]])
    printed = python(ROOT / "tests/programs/keras_resume.py", tmp_path, KERAS_BACKEND=backend)
    assert_same_losses(list(map(float, printed.split())), expected)


def test_match_shows_what_resume_would_do_and_changes_nothing(tmp_path):
    def build(prefix, **first):
        layers = keras.layers.Dense(4, "tanh", name=f"{prefix}_a", **first), keras.layers.Dense(4, name=f"{prefix}_b")
        return chain(keras, (4,), *layers)

    keras_run(build("old", kernel_regularizer="l2"), keras.optimizers.Adam(), DATA[:1], tmp_path / "m.keras")
    model = build("new")
    before = model.get_weights()
    report = tfadam.keras.match(model, tmp_path / "m.keras")
    assert [(row.source, row.target) for row in report] == [
        (f"layers/{group}/vars/{number}", variable.path)
        for group, layer in zip(("dense", "dense_1"), model.layers)
        for number, variable in enumerate(layer.weights)
    ]
    assert {(row.layout, row.evidence) for row in report} == {("as it is", "outputs agree")}
    assert [point.split(":")[0] for point in report.open_points] == ["- regularizers"]
    assert tfadam.keras.match(model, tmp_path / "m.keras", accept="regularizers").open_points == []
    np.testing.assert_equal(model.get_weights(), before)
