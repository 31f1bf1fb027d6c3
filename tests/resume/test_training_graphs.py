"""What a TensorFlow 1 graph says of its training comes along, or is an open point."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from networks import Net, dense_in_a_session
from resuming import STOP, assert_same_losses, batches, session_run, torch_losses
from support import ROOT
from torch import nn

import tfadam
from tfadam import checkpoint
from tfadam.torch import resume

v1 = tf.compat.v1
DATA = batches((4,), (2,))


def predict(x):
    return dense_in_a_session(dense_in_a_session(x, "first", 3), "second", 2)


def port():
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2), nn.Tanh())


class Training:
    """In the place of an optimizer, with a function from the loss and the variables to the training op."""

    def __init__(self, train):
        self.train = train

    def __call__(self):
        return self

    def minimize(self, loss, step):
        return self.train(loss, v1.trainable_variables())


def changing(change, make_optimizer=lambda: v1.train.AdamOptimizer(0.01)):
    return Training(lambda loss, each: make_optimizer().apply_gradients(zip(change(tf.gradients(loss, each)), each)))


def each(change):
    return changing(lambda gradients: list(map(change, gradients)))


def penalized(penalty):
    return Training(lambda loss, variables: v1.train.AdamOptimizer(0.01).minimize(loss + penalty(variables[0])))


def then(write):
    def train(loss, variables):
        with tf.control_dependencies([v1.train.AdamOptimizer(0.01).minimize(loss)]):
            return write(variables[0])

    return Training(train)


def twice(second):
    def train(loss, variables):
        first = v1.train.AdamOptimizer(0.01)
        return first.minimize(loss, var_list=variables[:2]), second(first).minimize(loss, var_list=variables[2:])

    return Training(train)


def under_a_misleading_scope(gradients):
    with tf.name_scope("clip_by_norm"):
        return [tf.identity(g) for g in gradients]


def with_an_unused_regularizer(loss, variables):
    v1.add_to_collection(v1.GraphKeys.REGULARIZATION_LOSSES, tf.nn.l2_loss(variables[0]))
    variables[0].assign(v1.placeholder("float32"))  # as code that loads weights has it
    return v1.train.AdamOptimizer(0.01).minimize(loss)


REPRODUCED = {
    "by value": each(lambda g: tf.clip_by_value(g, -0.01, 0.01, name="limited")),
    "by value, by hand": each(lambda g: tf.minimum(tf.maximum(g, -0.01), 0.01)),
    "by norm": each(lambda g: tf.clip_by_norm(g, tf.constant(0.02), name="limited")),
    "by global norm": changing(lambda gradients: tf.clip_by_global_norm(gradients, 0.05, name="limited")[0]),
    "not at all": changing(under_a_misleading_scope),
    "an unused regularizer": Training(with_an_unused_regularizer),
    "our own decay": lambda: tfadam.tensorflow.AdamOptimizer(0.01, weight_decay=0.02),
}
OPEN = {
    "one side": (each(lambda g: tf.clip_by_value(g, -1, 0.01)), "gradients"),
    "each row": (each(lambda g: tf.clip_by_norm(g, 0.02, axes=[0])), "gradients"),
    "only some": (changing(lambda g: [*tf.clip_by_global_norm(g[:2], 0.05)[0], *g[2:]]), "gradients"),
    "noise": (each(lambda g: g + tf.random.normal(g.shape)), "gradients"),
    "scaled": (each(lambda g: 3 * g), "gradients"),
    "l2": (penalized(lambda w: 0.5 * tf.nn.l2_loss(w)), r"regularizers: .*0.25 \* w.square.*'0.weight'"),
    "l1": (penalized(lambda w: 0.5 * tf.reduce_sum(tf.abs(w))), r"regularizers: .*0.5 \* w.abs"),
    "orthogonal": (penalized(lambda w: tf.reduce_sum(tf.matmul(w, w, transpose_a=True) ** 2)), "regularizers"),
    "clipped weights": (then(lambda w: w.assign(tf.clip_by_value(w, -1, 1))), "constraints: .*'0.weight'"),
    "SGD": (twice(lambda first: v1.train.GradientDescentOptimizer(0.1)), "optimizer: .*second/kernel.*SGD"),
    "Ftrl": (twice(lambda first: v1.train.FtrlOptimizer(0.1)), "optimizer: .*Ftrl"),
    "one Adam twice": (twice(lambda first: first), "optimizer: .*minimize"),
}


@pytest.mark.parametrize("case", REPRODUCED)
def test_what_the_graph_states_comes_along(case, tmp_path):
    expected, _ = session_run(predict, DATA, save_to=tmp_path / "ck", make_optimizer=REPRODUCED[case])
    model = port()
    assert_same_losses(torch_losses(model, resume(model, tmp_path), DATA[STOP:]), expected)


@pytest.mark.parametrize("case", OPEN)
def test_all_else_is_one_open_point(case, tmp_path):
    make_optimizer, point = OPEN[case]
    session_run(predict, DATA[: STOP + 1], save_to=tmp_path / "ck", make_optimizer=make_optimizer)
    with pytest.raises(ValueError, match=f"- {point}"):
        resume(port(), tmp_path)
    resume(model := port(), tmp_path, accept=point.partition(":")[0])
    assert all(param.requires_grad for param in model.parameters())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("lazy", {"lazy": True}),
        ("nadam", {"nesterov": True, "global_clipnorm": 0.25}),
        ("adamw", {"weight_decay": 0.125, "global_clipnorm": 0.25}),  # one variable has the global norm
    ],
)
def test_the_sparse_updates_of_tensorflow_1_15(name, settings):
    """`scripts/record_graphs.py` made these."""
    (stored,) = checkpoint.read(ROOT / "tests/fixtures/tf1.15-graphs" / name).optimizers
    shared = {"variant": "tf1", "learning_rate": 0.05, "beta1": 0.5, "beta2": 0.75, "epsilon": 0.01}
    assert stored.settings == pytest.approx(shared | settings)
    assert (stored.step, stored.assumed, stored.unsupported) == (3, (), ())
    resume(nn.Embedding(6, 2, sparse=True), stored)
    with pytest.raises(ValueError, match="sparse=True"):
        resume(nn.Embedding(6, 2), stored)


@pytest.mark.parametrize("strategy", ["mod", "div"])
def test_a_partitioned_embedding_with_only_sparse_updates(strategy, tmp_path, command):
    def look_up(ids):
        table = v1.get_variable("embedding", (11, 2), partitioner=v1.fixed_size_partitioner(3))
        return v1.nn.embedding_lookup(table, ids[:, 0], partition_strategy=strategy)

    def losses(path, accept=(), **keywords):
        model = Net(lambda net, ids: net.table(ids[:, 0]), table=nn.Embedding(11, 2))
        optimizer = resume(model, path, accept=["unchecked", *accept], **keywords)
        tfadam.torch.save(model, optimizer, tmp_path / "back/ck", like=path, force=True)
        assert np.array_equal(*(checkpoint.read(each).weights["embedding"] for each in (path, tmp_path / "back/ck")))
        return torch_losses(model, optimizer, data[STOP:], torch.tensor)

    data = batches((1,), (2,), vocabulary=11)
    expected, _ = session_run(look_up, data, save_to=tmp_path / "ck")
    command("convert", tmp_path / "ck", tmp_path / "ck.safetensors", "--state")
    for path in tmp_path / "ck", tmp_path / "ck.safetensors":
        assert_same_losses(losses(path), expected)
    (tmp_path / "ck.meta").unlink()
    with pytest.raises(ValueError, match="partition_strategy"):
        losses(tmp_path / "ck", lr=0.01, accept=["assumed"])
    assert_same_losses(losses(tmp_path / "ck", lr=0.01, accept=["assumed"], layouts={"embedding": strategy}), expected)


@pytest.mark.parametrize("epsilon", [1e-3, 0.1])
def test_a_layer_norm_in_a_graph_whose_batch_size_is_fixed(epsilon, tmp_path):
    def normalized(x):
        hidden = dense_in_a_session(x, "first", 3)
        return dense_in_a_session(tf_keras.layers.LayerNormalization()(hidden), "second", 2)

    expected, _ = session_run(normalized, DATA, tmp_path / "model")
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.LayerNorm(3, epsilon), nn.Linear(3, 2), nn.Tanh())
    if epsilon == 1e-3:
        optimizer = resume(model, tmp_path / "model", example=torch.zeros(1, 4))
        assert_same_losses(torch_losses(model, optimizer, DATA[STOP:]), expected)
    else:
        with pytest.raises(ValueError, match=r"agree up to '0' and differ by .* at '2'"):
            resume(model, tmp_path / "model")


@pytest.mark.parametrize("norm_epsilon", [1e-3, 1e-6], ids=["fused", "by moments"])
def test_a_layer_norm_after_a_loop(norm_epsilon, tmp_path):
    """The loop cannot be run, and the norm's first steps have no counterpart in the model."""

    def predict(x):
        last = tf_keras.layers.SimpleRNN(5)(x)
        return dense_in_a_session(tf_keras.layers.LayerNormalization(epsilon=norm_epsilon)(last), "head", 2)

    def ported(epsilon):
        forward = lambda net, x: net.head(net.norm(net.rnn(x)[0][:, -1])).tanh()
        return Net(forward, rnn=nn.RNN(4, 5, batch_first=True), norm=nn.LayerNorm(5, epsilon), head=nn.Linear(5, 2))

    data = batches((3, 4), (2,))
    expected, _ = session_run(predict, data, tmp_path / "model")
    optimizer = resume(model := ported(norm_epsilon), tmp_path / "model", accept="unchecked")
    assert_same_losses(torch_losses(model, optimizer, data[STOP:]), expected)
    with pytest.raises(ValueError, match=r"outputs: .* at 'norm'"):
        resume(ported(epsilon=0.1), tmp_path / "model")
