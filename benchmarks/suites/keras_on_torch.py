"""Keras on its torch backend."""

from keras_rows import dense_rows


def rows():
    return dense_rows("torch", "Keras on torch", floors={"small network": 1.5, "GPT-2": 1.5})
