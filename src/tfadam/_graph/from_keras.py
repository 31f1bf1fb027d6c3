"""Reading the graph from a Keras model's configuration, of any age."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tfadam._graph import keras_layers, keras_ops
from tfadam._graph.graph import (
    DEEPEST_NESTING,
    MOST_NODES,
    Graph,
    KerasWeight,
    Listed,
    Node,
    UnreadableError,
    inputs_first,
    leading_to,
)
from tfadam._graph.keras_call import LayerCall, MaskedNode, NotKnownError, tensors_in
from tfadam._support import json_values
from tfadam.checkpoint._for_resuming import KerasLayer, LayerName

_MOST_OUTPUTS = 256  # of one layer
_RAISED_BY_A_STRANGE_CONFIG = (TypeError, ValueError, LookupError, AttributeError, RecursionError)


class _Reference(NamedTuple):
    """How a configuration names a tensor."""

    layer: str
    call: int
    output: int


def read_keras(
    model: KerasLayer, weights: Mapping[LayerName, Sequence[KerasWeight]], is_keras_3: bool, loss: str
) -> Graph:
    if not model.is_graph:
        raise UnreadableError("it is a model of your own class, whose code is not stored")
    reader = _ConfigReader(weights, is_keras_3)
    try:
        outputs = [tensor.node for tensor in reader.model(model, (), given=None)]
    except _RAISED_BY_A_STRANGE_CONFIG:
        raise UnreadableError("its configuration is not one that Keras writes") from None
    nodes = leading_to([*reader.inputs, *outputs])
    has_unknown_nodes = any(node.op == "unknown" for node in nodes)
    return Graph(nodes, outputs, True, reader.inputs, reader.listing, loss, shows_dropout=not has_unknown_nodes)


class _ConfigReader:
    def __init__(self, weights: Mapping[LayerName, Sequence[KerasWeight]], is_keras_3: bool) -> None:
        self._is_keras_3 = is_keras_3
        self._weights = {
            path: [(each, Node.of(each.key, "weight", key=each.key)) for each in own] for path, own in weights.items()
        }
        self.inputs: list[Node] = []
        self.listing: list[Listed] = []

    def model(self, model: KerasLayer, path: LayerName, given: list[MaskedNode] | None) -> list[MaskedNode]:
        """Returns a model's outputs. `given` has the inputs of a model within a model."""
        if len(path) > DEEPEST_NESTING:
            raise UnreadableError(f"it nests models more than {DEEPEST_NESTING} deep")
        layers = model.layers
        if len(layers) > MOST_NODES:
            raise UnreadableError(f"it has more than {MOST_NODES:,} operations")
        if model.is_functional:
            return self._functional(model.config, {layer.name: layer for layer in layers}, path, given)
        tensors = given or [self._input(layers[0], model.config.get("build_input_shape"))]
        for layer in layers:
            if layer.class_name != "InputLayer":
                tensors = self._layer(layer, path, tensors, {})
        return tensors

    def _input(self, layer: KerasLayer, known_shape: object = None) -> MaskedNode:
        config = layer.config
        shape = json_values.plain_value(
            config.get("batch_shape") or config.get("batch_input_shape") or known_shape or layer.input_shape
        )
        dtype = config.get("dtype") if layer.class_name == "InputLayer" else None
        is_shape = isinstance(shape, tuple) and all(size is None or isinstance(size, int) for size in shape)
        node = Node.of(
            layer.name, "input", shape=shape if is_shape else None, dtype=json_values.as_text(dtype) or "float32"
        )
        self.inputs.append(node)
        self.listing.append(Listed(node.name, "Input", node.attributes["dtype"], [], node))
        return MaskedNode(node)

    def _functional(
        self,
        config: json_values.Object,
        layers: Mapping[str, KerasLayer],
        path: LayerName,
        given: list[MaskedNode] | None,
    ) -> list[MaskedNode]:
        calls = {name: [_arguments(each, layers) for each in layer.calls] for name, layer in layers.items()}
        inputs, outputs = (_references_in(_parsed(config[key], layers)) for key in ("input_layers", "output_layers"))
        # Some versions count a model's own definition as its first call.
        first_call: dict[str, int] = defaultdict(lambda: MOST_NODES)
        for each in _references_in([outputs, calls]):
            first_call[each.layer] = min(first_call[each.layer], each.call)

        def call_of(reference: _Reference) -> tuple[str, int]:
            return reference.layer, reference.call - first_call[reference.layer]

        def needs(call: tuple[str, int]) -> list[tuple[str, int]]:
            name, number = call
            return [] if call in results else [call_of(each) for each in _references_in(calls[name][number])]

        def tensor(reference: _Reference) -> MaskedNode:
            found = results[call_of(reference)]
            if found[0].node.op == "unknown":  # only its takers show its outputs
                if reference.output >= _MOST_OUTPUTS:
                    raise UnreadableError(f"a layer that tfadam cannot run has more than {_MOST_OUTPUTS} outputs")
                found += [MaskedNode(copy.copy(found[0].node)) for _ in range(len(found), reference.output + 1)]
            return found[reference.output]

        tensors = given or [self._input(layers[each.layer]) for each in inputs]
        results = {(each.layer, 0): [value] for each, value in zip(inputs, tensors, strict=True)}
        for name, number in inputs_first([call_of(each) for each in outputs], needs):
            if (name, number) not in results:
                arguments, keywords = _replaced(calls[name][number], tensor)
                results[name, number] = self._layer(layers[name], path, arguments, keywords)
        return [tensor(each) for each in outputs]

    def _layer(
        self, layer: KerasLayer, around: LayerName, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> list[MaskedNode]:
        path = (*around, layer.name)
        if layer.is_graph:
            return self.model(layer, path, tensors_in(arguments))
        if len(self.listing) > MOST_NODES:
            raise UnreadableError(f"it has more than {MOST_NODES:,} operations")
        name, class_name, config = "/".join(path), layer.class_name, layer.config
        weights = self._weights.get(path, [])
        if layer.layers:  # a layer of the user's own that lists others
            weights = [pair for inner, own in self._weights.items() if inner[: len(path)] == path for pair in own]
        call = LayerCall(name, config, arguments, keywords, weights, self._is_keras_3)
        operands = [tensor.node for tensor in tensors_in([arguments, keywords])]
        try:
            if not layer.module.startswith(("keras", "tf_keras")):
                raise NotKnownError
            if class_name in ("TFOpLambda", "SlicingOpLambda"):
                outputs = keras_ops.build(call.setting("function"), call)
            elif ".ops" in layer.module or (self._is_keras_3 and "trainable" not in config):
                outputs = keras_ops.build(class_name, call)
            else:
                outputs = keras_layers.build(class_name, call)
        except (NotKnownError, *_RAISED_BY_A_STRANGE_CONFIG):
            outputs = [MaskedNode(Node.of(name, "unknown", *operands, *(node for _, node in weights), kind=class_name))]
        takes = [each.name for each in operands]
        self.listing.append(Listed(name, class_name, _settings(config, call), takes, outputs[0].node))
        return outputs


def _settings(config: json_values.Object, call: LayerCall) -> str:
    sizes = {name: config[name] for name in ("units", "filters", "kernel_size", "momentum") if name in config}
    shown = {
        name: value for name, value in (sizes | call.settings_read).items() if value and not isinstance(value, dict)
    }
    if config.get("trainable") is False:
        shown["trainable"] = False
    return ", ".join(
        f"{name}={json_values.plain_value(value)}" for name, value in shown.items() if value != "channels_last"
    )


def _arguments(call: object, layers: Mapping[str, object]) -> tuple[list[Any], dict[str, Any]]:
    """Returns the arguments and the keywords of one call. Keras 2 puts the keywords at the end of each reference."""
    if isinstance(call, dict) and "args" in call:
        return list(_parsed(call["args"], layers)), _parsed(call.get("kwargs", {}), layers)
    entries = list(call.values()) if isinstance(call, dict) else json_values.as_list(call)
    if isinstance(entries[0], str):  # an op's one argument has no list around it
        entries = [entries]
    keywords = entries[0][3] if len(entries[0]) > 3 and isinstance(entries[0][3], dict) else {}
    arguments = [each[2] if each[0] == "_CONSTANT_VALUE" else _parsed(each, layers) for each in entries]
    return [arguments] if len(arguments) > 1 else arguments, _parsed(keywords, layers)


def _parsed(value: Any, layers: Mapping[str, object]) -> Any:
    """Returns the value with each reference to a tensor as a `_Reference`."""
    if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
        value = value["config"]["keras_history"]
    if isinstance(value, dict):
        plain = json_values.plain_value(value)
        return {key: _parsed(each, layers) for key, each in value.items()} if plain is value else _parsed(plain, layers)
    if not isinstance(value, (list, tuple)):
        return value
    if len(value) >= 3 and isinstance(value[0], str) and value[0] in layers and isinstance(value[1], int):
        return _Reference(*value[:3])
    return tuple(_parsed(each, layers) for each in value)


def _references_in(value: object) -> list[_Reference]:
    found: list[_Reference] = []
    _replaced(value, found.append)
    return found


def _replaced(value: Any, replace: Callable[[_Reference], object]) -> Any:
    if isinstance(value, _Reference):
        return replace(value)
    if isinstance(value, dict):
        return {key: _replaced(each, replace) for key, each in value.items()}
    return tuple(_replaced(each, replace) for each in value) if isinstance(value, (list, tuple)) else value
