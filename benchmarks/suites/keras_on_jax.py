"""Keras on its JAX backend."""

from keras_rows import dense_rows


def rows():
    return dense_rows("jax", "Keras on JAX", floors={"small network": 0.95, "GPT-2": 0.95})
