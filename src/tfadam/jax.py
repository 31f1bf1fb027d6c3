"""TensorFlow's Adam as an optax transformation."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tfadam import _rule
from tfadam._kernels.jax_ops import OPS
from tfadam._rule import NEVER, Number
from tfadam._state import AdamState, Clock, checked_moments
from tfadam._variants import Settings, as_tensorflow_reads, traced_executor

__all__ = ["State", "adam"]

_LAST_COUNT = np.iinfo(np.int32).max


class State(NamedTuple):
    """The transformation's state. `count` is -1 if it was imported without one."""

    count: jax.Array
    beta1_power: jax.Array
    beta2_power: jax.Array
    m: Any
    v: Any
    vhat: Any = None


def adam(
    learning_rate: Any,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = None,
    *,
    variant: str = "tf1",
    weight_decay: Any = None,
    mask: Any = None,
    lazy: bool = False,
    nesterov: bool = False,
    amsgrad: bool = False,
    clipvalue: Any = None,
    clipnorm: Any = None,
    global_clipnorm: Any = None,
) -> "_Transformation":
    """TensorFlow's Adam, in place of `optax.adam`. `tfadam.Adam` gives the equations and the options.

    The result also has `export_state(opt_state)` and `import_state(state, params)`.

    >>> optimizer, w = adam(0.25), jnp.ones(2)
    >>> updates, state = optimizer.update(jnp.array([3.0, -4.0]), optimizer.init(w))
    >>> np.asarray(optax.apply_updates(w, updates)).round(4)
    array([0.75, 1.25], dtype=float32)

    Args:
        mask: Which parameters decay: a tree of booleans, a prefix of one, or a function of the parameters.
    """
    if lazy:
        raise ValueError("lazy=True needs sparse gradients, which JAX does not make. Use another front end.")
    if any(isinstance(value, jax.Array) and value.dtype.itemsize == 2 for value in (b1, b2, eps)):
        raise TypeError(
            "b1, b2 or eps is a 16-bit array, which loses it: 0.999 is 1 in bfloat16. "
            "Pass hyperparam_dtype=jnp.float32 to inject_hyperparams."
        )
    settings = Settings(
        learning_rate, b1, b2, eps, weight_decay, variant, nesterov=nesterov, amsgrad=amsgrad,
        clipvalue=clipvalue, clipnorm=clipnorm, global_clipnorm=global_clipnorm,
    ).checked(lambda value: isinstance(value, jax.core.Tracer))  # fmt: skip
    transformation = _Transformation(functools.partial(_init, settings), functools.partial(_update, settings, mask))
    transformation._settings = settings
    return transformation


class _Transformation(optax.GradientTransformationExtraArgs):
    _settings: Settings

    def export_state(self, opt_state: State) -> AdamState:
        """A copy of `opt_state`, with each leaf named by its path, such as "dense/kernel"."""
        if not isinstance(opt_state, State):
            raise TypeError(f"opt_state is a {type(opt_state).__name__}. Pass the tfadam.jax.State inside it.")
        copy = jax.tree.map(np.array, opt_state)
        vhat, step = None if copy.vhat is None else _by_name(copy.vhat), None if copy.count < 0 else int(copy.count)
        return AdamState(_by_name(copy.m), _by_name(copy.v), copy.beta1_power[()], copy.beta2_power[()], step, vhat)

    def import_state(self, state: AdamState, params: Any) -> State:
        """The `State` that continues from `state`, with the structure and sharding of `params`."""
        fresh = self.init(params)
        zeros = _by_name(fresh.m)
        imported = checked_moments(
            state, {name: (m.shape, m.dtype) for name, m in zeros.items()}, fresh.vhat is not None
        )
        clock = Clock.of(state, self._settings)
        moments = (
            jax.tree.structure(fresh.m).unflatten(
                jax.device_put(imported[name][slot], m.sharding if m.committed else None) for name, m in zeros.items()
            )
            for slot in range(2 if fresh.vhat is None else 3)
        )
        count = jnp.int32(-1 if clock.step is None else min(clock.step, _LAST_COUNT))
        return State(count, jnp.asarray(clock.beta1_power), jnp.asarray(clock.beta2_power), *moments)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {_name(path): leaf for path, leaf in leaves}
    if len(named) < len(leaves):
        raise ValueError("two parameters have the same path once it is joined with '/'. Rename one.")
    return named


def _init(settings: Settings, params: Any) -> State:
    def zeros(param: Any) -> jax.Array:
        return jnp.zeros_like(param, jnp.promote_types(jnp.result_type(param), jnp.float32))

    powers = (jnp.array(as_tensorflow_reads(beta)) for beta in (settings.beta1, settings.beta2))
    return State(jnp.int32(0), *powers, *(jax.tree.map(zeros, params) for _ in range(3 if settings.amsgrad else 2)))


def _update(
    settings: Settings, mask: Any, updates: Any, state: State, params: Any = None, **_: Any
) -> tuple[Any, State]:
    form, structure = settings.form(), jax.tree.structure(state.m)
    if form.decay != NEVER and params is None:
        raise ValueError("weight_decay needs the parameters. Call update(grads, state, params).")
    schedules = {name: value(state.count) for name, value in settings._asdict().items() if callable(value)}
    settings = settings._replace(**schedules)
    step = jnp.minimum(state.count, _LAST_COUNT - 1)

    @functools.cache
    def coefficients(dtype: Any) -> _rule.Coefficients:
        executor = traced_executor(OPS, lambda value: jnp.asarray(value, dtype), jnp)
        return settings.coefficients(executor, step, state.beta1_power, state.beta2_power)

    paths, ms = zip(*jax.tree.leaves_with_path(state.m)) if structure.num_leaves else ((), ())
    vs = structure.flatten_up_to(state.v)
    vhats = structure.flatten_up_to(state.vhat) if form.amsgrad else vs
    gs = [
        None if g is None else _checked(path, g, m) for path, g, m in zip(paths, structure.flatten_up_to(updates), ms)
    ]
    clamped = form._replace(scales=False)
    gs = [None if g is None else _rule.clip(clamped, coefficients(g.dtype), OPS, g, None) for g in gs]
    if form.scales:
        squares = [jnp.float32(0) if g is None else jnp.sum(g * g) for g in gs]
        scales = _rule.norm_scales(OPS, squares, settings.clipnorm, settings.global_clipnorm)
        scaled = functools.partial(_rule.clip, _rule.Form(scales=True), _rule.Coefficients(), OPS)
        gs = [None if g is None else scaled(g, scale.astype(g.dtype)) for g, scale in zip(gs, scales)]
    ws = _decaying(params, mask, structure) if form.decay != NEVER else [None] * len(ms)

    results = [
        (-jnp.zeros_like(m), m, v, vhat) if g is None else _leaf(form, coefficients(g.dtype), w, m, v, vhat, g)
        for w, m, v, vhat, g in zip(ws, ms, vs, vhats, gs)
    ]
    changes, m, v, vhat = (structure.unflatten(result[part] for result in results) for part in range(4))
    # Waiting for alpha, which reads the old powers, spares XLA a copy of each when they are donated.
    alpha = coefficients(np.dtype(np.float32)).alpha
    beta1_power, beta2_power = (
        jnp.where(alpha == alpha, _rule.advance(power, jnp.asarray(as_tensorflow_reads(beta), power.dtype)), power)
        for power, beta in ((state.beta1_power, settings.beta1), (state.beta2_power, settings.beta2))
    )
    count = jnp.where(state.count < 0, state.count, step + 1)
    return changes, State(count, beta1_power, beta2_power, m, v, vhat if form.amsgrad else None)


def _leaf(form: _rule.Form, k: _rule.Coefficients, w: Number, m: Number, v: Number, vhat: Number, g: Number) -> Any:
    """The change that optax adds to `w`, and the new moments. `w` is None unless it decays."""
    moments = _reals(m), _reals(v), _reals(vhat)
    # From -0, the rule leaves exactly the negated step.
    change, *updated = _rule.update(form._replace(decay=NEVER), k, OPS, -0.0, *moments, g)
    if w is not None:
        w = _reals(jnp.asarray(w, m.dtype))
        change = jnp.where(k.decay == 0, change, _rule.update(form, k, OPS, w, *moments, g)[0] - w)
    return [jax.lax.complex(x[..., 0], x[..., 1]) if jnp.iscomplexobj(m) else x for x in (change, *updated)]


def _reals(array: Number) -> Number:
    return jnp.stack([array.real, array.imag], axis=-1) if jnp.iscomplexobj(array) else array


def _decaying(params: Any, mask: Any, structure: Any) -> list[Any]:
    mask = True if mask is None else mask(params) if callable(mask) else mask
    return structure.flatten_up_to(
        jax.tree.map(lambda decays, part: jax.tree.map(lambda w: w if decays else None, part), mask, params)
    )


def _checked(path: Any, g: Any, m: jax.Array) -> jax.Array:
    g, name = jnp.asarray(g), _name(path)
    if g.shape != m.shape:
        raise ValueError(f"the gradient of {name!r} has shape {g.shape}, but the variable has shape {m.shape}.")
    if not jnp.issubdtype(g.dtype, jnp.inexact) or jnp.result_type(g, m) != m.dtype:
        raise TypeError(f"the gradient of {name!r} has dtype {g.dtype}, which its {m.dtype} moments cannot hold.")
    return _reals(g.astype(m.dtype))
