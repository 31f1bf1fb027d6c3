"""Small networks with every layout, each as Keras or TensorFlow 1 builds it and as a torch user would port it."""

import keras
import tensorflow as tf
import tf_keras
import torch
from resuming import batches, channels_first
from torch import nn

v1 = tf.compat.v1


class Net(nn.Module):
    """Its modules are defined in the order of the keywords, and `run` says how they are called."""

    def __init__(self, run, **modules):
        super().__init__()
        self.run = run
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.run(self, x)


def chain(k, input_shape, *layers, dtype="float32"):
    return k.Sequential([k.Input(input_shape, dtype=dtype), *layers])


def square_layers(k):
    return chain(k, (4,), *(k.layers.Dense(4, "tanh") for _ in range(3)))


def square_layers_out_of_order():
    linear = {name: nn.Linear(4, 4) for name in ("last", "first", "middle")}
    return Net(lambda net, x: net.last(net.middle(net.first(x).tanh()).tanh()).tanh(), **linear)


def convolutions(k):
    layers = k.layers
    return chain(
        k,
        (9, 8, 3),
        layers.Conv2D(4, 2, use_bias=False),
        layers.BatchNormalization(),
        layers.DepthwiseConv2D(2, depth_multiplier=2, activation="tanh"),
        layers.SeparableConv2D(4, 2, activation="tanh"),
        layers.Conv2DTranspose(4, 2, activation="tanh"),
        layers.AveragePooling2D(2),
        layers.Flatten(),
        layers.LayerNormalization(),
        layers.Dense(4),
    )


def convolutions_in_torch():
    return nn.Sequential(
        nn.Conv2d(3, 4, 2, bias=False),
        nn.BatchNorm2d(4, eps=1e-3, momentum=0.01),
        nn.Conv2d(4, 8, 2, groups=4),
        nn.Tanh(),
        nn.Sequential(nn.Conv2d(8, 8, 2, groups=8, bias=False), nn.Conv2d(8, 4, 1), nn.Tanh()),
        nn.ConvTranspose2d(4, 4, 2),
        nn.Tanh(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.LayerNorm(36, eps=1e-3),
        nn.Linear(36, 4),
    )


def recurrent(k):
    layers = k.layers
    return chain(
        k,
        (3,),
        layers.Embedding(7, 4),
        layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
        layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
        layers.GRU(4, return_sequences=True),
        layers.SimpleRNN(4),
        dtype="int64",
    )


def recurrent_in_torch():
    return Net(
        lambda net, x: net.rnn(net.gru(net.lstm(net.table(x))[0])[0])[0][:, -1],
        rnn=nn.RNN(4, 4, batch_first=True),
        gru=nn.GRU(4, 4, batch_first=True),
        lstm=nn.LSTM(4, 2, num_layers=2, bidirectional=True, batch_first=True),
        table=nn.Embedding(7, 4),
    )


def attention(k):
    inputs = k.Input((3, 4))
    x = k.layers.LayerNormalization(epsilon=1e-5)(
        k.layers.Add()([inputs, k.layers.MultiHeadAttention(2, 2)(inputs, inputs)])
    )
    widened = k.layers.Dense(4)(k.layers.Dense(4, "relu")(x))
    x = k.layers.LayerNormalization(epsilon=1e-5)(k.layers.Add()([x, widened]))
    return k.Model(inputs, k.layers.GlobalAveragePooling1D()(x))


def attention_in_torch():
    block = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True)
    return Net(lambda net, x: net.block(x).mean(dim=1), block=block)


def residual(k):
    layers, inputs = k.layers, k.Input((5, 5, 3))
    main = layers.Activation("tanh")(
        layers.BatchNormalization()(layers.Conv2D(2, 3, padding="same", use_bias=False)(inputs))
    )
    shortcut = layers.BatchNormalization()(layers.Conv2D(2, 1, use_bias=False)(inputs))
    return k.Model(inputs, layers.Dense(4)(layers.Flatten()(layers.Add()([shortcut, main]))))


def residual_in_torch():
    return Net(
        lambda net, x: net.head((net.a(net.wide(x)).tanh() + net.b(net.narrow(x))).reshape(len(x), -1)),
        head=nn.Linear(50, 4),
        b=nn.BatchNorm2d(2, 1e-3, 0.01),
        a=nn.BatchNorm2d(2, 1e-3, 0.01),
        narrow=nn.Conv2d(3, 2, 1, bias=False),
        wide=nn.Conv2d(3, 2, 3, padding=1, bias=False),
    )


def generator(k):
    layers = k.layers
    body = layers.Dense(12, "tanh"), layers.Reshape((2, 2, 3)), layers.Conv2DTranspose(2, 2), layers.Flatten()
    return chain(k, (4,), *body, layers.Dense(4))


def generator_in_torch():
    """It permutes to channels last before it flattens."""
    return Net(
        lambda net, x: net.head(net.up(net.stem(x).tanh().view(-1, 3, 2, 2)).permute(0, 2, 3, 1).flatten(1)),
        head=nn.Linear(18, 4),
        stem=nn.Linear(4, 12),
        up=nn.ConvTranspose2d(3, 2, 2),
    )


KERAS_3 = (keras, lambda: keras.optimizers.Adam(0.01, epsilon=1e-4), ["m.keras", "m.h5", "m.weights.h5", "object"])
KERAS_2 = (tf_keras, lambda: tf_keras.optimizers.legacy.Adam(0.01, epsilon=1e-4), ["m.h5", "object"])
NETWORKS = {
    "square layers": (square_layers, square_layers_out_of_order, batches((4,), (4,)), torch.tensor),
    "convolutions": (convolutions, convolutions_in_torch, batches((9, 8, 3), (4,)), channels_first),
    "recurrent": (recurrent, recurrent_in_torch, batches((3,), (4,), vocabulary=7), torch.tensor),
    "attention": (attention, attention_in_torch, batches((3, 4), (4,)), torch.tensor),
    "residual": (residual, residual_in_torch, batches((5, 5, 3), (4,)), channels_first),
    "generator": (generator, generator_in_torch, batches((4,), (4,)), torch.tensor),
}


def dense_in_a_session(x, name, units=4):
    with v1.variable_scope(name):
        return tf.tanh(x @ v1.get_variable("kernel", (x.shape[-1], units)) + v1.get_variable("bias", (units,)))


def eleven_layers(x):
    for name in ["dense", *(f"dense_{number}" for number in range(1, 11))]:
        x = dense_in_a_session(x, name)
    return x


def cells(x):
    from tf_keras.src.layers.rnn import legacy_cells as rnn

    cell = rnn.MultiRNNCell([rnn.LSTMCell(4), rnn.BasicLSTMCell(4)])
    state = cell.zero_state(x.shape[0], tf.float32)
    with v1.variable_scope("rnn"):
        for step in tf.unstack(x, axis=1):
            output, state = cell(step, state)
    return output
