"""The pass of an `apply` function, from its jaxpr, so that each equation can run again on other numbers."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tfadam._resume.port import ForwardPass, NotRunError, Snapshot, Value
from tfadam._state import Array
from tfadam.jax._resume import equations, trial
from tfadam.jax._resume.equations import as_array
from tfadam.jax._state import Tree, leaves_by_name, shaped_like

Apply = Callable[..., object]

_LIBRARIES = tuple(f"{os.sep}{name}{os.sep}" for name in ("jax", "flax", "tfadam"))
_SHOWN_SETTINGS = {"window_strides": "strides", "padding": "pads"}


def trace(
    apply: Apply, train: trial.Train | None, params: Tree, weights: Mapping[str, jax.Array], example: object
) -> ForwardPass:
    """Returns the pass of `apply`. `weights` are the floating-point leaves, and the others are constants."""
    arguments = tuple(example) if isinstance(example, (tuple, list)) else (example,)
    leaves, structure = jax.tree.flatten(arguments)
    arrays = [as_array(jnp.asarray(each)) for each in leaves]

    def flat(own_weights: Sequence[jax.Array], inputs: Sequence[jax.Array]) -> object:
        named = leaves_by_name(params) | dict(zip(weights, own_weights))
        return apply(shaped_like(params, named.values()), *jax.tree.unflatten(structure, inputs))

    try:
        with Snapshot(apply).undone():
            closed = jax.make_jaxpr(flat)(list(weights.values()), arrays)
    except Exception as error:
        remedy = "If it takes other inputs, pass example."
        raise NotRunError.raised_on([each.shape for each in arrays], error, remedy) from error
    inputs = [Value("input", each.shape) for each in arrays]
    own = [Value(name, jnp.shape(each), is_weight=True) for name, each in weights.items()]
    outputs = _values(closed, [*own, *inputs])
    subject = trial.Subject(apply, train, params, list(weights), structure)
    return ForwardPass(
        inputs, arrays, outputs, lambda name: as_array(weights[name]), functools.partial(trial.started, subject)
    )


def _constant(array: Any, dtype: Any = None) -> Value:
    return Value("", np.shape(array), compute=lambda: as_array(array if dtype is None else np.asarray(array, dtype)))


def _values(closed: Any, arguments: Sequence[Value]) -> list[Value]:
    """Returns the results of a jaxpr, with or without constants. Calls of other jaxprs are opened."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values |= dict(zip(jaxpr.constvars, map(_constant, getattr(closed, "consts", ()))))

    def value_of(atom: Any) -> Value:
        return _constant(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]

    for equation in jaxpr.eqns:
        operands = [value_of(each) for each in equation.invars]
        shapes = [tuple(each.aval.shape) for each in equation.outvars]
        if inner := equations.called_by(equation):
            results = _values(inner, operands)
        else:
            step = Value(
                name=equation.primitive.name,
                shape=None if equation.primitive.multiple_results else shapes[0],
                operands=operands,
                compute=functools.partial(_replayed, equation),
                line=_line(equation),
                settings={
                    shown: equation.params[name] for name, shown in _SHOWN_SETTINGS.items() if name in equation.params
                },
            )
            results = [step] if step.shape is not None else [step.item(*each) for each in enumerate(shapes)]
        values.update(zip(equation.outvars, results))
    return [value_of(each) for each in jaxpr.outvars]


def _line(equation: Any) -> str:
    traceback = equation.source_info.traceback
    frames = [
        each
        for each in (traceback.frames if traceback else ())
        if not any(name in each.file_name for name in _LIBRARIES)
    ]
    frames = [each for each in frames if not each.file_name.endswith(("contextlib.py", "functools.py"))]
    return f"{os.path.basename(frames[0].file_name)}:{frames[0].line_num}" if frames else ""


def _replayed(equation: Any, *arrays: Array) -> Array | tuple[Array, ...]:
    with jax.default_device(jax.devices("cpu")[0]):
        result = equations.in_float32(equation, *map(jnp.asarray, arrays))
    return tuple(map(as_array, result)) if equation.primitive.multiple_results else as_array(result)
