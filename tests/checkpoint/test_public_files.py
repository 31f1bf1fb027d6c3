"""Checkpoints that other people published, in the folder that TFADAM_CORPUS names."""

import hashlib
import json
import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from resuming import assert_same_losses, batches, channels_first, keras_losses, torch_losses
from torch import nn

import tfadam
from tfadam import checkpoint

if not os.environ.get("TFADAM_CORPUS"):
    pytest.skip("TFADAM_CORPUS does not name the folder of public checkpoints", allow_module_level=True)
CORPUS = Path(os.environ["TFADAM_CORPUS"])
MANIFEST = {entry["name"]: entry for entry in json.loads((CORPUS / "manifest.json").read_text())["checkpoints"]}
LACK_THEIR_LATEST = ("tf1-single", "tf2-gan-variables", "v1-single-file")
every_file = pytest.mark.parametrize("name", MANIFEST)


def described(tensors):
    def describe(array):
        is_text = array.dtype == object
        digest = hashlib.sha256(b"".join(array.ravel()) if is_text else array.tobytes()).hexdigest()
        return {"dtype": "string" if is_text else array.dtype.name, "shape": list(array.shape), "sha256": digest}

    return {key: describe(array) for key, array in tensors.items()}


def expected_tensors(name):
    return json.loads((CORPUS / name / "expected.json").read_text())["tensors"]


def path_of(name):
    return CORPUS / name / MANIFEST[name]["open"]


def adams(name):
    return [optimizer for optimizer in MANIFEST[name]["optimizers"] if optimizer["kind"] == "adam"]


@every_file
def test_hashes_by_path_and_by_folder(name):
    assert described(checkpoint.read(path_of(name)).tensors) == expected_tensors(name)
    if name in LACK_THEIR_LATEST:
        with pytest.raises(checkpoint.CheckpointError, match="its files are missing"):
            checkpoint.read(CORPUS / name)
    else:
        assert described(checkpoint.read(CORPUS / name).tensors) == expected_tensors(name)


@every_file
def test_pairings_steps_and_settings(name):
    owners = {slot["variable"]: adam.get("beta1_power_key") for adam in adams(name) for slot in adam["variables"]}
    ck = checkpoint.read(path_of(name), owners=owners if name == "tf1-ddpg-doubled" else None)
    tensors = expected_tensors(name)
    assert len(ck.optimizers) == len(adams(name))
    for state, adam in zip(ck.optimizers, adams(name)):
        for slot in "mv":
            assert described(getattr(state, slot)) == {v["variable"]: tensors[v[slot]] for v in adam["variables"]}
            assert not {v[slot] for v in adam["variables"]} & ck.weights.keys()
        assert state.m.keys() <= ck.weights.keys()
        assert state.step == adam.get("iterations", adam.get("steps_from_beta2_power"))
        if "hyper_from_graph" in adam:
            assert (state.beta1_power, state.beta2_power) == (adam["beta1_power"], adam["beta2_power"])
            if list(ck.path.parent.glob("*.meta")):
                assert [state.settings[key] for key in ("learning_rate", "beta1", "beta2", "epsilon")] == list(
                    adam["hyper_from_graph"].values()
                )
                assert state.assumed == ()
            else:
                assert {"beta1", "beta2", "epsilon"} <= set(state.assumed)


def test_ambiguous_ownership_is_reported(command):
    ck = checkpoint.read(CORPUS / "tf1-ddpg-doubled")
    with pytest.warns(UserWarning, match="ambiguous"):
        assert [len(state.m) for state in ck.optimizers] == [0, 0]
    assert len(ck.unpaired) == 40
    settled = command("inspect", ck.path, "--json", "--owner", "", "cnn_window_3_no_batch_norm/beta1_power")
    assert json.loads(settled)["unpaired"] == []


@every_file
@pytest.mark.filterwarnings("ignore:.*ambiguous")
def test_strip_and_convert(name, tmp_path, command):
    def numeric(tensors):
        return {key: value for key, value in described(tensors).items() if value["dtype"] != "string"}

    ck = checkpoint.read(path_of(name))
    command("strip", ck.path, tmp_path / "stripped")
    stripped = checkpoint.read(tmp_path / "stripped")
    assert (stripped.format, numeric(stripped.tensors)) == (ck.format, numeric(ck.weights))
    assert not any(state.m for state in stripped.optimizers)

    command("convert", ck.path, tmp_path / "all.safetensors", "--state")
    converted = checkpoint.read(tmp_path / "all.safetensors")
    assert (numeric(converted.weights), converted.unpaired) == (numeric(ck.weights), ck.unpaired)
    summary = lambda state: (described(state.v), state.step, state.beta2_power, state.settings, state.assumed)
    assert list(map(summary, converted.optimizers)) == list(map(summary, ck.optimizers))


def continued_in_tensorflow(ck, stored, keys, predict, data):
    """TensorFlow's own optimizer, given the stored state, is the oracle."""
    variables = [tf.Variable(ck.weights[key]) for key in keys]
    optimizer = tf.compat.v1.train.AdamOptimizer(stored.settings["learning_rate"])
    optimizer._create_slots(variables)
    for power, value in zip(optimizer._get_beta_accumulators(), (stored.beta1_power, stored.beta2_power)):
        power.assign(value)
    for key, variable in zip(keys, variables):
        optimizer.get_slot(variable, "m").assign(stored.m[key])
        optimizer.get_slot(variable, "v").assign(stored.v[key])
    losses = []
    for x, y in data:
        loss = lambda x=x, y=y: tf.reduce_mean((predict(x, *variables) - y) ** 2)
        losses.append(float(loss()))
        optimizer.minimize(loss, var_list=variables)
    return losses


def test_resume_a_v1_file_of_unnamed_variables():
    def predict(x, kernel, dense, bias, dense_bias):
        image = tf.nn.max_pool(tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME") + bias), 2, 2, "VALID")
        return tf.reshape(image, (len(x), -1)) @ dense + dense_bias

    ck, data = checkpoint.read(CORPUS / "v1-single-file/cnn_simple.ckpt-2"), batches((28, 28, 1), (10,))[:10]
    model = nn.Sequential(
        nn.Conv2d(1, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12544, 10)
    )
    losses = torch_losses(
        model, tfadam.torch.resume(model, ck, example=channels_first(data[0][0])), data, channels_first
    )
    np.testing.assert_allclose(
        losses, continued_in_tensorflow(ck, ck.optimizers[0], list(ck.weights), predict, data), rtol=1e-5
    )


def test_resume_the_critic_of_a_ppo_agent():
    def predict(x, *variables):
        for kernel, bias in zip(variables[0:4:2], variables[1:4:2]):
            x = tf.nn.relu(x @ kernel + bias)
        return x @ variables[4] + variables[5]

    ck, data = checkpoint.read(CORPUS / "tf1-ppo-scoped"), batches((2,), (1,))[:10]
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    keys = [f"critic/{layer}/{role}" for layer in ("dense", "dense_1", "dense_2") for role in ("kernel", "bias")]
    (stored,) = (state for state in ck.optimizers if keys[0] in state.m)
    losses = torch_losses(model, tfadam.torch.resume(model, ck), data)
    np.testing.assert_allclose(losses, continued_in_tensorflow(ck, stored, keys, predict, data), rtol=1e-5)


def test_resume_a_keras_3_file_as_keras_itself_continues_it():
    path, data = CORPUS / "keras3-zip/PT_data_2_10_10_2_relu.keras", batches((2,), (2,))[:10]
    original = keras.models.load_model(path)
    model = nn.Sequential(nn.Linear(2, 10), nn.ReLU(), nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 2))
    assert_same_losses(
        torch_losses(model, tfadam.torch.resume(model, path), data), keras_losses(original, original.optimizer, data)
    )
