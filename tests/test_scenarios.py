"""The table of scenarios, through every front end that runs in this process."""

import functools

import oracles
import pytest
import scenarios
from support import assert_same_outcome

from tfadam import _rule
from tfadam._verify import drivers
from tfadam._verify.problems import recording, scaled_ulps


def in_tensorflow(facts):
    options = {"amsgrad", "clipvalue", "clipnorm", "global_clipnorm"}
    return facts["variant"] == "tf1" and not facts.keys() & options


FRONT_ENDS = {
    "numpy": (drivers.run_numpy, lambda facts: True),
    "torch kernel": (drivers.run_torch, lambda facts: True),
    "torch operations": (functools.partial(drivers.run_torch, fused=False), lambda facts: True),
    **{
        f"tensorflow {mode}": (functools.partial(drivers.run_tensorflow, mode=mode), in_tensorflow)
        for mode in ("eager", "function", "jit_compile")
    },
}
CASES = [
    (name, front_end)
    for name in scenarios.SCENARIOS
    for front_end, (_, applies) in FRONT_ENDS.items()
    if applies(scenarios.facts(name))
]


@pytest.mark.parametrize(("name", "front_end"), CASES)
def test_scenario(name, front_end):
    run, _ = FRONT_ENDS[front_end]
    scenarios.check(name, run(scenarios.load(name)[0]))


def test_the_table_notices_one_regrouped_operation(monkeypatch):
    def regrouped(form, ops, old, new, beta, gain):
        return ops.guard(old * beta) + ops.guard(new * gain)

    monkeypatch.setattr(_rule, "average", regrouped)
    problem = scenarios.problem({"only here": (3, 41)})  # a new shape, so the rule is traced again
    with pytest.raises(AssertionError):
        assert_same_outcome(drivers.run_tensorflow(problem), oracles.oracle(problem))


def test_distance_to_tensorflow_1_15_whose_float32_root_is_approximate():
    recorded = recording("tf1.15")
    ours = drivers.run_numpy(recorded.problem)
    assert recorded.source == "tensorflow 1.15.5"
    assert_same_outcome(ours, recorded.outcome._replace(weights={}))
    assert 0 < scaled_ulps(ours.weights["kernel"], recorded.outcome.weights["kernel"]) <= 1
