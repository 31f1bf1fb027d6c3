"""`tfadam.Adam`: state, copies and bad input."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import scenarios
from support import assert_same_bits, assert_same_outcome

from tfadam import Adam, AdamState, IndexedSlices
from tfadam._cli.verify.drivers import run_numpy
from tfadam._cli.verify.problems import Outcome, Problem

pytestmark = pytest.mark.quick

ones = lambda *shape: np.ones(shape, np.float32)


def test_accepts_what_tensorflow_accepts():
    params = [ones(2), ones(), ones(2, 2), ones(2, 2)]
    optimizer = Adam(iter(params), learning_rate=np.array(-1), beta1=0, epsilon=0)
    optimizer.step(iter([[1, 2], 0.5, IndexedSlices([[1, 1]], np.uint8([1])), np.broadcast_to(ones(), (2, 2))]))
    assert [p.ravel()[-1] for p in params] == pytest.approx([2] * 4)
    optimizer.step([None, None, IndexedSlices([], []), None])
    assert optimizer.export_state().step == 2


BAD_GRADIENTS = [
    (ones(2, 3), ValueError, r"shape \(2, 3\), but the variable has shape \(3, 2\)"),
    (np.ones((3, 2)), TypeError, "dtype float64"),
    ("text", TypeError, "dtype"),
    ([[1], [2, 3]], TypeError, "not an array"),
    (IndexedSlices(ones(1, 2), [3]), ValueError, "index 3"),
    (IndexedSlices(ones(1, 2), [-1]), ValueError, "index -1"),
    (IndexedSlices(ones(1, 2), [0.0]), TypeError, "integers"),
    (IndexedSlices(ones(2, 2), [0]), ValueError, "one row for each"),
]


@pytest.mark.parametrize(("gradient", "error", "message"), BAD_GRADIENTS)
def test_a_bad_last_gradient_changes_nothing(gradient, error, message):
    params = {"first": ones(2, 2), "last": ones(3, 2)}
    optimizer = Adam(params)
    before = Outcome(copy.deepcopy(params), optimizer.export_state())
    with pytest.raises(error, match=f"'last'.*{message}"):
        optimizer.step({"first": IndexedSlices(ones(1, 2), [0]), "last": gradient})
    assert_same_outcome(Outcome(params, optimizer.export_state()), before)


def test_wrong_names_and_frozen_arrays():
    optimizer = Adam({"w": (w := ones(2))})
    with pytest.raises(ValueError, match=r"no parameter named 'x'.*no gradient for 'w'"):
        optimizer.step({"x": ones(2)})
    with pytest.raises(ValueError, match="2 gradients for 1"):
        optimizer.step([ones(2), ones(2)])
    w.flags.writeable = False
    with pytest.raises(ValueError, match="'w' is read-only"):
        optimizer.step([ones(2)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"params": {"w": np.arange(3)}}, "'w' has dtype int64"),
        ({"params": {"w": np.broadcast_to(ones(), 3)}}, "'w' is read-only"),
        ({"params": {"w": [1.0]}}, "'w' is a list"),
        ({"params": ones(2, 2)}, "one ndarray"),
        ({"params": []}, "empty"),
        ({"beta1": 1}, "beta1"),
        ({"beta2": -0.1}, "beta2"),
        ({"beta2": 0.99999999}, "beta2"),
        ({"learning_rate": None}, "learning_rate"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"epsilon": -1}, "epsilon"),
        ({"variant": "torch"}, "one of tf1, keras"),
        ({"clipnorm": 0}, "clipnorm"),
        ({"clipnorm": 1, "global_clipnorm": 1, "variant": "keras-legacy"}, "Keep one"),
        ({"clipnorm": 1, "clipvalue": 1, "variant": "keras"}, "Keep one"),
        ({"weight_decay": 1e-3}, 'variant="keras".*variant="tf1"'),
        ({"exclude_from_weight_decay": ["bias"]}, "'bias'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Adam(**{"params": [ones(1)]} | arguments)


@pytest.mark.parametrize("settings", [{}, {"variant": "keras", "amsgrad": True}, {"learning_rate": scenarios.warm_up}])
def test_export_import_reset_and_copies(settings):
    problem = scenarios.problem(steps=6, **settings)
    whole, half = run_numpy(problem), run_numpy(problem._replace(gradients=problem.gradients[:3]))
    rest = Problem(half.weights, problem.gradients[3:], problem.settings, half.state)
    assert_same_outcome(run_numpy(rest), whole)
    assert_same_outcome(run_numpy(rest._replace(state=dataclasses.replace(half.state, step=None))), whole)
    assert_same_outcome(run_numpy(rest._replace(state=dataclasses.replace(half.state, beta1_power=None))), whole)

    weights = copy.deepcopy(problem.weights)
    optimizer = Adam(weights, **problem.settings)
    optimizer.import_state(half.state)
    optimizer.reset()
    for clone in copy.deepcopy((weights, optimizer)), pickle.loads(pickle.dumps((weights, optimizer))):
        for gradients in problem.gradients:
            clone[1].step(gradients)
        assert_same_outcome(Outcome(clone[0], clone[1].export_state()), whole)
    assert_same_bits(weights["bias"], problem.weights["bias"])


def test_lost_count_is_asked_for_and_never_guessed():
    state = AdamState({"0": ones(1)}, {"0": ones(1)}, np.float32(0), np.float32(0))
    optimizer = Adam([ones(1)])
    optimizer.import_state(state)
    optimizer.step([ones(1)])
    assert optimizer.export_state().step is None
    for settings in {"variant": "keras"}, {"learning_rate": scenarios.warm_up}:
        with pytest.raises(ValueError, match=r"Set state\.step"):
            Adam([ones(1)], **settings).import_state(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": {"0": ones(2)}}, "shape"),
        ({"v": {"x": ones(1)}}, "lacks '0'.*has 'x'"),
        ({"vhat": {"0": ones(1)}}, "amsgrad=True"),
        ({"beta1_power": 1.0}, "beta1_power"),
        ({"step": -1}, "step"),
    ],
)
def test_bad_state_changes_nothing(change, message):
    optimizer = Adam([ones(1)])
    with pytest.raises(ValueError, match=message):
        optimizer.import_state(dataclasses.replace(AdamState({"0": ones(1)}, {"0": ones(1)}, 0.5, 0.5), **change))
    assert (optimizer.export_state().m["0"], optimizer.export_state().step) == (0, 0)


@pytest.mark.parametrize(("beta", "last"), [(0.5, 125), (0.9, 827), (0.999, 87_292)])
def test_powers_tell_the_count_until_they_underflow_where_tensorflows_do(beta, last):
    def count_after(steps):
        optimizer = Adam([ones(1)], beta1=beta, beta2=beta)
        optimizer.import_state(AdamState({"0": ones(1)}, {"0": ones(1)}, step=steps))
        optimizer.import_state(dataclasses.replace(optimizer.export_state(), step=None))
        return optimizer.export_state().step

    assert [count_after(steps) for steps in (0, 77, last, last + 1)] == [0, 77, last, None]
