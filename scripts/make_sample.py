"""Train the small network that the manual resumes, and write it to examples/run. It needs tensorflow and tf-keras."""

from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras

FOLDER = Path(__file__).resolve().parent.parent / "examples" / "run"
STOP = 10

random = np.random.default_rng(0)
images = random.standard_normal((2 * STOP, 8, 8, 8, 1)).astype(np.float32)  # 20 batches of 8 images
labels = images[:, :, 3, :, 0].argmax(axis=-1) % 3


def in_keras():
    tf_keras.utils.set_random_seed(0)
    layers = tf_keras.layers
    model = tf_keras.Sequential(
        [layers.Conv2D(4, 3, activation="relu", input_shape=(8, 8, 1)), layers.Flatten(), layers.Dense(3)]
    )
    schedule = tf_keras.optimizers.schedules.ExponentialDecay(0.01, decay_steps=100, decay_rate=0.5)
    model.compile(
        tf_keras.optimizers.legacy.Adam(schedule), tf_keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )
    for batch in zip(images[:STOP], labels[:STOP]):
        model.train_on_batch(*batch)
    model.save(FOLDER / "model.h5")
    losses = [model.train_on_batch(*batch) for batch in zip(images[STOP:], labels[STOP:])]
    np.savez(FOLDER / "next_steps.npz", images=images[STOP:], labels=labels[STOP:], losses=losses)


def in_a_session():
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        x, label = v1.placeholder(tf.float32, (None, 8, 8, 1)), v1.placeholder(tf.int64, (None,))
        features = tf.nn.conv2d(x, v1.get_variable("conv/kernel", (3, 3, 1, 4)), 1, "VALID")
        features = tf.reshape(tf.nn.relu(features + v1.get_variable("conv/bias", (4,))), (-1, 144))
        logits = features @ v1.get_variable("dense/kernel", (144, 3)) + v1.get_variable("dense/bias", (3,))
        loss = v1.losses.sparse_softmax_cross_entropy(label, logits)
        train = v1.train.AdamOptimizer(0.01).minimize(loss, v1.train.get_or_create_global_step())
        session.run(v1.global_variables_initializer())
        for step in range(STOP):
            session.run(train, {x: images[step], label: labels[step]})
        v1.train.Saver().save(session, str(FOLDER / "model.ckpt"), write_state=False)


FOLDER.mkdir(exist_ok=True)
in_keras()
in_a_session()
