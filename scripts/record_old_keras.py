"""Writes the fixtures of Keras from before TensorFlow 2.5, each with its outputs and its next ten losses.

Run it under Python 3.7, with `protobuf<3.21` and `h5py<3`, once in each of these environments:

    tensorflow==1.15.5 keras==2.0.8
    tensorflow==1.15.5 keras==2.2.4
    tensorflow==2.3.4
    tensorflow==2.4.4
"""

from pathlib import Path

import numpy as np
import tensorflow as tf

if tf.__version__.startswith("1."):
    import keras
else:
    keras = tf.keras

L, Sequential, Model = keras.layers, keras.models.Sequential, keras.models.Model
VERSION = keras.__version__ if keras is not tf.keras else f"tf{tf.__version__}"
FOLDER = Path(__file__).parent.parent / "tests/fixtures/old-keras"
RANDOM = np.random.RandomState(0)
IMAGES, IDS = RANDOM.rand(4, 8, 8, 3).astype("f"), np.array([[0, 0, 1, 1], [2, 3, 3, 1], [4, 2, 0, 0], [0, 5, 5, 5]])
LABELS = np.eye(3, dtype="f")[[0, 1, 2, 1]]


class OrderedAdam(keras.optimizers.Adam):
    """On TensorFlow 1, Keras counts a step while it reads the count, and most often reads the new one."""

    def get_updates(self, loss, params):
        updates = super().get_updates(loss=loss, params=params)[1:]
        with tf.control_dependencies(updates):
            return [tf.assign_add(self.iterations, tf.ones_like(self.iterations))]


def nested_base():
    x = L.Input((8, 8, 3))
    base = Model(x, L.BatchNormalization(trainable=False)(L.Conv2D(2, 3, strides=2, padding="same")(x)))
    return Sequential([base, L.Flatten(), L.Dense(3, activation="softmax")]), "categorical_crossentropy", IMAGES, {}


def clipped_text():
    layers = [L.Embedding(6, 3, mask_zero=True), L.Bidirectional(L.LSTM(2)), L.Dense(3, activation="softmax")]
    return Sequential(layers), "categorical_crossentropy", IDS, {"clipnorm": 0.01}


def no_input_shape():
    """Keras 2.2 leaves an InputLayer out of the file."""
    layers = [L.InputLayer((8, 8, 3)), L.ZeroPadding2D(), L.Conv2D(2, 3), L.Flatten(), L.Dense(3)]
    return Sequential(layers), "mse", IMAGES, {}


def bare_ops():
    images = L.Input((8, 8, 3))
    x = L.Conv2D(3, 3)(keras.applications.resnet50.preprocess_input(images) / 100)
    x = tf.concat([tf.reduce_mean(x, (1, 2)), tf.reshape(x[:, -1, :2], (-1, 6))], axis=1)
    return Model(images, L.Dense(3)(x)), "mse", IMAGES, {}


def binary_loss_after_softmax():
    layers = [L.Flatten(input_shape=(8, 8, 3)), L.Dense(3, activation="softmax")]
    return Sequential(layers), "binary_crossentropy", IMAGES, {}


CASES = {
    "2.0.8": [nested_base, clipped_text],
    "2.2.4": [nested_base, clipped_text, no_input_shape],
    "tf2.3.4": [bare_ops, binary_loss_after_softmax],
    "tf2.4.4": [bare_ops, binary_loss_after_softmax],
}

if keras is not tf.keras:
    tf.enable_resource_variables()  # whose reads come before their writes
    OrderedAdam.__name__ = "Adam"
FOLDER.mkdir(exist_ok=True)
for case in CASES[VERSION]:
    model, loss, x, options = case()
    adam = keras.optimizers.Adam if keras is tf.keras else OrderedAdam
    model.compile(adam(0.01, **options), loss, metrics=["accuracy"])
    for _ in range(2):
        model.train_on_batch(x, LABELS)
    path = FOLDER / f"{VERSION}-{case.__name__}"
    model.save(f"{path}.h5")
    outputs = model.predict_on_batch(x)
    losses = [model.train_on_batch(x, LABELS)[0] for _ in range(10)]
    np.savez(f"{path}.npz", x=x, y=LABELS, outputs=outputs, losses=losses)
