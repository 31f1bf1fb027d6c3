"""`resume_nnx`: a run into a module of flax's nnx. Only this module imports flax."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tfadam._resume import Accept, ForwardPass, Layouts, Model, Names, RunPath, Snapshot, prepare_run
from tfadam._state import Array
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
    weights = _arrays(nnx.state(module, (nnx.Param, nnx.BatchStat)))
    params = _arrays(nnx.state(module, nnx.Param))

    def apply(own_weights: Tree, *inputs: object) -> object:
        with _ModuleSnapshot(module).undone():  # a clone shares the attributes that are no part of the graph
            copy: Any = nnx.clone(module)
            nnx.update(copy, own_weights)
            copy.eval()
            return copy(*inputs)

    model = _with_its_settings(describe(weights, apply, example), module)
    prepared = prepare_run(
        path, model, expected=expected, accept=accept, names=names, layouts=layouts, keywords=settings
    )
    prepared.check()
    transformation = transformation_of(prepared, params)
    state = state_of(prepared, params, transformation)
    optimizer = nnx.Optimizer(module, transformation, wrt=nnx.Param)
    nnx.update(optimizer.opt_state, nnx.state(state))
    optimizer.step[...] = jnp.asarray(prepared.clock.step or 0, optimizer.step[...].dtype)
    nnx.update(module, weights_of(prepared, weights))
    return optimizer


class _ModuleSnapshot(Snapshot):
    def is_a_layer(self, item: object) -> bool:
        return isinstance(item, nnx.Module)


def _arrays(state: Tree) -> Tree:
    return jax.tree.map(lambda variable: variable[...], state, is_leaf=lambda node: isinstance(node, nnx.Variable))


def _with_its_settings(model: Model, module: nnx.Module) -> Model:
    """Adds what no output shows, and a module does: the momentum of its norms, and its dropout."""
    parts = {"/".join(map(str, path)): part for path, part in nnx.iter_graph(module) if isinstance(part, nnx.Module)}
    for layer in model.layers:
        if isinstance(norm := parts.get(layer.name), nnx.BatchNorm):
            layer.traits["momentum"] = float(norm.momentum)
    rates = [part.rate for part in parts.values() if isinstance(part, nnx.Dropout)]
    rates += [part.dropout_rate for part in parts.values() if isinstance(part, nnx.MultiHeadAttention)]

    def with_dropout(forward: ForwardPass) -> ForwardPass:
        if not forward.outputs:
            return forward
        forward.outputs[0].dropout_rates = rates
        return dataclasses.replace(forward, shows_dropout=True)

    def traced(trace: Callable[[list[Array]], ForwardPass]) -> Callable[[list[Array]], ForwardPass]:
        return lambda arrays: with_dropout(trace(arrays))

    return model._replace(
        forward=model.forward and with_dropout(model.forward), trace=traced(model.trace) if model.trace else None
    )
