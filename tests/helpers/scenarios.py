"""The one table of scenarios. Every front end runs every row that has a meaning in it."""

import functools
from typing import NamedTuple

import numpy as np
from support import assert_same_outcome, recording

from tfadam import IndexedSlices
from tfadam._ulp import ROUNDING
from tfadam._verify.problems import Problem

DENSE = {"kernel": (13, 11), "bias": (67,), "scalar": ()}
LARGE = {"first": (33_000,), "small": (5,), "last": (310, 331)}  # the kernel splits a sum every 32,768 elements
TABLES = {"table": (23, 5), "vector": (17,)}


def problem(shapes=DENSE, dtype="float32", steps=30, sparse=(), gaps=False, tiny=True, seed=0, **settings):
    """Gradients of many sizes: ordinary, near epsilon, with subnormal squares, zero, and fading away."""
    random = np.random.default_rng(seed)
    limits = np.finfo(np.float64 if dtype == "float64" else np.float32)
    sizes = [1, 1e-2, 1e-4, 1e-8] + ([limits.tiny**0.5, limits.tiny * 4, 0, -0.0] if tiny else [])

    def gradient(name, step):
        if gaps and step and name != next(iter(shapes)) and random.random() < 0.4:
            return None
        shape = (6, *shapes[name][1:]) if name in sparse else shapes[name]
        fades = np.resize([1, 1, 1, 1, 1, 1, step < 3], shape)
        values = np.asarray(random.standard_normal(shape) * np.resize(sizes, shape) * fades).astype(dtype)
        if name not in sparse:
            return values
        rows = shapes[name][0] if step < 10 else (shapes[name][0] + 3) // 4  # the others are left to decay
        return IndexedSlices(values, random.integers(0, rows, 6))

    weights = {name: np.asarray(random.standard_normal(shape)).astype(dtype) for name, shape in shapes.items()}
    gradients = [{name: gradient(name, step) for name in shapes} for step in range(steps)]
    return Problem(weights, gradients, {"learning_rate": 0.01} | settings)


def warm_up(step):
    return 2.0**-10 * (step + 1)  # exact in every framework's arithmetic


class Live(NamedTuple):
    arguments: dict
    tolerance: float = 0

    def load(self):
        from oracles import oracle

        run = problem(**self.arguments)
        return run, oracle(run)


class Recorded(NamedTuple):
    name: str
    tolerance: float = 0

    def load(self):
        recorded = recording(self.name)
        return recorded.problem, recorded.outcome


def live(tolerance=0, **arguments):
    return Live(arguments, tolerance)


SPARSE = {"shapes": TABLES, "sparse": TABLES}
MIXED = {"shapes": DENSE | TABLES, "sparse": TABLES, "gaps": True}
KERAS, LEGACY = {"variant": "keras"}, {"variant": "keras-legacy"}
NORMS = {"tolerance": ROUNDING, "tiny": False}

SCENARIOS = {
    "tf1 1000 steps": live(steps=1000),
    "tf1 1000 steps float64": live(steps=1000, dtype="float64"),
    "tf1 1000 steps sparse": live(steps=1000, **SPARSE),
    "tf1 1000 steps sparse float64": live(steps=1000, dtype="float64", **SPARSE),
    "tf1 odd sizes": live(shapes={f"w{n}": (n,) for n in (0, 1, 7, 8, 9, 31, 33, 65)}, steps=5),
    "tf1 None gradients": live(gaps=True),
    "tf1 dense, sparse and None": live(**MIXED),
    "tf1 other settings": live(learning_rate=1, beta1=0.5, beta2=0.5, epsilon=1e-3, steps=140),
    "tf1 no momentum, no epsilon": live(beta1=0.0, epsilon=0.0),
    "tf1 float64 settings": live(
        dtype="float64", learning_rate=np.float64(0.01), beta1=np.float64(0.9), beta2=np.float64(0.999)
    ),
    "tf1 schedule": live(learning_rate=warm_up),
    "tf1 nesterov": live(nesterov=True),
    "tf1 nesterov float64": live(nesterov=True, dtype="float64"),
    "tf1 amsgrad": live(amsgrad=True),
    "keras": live(**KERAS, steps=300),
    "keras float64": live(**KERAS, dtype="float64"),
    "keras schedule and None": live(**KERAS, learning_rate=warm_up, gaps=True, beta1=0.8, beta2=0.95),
    "keras amsgrad": live(**KERAS, amsgrad=True, beta2=0.9),
    "keras decay": live(**KERAS, weight_decay=0.1, exclude_from_weight_decay=["bias"]),
    "keras decay float64": live(**KERAS, weight_decay=0.1, dtype="float64"),
    "keras clipvalue": live(**KERAS, clipvalue=0.3),
    "keras clipnorm": live(**KERAS, **NORMS, clipnorm=4.0),
    "keras global_clipnorm": live(**KERAS, **NORMS, global_clipnorm=6.0, gaps=True),
    "keras clipnorm, large": live(**KERAS, **NORMS, shapes=LARGE, steps=3, clipnorm=4.0),
    "keras global_clipnorm, large": live(**KERAS, **NORMS, shapes=LARGE, steps=3, global_clipnorm=6.0),
    "keras sparse": live(**KERAS, **SPARSE, steps=100),
    "keras sparse, every option": live(**KERAS, **MIXED, amsgrad=True, weight_decay=0.1, clipvalue=0.3),
    "keras sparse clipnorm": live(**KERAS, **MIXED, **NORMS, clipnorm=1.0),
    "keras sparse global_clipnorm": live(**KERAS, **MIXED, **NORMS, global_clipnorm=3.0),
    "legacy": live(**LEGACY, steps=300),
    "legacy float64, zero epsilon": live(**LEGACY, dtype="float64", epsilon=0.0),
    "legacy sparse": live(**LEGACY, **SPARSE, steps=100),
    "legacy amsgrad": live(**LEGACY, **MIXED, amsgrad=True, beta2=0.9),
    "legacy two clips": live(**LEGACY, **NORMS, clipvalue=0.5, clipnorm=1.5),
    **{
        name: Recorded(name)
        for option in ("lazy", "nadam", "adamw")
        for kind in ("dense", "sparse")
        for name in (f"contrib-{option}-{kind}-float32", f"contrib-{option}-{kind}-float64")
    },
    **{
        name: Recorded(name)
        for name in ("addons-adamw-dense", "addons-adamw-sparse", "addons-lazy-sparse", "addons-lazy-ignores-amsgrad")
    },
    **{name: Recorded(name, ROUNDING) for name in ("bert", "bert-decay", "transformers", "transformers-decay")},
}


@functools.cache
def load(name):
    """The problem of a scenario, and what the real framework makes of it."""
    return SCENARIOS[name].load()


def check(name, outcome, weight_tolerance=0):
    expected, tolerance = load(name)[1], SCENARIOS[name].tolerance
    assert_same_outcome(outcome, expected._replace(weights={}), tolerance)
    assert_same_outcome(outcome, expected, tolerance or weight_tolerance)


def is_lazy_in_vain(facts):
    return bool(facts.get("lazy")) and not facts["sparse"]


def in_keras(facts):
    return not isinstance(facts["learning_rate"], np.float64)  # Keras's learning rate is a float32 variable


@functools.cache
def facts(name):
    """The settings of a scenario, with "sparse" and "dtype", without running its oracle."""
    scenario = SCENARIOS[name]
    run = recording(name).problem if isinstance(scenario, Recorded) else problem(**scenario.arguments | {"steps": 1})
    dtype = next(iter(run.weights.values())).dtype.name
    given = {"gaps": False, "steps": 40} | getattr(scenario, "arguments", {})
    return given | {"variant": "tf1", "sparse": run.is_sparse, "dtype": dtype} | run.settings
