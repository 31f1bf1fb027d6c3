"""`tfadam.keras.resume` and `tfadam.jax.resume`, and BERT into transformers."""

import flax.linen as linen
import jax
import keras
import numpy as np
import pytest
import tf_keras
from flax import nnx
from networks import KERAS_2, NETWORKS, cells, chain
from resuming import STOP, assert_same_losses, batches, jax_losses, keras_losses, keras_run, session_run, torch_losses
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
    source.compile(keras.optimizers.Adam(schedule, use_ema=True, gradient_accumulation_steps=3), "mse")
    fit_losses(source, DATA[:STOP])
    source.save(tmp_path / name)
    model.compile(tfadam.keras.resume(model, tmp_path / name), "mse")
    assert_same_losses(fit_losses(model, DATA[STOP:]), fit_losses(source, DATA[STOP:]))
    for each in model, source:
        each.optimizer.finalize_variable_values(each.trainable_variables)
    np.testing.assert_allclose(model.get_weights()[-2], source.get_weights()[-2], atol=1e-6)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_into_keras_3_on_another_backend(backend, tmp_path):
    source = chain(tf_keras, (4,), tf_keras.layers.Dense(4, "tanh"), tf_keras.layers.Dense(4))
    expected = keras_run(source, tf_keras.optimizers.legacy.Adam(0.01, decay=0.1), DATA, tmp_path / "old.h5")
    np.savez(tmp_path / "data", x=[x for x, _ in DATA[STOP:]], y=[y for _, y in DATA[STOP:]])
    printed = python(ROOT / "tests/programs/keras_resume.py", tmp_path, KERAS_BACKEND=backend)
    assert_same_losses(list(map(float, printed.split())), expected)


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
    resumed = tfadam.jax.resume(variables, tmp_path / "m.keras", accept=["order", "assumed"])
    assert_same_losses(jax_losses(predict, *resumed, data[STOP:]), expected)


def test_into_nnx_with_a_frozen_layer(tmp_path):
    source = chain(keras, (4,), keras.layers.Dense(4, "tanh", trainable=False), keras.layers.Dense(4))
    expected = keras_run(source, keras.optimizers.Adam(0.01), DATA, tmp_path / "m.h5")
    rngs = nnx.Rngs(0)
    graph, params = nnx.split(nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.tanh, nnx.Linear(4, 4, rngs=rngs)))
    predict = lambda params, x: nnx.merge(graph, params)(x)
    assert_same_losses(
        jax_losses(predict, *tfadam.jax.resume(params, tmp_path / "m.h5", accept="order"), DATA[STOP:]), expected
    )


def test_flaxs_gru_is_refused(tmp_path):
    chain(keras, (3, 4), keras.layers.GRU(4)).save(tmp_path / "m.keras")
    variables = linen.RNN(linen.GRUCell(4)).init(jax.random.key(0), np.ones((1, 3, 4), "f"))
    with pytest.raises(ValueError, match="half as fast"):
        tfadam.jax.resume(variables, tmp_path / "m.keras")


def test_bert_from_its_own_names_into_transformers():
    """`scripts/record_bert.py` made the run, with BERT's own model and optimizer."""
    import transformers

    folder = ROOT / "tests/fixtures/bert"
    recorded = np.load(folder / "run.npz")
    config = transformers.BertConfig(
        vocab_size=11,
        hidden_size=4,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=4,
        max_position_embeddings=5,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        hidden_act="gelu_new",
        pad_token_id=None,
        num_labels=4,
    )
    model = transformers.BertForSequenceClassification(config)
    rate = lambda step: 0.01 * (step / 12 if step < 12 else 1 - step / 30)
    optimizer = tfadam.torch.resume(
        model, folder / "model.ckpt", lr=rate, weight_decay=0.01, global_clipnorm=1.0, accept="assumed"
    )
    losses = torch_losses(lambda x: model(x).logits, optimizer, list(zip(recorded["words"], recorded["targets"])))
    assert_same_losses(losses, recorded["losses"])
