"""`tfadam.keras.Adam` against Keras 3's, on the TensorFlow backend in a `tf.function`."""

import keras
import tensorflow as tf
from harness import SHAPES, TABLE, arrays, batches, compare, cycling

import tfadam.keras


def dense_step(optimizer, shapes):
    variables, gradients = list(map(keras.Variable, arrays(shapes))), list(map(tf.constant, arrays(shapes, 1)))
    optimizer.build(variables)
    step = tf.function(lambda gradients: optimizer.apply(gradients, variables))
    return lambda: step(gradients)


def sparse_step(optimizer):
    optimizer.build([table := keras.Variable(*arrays([TABLE]))])

    @tf.function
    def step(values, indices):
        optimizer.apply([tf.IndexedSlices(values, indices, tf.constant(TABLE))], [table])

    return cycling(step, [tuple(map(tf.constant, batch)) for batch in batches()])


def rows():
    peer = "Keras Adam"
    for work in "small network", "GPT-2":
        ours, theirs = (dense_step(each(), SHAPES[work]) for each in (tfadam.keras.Adam, keras.optimizers.Adam))
        yield from compare("Keras", work, ours, {peer: theirs})
        del ours, theirs
    lazy = sparse_step(tfadam.keras.Adam(lazy=True))
    yield from compare("Keras", "lazy table", lazy, {peer: sparse_step(keras.optimizers.Adam())}, {peer: 10})
