"""One table of Keras's layers and options, for the evaluator, the checks and the writer.

A case is a function whose parameters name entries of DATA. `L` is the `layers` of Keras 3 or of tf_keras.
"""

import inspect

import numpy as np

_RANDOM = np.random.default_rng(0)
_SHAPES = {
    "vector": (6,), "other": (6,), "sequence": (5, 4), "memory": (3, 4), "square": (5, 5), "image": (6, 7, 4),
    "volume": (3, 4, 4, 2), "gappy": (5, 4),
}  # fmt: skip
DATA = {name: _RANDOM.standard_normal((4, *shape), np.float32) for name, shape in _SHAPES.items()}
DATA["ids"] = np.int32([[1, 2, 3, 4, 5], [3, 1, 0, 0, 0], [0, 0, 4, 4, 2], [5, 0, 1, 2, 0]])
DATA["other_ids"] = np.int32([[1, 2, 0, 0, 0], [0, 0, 3, 1, 2], [2, 5, 3, 1, 4], [0, 3, 3, 0, 0]])
DATA["document"] = np.stack([DATA["ids"], DATA["other_ids"]], axis=1)
DATA["document"][1, 1] = 0
DATA["allowed"] = DATA["ids"] != 0
DATA["gappy"] *= DATA["allowed"][..., None]
ACTIVATIONS = (
    "relu relu6 leaky_relu elu selu gelu swish mish tanh sigmoid hard_sigmoid softmax log_softmax softplus softsign "
    "exponential"
)


# Keras 3.16 keeps a call's mode for the layers that run after it, so each of these needs a model of its own.
WITH_A_MODE = ("base in inference", "norm always in training")


def cases(k):
    """Returns the cases that this Keras has, by name."""
    L = k.layers
    is_keras_3 = hasattr(k, "ops")

    def masked(ids):
        return L.Embedding(6, 4, mask_zero=True)(ids)

    def then_averaged(layer):
        """The average shows whether the layer passes a mask on."""
        return lambda ids: L.GlobalAveragePooling1D()(layer(masked(ids)))

    def merged(layer, both_are_masked):
        def case(ids, other_ids):
            second = L.Embedding(6, 4, mask_zero=both_are_masked)(other_ids)
            return L.SimpleRNN(3)(layer([masked(ids), second]))

        return case

    def dict_outputs(vector):
        x = k.Input((6,))
        parts = k.Model(x, {"mean": L.Dense(3)(x), "log_var": L.Dense(3)(x)})(vector)
        return L.Subtract()([parts["mean"], parts["log_var"]])

    def dict_inputs(vector, other):
        first, second = k.Input((6,), name="first"), k.Input((6,), name="second")
        inner = k.Model({"second": second, "first": first}, L.Subtract()([L.Dense(6)(first), second]))
        return inner({"first": vector, "second": other})

    def base(*layers, trainable=True):
        model = k.Sequential([k.Input((6,)), L.Dense(5), *layers])
        model.trainable = trainable
        return model

    def shared(layer):
        return lambda vector, other: L.Subtract()([layer(vector), layer(other)])

    def mask_through_a_model(ids):
        x = k.Input((5, 4))
        return L.GlobalAveragePooling1D()(k.Model(x, L.Dense(3)(x))(masked(ids)))

    def from_a_state(encoder, decoder):
        return lambda sequence, ids: decoder(masked(ids), initial_state=encoder(sequence)[1:])

    def transformer(**options):
        def case(ids):
            x = masked(ids)
            attended = L.MultiHeadAttention(2, 2, **options)(x, x)
            return L.GlobalAveragePooling1D()(L.LayerNormalization()(L.Add()([x, attended])))

        return case

    def frames(*layers):
        return lambda volume: L.TimeDistributed(k.Sequential([k.Input((4, 4, 2)), *layers]))(volume)

    on = {
        "vector": {
            **{name: L.Activation(name) for name in ACTIVATIONS.split()},
            "dense without a bias": L.Dense(3, "tanh", use_bias=False),
            "layer as an activation": L.Dense(5, L.LeakyReLU(0.1)),
            "capped relu": L.ReLU(2.0, 0.1, 0.5),
            "elu with alpha": L.ELU(0.3),
            "repeat": L.RepeatVector(2),
            "dropout": L.Dropout(0.3),
            "alpha dropout": L.AlphaDropout(0.2),
            "noise": L.GaussianNoise(0.4),
            "gaussian dropout": L.GaussianDropout(0.2),
            "norm of vectors": L.BatchNormalization(momentum=0.8),
            "activity": L.ActivityRegularization(0.1, 0.2),
            "regularizers": L.Dense(3, kernel_regularizer="l1", bias_regularizer="l2", activity_regularizer="l2"),
            "unflatten": k.Sequential([k.Input((6,)), L.Dense(24), L.Reshape((2, 3, 4)), L.Conv2D(2, 2)]),
            "frozen base": base(L.BatchNormalization(), L.Dropout(0.2), trainable=False),
        },
        "image": {
            "strided same": L.Conv2D(4, 3, 2, "same"),
            "even same": L.Conv2D(3, 4, padding="same", activation="relu"),
            "groups": L.Conv2D(4, (2, 3), groups=2),
            "dilated": L.Conv2D(3, 2, padding="same", dilation_rate=2),
            "depthwise": L.DepthwiseConv2D(3, 2, "same", depth_multiplier=2),
            "separable": L.SeparableConv2D(3, 2, depthwise_regularizer="l2"),
            "transposed same": L.Conv2DTranspose(3, 3, 2, "same"),
            "transposed valid": L.Conv2DTranspose(3, 2, 3),
            "max pooling": L.MaxPooling2D(3, 2, "same"),
            "average pooling": L.AveragePooling2D(3, 2, "same"),
            "global average": L.GlobalAveragePooling2D(),
            "global maximum": L.GlobalMaxPooling2D(keepdims=True),
            "global pooling with channels first": L.GlobalMaxPooling2D("channels_first"),
            "padding": L.ZeroPadding2D(((0, 1), (2, 3))),
            "cropping": L.Cropping2D((1, 2)),
            "center crop": L.CenterCrop(3, 4),
            "nearest": L.UpSampling2D((2, 3)),
            "bilinear": L.UpSampling2D(2, interpolation="bilinear"),
            "bicubic": L.UpSampling2D(2, interpolation="bicubic"),
            "resizing": L.Resizing(4, 9),
            "resizing to the nearest": L.Resizing(4, 9, "nearest"),
            "rescaling": L.Rescaling(0.5, 1),
            "rescaling by channel": L.Rescaling([0.5, 1.0, 2.0, 3.0]),
            "adapted normalization": L.Normalization(),
            "given normalization": L.Normalization(mean=[1.0, 2, 3, 4], variance=[1.0, 4, 9, 2]),
            "norm without a scale": L.BatchNormalization(scale=False),
            "norm on another axis": L.BatchNormalization(axis=1),
            "layer norm of an image": L.LayerNormalization((1, 2, 3)),
            "layer norm of channels": L.LayerNormalization(center=False),
            "group norm": L.GroupNormalization(2),
            "unit norm": L.UnitNormalization(),
            "prelu by channel": L.PReLU(shared_axes=[1, 2]),
            "prelu": L.PReLU(),
            "dense on an image": L.Dense(3),
            "softmax of an image": L.Softmax(),
            "permute": L.Permute((3, 1, 2)),
            "flatten": L.Flatten(),
            "flatten with channels first": L.Flatten("channels_first"),
            "reshape": L.Reshape((-1, 8)),
            "spatial dropout": L.SpatialDropout2D(0.4),
            "convolution at each time": L.TimeDistributed(L.Conv1D(2, 2)),
        },
        "sequence": {
            "causal": L.Conv1D(2, 3, padding="causal", dilation_rate=2),
            "separable in time": L.SeparableConv1D(3, 2, padding="same"),
            "transposed in time": L.Conv1DTranspose(2, 3, 2, "same"),
            "pooling in time": L.AveragePooling1D(2, padding="same"),
            "upsampling in time": L.UpSampling1D(3),
            "padding in time": L.ZeroPadding1D((1, 2)),
            "normalization on an inner axis": L.Normalization(1, mean=[1.0, 2, 3, 4, 5], variance=[1.0, 4, 9, 2, 3]),
            "norm of a sequence": L.BatchNormalization(),
            "softmax over time": L.Softmax(axis=1),
            "einsum": L.EinsumDense("abc,cd->abd", (5, 3), bias_axes="d"),
            "dropout with a noise shape": L.Dropout(0.3, (None, 1, None)),
            "spatial dropout in time": L.SpatialDropout1D(0.25),
            "lstm": L.LSTM(3),
            "lstm backwards": L.LSTM(3, go_backwards=True, return_sequences=True),
            "lstm with dropout": L.LSTM(3, dropout=0.15),
            "lstm with recurrent dropout": L.LSTM(3, dropout=0.35, recurrent_dropout=0.1),
            "hard gates": L.Bidirectional(L.LSTM(3, recurrent_activation="hard_sigmoid")),
            "gru": L.GRU(3, return_sequences=True),
            "gru with dropout": L.GRU(3, dropout=0.45, recurrent_dropout=0.05),
            "gru that resets before": L.GRU(3, reset_after=False),
            "simple rnn": L.SimpleRNN(3, "relu", use_bias=False),
            "simple rnn with dropout": L.SimpleRNN(3, dropout=0.55, recurrent_dropout=0.6),
            "cell": L.RNN(L.LSTMCell(3), return_sequences=True),
            "summed directions": L.Bidirectional(L.GRU(3, return_sequences=True), "sum"),
            "dense at each time": L.TimeDistributed(L.Dense(2, "softmax")),
            "norm at each time": L.TimeDistributed(L.BatchNormalization(momentum=0.7)),
        },
        "volume": {
            "convolution of a volume": L.Conv3D(2, 2, padding="same"),
            "pooling of a volume": L.MaxPooling3D(2, padding="same"),
            "upsampling of a volume": L.UpSampling3D((1, 2, 1)),
            "frames": L.TimeDistributed(L.Conv2D(3, 3)),
        },
    }
    through = {
        "dense": L.Dense(3),
        "convolution": L.Conv1D(3, 1),
        "norm": L.BatchNormalization(),
        "layer norm": L.LayerNormalization(),
        "rescaling": L.Rescaling(2.0),
        "identity": L.Identity(),
        "activation": L.Activation("tanh"),
        "prelu": L.PReLU(),
        "dropout": L.SpatialDropout1D(0.65),
        "lstm": L.LSTM(3, return_sequences=True),
        "gru backwards": L.GRU(3, return_sequences=True, go_backwards=True),
        "both directions": L.Bidirectional(L.SimpleRNN(3, return_sequences=True)),
        "time distributed": L.TimeDistributed(L.Dense(3)),
        "einsum": L.EinsumDense("abc,cd->abd", (5, 3)),
        "bare op": lambda x: x * 2,
    }
    if is_keras_3:
        on["vector"] |= {
            "rms norm": L.RMSNormalization(),
            "hard silu": L.Activation("hard_silu"),
            "gelu of keras.ops": L.Dense(9, k.ops.gelu),
            "stop gradient": lambda x: k.ops.stop_gradient(y := L.Dense(6)(x)) * y,
            "bare ops": lambda x: k.ops.mean(k.ops.gelu(k.ops.clip(x, -1, 1)), axis=1, keepdims=True) - k.ops.abs(x),
        }
    else:
        import tensorflow as tf

        on["vector"] |= {
            "thresholded relu": L.ThresholdedReLU(0.5),
            "stop gradient": lambda x: tf.stop_gradient(y := L.Dense(6)(x)) * y,
            "bare ops": lambda x: tf.reduce_mean(tf.nn.gelu(tf.clip_by_value(x, -1, 1)), 1, True) - tf.abs(x),
        }
    merges = ("Add", "Subtract", "Multiply", "Average", "Concatenate")
    return {
        **{name: _taking(source, layer) for source, layers in on.items() for name, layer in layers.items()},
        **{f"mask through {name}": then_averaged(layer) for name, layer in through.items()},
        **{f"{name} of two masks": merged(getattr(L, name)(), True) for name in merges},
        **{f"{name} of one mask": merged(getattr(L, name)(), False) for name in merges},
        "masks joined in time": merged(L.Concatenate(axis=1), not is_keras_3),
        "mask through a model": mask_through_a_model,
        "mask to the output": lambda ids: masked(ids),
        "masked last state": lambda ids: L.LSTM(3)(masked(ids)),
        "masked backwards": lambda ids: L.GRU(3, go_backwards=True)(masked(ids)),
        "masked directions": lambda ids: L.Bidirectional(L.LSTM(3))(masked(ids)),
        "masked outputs": lambda ids: L.Flatten()(L.LSTM(3, return_sequences=True)(masked(ids))),
        "masked outputs of directions": lambda ids: L.Flatten()(
            L.Bidirectional(L.GRU(2, return_sequences=True))(masked(ids))
        ),
        "masking": lambda gappy: L.Concatenate()(L.LSTM(3, return_state=True)(L.Masking()(gappy))),
        "masked softmax": lambda square, allowed: L.Softmax()(L.Flatten()(L.Dense(1)(square)), mask=allowed),
        "sentences": lambda document: L.LSTM(2)(L.TimeDistributed(L.GRU(3))(masked(document))),
        "lstm from a state": from_a_state(L.LSTM(3, "relu", return_state=True), L.LSTM(3, "relu")),
        "directions from a state": from_a_state(
            L.Bidirectional(L.GRU(2, return_state=True)), L.Bidirectional(L.GRU(2))
        ),
        "maximum": lambda vector, other: L.Minimum()([L.Maximum()([vector, other]), L.Dense(6)(other)]),
        "cosine": lambda vector, other: L.Dot(1, normalize=True)([vector, other]),
        "dot of sequences": lambda sequence, memory: L.Dot((2, 2))([sequence, memory]),
        "squeeze and excite": lambda image: L.Multiply()([image, L.Dense(4)(L.GlobalAveragePooling2D()(image))]),
        "arithmetic": lambda vector, other: 1 - vector * 2 + other / 3,
        "subscript": lambda image: image[:, 1:3, 0],
        "dict outputs": dict_outputs,
        "dict inputs": dict_inputs,
        "shared layer": shared(L.Dense(3, kernel_regularizer="l2")),
        "shared model": shared(base(L.BatchNormalization())),
        "model at each time": frames(L.Conv2D(2, 3), L.Flatten(), L.Dense(3)),
        "causal attention": lambda sequence: L.MultiHeadAttention(2, 2)(sequence, sequence, use_causal_mask=True),
        "attention with its own sizes": lambda sequence, memory: L.MultiHeadAttention(2, 3, 5)(sequence, memory),
        "attention scores": lambda sequence: L.MultiHeadAttention(2, 2)(
            sequence, sequence, return_attention_scores=True
        )[1],
        "transformer": transformer(),
        "transformer with dropout": transformer(dropout=0.12),
        "dot attention": lambda sequence, memory: L.Attention(use_scale=True)([sequence, memory]),
        "additive attention": lambda sequence, memory: L.AdditiveAttention()([sequence, memory]),
        "base in inference": lambda vector: L.Dropout(0.75)(base(L.BatchNormalization())(vector, training=False)),
        "norm always in training": lambda image: L.BatchNormalization()(image, training=True),
        "masked attention": lambda ids, other_ids: L.Flatten()(L.Attention()([masked(ids), masked(other_ids)])),
    }


def _taking(source, layer):
    def case(x):
        return layer(x)

    case.__signature__ = inspect.Signature([inspect.Parameter(source, inspect.Parameter.POSITIONAL_ONLY)])
    return case


def input_names(case):
    return list(inspect.signature(case).parameters)


def symbols(k, names):
    return {name: k.Input(DATA[name].shape[1:], dtype=DATA[name].dtype.name, name=name) for name in names}


def randomize(model):
    """New weights have zero biases and unit scales, which would hide a fault."""
    random = np.random.default_rng(1)
    for weight in (each for each in model.weights if "float" in str(each.dtype)):
        weight.assign(random.uniform(0.3 if "variance" in weight.name else -0.8, 0.8, weight.shape).astype("f"))
    for layer in model._flatten_layers():
        getattr(layer, "finalize_state", lambda: None)()
