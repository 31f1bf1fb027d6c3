"""A Keras model's pass, from the graph of its layers, so that each can run again on other numbers."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tfadam._model import KerasLayer, ops, ops_of_a_keras_layer
from tfadam._resume.port import ForwardPass, NotRunError, Value
from tfadam._state import Array
from tfadam._support.graphs import inputs_first
from tfadam.keras._resume import trial
from tfadam.keras._resume.no_trace import as_array, in_float32, layers_in, leaving_no_trace
from tfadam.keras._variables import dtype_of

_SHOWN_SETTINGS = ("activation", "strides", "padding", "dilation_rate", "epsilon", "negative_slope", "max_value")
_MOST_SAMPLES = 2
# From 3.16, Keras obeys `training=` in a call, and keeps it for the layers after that.
_KEEPS_TRAINING = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)


def trace(model: keras.Layer, example: Any, needs_whole_example: bool = True) -> ForwardPass:
    arrays = [as_array(each) for each in keras.tree.flatten(example)]
    if not needs_whole_example and _declared_batch(model) is None and len({each.shape[:1] for each in arrays}) == 1:
        arrays = [each[:_MOST_SAMPLES] for each in arrays]
    inputs = [Value("input", each.shape) for each in arrays]
    tracer = _Tracer(model)
    symbols = [keras.KerasTensor(each.shape, each.dtype.name) for each in arrays]
    tracer.values |= dict(zip(map(id, symbols), inputs))
    argument = keras.tree.pack_sequence_as(example, symbols)
    with leaving_no_trace(model):
        try:
            result = model(argument)
        except Exception as error:
            remedy = "If it takes other inputs, pass example."
            raise NotRunError.raised_on([each.shape for each in arrays], error, remedy) from error
        outputs = tracer.call(model, (argument,), {}, keras.tree.flatten(result))
    return ForwardPass(
        inputs=inputs,
        example=arrays,
        outputs=outputs,
        own_weight=lambda path: as_array(tracer.variables[path]),
        start_trial=functools.partial(trial.started, model, tracer.variables, example),
        augmentations=_augmentations(tracer.called),
    )


def made_up_pass(model: keras.Layer, arrays: list[Array]) -> ForwardPass:
    """Returns the pass on made-up inputs.

    The model's own shapes and types go before the stored ones, where it declares them.
    """
    declared = getattr(model, "inputs", None) if isinstance(model, (keras.Function, keras.Sequential)) else None
    if declared:
        stored_shapes = [each.shape for each in arrays if each.ndim] * len(declared)
        arrays = [np.ones(_filled(each.shape, stored), each.dtype) for each, stored in zip(declared, stored_shapes)]
    structure = getattr(model, "_inputs_struct", None)  # Keras has no public way to it
    example = (
        keras.tree.pack_sequence_as(structure, arrays)
        if structure is not None
        else arrays[0]
        if len(arrays) == 1
        else arrays
    )
    return trace(model, example)


def _filled(declared: Sequence[int | None], stored: Sequence[int]) -> list[int]:
    return [size or (stored[axis] if axis < len(stored) else _MOST_SAMPLES) for axis, size in enumerate(declared)]


def _declared_batch(model: keras.Layer) -> int | None:
    return model.inputs[0].shape[0] if isinstance(model, (keras.Function, keras.Sequential)) else None


def _symbols_in(tree: object) -> list[keras.KerasTensor]:
    return [each for each in keras.tree.flatten(tree) if isinstance(each, keras.KerasTensor)]


class _Tracer:
    def __init__(self, model: keras.Layer) -> None:
        self.variables = {each.path: each for each in model.weights if "float" in dtype_of(each)}
        self._weights = {path: Value(path, tuple(each.shape), is_weight=True) for path, each in self.variables.items()}
        self.values: dict[int, Value] = {}  # by the identity of a symbolic tensor
        self._alive: list[object] = []  # so that no identity is used twice
        self.called: list[keras.Layer] = []  # each with all that it holds
        self._training = False  # as the latest call with `training=` has left it

    def call(
        self,
        operation: keras.Operation,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        results: Sequence[keras.KerasTensor],
    ) -> list[Value]:
        operands = [self.values[id(each)] for each in _symbols_in((args, kwargs))]
        self._alive += [args, kwargs, results]
        if _KEEPS_TRAINING and kwargs.get("training") is not None:
            self._training = bool(kwargs["training"])
        if inner := self._inner_graph(operation, args, kwargs):
            inputs, outputs = inner
            self._alive.append(inner)
            return self._graph(dict(zip(map(id, inputs), operands)), outputs)
        self.called += layers_in(operation)
        # A random layer stays idle, as it does in the stored model.
        is_a_norm = isinstance(operation, keras.layers.BatchNormalization)
        if isinstance(operation, keras.Layer):
            kwargs = {**kwargs, "training": is_a_norm and self._training}
        variables = [each for each in getattr(operation, "weights", ()) if each.path in self.variables]
        weights = [self._weights[each.path] for each in variables]
        shapes = [tuple(size or _MOST_SAMPLES for size in each.shape) for each in results]
        step = Value(
            name=type(operation).__name__,
            shape=shapes[0] if len(shapes) == 1 else None,
            operands=[*operands, *weights],
            compute=_Replay(operation, args, kwargs, variables),
            settings={
                name: getattr(value, "__name__", value)
                for name in _SHOWN_SETTINGS
                if (value := getattr(operation, name, None))
            },
        )
        return [step] if len(shapes) == 1 else [step.item(number, shape) for number, shape in enumerate(shapes)]

    def _inner_graph(
        self, operation: keras.Operation, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[list[keras.KerasTensor], list[keras.KerasTensor]] | None:
        """Returns the inputs and outputs of a model, or of a layer of the user's own that consists of others."""
        if not isinstance(operation, keras.Layer) or not operation._flatten_layers(include_self=False):
            return None
        if isinstance(operation, (keras.Function, keras.Sequential)) and type(operation).call.__module__.startswith(
            "keras"
        ):
            given = args[0] if args else None
            if len(_symbols_in((args, kwargs))) == len(_symbols_in(given)) == len(operation.inputs):
                return operation.inputs, operation.outputs
            return None
        if type(operation).__module__.startswith("keras."):
            return None
        args, kwargs = keras.tree.map_structure(
            lambda each: keras.KerasTensor(each.shape, each.dtype) if isinstance(each, keras.KerasTensor) else each,
            (tuple(args), dict(kwargs)),
        )
        try:
            outputs = keras.tree.flatten(operation.call(*args, **kwargs))
        except Exception:  # it computes with the backend's own functions, so it is one step
            return None
        has_own_weights = bool(operation._trainable_variables or operation._non_trainable_variables)
        if has_own_weights or not all(isinstance(each, keras.KerasTensor) for each in outputs):
            return None
        return _symbols_in((args, kwargs)), outputs

    def _graph(self, given: Mapping[int, Value], outputs: Sequence[keras.KerasTensor]) -> list[Value]:
        def makers(symbols: Sequence[keras.KerasTensor]) -> list[Any]:
            histories = [each._keras_history for each in symbols if id(each) not in given]
            return [history.operation._inbound_nodes[history.node_index] for history in histories]

        self.values |= given
        for node in inputs_first(makers(outputs), lambda node: makers(node.input_tensors)):
            values = self.call(node.operation, node.arguments.args, node.arguments.kwargs, node.outputs)
            self.values |= dict(zip(map(id, node.outputs), values))
        return [self.values[id(each)] for each in outputs]


class _Replay:
    def __init__(
        self,
        operation: keras.Operation,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        variables: Sequence[keras.Variable],
    ) -> None:
        self._operation = operation
        self._arguments = (tuple(args), dict(kwargs))
        self._variables = variables

    def __call__(self, *arrays: Array) -> Array | tuple[Array, ...]:
        with leaving_no_trace(self._operation), keras.device("cpu"), in_float32(self._operation):
            tensors = iter([keras.ops.convert_to_tensor(np.array(each, order="C")) for each in arrays])
            args, kwargs = keras.tree.map_structure(
                lambda each: next(tensors) if isinstance(each, keras.KerasTensor) else each, self._arguments
            )
            keeps_a_copy = isinstance(self._operation, keras.layers.Normalization) and bool(self._variables)
            try:
                with keras.StatelessScope(state_mapping=list(zip(self._variables, tensors))):
                    if keeps_a_copy:
                        self._operation.finalize_state()
                    results = tuple(map(as_array, keras.tree.flatten(self._operation(*args, **kwargs))))
            finally:
                if keeps_a_copy:
                    self._operation.finalize_state()
        return results[0] if len(results) == 1 else results


def _augmentations(layers: Sequence[keras.Layer]) -> list[ops.Augmentation]:
    of_images = [
        each
        for each in layers
        if type(each).__module__.startswith("keras.") and "preprocessing" in type(each).__module__
    ]
    found = (op for each in of_images for op in ops_of_a_keras_layer(serialized(each)))
    return [op for op in found if isinstance(op, ops.Augmentation)]


def serialized(layer: object) -> KerasLayer:
    """Returns a layer's configuration as a file would have it. One of the user's own class may have none."""
    try:
        config = keras.saving.serialize_keras_object(layer)
    except (NotImplementedError, TypeError, ValueError):
        config = {}
    return KerasLayer.parse(json.loads(json.dumps(config, default=str)))
