"""One step over a tree of parameters."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tfadam import _coefficients, _rule
from tfadam._backends.jax import OPS
from tfadam._clock import Clock
from tfadam._gradients import clipping, gradient_checks
from tfadam._rule import Coefficients, Decay, Number, Options, VariableState
from tfadam._settings import Settings, as_tensorflow_reads
from tfadam._state import DType
from tfadam.jax._state import LAST_COUNT, State, Tree, name_of, shaped_like

Mask: TypeAlias = optax.Params | Callable[[optax.Params], optax.Params] | None


class _Leaf(NamedTuple):
    """One parameter's share of the arguments."""

    name: str
    gradient: jax.Array | None
    is_frozen: bool
    weight: jax.Array | None
    decays: bool
    m: jax.Array
    v: jax.Array
    vhat: jax.Array | None


class _LeafUpdate(NamedTuple):
    change: jax.Array  # what optax adds to the weight
    m: jax.Array
    v: jax.Array
    vhat: jax.Array | None = None


def update(
    settings: Settings,
    mask: Mask,
    frozen: frozenset[str],
    variables: Mapping[str, int],
    gradients: optax.Updates,
    state: State,
    params: optax.Params | None = None,
    **_: object,
) -> tuple[optax.Updates, State]:
    options = settings.options()._replace(clips_by_value=False, scales_gradient=False)
    if settings.decays and params is None:
        raise ValueError("weight_decay needs the parameters. Call update(grads, state, params).")
    leaves = _leaves(gradients, state, params, _decaying(params, mask) if settings.decays else None, frozen)
    scheduled = {name: schedule(state.count) for name, schedule in settings.schedules().items()}
    settings = settings._replace(**scheduled)
    clock = Clock(jnp.minimum(state.count, LAST_COUNT - 1), state.beta1_power, state.beta2_power)

    @functools.cache
    def scalars_for(dtype: DType) -> Coefficients:
        scalar_math = _coefficients.traced_math(OPS, lambda value: jnp.asarray(value, dtype), jnp)
        return _coefficients.coefficients(settings, scalar_math, clock)

    results = [
        _unchanged(leaf) if g is None else _updated(options, scalars_for(g.dtype), leaf, g)
        for leaf, g in zip(leaves, _clipped_gradients(leaves, settings, variables))
    ]
    step_size = scalars_for(np.dtype(np.float32)).step_size
    return shaped_like(state.m, (_narrowed(result.change, leaf) for result, leaf in zip(results, leaves))), State(
        count=jnp.where(state.count < 0, state.count, clock.step + 1),
        beta1_power=_next_power(state.beta1_power, settings.beta1, after=step_size),
        beta2_power=_next_power(state.beta2_power, settings.beta2, after=step_size),
        m=shaped_like(state.m, (result.m for result in results)),
        v=shaped_like(state.m, (result.v for result in results)),
        vhat=shaped_like(state.m, (result.vhat for result in results)) if settings.amsgrad else None,
    )


def _next_power(power: jax.Array, beta: Number, after: jax.Array) -> jax.Array:
    """Returns the next running product.

    Depending on the step size, which reads the old power, spares XLA a copy of it when the state is donated.
    """
    advanced = _rule.next_power(power, jnp.asarray(as_tensorflow_reads(beta), power.dtype))
    return jnp.where(after == after, advanced, power)


def _decaying(params: Tree, mask: Mask) -> optax.Params:
    """Returns the parameters, with None for those that do not decay."""
    if mask is None:
        return params

    def select(decays: bool, subtree: optax.Params) -> optax.Params:
        return jax.tree.map(lambda w: w if decays else None, subtree)

    return jax.tree.map(select, mask(params) if callable(mask) else mask, params)


def _leaves(gradients: Tree, state: State, params: Tree, decaying: Tree, frozen: frozenset[str]) -> list[_Leaf]:
    structure: Tree = jax.tree.structure(state.m)

    def flat(tree: Tree) -> list[jax.Array | None]:
        return [None] * structure.num_leaves if tree is None else structure.flatten_up_to(tree)

    columns = zip(
        jax.tree.leaves_with_path(state.m),
        jax.tree.leaves(state.v),
        flat(state.vhat),
        flat(gradients),
        flat(params if _has_16_bit_leaves(gradients) or decaying is not None else None),
        flat(decaying),
    )
    return [
        _Leaf(
            name_of(path),
            gradient,
            name_of(path) in frozen,
            weight,
            decays=decaying_weight is not None,
            m=m,
            v=v,
            vhat=vhat,
        )
        for (path, m), v, vhat, gradient, weight, decaying_weight in columns
    ]


def _has_16_bit_leaves(tree: Tree) -> bool:
    return any(getattr(leaf, "dtype", None) in (jnp.float16, jnp.bfloat16) for leaf in jax.tree.leaves(tree))


def _clipped_gradients(leaves: list[_Leaf], settings: Settings, variables: Mapping[str, int]) -> list[jax.Array | None]:
    present = {position: _checked_gradient(leaf) for position, leaf in enumerate(leaves) if _is_updated(leaf)}
    clipped = clipping.clipped(
        OPS,
        list(present.values()),
        settings,
        cast_like=lambda value, like: jnp.asarray(value, like.dtype),
        reduce_sum=jnp.sum,
        variables=[variables.get(leaves[position].name, leaves[position].name) for position in present],
    )
    by_position = dict(zip(present, clipped))
    return [by_position.get(position) for position in range(len(leaves))]


def _is_updated(leaf: _Leaf) -> bool:
    is_of_integers = getattr(leaf.gradient, "dtype", None) == jax.dtypes.float0  # as `grad` gives it with allow_int
    return leaf.gradient is not None and not (leaf.is_frozen or is_of_integers)


def _checked_gradient(leaf: _Leaf) -> jax.Array:
    g = jnp.asarray(leaf.gradient)
    gradient_checks.check_dense_shape(leaf.name, g.shape, leaf.m.shape)
    if jnp.result_type(g, leaf.m) != leaf.m.dtype:
        raise gradient_checks.wrong_dtype(leaf.name, g.dtype, leaf.m.dtype, converter="astype")
    return _as_reals(g.astype(leaf.m.dtype))


def _unchanged(leaf: _Leaf) -> _LeafUpdate:
    return _LeafUpdate(change=-jnp.zeros_like(leaf.m), m=leaf.m, v=leaf.v, vhat=leaf.vhat)  # adding -0 changes no bit


def _updated(options: Options, scalars: Coefficients, leaf: _Leaf, g: jax.Array) -> _LeafUpdate:
    # From a weight of -0, the rule leaves exactly the negated step.
    old = VariableState(w=-jnp.zeros_like(leaf.m), m=leaf.m, v=leaf.v, vhat=leaf.vhat).map(_as_reals)
    new = _rule.update(options._replace(decay=Decay.NONE), scalars, OPS, old, g)
    if leaf.decays:
        w = _as_reals(jnp.asarray(leaf.weight, leaf.m.dtype))
        change_with_decay = _rule.update(options, scalars, OPS, old._replace(w=w), g).w - w
        new = new._replace(w=jnp.where(scalars.weight_decay == 0, new.w, change_with_decay))
    if jnp.iscomplexobj(leaf.m):
        new = new.map(lambda pairs: jax.lax.complex(pairs[..., 0], pairs[..., 1]))
    return _LeafUpdate(change=new.w, m=new.m, v=new.v, vhat=new.vhat)


def _narrowed(change: jax.Array, leaf: _Leaf) -> jax.Array:
    """Returns a 16-bit weight's change in the gradient's own dtype, which `lax.cond` and optax's wrappers expect."""
    dtype = getattr(leaf.gradient, "dtype", None)
    if dtype not in (jnp.float16, jnp.bfloat16):
        return change
    if leaf.weight is None:
        return change.astype(dtype)
    if jnp.result_type(leaf.weight) != dtype:
        return change
    # The gap between two 16-bit weights is mostly a 16-bit number, so adding it gives the once-rounded new weight.
    old = jnp.asarray(leaf.weight, change.dtype)
    new = jax.lax.optimization_barrier((old + change).astype(dtype)).astype(change.dtype)  # XLA would skip the rounding
    return jnp.where(new == old, -0.0, new - old).astype(dtype)


def _as_reals(array: jax.Array) -> jax.Array:
    return jnp.stack([array.real, array.imag], axis=-1) if jnp.iscomplexobj(array) else array
