"""Giving a weights file the architecture that Keras's `to_json` wrote beside it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfadam._support import json_values
from tfadam._support.messages import listed
from tfadam.checkpoint._errors import CheckpointError
from tfadam.checkpoint._formats.keras.keras_config import KerasLayer
from tfadam.checkpoint._formats.source import Naming, Source
from tfadam.checkpoint._formats.tensorflow.object_graph import ROOT
from tfadam.checkpoint._optimizers.keras.h5 import h5_weights
from tfadam.checkpoint._optimizers.keras.layer_groups import layer_names_of, variable_groups

_SIZES = ("units", "filters", "output_dim")
_OF_SOME_FORMATS = ("module", "registered_name", "build_config", "compile_config", "shared_object_id")


class _MisfitError(Exception):
    pass


def add_to(source: Source, path: Path) -> None:
    config = _read_config(path)
    if source.config:
        if _arguments(config["config"]) != _arguments(source.config.get("config")):
            raise CheckpointError(f"{source.path} has an architecture of its own, which differs. Leave out {path}.")
        return
    try:
        if source.naming is Naming.KERAS_H5:
            config, keys_by_layer = _paired_in_an_h5(source, config)
        elif source.naming is Naming.KERAS_VARS:
            keys_by_layer = _paired_by_class(source, KerasLayer.parse(config))
        elif source.naming is Naming.OBJECT_GRAPH:
            keys_by_layer = _paired_in_an_object_graph(source, KerasLayer.parse(config))
        else:
            raise _MisfitError(f"Keras's save_weights did not write that {source.format} file")
        for layer in KerasLayer.parse(config).layers:
            _check_sizes(layer, source.shapes(keys_by_layer.get(layer.name, ())))
    except _MisfitError as error:
        remedy = "Give the two files that were saved from one model."
        raise CheckpointError(f"{path} does not describe the weights in {source.path}: {error}. {remedy}") from None
    source.config = config
    source.training = source.training or json_values.as_object(config.get("compile_config"))
    source.keras_version = source.keras_version or json_values.as_text(config.get("keras_version"))


def _read_config(path: Path) -> json_values.Object:
    remedy = "Give the file with the text of model.to_json()."
    try:
        config = json.loads(path.read_bytes())
        if isinstance(config, str):  # of json.dump(model.to_json(), file)
            config = json.loads(config)
        is_a_model = KerasLayer.parse(json_values.as_object(config)).is_graph
    except OSError as error:
        raise CheckpointError(f"the architecture {path} cannot be read: {error.strerror}. {remedy}") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"the architecture {path} is not JSON ({error}). {remedy}") from None
    if not is_a_model:
        raise CheckpointError(f"{path} describes no Sequential or Functional model of Keras. {remedy}")
    return config


def _arguments(value: object) -> object:
    """Returns a configuration without what only some of Keras's formats state."""
    value = json_values.plain_value(value)
    if isinstance(value, dict):
        return {key: _arguments(each) for key, each in value.items() if key not in _OF_SOME_FORMATS}
    return tuple(map(_arguments, value)) if isinstance(value, tuple) else value


def _states_weights(layer: KerasLayer) -> bool:
    """Whether it surely has some. A layer of the user's own may have them without a sign."""
    has_an_initializer = any(name.endswith(("_initializer", "init")) for name in layer.innermost_config)
    return (layer.is_keras_own and has_an_initializer) or any(map(_states_weights, layer.layers))


def _check_sizes(layer: KerasLayer, shapes: Sequence[tuple[int, ...]]) -> None:
    for each in (layer, *(inner for _, inner in layer.walk())):
        if not _states_weights(each):
            continue
        if not shapes:
            raise _MisfitError(f"there are none for {each.name!r}")
        for name in _SIZES:
            size = each.innermost_config.get(name)
            if isinstance(size, int) and not any(size in shape for shape in shapes):
                raise _MisfitError(f"{each.name!r} has {name}={size}, but its weights have the shapes {shapes[:3]}")


def _paired_in_an_h5(source: Source, config: json_values.Object) -> tuple[json_values.Object, dict[str, list[str]]]:
    """Keras loads an .h5 by the order of its layers. Names differ if the model was built a second time."""
    keys_by_layer = defaultdict(list)
    for weight in h5_weights(source):
        keys_by_layer[weight.layer].append(weight.key)
    layers = KerasLayer.parse(config).layers
    with_weights = [each.name for each in layers if _states_weights(each) or each.name in keys_by_layer]
    if len(with_weights) != len(keys_by_layer):
        raise _MisfitError(f"it has weights in {listed(with_weights, 4)}, and the file in {listed(keys_by_layer, 4)}")
    if with_weights != list(keys_by_layer) and set(with_weights) == set(keys_by_layer):
        raise _MisfitError("the same layers come in another order")
    return _renamed(config, dict(zip(with_weights, keys_by_layer))), keys_by_layer


def _renamed(model: json_values.Object, names: Mapping[str, str]) -> json_values.Object:
    """Renames layers of the outermost model, and the references to them."""

    def in_references(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: in_references(each) for key, each in value.items()}
        if isinstance(value, list):
            return [in_references(each) for each in value]
        return names.get(value, value) if isinstance(value, str) else value

    def in_a_layer(layer: json_values.Object) -> json_values.Object:
        old = KerasLayer.parse(layer).name
        if old in names and isinstance(layer.get("config"), dict):
            layer = layer | {"config": layer["config"] | {"name": names[old]}}
        return layer | {"name": names.get(old, old), "inbound_nodes": in_references(layer.get("inbound_nodes"))}

    config = model["config"]
    if isinstance(config, list):  # an early Sequential
        return model | {"config": [in_a_layer(json_values.as_object(each)) for each in config]}
    ends = {key: in_references(config[key]) for key in ("input_layers", "output_layers") if key in config}
    layers = [in_a_layer(json_values.as_object(each)) for each in config["layers"]]
    return model | {"config": config | ends | {"layers": layers}}


def _paired_by_class(source: Source, model: KerasLayer) -> dict[str, list[str]]:
    groups = variable_groups(source.tensors)
    keys_by_layer: dict[str, list[str]] = defaultdict(list)
    for group, holder in layer_names_of(groups, model).items():
        if holder:
            keys_by_layer[holder[0]] += groups[group]
        elif re.match(r"layers|_layer_checkpoint", group):
            raise _MisfitError(f"it has no layer for {group!r}")
    return keys_by_layer


def _paired_in_an_object_graph(source: Source, model: KerasLayer) -> dict[str, list[str]]:
    source.keras_nodes = dict(_nodes_of_layers(source, ROOT, model))
    children = source.object_graph.children[ROOT]
    return {
        source.keras_nodes[node].name: [key for key in source.tensors if key.startswith(f"{attribute}/")]
        for attribute, node in children.items()
        if attribute.startswith("layer_with_weights-")
    }


def _nodes_of_layers(source: Source, node: int, model: KerasLayer) -> Iterator[tuple[int, KerasLayer]]:
    children = source.object_graph.children[node]
    if model.class_name == "TimeDistributed" and model.wrapped and "layer" in children:
        yield from _nodes_of_layers(source, children["layer"], model.wrapped)
        return
    nodes = [children[attribute] for number in range(len(children)) if (attribute := f"layer-{number}") in children]
    layers = [each for each in model.layers if model.is_functional or each.class_name != "InputLayer"]
    if len(nodes) != len(layers):
        raise _MisfitError(f"its model {model.name!r} has {len(layers)} layers, and the file's has {len(nodes)}")
    for inner_node, layer in zip(nodes, layers):
        yield inner_node, layer
        if layer.layers:
            yield from _nodes_of_layers(source, inner_node, layer)
