"""Running a Keras model itself, in a stateless scope, with our weights and random numbers."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np
from keras.src import backend  # Keras's layers take their random numbers from here
from keras.src.backend.common.masking import get_keras_mask

from tfadam._model.ops import Draw, DrawKind
from tfadam._resume.port import (
    Cotangents,
    LayerUse,
    NotRunError,
    NumbersFor,
    TrialPass,
    TrialSetup,
    call_the_port,
    user_line,
)
from tfadam._state import Array
from tfadam.keras._resume.no_trace import as_array, in_float32, layers_in, leaving_no_trace

Tensor = Any  # of the backend


@contextlib.contextmanager
def started(
    model: keras.Layer, variables: Mapping[str, keras.Variable], example: Any, setup: TrialSetup
) -> Iterator["_Trial"]:
    with leaving_no_trace(model), keras.device("cpu"), in_float32(model), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield _Trial(model, variables, example, setup)


class _Use(NamedTuple):
    operation: str
    input: Tensor
    output: Tensor


class _Called(NamedTuple):
    outputs: list[Tensor]
    uses: Mapping[str, _Use]
    scope: keras.StatelessScope


class _Trial:
    def __init__(
        self, model: keras.Layer, variables: Mapping[str, keras.Variable], example: Any, setup: TrialSetup
    ) -> None:
        self._model = model
        self._variables = variables
        self._example = example
        self._uses: dict[str, _Use] = {}
        weights = [(variable, np.array(setup.weight(path), order="C")) for path, variable in variables.items()]
        self._state = keras.StatelessScope(weights).state_mapping  # by the identity of a variable
        for layer in layers_in(model):
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable_weights:
                layer._trainable = not all(each.path in setup.frozen for each in layer.trainable_weights)
        for layer in _outermost_of_keras_own(model):
            if paths := [each.path for each in layer.weights if each.path in setup.watched]:
                vars(layer)["call"] = self._watched(layer, paths)

    def _watched(self, layer: keras.Layer, paths: Sequence[str]) -> Callable[..., Tensor]:
        call = layer.call

        @functools.wraps(call)
        def watched(*args: Any, **kwargs: Any) -> Tensor:
            result = call(*args, **kwargs)
            x, y = keras.tree.flatten((args, kwargs))[0], keras.tree.flatten(result)[0]
            for path in paths if keras.ops.is_tensor(y) else ():
                self._uses.setdefault(path, _Use(type(layer).__name__, x, y))
            return result

        return watched

    def run(self, inputs: Sequence[Array], *, training: bool, numbers_for: NumbersFor) -> TrialPass:
        call = functools.partial(self._call, inputs, training, numbers_for)
        before = self._state
        called = call(before)
        after = self._state = called.scope.state_mapping
        masks = [get_keras_mask(each) for each in called.outputs]
        return TrialPass(
            outputs=list(map(as_array, called.outputs)),
            uses={
                path: LayerUse(use.operation, as_array(use.input), as_array(use.output))
                for path, use in called.uses.items()
            },
            weight_after=lambda path: as_array(after[id(self._variables[path])]),
            gradient=functools.partial(self._gradient, call, before),
            output_masks=[None if each is None else as_array(each) for each in masks],
            added_loss=sum(float(as_array(each).sum()) for each in called.scope.losses),
        )

    def _call(
        self, inputs: Sequence[Array], training: bool, numbers_for: NumbersFor, state: Mapping[int, Tensor]
    ) -> _Called:
        argument = keras.tree.pack_sequence_as(
            self._example, [keras.ops.convert_to_tensor(each.copy()) for each in inputs]
        )
        scope = keras.StatelessScope(collect_losses=True)
        scope.state_mapping = dict(state)
        self._uses = {}
        try:
            with scope, _with_our_numbers(numbers_for):
                for layer in layers_in(self._model):
                    if isinstance(layer, keras.layers.Normalization) and layer.weights:  # it computes with a copy
                        layer.finalize_state()
                outputs = keras.tree.flatten(call_the_port(self._model, argument, training=training))
        except Exception as error:
            raise NotRunError.raised_on([each.shape for each in inputs], error, remedy="") from error
        return _Called(outputs, self._uses, scope)

    def _gradient(
        self,
        call: Callable[[Mapping[int, Tensor]], _Called],
        state: Mapping[int, Tensor],
        cotangents: Cotangents,
        names: Collection[str],
    ) -> dict[str, Array]:
        identities = [id(self._variables[name]) for name in names]

        def objective(weights: Sequence[Tensor]) -> Tensor:
            called = call({**state, **dict(zip(identities, weights))})
            tensors = [
                called.outputs[each] if isinstance(each, int) else called.uses[each].output for each in cotangents
            ]
            factors = [np.array(each, np.float32, order="C") for each in cotangents.values()]
            return sum(keras.ops.sum(keras.ops.multiply(*both)) for both in zip(tensors, factors))

        gradients = _gradient_of(objective, [state[each] for each in identities])
        return {name: as_array(each) for name, each in zip(names, gradients) if each is not None}


def _outermost_of_keras_own(layer: keras.Layer) -> Iterator[keras.Layer]:
    if type(layer).__module__.startswith("keras.") and not isinstance(layer, keras.Model):
        yield layer
    else:
        for inner in layer._flatten_layers(include_self=False, recursive=False):
            yield from _outermost_of_keras_own(inner)


def _gradient_of(objective: Callable[[Sequence[Tensor]], Tensor], weights: list[Tensor]) -> Sequence[Tensor | None]:
    library = importlib.import_module(keras.backend.backend())
    if library.__name__ == "jax":
        return library.grad(objective)(weights)
    if library.__name__ == "torch":
        leaves = [each.detach().requires_grad_() for each in weights]
        with library.enable_grad():
            value = objective(leaves)
        return library.autograd.grad(value, leaves, allow_unused=True) if value.requires_grad else [None] * len(leaves)
    if library.__name__ != "tensorflow":
        raise NotRunError(f"Keras has no gradients on {library.__name__}")
    with library.GradientTape() as tape:
        tape.watch(weights)
        value = objective(weights)
    return [None if each is None else library.convert_to_tensor(each) for each in tape.gradient(value, weights)]


def _with_our_numbers(numbers_for: NumbersFor) -> contextlib.AbstractContextManager[object]:
    def numbers(kind: DrawKind, shape: Sequence[int], rate: float = 0.0) -> Tensor:
        return keras.ops.convert_to_tensor(numbers_for(Draw(kind, tuple(map(int, shape)), rate, line=user_line())))

    def dropout(
        inputs: Tensor, rate: float, noise_shape: Sequence[int | None] | None = None, seed: object = None
    ) -> Tensor:
        shape = [own if size is None else size for size, own in zip(noise_shape or inputs.shape, inputs.shape)]
        return inputs * numbers(DrawKind.MASK, shape, float(rate)) / (1 - rate)

    def normal(
        shape: Sequence[int], mean: float = 0.0, stddev: float = 1.0, dtype: object = None, seed: object = None
    ) -> Tensor:
        return numbers(DrawKind.NORMAL, shape) * stddev + mean

    def uniform(
        shape: Sequence[int], minval: float = 0.0, maxval: float = 1.0, dtype: object = None, seed: object = None
    ) -> Tensor:
        return numbers(DrawKind.UNIFORM, shape) * (maxval - minval) + minval

    return mock.patch.multiple(backend.random, dropout=dropout, normal=normal, uniform=uniform)
