"""One step over a tree of parameters."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tfadam import _clipping, _coefficients, _gradients, _rule
from tfadam._backends.jax import OPS
from tfadam._clock import Clock
from tfadam._rule import Coefficients, Decay, Number, Options, VariableState
from tfadam._settings import Settings, as_tensorflow_reads
from tfadam._state import DType
from tfadam.jax._state import LAST_COUNT, State, Tree, name_of, shaped_like

Mask: TypeAlias = optax.Params | Callable[[optax.Params], optax.Params] | None


class _Leaf(NamedTuple):
    """One parameter's share of the arguments."""

    name: str
    gradient: jax.Array | None
    decaying_weight: jax.Array | None
    m: jax.Array
    v: jax.Array
    vhat: jax.Array | None


class _Result(NamedTuple):
    change: jax.Array  # what optax adds to the weight
    m: jax.Array
    v: jax.Array
    vhat: jax.Array | None = None


def update(
    settings: Settings,
    mask: Mask,
    gradients: optax.Updates,
    state: State,
    params: optax.Params | None = None,
    **_: object,
) -> tuple[optax.Updates, State]:
    options = settings.options()._replace(clips_by_value=False, scales_gradient=False)
    if settings.decays and params is None:
        raise ValueError("weight_decay needs the parameters. Call update(grads, state, params).")
    leaves = _leaves(gradients, state, _decaying(params, mask) if settings.decays else None)
    scheduled = {name: schedule(state.count) for name, schedule in settings.schedules().items()}
    settings = settings._replace(**scheduled)
    clock = Clock(jnp.minimum(state.count, LAST_COUNT - 1), state.beta1_power, state.beta2_power)

    @functools.cache
    def scalars_for(dtype: DType) -> Coefficients:
        scalar_math = _coefficients.traced_math(OPS, lambda value: jnp.asarray(value, dtype), jnp)
        return _coefficients.coefficients(settings, scalar_math, clock)

    results = [
        _unchanged(leaf) if g is None else _updated(options, scalars_for(g.dtype), leaf, g)
        for leaf, g in zip(leaves, _clipped_gradients(leaves, settings))
    ]
    step_size = scalars_for(np.dtype(np.float32)).step_size
    return shaped_like(state.m, (result.change for result in results)), State(
        count=jnp.where(state.count < 0, state.count, clock.step + 1),
        beta1_power=_next_power(state.beta1_power, settings.beta1, after=step_size),
        beta2_power=_next_power(state.beta2_power, settings.beta2, after=step_size),
        m=shaped_like(state.m, (result.m for result in results)),
        v=shaped_like(state.m, (result.v for result in results)),
        vhat=shaped_like(state.m, (result.vhat for result in results)) if settings.amsgrad else None,
    )


def _next_power(power: jax.Array, beta: Number, after: jax.Array) -> jax.Array:
    """Depending on the step size, which reads the old power, spares XLA a copy of it when the state is donated."""
    advanced = _rule.next_power(power, jnp.asarray(as_tensorflow_reads(beta), power.dtype))
    return jnp.where(after == after, advanced, power)


def _decaying(params: Tree, mask: Mask) -> optax.Params:
    """The parameters, with None for those that do not decay."""
    if mask is None:
        return params

    def select(decays: bool, subtree: optax.Params) -> optax.Params:
        return jax.tree.map(lambda w: w if decays else None, subtree)

    return jax.tree.map(select, mask(params) if callable(mask) else mask, params)


def _leaves(gradients: optax.Updates, state: State, decaying: optax.Params | None) -> list[_Leaf]:
    structure: Tree = jax.tree.structure(state.m)

    def flat(tree: optax.Params | None) -> list[jax.Array | None]:
        return [None] * structure.num_leaves if tree is None else structure.flatten_up_to(tree)

    columns = zip(
        jax.tree.leaves_with_path(state.m), jax.tree.leaves(state.v), flat(state.vhat), flat(gradients), flat(decaying)
    )
    return [
        _Leaf(name=name_of(path), gradient=gradient, decaying_weight=w, m=m, v=v, vhat=vhat)
        for (path, m), v, vhat, gradient, w in columns
    ]


def _clipped_gradients(leaves: list[_Leaf], settings: Settings) -> list[jax.Array | None]:
    present = {position: _checked_gradient(leaf) for position, leaf in enumerate(leaves) if leaf.gradient is not None}
    clipped = _clipping.clipped(
        OPS,
        list(present.values()),
        settings,
        cast_like=lambda value, like: jnp.asarray(value, like.dtype),
        reduce_sum=jnp.sum,
    )
    by_position = dict(zip(present, clipped))
    return [by_position.get(position) for position in range(len(leaves))]


def _checked_gradient(leaf: _Leaf) -> jax.Array:
    g = jnp.asarray(leaf.gradient)
    _gradients.check_dense_shape(leaf.name, g.shape, leaf.m.shape)
    if not jnp.issubdtype(g.dtype, jnp.inexact) or jnp.result_type(g, leaf.m) != leaf.m.dtype:
        raise _gradients.wrong_dtype(leaf.name, g.dtype, leaf.m.dtype, converter="astype")
    return _as_reals(g.astype(leaf.m.dtype))


def _unchanged(leaf: _Leaf) -> _Result:
    return _Result(change=-jnp.zeros_like(leaf.m), m=leaf.m, v=leaf.v, vhat=leaf.vhat)  # adding -0 changes no bit


def _updated(options: Options, scalars: Coefficients, leaf: _Leaf, g: jax.Array) -> _Result:
    # From a weight of -0, the rule leaves exactly the negated step.
    old = VariableState(w=-jnp.zeros_like(leaf.m), m=leaf.m, v=leaf.v, vhat=leaf.vhat).map(_as_reals)
    new = _rule.update(options._replace(decay=Decay.NONE), scalars, OPS, old, g)
    if leaf.decaying_weight is not None:
        w = _as_reals(jnp.asarray(leaf.decaying_weight, leaf.m.dtype))
        change_with_decay = _rule.update(options, scalars, OPS, old._replace(w=w), g).w - w
        new = new._replace(w=jnp.where(scalars.weight_decay == 0, new.w, change_with_decay))
    if jnp.iscomplexobj(leaf.m):
        new = new.map(lambda pairs: jax.lax.complex(pairs[..., 0], pairs[..., 1]))
    return _Result(change=new.w, m=new.m, v=new.v, vhat=new.vhat)


def _as_reals(array: jax.Array) -> jax.Array:
    return jnp.stack([array.real, array.imag], axis=-1) if jnp.iscomplexobj(array) else array
