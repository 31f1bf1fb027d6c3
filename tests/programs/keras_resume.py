"""Resumes old.h5 on whichever backend KERAS_BACKEND names, and prints the losses."""

import sys

import keras
import numpy as np

import tfadam

model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(4)])
model.compile(tfadam.keras.resume(model, f"{sys.argv[1]}/old.h5"), "mse")
data = np.load(f"{sys.argv[1]}/data.npz")
for x, y in zip(data["x"], data["y"]):
    model.reset_metrics()
    print(float(model.train_on_batch(x, y)))
