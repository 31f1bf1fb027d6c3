"""Reading the graph from a Keras model's configuration, of any age."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from tfadam._model import ops
from tfadam._model.keras import bare_ops, input_shapes, layers, losses
from tfadam._model.keras.call import Findings, LayerCall, MaskedTensor, NotKnownError, OwnedWeight, Site, tensors_in
from tfadam._model.keras.dialect import Dialect
from tfadam._model.records import DEEPEST_NESTING, MOST_NODES, Graph, Layer, Loss, Node, UnreadableError
from tfadam._support import json_values
from tfadam._support.graphs import inputs_first
from tfadam.checkpoint._for_resuming import (
    Arguments,
    KerasLayer,
    LayerName,
    Reference,
    Source,
    arguments_of,
    parsed,
    references_in,
    with_references_replaced,
)

_Call: TypeAlias = tuple[str, int]  # a layer's name, and which of its calls
_MOST_OUTPUTS = 256  # of one layer
_RAISED_BY_A_STRANGE_CONFIG = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)


def read(source: Source, weights: Mapping[LayerName, Sequence[OwnedWeight]]) -> tuple[Graph, Loss | None]:
    model = source.keras_model
    if not model.is_graph:
        raise UnreadableError("it is a model of your own class, whose code is not stored")
    dialect = Dialect.of(source)
    try:
        graph = _graph(model, _ConfigReader(model, weights, dialect))
        if not model.is_functional and (shape := input_shapes.implied(graph)):
            graph = _graph(model, _ConfigReader(model, weights, dialect, input_shape=shape))
        return graph, losses.read(source.training, graph.outputs, _output_names(model), dialect)
    except _RAISED_BY_A_STRANGE_CONFIG as error:
        raise UnreadableError(f"its configuration is not one that Keras writes ({error!r:.80})") from None


def _graph(model: KerasLayer, reader: "_ConfigReader") -> Graph:
    outputs = reader.model(model, Site(), arguments=None)
    return Graph(
        inputs=reader.inputs,
        outputs=[each.node for each in outputs],
        output_masks={each.node: each.mask for each in outputs if each.mask},
        activity_penalties=reader.findings.activity_penalties,
        name=model.name,
        dtype_policy=next((each for _, layer in model.walk() if (each := _policy(layer)) != "float32"), "float32"),
    )


def read_alone(layer: KerasLayer, weights: Sequence[OwnedWeight], dialect: Dialect) -> list[Layer]:
    """Returns what one layer consists of, in a model that does not tell how its layers are connected."""
    reader = _ConfigReader(layer, {(layer.name,): weights}, dialect)
    x = MaskedTensor(Node(Layer((), ops.Input())))
    outputs = reader.layer(layer, Site(), Arguments([x], {}))
    return [node.layer for node in inputs_first([each.node for each in outputs], lambda node: node.operands)]


def _output_names(model: KerasLayer) -> list[str]:
    if not model.is_functional:
        return [model.layers[-1].name]
    outputs = parsed(model.config["output_layers"], {layer.name for layer in model.layers})
    return sorted(outputs) if isinstance(outputs, dict) else [each.layer for each in references_in(outputs)]


def _policy(layer: KerasLayer) -> str:
    """Returns the name of the dtype policy in which a layer with weights computes."""
    stored = layer.config.get("dtype") if any(name.endswith("initializer") for name in layer.config) else None
    config = json_values.as_object(json_values.as_object(stored).get("config"))
    names = stored, config.get("name"), config.get("mode")
    return next(filter(None, map(json_values.as_text, names)), "float32")


def _as_type(shape: object, dtype: str = "float32") -> ops.TensorType:
    shape = json_values.plain_value(shape)
    is_shape = isinstance(shape, tuple) and all(size is None or type(size) is int for size in shape)
    return ops.TensorType(shape if is_shape else None, "float32" if "float" in dtype or not dtype else dtype)


class _ConfigReader:
    def __init__(
        self,
        model: KerasLayer,
        weights: Mapping[LayerName, Sequence[OwnedWeight]],
        dialect: Dialect,
        input_shape: ops.Sizes | None = None,
    ) -> None:
        self._input_shape = input_shape  # of a Sequential, in place of the one that it states
        self.findings = Findings(dialect)
        self.inputs: list[Node] = []
        self._weights = weights
        self._first_paths = _paths_of_shared_layers(model, weights)
        self._calls: Counter[LayerName] = Counter()
        self._count = 0
        self._latest_mode: bool | None = None

    def model(self, model: KerasLayer, site: Site, arguments: Sequence[Any] | None) -> list[MaskedTensor]:
        """Returns a model's outputs. One within another has arguments."""
        if len(site.path) > DEEPEST_NESTING:
            raise UnreadableError(f"it nests models more than {DEEPEST_NESTING} deep")
        if model.is_functional:
            return self._functional(model, site, arguments)
        if arguments is None:
            arguments = [self._input(_first_layer(model), model.config.get("build_input_shape") or model.input_shape)]
        tensors = tensors_in(arguments)
        for layer in model.layers:
            if layer.class_name != "InputLayer":
                tensors = self.layer(layer, site, Arguments([*tensors], {}))
        return tensors

    def _input(self, layer: KerasLayer, known_shape: object = None) -> MaskedTensor:
        config = layer.config
        shape = config.get("batch_shape") or config.get("batch_input_shape") or known_shape or layer.input_shape
        if config.get("sparse") or config.get("ragged"):
            raise UnreadableError(f"its input {layer.name!r} is sparse or ragged")
        is_own_layer = layer.class_name == "InputLayer"
        dtype = json_values.as_text(config.get("dtype")) if is_own_layer else ""
        name = layer.name if is_own_layer else f"{layer.name}_input"
        node = Node(
            Layer((name,), ops.Input(), kind="Input"), type=_as_type(self._input_shape or shape, dtype), call=(0,)
        )
        self.inputs.append(node)
        return MaskedTensor(node)

    def _functional(self, model: KerasLayer, site: Site, arguments: Sequence[Any] | None) -> list[MaskedTensor]:
        by_name = {layer.name: layer for layer in model.layers}
        calls = {name: [arguments_of(each, by_name) for each in layer.calls] for name, layer in by_name.items()}
        declared_inputs = parsed(model.config["input_layers"], by_name)
        inputs, outputs = references_in(declared_inputs), references_in(parsed(model.config["output_layers"], by_name))
        # Some versions count a model's own definition as its first call.
        first_call: dict[str, int] = defaultdict(lambda: MOST_NODES)
        for each in references_in([outputs, calls]):
            first_call[each.layer] = min(first_call[each.layer], each.call)

        def call_of(reference: Reference) -> _Call:
            return reference.layer, reference.call - first_call[reference.layer]

        def needs(call: _Call) -> list[_Call]:
            name, number = call
            return [] if call in results else [call_of(each) for each in references_in(calls[name][number])]

        def tensor(reference: Reference) -> MaskedTensor:
            return _output(results[call_of(reference)], reference)

        if arguments is None:
            tensors = [self._input(by_name[each.layer]) for each in inputs]
        elif isinstance(arguments[0], dict) and not isinstance(declared_inputs, dict):
            tensors = [arguments[0][each.layer] for each in inputs]
        else:
            tensors = tensors_in(arguments)
        results = {(each.layer, 0): [value] for each, value in zip(inputs, tensors, strict=True)}
        for name, number in _in_running_order([*map(call_of, outputs)], needs):
            if (name, number) not in results:
                positional, keywords = with_references_replaced(calls[name][number], tensor)
                results[name, number] = self.layer(by_name[name], site, Arguments([*positional], keywords))
        return [tensor(each) for each in outputs]

    def layer(self, layer: KerasLayer, around: Site, arguments: Arguments) -> list[MaskedTensor]:
        self._count += 1
        if self._count > MOST_NODES:
            raise UnreadableError(f"it has more than {MOST_NODES:,} operations")
        keywords = {name: value for name, value in arguments.keywords.items() if value is not None}
        site = self._site(layer, around, keywords.pop("training", None))
        positional = arguments.positional or [
            keywords.pop(name) for name in ("inputs", "sequences") if name in keywords
        ]
        _learn_shape(tensors_in(positional), layer)
        if layer.is_graph and layer.is_keras_own:
            return self.model(layer, site, _with_masks(positional, keywords.get("mask")))

        weights = list(self._weights.get(site.path, ()))
        call = LayerCall(
            layer, site, positional, dict(keywords), weights, self.findings, self.model, kind=layer.class_name
        )
        known_penalties = len(self.findings.activity_penalties)
        try:
            if not tensors_in([positional, keywords]):
                raise NotKnownError("it takes no tensor")
            if not re.fullmatch(r"(mixed_)?b?float\d+", policy := _policy(layer)):
                raise NotKnownError(f"its dtype is {policy!r}")
            outputs = bare_ops.build(call) if bare_ops.is_one(call) else layers.build(call)
            if layer.is_frozen:
                call.shown["trainable"] = False
            return outputs
        except NotKnownError as error:
            reason = str(error)
        except _RAISED_BY_A_STRANGE_CONFIG as error:
            reason = f"its configuration is not one that Keras writes ({error!r:.80})"
        del self.findings.activity_penalties[known_penalties:]
        return [self._opaque(layer, site, tensors_in([positional, keywords]), reason)]

    def _site(self, layer: KerasLayer, around: Site, training: object) -> Site:
        path = (*around.path, layer.name)
        path = self._first_paths.get(path, path)
        number = self._calls[path]
        self._calls[path] += 1
        dialect = self.findings.dialect
        mode = self._latest_mode if dialect.keeps_training_after_a_call else around.training
        if isinstance(training, int) and dialect.obeys_training_in_a_call:
            mode = self._latest_mode = bool(training)
        return around._replace(path=path, call=(*around.call, number), training=mode)

    def _opaque(self, layer: KerasLayer, site: Site, inputs: Sequence[MaskedTensor], reason: str) -> MaskedTensor:
        holders = (
            [path for path in self._weights if path[: len(site.path)] == site.path] if layer.layers else [site.path]
        )
        weights = {each.weight.key: each.weight for path in holders for each in self._weights.get(path, ())}
        may_give_a_mask = layer.class_name != "Lambda" or any(each.mask for each in inputs)
        settings = {name: json_values.plain_value(value) for name, value in layer.config.items() if name != "name"}
        opaque = Layer(site.path, ops.Opaque(reason, may_give_a_mask), weights, layer.class_name, settings=settings)
        opaque = self.findings.layers.setdefault(site.path, opaque)
        return MaskedTensor(Node(opaque, [each.node for each in inputs], training=site.training, call=site.call))


def _paths_of_shared_layers(model: KerasLayer, with_weights: Iterable[LayerName]) -> dict[LayerName, LayerName]:
    """A layer that several models share has its weights in one of them. Returns that place for each of the others."""
    holders = {path[:depth] for path in with_weights for depth in range(len(path) + 1)}
    alike: dict[Hashable, list[LayerName]] = defaultdict(list)
    for path, layer in model.walk():
        alike[_identity(layer)].append(path)
    found: dict[LayerName, LayerName] = {}
    for paths in alike.values():
        if len(own := holders.intersection(paths)) == 1:
            found |= dict.fromkeys(paths, own.pop())
    return found


def _identity(layer: KerasLayer) -> Hashable:
    """Returns what every copy of a layer has alike. The objects in its settings may have another id in each."""
    settings = {name: value for name, value in layer.innermost_config.items() if not isinstance(value, (dict, list))}
    return layer.name, layer.class_name, frozenset(settings.items()), tuple(map(_identity, layer.layers))


def _first_layer(model: KerasLayer) -> KerasLayer:
    """Before Keras 2.4, a Sequential that starts with another model leaves the shape of its input to that."""
    first = model.layers[0]
    return _first_layer(first) if first.is_graph and "batch_input_shape" not in first.config else first


def _in_running_order(last_calls: Sequence[_Call], needs: Callable[[_Call], list[_Call]]) -> list[_Call]:
    """Keras runs the calls that are furthest from the outputs first. One may change a later one's mask or mode."""
    depths: dict[_Call, int] = {}
    depth_of_layer: dict[str, int] = {}
    for call in reversed(inputs_first(last_calls, needs)):
        name, _ = call
        depths[call] = depth_of_layer[name] = max(depths.get(call, 0), depth_of_layer.get(name, 0))
        for earlier in needs(call):
            depths[earlier] = max(depths.get(earlier, 0), depths[call] + 1)
    return sorted(depths, key=depths.__getitem__, reverse=True)


def _output(results: list[MaskedTensor], reference: Reference) -> MaskedTensor:
    """Returns one of a call's outputs. Those of an opaque layer show only where they are taken."""
    first = results[0].node
    if isinstance(first.op, ops.Opaque):
        if reference.output >= _MOST_OUTPUTS:
            raise UnreadableError(f"a layer that tfadam cannot run has more than {_MOST_OUTPUTS} outputs")
        missing = range(len(results), reference.output + 1)
        results += [MaskedTensor(dataclasses.replace(first, type=ops.UNKNOWN, output=each)) for each in missing]
    tensor = results[reference.output]
    if tensor.node.type.shape is None and reference.shape is not None:
        tensor.node.type = _as_type(reference.shape, reference.dtype)
    return tensor


def _learn_shape(inputs: Sequence[MaskedTensor], layer: KerasLayer) -> None:
    """Gives an input of unknown shape the one that the layer was built with, where the file states it."""
    if len(inputs) == 1 and inputs[0].node.type.shape is None:
        inputs[0].node.type = _as_type(layer.input_shape, inputs[0].node.type.dtype)


def _with_masks(arguments: Sequence[Any], given: object) -> Sequence[Any]:
    """Returns a nested model's arguments, with the masks that its call gives."""
    if not tensors_in(given):
        return arguments
    masks: Iterable[Any] = given.values() if isinstance(given, dict) else given if isinstance(given, tuple) else [given]
    pairs = zip(tensors_in(arguments), masks, strict=True)
    return [[MaskedTensor(tensor.node, mask.node) if mask else tensor for tensor, mask in pairs]]
