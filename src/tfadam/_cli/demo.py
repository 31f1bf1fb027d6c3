"""`tfadam demo`: the reference problem, beside TensorFlow."""

import argparse
import importlib.util
import json

import numpy as np

from tfadam._cli.output import Commands, print_table
from tfadam._numpy import Adam
from tfadam._state import Array
from tfadam._verify.problems import RECORDINGS

_STEPS = 5


def register(commands: Commands) -> None:
    about = "fit a line with Adam, step by step, beside TensorFlow's figures"
    commands.add_parser("demo", help=about, description=about).set_defaults(run=_run)


def _points() -> tuple[Array, Array]:
    x = np.random.RandomState(42).randn(20)
    return x.astype(np.float32), (2 * x + 3).astype(np.float32)


def with_tfadam() -> list[list[float]]:
    """For each step: the loss before it; then w, b and both powers after it."""
    (x, y), w, b = _points(), np.array(0.1, np.float32), np.array(0, np.float32)
    optimizer, rows = Adam({"w": w, "b": b}, learning_rate=1, beta1=0.5, beta2=0.5), []
    for _ in range(_STEPS):
        error = w * x + b - y
        optimizer.step({"w": (2 * error * x).sum(), "b": (2 * error).sum()})
        state = optimizer.export_state()
        rows.append([float(value) for value in ((error**2).sum(), w, b, state.beta1_power, state.beta2_power)])
    return rows


def with_tensorflow() -> list[list[float]]:
    import tensorflow as tf

    (x, y), w, b = _points(), tf.Variable(0.1), tf.Variable(0.0)
    optimizer, rows = tf.compat.v1.train.AdamOptimizer(1.0, 0.5, 0.5), []
    for _ in range(_STEPS):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(w * x + b - y))
        optimizer.apply_gradients(zip(tape.gradient(loss, [w, b]), [w, b]))
        rows.append([float(value) for value in (loss, w, b, *optimizer._get_beta_accumulators())])
    return rows


def _run(arguments: argparse.Namespace) -> None:
    if importlib.util.find_spec("tensorflow"):
        theirs, origin = with_tensorflow(), "live"
    else:
        recorded = json.loads((RECORDINGS / "demo.json").read_text())
        theirs, origin = recorded["rows"], f"recorded from version {recorded['version']}"
    print("Fitting w * x + b to 20 points on y = 2x + 3, with learning rate 1 and both betas 0.5.")
    print(f"TensorFlow's figures are {origin}.\n")
    rows = [
        [step if who == "tfadam" else "", who, *(str(np.float32(value)) for value in figures)]
        for step, pair in enumerate(zip(with_tfadam(), theirs))
        for who, figures in zip(("tfadam", "TensorFlow"), pair)
    ]
    print_table(["step", "", "loss", "w", "b", "beta1_power", "beta2_power"], rows)
    print("\nEach side sums its own gradients, so last digits can differ here. From the same")
    print("gradients every bit agrees: `tfadam verify` checks that on this machine.")
