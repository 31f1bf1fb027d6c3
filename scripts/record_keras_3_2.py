"""Writes the .h5 fixture of Keras 3.2, which names moments and variables differently. Run it with keras==3.2.1."""

from pathlib import Path

import keras
import numpy as np

FOLDER = Path(__file__).parent.parent / "tests/fixtures/keras-3.2"

assert keras.__version__.startswith("3.2.")
keras.utils.set_random_seed(0)
layers = [keras.layers.LSTM(4), keras.layers.Dense(4, "tanh"), keras.layers.Dense(4)]
model = keras.Sequential([keras.Input((3, 4)), *layers])
model.compile(keras.optimizers.Adam(0.01), "mse")
random = np.random.default_rng(0)
x, y = random.standard_normal((6, 8, 3, 4), np.float32), random.standard_normal((6, 8, 4), np.float32)
FOLDER.mkdir(exist_ok=True)
losses = []
for step in range(6):
    if step == 3:
        model.save(FOLDER / "model.h5")
    model.reset_metrics()
    losses.append(model.train_on_batch(x[step], y[step]))
np.savez(FOLDER / "run.npz", x=x[3:], y=y[3:], losses=losses[3:])
