"""Resumes old.h5 on whichever backend KERAS_BACKEND names, and prints the losses."""

import sys

import keras
import numpy as np
import pytest

import tfadam


def build(momentum=0.9, dropout=0.0):
    norm = keras.layers.BatchNormalization(momentum=momentum)
    layers = keras.layers.Dense(4, "tanh"), norm, keras.layers.Dropout(dropout), keras.layers.Dense(4)
    return keras.Sequential([keras.Input((4,)), *layers])


path = f"{sys.argv[1]}/old.h5"
for change, message in [({"momentum": 0.99}, "has momentum 0.99"), ({"dropout": 0.5}, "random layers differ")]:
    with pytest.raises(ValueError, match=message):
        tfadam.keras.resume(build(**change), path)

model = build()
model.compile(tfadam.keras.resume(model, path), "mse")
data = np.load(f"{sys.argv[1]}/data.npz")
for x, y in zip(data["x"], data["y"]):
    model.reset_metrics()
    print(float(model.train_on_batch(x, y)))
