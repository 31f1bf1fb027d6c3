"""`tfadam.jax.adam` among optax's other parts."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
import scenarios
from oracles import oracle
from support import assert_same_bits, assert_same_outcome

from tfadam._backends.jax import OPS
from tfadam._cli.verify.drivers import run_jax, run_numpy
from tfadam.jax import adam, adamw

PROBLEM = scenarios.problem({"a": (8, 4), "b": (4,)}, steps=6, tiny=False)


def train(optimizer, params=PROBLEM.weights, gradients=PROBLEM.gradients, pass_params=True):
    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, g):
        updates, state = optimizer.update(g, state, params if pass_params else None)
        return optax.apply_updates(params, updates), state

    params = jax.tree.map(jnp.array, params)
    state = optimizer.init(params)
    for g in gradients:
        params, state = step(params, state, g)
    return params, state


def assert_equals_tensorflow(params, names="ab"):
    expected = oracle(PROBLEM).weights
    for name in names:
        assert_same_bits(params[name], expected[name])


def test_xla_would_fuse_products_without_the_guard():
    a, b, c = np.random.default_rng(0).standard_normal((3, 1000), np.float32)
    assert_same_bits(jax.jit(lambda a, b, c: OPS.guard(a * b) + c)(a, b, c), a * b + c)
    assert (jax.jit(lambda a, b, c: a * b + c)(a, b, c) != a * b + c).any()


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.clip(1e9), adam(optax.constant_schedule(0.01))),
        optax.inject_hyperparams(adam)(0.01, b1=0.9, eps=1e-8),
        optax.apply_if_finite(adam(0.01), 1),
    ],
)
def test_wrappers_keep_the_bits(optimizer):
    assert_equals_tensorflow(train(optimizer, pass_params=False)[0])


def test_masks_and_injected_decay():
    assert_equals_tensorflow(train(optax.masked(adam(0.01), {"a": True, "b": False}))[0], "a")
    assert_equals_tensorflow(train(optax.inject_hyperparams(adam)(0.01, weight_decay=0.0))[0])
    mask = lambda params: jax.tree.map(lambda p: p.ndim > 1, params)
    params, _ = train(
        optax.inject_hyperparams(adam, static_args="mask")(0.01, weight_decay=0.1, mask=mask, variant="tf1")
    )
    assert_equals_tensorflow(params, "b")
    assert np.abs(params["a"]).sum() < 0.6 * np.abs(PROBLEM.weights["a"]).sum()
    with pytest.raises(ValueError, match="needs the parameters"):
        train(adam(0.01, weight_decay=0.1, variant="tf1"), pass_params=False)


def test_multi_steps_advances_once_for_each_update():
    twice = [g for g in PROBLEM.gradients for _ in "12"]
    assert_equals_tensorflow(train(optax.MultiSteps(adam(0.01), 2), gradients=twice)[0])


def test_any_tree():
    nest = lambda arrays: ({"x": (arrays["a"], None)}, [arrays["b"]], ())
    optimizer = adam(0.01)
    params, state = train(optimizer, nest(PROBLEM.weights), list(map(nest, PROBLEM.gradients)))
    assert_equals_tensorflow({"a": params[0]["x"][0], "b": params[1][0]})
    assert list(optimizer.export_state(state).m) == ["0/x/0", "1/0"]
    assert optax.tree_utils.tree_map_params(optimizer, jnp.size, state).m[1] == [4]


def test_sharding_is_kept():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
    optimizer, params = adam(0.01), jax.device_put(PROBLEM.weights, sharding)
    trained, state = train(optimizer, params)
    assert_equals_tensorflow(trained)
    imported = optimizer.import_state(optimizer.export_state(state), trained)
    assert len(sharding.device_set) == 4
    for array in jax.tree.leaves((trained, state.m, state.v, imported.m, imported.v)):
        assert array.sharding.is_equivalent_to(sharding, array.ndim)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_equal_numpys_wherever_a_16_bit_update_can_reach_them(dtype):
    problem = scenarios.problem({"w": (5000,)}, dtype=dtype, steps=1)
    ours, expected = run_jax(problem), run_numpy(problem)
    assert_same_outcome(ours, expected._replace(weights={}))
    old, new = problem.weights["w"], expected.weights["w"]
    gap = new.astype(float) - old.astype(float)
    is_reachable = gap.astype(dtype).astype(float) == gap
    assert is_reachable.mean() > 0.99
    assert_same_bits(ours.weights["w"][is_reachable], new[is_reachable])


def test_injected_16_bit_settings_are_refused():
    with pytest.raises(TypeError, match="hyperparam_dtype"):
        optax.inject_hyperparams(adam)(0.01).init(jnp.ones(2, jnp.bfloat16))


def test_complex_weights_are_pairs_of_reals():
    paired = lambda arrays: {name: array.view(np.complex64) for name, array in arrays.items()}
    params, _ = train(adam(0.01), paired(PROBLEM.weights), list(map(paired, PROBLEM.gradients)))
    assert_equals_tensorflow({name: np.asarray(w).view(np.float32) for name, w in params.items()})


def test_decay_is_within_one_ulp_of_the_larger_weight_in_each_step():
    problem = scenarios.problem({"w": (5000,)}, steps=1, learning_rate=1.0, weight_decay=0.1, variant="keras")
    ours, theirs, old = run_jax(problem).weights["w"], oracle(problem).weights["w"], problem.weights["w"]
    assert (np.abs(ours - theirs) <= np.spacing(np.maximum(np.abs(old), np.abs(theirs)))).all()


def test_the_count_saturates_or_stays_unknown():
    optimizer, params = adam(0.01), jnp.ones(1)
    state = optimizer.export_state(optimizer.init(params))
    for step in 2**31 - 1, None:
        imported = optimizer.import_state(
            dataclasses.replace(state, step=step, beta1_power=0.0, beta2_power=0.0), params
        )
        assert optimizer.export_state(optimizer.update(params, imported)[1]).step == step


def test_lazy_is_refused_and_a_wrong_gradient_is_named():
    with pytest.raises(ValueError, match="sparse gradients"):
        adam(0.01, lazy=True)
    with pytest.raises(ValueError, match=r"'b' has shape \(1,\)"):
        train(adam(0.01), gradients=[{"a": None, "b": jnp.ones(1)}])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("pass_params", [True, False])
def test_16_bit_weights_under_apply_if_finite(dtype, pass_params):
    problem = scenarios.problem({"w": (4000,)}, np.dtype(dtype), steps=1, tiny=False)
    params, _ = train(optax.apply_if_finite(adam(0.01), 1), problem.weights, problem.gradients, pass_params)
    old = problem.weights["w"]
    if pass_params:  # the update is the gap to NumPy's new weight
        update = run_numpy(problem).weights["w"].astype("f") - old.astype("f")
    else:  # it is the step itself, which a float32 weight of zero shows
        gradients = [{"w": problem.gradients[0]["w"].astype("f")}]
        update = run_numpy(problem._replace(weights={"w": np.zeros(4000, "f")}, gradients=gradients)).weights["w"]
    assert_same_bits(params["w"], old + update.astype(dtype))


def test_integer_gradients_are_taken_as_optax_takes_them():
    params, gradients = {"w": jnp.ones(3)}, [{"w": jnp.array([1, -2, 3])}] * 2
    ours, theirs = (train(each(0.1, eps=0.0), params, gradients)[0] for each in (adam, optax.adam))
    np.testing.assert_allclose(ours["w"], theirs["w"], rtol=1e-5)


def test_optaxs_other_arguments_are_taken_or_refused_by_name():
    assert_equals_tensorflow(train(adam(0.01, eps_root=0.0, mu_dtype=jnp.float32))[0])
    assert adam(0.01, mu_dtype=jnp.float32).init(jnp.ones(1, jnp.bfloat16)).m.dtype == jnp.float32
    with pytest.raises(ValueError, match="mu_dtype is bfloat16"):
        adam(0.01, mu_dtype=jnp.bfloat16)
    with pytest.raises(ValueError, match="eps_root"):
        optax.inject_hyperparams(adam)(0.01, eps_root=1e-8).init(jnp.ones(1))


def test_the_state_of_an_nnx_optimizer_is_exported_and_imported():
    from flax import nnx

    model, transformation = nnx.Linear(2, 3, rngs=nnx.Rngs(0)), adam(0.01)
    optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(2)).sum())(model))
    state = transformation.export_state(optimizer.opt_state)
    assert (state.step, [moment.shape for moment in state.m.values()]) == (1, [(3,), (2, 3)])
    imported = transformation.import_state(state, nnx.state(model, nnx.Param))
    assert_same_bits(jax.tree.leaves(imported.m)[0], np.full(3, 1 - np.float32(0.9), np.float32))


def test_an_imported_state_continues_an_injected_schedule():
    injected = optax.inject_hyperparams(adam)(scenarios.warm_up)
    halfway, state = train(injected, gradients=PROBLEM.gradients[:3])
    plain = adam(0.01)
    inner = plain.import_state(plain.export_state(state), halfway)
    state = jax.tree.map(lambda leaf: inner.count.copy() if leaf.dtype == jnp.int32 else leaf, injected.init(halfway))
    state = state._replace(inner_state=inner)
    updates, _ = injected.update(PROBLEM.gradients[3], state)
    expected, _ = train(injected, gradients=PROBLEM.gradients[:4])
    assert_same_bits(optax.apply_updates(halfway, updates)["a"], expected["a"])


@pytest.mark.parametrize("wrap", [lambda make: make, optax.inject_hyperparams])
def test_a_decay_needs_a_variant(wrap):
    with pytest.raises(ValueError, match=r'variant="keras".*variant="tf1"'):
        train(wrap(adam)(1e-3, weight_decay=0.01))


def test_an_injected_decay_that_starts_at_zero_needs_one_too():
    optimizer = optax.inject_hyperparams(adam)(1e-3, weight_decay=lambda step: 0.01 * step)
    w, update = jnp.ones(2), jax.jit(optimizer.update)
    _, state = update(w, optimizer.init(w), w)
    with pytest.raises(Exception, match="needs a variant"):  # JAX wraps the error of a callback
        jax.block_until_ready(update(w, state, w))


def test_adamw_has_optaxs_signature_and_decay():
    def defaults(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert defaults(adamw) == defaults(optax.adamw)
    ours, theirs = (train(make(0.01, eps=1e-30, weight_decay=0.5))[0] for make in (adamw, optax.adamw))
    np.testing.assert_allclose(ours["a"][:4], theirs["a"][:4], rtol=1e-4)


@pytest.mark.parametrize("mu_dtype", [jnp.complex64, jnp.float32])
def test_complex_weights_take_their_own_mu_dtype(mu_dtype):
    assert adam(0.1, mu_dtype=mu_dtype).init(jnp.ones(2, jnp.complex64)).m.dtype == jnp.complex64
