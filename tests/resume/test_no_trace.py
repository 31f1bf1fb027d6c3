"""A check leaves no trace in the port, nor in any random state."""

import contextlib
import pickle
import random
import types

import keras
import numpy as np
import pytest
import torch
from flax import nnx
from networks import chain
from torch import nn

import tfadam


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    chain(keras, (4,), keras.layers.Dense(2, "tanh")).save(file := tmp_path_factory.mktemp("run") / "m.keras")
    return file


def random_states():
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


class Restless(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.activation = nn.Linear(4, 2), activation
        self.state, self.seen, self.total = None, [], torch.zeros(2)
        self.cache = types.SimpleNamespace(rows={}, counts=np.zeros(1))
        self.generators = torch.Generator(), np.random.default_rng(0)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("table", None)

    def forward(self, x):
        y = self.state = self.cache.rows[len(x)] = self.activation(self.linear(x))
        self.seen.append(random.random() + np.random.rand() + self.generators[1].random())
        self.table = self.new = torch.rand(3) + torch.rand(3, generator=self.generators[0])
        self.total.data += 1
        self.cache.counts += 1
        self.calls += 1
        self.extra = nn.Identity()
        return y

    def contents(self):
        held = self.state, self.seen, self.total, self.cache, self.calls, self.table, list(vars(self)), str(self)
        return repr(held), self.generators[0].get_state().tolist(), self.generators[1].bit_generator.state


@pytest.mark.parametrize("example", [None, torch.ones(1, 4), torch.ones(1, 5)])
@pytest.mark.parametrize("activation", [torch.tanh, torch.relu])
def test_in_torch(activation, example, path):
    model = Restless(activation)
    before = model.contents(), random_states()
    is_right = activation is torch.tanh and (example is None or example.shape == (1, 4))
    with contextlib.nullcontext() if is_right else pytest.raises(ValueError, match="Nothing was changed"):
        tfadam.torch.resume(model, path, example=example, lr=0.1)
    assert (model.contents(), random_states()) == before


def test_a_forward_that_writes_to_its_weights(path):
    model = nn.Embedding(9, 2, max_norm=0.1)
    before = model.weight.detach().clone()
    with pytest.raises(ValueError, match="Nothing was changed"):
        tfadam.torch.resume(model, path, example=torch.tensor([1, 2]), lr=0.1)
    assert torch.equal(model.weight, before)


def test_lazy_modules_are_built_only_by_a_resume_that_succeeds(path):
    model, options = nn.Sequential(nn.LazyLinear(2), nn.ReLU()), {"example": torch.ones(1, 4), "lr": 0.1}
    before = str(model), random_states()
    tfadam.torch.match(model, path, **options)
    with pytest.raises(ValueError, match="- outputs: "):
        tfadam.torch.resume(model, path, **options)
    assert (str(model), random_states()) == before
    model[1] = nn.Tanh()
    tfadam.torch.resume(model, path, **options)
    assert (type(model[0]), model[0].weight.shape, random_states()) == (nn.Linear, (2, 4), before[1])


def test_in_keras(path):
    class Remembering(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.last, self.seen = None, []

        def call(self, x):
            self.last = x
            self.seen.append(random.random())
            return keras.ops.tanh(x)

    model = chain(keras, (4,), keras.layers.Dense(2), layer := Remembering())
    before = id(layer.last), list(layer.seen), random_states()
    tfadam.keras.resume(model, path, learning_rate=0.1)
    assert (id(layer.last), list(layer.seen), random_states()) == before


def test_in_nnx(path):
    class Remembering(nnx.Module):
        def __init__(self):
            self.linear, self.rngs, self.notes = nnx.Linear(4, 2, rngs=nnx.Rngs(0)), nnx.Rngs(1), {"calls": 0}

        def __call__(self, x):
            self.notes["calls"] += 1 + random.random()
            self.rngs()
            return nnx.tanh(self.linear(x))

    model = Remembering()
    before = random_states()
    tfadam.jax.resume_nnx(model, path, learning_rate=0.1)
    assert (model.notes, model.rngs.default.count[...], random_states()) == ({"calls": 0}, 0, before)
