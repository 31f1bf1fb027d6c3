"""Keras on its TensorFlow backend, the only one with sparse gradients."""

from harness import TABLE, arrays, batches, compare, cycling
from keras_rows import dense_rows

TITLE = "Keras on TensorFlow"


def sparse_step(optimizer):
    import keras
    import tensorflow as tf

    table = keras.Variable(*arrays([TABLE]))
    optimizer.build([table])

    @tf.function
    def step(values, indices):
        optimizer.apply([tf.IndexedSlices(values, indices, tf.constant(TABLE))], [table])

    return cycling(step, [tuple(map(tf.constant, batch)) for batch in batches()])


def rows():
    yield from dense_rows("tensorflow", TITLE, floors={"small network": 1, "GPT-2": 1.5})
    import keras

    import tfadam.keras

    peers = {"Keras Adam's full update": sparse_step(keras.optimizers.Adam())}
    yield from compare(TITLE, "sparse table", sparse_step(tfadam.keras.Adam()), peers)
    yield from compare(TITLE, "lazy table", sparse_step(tfadam.keras.Adam(lazy=True)), peers, is_like_for_like=False)
