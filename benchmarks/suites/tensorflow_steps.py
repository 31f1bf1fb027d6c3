"""The TensorFlow class against TensorFlow's own."""

import functools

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
    by_hand = functools.partial(AdamOptimizer, fused=False)
    modes = {"function": "tf.function", "xla": "jit_compile", "eager": "eager", "session": "Session"}
    for work in "small network", "GPT-2":
        for mode, name in modes.items():
            peer = f"TF, {name}"
            theirs = {peer: dense_step(Original, SHAPES[work], mode)}
            yield from compare(
                "TensorFlow", f"{work}, {name}", dense_step(AdamOptimizer, SHAPES[work], mode), theirs, {peer: 0.93}
            )
            if mode == "function":
                yield from compare("TensorFlow, fused=False", work, dense_step(by_hand, SHAPES[work]), theirs)
            del theirs
    peer = "TF, tf.function"
    theirs = {peer: sparse_step(Original)}
    yield from compare("TensorFlow", "sparse table", sparse_step(AdamOptimizer), theirs, {peer: 3})
    yield from compare("TensorFlow, fused=False", "sparse table", sparse_step(by_hand), theirs)
