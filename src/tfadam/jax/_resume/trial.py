"""Running a function or an nnx module itself, in float32 on the CPU, with our weights and random numbers."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from tfadam._model.ops import Draw, DrawKind
from tfadam._resume.port import (
    Cotangents,
    LayerUse,
    NotRunError,
    NumbersFor,
    Snapshot,
    TrialPass,
    TrialSetup,
    call_the_port,
    user_line,
)
from tfadam._state import Array
from tfadam.jax._resume import equations
from tfadam.jax._resume.equations import as_array
from tfadam.jax._state import Tree, leaves_by_name, shaped_like

_TOLERANCE_OF_16_BITS = 1e-2  # a jaxpr has its constants, such as a dropout's factor, already rounded


class Train(Protocol):
    """Calls a module in training. It returns the outputs, the new weights, and all else that the next call needs."""

    def __call__(self, weights: Tree, carried: Tree, *inputs: object) -> tuple[object, Tree, Tree]: ...


class Subject(NamedTuple):
    apply: Callable[..., object]
    train: Train | None
    params: Tree
    names: Sequence[str]  # of the leaves that are floats
    structure: Any  # of the arguments


@contextlib.contextmanager
def started(subject: Subject, setup: TrialSetup) -> Iterator["_Trial"]:
    with Snapshot(subject.apply).undone(), jax.default_device(jax.devices("cpu")[0]):
        yield _Trial(subject, setup)


class _Trial:
    def __init__(self, subject: Subject, setup: TrialSetup) -> None:
        self._subject = subject
        self._watched = setup.watched
        self._weights = {name: jnp.asarray(setup.weight(name)) for name in subject.names}
        self._carried: Tree = None

    def run(self, inputs: Sequence[Array], *, training: bool, numbers_for: NumbersFor) -> TrialPass:
        before, arguments = self._weights, [jnp.asarray(each) for each in inputs]
        try:
            # Without jit, a loop draws at each step, and no cache keeps our numbers.
            with jax.disable_jit(), _with_our_numbers(numbers_for):
                call = functools.partial(self._call, training)
                closed, shapes = jax.make_jaxpr(call, return_shape=True)(list(before.values()), arguments)
        except Exception as error:
            raise NotRunError.raised_on([each.shape for each in inputs], error, remedy="") from error

        def results(weights: Mapping[str, jax.Array]) -> tuple[Any, "_Interpreter"]:
            interpreter = _Interpreter()
            of_weights = [_Tracked(each, (name,) if name in self._watched else ()) for name, each in weights.items()]
            flat = interpreter.run(closed, [*of_weights, *(_Tracked(each, is_data=True) for each in arguments)])
            return jax.tree.unflatten(jax.tree.structure(shapes), [each.array for each in flat]), interpreter

        def gradient(cotangents: Cotangents, names: Collection[str]) -> dict[str, Array]:
            def objective(moved: dict[str, jax.Array]) -> jax.Array:
                (outputs, *_), interpreter = results(before | moved)
                tensors = [
                    outputs[each] if isinstance(each, int) else interpreter.uses[each].output for each in cotangents
                ]
                return jnp.sum(jnp.stack([jnp.vdot(*both) for both in zip(tensors, cotangents.values())]))

            return jax.tree.map(as_array, jax.grad(objective)({name: before[name] for name in names}))

        (outputs, after, self._carried), interpreter = results(before)
        self._weights = weights_after = dict(zip(before, after))
        return TrialPass(
            outputs=list(map(as_array, outputs)),
            uses={
                name: use._replace(input=as_array(use.input), output=as_array(use.output))
                for name, use in interpreter.uses.items()
            },
            weight_after=lambda name: as_array(weights_after[name]),
            gradient=gradient,
            tolerance=_TOLERANCE_OF_16_BITS if interpreter.has_met_16_bits else 0.0,
        )

    def _call(
        self, training: bool, weights: Sequence[jax.Array], inputs: Sequence[jax.Array]
    ) -> tuple[list[Any], list[Any], Tree]:
        apply, train, params, names, structure = self._subject
        tree = shaped_like(params, (leaves_by_name(params) | dict(zip(names, weights))).values())
        arguments = jax.tree.unflatten(structure, inputs)
        if training and train is not None:
            outputs, tree, carried = call_the_port(train, tree, self._carried, *arguments)
        else:
            outputs, carried = call_the_port(apply, tree, *arguments), None
        after = leaves_by_name(tree)
        return jax.tree.leaves(outputs), [after[name] for name in names], carried


class _Tracked(NamedTuple):
    array: Any
    watched: tuple[str, ...] = ()  # the weights that have gone into it without meeting an input yet
    is_data: bool = False


class _Interpreter:
    """Computes a jaxpr, and notes where each watched weight first meets the data."""

    def __init__(self) -> None:
        self.uses: dict[str, LayerUse] = {}
        self.has_met_16_bits = False

    def run(self, closed: Any, arguments: Sequence[_Tracked]) -> list[_Tracked]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values |= {
            name: self._constant(each, name.aval.dtype)
            for name, each in zip(jaxpr.constvars, getattr(closed, "consts", ()))
        }

        def value_of(atom: Any) -> _Tracked:
            return self._constant(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self._results(jaxpr, equation, list(map(value_of, equation.invars)))))
        return list(map(value_of, jaxpr.outvars))

    def _constant(self, value: Any, dtype: Any) -> _Tracked:
        self.has_met_16_bits |= _has_16_bits(dtype)
        return _Tracked(jnp.asarray(value, np.float32 if equations.is_float(dtype) else dtype))

    def _results(self, jaxpr: Any, equation: Any, operands: Sequence[_Tracked]) -> list[_Tracked]:
        name, arrays = equation.primitive.name, [each.array for each in operands]
        is_rounded = any(_has_16_bits(each.aval.dtype) for each in equation.outvars)
        if name in equations.WITH_OWN_DERIVATIVE and not (is_rounded and "jvp" in name):
            results = _with_its_own_derivative(jaxpr, equation, arrays)
        elif inner := equations.called_by(equation):
            return self.run(inner, operands)
        else:
            result = equations.in_float32(equation, *arrays)
            results = result if equation.primitive.multiple_results else [result]
        watched = tuple(dict.fromkeys(name for each in operands for name in each.watched))
        data = [each.array for each in operands if each.is_data]
        for each in watched if data else ():
            self.uses.setdefault(each, LayerUse(name, data[0], results[0]))
        return [_Tracked(each, () if data else watched, bool(data)) for each in results]


def _has_16_bits(dtype: Any) -> bool:
    return equations.is_float(dtype) and dtype.itemsize < 4


def _with_its_own_derivative(jaxpr: Any, equation: Any, arrays: Sequence[Any]) -> list[Any]:
    """Has JAX itself compute the equation, which keeps its rule for the derivative."""
    given = {
        atom: array.astype(atom.aval.dtype) for atom, array in zip(equation.invars, arrays) if not hasattr(atom, "val")
    }
    alone = jaxpr.replace(constvars=[], invars=list(given), outvars=equation.outvars, eqns=[equation])
    results = jax.core.eval_jaxpr(alone, [], *given.values())
    return [each.astype(np.float32) if equations.is_float(each.dtype) else each for each in results]


def _with_our_numbers(numbers_for: NumbersFor) -> contextlib.AbstractContextManager[object]:
    def numbers(kind: DrawKind, shape: Sequence[int] | None, rate: float = 0.0) -> Array:
        return numbers_for(Draw(kind, tuple(shape or ()), rate, line=user_line()))

    def bernoulli(key: object, p: float = 0.5, shape: Sequence[int] | None = None, **_: object) -> jax.Array:
        return jnp.asarray(numbers(DrawKind.MASK, shape, 1 - float(p)), bool)

    def normal(key: object, shape: Sequence[int] = (), dtype: Any = None, **_: object) -> jax.Array:
        return jnp.asarray(numbers(DrawKind.NORMAL, shape), dtype)

    def uniform(
        key: object, shape: Sequence[int] = (), dtype: Any = None, minval: float = 0, maxval: float = 1, **_: object
    ) -> jax.Array:
        return jnp.asarray(numbers(DrawKind.UNIFORM, shape), dtype) * (maxval - minval) + minval

    return mock.patch.multiple(jax.random, bernoulli=bernoulli, normal=normal, uniform=uniform)
