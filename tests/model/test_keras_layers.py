"""The stored model of every case in the table, against real Keras 2 and 3, in inference and in training."""

import collections
import inspect
import itertools
import re
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from layer_table import DATA, WITH_A_MODE, cases, input_names, randomize, symbols

from tfadam import _model, checkpoint
from tfadam._model import ops
from tfadam._model.keras.call import LayerCall
from tfadam._model.keras.layers.registry import BUILDERS
from tfadam.checkpoint._read import contents_of

FORMATS = {"3.keras": keras, "3.h5": keras, "2.h5": tf_keras, "2.keras": tf_keras}


def numbers(shape, kind="random"):
    """The same for both sides, whatever the order in which they ask."""
    return getattr(np.random.default_rng(len(shape)), kind)(tuple(map(int, shape)), np.float32)


def our_numbers(node, draw):
    return (
        numbers(draw.shape) >= draw.rate if draw.kind is ops.DrawKind.MASK else numbers(draw.shape, "standard_normal")
    )


def with_our_numbers(k, masks):
    """Replaces the random numbers of a Keras, and counts the elements of its masks by their rate."""

    def dropout(x, rate, noise_shape=None, **_):
        shape = (
            x.shape
            if noise_shape is None
            else [own if size is None else size for size, own in zip(noise_shape, x.shape)]
        )
        masks[round(rate, 4)] += int(np.prod(shape))
        return x * (numbers(shape) >= rate) / (1 - rate)

    def normal(shape, mean=0.0, stddev=1.0, **_):
        return tf.cast(mean + stddev * numbers(shape, "standard_normal"), "float32")

    def uniform(shape, **_):
        return tf.constant(numbers(shape))

    if k is keras:
        return mock.patch.multiple(keras.src.backend.random, dropout=dropout, normal=normal, uniform=uniform)
    methods = {"dropout": dropout, "random_normal": normal, "random_uniform": uniform}
    return mock.patch.multiple(
        tf_keras.src.backend.RandomGenerator, **{name: staticmethod(each) for name, each in methods.items()}
    )


def stored_model(path):
    return _model.read(contents_of(checkpoint.read(path)))


@pytest.fixture(scope="module", params=[*FORMATS, *itertools.product(WITH_A_MODE, ["3.keras", "2.h5"])], ids=str)
def table(request, tmp_path_factory):
    """One model with an output for each case, and its stored model."""
    only, name = request.param if isinstance(request.param, tuple) else (None, request.param)
    k, path = FORMATS[name], tmp_path_factory.mktemp("table") / name
    k.backend.clear_session()
    chosen = {name: case for name, case in cases(k).items() if (name == only if only else name not in WITH_A_MODE)}
    inputs = symbols(k, [name for name in DATA if any(name in input_names(case) for case in chosen.values())])
    model = k.Model([*inputs.values()], [case(*map(inputs.get, input_names(case))) for case in chosen.values()])
    randomize(model)
    model.save(str(path))
    return k, model, list(chosen), stored_model(path)


def outputs_of(model, stored, training):
    return tf.nest.flatten(model([tf.constant(DATA[node.name]) for node in stored.graph.inputs], training=training))


def evaluation_of(stored, mode=None):
    fed = {node: DATA[node.name] for node in stored.graph.inputs}
    return _model.Evaluation(stored.graph, fed, stored.tensors.__getitem__, mode)


def differing(names, ours, theirs):
    def agrees(name, array, expected):
        tolerance = (2e-3 if name == "bicubic" else 3e-5) * np.abs(expected).max()
        return array is not None and array.shape == expected.shape and np.abs(array - expected).max() <= tolerance

    every = zip(names, ours, map(np.asarray, theirs), strict=True)
    return ", ".join(name for name, *both in every if not agrees(name, *both))


def test_outputs_shapes_and_masks_in_inference(table):
    _, model, names, stored = table
    assert [f"{each.name}: {each.op.reason}" for each in stored.layers if isinstance(each.op, ops.Opaque)] == []
    before = model.get_weights()
    expected = outputs_of(model, stored, training=False)
    model.set_weights(before)
    evaluation, outputs = evaluation_of(stored), stored.graph.outputs
    wrong = differing(names, map(evaluation.value, outputs), expected)
    assert not wrong, wrong
    assert {name: node.type.shape for name, node in zip(names, outputs)} == {
        name: (None, *each.shape[1:]) for name, each in zip(names, expected)
    }
    assert [name for name, node in zip(names, outputs) if node in stored.graph.output_masks] == [
        name for name, each in zip(names, expected) if getattr(each, "_keras_mask", None) is not None
    ]


def test_outputs_draws_statistics_and_penalties_in_training(table):
    k, model, names, stored = table
    before, masks = model.get_weights(), collections.Counter()
    with with_our_numbers(k, masks):
        expected = outputs_of(model, stored, training=True)
    after, their_penalty = model.get_weights(), float(sum(model.losses))
    model.set_weights(before)

    mode = _model.Pass(is_training=True, numbers_for=our_numbers)
    evaluation = evaluation_of(stored, mode)
    wrong = differing(names, map(evaluation.value, stored.graph.outputs), expected)
    assert not wrong, wrong
    our_masks = collections.Counter()
    for node, draws in mode.draws.items():
        for draw in (each for each in draws if each.rate and not isinstance(node.op, ops.AlphaDropout)):
            is_for_cudnn = getattr(node.op, "masks", None) is ops.DropoutMasks.ONE_FOR_EACH_STEP  # it uses one of four
            our_masks[round(draw.rate, 4)] += np.prod(draw.shape) * (node.op.gates if is_for_cudnn else 1)
    assert our_masks == masks

    moved = {}
    for (_, key), statistic in mode.statistics.items():
        old = moved.get(key, stored.tensors[key])
        moved[key] = old * statistic.momentum + statistic.value.reshape(old.shape) * (1 - statistic.momentum)
    ours = {stored.tensors[key].tobytes(): value for key, value in moved.items()}
    theirs = {old.tobytes(): new for old, new in zip(before, after) if not np.array_equal(old, new)}
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():  # a fused norm of Keras 2 follows the unbiased variance
        np.testing.assert_allclose(ours[key], value, atol=2e-4 if k is tf_keras else 1e-6)

    def penalty(regularizer, x):
        return regularizer.l1 * np.abs(x).sum() + regularizer.l2 * np.square(x).sum()

    terms = [penalty(each, stored.tensors[w.key]) for w in stored.weights.values() for each in w.penalties]
    for each in stored.graph.activity_penalties:
        terms.append(
            penalty(each.regularizer, evaluation.value(each.node)) / (4 if each.is_divided_by_the_batch else 1)
        )
    assert sum(terms) == pytest.approx(their_penalty, rel=1e-5)


def constructor_arguments(cls):
    return set(inspect.signature(cls.__init__).parameters) - {"self", "args", "kwargs"}


@pytest.mark.parametrize("k", [keras, tf_keras])
def test_every_argument_of_a_layer_that_we_claim_is_accounted_for(k, tmp_path):
    k.backend.clear_session()
    inputs, L = symbols(k, DATA), k.layers
    outputs = [case(*map(inputs.get, input_names(case))) for case in cases(k).values()]
    augmentations = L.RandomFlip(), L.RandomZoom(0.1), L.RandomTranslation(0.1, 0.1), L.RandomRotation(0.1)
    outputs += [each(inputs["image"]) for each in (*augmentations, L.RandomContrast(0.1), L.RandomBrightness(0.1))]
    k.Model([*inputs.values()], outputs).save(str(tmp_path / "m.keras"))
    accounted_for = collections.defaultdict(set)
    with mock.patch.object(LayerCall, "check_all_was_read", autospec=True) as check:
        stored_model(tmp_path / "m.keras")
    for (call,), _ in check.call_args_list:
        for pattern in (each for each in BUILDERS if each.fullmatch(call.layer.class_name)):
            accounted_for[pattern] |= call.accounted_for
    claimed = {name: pattern for name in dir(L) for pattern in BUILDERS if pattern.fullmatch(name)}
    assert len(claimed) > 80
    lacking = {
        name: constructor_arguments(getattr(L, name)) - accounted_for[pattern] for name, pattern in claimed.items()
    }
    # The other augmentations are only compared with their like, and keep every setting as it is.
    usual = re.compile("(?!Rand|AugMix).*|Random(Flip|Zoom|Translation|Rotation|Contrast|Brightness)")
    assert {name: each for name, each in lacking.items() if each and usual.fullmatch(name)} == {}
