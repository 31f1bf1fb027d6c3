"""`resume_nnx`: a run into a module of flax's nnx. Only this module imports flax."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tfadam._resume import Accept, Layouts, Names, RunPath, prepare_run, prepare_weights
from tfadam._resume.port import Port, Snapshot
from tfadam.jax._resume.description import describe
from tfadam.jax._resume.resume import state_of, transformation_of, weights_of
from tfadam.jax._state import Tree


def resume_nnx(
    module: nnx.Module,
    path: RunPath,
    *,
    example: Any = None,
    expected: Any = None,
    accept: Accept = (),
    names: Names | None = None,
    layouts: Layouts | None = None,
    **settings: Any,
) -> "nnx.Optimizer[Any]":
    """Loads a run's weights and statistics into `module`, and returns the `nnx.Optimizer` that continues it.

    Its `wrt` is `nnx.Param`. `tfadam.torch.resume` describes the arguments. Variables are named as "linear/kernel".
    It needs flax.
    """
    if not isinstance(module, nnx.Module):
        raise TypeError(f"the module is a {type(module).__name__}, but must be an nnx.Module. For a tree, use resume.")
    weights, params = _weights(module), _arrays(nnx.state(module, nnx.Param))
    port = _described(module, example)
    prepared = prepare_run(
        path, port, expected=expected, accept=accept, names=names, layouts=layouts, keywords=settings
    )
    prepared.check()
    transformation = transformation_of(prepared, params)
    state = state_of(prepared, params, transformation)
    optimizer = nnx.Optimizer(module, transformation, wrt=nnx.Param)
    nnx.update(optimizer.opt_state, nnx.state(state))
    optimizer.step[...] = jnp.asarray(prepared.clock.step or 0, optimizer.step[...].dtype)
    nnx.update(module, weights_of(prepared, weights))
    return optimizer


def fill(module: nnx.Module, path: RunPath, example: Any, **options: Any) -> None:
    """Does the work of `load_weights` for a module."""
    transfer = prepare_weights(path, _described(module, example), **options)
    transfer.check()
    nnx.update(module, weights_of(transfer, _weights(module)))


def _weights(module: nnx.Module) -> Tree:
    return _arrays(nnx.state(module, (nnx.Param, nnx.BatchStat)))


def _described(module: nnx.Module, example: Any) -> Port:
    def apply(weights: Tree, *inputs: object) -> object:
        with _ModuleSnapshot(module).undone():  # a clone shares the attributes that are no part of the graph
            copy: Any = nnx.clone(module)
            nnx.update(copy, weights)
            copy.eval()
            return copy(*inputs)

    def train(weights: Tree, carried: Tree, *inputs: object) -> tuple[object, Tree, Tree]:
        """Calls the module in the modes that it has, since `train()` would undo those of a frozen part."""
        with _ModuleSnapshot(module).undone():
            copy: Any = nnx.clone(module if carried is None else nnx.merge(*carried))
            nnx.update(copy, weights)
            return copy(*inputs), _weights(copy), nnx.split(copy)

    return describe(_weights(module), apply, example, train)


class _ModuleSnapshot(Snapshot):
    def is_a_layer(self, item: object) -> bool:
        return isinstance(item, nnx.Module)


def _arrays(state: Tree) -> Tree:
    return jax.tree.map(lambda variable: variable[...], state, is_leaf=lambda node: isinstance(node, nnx.Variable))
