"""`resume`, `match` and `load_weights`: a TensorFlow or Keras run into a tree of parameters, in one call."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from tfadam import _state
from tfadam._resume import Accept, Layouts, Names, Report, Run, RunPath, Transfer, prepare_run, prepare_weights
from tfadam._resume.port import Link, assembled
from tfadam._settings import Settings
from tfadam._state import Array
from tfadam.jax._optimizer import Transformation, adam
from tfadam.jax._resume.description import describe
from tfadam.jax._resume.tracing import Apply
from tfadam.jax._state import State, Tree, leaves_by_name, placed_like, shaped_like, with_clock, zero_moment

_OPTAX_SPELLING = {"beta1": "b1", "beta2": "b2", "epsilon": "eps"}


def resume(
    params: Tree,
    path: RunPath,
    *,
    apply: Apply | None = None,
    example: Any = None,
    expected: Any = None,
    accept: Accept = (),
    names: Names | None = None,
    layouts: Layouts | None = None,
    **settings: Any,
) -> tuple[Tree, Transformation, State]:
    """Returns the run's weights in the structure of `params`, the transformation that continues it, and its state.

    Leaves are named by their path, such as "Dense_0/kernel". For a model with batch norms, pass both collections,
    `params` and `batch_stats`, in one dict. The transformation leaves alone whatever the run did not train.
    `apply(params, *example)` computes the outputs in inference, and lets the port be checked by numbers.
    `tfadam.torch.resume` describes the other arguments.

    >>> from flax import linen
    >>> flatten = lambda x: x.reshape(len(x), -1)
    >>> model = linen.Sequential([linen.Conv(4, (3, 3), padding="VALID"), linen.relu, flatten, linen.Dense(3)])
    >>> params = model.init(jax.random.key(0), np.zeros((1, 8, 8, 1)))
    >>> params, adam, opt_state = resume(params, "examples/run/model.h5", apply=model.apply)
    >>> int(opt_state.count)
    10
    """
    prepared = prepare_run(
        path,
        describe(params, apply, example),
        expected=expected,
        accept=accept,
        names=names,
        layouts=layouts,
        keywords=settings,
    )
    prepared.check()
    transformation = transformation_of(prepared, params)
    return weights_of(prepared, params), transformation, state_of(prepared, params, transformation)


def match(
    params: Tree,
    path: RunPath,
    *,
    apply: Apply | None = None,
    example: Any = None,
    expected: Any = None,
    accept: Accept = (),
    names: Names | None = None,
    layouts: Layouts | None = None,
    **settings: Any,
) -> Report:
    """Returns the table that `resume` would follow, as `tfadam.torch.match` does.

    >>> shapes = {"conv": (3, 3, 1, 4), "head": (144, 3)}
    >>> params = {name: {"kernel": np.zeros(shape), "bias": np.zeros(shape[-1])} for name, shape in shapes.items()}
    >>> row = match(params, "examples/run/model.ckpt")[-1]
    >>> row.source, row.target
    ('dense/kernel', 'head/kernel')
    """
    return prepare_run(
        path,
        describe(params, apply, example),
        expected=expected,
        accept=accept,
        names=names,
        layouts=layouts,
        keywords=settings,
    ).report()


def load_weights(
    params: Tree,
    path: RunPath,
    *,
    apply: Apply | None = None,
    example: Any = None,
    expected: Any = None,
    accept: Accept = (),
    names: Names | None = None,
    layouts: Layouts | None = None,
) -> Tree:
    """Returns a file's weights in the structure of `params`, checked as `tfadam.torch.load_weights` does it.

    An nnx module takes no `apply`. It is filled in place, and returned.

    >>> from flax import linen
    >>> flatten = lambda x: x.reshape(len(x), -1)
    >>> model = linen.Sequential([linen.Conv(4, (3, 3), padding="VALID"), linen.relu, flatten, linen.Dense(3)])
    >>> params = model.init(jax.random.key(0), np.zeros((1, 8, 8, 1)))
    >>> params = load_weights(params, "examples/run/model.h5", apply=model.apply)
    """
    flax_nnx = sys.modules.get("flax.nnx")
    if flax_nnx and isinstance(params, flax_nnx.Module) and apply is None:
        from tfadam.jax._resume import nnx

        nnx.fill(params, path, example, expected=expected, accept=accept, names=names, layouts=layouts)
        return params
    port = describe(params, apply, example)
    transfer = prepare_weights(path, port, expected=expected, accept=accept, names=names, layouts=layouts)
    transfer.check()
    return weights_of(transfer, params)


def weights_of(prepared: Transfer, params: Tree) -> Tree:
    leaves = leaves_by_name(params)
    constants = {
        each.name: placed_like(each.value.astype(leaves[each.name].dtype), leaves[each.name])
        for each in prepared.pairing.fixed
    }
    weights = _filled(leaves, prepared.links(), prepared.weights, are_weights=True) | constants
    return shaped_like(params, (weights.get(name, leaf) for name, leaf in leaves.items()))


def state_of(prepared: Run, params: Tree, transformation: Transformation) -> State:
    if prepared.state is None:
        return cast(State, transformation.init(params))
    leaves = leaves_by_name(params)
    links = {name: own for name, own in prepared.trained_links().items() if name in leaves}
    moments = {}
    for slot, stored in prepared.moments().items():
        filled = _filled(leaves, links, stored, are_weights=False)
        moments[slot] = shaped_like(
            params, (filled[name] if name in filled else zero_moment(leaf) for name, leaf in leaves.items())
        )
    return with_clock(prepared.clock, moments)


def transformation_of(prepared: Run, params: Tree) -> Transformation:
    keywords = {_OPTAX_SPELLING.get(name, name): value for name, value in prepared.settings.items()}
    adam(**keywords)  # which checks them
    mask = keywords.get("mask")
    if mask is None and prepared.not_decayed:
        mask = shaped_like(params, (name not in prepared.not_decayed for name in leaves_by_name(params)))
    settings = Settings.from_arguments(prepared.settings).checked()
    shares = {} if settings.clipnorm is None else prepared.clipnorm_shares()
    variables = {name: own[0].variable for name, own in shares.items() if len(own) == 1}
    return Transformation.create(
        settings, mask, frozen=frozenset(prepared.frozen | prepared.statistics()), variables=variables
    )


def _filled(
    leaves: Mapping[str, jax.Array], links: Mapping[str, Sequence[Link]], stored: Mapping[str, Array], are_weights: bool
) -> dict[str, jax.Array]:
    filled = {}
    for name, own_links in links.items():
        dtype = jnp.result_type(leaves[name])
        value = assembled(own_links, stored.__getitem__, jnp.shape(leaves[name]), are_weights)
        filled[name] = placed_like(
            np.asarray(value, dtype if are_weights else _state.moment_dtype(dtype)), leaves[name]
        )
        del value  # before the next is read
    return filled
