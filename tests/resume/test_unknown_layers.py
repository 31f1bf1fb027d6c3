"""A layer that cannot be run: its neighbours are still checked, and a choice that it leaves open is refused."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from networks import Net
from torch import nn

from tfadam.torch import match, resume

K = tf_keras.layers


def residual(x):
    x = K.Lambda(lambda x: 2 * x)(K.Dense(5)(x))
    return x + K.Dense(5)(K.Dense(6, "tanh")(x))


def residual_port(net, x, activation):
    x = 2 * net.a(x)
    return x + net.c(activation(net.b(x)))


def two_results(x):
    left, right = K.Lambda(lambda x: tf.split(x, 2, 1))(K.Dense(6)(x))
    return K.Dense(4)(K.Concatenate()([K.Dense(5, "tanh")(left), K.Dense(5)(right)]))


def two_results_port(net, x, activation):
    left, right = net.a(x).chunk(2, 1)
    second = net.c(right)
    return net.d(torch.cat([activation(net.b(left)), second], 1))


def eight_groups(x):
    parts = [K.Lambda(lambda x, start=start: x[:, start : start + 2])(x) for start in range(0, 16, 2)]
    return K.Dense(4)(K.Concatenate()([K.Dense(3, "tanh")(part) for part in parts]))


def eight_groups_port(net, x, activation):
    return net.last(torch.cat([activation(layer(part)) for layer, part in zip(net.groups, x.chunk(8, 1))], 1))


def sum_port(net, x, activation):
    join = torch.add if activation is torch.tanh else torch.mul  # here the fault is in the sum
    return net.b(nn.functional.elu(join(x, net.a(x))).square())


def images(x):
    x = K.Conv2D(6, 1, activation="tanh")(K.Lambda(lambda x: x * x)(K.Conv2D(5, 1)(x)))
    return K.GlobalAveragePooling2D()(K.Conv2D(7, 1)(x))


# The input's shape, the stored model, the port's forward pass, and its modules.
CASES = {
    "a slice": (
        (4,),
        lambda x: K.Dense(4)(K.Dense(5, "tanh")(K.Lambda(lambda x: x[:, :3])(K.Dense(6)(x)))),
        lambda net, x, activation: net.c(activation(net.b(net.a(x)[:, :3]))),
        {"a": nn.Linear(4, 6), "b": nn.Linear(3, 5), "c": nn.Linear(5, 4)},
    ),
    "an activation before it": (
        (4,),
        lambda x: K.Dense(4)(K.Lambda(lambda x: x * x)(K.Dropout(0.0)(K.Dense(6, "tanh")(x)))),
        lambda net, x, activation: net.b(activation(net.a(x)).square()),
        {"a": nn.Linear(4, 6), "b": nn.Linear(6, 4)},
    ),
    "a sum before an activation": (
        (4,),
        lambda x: K.Dense(4)(K.Lambda(lambda x: x * x)(K.ELU()(x + K.Dense(4)(x)))),
        sum_port,
        {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)},
    ),
    "an activation that changes nothing": (
        (4,),
        lambda x: K.Dense(4, "tanh")(K.Lambda(lambda x: x * x)(K.ReLU()(K.Dense(6, "relu")(x)))),
        lambda net, x, activation: activation(net.b(net.a(x).relu().square())),
        {"a": nn.Linear(4, 6), "b": nn.Linear(6, 4)},
    ),
    "two takers": ((4,), residual, residual_port, {"a": nn.Linear(4, 5), "b": nn.Linear(5, 6), "c": nn.Linear(6, 5)}),
    "two results": (
        (4,),
        two_results,
        two_results_port,
        {"a": nn.Linear(4, 6), "b": nn.Linear(3, 5), "c": nn.Linear(3, 5), "d": nn.Linear(10, 4)},
    ),
    "eight groups": (
        (16,),
        eight_groups,
        eight_groups_port,
        {"groups": nn.ModuleList(nn.Linear(2, 3) for _ in range(8)), "last": nn.Linear(24, 4)},
    ),
    "images": (
        (3, 4, 2),
        images,
        lambda net, x, activation: net.c(activation(net.b(net.a(x.permute(0, 3, 1, 2)).square()))).mean((2, 3)),
        {"a": nn.Conv2d(2, 5, 1), "b": nn.Conv2d(5, 6, 1), "c": nn.Conv2d(6, 7, 1)},
    ),
}


def saved(shape, compute, path):
    """Returns an input, and Keras's output on it."""
    tf_keras.utils.set_random_seed(0)
    inputs = tf_keras.Input(shape)
    source = tf_keras.Model(inputs, compute(inputs))
    source.save(path)
    x = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    return torch.tensor(x), source(x).numpy()


@pytest.mark.parametrize("name", CASES)
def test_its_neighbours_are_checked(name, tmp_path):
    shape, compute, forward, modules = CASES[name]
    x, expected = saved(shape, compute, path := tmp_path / "m.h5")
    with pytest.raises(ValueError, match="- outputs: "):
        resume(Net(lambda net, x: forward(net, x, torch.relu), **modules), path, example=x, lr=0.1)
    model = Net(lambda net, x: forward(net, x, torch.tanh), **modules)
    assert {row.evidence for row in match(model, path, example=x, lr=0.1)} == {"outputs agree"}
    with pytest.raises(ValueError, match=r"- unchecked: .*'lambda"):
        resume(model, path, example=x, lr=0.1)
    resume(model, path, example=x, lr=0.1, accept="unchecked")
    np.testing.assert_allclose(model(x).detach(), expected, atol=1e-6)


@pytest.mark.parametrize(
    "halves",
    [
        lambda x: [K.Lambda(lambda x: x[:, :3])(x), K.Lambda(lambda x: x[:, 3:])(x)],
        lambda x: K.Lambda(lambda x: tf.split(x, 2, 1))(x),
    ],
    ids=["two layers", "two results"],
)
@pytest.mark.parametrize("join", [lambda a, b: a + b, lambda a, b: a * b], ids=["sum", "product"])
def test_branches_that_only_unknown_layers_tell_apart(halves, join, tmp_path):
    def compute(x):
        left, right = halves(x)
        return K.Dense(4)(join(K.Dense(5, name="user")(left), K.Dense(5, name="item")(right)))

    def port(left, right):
        forward = lambda net, x: net.last(join(getattr(net, right)(x[:, 3:]), getattr(net, left)(x[:, :3])))
        return Net(forward, **{left: nn.Linear(3, 5), right: nn.Linear(3, 5)}, last=nn.Linear(5, 4))

    x, expected = saved((6,), compute, path := tmp_path / "m.h5")
    with pytest.raises(ValueError, match="- order: Two pairings"):
        resume(port("a", "b"), path, lr=0.1)
    for model, options in (
        (port("user", "item"), {"accept": "unchecked"}),
        (port("a", "b"), {"names": {"user": "a"}, "accept": "unchecked"}),
        (port("a", "b"), {"example": x, "expected": expected}),
    ):
        resume(model, path, lr=0.1, **options)
        np.testing.assert_allclose(model(x).detach(), expected, atol=1e-6)


def test_a_mask_may_have_another_form_in_the_port(tmp_path):
    def compute(x):
        mask = K.Lambda(lambda x: tf.cast(x > 0, "float32"))(x)
        return K.Dense(3)(K.Multiply()([K.Dense(4)(x), mask]))

    x, expected = saved((4,), compute, path := tmp_path / "m.h5")
    model = Net(lambda net, x: net.b(net.a(x).masked_fill(x <= 0, 0)), a=nn.Linear(4, 4), b=nn.Linear(4, 3))
    resume(model, path, lr=0.1, accept="unchecked")
    np.testing.assert_allclose(model(x).detach(), expected, atol=1e-6)
