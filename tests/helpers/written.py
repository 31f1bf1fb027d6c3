"""Writing a Keras model with `tfadam port`, and comparing what was written with real Keras."""

import contextlib
import io
import runpy
import subprocess
from unittest import mock

import keras
import numpy as np
import pytest
import ruff
import tensorflow as tf
import tf_keras
import torch
from layer_table import randomize
from support import ROOT

from tfadam._cli import main
from tfadam._model.ops import DrawKind
from tfadam.torch._resume.passes.trial import _Draws

# The first is for tables that Keras 3 trained, and the second for its .h5, whose moments have no names.
OF_THE_OPTIMIZER = ["gradients", "assumed"]
KERAS_BY_FILE = {"run.h5": tf_keras, "run.keras": keras}
in_each_keras = pytest.mark.parametrize(("file", "k"), KERAS_BY_FILE.items(), ids=list(KERAS_BY_FILE))


def port(path, *options, fails=False):
    """Returns the names that the written file defines, with its text as "source" and the report as "said"."""
    output = path.with_suffix(".py")
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        status = main(["port", str(path), "-o", str(output), "--force", *map(str, options)])
    assert bool(status) == fails, said.getvalue()
    assert_is_clean(output)
    return runpy.run_path(str(output)) | {"source": output.read_text(), "said": said.getvalue()}


def assert_is_clean(path):
    """Under ruff's own defaults, and under the stricter rules of this project."""
    for options in (
        ["check", "--isolated"],
        ["check", "--config", ROOT / "pyproject.toml"],
        ["format", "--isolated", "--diff", "--line-length", "120"],
    ):
        done = subprocess.run([ruff.find_ruff_bin(), *options, "--no-cache", path], capture_output=True, text=True)
        assert not done.returncode, done.stdout + done.stderr


def arranged(array, shape):
    """Returns Keras's array with its channels where a tensor of this shape has them."""
    tensor = torch.tensor(np.asarray(array))
    options = [tensor.movedim(-1, 1), tensor.movedim(-1, 2), tensor] if tensor.ndim > 3 else [tensor]
    return next((each for each in options if each.shape[1:] == shape[1:]), options[0])


def as_list(tensors):
    return list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]


def numbers(shape, is_a_mask):
    """They depend only on the sample, so they are the same in any order of the other axes."""
    by_sample = np.arange(int(shape[0])) % 3
    values = by_sample != 1 if is_a_mask else by_sample * 0.7 - 0.4
    return np.broadcast_to(values.reshape(-1, *[1] * (len(shape) - 1)), tuple(map(int, shape))).astype(np.float32)


@contextlib.contextmanager
def with_the_same_draws(k):
    def dropout(x, rate, **_):
        return x * numbers(x.shape, is_a_mask=True) / (1 - rate)

    def normal(shape, mean=0.0, stddev=1.0, **_):
        return tf.cast(mean + stddev * numbers(shape, is_a_mask=False), "float32")

    def uniform(shape, **_):
        return tf.constant(numbers(shape, is_a_mask=True))

    if k is keras:
        in_keras = mock.patch.multiple(keras.src.backend.random, dropout=dropout, normal=normal, uniform=uniform)
    else:
        methods = {"dropout": dropout, "random_normal": normal, "random_uniform": uniform}
        in_keras = mock.patch.multiple(
            tf_keras.src.backend.RandomGenerator, **{name: staticmethod(each) for name, each in methods.items()}
        )
    with in_keras, _Draws(lambda draw: numbers(draw.shape, draw.kind is DrawKind.MASK)):
        yield


def keras_outputs(model, inputs, training=False):
    tensors = list(map(tf.constant, inputs))
    return model(tensors if len(tensors) > 1 else tensors[0], training=training)


def keras_step(model, inputs, targets):
    with tf.GradientTape() as tape:
        outputs = keras_outputs(model, inputs, training=True)
        loss = model.compute_loss(y=tf.nest.pack_sequence_as(outputs, list(map(tf.constant, targets))), y_pred=outputs)
    weights = model.trainable_variables
    # Dense gradients, since Keras 3 squares the repeated rows of a sparse one before it sums them.
    gradients = [
        tf.zeros_like(w) if g is None else tf.convert_to_tensor(g)
        for g, w in zip(tape.gradient(loss, weights), weights)
    ]
    model.optimizer.apply_gradients(zip(gradients, weights))
    return float(tf.reduce_sum(loss))


def random_targets(model, inputs):
    random = np.random.default_rng(0)
    outputs = tf.nest.flatten(keras_outputs(model, inputs))
    return [random.standard_normal(each.shape).astype(each.dtype.name) for each in outputs]


def trained(model, inputs, targets, path):
    for _ in range(2):
        keras_step(model, inputs, targets)
    model.save(str(path))
    return path


def saved_run(k, model, inputs, path, loss="mse", targets=None, **of_compile):
    """Gives the model random weights, trains it for two steps, and returns the targets that it took."""
    randomize(model)
    model.compile(k.optimizers.Adam(0.01), loss, **of_compile)
    targets = targets or random_targets(model, inputs)
    trained(model, inputs, targets, path)
    return targets


def assert_goes_on_as_keras(
    written, model, inputs, targets, last=lambda y: y, names=None, tolerance=1e-4, steps=10, accept=(), **settings
):
    """Compares the outputs in inference, and the losses in training. `last` is what the model leaves to the loss."""
    k = tf_keras if isinstance(model, tf_keras.Model) else keras
    port, optimizer = written["load"](accept=[*OF_THE_OPTIMIZER, *accept], **settings)
    tensors = [arranged(*both) for both in zip(inputs, (each.shape for each in as_list(written["CHECKS"]["example"])))]

    with with_the_same_draws(k), torch.no_grad():
        outputs, expected = as_list(port.eval()(*tensors)), tf.nest.flatten(keras_outputs(model, inputs))
    gaps = [
        float((last(a) - arranged(b, a.shape)).abs().max() / max(1, np.abs(b).max()))
        for a, b in zip(outputs, expected, strict=True)
    ]
    assert {name: gap for name, gap in zip(names or range(len(gaps)), gaps) if not gap < tolerance} == {}
    labels = [arranged(each, output.shape) for each, output in zip(targets, outputs)]
    ours, theirs = [], []
    with with_the_same_draws(k):
        for _ in range(steps):
            optimizer.zero_grad()
            loss = written["loss"](port.train(), *tensors, *labels)
            loss.backward()
            optimizer.step()
            ours.append(loss.item())
            theirs.append(keras_step(model, inputs, targets))
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 10)
    return port
