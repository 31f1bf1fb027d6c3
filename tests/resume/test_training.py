"""Ports that agree in inference. The faithful one goes on as the run did, and each other is refused with its cause."""

import copy
import itertools
import random
import re

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from flax import nnx
from networks import Net, chain, dense_in_a_session
from resuming import STOP, assert_same_losses, batches, keras_run, session_run, torch_losses
from tensorflow.python.ops import control_flow_util
from tf_keras.src.legacy_tf_layers.normalization import batch_normalization
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import tfadam
from tfadam.torch import match, resume

v1 = tf.compat.v1
K, K2 = keras.layers, tf_keras.layers


def graph_of(k, shape, compute, **options):
    inputs = k.Input(shape, **options)
    return k.Model(inputs, compute(inputs))


def mlp(*between, k=tf_keras):
    return chain(k, (4,), k.layers.Dense(6, "tanh"), *between, k.layers.Dense(2))


def between(step, **modules):
    """The port of `mlp`."""
    return Net(lambda net, x: net.b(step(net, net.a(x).tanh())), a=nn.Linear(4, 6), b=nn.Linear(6, 2), **modules)


def in_training(step):
    return between(lambda net, x: step(x) if net.training else x)


def normed(norm):
    return between(lambda net, x: net.norm(x), norm=norm)


class StaysInEval(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


def with_a_hook(model):
    model.a.bias.register_hook(lambda gradient: gradient * 0.9)
    return model


def attention(rate):
    def forward(net, x):
        query, key, value = (each(x).unflatten(2, (2, 2)).transpose(1, 2) for each in (net.query, net.key, net.value))
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=rate * net.training)
        return net.output(attended.transpose(1, 2).flatten(2))

    return Net(forward, **{name: nn.Linear(4, 4) for name in ("query", "key", "value", "output")})


def cell(mask_for_each_step=False):
    def forward(net, x):
        h = x.new_zeros(len(x), 3)
        mask = F.dropout(torch.ones_like(h), 0.25, net.training)
        for step in x.unbind(1):
            h = (net.x(step) + net.h(F.dropout(h, 0.25, net.training) if mask_for_each_step else h * mask)).tanh()
        return h

    return Net(forward, x=nn.Linear(4, 3), h=nn.Linear(3, 3, bias=False))


def remembering(remembers):
    def forward(net, x):
        sequence, state = net.gru(x, net.state)
        net.state = state.detach() if remembers and net.training else None
        return sequence[:, -1]

    return Net(forward, gru=nn.GRU(4, 3, batch_first=True), state=None)


def table(**options):
    return nn.Sequential(nn.Embedding(900, 3, **options), nn.Flatten(), nn.Linear(15, 2))


def packed(moves_the_padding):
    def forward(net, ids):
        ids = ids.gather(1, (ids == 0).int().argsort(dim=1, stable=True)) if moves_the_padding else ids
        words = pack_padded_sequence(net.table(ids), (ids != 0).sum(1), batch_first=True, enforce_sorted=False)
        return net.gru(words)[1][0]

    return Net(forward, table=nn.Embedding(9, 3), gru=nn.GRU(3, 2, batch_first=True))


def sequences(step):
    return Net(lambda net, x: net.b(step(net.a(x).tanh(), net.training)), a=nn.Linear(4, 5), b=nn.Linear(5, 2))


def without_a_bias(drops_first):
    steps = [nn.Dropout(0.3), nn.Linear(6, 6, bias=False)]
    return between(lambda net, x: net.steps(x), steps=nn.Sequential(*steps[:: 1 if drops_first else -1]))


def past_a_lambda(first=lambda x: x, last=lambda x: x, rate=0.3, momentum=0.01):
    def forward(net, x):
        x = F.dropout(2 * net.a(first(net.stem(x))).tanh(), rate, net.training)
        return net.b(last(net.c(net.norm(x))))

    linears = {"stem": nn.Linear(4, 3), "a": nn.Linear(3, 6), "c": nn.Linear(6, 5), "b": nn.Linear(5, 2)}
    return Net(forward, norm=nn.BatchNorm1d(6, 1e-3, momentum), **linears)


# The run; its faithful ports; and for each cause that an error must give, a port that has it.
CASES = {
    "dropout": lambda: (
        mlp(K2.Dropout(0.3)),
        [
            between(lambda net, x: F.dropout(x, 0.3, net.training)),
            in_training(lambda x: F.dropout(x, 0.3)),
            in_training(lambda x: x * (torch.rand_like(x) > 0.3) / 0.7),
            in_training(lambda x: x * (torch.rand_like(x) < 0.7) / 0.7),
            in_training(lambda x: x * torch.bernoulli(torch.full_like(x, 0.7)) / 0.7),
            in_training(lambda x: x if torch.rand([]) < 0 else checkpoint(F.dropout, x, 0.3, use_reentrant=False)),
        ],
        {
            "the model has none like that": between(lambda net, x: x),
            r"rate 0.7 of shape \(2, 6\) \(test_training.py": in_training(lambda x: F.dropout(x, 0.7)),
            "In training the outputs agree up to 'a' and differ": in_training(lambda x: F.alpha_dropout(x, 0.3, True)),
            "draws more random numbers": in_training(lambda x: F.dropout(x, 0.3) * (torch.rand(len(x), 1) > 0.1)),
            r"from 'b' .* There the run has Dropout": Net(
                lambda net, x: net.b(F.dropout(net.a(x), 0.3, net.training).tanh()),
                a=nn.Linear(4, 6),
                b=nn.Linear(6, 2),
            ),
        },
    ),
    "dropout that commutes": lambda: (
        chain(tf_keras, (4,), K2.Dense(6), K2.Dropout(0.3), K2.ReLU(), K2.Dense(2)),
        [nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.Linear(6, 2))],
        {},
    ),
    "dropout beside a layer without a bias": lambda: (
        mlp(K2.Dropout(0.3), K2.Dense(6, use_bias=False)),
        [without_a_bias(drops_first=True)],
        {"the same draw gives other outputs": without_a_bias(drops_first=False)},
    ),
    "spatial dropout": lambda: (
        chain(keras, (5, 4), K.Dense(5, "tanh"), K.SpatialDropout1D(0.2), K.Dense(2)),
        [sequences(lambda x, training: F.dropout1d(x.mT, 0.2, training).mT)],
        {
            "of another kind": sequences(lambda x, training: F.dropout(x, 0.2, training)),
            "shares other axes": sequences(lambda x, training: F.dropout1d(x, 0.2, training)),
        },
    ),
    "noise": lambda: (
        mlp(K.GaussianNoise(0.5), k=keras),
        [
            in_training(lambda x: x + 0.5 * torch.randn_like(x)),
            in_training(lambda x: x + torch.normal(0.0, 0.5, x.shape)),
        ],
        {"noise of shape": between(lambda net, x: x), "GaussianNoise": in_training(lambda x: x + torch.randn_like(x))},
    ),
    "attention": lambda: (
        graph_of(keras, (3, 4), lambda x: K.MultiHeadAttention(2, 2, dropout=0.1)(x, x)),
        [
            attention(0.1),
            Net(lambda net, x: net.heads(x, x, x)[0], heads=nn.MultiheadAttention(4, 2, 0.1, batch_first=True)),
        ],
        {"rate 0.1": attention(0.0)},
    ),
    "recurrent dropout": lambda: (
        chain(keras, (5, 4), K.SimpleRNN(3, recurrent_dropout=0.25)),
        [cell()],
        {"one mask for the whole sequence": cell(mask_for_each_step=True)},
    ),
    "a norm that trains": lambda: (
        mlp(K2.BatchNormalization()),
        [normed(nn.BatchNorm1d(6, 1e-3, 0.01)), normed(nn.SyncBatchNorm(6, 1e-3, 0.01))],
        {
            "has momentum 0.1, but the run had 0.01": normed(nn.BatchNorm1d(6, 1e-3)),
            "has momentum 1.0,": normed(nn.BatchNorm1d(6, 1e-3, None)),
            "leaves its moving statistics as they are": normed(StaysInEval(6, 1e-3, 0.01)),
        },
    ),
    "a norm in inference": lambda: (
        graph_of(
            tf_keras, (4,), lambda x: K2.Dense(2)(K2.BatchNormalization()(K2.Dense(6, "tanh")(x), training=False))
        ),
        [normed(StaysInEval(6, 1e-3))],
        {"training=False, but the model's 'norm'": normed(nn.BatchNorm1d(6, 1e-3, 0.01))},
    ),
    "a state": lambda: (
        graph_of(keras, (2, 4), K.GRU(3, stateful=True), batch_size=3),
        [remembering(True)],
        {"is stateful": remembering(False)},
    ),
    "no state": lambda: (chain(keras, (2, 4), K.GRU(3)), [remembering(False)], {"not stateful": remembering(True)}),
    "gradients": lambda: (
        mlp(),
        [between(lambda net, x: checkpoint(torch.clone, x, use_reentrant=True) if net.training else x)],
        {
            r"No gradient reaches the model's 'a' \(test_training.py": between(lambda net, x: x.detach()),
            "gradient of the model's 'a' .* differs": between(lambda net, x: Reversed.apply(x)),
            "differs .* a hook": with_a_hook(between(lambda net, x: x)),
        },
    ),
    "a stopped gradient": lambda: (
        graph_of(keras, (4,), lambda x: K.Dense(2)((y := K.Dense(6, "tanh")(x)) * keras.ops.stop_gradient(y))),
        [between(lambda net, x: x * x.detach())],
        {"stops the gradient at 'stop_gradient": between(lambda net, x: x * x)},
    ),
    "a frozen base": lambda: (
        chain(keras, (4,), K.Dense(6, "tanh", trainable=False), K.Dense(2)),
        [between(lambda net, x: x.detach())],
        {},
    ),
    "a table": lambda: (
        chain(tf_keras, (5,), K2.Embedding(900, 3), K2.Flatten(), K2.Dense(2)),
        [table(), table(sparse=True)],
        {
            "padding_idx, whose": table(padding_idx=0),
            "padding_idx": table(padding_idx=1),
            "_freq": table(scale_grad_by_freq=True),
        },
    ),
    "padding": lambda: (
        chain(tf_keras, (5,), K2.Embedding(9, 3, mask_zero=True), K2.GRU(2)),
        [packed(moves_the_padding=True)],
        {"outputs: .* that begin with zeros": packed(moves_the_padding=False)},
    ),
    "an opaque layer": lambda: (
        chain(
            tf_keras,
            (4,),
            K2.Dense(3),
            K2.Dense(6, "tanh"),
            K2.Lambda(lambda x: 2 * x),
            K2.Dropout(0.3),
            K2.BatchNormalization(),
            K2.Dense(5),
            K2.Dense(2),
        ),
        [past_a_lambda()],
        {
            "reaches the model's 'stem'": past_a_lambda(first=torch.detach),
            "reaches the model's 'c'": past_a_lambda(last=torch.detach),
            "rate 0.3 in 'dropout": past_a_lambda(rate=0.0),
            "momentum 0.5": past_a_lambda(momentum=0.5),
        },
    ),
}


def points_of(call, port, path, **keywords):
    return "\n".join(call(port, path, learning_rate=0.1, **keywords).open_points)


@pytest.mark.parametrize("name", CASES)
def test_a_torch_port(name, tmp_path):
    source, faithful, unfaithful = CASES[name]()
    source.save(path := tmp_path / ("m.keras" if isinstance(source, keras.Model) else "m.h5"))
    accept = ["unchecked"] * ("opaque" in name)
    assert [points_of(match, port, path, accept=accept) for port in faithful] == [""] * len(faithful)
    for cause, port in unfaithful.items():
        before = copy.deepcopy(port.state_dict())
        with pytest.raises(ValueError, match=cause):
            resume(port, path, lr=0.1, accept=accept)
        torch.testing.assert_close(port.state_dict(), before, rtol=0, atol=0)
        assert all(each.grad is None for each in port.parameters())
        if name != "padding":
            tfadam.torch.load_weights(port, path, accept=accept)


def test_wrappers_and_16_bits(tmp_path):
    mlp(K2.BatchNormalization(), K2.Dropout(0.3)).save(path := tmp_path / "m.h5")
    for rate, wrap in itertools.product(
        (0.3, 0.4), (torch.compile, nn.DataParallel, nn.Module.half, nn.Module.bfloat16)
    ):
        port = between(
            lambda net, x: net.drop(net.norm(x.float()).to(x.dtype)),
            norm=nn.BatchNorm1d(6, 1e-3, 0.01),
            drop=nn.Dropout(rate),
        )
        port = wrap(port)
        port.norm.float() if hasattr(port, "norm") else None
        assert ("- layers" in points_of(match, port, path)) == (rate == 0.4)


def test_a_port_that_fails_in_training_is_unchecked_whatever_was_expected(tmp_path):
    (source := mlp()).save(path := tmp_path / "m.h5")
    x = batches((4,), ())[0][0]
    with pytest.raises(ValueError, match=r"unchecked in training.*ZeroDivisionError") as caught:
        resume(in_training(lambda x: 1 / 0), path, lr=0.1, example=torch.tensor(x), expected=source(x).numpy())
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_port_may_take_the_lengths(tmp_path):
    class WithLengths(Net):
        def forward(self, ids, lengths):
            return (self.table(ids) * (ids != 0)[..., None]).sum(1) / lengths[:, None]

    chain(keras, (6,), K.Embedding(9, 3, mask_zero=True), K.GlobalAveragePooling1D()).save(tmp_path / "m.keras")
    example = torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 0, 0, 0, 0]]), torch.tensor([6, 2])
    assert points_of(match, WithLengths(None, table=nn.Embedding(9, 3)), tmp_path / "m.keras", example=example) == ""


class Own(keras.Layer):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def call(self, x, training=False):
        return self.step(self, x, training)


def augmented(*layers):
    return chain(keras, (5, 5, 2), *layers, K.Conv2D(2, 2), K.Dropout(0.2), K.Flatten(), K.Dense(2))


def tagger(mask_zero):
    return chain(keras, (5,), K.Embedding(9, 3, mask_zero=mask_zero), K.Dense(2), dtype="int32")


def with_activity(first=None, second=None):
    return chain(keras, (4,), K.Dense(6, activity_regularizer=first), K.Dense(2, activity_regularizer=second))


# The function that builds the run and its faithful port, and the unfaithful ones.
IN_KERAS = {
    "layers": lambda: (
        lambda: mlp(K.BatchNormalization(), K.AlphaDropout(0.1), K.GaussianDropout(0.2), k=keras),
        {
            "momentum 0.9,": mlp(
                K.BatchNormalization(momentum=0.9), K.AlphaDropout(0.1), K.GaussianDropout(0.2), k=keras
            ),
            "random layers differ": mlp(K.BatchNormalization(), K.AlphaDropout(0.1), k=keras),
        },
    ),
    "gradients": lambda: (
        lambda: mlp(k=keras),
        {
            "No gradient": mlp(Own(lambda layer, x, training: keras.ops.stop_gradient(x)), k=keras),
            "regularizers: .*add_loss": mlp(
                Own(lambda layer, x, training: [layer.add_loss(keras.ops.sum(x * x)), x][1]), k=keras
            ),
        },
    ),
    "augmentation": lambda: (
        lambda: augmented(K.RandomFlip(), K.RandomRotation(0.1)),
        {
            "inputs: .*RandomFlip": augmented(K.RandomRotation(0.1)),
            "layers: .*0.2": augmented(K.RandomFlip(), K.RandomRotation(0.2)),
        },
    ),
    "a masked loss": lambda: (lambda: tagger(True), {"loss: .*left out the masked steps": tagger(False)}),
    "a plain loss": lambda: (lambda: tagger(False), {"loss: Keras would leave": tagger(True)}),
    "activity": lambda: (lambda: with_activity("l2"), {"regularizers: On our batch": with_activity(None, "l2")}),
}


@pytest.mark.parametrize("name", IN_KERAS)
def test_a_keras_port(name, tmp_path):
    build, unfaithful = IN_KERAS[name]()
    build().save(path := tmp_path / "m.keras")
    assert points_of(tfadam.keras.match, build(), path) == ""
    for cause, port in unfaithful.items():
        assert re.search(cause, points_of(tfadam.keras.match, port, path))
        assert tfadam.keras.load_weights(port, path) is port


def test_a_masked_loss_and_a_last_activation_in_torch(tmp_path):
    source = chain(tf_keras, (5,), K2.Embedding(9, 3, mask_zero=True), K2.Dense(2, "softmax"))
    for loss, words in ("categorical_crossentropy", ["loss"]), ("mse", ["outputs", "loss"]), (lambda a, b: a, ["loss"]):
        source.compile("adam", loss)
        source.save(path := tmp_path / "m.h5")
        port = nn.Sequential(nn.Embedding(9, 3, padding_idx=0), nn.Linear(3, 2))
        assert re.findall(r"- (\w+):", points_of(match, port, path)) == words
        assert tfadam.torch.load_weights(port, path) is port


def test_the_line_for_a_penalty_is_whole(tmp_path):
    source = chain(keras, (4,), *(K.Dense(4, "tanh", kernel_regularizer="l2") for _ in range(6)))
    source.save(path := tmp_path / "m.keras")
    model = nn.Sequential(*(each for _ in range(6) for each in (nn.Linear(4, 4), nn.Tanh())))
    names = {"model": tfadam.torch.load_weights(model, path), "loss": 0}
    exec(re.search("`(.*)`", points_of(match, model, path))[1], names)
    assert names["loss"].item() == pytest.approx(float(sum(source.losses)))


class Module(nnx.Module):
    def __init__(self, step=lambda x: x, rate=0.3, dtype=None, **norm):
        rngs = nnx.Rngs(0)
        self.a, self.b = nnx.Linear(4, 6, dtype=dtype, rngs=rngs), nnx.Linear(6, 2, dtype=dtype, rngs=rngs)
        self.norm = nnx.BatchNorm(6, epsilon=1e-3, dtype=dtype, rngs=rngs, **norm)
        self.dropout, self.step = nnx.Dropout(rate, rngs=rngs), step

    def __call__(self, x):
        return self.b(self.dropout(self.step(nnx.relu(self.norm(nnx.tanh(self.a(x)))))))


@jax.custom_vjp
def reversed_in_jax(x):
    return x


reversed_in_jax.defvjp(lambda x: (x, None), lambda _, gradient: (-gradient,))


def test_an_nnx_port(tmp_path):
    mlp(K2.BatchNormalization(), K2.ReLU(), K2.Dropout(0.3)).save(path := tmp_path / "m.h5")
    for port in Module(), Module(jax.jit(lambda x: x * 1)), Module(dtype=jax.numpy.bfloat16):
        tfadam.jax.resume_nnx(port, path, learning_rate=0.1)
    unfaithful = {
        r"rate 0.4 .*\(test_training.py": Module(rate=0.4),
        "use_running_average=False": Module(use_running_average=True),
        "momentum 0.9,": Module(momentum=0.9),
        "No gradient reaches the model's 'norm'": Module(jax.lax.stop_gradient),
        "gradient of the model's 'norm'": Module(reversed_in_jax),
    }
    for cause, port in unfaithful.items():
        with pytest.raises(ValueError, match=cause):
            tfadam.jax.resume_nnx(port, path, learning_rate=0.1)
    assert tfadam.jax.load_weights(port, path) is port
    np.testing.assert_array_equal(port.b.kernel[...], tf_keras.models.load_model(path).get_weights()[-2])


def test_a_function_has_gradients_and_no_mode(tmp_path):
    params = {
        name: {"kernel": np.zeros(shape, "f"), "bias": np.zeros(shape[1], "f")}
        for name, shape in (("a", (4, 6)), ("b", (6, 2)))
    }

    def function(step):
        dense = lambda params, x: x @ params["kernel"] + params["bias"]
        return lambda params, x: dense(params["b"], step(jax.numpy.tanh(dense(params["a"], x))))

    mlp().save(plain := tmp_path / "plain.h5")
    mlp(K2.Dropout(0.5, name="drop")).save(random := tmp_path / "random.h5")
    assert points_of(tfadam.jax.match, params, plain, apply=function(lambda x: x)) == ""
    assert "No gradient" in points_of(tfadam.jax.match, params, plain, apply=function(jax.lax.stop_gradient))
    assert re.match(
        "- unchecked: .* at 'drop'", points_of(tfadam.jax.match, params, random, apply=function(lambda x: x))
    )
    assert tfadam.jax.load_weights(params, random, apply=function(lambda x: x))["a"]["kernel"].any()


def fused_norm(x, training, momentum=0.9):
    """As `tf.layers` builds it."""
    return batch_normalization(x[:, None, None], momentum=momentum, training=training, fused=True)[:, 0, 0]


def plain_norm(x, training):
    return batch_normalization(x, momentum=0.9, training=training)


def flag(default=True):
    return v1.placeholder_with_default(default, ())


def reversed_in_a_graph(x):
    with v1.get_default_graph().gradient_override_map({"Identity": "Neg"}):
        return tf.identity(x)


NORM, DROPOUT = (lambda: normed(nn.BatchNorm1d(6, 1e-3, 0.1))), (lambda: in_training(lambda x: F.dropout(x, 0.3)))
PLAIN, OTHER_MOMENTUM = (lambda: between(lambda net, x: x)), (lambda: normed(nn.BatchNorm1d(6, 1e-3, 0.5)))
# The step between two dense layers, its faithful port, the point that stays open for that, and an unfaithful one.
IN_A_GRAPH = {
    "a fused norm": (lambda x: fused_norm(x, True), NORM, "", OTHER_MOMENTUM),
    "a fused norm in a branch": (lambda x: fused_norm(x, flag()), NORM, "", OTHER_MOMENTUM),
    "a norm": (lambda x: plain_norm(x, True), NORM, "", OTHER_MOMENTUM),
    "a norm in a branch": (lambda x: plain_norm(x, flag()), NORM, "", OTHER_MOMENTUM),
    "a norm in inference": (lambda x: fused_norm(x, False), lambda: normed(StaysInEval(6, 1e-3)), "", NORM),
    "dropout": (lambda x: tf.nn.dropout(x, 0.3), DROPOUT, "", PLAIN),
    "dropout in a branch": (lambda x: tf.cond(flag(), lambda: tf.nn.dropout(x, 0.3), lambda: x), DROPOUT, "", PLAIN),
    "a flag for testing": (
        lambda x: tf.cond(flag(False), lambda: x, lambda: tf.nn.dropout(x, 0.3)),
        DROPOUT,
        "",
        PLAIN,
    ),
    "a rate that is fed": (lambda x: tf.nn.dropout(x, flag(0.3)), DROPOUT, "rate the run fed", None),
    "a stopped gradient": (
        lambda x: x + tf.stop_gradient(x),
        lambda: between(lambda net, x: x + x.detach()),
        "",
        lambda: between(lambda net, x: 2 * x),
    ),
    "a gradient of its own": (reversed_in_a_graph, PLAIN, "a gradient of the program's own", None),
}


@pytest.mark.parametrize("name", IN_A_GRAPH)
def test_a_graph_of_tensorflow_1(name, tmp_path, monkeypatch):
    step, faithful, still_open, unfaithful = IN_A_GRAPH[name]
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)

    def predict(x):
        hidden = step(dense_in_a_session(x, "a", 6))
        return hidden @ v1.get_variable("b/kernel", (6, 2)) + v1.get_variable("b/bias", (2,))

    session_run(predict, batches((4,), (2,))[: STOP + 1], path := tmp_path / "model")
    points = points_of(match, faithful(), path)
    assert still_open in points if still_open else points == ""
    assert unfaithful is None or "- layers: " in points_of(match, unfaithful(), path)


def test_a_sigmoid_before_a_squared_error_in_a_graph(tmp_path):
    predict = lambda x: tf.sigmoid(x @ v1.get_variable("kernel", (4, 2)) + v1.get_variable("bias", (2,)))
    session_run(predict, batches((4,), (2,))[: STOP + 1], path := tmp_path / "model")
    assert "lacks the last sigmoid" in points_of(match, nn.Linear(4, 2), path)
    tfadam.torch.load_weights(nn.Linear(4, 2), path)


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, self.training)


BLOCKS = [
    (lambda: K2.Dense(4, "tanh"), lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh())),
    (lambda: K2.Dense(4, "elu", trainable=False), lambda: nn.Sequential(nn.Linear(4, 4), nn.ELU())),
    (lambda: K2.BatchNormalization(momentum=0.9), lambda: nn.BatchNorm1d(4, 1e-3)),
    (lambda: K2.BatchNormalization(trainable=False), lambda: StaysInEval(4, 1e-3)),
    (lambda: K2.LayerNormalization(), lambda: nn.LayerNorm(4, 1e-3)),
]
CHANGES = [
    lambda block: block,
    lambda block: nn.Sequential(block, Step(lambda x, training: x.detach())),
    lambda block: nn.Sequential(block, Step(lambda x, training: 0.95 * x + 0.05 * x.detach())),
    lambda block: nn.Sequential(block, Step(lambda x, training: x * 1.01 if training else x)),
    lambda block: nn.Sequential(block, Step(lambda x, training: x - x.mean(0) if training else x)),
    lambda block: nn.Sequential(block, nn.Dropout(0.02)),
    lambda block: nn.Sequential(Step(lambda x, training: x.roll(1, 0) if training else x), block),
    lambda block: StaysInEval(4, 1e-3) if type(block) is nn.BatchNorm1d else block.requires_grad_(False),
    lambda block: nn.BatchNorm1d(4, 1e-3) if type(block) is StaysInEval else block.double().float(),
]


@pytest.mark.parametrize("seed", range(8))
def test_a_random_port_with_a_random_change_is_refused_or_has_the_next_ten_losses(seed, tmp_path):
    pick, data = random.Random(seed), batches((4,), (4,))
    blocks = [*(pick.choice(BLOCKS) for _ in range(3)), BLOCKS[0]]
    tf_keras.utils.set_random_seed(seed)
    source = chain(tf_keras, (4,), *(in_keras() for in_keras, _ in blocks))
    losses = keras_run(source, tf_keras.optimizers.legacy.Adam(0.01, epsilon=1e-3), data, path := tmp_path / "m.h5")
    for change in CHANGES:
        port, place = nn.Sequential(*(in_torch() for _, in_torch in blocks)), pick.randrange(len(blocks))
        port[place] = change(port[place])
        try:
            optimizer = resume(port, path)
        except ValueError as error:
            assert ("- layers: " in str(error), change is CHANGES[0]) == (True, False)
        else:
            assert_same_losses(torch_losses(port.train(), optimizer, data[STOP:]), losses)
