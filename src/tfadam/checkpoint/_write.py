"""`write`: weights and state under the names that TensorFlow's Saver looks for."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfadam._state import AdamState
from tfadam._variants import as_tensorflow_reads
from tfadam.checkpoint import _bundle, _output, _stored
from tfadam.checkpoint._read import StoredAdam
from tfadam.checkpoint._stored import Stored


def write(
    prefix: str | os.PathLike[str],
    weights: Mapping[str, Any],
    state: AdamState | Sequence[AdamState] | None = None,
    *,
    like: StoredAdam | Sequence[StoredAdam] | None = None,
    force: bool = False,
) -> None:
    """Write a name-based bundle that TensorFlow's `Saver` restores into the training graph.

    Args:
        weights: Arrays by variable name. Include all that the graph has, such as `global_step`.
        state: That of each optimizer, in the order of their creation. Moments take their variable's dtype.
        like: The stored optimizer, or one for each state, whose slot names to use. Without it they are
            `w/Adam`, `w/Adam_1` and `beta1_power`, which a graph with scopes does not find.
        force: Replace a checkpoint at `prefix`.
    """
    tensors = with_state(_stored.describe(weights), _as_list(state), _as_list(like))
    with _output.staged(Path(prefix), force) as staging:
        _bundle.write(staging, tensors, lambda size: None)


def _as_list(states: Any) -> list[Any]:
    return [] if states is None else [states] if isinstance(states, AdamState) else list(states)


def with_state(
    weights: dict[str, Stored], states: Sequence[AdamState], likes: Sequence[StoredAdam] = ()
) -> dict[str, Stored]:
    if likes and len(likes) != len(states):
        raise ValueError(f"like has {len(likes)} optimizers for {len(states)} states. Give one for each.")
    if bad := [name for name in weights if not isinstance(name, str)]:
        raise TypeError(f"the weights are keyed by {bad[0]!r}, but names must be str.")
    tensors = {key: stored for key, stored in weights.items() if key != _bundle.OBJECT_GRAPH}
    for state, like in zip(states, likes or states):
        if state.vhat is not None:
            raise ValueError("TensorFlow's AdamOptimizer has no AMSGrad. Set state.vhat to None to drop it.")
        if state.beta1_power is None or state.beta2_power is None:
            raise ValueError("the state has no powers, since its betas are unknown. Read it with betas (--betas).")
        names = getattr(like, "_saver_names", None)
        m, v = _stored.describe(state.m), _stored.describe(state.v)
        for variable in m.keys() | v.keys():
            shapes = [each[variable].shape if variable in each else None for each in (weights, m, v)]
            if len(set(shapes)) > 1:
                raise ValueError(
                    f"{variable!r} has shape {shapes[0]} in the weights, {shapes[1]} in state.m and {shapes[2]} "
                    "in state.v. Key all three by TensorFlow's names, in TensorFlow's layout."
                )
            for index, moment in enumerate((m[variable], v[variable])):
                stored_keys = names.slots.get(variable) if names else None
                key = stored_keys[index] if stored_keys else unused(f"{variable}/Adam", tensors)
                tensors[key] = _cast(moment, weights[variable].dtype)
        for index, name in enumerate(("beta1_power", "beta2_power")):
            key = names.powers[index] if names else unused(name, tensors)
            dtype = np.asarray(getattr(like, name)).dtype if names else None  # an integer, for a graph with beta1=0
            tensors[key] = _stored.in_memory(np.asarray(as_tensorflow_reads(getattr(state, name)), dtype))
    return tensors


def unused(name: str, taken: Mapping[str, Stored]) -> str:
    """`name`, numbered as TensorFlow numbers a name that is taken."""
    numbered = (f"{name}_{number}" for number in itertools.count(1))
    return next(key for key in itertools.chain([name], numbered) if key not in taken)


def _cast(stored: Stored, dtype: str) -> Stored:
    if stored.dtype == dtype:
        return stored
    size = _stored.size_of(dtype, stored.shape)
    return Stored(dtype, stored.shape, size, lambda: np.asarray(stored.load(), _stored.numpy_dtype(dtype)))
