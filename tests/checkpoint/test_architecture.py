"""A weights file with the text of Keras's `to_json` beside it."""

import json

import keras
import numpy as np
import pytest
import tf_keras
import torch
from torch import nn

import tfadam
from tfadam import checkpoint

X = np.random.default_rng(0).standard_normal((3, 4), np.float32)


def chain(k, units=4):
    layers = k.layers.Dense(units, "tanh"), k.layers.Dropout(0.5), k.layers.Dense(4, "relu"), k.layers.Dense(2)
    return k.Sequential([k.Input((4,)), *layers])


def graph(k):
    x = k.Input((4,))
    return k.Model(x, k.layers.Dense(2)(k.layers.Dense(4, "relu")(k.layers.Dense(4, "tanh")(x))))


def nested(k):
    return k.Sequential([k.Input((4,)), graph(k)])


def port(first=nn.Tanh):
    return nn.Sequential(nn.Linear(4, 4), first(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))


@pytest.mark.parametrize("build", [chain, graph, nested])
@pytest.mark.parametrize(("k", "name"), [(tf_keras, "w.h5"), (tf_keras, "ckpt"), (keras, "w.weights.h5")])
def test_a_port_is_checked_against_it(k, name, build, tmp_path):
    model = build(k)
    model.save_weights(str(tmp_path / name))
    described = model if build is nested else build(k)  # whose layers have later numbers in their names
    (tmp_path / "model.json").write_text(described.to_json())
    run = checkpoint.read(tmp_path / name, architecture=tmp_path / "model.json")
    filled = tfadam.torch.load_weights(port(), run)
    np.testing.assert_allclose(filled(torch.tensor(X)).detach(), model(X), atol=1e-6)
    with pytest.raises(ValueError, match="outputs: "):
        tfadam.torch.load_weights(port(first=nn.Sigmoid), run)


@pytest.fixture
def saved(tmp_path):
    model = chain(tf_keras)
    model.save_weights(str(tmp_path / "w.h5"))
    return model, tmp_path / "w.h5", tmp_path / "model.json"


@pytest.mark.parametrize(
    "spell", [str.encode, lambda text: text.encode("utf-16"), lambda text: json.dumps(text).encode()]
)
def test_inspect_shows_it_however_it_was_written(spell, saved, command):
    model, weights, described = saved
    described.write_bytes(spell(model.to_json()))
    assert "rate=0.5" in command("inspect", weights, "--model", "--architecture", described)
    assert "--architecture" in command("inspect", described, fails=True)


@pytest.mark.parametrize(("k", "name"), [(tf_keras, "w.h5"), (tf_keras, "ckpt"), (keras, "w.weights.h5")])
def test_that_of_another_model_is_refused(k, name, tmp_path):
    chain(k).save_weights(str(tmp_path / name))
    longer, shorter = chain(k), chain(k)
    longer.add(k.layers.Dense(2))
    shorter.pop()
    for other in chain(k, units=5), longer, shorter:
        (tmp_path / "model.json").write_text(other.to_json())
        with pytest.raises(checkpoint.CheckpointError, match="does not describe the weights"):
            checkpoint.read(tmp_path / name, architecture=tmp_path / "model.json")


def test_what_is_no_architecture_is_refused(saved):
    model, weights, described = saved
    with pytest.raises(checkpoint.CheckpointError, match="cannot be read"):
        checkpoint.read(weights, architecture=described)
    for text, message in [("class_name: Sequential", "is not JSON"), ('{"units": 4}', "describes no Sequential")]:
        described.write_text(text)
        with pytest.raises(checkpoint.CheckpointError, match=message):
            checkpoint.read(weights, architecture=described)

    model.save(str(weights))
    described.write_text(model.to_json())
    assert checkpoint.read(weights, architecture=described).weights
    described.write_text(model.to_json().replace("tanh", "relu"))
    with pytest.raises(checkpoint.CheckpointError, match="an architecture of its own"):
        checkpoint.read(weights, architecture=described)
