"""Record TensorFlow 1.15's training graphs for tests/fixtures/tf1.15-graphs. Run it on Python 3.7, in a clone.

Each is a Saver's checkpoint after three steps of an embedding, whose gradient is sparse.
"""

import os

import numpy as np
import tensorflow as tf

FOLDER = "tests/fixtures/tf1.15-graphs"
SETTINGS = {"learning_rate": 0.05, "beta1": 0.5, "beta2": 0.75, "epsilon": 0.01}
RUNS = {
    "lazy": (lambda: tf.contrib.opt.LazyAdamOptimizer(**SETTINGS), lambda each: each),
    "nadam": (lambda: tf.contrib.opt.NadamOptimizer(**SETTINGS), lambda each: tf.clip_by_global_norm(each, 0.25)[0]),
    "adamw": (
        lambda: tf.contrib.opt.AdamWOptimizer(0.125, **SETTINGS),
        lambda each: [tf.clip_by_norm(g, 0.25) for g in each],
    ),
}


def record(name, make_optimizer, clip):
    with tf.Graph().as_default(), tf.Session() as session:
        table = tf.get_variable("embeddings", initializer=np.arange(12, dtype="f").reshape(6, 2))
        ids = tf.placeholder("int32", (None,))
        loss = tf.reduce_mean(tf.nn.embedding_lookup(table, ids) ** 2)
        step = make_optimizer().apply_gradients(zip(clip(tf.gradients(loss, [table])), [table]))
        session.run(tf.global_variables_initializer())
        for _ in range(3):
            session.run(step, {ids: [1, 4, 1]})
        tf.train.Saver().save(session, os.path.join(FOLDER, name), write_state=False)


for name, (make_optimizer, clip) in RUNS.items():
    record(name, make_optimizer, clip)
