"""Written models of files from old versions of Keras, of public files, and of Keras's applications."""

import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from support import ROOT
from written import arranged, assert_goes_on_as_keras, port, random_targets, trained

import tfadam

OLD = ROOT / "tests/fixtures/old-keras"
CORPUS = os.environ.get("TFADAM_CORPUS")


def copied(path, tmp_path):
    return Path(shutil.copy(path, tmp_path / f"run{path.suffix}"))


def edited(name, tmp_path, attribute, edit):
    path = copied(OLD / name, tmp_path)
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs[attribute])
        edit(config)
        file.attrs[attribute] = json.dumps(config)
    return path


@pytest.mark.parametrize("path", sorted(OLD.glob("*.h5")), ids=lambda path: path.stem)
def test_a_file_of_an_old_keras_goes_on_as_that_did(path, tmp_path):
    written, recorded = port(copied(path, tmp_path)), np.load(path.with_suffix(".npz"))
    model, optimizer = written["load"]()
    x, y = arranged(recorded["x"], written["CHECKS"]["example"].shape), torch.tensor(recorded["y"])
    outputs = written["load_weights"]()(x).detach()
    outputs = outputs.softmax(1) if "returns logits" in " ".join(written["__doc__"].split()) else outputs
    np.testing.assert_allclose(outputs, recorded["outputs"], rtol=1e-4, atol=1e-6)
    for expected in recorded["losses"]:
        optimizer.zero_grad()
        loss = written["loss"](model, x, y)
        loss.backward()
        optimizer.step()
        assert loss.item() == pytest.approx(expected, rel=2e-4)


def test_a_loss_that_depends_on_a_version_which_the_file_does_not_tell_stays_open(tmp_path):
    name = "tf2.4.4-binary_loss_after_softmax.h5"
    written = port(edited(name, tmp_path, "training_config", lambda config: config.update(metrics=None)))
    with pytest.raises(
        ValueError, match=r"- loss: TensorFlow 2\.4 gave binary_crossentropy what goes into the softmax"
    ):
        written["load"]()


def test_an_activity_regularizer_that_old_keras_may_have_miscounted_stays_open(tmp_path):
    def regularize(config):
        convolution = config["config"]["layers"][0]["config"]["layers"][1]
        convolution["config"]["activity_regularizer"] = {"class_name": "L1L2", "config": {"l1": 0.1, "l2": 0.0}}

    with pytest.raises(ValueError, match="- regularizers: "):
        port(edited("2.2.4-nested_base.h5", tmp_path, "model_config", regularize))["load"]()


def test_a_convolution_of_theano_is_a_stub(tmp_path):
    """Theano turns its kernels round."""
    path = copied(OLD / "2.0.8-nested_base.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file.attrs["backend"] = "theano"
    assert "- Conv2D, for the layer" in port(path, fails=True)["said"]


PUBLIC = {
    "h5-keras20": "fer2013_mini_XCEPTION.02-0.52.hdf5",
    "h5-tfkeras": "str_ww_ref_model.h5",
    "keras2-zip": "idaes_keras_model.keras",
    "keras3-omlt": "keras_linear_2353.keras",
    "keras3-zip": "PT_data_2_10_10_2_relu.keras",
}


def opened_by_keras(k, path):
    """Keras 2 on Linux does not find the weights of a .keras from Windows, whose groups have backslashes."""
    if k is tf_keras and path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive, h5py.File(io.BytesIO(archive.read("model.weights.h5"))) as weights:
            model = k.Sequential.from_config(json.loads(archive.read("config.json"))["config"])
            groups = sorted(name for name in weights if "dense" in name)
            model.set_weights([each[()] for name in groups for each in weights[name]["vars"].values()])
        model.compile(loss="mse")
        return model
    model = k.models.load_model(path)
    for layer in model.layers:  # the gradient of such a layer in oneDNN ends the process
        if getattr(layer, "kernel_size", None) == (1, 1) and layer.strides == (2, 2):
            layer.convolution_op = lambda x, kernel: tf.nn.convolution(x[:, ::2, ::2], kernel)
    return model


@pytest.mark.skipif(not CORPUS, reason="TFADAM_CORPUS does not name the folder of public checkpoints")
@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_file(name, tmp_path):
    """Today's Keras does not restore every old optimizer, so the ten losses are of a new run from these weights."""
    k, path = keras if name.startswith("keras3") else tf_keras, copied(Path(CORPUS, name, PUBLIC[name]), tmp_path)
    model, written = opened_by_keras(k, path), port(path)
    assert "Checked: " in written["said"]
    data = [np.random.default_rng(0).random((4, *each.shape[1:]), np.float32) for each in model.inputs]
    targets = [np.abs(each) / np.abs(each).sum(-1, keepdims=True) for each in random_targets(model, data)]
    last = (lambda y: y.softmax(1)) if "last softmax" in " ".join(written["__doc__"].split()) else (lambda y: y)
    model.compile(k.optimizers.Adam(1e-4), model.loss)
    assert_goes_on_as_keras(written, model, data, targets, last, steps=1, accept=["optimizer"], lr=1e-4)
    again = trained(model, data, targets, tmp_path / ("again.keras" if k is keras else "again.h5"))
    assert_goes_on_as_keras(port(again), model, data, targets, last, tolerance=1e-3)


@pytest.mark.parametrize(
    ("k", "name", "file"),
    [(keras, "MobileNetV2", "run.keras"), (tf_keras, "ResNet50", "run.h5"), (keras, "EfficientNetB0", "run.keras")],
    ids=["MobileNetV2", "ResNet50", "EfficientNetB0"],
)
def test_an_application(k, name, file, tmp_path):
    """In float32, one rounding would grow to a percent of the third loss."""
    k.backend.clear_session()
    k.backend.set_floatx("float64")
    try:
        model = getattr(k.applications, name)(weights=None, input_shape=(33, 33, 3), classes=3)
        data, targets = [np.random.default_rng(0).random((4, 33, 33, 3))], [np.int64([0, 1, 2, 1])]
        model.compile(k.optimizers.Adam(1e-5), "sparse_categorical_crossentropy")
        written = port(trained(model, data, targets, tmp_path / file))
        assert_goes_on_as_keras(written, model, data, targets, last=lambda y: y.softmax(1))
    finally:
        k.backend.set_floatx("float32")
        k.backend.clear_session()


def test_a_sparse_table_is_refused_where_old_keras_clipped_the_sum_of_its_rows(tmp_path):
    path = copied(OLD / "2.2.4-clipped_text.h5", tmp_path)
    written = port(path)
    model = written["Model"]()
    model.embedding_1.sparse = True
    with pytest.raises(ValueError, match="- gradients: The run summed repeated rows"):
        tfadam.torch.resume(model, path, **written["CHECKS"])
