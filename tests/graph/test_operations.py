"""Every operation of a stored graph, against what real Keras and TensorFlow compute."""

import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tfadam import _graph, checkpoint
from tfadam._resume import architecture
from tfadam.checkpoint._read import contents_of

v1 = tf.compat.v1
RANDOM = np.random.default_rng(0)
SHAPES = {"vector": (6,), "sequence": (5, 4), "image": (6, 7, 4), "volume": (3, 4, 4, 2)}
INPUTS = {name: RANDOM.standard_normal((2, *shape), np.float32) * 3 for name, shape in SHAPES.items()}
INPUTS["sequence"][1, 3:] = 0
INPUTS["ids"] = np.int32([[1, 2, 3, 4, 5], [3, 1, 0, 0, 0]])
ACTIVATIONS = "relu relu6 elu selu gelu swish mish tanh sigmoid hard_sigmoid softmax softplus softsign exponential"


def keras_outputs(k, vector, sequence, image, volume, ids):
    layers = k.layers
    embedded = layers.Embedding(6, 4, mask_zero=True)(ids)
    other = layers.Dense(6)(vector)
    of_image = [
        layers.Conv2D(4, 3, 2, "same"),
        layers.Conv2D(4, (2, 3), groups=2),
        layers.Conv2D(3, 2, padding="same", dilation_rate=2),
        layers.DepthwiseConv2D(3, 2, "same", depth_multiplier=2),
        layers.SeparableConv2D(3, 2),
        layers.Conv2DTranspose(3, 3, 2, "same"),
        layers.Conv2DTranspose(3, 2, 3),
        layers.MaxPooling2D(3, 2, "same"),
        layers.AveragePooling2D(3, 2, "same"),
        layers.GlobalAveragePooling2D(),
        layers.GlobalMaxPooling2D(keepdims=True),
        layers.ZeroPadding2D(((0, 1), (2, 3))),
        layers.Cropping2D((1, 2)),
        layers.UpSampling2D((2, 3)),
        layers.UpSampling2D(2, interpolation="bilinear"),
        layers.Resizing(4, 9),
        layers.Rescaling(0.5, 1),
        layers.Normalization(),
        layers.BatchNormalization(scale=False),
        layers.LayerNormalization((1, 2, 3)),
        layers.GroupNormalization(2),
        layers.UnitNormalization(),
        layers.PReLU(shared_axes=[1, 2]),
        layers.ReLU(2.0, 0.1, 0.5),
        layers.LeakyReLU(),
        layers.Permute((3, 1, 2)),
        layers.Flatten("channels_first"),
        layers.Reshape((-1, 8)),
        layers.Dropout(0.5),
        layers.GaussianNoise(1.0),
        layers.TimeDistributed(layers.Conv1D(2, 2)),
    ]
    of_masked = [
        layers.LSTM(3, return_sequences=True),
        layers.GRU(3, go_backwards=True),
        layers.GRU(3, reset_after=False),
        layers.Bidirectional(layers.SimpleRNN(3, return_sequences=True)),
        layers.GlobalAveragePooling1D(),
    ]
    merges = [layers.Add(), layers.Subtract(), layers.Multiply(), layers.Average(), layers.Maximum(), layers.Minimum()]
    outputs = [
        *(layer(image) for layer in of_image),
        *(layer(embedded) for layer in of_masked),
        *(layer([vector, other]) for layer in (*merges, layers.Concatenate(), layers.Dot(1, normalize=True))),
        *(layers.Activation(name)(vector) for name in ACTIVATIONS.split()),
        *layers.LSTM(3, return_state=True)(layers.Masking()(sequence)),
        layers.Conv1D(2, 3, padding="causal", dilation_rate=2)(sequence),
        layers.Conv3D(2, 2, padding="same")(volume),
        layers.RepeatVector(2)(vector),
        layers.EinsumDense("abc,cd->abd", (5, 3), bias_axes="d")(sequence),
        layers.MultiHeadAttention(2, 3)(sequence, sequence, use_causal_mask=True),
        layers.Attention()([sequence, sequence]),
        vector * 2 + other,
        image[:, 1:3, 0],
    ]
    if k is keras:
        outputs += [layers.RMSNormalization()(vector), layers.Activation("hard_silu")(vector)]
    return outputs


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


def computed(path, names=None):
    """Returns the graph's outputs, or the nodes of these names, and the operations that gave them."""
    ck = checkpoint.read(path)
    graph = architecture.read(contents_of(ck))
    evaluation = _graph.Evaluation(graph, {node: INPUTS[node.name] for node in graph.inputs}, ck.tensors.__getitem__)
    last_by_name = {node.name: node for node in graph.nodes}
    outputs = graph.outputs if names is None else [last_by_name[name] for name in names]
    return [(node.name, evaluation.value(node)) for node in outputs], {node.op for node in graph.nodes}


def assert_agree(ours, theirs):
    for (name, array), expected in zip(ours, theirs, strict=True):
        assert array is not None, name
        np.testing.assert_allclose(array, expected, rtol=2e-5, atol=2e-5 * np.abs(expected).max(), err_msg=name)


def test_every_operation_is_tensorflows(tmp_path):
    used = set()
    for k, names in (keras, ["3.keras", "3.h5"]), (tf_keras, ["2.h5", "2.keras"]):
        inputs = [k.Input(array.shape[1:], dtype=array.dtype.name, name=name) for name, array in INPUTS.items()]
        model = k.Model(inputs, keras_outputs(k, *inputs))
        for variable in (each for each in model.weights if len(each.shape)):
            variable.assign(RANDOM.uniform(0.1 if "variance" in variable.name else -0.7, 0.7, variable.shape))
        for layer in model.layers:
            layer.finalize_state() if hasattr(layer, "finalize_state") else None
        expected = model(list(map(tf.constant, INPUTS.values())))
        for name in names:
            model.save(str(tmp_path / name))
            ours, operations = computed(tmp_path / name)
            assert_agree(ours, expected)
            used |= operations

    with tf.Graph().as_default(), v1.Session() as session:
        inputs = [v1.placeholder(array.dtype, (None, *array.shape[1:]), name) for name, array in INPUTS.items()]
        outputs = [tf.add(each, 0.0, f"output_{number}") for number, each in enumerate(tensorflow_outputs(*inputs))]
        session.run(v1.global_variables_initializer())
        expected = session.run(outputs, dict(zip(inputs, INPUTS.values())))
        v1.train.Saver().save(session, str(tmp_path / "model"))
    ours, operations = computed(tmp_path / "model", [each.op.name for each in outputs])
    assert_agree(ours, expected)
    assert _graph.OPERATIONS.keys() - used - operations == {"from_cudnn"}  # which the next test covers


@pytest.mark.parametrize(("cell", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_cudnns_kernels_are_converted_as_keras_converts_them(cell, gates):
    from tf_keras.src.saving.legacy.hdf5_format import _convert_rnn_weights

    weights = [RANDOM.standard_normal(shape) for shape in ((5, 3 * gates), (3, 3 * gates), (6 * gates,))]
    converted = _convert_rnn_weights(getattr(tf_keras.layers, cell)(3), weights)
    for stored, expected in zip(weights[:2], converted):
        np.testing.assert_array_equal(_graph.from_cudnn(stored, gates), expected)


def test_no_code_in_a_file_runs(tmp_path):
    def leaves_a_file(x, path=str(tmp_path / "ran")):
        open(path, "w").close()
        return x

    layers = [tf_keras.layers.Dense(2), tf_keras.layers.Lambda(lambda x: leaves_a_file(x))]
    tf_keras.Sequential([tf_keras.Input((6,), name="vector"), *layers]).save(str(tmp_path / "m.h5"))
    (tmp_path / "ran").unlink()
    ((_, output),), operations = computed(tmp_path / "m.h5")
    assert (output, "unknown" in operations, (tmp_path / "ran").exists()) == (None, True, False)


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
    with pytest.raises(_graph.UnreadableError, match=message):
        architecture.read(contents_of(checkpoint.read(tmp_path / "m.h5")))


def test_an_unknown_layer_with_too_many_outputs_is_no_architecture(tmp_path):
    inputs = tf_keras.Input((257,))
    last = tf_keras.layers.Lambda(lambda x: tf.split(x, 257, 1))(inputs)[-1]
    tf_keras.Model(inputs, tf_keras.layers.Dense(2)(last)).save(str(tmp_path / "m.h5"))
    with pytest.raises(_graph.UnreadableError, match="more than 256 outputs"):
        architecture.read(contents_of(checkpoint.read(tmp_path / "m.h5")))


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
