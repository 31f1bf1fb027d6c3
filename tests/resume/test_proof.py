"""Pairing by numbers: a faithful port goes on as the run did, and any other is refused where it differs."""

import copy
import itertools
import random
import re

import flax.linen as linen
import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from networks import Net, chain, dense_in_a_session
from resuming import (
    STOP,
    assert_same_losses,
    batches,
    channels_first,
    jax_losses,
    keras_losses,
    keras_run,
    session_run,
    torch_losses,
)
from support import ROOT
from torch import nn
from torch.nn import functional

import tfadam
from tfadam.torch import match, resume

v1 = tf.compat.v1
K, K2 = keras.layers, tf_keras.layers
DATA = batches((4,), (4,))


def linears(names, inputs=4, outputs=4):
    return {name: nn.Linear(inputs, outputs) for name in names}


def graph_of(k, shape, compute):
    inputs = k.Input(shape)
    return k.Model(inputs, compute(inputs))


def short_run(source, data, path):
    k = keras if isinstance(source, keras.Model) else tf_keras
    return keras_run(source, k.optimizers.Adam(0.01, epsilon=1e-3), data[STOP - 2 : STOP + 3], path, stop=2)


def refusal(model, path, resume=resume, **options):
    with pytest.raises(ValueError, match="Nothing was changed") as caught:
        resume(model, path, **options)
    assert len(str(caught.value).splitlines()) < 12
    return str(caught.value)


def called_twice(x):
    shared = K.Dense(4)
    return shared(K.Dense(4, "tanh")(shared(x)))


def own_lstm(net, x, state=None):
    h, c = (each[0] for each in state or x.new_zeros(2, 1, len(x), 4))
    for step in x.unbind(1):
        i, f, g, o = (net.both(torch.cat([step, h], 1)) if hasattr(net, "both") else net.x(step) + net.h(h)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    return h


def packed_attention(net, x):
    query, key, value = net.qkv(x).view(len(x), 3, 3, 2, 2).permute(2, 0, 3, 1, 4)
    return net.mix(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)).mean(1)


PORTS = {
    "called twice": (
        lambda: graph_of(keras, (4,), called_twice),
        lambda: Net(lambda net, x: net.b(net.a(net.b(x)).tanh()), **linears("ab")),
    ),
    "added branches": (
        lambda: graph_of(keras, (4,), lambda x: K.Add()([K.Dense(4, "tanh")(x), K.Dense(4)(x)])),
        lambda: Net(lambda net, x: net.a(x) + net.b(x).tanh(), **linears("ab")),
    ),
    "eight equal branches": (
        lambda: graph_of(tf_keras, (4,), lambda x: K2.Dense(4)(K2.Concatenate()([K2.Dense(2)(x) for _ in range(8)]))),
        lambda: Net(
            lambda net, x: net.last(torch.cat([getattr(net, name)(x) for name in "hcafbgde"], 1)),
            last=nn.Linear(16, 4),
            **linears("abcdefgh", 4, 2),
        ),
    ),
    "past a Lambda": (
        lambda: chain(tf_keras, (4,), K2.Dense(4), K2.Lambda(lambda x: x * x), K2.Activation("tanh"), K2.Dense(4)),
        lambda: Net(lambda net, x: net.a(net.b(x).square().tanh()), **linears("ab")),
    ),
    "a flattened square": (
        lambda: chain(keras, (3, 3), K.Flatten(), K.Dense(4)),
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(9, 4)),
    ),
    "kernels with an axis of length 1": (
        lambda: chain(keras, (7, 2), K.Reshape((7, 1, 2)), K.Conv2D(4, (7, 1)), K.Flatten()),
        lambda: Net(lambda net, x: net.conv(x.transpose(1, 2)).flatten(1), conv=nn.Conv1d(2, 4, 7)),
    ),
    "a cell of two dense layers": (
        lambda: chain(keras, (3, 2), K.LSTM(4)),
        lambda: Net(own_lstm, x=nn.Linear(2, 16), h=nn.Linear(4, 16, bias=False)),
    ),
    "a cell of one dense layer": (
        lambda: chain(keras, (3, 2), K.LSTM(4)),
        lambda: Net(own_lstm, both=nn.Linear(6, 16)),
    ),
    "a decoder cell that starts from a state": (
        lambda: graph_of(tf_keras, (3, 2), lambda x: K2.LSTM(4)(x, K2.LSTM(4, return_state=True)(x)[1:])),
        lambda: Net(
            lambda net, x: own_lstm(net.decoder, x, net.encoder(x)[1]),
            encoder=nn.LSTM(2, 4, batch_first=True),
            decoder=nn.ModuleDict({"x": nn.Linear(2, 16), "h": nn.Linear(4, 16, bias=False)}),
        ),
    ),
    "a flatten beside a vector": (
        lambda: graph_of(
            keras, (4,), lambda x: K.Dense(4)(K.Concatenate()([x, K.Flatten()(K.Conv1D(3, 1)(K.Reshape((4, 1))(x)))]))
        ),
        lambda: Net(
            lambda net, x: net.last(torch.cat([x, net.conv(x[:, None]).flatten(1)], 1)),
            conv=nn.Conv1d(1, 3, 1),
            last=nn.Linear(16, 4),
        ),
    ),
    "packed attention": (
        lambda: graph_of(keras, (3, 4), lambda x: K.GlobalAveragePooling1D()(K.MultiHeadAttention(2, 2)(x, x))),
        lambda: Net(packed_attention, qkv=nn.Linear(4, 12), mix=nn.Linear(4, 4)),
    ),
}


@pytest.mark.parametrize("name", PORTS)
def test_a_faithful_port_needs_no_help(name, tmp_path):
    source, model = (build() for build in PORTS[name])
    data = batches(source.input_shape[1:], (4,))
    path = tmp_path / ("m.keras" if isinstance(source, keras.Model) else "m.h5")
    expected = short_run(source, data, path)
    table = match(model, path, example=torch.zeros(1, *source.input_shape[1:]))
    assert {row.evidence for row in table if row.source} == {"outputs agree"}
    assert ("unchecked at 'lambda" in str(table)) == ("Lambda" in name)
    accept = ["unchecked"] if "Lambda" in name else []
    optimizer = resume(model, path, example=torch.zeros(1, *source.input_shape[1:]), accept=accept)
    assert_same_losses(torch_losses(model, optimizer, data[STOP : STOP + 3]), expected)


FAULTS = {
    "padding": (
        lambda: chain(keras, (8, 8, 3), K.Conv2D(2, 1), K.Conv2D(4, 3, 2, "same", name="stored")),
        lambda: Net(lambda net, x: net.down(net.stem(x)), stem=nn.Conv2d(3, 2, 1), down=nn.Conv2d(2, 4, 3, 2, 1)),
        r"up to 'stem' and differ by .* at 'down' \(test_proof.py:\d+\). The stored 'stored' pads SAME.*\(0, 1, 0, 1\)",
    ),
    "only on large inputs": (
        lambda: chain(keras, (4,), K.Dense(8), K.ReLU(6.0), K.Dense(2)),
        lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)),
        "large inputs.*max_value=6",
    ),
    "branches that an unknown layer joins": (
        lambda: graph_of(
            keras, (4,), lambda x: K.Lambda(lambda both: both[0] - both[1], (4,))([K.Dense(4)(x), K.Dense(4)(x)])
        ),
        lambda: Net(lambda net, x: -net.a(x) + net.b(x), **linears("ab")),
        "- order: ",
    ),
    "an output whose channels may be first or last": (
        lambda: chain(keras, (4,), K.Dense(8), K.Reshape((2, 2, 2))),
        lambda: nn.Sequential(nn.Linear(4, 8), nn.Unflatten(1, (2, 2, 2))),
        "- order: .*channels first and with them last",
    ),
    "a last activation": (
        lambda: chain(keras, (4,), K.Dense(2, "tanh")),
        lambda: nn.Linear(4, 2),
        "at the output.*tanh",
    ),
    "a last layer": (lambda: chain(keras, (4,), K.Dense(2), K.Dense(2)), lambda: nn.Linear(4, 2), "ends at the output"),
    "a bias": (lambda: chain(keras, (4,), K.Dense(2)), lambda: nn.Linear(4, 2, bias=False), "has a bias"),
    "two at once": (
        lambda: chain(keras, (4,), K.Dense(4, "elu"), K.Dense(4, "gelu"), K.Dense(2)),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.GELU("tanh"), nn.Linear(4, 2)),
        "(?s)at '2'.*elu.*at '4'.*GELU has",
    ),
    "a swapped concatenation": (
        lambda: graph_of(keras, (4,), lambda x: K.Dense(2)(K.Concatenate()([K.Dense(3, name="three")(x), x]))),
        lambda: Net(lambda net, x: net.b(torch.cat([x, net.a(x)], 1)), a=nn.Linear(4, 3), b=nn.Linear(7, 2)),
        r"concatenation \(test_proof.py:\d+\) has its pieces in another order .* joins 'three', 'input",
    ),
    "an epsilon": (
        lambda: chain(keras, (4,), K.Dense(6), K.LayerNormalization(), K.Dense(2)),
        lambda: Net(
            lambda net, x: net.b(functional.layer_norm(net.a(x), [6], net.norm.weight, net.norm.bias)),
            a=nn.Linear(4, 6),
            norm=nn.LayerNorm(6, 1e-3),
            b=nn.Linear(6, 2),
        ),
        "has epsilon 0.001, and the model's norm computes as with a smaller one",
    ),
    "a mask": (
        lambda: chain(keras, (5,), K.Embedding(7, 4, mask_zero=True), K.GRU(4), dtype="int32"),
        lambda: Net(
            lambda net, x: net.gru(net.table(x))[1][0], table=nn.Embedding(7, 4), gru=nn.GRU(4, 4, batch_first=True)
        ),
        "end in zeros. The run masks them",
    ),
    "dropout": (
        lambda: chain(keras, (4,), K.Dense(4), K.Dropout(0.3), K.Dense(2)),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.7), nn.Linear(4, 2)),
        "layers: The random layers differ.*0.3.*0.7",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_port_that_differs_is_refused_with_the_cause(name, tmp_path):
    build, build_in_torch, cause = FAULTS[name]
    keras.utils.set_random_seed(0)
    build().save(tmp_path / "m.keras")
    model = build_in_torch()
    before = copy.deepcopy(model.state_dict())
    assert re.search(cause, refusal(model, tmp_path / "m.keras", lr=0.1))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_keras_2s_hard_sigmoid_is_not_keras_3s(tmp_path):
    chain(tf_keras, (4,), K2.Dense(6, "hard_sigmoid"), K2.Dense(2)).save(tmp_path / "m.h5")
    model = chain(keras, (4,), K.Dense(6, "hard_sigmoid"), K.Dense(2))
    assert "slope 0.2 in Keras 2" in refusal(model, tmp_path / "m.h5", tfadam.keras.resume, learning_rate=0.1)


def test_what_the_loss_and_the_loader_may_do_is_noted(tmp_path):
    source = chain(keras, (4,), K.Rescaling(1 / 255), K.Dense(3, "softmax"))
    source.save(tmp_path / "m.keras")
    assert len(match(nn.Linear(4, 3), tmp_path / "m.keras", lr=0.1).notes) == 2
    model = nn.Sequential(nn.Linear(4, 3), nn.LogSoftmax(1))
    assert "- inputs: The run rescales" in refusal(model, tmp_path / "m.keras", lr=0.1)
    resume(model, tmp_path / "m.keras", lr=0.1, accept="inputs")
    x = DATA[0][0] * 255
    np.testing.assert_allclose(model(torch.tensor(x / 255)).exp().detach(), source(x), atol=1e-6)


def test_two_linear_heads_need_names_or_expected(tmp_path):
    source = graph_of(keras, (4,), lambda x: [K.Dense(4, name="mean")(x), K.Dense(4, name="spread")(x)])
    source.save(path := tmp_path / "m.keras")
    x = DATA[0][0]
    mean, spread = map(np.asarray, source(x))
    anonymous = Net(lambda net, x: (net.a(x), net.b(x)), **linears("ab"))
    assert re.search("order: Two pairings.*'a' as 'mean' \\(or else 'spread'\\)", refusal(anonymous, path, lr=0.1))
    zeros = np.zeros((1, 4), "f")
    on_zeros = {"example": torch.tensor(zeros), "expected": list(map(np.asarray, source(zeros)))}
    assert "- order: " in refusal(anonymous, path, lr=0.1, **on_zeros)
    for model, options in (
        (copy.deepcopy(anonymous), {"names": {"spread": "a"}}),
        (anonymous, {"example": torch.tensor(x), "expected": [spread, mean]}),
        (Net(lambda net, x: (net.spread(x), net.mean(x)), **linears(["mean", "spread"])), {}),
    ):
        resume(model, path, lr=0.1, **options)
        np.testing.assert_allclose(model(torch.tensor(x))[0].detach(), spread, atol=1e-6)


def test_expected_chooses_and_checks_where_the_file_has_no_architecture(tmp_path):
    source = graph_of(tf_keras, (4,), lambda x: K2.Dense(4, "tanh")(x) * K2.Dense(4, "sigmoid")(x))
    source.save_weights(path := str(tmp_path / "weights.h5"))
    x = DATA[0][0]
    model = Net(lambda net, x: net.a(x).sigmoid() * net.b(x).tanh(), **linears("ab"))
    options = {"example": torch.tensor(x), "lr": 0.1}
    assert "- order: " in refusal(model, path, **options)
    assert "The port is unchecked" in str(match(model, path, **options))
    assert "what was expected" in refusal(model, path, expected=source(x).numpy() + 0.01, **options)
    assert {row.evidence for row in match(model, path, expected=source(x).numpy(), **options)} == {"as expected"}
    resume(model, path, expected=source(x).numpy(), **options)
    np.testing.assert_allclose(model(torch.tensor(x)).detach(), source(x), atol=1e-6)


def test_a_new_head_keeps_its_weights(tmp_path):
    chain(keras, (4,), K.Dense(4, "tanh"), K.Dense(4, "tanh"), K.Dense(3, name="top")).save(tmp_path / "m.keras")
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 9))
    table = match(model, tmp_path / "m.keras", names={"top": None, "4": None}, lr=0.1, accept="unchecked")
    assert ([row.target for row in table][::2], table.open_points) == (["0.weight", "2.weight"], [])


def test_an_actor_beside_its_target_and_a_pixel_shuffle(tmp_path):
    def network(x, scope):
        with v1.variable_scope(scope):
            x = tf.nn.conv2d(x, v1.get_variable("filter", (1, 1, 3, 8)), 1, "VALID") + v1.get_variable("b", (1, 1, 8))
            return dense_in_a_session(tf.reshape(tf.nn.depth_to_space(x, 2), (8, -1)), "dense")

    def predict(x):
        network(x, "a_target")
        return network(x, "actor")

    data = batches((2, 3, 3), (4,))
    expected, _ = session_run(predict, data, save_to=tmp_path / "model.ckpt")
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.PixelShuffle(2), nn.Flatten(), nn.Linear(48, 4), nn.Tanh())
    optimizer = resume(model, tmp_path, example=channels_first(data[0][0]))
    assert_same_losses(torch_losses(model, optimizer, data[STOP:], channels_first), expected)


def test_flaxs_transposed_convolution(tmp_path):
    data = batches((3, 3, 2), (6, 6, 2))
    expected = short_run(chain(keras, (3, 3, 2), K.Conv2DTranspose(2, 2, 2, "same")), data, tmp_path / "m.keras")
    module = linen.ConvTranspose(2, (2, 2), (2, 2))
    variables = module.init(jax.random.key(0), data[0][0])
    resumed = tfadam.jax.resume(variables, tmp_path / "m.keras", apply=module.apply)
    assert_same_losses(jax_losses(module.apply, *resumed, data[STOP : STOP + 3]), expected)
    wrong = lambda variables, x: jax.nn.relu(module.apply(variables, x))
    assert "at the output" in refusal(variables, tmp_path / "m.keras", tfadam.jax.resume, apply=wrong)


def test_a_subclassed_keras_port_is_run_too_and_left_as_it_was(tmp_path):
    class Gated(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = K.Dense(4), K.Dense(4)

        def call(self, x):
            return keras.ops.sigmoid(self.first(x)) * self.second(x)

    expected = short_run(
        graph_of(keras, (4,), lambda x: K.Dense(4)(x) * K.Dense(4, "sigmoid")(x)), DATA, tmp_path / "m.keras"
    )
    model = Gated()
    model(DATA[0][0])
    assert {row.evidence for row in tfadam.keras.match(model, tmp_path / "m.keras")} == {"outputs agree"}
    assert not model.first._inbound_nodes
    optimizer = tfadam.keras.resume(model, tmp_path / "m.keras")
    assert_same_losses(keras_losses(model, optimizer, DATA[STOP : STOP + 3]), expected)


def test_cudnns_lstm_keeps_both_biases(tmp_path):
    from tf_keras.src.layers.rnn.cudnn_lstm import CuDNNLSTM

    source = chain(tf_keras, (3, 2), CuDNNLSTM(4))
    source.set_weights([np.random.default_rng(0).normal(0, 0.5, each.shape) for each in source.get_weights()])
    source.save(tmp_path / "m.h5")
    on_the_cpu = chain(tf_keras, (3, 2), K2.LSTM(4))
    on_the_cpu.load_weights(tmp_path / "m.h5")
    model = Net(lambda net, x: net.lstm(x)[1][0][0], lstm=nn.LSTM(2, 4, batch_first=True))
    x = batches((3, 2), ())[0][0]
    resume(model, tmp_path / "m.h5", example=torch.tensor(x), lr=0.1)
    np.testing.assert_allclose(model(torch.tensor(x)).detach(), on_the_cpu(x), atol=1e-6)
    assert model.lstm.bias_hh_l0.requires_grad


def test_the_moments_of_keras_3_2():
    """`scripts/record_keras_3_2.py` made the run."""
    folder = ROOT / "tests/fixtures/keras-3.2"
    recorded = np.load(folder / "run.npz")
    run = lambda net, x: net.b(net.a(net.lstm(x)[0][:, -1]).tanh())
    model = Net(run, lstm=nn.LSTM(4, 4, batch_first=True), **linears("ab"))
    optimizer = resume(model, folder / "model.h5", accept="assumed")
    assert_same_losses(torch_losses(model, optimizer, zip(recorded["x"], recorded["y"])), recorded["losses"])


ACTIVATIONS = {"tanh": torch.tanh, "sigmoid": torch.sigmoid, "softplus": functional.softplus, "elu": functional.elu}


def random_network(seed, faulty=None):
    """Equal layers in a random graph, in Keras and, under shuffled names and with swapped sums, in torch."""
    pick = random.Random(seed)
    plan = []
    unused = {0}
    for number in range(1, 7):
        taken = pick.sample(range(number), min(number, pick.choice([1, 1, 2])))
        plan.append((sorted({*taken, *unused}) if number == 6 else taken, pick.choice(list(ACTIVATIONS))))
        unused = unused - set(taken) | {number}
    names = pick.sample("uvwxyz", 6)

    def in_keras(x):
        values = [x]
        for taken, activation in plan:
            values.append(
                K2.Dense(4, activation)(K2.Add()([values[each] for each in taken]) if taken[1:] else values[taken[0]])
            )
        return values[-1]

    def in_torch(net, x):
        values = [x]
        for number, (name, (taken, activation)) in enumerate(zip(names, plan)):
            summed = sum(values[each] for each in reversed(taken))
            values.append(ACTIVATIONS[activation](getattr(net, name)(summed * 1.01 if number == faulty else summed)))
        return values[-1]

    return graph_of(tf_keras, (4,), in_keras), Net(in_torch, **linears(sorted(names))), names


@pytest.mark.parametrize("seed", range(8))
def test_a_random_port_is_right_or_refused_and_a_fault_is_found_at_its_layer(seed, tmp_path):
    source, model, names = random_network(seed)
    source.save(tmp_path / "m.h5")
    source.save_weights(tmp_path / "weights.h5")
    x = DATA[0][0]
    for name in "m.h5", "weights.h5":
        port = copy.deepcopy(model)
        try:
            resume(port, tmp_path / name, example=torch.zeros(2, 4), lr=0.1, accept=["unchecked"] * (name != "m.h5"))
        except ValueError as error:
            assert (name, "- order: " in str(error)) == ("weights.h5", True)
        else:
            np.testing.assert_allclose(port(torch.tensor(x)).detach(), source(x), atol=1e-5)
    faulty = seed % 6
    message = refusal(random_network(seed, faulty)[1], tmp_path / "m.h5", lr=0.1)
    assert f" at {names[faulty]!r}" in message.splitlines()[1]


def test_a_tied_embedding_that_a_weights_file_stores_twice(tmp_path):
    class Head(K2.Layer):
        def __init__(self, table):
            super().__init__(name="head")
            self.table = table

        def call(self, x):
            return tf.matmul(x, self.table.embeddings, transpose_b=True)

    class Tied(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.table = K2.Embedding(7, 4, name="table")
            self.head = Head(self.table)

        def call(self, ids):
            return self.head(self.table(ids))

    source, ids = Tied(), np.int64([[1, 2, 3]])
    expected = source(ids).numpy()
    source.save_weights(str(tmp_path / "tf_model.h5"))
    model = Net(lambda net, x: net.table(x) @ net.table.weight.T, table=nn.Embedding(7, 4))
    resume(model, tmp_path / "tf_model.h5", lr=0.1, accept="unchecked")
    np.testing.assert_allclose(model(torch.tensor(ids)).detach(), expected, atol=1e-7)


def test_a_leading_normalization_is_left_to_the_loader_only_if_it_is_skipped(tmp_path):
    source = chain(keras, (4,), K.Rescaling(0.5), K.Normalization(name="standard"), K.Dense(3))
    source.layers[1].adapt(DATA[0][0])
    source.save(tmp_path / "m.keras")
    assert "standard" in refusal(nn.Linear(4, 3), tmp_path / "m.keras", lr=0.1)
    table = match(nn.Linear(4, 3), tmp_path / "m.keras", names={"standard": None}, lr=0.1, accept="inputs")
    assert (table[0].evidence, table.open_points, "loader" in table.notes[0]) == ("outputs agree", [], True)


def test_an_order_of_channels_that_no_numbers_show_is_refused(tmp_path):
    shuffle = K2.Lambda(lambda x: tf.nn.depth_to_space(x, 2))
    source = chain(tf_keras, (5, 5, 3), K2.Conv2D(8, 1), shuffle, K2.Conv2D(3, 1))
    source.save(tmp_path / "m.h5")
    source.save_weights(tmp_path / "weights.h5")
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.PixelShuffle(2), nn.Conv2d(2, 3, 1))
    for name, example in itertools.product(("m.h5", "weights.h5"), (None, torch.ones(1, 3, 5, 5))):
        assert "pixel shuffle" in refusal(model, tmp_path / name, example=example, lr=0.1)

    chain(tf_keras, (4, 4, 3), K2.Flatten(), K2.Dense(2)).save_weights(tmp_path / "flat.h5")
    assert "Pass example" in refusal(nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), tmp_path / "flat.h5", lr=0.1)


def test_without_an_architecture_a_flatten_is_seen_or_refused_but_never_guessed(tmp_path):
    x = np.random.default_rng(0).standard_normal((2, 4, 4, 3), np.float32)

    def saved(*layers):
        source = chain(tf_keras, (4, 4, 3), K2.Conv2D(2, 1), *layers)
        source.save_weights(tmp_path / "weights.h5")
        return source(x)

    expected = saved(K2.GlobalAveragePooling2D(), K2.Dense(8), K2.Dense(3))
    model = Net(
        lambda m, x: m.b(m.a(m.conv(x).mean((2, 3)))), conv=nn.Conv2d(3, 2, 1), a=nn.Linear(2, 8), b=nn.Linear(8, 3)
    )
    resume(model, tmp_path / "weights.h5", lr=0.1, accept="unchecked")
    np.testing.assert_allclose(model(channels_first(x)).detach(), expected, atol=1e-6)

    # The layer after the flatten is as wide as another's output, and the view takes images of any size.
    saved(K2.Flatten(), K2.Dense(4), K2.Dense(32))
    model = Net(
        lambda m, x: m.b(m.a(m.conv(x).view(-1, 32))), conv=nn.Conv2d(3, 2, 1), a=nn.Linear(32, 4), b=nn.Linear(4, 32)
    )
    assert "'a.weight' cannot be told: it may follow a flatten" in refusal(model, tmp_path / "weights.h5", lr=0.1)


def test_a_sharded_model_takes_no_example(tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    chain(keras, (4,), K.Dense(4)).save(tmp_path / "m.keras")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(nn.Sequential(nn.Linear(4, 4)))
        assert "sharded" in refusal(model, tmp_path / "m.keras", example=torch.ones(1, 4), lr=0.1)
    finally:
        torch.distributed.destroy_process_group()
