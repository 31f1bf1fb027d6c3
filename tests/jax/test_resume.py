"""`tfadam.jax.resume`."""

import flax.linen as linen
import jax
import keras
import numpy as np
import pytest
from flax import nnx
from networks import chain
from resuming import STOP, assert_same_losses, batches, jax_losses, keras_run

import tfadam

DATA = batches((4,), (4,))


class InFlax(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(4, (2,), padding="VALID", use_bias=False)(linen.Embed(7, 4)(x))
        x = linen.BatchNorm(use_running_average=False, epsilon=1e-3)(x)
        x = linen.LayerNorm(epsilon=1e-3)(x + linen.MultiHeadDotProductAttention(2)(x))
        x = linen.RNN(linen.OptimizedLSTMCell(4))(x)
        x = linen.tanh(linen.Dense(4)(x[:, -1]))
        return linen.Dense(4)(x)


def in_keras():
    layers, inputs = keras.layers, keras.Input((4,), dtype="int64")
    x = layers.BatchNormalization()(layers.Conv1D(4, 2, use_bias=False)(layers.Embedding(7, 4)(inputs)))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x))
    return keras.Model(inputs, layers.Dense(4)(layers.Dense(4, "tanh")(layers.LSTM(4)(x))))


def test_into_flax(tmp_path):
    data = batches((4,), (4,), vocabulary=7)
    optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.01, 30), 0.1, epsilon=1e-4)
    expected = keras_run(in_keras(), optimizer, data, tmp_path / "m.keras")
    shapes = jax.eval_shape(InFlax().init, jax.random.key(0), data[0][0])
    variables = jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype)), shapes)
    predict = lambda variables, x: InFlax().apply(variables, x, mutable="batch_stats")[0]
    with pytest.raises(ValueError, match="- order: "):  # nothing proves which of two square layers runs first
        tfadam.jax.resume(variables, tmp_path / "m.keras")
    resumed = tfadam.jax.resume(variables, tmp_path / "m.keras", accept=["order", "unchecked", "assumed", "gradients"])
    assert_same_losses(jax_losses(predict, *resumed, data[STOP:]), expected)


def test_into_nnx_with_a_frozen_layer(tmp_path):
    source = chain(keras, (4,), keras.layers.Dense(4, "tanh", trainable=False), keras.layers.Dense(4))
    expected = keras_run(source, keras.optimizers.Adam(0.01), DATA, tmp_path / "m.h5")
    rngs = nnx.Rngs(0)
    graph, params = nnx.split(nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.tanh, nnx.Linear(4, 4, rngs=rngs)))
    predict = lambda params, x: nnx.merge(graph, params)(x)
    assert_same_losses(
        jax_losses(predict, *tfadam.jax.resume(params, tmp_path / "m.h5", accept=["order", "unchecked"]), DATA[STOP:]),
        expected,
    )


def test_flaxs_gru_is_refused(tmp_path):
    chain(keras, (3, 4), keras.layers.GRU(4)).save(tmp_path / "m.keras")
    variables = linen.RNN(linen.GRUCell(4)).init(jax.random.key(0), np.ones((1, 3, 4), "f"))
    with pytest.raises(ValueError, match="half as fast"):
        tfadam.jax.resume(variables, tmp_path / "m.keras")


def test_match_shows_the_evidence_and_does_not_raise_for_an_open_point(tmp_path):
    source = chain(keras, (4,), keras.layers.Dense(4, "tanh", use_bias=False), keras.layers.Dense(4, use_bias=False))
    keras_run(source, keras.optimizers.Adam(), DATA[:1], tmp_path / "m.keras")
    params = {name: {"kernel": np.zeros((4, 4), "f")} for name in ("Dense_0", "Dense_1")}
    apply = lambda params, x: jax.numpy.tanh(x @ params["Dense_1"]["kernel"]) @ params["Dense_0"]["kernel"]

    report = tfadam.jax.match(params, tmp_path / "m.keras", apply=apply)
    assert {row.target: (row.source, row.evidence) for row in report} == {
        "Dense_1/kernel": ("layers/dense/vars/0", "outputs agree"),
        "Dense_0/kernel": ("layers/dense_1/vars/0", "outputs agree"),
    }
    assert report.open_points == []
    unchecked = tfadam.jax.match(params, tmp_path / "m.keras")
    assert {row.evidence for row in unchecked} == {"the order; unchecked"}
    assert [point.split(":")[0] for point in unchecked.open_points] == ["- order", "- unchecked"]
