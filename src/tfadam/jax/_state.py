"""The transformation's state, and its conversion to and from an `AdamState`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tfadam import _state
from tfadam._clock import Clock
from tfadam._rule import Number
from tfadam._settings import Settings, as_tensorflow_reads
from tfadam._state import AdamState, MomentSpec

Tree: TypeAlias = Any  # of arrays, in containers of any kind: JAX has no type for it

LAST_COUNT = np.iinfo(np.int32).max
_UNKNOWN_COUNT = -1


class State(NamedTuple):
    """The transformation's state. `count` is -1 if it was imported without one."""

    count: jax.Array  # type: ignore[assignment]  # optax's name, although every tuple has a method of that name
    beta1_power: jax.Array
    beta2_power: jax.Array
    m: Tree
    v: Tree
    vhat: Tree = None


State.__module__ = "tfadam.jax"  # the name in pickles


def zero_moment(param: jax.Array) -> jax.Array:
    return jnp.zeros_like(param, jnp.promote_types(jnp.result_type(param), jnp.float32))


def initial(settings: Settings, params: optax.Params) -> State:
    return State(
        count=jnp.int32(0),
        beta1_power=jnp.array(as_tensorflow_reads(settings.beta1)),
        beta2_power=jnp.array(as_tensorflow_reads(settings.beta2)),
        **{slot: jax.tree.map(zero_moment, params) for slot in _state.slot_names(settings.amsgrad)},
    )


def exported(settings: Settings, state: State) -> AdamState:
    slots = {
        slot: {name: np.array(moment) for name, moment in leaves_by_name(getattr(state, slot)).items()}
        for slot in _state.slot_names(amsgrad=state.vhat is not None)
    }
    count = _scalar(state.count)
    clock = Clock(
        step=None if count == _UNKNOWN_COUNT else count.item(),
        beta1_power=_scalar(state.beta1_power),
        beta2_power=_scalar(state.beta2_power),
    )
    return _state.state_from(slots, clock, settings.variant)


def _scalar(field: Tree) -> Number:
    """Returns a field as a NumPy scalar. flax's nnx wraps each array in a node of its own."""
    (array,) = jax.tree.leaves(field)
    return np.array(array)[()]


def imported(settings: Settings, state: AdamState, params: optax.Params) -> State:
    fresh = initial(settings, params)
    zeros = leaves_by_name(fresh.m)
    specs = {name: MomentSpec(zero.shape, zero.dtype) for name, zero in zeros.items()}
    moments = _state.checked_moments(state, specs, settings.amsgrad)
    clock = _state.checked_clock(state, settings)
    trees = {
        slot: shaped_like(fresh.m, (placed_like(arrays[name], zeros[name]) for name in zeros))
        for slot, arrays in moments.items()
    }
    return with_clock(clock, trees)


def with_clock(clock: Clock, moments: Mapping[str, Tree]) -> State:
    return State(
        count=jnp.int32(_UNKNOWN_COUNT if clock.step is None else min(clock.step, LAST_COUNT)),
        beta1_power=jnp.asarray(clock.beta1_power),
        beta2_power=jnp.asarray(clock.beta2_power),
        **moments,
    )


def shaped_like(tree: Tree, leaves: Iterable[object]) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def placed_like(array: _state.Array, like: object) -> jax.Array:
    return jax.device_put(array, like.sharding if isinstance(like, jax.Array) and like.committed else None)


def name_of(path: jax.tree_util.KeyPath) -> str:  # type: ignore[type-arg]
    return jax.tree_util.keystr(path, simple=True, separator="/")


def leaves_by_name(tree: optax.Params) -> dict[str, jax.Array]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {name_of(path): leaf for path, leaf in leaves}
    if len(named) < len(leaves):
        raise ValueError("two parameters have the same path once it is joined with '/'. Rename one.")
    return named
