"""The one table of scenarios. Every front end runs every row that has a meaning in it."""

import functools
import itertools
import json
import zlib
from typing import NamedTuple

import numpy as np
from support import ROOT, assert_same_outcome, recording

from tfadam import AdamState, IndexedSlices
from tfadam._cli.verify.problems import Outcome, Problem
from tfadam._support.ulp import ROUNDING

OUTCOMES = ROOT / "tests/recordings/scenarios.npz"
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


class Generated(NamedTuple):
    """A problem that `problem` makes. `scripts/record_scenarios.py` has recorded what TensorFlow makes of it."""

    arguments: dict
    tolerance: float = 0

    @property
    def is_recorded(self):
        return self.arguments.get("shapes") is not LARGE  # those would take megabytes, and have only three steps

    def load(self, name):
        run = problem(**self.arguments)
        if not self.is_recorded:
            from oracles import oracle

            return run, oracle(run)
        with np.load(OUTCOMES) as file:
            own = {key.partition("|")[2]: file[key] for key in file if key.partition("|")[0] == name}
        assert own.pop("inputs", None) == digest(run), f"{name!r} has changed. Run scripts/record_scenarios.py."
        slots = {slot: {key: own[f"{slot}[{key}]"] for key in run.weights} for slot in ("w", "m", "v")}
        vhat = {key: own[f"vhat[{key}]"] for key in run.weights} if run.settings.get("amsgrad") else None
        state = AdamState(slots["m"], slots["v"], own.get("beta1_power"), own.get("beta2_power"), vhat=vhat)
        return run, Outcome(slots["w"], state)


def digest(run):
    """Tells whether a recording is of this very problem."""
    settings = {
        name: getattr(value, "__name__", None) or f"{value} {type(value).__name__}"
        for name, value in run.settings.items()
    }
    crc = zlib.crc32(json.dumps(settings, sort_keys=True).encode())
    for given in itertools.chain(run.weights.values(), *(step.values() for step in run.gradients)):
        for array in (given.values, given.indices) if isinstance(given, IndexedSlices) else [given]:
            crc = zlib.crc32(b"None" if array is None else array.tobytes(), crc)
    return crc


class Recorded(NamedTuple):
    """A problem and its outcome, as `scripts/record.py` has recorded both from an older library."""

    tolerance: float = 0

    def load(self, name):
        recorded = recording(name)
        return recorded.problem, recorded.outcome


def generated(tolerance=0, **arguments):
    return Generated(arguments, tolerance)


SPARSE = {"shapes": TABLES, "sparse": TABLES}
MIXED = {"shapes": DENSE | TABLES, "sparse": TABLES, "gaps": True}
KERAS, LEGACY = {"variant": "keras"}, {"variant": "keras-legacy"}
NORMS = {"tolerance": ROUNDING, "tiny": False}

SCENARIOS = {
    "tf1 1000 steps": generated(steps=1000),
    "tf1 1000 steps float64": generated(steps=1000, dtype="float64"),
    "tf1 1000 steps sparse": generated(steps=1000, **SPARSE),
    "tf1 1000 steps sparse float64": generated(steps=1000, dtype="float64", **SPARSE),
    "tf1 odd sizes": generated(shapes={f"w{n}": (n,) for n in (0, 1, 7, 8, 9, 31, 33, 65)}, steps=5),
    "tf1 None gradients": generated(gaps=True),
    "tf1 dense, sparse and None": generated(**MIXED),
    "tf1 other settings": generated(learning_rate=1, beta1=0.5, beta2=0.5, epsilon=1e-3, steps=140),
    "tf1 no momentum, no epsilon": generated(beta1=0.0, epsilon=0.0),
    "tf1 float64 settings": generated(
        dtype="float64", learning_rate=np.float64(0.01), beta1=np.float64(0.9), beta2=np.float64(0.999)
    ),
    "tf1 schedule": generated(learning_rate=warm_up),
    "tf1 nesterov": generated(nesterov=True),
    "tf1 nesterov float64": generated(nesterov=True, dtype="float64"),
    "tf1 amsgrad": generated(amsgrad=True),
    "keras": generated(**KERAS, steps=300),
    "keras float64": generated(**KERAS, dtype="float64"),
    "keras schedule and None": generated(**KERAS, learning_rate=warm_up, gaps=True, beta1=0.8, beta2=0.95),
    "keras amsgrad": generated(**KERAS, amsgrad=True, beta2=0.9),
    "keras decay": generated(**KERAS, weight_decay=0.1, exclude_from_weight_decay=["bias"]),
    "keras decay float64": generated(**KERAS, weight_decay=0.1, dtype="float64"),
    "keras clipvalue": generated(**KERAS, clipvalue=0.3),
    "keras clipnorm": generated(**KERAS, **NORMS, clipnorm=4.0),
    "keras global_clipnorm": generated(**KERAS, **NORMS, global_clipnorm=6.0, gaps=True),
    "keras clipnorm, large": generated(**KERAS, **NORMS, shapes=LARGE, steps=3, clipnorm=4.0),
    "keras global_clipnorm, large": generated(**KERAS, **NORMS, shapes=LARGE, steps=3, global_clipnorm=6.0),
    "keras sparse": generated(**KERAS, **SPARSE, steps=100),
    "keras sparse, every option": generated(**KERAS, **MIXED, amsgrad=True, weight_decay=0.1, clipvalue=0.3),
    "keras sparse clipnorm": generated(**KERAS, **MIXED, **NORMS, clipnorm=1.0),
    "keras sparse global_clipnorm": generated(**KERAS, **MIXED, **NORMS, global_clipnorm=3.0),
    "legacy": generated(**LEGACY, steps=300),
    "legacy float64, zero epsilon": generated(**LEGACY, dtype="float64", epsilon=0.0),
    "legacy sparse": generated(**LEGACY, **SPARSE, steps=100),
    "legacy amsgrad": generated(**LEGACY, **MIXED, amsgrad=True, beta2=0.9),
    "legacy two clips": generated(**LEGACY, **NORMS, clipvalue=0.5, clipnorm=1.5),
    **{
        name: Recorded()
        for option in ("lazy", "nadam", "adamw")
        for kind in ("dense", "sparse")
        for name in (f"contrib-{option}-{kind}-float32", f"contrib-{option}-{kind}-float64")
    },
    **{
        name: Recorded()
        for name in ("addons-adamw-dense", "addons-adamw-sparse", "addons-lazy-sparse", "addons-lazy-ignores-amsgrad")
    },
    **{name: Recorded(ROUNDING) for name in ("bert", "bert-decay", "transformers", "transformers-decay")},
}


@functools.cache
def load(name):
    """The problem of a scenario, and what the real framework makes of it."""
    return SCENARIOS[name].load(name)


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
