"""The TensorFlow class against TensorFlow's own."""

import tensorflow as tf
from harness import SHAPES, TABLE, arrays, batches, compare, cycling

from tfadam.tensorflow import AdamOptimizer

Original = tf.compat.v1.train.AdamOptimizer


def dense_step(optimizer_class, shapes, mode="function"):
    if mode == "session":
        with tf.Graph().as_default():
            variables, gradients = ([tf.Variable(tf.random.normal(shape)) for shape in shapes] for _ in "wg")
            train, session = optimizer_class().apply_gradients(zip(gradients, variables)), tf.compat.v1.Session()
            session.run(tf.compat.v1.global_variables_initializer())
        return lambda: session.run(train)
    optimizer = optimizer_class()
    variables, gradients = list(map(tf.Variable, arrays(shapes))), list(map(tf.constant, arrays(shapes, 1)))

    def step(gradients):
        optimizer.apply_gradients(zip(gradients, variables))

    run = step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")
    return lambda: run(gradients)


def sparse_step(optimizer_class):
    optimizer, table = optimizer_class(), tf.Variable(*arrays([TABLE]))

    @tf.function
    def step(values, indices):
        optimizer.apply_gradients([(tf.IndexedSlices(values, indices), table)])

    return cycling(step, [tuple(map(tf.constant, batch)) for batch in batches()])


def rows():
    modes = {"function": "tf.function", "xla": "jit_compile", "eager": "eager", "session": "Session"}
    for work in "small network", "GPT-2":
        for mode, name in modes.items():
            ours, theirs = (dense_step(each, SHAPES[work], mode) for each in (AdamOptimizer, Original))
            yield from compare("TensorFlow", work, ours, {f"TF, {name}": theirs}, {"TF, tf.function": 0.9})
            del ours, theirs
    peer = "TF, tf.function"
    yield from compare(
        "TensorFlow", "sparse table", sparse_step(AdamOptimizer), {peer: sparse_step(Original)}, {peer: 3}
    )
