"""The ops of a TensorFlow 1 graph against real TensorFlow, the readers' limits, and `inspect --model`."""

import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from layer_table import DATA

from tfadam import _model, checkpoint
from tfadam._model import ops
from tfadam._model.ops.primitive import FUNCTION_OF_TENSORFLOW_OP, name_of
from tfadam._model.ops.recurrent import from_cudnn
from tfadam.checkpoint._read import contents_of

v1 = tf.compat.v1
RANDOM = np.random.default_rng(0)
INPUTS = {name: DATA[name][:2] for name in ("vector", "sequence", "image", "volume", "ids")}


def tensorflow_outputs(vector, sequence, image, volume, ids):
    def weight(*shape):
        return tf.Variable(RANDOM.standard_normal(shape, np.float32))

    x = vector @ weight(6, 6)
    positive, image = tf.abs(x) + 1, image * weight(4)
    on_each = [tf.negative, tf.square, tf.floor, tf.sign, tf.sin, tf.cos, tf.math.erf, tf.math.erfc, tf.nn.log_softmax]
    on_positive = [tf.sqrt, tf.math.rsqrt, tf.math.log, tf.math.log1p, tf.math.reciprocal]
    on_two = [tf.divide, tf.math.floordiv, tf.math.floormod, tf.math.squared_difference, tf.math.divide_no_nan]
    comparisons = [tf.equal, tf.not_equal, tf.less, tf.less_equal, tf.greater, tf.greater_equal]
    conditions = [compare(x, vector) for compare in comparisons]
    conditions += [(x > 0) & (vector > 0), (x > 0) | ~(vector > 0), tf.reduce_all(x > -9, 1, True)]
    ones = tf.ones_like(tf.shape(x), tf.float32)[0]
    return [
        *(function(x) for function in on_each),
        *(function(positive) for function in on_positive),
        *(function(x, positive) for function in on_two),
        *(tf.cast(condition, tf.float32) for condition in conditions),
        *(reduce(x, 1) for reduce in (tf.reduce_sum, tf.reduce_min, tf.reduce_prod)),
        positive**x / 1e6,
        v1.where(x > 0, x, vector),
        tf.where(x > 0, x, 0.0),
        tf.raw_ops.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=2.0),
        x + tf.raw_ops.ZerosLike(x=x) + tf.raw_ops.OnesLike(x=x) * ones,
        tf.matmul(x, weight(3, 6), transpose_b=True),
        tf.stack(tf.unstack(x, axis=1)[::-1], 1),
        tf.split(x, [2, -1], 1)[1],
        tf.squeeze(tf.expand_dims(x, 1), 1),
        tf.slice(x, [0, 1], [-1, 3]),
        x[:, None, 4:0:-2],
        tf.reverse(x, [1]),
        tf.tile(x, [1, 2]) + tf.fill(tf.shape(x)[:1], 2.0)[:, None],
        tf.reshape(x, (-1, 2, 3)),
        *(activation(x) for activation in (tf.nn.relu6, tf.nn.leaky_relu, tf.nn.selu, tf.nn.softsign)),
        x + tf.cast(tf.range(tf.shape(x)[1]), tf.float32),
        tf.one_hot(ids, 6) @ weight(6, 2),
        tf.nn.embedding_lookup(weight(6, 2), ids),
        tf.einsum("abc,cd->abd", sequence, weight(4, 2)),
        tf.pad(image, [(0, 0), (1, 2), (2, 0), (0, 0)], "REFLECT"),
        tf.nn.depth_to_space(image, 2),
        tf.nn.space_to_depth(image[:, :, :6], 2),
        tf.nn.atrous_conv2d(image, weight(2, 2, 4, 3), 2, "SAME"),
        tf.nn.conv2d_transpose(image, weight(3, 3, 2, 4), (2, 12, 13, 2), 2, "SAME"),
        tf.nn.conv3d(volume, weight(2, 2, 2, 2, 3), [1] * 5, "VALID"),
        tf.nn.local_response_normalization(image, 1, 2.0, 0.1, 0.75),
        v1.image.resize_bilinear(image, (9, 5), align_corners=True),
        v1.image.resize_nearest_neighbor(image, (9, 5)),
        v1.nn.fused_batch_norm(tf.transpose(image, (1, 0, 2, 3)), tf.ones(4), tf.zeros(4))[0],
    ]


def stored_model(path):
    return _model.read(contents_of(checkpoint.read(path)))


def test_the_ops_of_a_graph_are_tensorflows(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        inputs = [v1.placeholder(array.dtype, (None, *array.shape[1:]), name) for name, array in INPUTS.items()]
        outputs = [tf.add(each, 0.0, f"output_{number}") for number, each in enumerate(tensorflow_outputs(*inputs))]
        session.run(v1.global_variables_initializer())
        expected = session.run(outputs, dict(zip(inputs, INPUTS.values())))
        v1.train.Saver().save(session, str(tmp_path / "model"))
    stored = stored_model(tmp_path / "model")
    graph = stored.graph
    evaluation = _model.Evaluation(
        graph, {node: INPUTS[node.name] for node in graph.inputs}, stored.tensors.__getitem__
    )
    by_name = {node.name: node for node in graph.nodes}
    for output, theirs in zip(outputs, expected):
        ours = evaluation.value(by_name[output.op.name])
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5 * np.abs(theirs).max(), err_msg=output.name)
    assert {*map(name_of, FUNCTION_OF_TENSORFLOW_OP.values()), "strided_slice"} <= {
        node.op.name for node in graph.nodes
    }


@pytest.mark.parametrize(("cell", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_cudnns_kernels_are_converted_as_keras_converts_them(cell, gates):
    from tf_keras.src.saving.legacy.hdf5_format import _convert_rnn_weights

    weights = [RANDOM.standard_normal(shape) for shape in ((5, 3 * gates), (3, 3 * gates), (6 * gates,))]
    converted = _convert_rnn_weights(getattr(tf_keras.layers, cell)(3), weights)
    for stored, expected in zip(weights[:2], converted):
        np.testing.assert_array_equal(from_cudnn(stored, gates), expected)


def test_no_code_in_a_file_runs(tmp_path):
    def leaves_a_file(x, path=str(tmp_path / "ran")):
        open(path, "w").close()
        return x

    layers = [tf_keras.layers.Dense(2), tf_keras.layers.Lambda(lambda x: leaves_a_file(x))]
    tf_keras.Sequential([tf_keras.Input((6,), name="vector"), *layers]).save(str(tmp_path / "m.h5"))
    (tmp_path / "ran").unlink()
    (output,) = stored_model(tmp_path / "m.h5").graph.outputs
    assert (type(output.op), (tmp_path / "ran").exists()) == (ops.Opaque, False)


def nested(depth):
    """As text, since `json.dumps` has a limit of its own."""
    return '{"class_name": "Sequential", "config": {"name": "inner", "layers": [' * depth + RELU + "]}}" * depth


RELU = '{"class_name": "Activation", "config": {"name": "relu", "activation": "relu", "trainable": true}}'
TOO_LARGE = {
    "deep": (nested(40), "32 deep"),
    "as deep as JSON goes": (nested(300), "32 deep"),
    "long": (nested(1).replace(RELU, ", ".join([RELU] * 60_000)), "50,000 operations"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_graph_past_the_limits_is_no_architecture(name, tmp_path):
    config, message = TOO_LARGE[name]
    tf_keras.Sequential([tf_keras.Input((6,)), tf_keras.layers.Dense(2)]).save(str(tmp_path / "m.h5"))
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        file.attrs["model_config"] = config
    assert message in stored_model(tmp_path / "m.h5").graph.reason


def test_an_unknown_layer_with_too_many_outputs_is_no_architecture(tmp_path):
    inputs = tf_keras.Input((257,))
    last = tf_keras.layers.Lambda(lambda x: tf.split(x, 257, 1))(inputs)[-1]
    tf_keras.Model(inputs, tf_keras.layers.Dense(2)(last)).save(str(tmp_path / "m.h5"))
    assert "more than 256 outputs" in stored_model(tmp_path / "m.h5").graph.reason


def test_inspect_shows_the_model(tmp_path, command):
    inputs = keras.Input((8, 8, 3), name="photo")
    left = keras.layers.Conv2D(4, 3, 2, "same", kernel_regularizer=keras.regularizers.L2(0.5), name="left")(inputs)
    joined = keras.layers.Concatenate(name="joined")([keras.layers.MaxPooling2D(name="right")(inputs), left])
    model = keras.Model(inputs, joined)
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    model.save(tmp_path / "m.keras")
    text = " ".join(command("inspect", "--model", tmp_path / "m.keras").split())
    assert "left Conv2D (None, 4, 4, 4) photo filters=4, kernel_size=(3, 3), strides=(2, 2), padding=same" in text
    assert "joined Concatenate (None, 4, 4, 7) right, left" in text
    assert "Loss: BinaryCrossentropy(from_logits=True) Regularizer: l2=0.5 on left/kernel" in text
    assert json.loads(command("inspect", "--model", "--json", tmp_path / "m.keras"))["outputs"] == ["joined"]
