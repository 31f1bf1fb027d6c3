"""The architecture that a checkpoint holds, if it holds one."""

import re
from collections import defaultdict
from collections.abc import Sequence

from tfadam._graph import Graph, KerasWeight, UnreadableError, read_keras, read_tensorflow
from tfadam._resume import order, stored_layers, variables
from tfadam._resume.variables import Variable
from tfadam._support import json_values
from tfadam.checkpoint._for_resuming import Contents, Naming

_ATTENTION_PARTS = ("query", "key", "value", "output")


def read(contents: Contents) -> Graph:
    """Raises UnreadableError, which says why, if there is none."""
    source = contents.source
    weights = stored_layers.variables_in(contents)
    if source.config:
        model = source.keras_model
        is_keras_3 = bool(source.is_from_keras_3)
        graph = read_keras(model, _by_layer(weights), is_keras_3, _in_words(source.training.get("loss")))
        placed = {node.attributes["key"] for node in graph.nodes if node.op == "weight"}
        strays = [each.name for each in weights if each.name not in placed and not each.place.graph_name]
        if strays and any(node.op == "unknown" for node in graph.nodes):
            raise UnreadableError(f"its configuration does not tell which layer has {strays[0]!r}")
        return graph
    if source.naming is not Naming.OBJECT_GRAPH and source.graph is not None:
        return read_tensorflow(source.graph, source.tensors, {each.name for each in weights})
    raise UnreadableError("it holds neither a Keras configuration nor a TensorFlow 1 graph")


def _by_layer(weights: Sequence[Variable]) -> dict[tuple[str, ...], list[KerasWeight]]:
    by_layer = defaultdict(list)
    for each in weights:
        by_layer[each.place.graph_name].append(KerasWeight(each.name, variables.role_of(each), _part(each), each.shape))
    return by_layer


def _part(variable: Variable) -> str:
    """Returns which of the layers inside a Bidirectional or an attention holds the variable."""
    place = variable.place
    names = place.path[len(place.graph_name) :] if place.path[:1] == place.graph_name[:1] else place.path[1:]
    for name in reversed(names):
        if direction := re.match("forward|backward", name):
            return direction[0]
        if (number := order.attention_part(name)) is not None:
            return _ATTENTION_PARTS[number]
    return ""


def _in_words(loss: object) -> str:
    if isinstance(loss, dict) and "class_name" in loss:
        config = loss.get("config")
        if isinstance(config, str):
            return config
        options = {
            name: json_values.as_object(config).get(name) for name in ("from_logits", "label_smoothing", "delta")
        }
        return f"{loss['class_name']}({', '.join(f'{name}={value}' for name, value in options.items() if value)})"
    if isinstance(loss, dict):
        return ", ".join(f"{name}: {_in_words(each)}" for name, each in loss.items())
    return ", ".join(map(_in_words, loss)) if isinstance(loss, list) else json_values.as_text(loss)
