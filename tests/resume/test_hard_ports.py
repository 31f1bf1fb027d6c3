"""Faithful ports that take more than one layer for one, or whose file tells little."""

import json
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
import transformers
from networks import Net, chain, dense_in_a_session
from resuming import (
    STOP,
    assert_same_losses,
    batches,
    channels_first,
    keras_losses,
    keras_run,
    session_run,
    torch_losses,
)
from tf_keras.src.layers.rnn import legacy_cells
from torch import nn

from tfadam import checkpoint
from tfadam.torch import load_weights, match, resume

v1 = tf.compat.v1
K, K2 = keras.layers, tf_keras.layers


class TransformerBlock(keras.Layer):
    def __init__(self, hidden, **keywords):
        super().__init__(**keywords)
        self.att = K.MultiHeadAttention(2, 2)
        self.ffn = keras.Sequential([K.Dense(hidden, "relu"), K.Dense(4)])
        self.layernorm1, self.layernorm2 = K.LayerNormalization(epsilon=1e-5), K.LayerNormalization(epsilon=1e-5)

    def call(self, x):
        x = self.layernorm1(x + self.att(x, x))
        return self.layernorm2(x + self.ffn(x))


@pytest.mark.parametrize(("hidden", "depth"), [(8, 1), (4, 1), (8, 2)])
def test_a_transformer_block_of_the_users_own(hidden, depth, tmp_path):
    data, path = batches((3, 2), (2,)), tmp_path / "m.keras"
    blocks = [TransformerBlock(hidden) for _ in range(depth)]
    source = chain(keras, (3, 2), K.Dense(4), *blocks, K.GlobalAveragePooling1D(), K.Dense(2))
    keras_run(source, optimizer := keras.optimizers.Adam(0.01, epsilon=1e-3), data[:STOP], path)
    options = {"example": torch.tensor(data[0][0]), "expected": source(data[0][0]).numpy()}
    losses = keras_losses(source, optimizer, data[STOP : STOP + 4])
    model = Net(
        lambda net, x: net.head(net.blocks(net.stem(x)).mean(1)),
        stem=nn.Linear(2, 4),
        blocks=nn.Sequential(*(nn.TransformerEncoderLayer(4, 2, hidden, 0.0, batch_first=True) for _ in blocks)),
        head=nn.Linear(4, 2),
    )
    with pytest.raises(ValueError, match=r'(?s)- order: .*order of their names.*accept=\["order"\]'):
        resume(model, path, **options)
    optimizer = resume(model, path, accept="order", **options)
    assert_same_losses(torch_losses(model, optimizer, data[STOP : STOP + 4]), losses)


def test_a_resnet_of_transformers_pairs_by_its_names(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 4], depths=[2, 2], layer_type="basic")
    model = transformers.ResNetModel(config)
    leaves = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}
    tensors, names = {}, {}
    for name, tensor in model.state_dict().items():
        scope, _, leaf = name.rpartition(".")
        if leaf in leaves:
            key = f"{re.sub(r'[.](?![0-9])', '/', scope)}/{'kernel' if tensor.ndim > 1 else leaves[leaf]}"
            tensors[key], names[key] = (tensor.permute(2, 3, 1, 0) if tensor.ndim > 1 else tensor).numpy(), name
    checkpoint.write(tmp_path / "m", tensors)
    table = match(model, tmp_path / "m", lr=0.1, accept="unchecked")
    assert ({row.source: row.target for row in table}, table.open_points) == (names, [])


def test_frames_with_their_channels_after_the_time(tmp_path):
    layers = K.TimeDistributed(K.Conv2D(4, 2)), K.TimeDistributed(K.Flatten()), K.GRU(2)
    data = batches((3, 3, 4, 2), (2,))
    losses = keras_run(chain(keras, (3, 3, 4, 2), *layers), keras.optimizers.Adam(0.01), data, tmp_path / "m.keras")
    forward = lambda net, x: net.gru(net.conv(x.flatten(0, 1)).reshape(len(x), x.shape[1], -1))[1][0]
    model = Net(forward, conv=nn.Conv2d(2, 4, 2), gru=nn.GRU(24, 2, batch_first=True))
    prepare = lambda x: torch.tensor(x).movedim(-1, 2)
    optimizer = resume(model, tmp_path / "m.keras", example=prepare(data[0][0]))
    assert_same_losses(torch_losses(model, optimizer, data[STOP:], prepare), losses)


def test_an_lstm_that_amplifies_its_rounding(tmp_path):
    lstm = K2.LSTM(64, recurrent_initializer=tf_keras.initializers.RandomNormal(0, 2.0))
    chain(tf_keras, (100, 3), lstm, K2.Dense(8), K2.ReLU(6.0), K2.Dense(2)).save(tmp_path / "m.h5")

    def port(activation):
        forward = lambda net, x: net.b(activation(net.a(net.lstm(x)[0][:, -1])))
        return Net(forward, lstm=nn.LSTM(3, 64, batch_first=True), a=nn.Linear(64, 8), b=nn.Linear(8, 2))

    resume(port(nn.ReLU6()), tmp_path / "m.h5", lr=0.1)
    with pytest.raises(ValueError, match="at 'b'"):
        resume(port(nn.ELU()), tmp_path / "m.h5", lr=0.1)


@pytest.mark.parametrize("name", ["m.h5", "m.keras", "saved_model"])
def test_names_takes_what_inspect_shows(name, tmp_path):
    x = tf_keras.Input((3, 4))
    both = [K2.Bidirectional(K2.LSTM(2), name=each)(x) for each in ("first", "second")]
    (source := tf_keras.Model(x, both)).save(str(tmp_path / name), **({} if "." in name else {"save_traces": False}))
    cells = {each: nn.LSTM(4, 2, bidirectional=True, batch_first=True) for each in "ab"}
    model = Net(lambda net, x: [cell(x)[1][0].transpose(0, 1).flatten(1) for cell in (net.a, net.b)], **cells)
    batch = batches((3, 4), ())[0][0]
    load_weights(model, tmp_path / name, example=torch.tensor(batch), names={"second": "a"})
    np.testing.assert_allclose(model(torch.tensor(batch))[0].detach(), source(batch)[1], atol=1e-6)


def dynamic(x):
    return v1.nn.dynamic_rnn(legacy_cells.BasicLSTMCell(4), x, dtype=tf.float32)[0][:, -1]


def static(x):
    steps = tf.split(tf.reshape(tf.transpose(x, (1, 0, 2)), (-1, 2)), 3, 0)
    return v1.nn.static_rnn(legacy_cells.BasicLSTMCell(4), steps, dtype=tf.float32)[0][-1]


@pytest.mark.parametrize(("unrolled", "accept"), [(dynamic, ["unchecked", "assumed"]), (static, [])])
def test_a_recurrent_graph_has_only_the_models_input(unrolled, accept, tmp_path, command):
    data = batches((3, 2), (2,))
    losses, _ = session_run(lambda x: dense_in_a_session(unrolled(x), "head", 2), data, tmp_path / "model")
    outline = json.loads(command("inspect", "--model", "--json", tmp_path / "model"))
    assert [each["name"] for each in outline["layers"] if not each["takes"]] == ["Placeholder"]
    assert (outline["outputs"], outline["loss"]) == (["head/Tanh"], "Sub, Pow, Mean")
    forward = lambda net, x: net.head(net.lstm(x)[0][:, -1]).tanh()
    model = Net(forward, lstm=nn.LSTM(2, 4, batch_first=True), head=nn.Linear(4, 2))
    assert_same_losses(torch_losses(model, resume(model, tmp_path / "model", accept=accept), data[STOP:]), losses)


def test_a_variable_that_the_saver_lacks_is_no_input(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        scale = tf.Variable([1.0, 2.0, 3.0], trainable=False, name="scale")
        y = dense_in_a_session(dense_in_a_session(v1.placeholder("float32", (None, 4)), "a", 3) * scale, "b", 2)
        v1.train.AdamOptimizer().minimize(tf.reduce_mean(y**2))
        session.run(v1.global_variables_initializer())
        v1.train.Saver([each for each in v1.global_variables() if each is not scale]).save(session, str(tmp_path / "m"))
    model = Net(lambda net, x: net.b(net.a(x).tanh() * torch.arange(1, 4)).tanh(), a=nn.Linear(4, 3), b=nn.Linear(3, 2))
    (point,) = match(model, tmp_path / "m").open_points
    assert re.match("- unchecked: .*'scale'.*a variable that the checkpoint lacks", point)


def test_a_batch_size_that_is_baked_into_a_flatten(tmp_path):
    def predict(x):
        features = tf.nn.conv2d(x, v1.get_variable("conv/kernel", (2, 2, 3, 4)), 1, "VALID")
        return dense_in_a_session(tf.reshape(features, (8, -1)), "dense", 2)

    data = batches((3, 4, 3), (2,))
    losses, _ = session_run(predict, data, tmp_path / "model")
    model = nn.Sequential(nn.Conv2d(3, 4, 2, bias=False), nn.Flatten(), nn.Linear(24, 2), nn.Tanh())
    assert_same_losses(torch_losses(model, resume(model, tmp_path), data[STOP:], channels_first), losses)


def test_a_placeholder_that_the_port_lacks_is_named(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        y = dense_in_a_session(v1.placeholder("float32", (None, 4)), "a", 3) * v1.placeholder("float32", (3,), "gate")
        v1.train.AdamOptimizer().minimize(tf.reduce_mean(dense_in_a_session(y, "b", 2) ** 2))
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "m"))
    with pytest.raises(ValueError, match=r"depends on its input 'gate' of shape \(3,\)"):
        resume(nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2), nn.Tanh()), tmp_path / "m")
