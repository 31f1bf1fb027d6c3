"""`tfadam.Adam` against TensorFlow, in every layout and dtype."""

import tracemalloc

import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import pytest
import scenarios
from hypothesis import given
from oracles import oracle
from support import assert_same_bits, assert_same_outcome

from tfadam import Adam, IndexedSlices
from tfadam._cli.verify.drivers import run_numpy
from tfadam._cli.verify.problems import Outcome, Problem

ones = lambda *shape: np.ones(shape, np.float32)


def unaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


LAYOUTS = [
    np.array,
    lambda a: np.array(a, order="F"),
    lambda a: np.repeat(a[..., None], 2, axis=-1)[..., 0],
    lambda a: np.flip(np.array(np.flip(a)))[...] if a.ndim else np.array(a),
    unaligned,
]


@given(
    shape=st.lists(st.integers(0, 9), max_size=3).map(tuple),
    dtype=st.sampled_from(["float32", "float64"]),
    layouts=st.tuples(st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS)),
    sparse=st.booleans(),
    betas=st.tuples(st.floats(0, 0.9999), st.floats(0, 0.9999)),
    seed=st.integers(0, 1000),
)
def test_any_shape_and_layout_equals_tensorflow(shape, dtype, layouts, sparse, betas, seed):
    sparse = {"w"} if sparse and shape and all(shape) else ()
    problem = scenarios.problem({"w": shape}, dtype, 4, sparse, seed=seed, beta1=betas[0], beta2=betas[1])
    weights = {"w": layouts[0](problem.weights["w"])}
    optimizer = Adam(weights, **problem.settings)
    for g in (step["w"] for step in problem.gradients):
        optimizer.step([IndexedSlices(layouts[1](g.values), g.indices) if sparse else layouts[1](g)])
    assert_same_outcome(Outcome(weights, optimizer.export_state()), oracle(problem))


@given(st.lists(st.floats(width=32), min_size=24, max_size=24))
def test_any_float_equals_tensorflow(numbers):
    w, *gradients = np.array(numbers, np.float32).reshape(4, 6)
    for settings in {}, {"variant": "keras", "amsgrad": True, "clipvalue": 1e30}:
        problem = Problem({"w": w}, [{"w": g} for g in gradients], settings)
        assert_same_outcome(run_numpy(problem), oracle(problem))


def test_every_size_to_65_equals_tensorflow():
    problem = scenarios.problem({str(n): (n,) for n in range(66)}, steps=3)
    assert_same_outcome(run_numpy(problem), oracle(problem))


@pytest.mark.parametrize("options", [{}, {"lazy": True}, {"nesterov": True}, {"global_clipnorm": 1e9}])
@pytest.mark.parametrize("sparse", [(), {"w"}], ids=["dense", "sparse"])
def test_large_strided_weights_equal_contiguous_ones(options, sparse):
    problem = scenarios.problem({"w": (700, 101)}, steps=3, sparse=sparse, weight_decay=0.01, variant="tf1", **options)
    weights = {"w": LAYOUTS[2](problem.weights["w"])}
    optimizer = Adam(weights, **problem.settings)
    for gradients in problem.gradients:
        optimizer.step(gradients)
    assert_same_outcome(Outcome(weights, optimizer.export_state()), run_numpy(problem))


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_a_step_makes_no_temporary_the_size_of_a_parameter(layout):
    optimizer = Adam([layout(ones(2000, 1000))], global_clipnorm=1.0)
    for gradient in ones(2000, 1000), IndexedSlices(ones(2, 1000), [1, 2]):
        optimizer.step([gradient])
        tracemalloc.start()
        optimizer.step([gradient])
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 1e6


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_take_tensorflows_float32_step_and_round_once(dtype):
    import tensorflow as tf

    from tfadam._cli.verify.drivers import tensorflow_gradient

    problem = scenarios.problem(scenarios.DENSE | scenarios.TABLES, dtype, sparse=scenarios.TABLES)
    optimizer = tf.compat.v1.train.AdamOptimizer(0.01)
    variables = {name: tf.Variable(w.astype("f")) for name, w in problem.weights.items()}
    for gradients in problem.gradients:
        for name, g in gradients.items():
            wide = IndexedSlices(g.values.astype("f"), g.indices) if name in scenarios.TABLES else g.astype("f")
            gradients = gradients | {name: tensorflow_gradient(wide)}
        optimizer.apply_gradients([(gradients[name], w) for name, w in variables.items()])
        for w in variables.values():
            w.assign(np.asarray(w).astype(dtype).astype("f"))
    ours = run_numpy(problem)
    for name, w in variables.items():
        assert_same_bits(ours.weights[name], np.asarray(w).astype(dtype))
        assert_same_bits(ours.state.v[name], optimizer.get_slot(w, "v"))


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_complex_weights_are_pairs_of_reals(layout):
    problem = scenarios.problem({"w": (5, 3, 2), "t": (7, 3, 2)}, sparse={"t"}, steps=3)
    paired = lambda array: array.view(np.complex64)[..., 0]
    weights = {name: layout(paired(w)) for name, w in problem.weights.items()}
    optimizer = Adam(weights, 0.01)
    for step in problem.gradients:
        optimizer.step(
            {"w": layout(paired(step["w"])), "t": IndexedSlices(paired(step["t"].values), step["t"].indices)}
        )
    for name, expected in oracle(problem).weights.items():
        assert weights[name].tobytes() == expected.tobytes()


def test_an_array_listed_twice_is_updated_twice():
    import tensorflow as tf

    w, variable = ones(3), tf.Variable(ones(3))
    Adam([w, w]).step([ones(3), -3 * ones(3)])
    tf.compat.v1.train.AdamOptimizer().apply_gradients([(ones(3), variable), (-3 * ones(3), variable)])
    assert_same_bits(w, variable)


def test_gradients_may_be_the_weights_themselves():
    a, b = np.array([1e-3, 2], np.float32), np.array([3, 1e-3], np.float32)
    expected = oracle(Problem({"a": a.copy(), "b": b.copy()}, [{"a": b.copy(), "b": a.copy()}], {}))
    optimizer = Adam({"a": a, "b": b})
    optimizer.step({"a": b, "b": a})
    assert_same_outcome(Outcome({"a": a, "b": b}, optimizer.export_state()), expected)
