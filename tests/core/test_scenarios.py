"""The table of scenarios, through every front end that runs in this process."""

import functools
import inspect
import pickle

import hypothesis
import hypothesis.strategies as st
import numpy as np
import oracles
import pytest
import scenarios
import tensorflow as tf
from support import ROOT, assert_same_outcome, python, recording

from tfadam import IndexedSlices, _rule, checkpoint
from tfadam._cli.verify import drivers
from tfadam._cli.verify.problems import Outcome, Problem
from tfadam._support.ulp import scaled_ulps
from tfadam._variants import VARIANTS


def in_jax(facts):
    return not facts["sparse"] and not facts.get("lazy")


def in_tensorflow(facts):
    options = {"amsgrad", "clipvalue", "clipnorm", "global_clipnorm"}
    return facts["variant"] == "tf1" and not facts.keys() & options


def briefly_in_tensorflow(facts):
    """Eager ops are slow, so the long runs are left to the graphs."""
    return in_tensorflow(facts) and facts["steps"] <= 150


def in_tritons_interpreter(facts):
    """It is too slow for the long and the large runs."""
    return in_jax(facts) and facts["steps"] <= 40 and facts.get("shapes") is not scenarios.LARGE


FRONT_ENDS = {
    "numpy": (drivers.run_numpy, lambda facts: True),
    "torch kernel": (drivers.run_torch, lambda facts: True),
    "torch operations": (functools.partial(drivers.run_torch, fused=False), lambda facts: True),
    "jax jit": (drivers.run_jax, in_jax),
    "jax scan": (functools.partial(drivers.run_jax, mode="scan"), lambda facts: in_jax(facts) and not facts["gaps"]),
    "keras on tensorflow": (drivers.run_keras, scenarios.in_keras),
    "tensorflow eager": (drivers.run_tensorflow, briefly_in_tensorflow),
    "tensorflow eager, ordinary ops": (functools.partial(drivers.run_tensorflow, fused=False), briefly_in_tensorflow),
    "tensorflow function": (functools.partial(drivers.run_tensorflow, mode="function"), in_tensorflow),
    "tensorflow function, ordinary ops": (
        functools.partial(drivers.run_tensorflow, mode="function", fused=False),
        in_tensorflow,
    ),
    # There `fused` changes nothing.
    "tensorflow jit_compile": (functools.partial(drivers.run_tensorflow, mode="jit_compile"), in_tensorflow),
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
    if front_end.startswith("torch") and scenarios.is_lazy_in_vain(scenarios.facts(name)):
        with pytest.raises(ValueError, match="every gradient is dense"):
            run(scenarios.load(name)[0])
        return
    # optax adds one update to a weight, where decay and a step round twice.
    rounds_weights = front_end.startswith("jax") and scenarios.facts(name).get("weight_decay")
    scenarios.check(name, run(scenarios.load(name)[0]), weight_tolerance=1 if rounds_weights else 0)


@pytest.mark.parametrize("front_end", ["keras on jax", "keras on torch", "cuda kernel"])
def test_scenarios_that_need_their_own_process(front_end, tmp_path):
    """Keras has one backend a process, and Triton's interpreter must be chosen before it is imported."""
    applies = {
        "keras on jax": lambda facts: scenarios.in_keras(facts) and in_jax(facts) and facts["dtype"] != "float64",
        "keras on torch": lambda facts: scenarios.in_keras(facts) and in_jax(facts),
        "cuda kernel": in_tritons_interpreter,
    }[front_end]
    names = [name for name in scenarios.SCENARIOS if applies(scenarios.facts(name))]
    file = tmp_path / "exchange"
    file.write_bytes(pickle.dumps([scenarios.load(name)[0] for name in names]))
    backend = front_end.removeprefix("keras on ")
    python(ROOT / "tests/programs/run_problems.py", front_end, file, KERAS_BACKEND=backend, TRITON_INTERPRET="1")
    for name, outcome in zip(names, pickle.loads(file.read_bytes()), strict=True):
        print(name)
        scenarios.check(name, outcome)
    assert len(names) > 15


def test_one_run_passes_through_every_framework_and_back(tmp_path):
    problem = scenarios.problem(steps=70)
    legs = [problem.gradients[start : start + 10] for start in range(0, 70, 10)]

    def in_a_session(gradients, restore=None):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            variables = {name: tf.compat.v1.get_variable(name, initializer=w) for name, w in problem.weights.items()}
            fed = {name: tf.compat.v1.placeholder(w.dtype, w.shape) for name, w in problem.weights.items()}
            train = tf.compat.v1.train.AdamOptimizer(0.01).apply_gradients([(fed[k], variables[k]) for k in fed])
            saver = tf.compat.v1.train.Saver()
            saver.restore(session, restore) if restore else session.run(tf.compat.v1.global_variables_initializer())
            for step in gradients:
                session.run(train, {fed[name]: step[name] for name in fed})
            ck = checkpoint.read(saver.save(session, str(tmp_path / "theirs")))
        return Outcome(ck.weights, ck.optimizers[0])

    outcome = in_a_session(legs[0])
    for run, leg in zip((drivers.run_numpy, drivers.run_torch, drivers.run_jax, drivers.run_keras), legs[1:]):
        outcome = run(Problem(outcome.weights, leg, problem.settings, outcome.state))
    assert outcome.state.step == 50
    checkpoint.write(tmp_path / "ours", *outcome)
    assert_same_outcome(in_a_session(legs[5] + legs[6], str(tmp_path / "ours")), oracles.oracle(problem))


@hypothesis.settings(max_examples=20)
@hypothesis.given(
    st.sampled_from(list(VARIANTS)),
    st.fixed_dictionaries(dict.fromkeys(("lazy", "nesterov", "amsgrad"), st.booleans())),
    st.sampled_from([{}, {"weight_decay": 0.1}, {"weight_decay": 0.1, "clipvalue": 0.3}]),
)
def test_front_ends_agree_on_mixes_that_have_no_oracle(variant, flags, options):
    problem = scenarios.problem(**scenarios.MIXED, steps=4, variant=variant, **flags, **options)
    problem.gradients[-1]["table"] = IndexedSlices(np.ones((0, 5), "f"), np.ones(0, int))
    assert_same_outcome(drivers.run_torch(problem, fused=False), drivers.run_numpy(problem))


@pytest.mark.parametrize(
    "name", ["tf1 schedule", "tf1 amsgrad", "keras decay", "keras sparse clipnorm", "legacy amsgrad"]
)
def test_the_installed_tensorflow_still_computes_what_was_recorded(name):
    scenarios.check(name, oracles.oracle(scenarios.load(name)[0]))


STEP = "(direction * scalars.step_size) / denominator", "(direction / denominator) * scalars.step_size"
# Where only rounding is promised, a bracket must change more than the rounding to be a fault.
ROOT_OF_V = "ops.sqrt(vhat if options.amsgrad else v) + scalars.epsilon", "ops.sqrt(v + scalars.epsilon)"
REGROUPED = {
    "tf1": ("tf1 None gradients", STEP),
    "keras": ("keras clipvalue", STEP),
    "keras-legacy": ("legacy amsgrad", STEP),
    "bert": ("bert", ROOT_OF_V),
    "transformers": ("transformers", ROOT_OF_V),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_oracle_notices_one_regrouped_operation(variant, monkeypatch):
    name, (original, regrouped) = REGROUPED[variant]
    source, namespace = inspect.getsource(_rule.update), dict(vars(_rule))
    assert (source.count(original), scenarios.facts(name)["variant"]) == (1, variant)
    exec(source.replace(original, regrouped), namespace)
    monkeypatch.setattr(_rule, "update", namespace["update"])
    outcome = drivers.run_torch(scenarios.load(name)[0], fused=False)
    with pytest.raises(AssertionError, match=r"w\["):
        scenarios.check(name, outcome)


def test_distance_to_tensorflow_1_15_whose_float32_root_is_approximate():
    recorded = recording("tf1.15")
    ours = drivers.run_numpy(recorded.problem)
    assert recorded.source == "tensorflow 1.15.5"
    assert_same_outcome(ours, recorded.outcome._replace(weights={}))
    assert 0 < scaled_ulps(ours.weights["kernel"], recorded.outcome.weights["kernel"]) <= 1
