"""Inputs that went wrong for people elsewhere, with results worked out by hand."""

import functools

import numpy as np
import pytest
import scenarios
from support import assert_same_bits, assert_same_outcome

from tfadam import IndexedSlices
from tfadam._cli.verify import drivers
from tfadam._cli.verify.problems import Problem

TAKE_SPARSE = {
    "numpy": drivers.run_numpy,
    "torch kernel": drivers.run_torch,
    "torch operations": functools.partial(drivers.run_torch, fused=False),
    "keras": drivers.run_keras,
}
FRONT_ENDS = TAKE_SPARSE | {"jax": drivers.run_jax}
f = np.float32


def runner(request):
    return lambda weights, *steps, **settings: FRONT_ENDS[request.param](Problem(weights, list(steps), settings))


run = pytest.fixture(runner, params=FRONT_ENDS, name="run")
run_sparse = pytest.fixture(runner, params=TAKE_SPARSE, name="run_sparse")


@pytest.mark.parametrize(
    ("settings", "w", "g", "expected"),
    [
        ({"epsilon": 1e-5, "learning_rate": 1.0}, 0, 1e-5, -0.030653),
        ({"variant": "bert", "learning_rate": 1.0}, 0, 100, -3.16228),
        ({"weight_decay": 0.01, "variant": "tf1"}, 1, 0, 0.99),
        ({"weight_decay": 0.01, "variant": "keras-legacy"}, 1, 0, 0.99),
        ({"weight_decay": 0.01, "variant": "keras"}, 1, 0, 0.99999),
        ({"weight_decay": lambda step: 0.5, "variant": "tf1"}, 1, 0, 0.5),
    ],
)
def test_first_step(run, settings, w, g, expected):
    (actual,) = run({"w": f([w])}, {"w": f([g])}, **settings).weights["w"]
    assert actual - w == pytest.approx(expected - w, rel=2e-3 if w else 5e-5)


@pytest.mark.parametrize(("clip", "expected"), [("global_clipnorm", [0.6, 0.8]), ("clipnorm", [1, 1])])
def test_norm_clipping_with_sparse_and_none_gradients(run_sparse, clip, expected):
    gradients = {"a": f([3]), "b": IndexedSlices(f([4]), np.array([0])), "c": None}
    m = run_sparse(dict.fromkeys("abc", f([0])), gradients, beta1=0.0, **{clip: 1.0}).state.m
    assert [m[name][0] for name in "abc"] == pytest.approx([*expected, 0])
    assert (gradients["a"], gradients["b"].values) == (3, 4)


def test_an_infinite_global_norm_poisons_every_gradient_as_in_tensorflow(run):
    weights = run(dict.fromkeys("ab", f([0])), {"a": f([np.inf]), "b": f([1])}, global_clipnorm=1.0).weights
    assert np.isnan(weights["b"])


def test_duplicate_indices_are_summed(run_sparse):
    table = {"t": f([1, 2, 3])}
    twice = run_sparse(table, {"t": IndexedSlices(f([0.1, 0.7]), np.array([1, 1]))})
    assert_same_outcome(twice, run_sparse(table, {"t": IndexedSlices(f([0.1]) + f([0.7]), np.array([1]))}))


@pytest.mark.parametrize("variant", ["tf1", "keras", "keras-legacy", "bert", "transformers"])
@pytest.mark.parametrize("lazy", [False, True])
def test_an_absent_row_moves_unless_lazy(run_sparse, variant, lazy):
    steps = [{"t": IndexedSlices(f([1]), np.array([row]))} for row in (0, 1)]
    settings = {"variant": variant, "lazy": lazy, "weight_decay": 0.1}
    before, after = (run_sparse({"t": f([1, 1])}, *steps[:count], **settings).arrays() for count in (1, 2))
    assert [before[key][0] == after[key][0] for key in ("w[t]", "m[t]", "v[t]")] == [lazy] * 3


def test_float16_with_a_zero_gradient_stays_as_it_is(run):
    w = np.float16([1, -2, 0])
    outcome = run({"w": w}, {"w": np.zeros_like(w)})
    assert_same_bits(outcome.weights["w"], w)
    assert outcome.state.v["w"].dtype == np.float32


def test_state_moves_between_variants():
    problem = scenarios.problem(steps=5, variant="keras")
    from_keras, from_tf1 = drivers.run_numpy(problem).state, drivers.run_numpy(problem._replace(settings={})).state
    assert (from_keras.step, from_keras.beta1_power, from_keras.beta2_power) == (
        5,
        from_tf1.beta1_power,
        from_tf1.beta2_power,
    )
