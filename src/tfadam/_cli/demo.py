"""`tfadam demo`: the reference problem, beside TensorFlow."""

import argparse
import importlib.util
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfadam._cli.output import Commands, print_table
from tfadam._cli.verify.problems import RECORDINGS
from tfadam._numpy import Adam
from tfadam._state import Array

_STEPS = 5
_COMPARED = ("w", "b", "beta1_power", "beta2_power")


class Step(NamedTuple):
    """The loss and its gradients before a step, and the weights and powers after it."""

    loss: float
    w_gradient: float
    b_gradient: float
    w: float
    b: float
    beta1_power: float
    beta2_power: float


def register(commands: Commands) -> None:
    about = "fit a line with Adam, step by step, beside TensorFlow's figures"
    commands.add_parser("demo", help=about, description=about).set_defaults(run=_run)


def _points() -> tuple[Array, Array]:
    x = np.random.RandomState(42).randn(20)
    return x.astype(np.float32), (2 * x + 3).astype(np.float32)


def with_tfadam(gradients_from: Sequence[Step] | None = None) -> list[Step]:
    """Returns the fit in NumPy, on its own gradients or on those of another run."""
    x, y = _points()
    w = np.array(0.1, np.float32)
    b = np.array(0, np.float32)
    optimizer = Adam({"w": w, "b": b}, learning_rate=1, beta1=0.5, beta2=0.5)
    steps = []
    for count in range(_STEPS):
        error = w * x + b - y
        if gradients_from is None:
            gradients = {"w": (2 * error * x).sum(), "b": (2 * error).sum()}
        else:
            given = gradients_from[count]
            gradients = {"w": np.float32(given.w_gradient), "b": np.float32(given.b_gradient)}
        optimizer.step(gradients)
        state = optimizer.export_state()
        figures = [(error**2).sum(), gradients["w"], gradients["b"], w, b, state.beta1_power, state.beta2_power]
        steps.append(Step._make(map(float, figures)))
    return steps


def with_tensorflow() -> list[Step]:
    import tensorflow as tf

    x, y = _points()
    w = tf.Variable(0.1)
    b = tf.Variable(0.0)
    optimizer = tf.compat.v1.train.AdamOptimizer(learning_rate=1.0, beta1=0.5, beta2=0.5)
    steps = []
    for _ in range(_STEPS):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(w * x + b - y))
        gradients = tape.gradient(loss, [w, b])
        optimizer.apply_gradients(zip(gradients, [w, b]))
        steps.append(Step._make(map(float, [loss, *gradients, w, b, *optimizer._get_beta_accumulators()])))
    return steps


def _tensorflows_steps() -> tuple[list[Step], str]:
    """Returns TensorFlow's steps, with a word on where they come from."""
    if importlib.util.find_spec("tensorflow"):
        return with_tensorflow(), "live"
    recorded = json.loads((RECORDINGS / "demo.json").read_text())
    return [Step(**step) for step in recorded["steps"]], f"recorded from version {recorded['version']}"


def _compared(step: Step) -> list[str]:
    """Returns the shortest digits that tell one float32 from every other."""
    return [str(np.float32(getattr(step, name))) for name in _COMPARED]


def _run(arguments: argparse.Namespace) -> None:
    theirs, origin = _tensorflows_steps()
    ours = with_tfadam(gradients_from=theirs)
    print("Fitting w * x + b to 20 points on y = 2x + 3, with learning rate 1 and both betas 0.5.")
    print(f"Both optimizers get the same gradients. TensorFlow's figures are {origin}.\n")
    rows = []
    differing = 0
    for count, (our_step, their_step) in enumerate(zip(ours, theirs), start=1):
        rows.append([str(count), f"{their_step.loss:.4f}", "tfadam", *_compared(our_step)])
        rows.append(["", "", "TensorFlow", *_compared(their_step)])
        differing += _compared(our_step) != _compared(their_step)
    print_table(["step", "loss", "", *_COMPARED], rows)
    if differing:
        raise ValueError(f"{differing} of {_STEPS} steps differ on this machine. Please report `tfadam verify`.")
    print("\nEvery bit is identical. `tfadam verify` checks all variants and front ends in the same way.")
    gap = max(abs(own.loss / step.loss - 1) for own, step in zip(with_tfadam(), theirs))
    print(f"NumPy sums a gradient in another order: on its own, the losses differ by {gap:.0e} of their size.")
