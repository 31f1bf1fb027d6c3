"""From an open checkpoint to its stored model."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tfadam._model import ops
from tfadam._model.keras import reader as keras_reader
from tfadam._model.keras.call import OwnedWeight
from tfadam._model.keras.dialect import Dialect
from tfadam._model.records import Graph, KerasObject, Layer, Loss, NoGraph, Regularizer, UnreadableError, Weight
from tfadam._model.tf1 import reader as tf1_reader
from tfadam._model.weights import in_files, order, places, variables
from tfadam._model.weights.groups import WeightGroup
from tfadam._model.weights.variables import Variable
from tfadam._state import Array, Shape
from tfadam.checkpoint._for_resuming import (
    STATISTICS,
    Constraint,
    Contents,
    KerasLayer,
    LayerName,
    Naming,
    Partitions,
    Penalty,
    Source,
    Tensors,
)

_ATTENTION_PARTS = ("query", "key", "value", "output")


@dataclass
class StoredModel:
    weights: Mapping[str, Weight]  # by key
    tensors: Mapping[str, Array]  # all of the file's, each read when it is looked up
    shapes: Mapping[str, Shape]  # of those
    groups: Sequence[WeightGroup]
    graph: Graph | NoGraph
    layers: Sequence[Layer] = ()  # some files state them without a graph
    loss: Loss | None = None
    # Those that belong to no weight that we know, and to no node:
    other_penalties: list[Penalty] = field(default_factory=list)
    other_constraints: list[Constraint] = field(default_factory=list)
    states_penalties: bool = True  # False for a file in which they would leave no trace
    may_flatten_channels_first: bool = False
    partitioned: Mapping[str, Partitions] = field(default_factory=dict)


def read(contents: Contents) -> StoredModel:
    source = contents.source
    found = in_files.variables_in(contents)
    weights = _weights(contents, found)
    for key in _keys_of_copies(source, found, weights):
        del weights[key]
    found = [each for each in found if each.name in weights]
    by_layer: dict[LayerName, list[OwnedWeight]] = defaultdict(list)
    for each in found:
        by_layer[each.place.graph_name].append(OwnedWeight(weights[each.name], variables.role_of(each), _part(each)))

    graph: Graph | NoGraph
    try:
        graph, loss = _graph_and_loss(source, weights, by_layer)
        layers = list(dict.fromkeys(node.layer for node in (*graph.in_training.nodes, *graph.nodes)))
    except UnreadableError as error:
        graph, loss, layers = NoGraph(str(error)), None, _layers_without_a_graph(source, by_layer)
    model = StoredModel(
        weights=weights,
        tensors=Tensors(source.tensors),
        shapes={key: tensor.shape for key, tensor in source.tensors.items()},
        groups=variables.recognise_groups(found),
        graph=graph,
        layers=layers,
        loss=loss,
        states_penalties=bool(source.config or source.graph_file),
        may_flatten_channels_first=places.may_flatten_channels_first(source.keras_model),
        partitioned=contents.inventory.partitioned,
    )
    known = [layer for layer in layers if not isinstance(layer.op, (ops.Opaque, ops.ReadVariable))]
    op_by_key = {weight.key: layer.op for layer in known for weight in layer.weights.values()}
    for group in model.groups:
        group.op = op_by_key.get(group.tensor_names()[0])
    _attach_the_rest(contents, model, by_layer, {layer.path for layer in known} if isinstance(graph, Graph) else set())
    return model


def ops_of_a_keras_layer(layer: KerasLayer) -> list[ops.Op]:
    """Returns what a layer of today's Keras that has no weights consists of."""
    return [each.op for each in keras_reader.read_alone(layer, [], Dialect.newest(3))]


def _keys_of_copies(source: Source, found: Sequence[Variable], weights: Mapping[str, Weight]) -> list[str]:
    """An .h5 stores a layer once for each model that shares it. Two that train apart do not keep the same bits."""
    if source.naming is not Naming.KERAS_H5 or not source.config:
        return []
    tensors = Tensors(source.tensors)
    keys_by_layer: dict[LayerName, list[str]] = defaultdict(list)
    for each in found:
        keys_by_layer[each.place.graph_name].append(each.name)

    def is_telling(key: str) -> bool:
        """A frozen weight may be equal in two layers, and so may one that starts from zeros and ones."""
        return weights[key].trainable and len(np.unique(tensors[key])) > 2

    def is_a_copy(keys: Sequence[str], original: Sequence[str]) -> bool:
        if len(keys) != len(original):
            return False
        are_equal = all(np.array_equal(tensors[a], tensors[b]) for a, b in zip(keys, original))
        return are_equal and any(map(is_telling, original))

    first_by_name: dict[LayerName, list[str]] = {}
    copies = []
    for path, keys in keys_by_layer.items():
        first = first_by_name.setdefault(path[-1:], keys)
        if first is not keys and is_a_copy(keys, first):
            copies += keys
    return copies


def _weights(contents: Contents, found: Sequence[Variable]) -> dict[str, Weight]:
    """Adam's moments tell what was trained. Keras's flags may have changed since `compile`, and count without them."""
    with_moments = {key for state in contents.optimizers for key in state.m}
    inventory = contents.inventory
    frozen_layers = {name for name, layer in contents.source.keras_model.walk() if layer.is_frozen}

    def is_trainable(variable: Variable) -> bool:
        if variable.name in with_moments or variable.name in inventory.trained_otherwise:
            return True
        if variables.role_of(variable) in STATISTICS or (with_moments and not inventory.other_optimizers):
            return False
        path = variable.place.graph_name
        is_in_a_frozen_model = any(path[:depth] in frozen_layers for depth in range(len(path) + 1))
        return not is_in_a_frozen_model and variable.place.config.get("trainable") is not False

    tensors = contents.source.tensors
    return {each.name: Weight(each.name, each.shape, tensors[each.name].dtype, is_trainable(each)) for each in found}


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


def _graph_and_loss(
    source: Source, weights: Mapping[str, Weight], by_layer: Mapping[LayerName, Sequence[OwnedWeight]]
) -> tuple[Graph, Loss | None]:
    if source.config:
        graph, loss = keras_reader.read(source, by_layer)
        strays = by_layer.get(())
        if strays and any(isinstance(node.op, ops.Opaque) for node in graph.nodes):
            raise UnreadableError(f"its configuration does not tell which layer has {strays[0].weight.key!r}")
        return graph, loss
    if source.naming is not Naming.OBJECT_GRAPH and source.graph is not None:
        return tf1_reader.read(source.graph, source.tensors, weights)
    raise UnreadableError("it holds neither a Keras configuration nor a TensorFlow 1 graph")


def _layers_without_a_graph(source: Source, by_layer: Mapping[LayerName, Sequence[OwnedWeight]]) -> list[Layer]:
    """Returns the layers with weights that a SavedModel of a subclassed model describes, each on its own."""
    dialect = Dialect.of(source)
    return [
        layer
        for described in source.keras_nodes.values()
        if not described.is_graph and (weights := by_layer.get((described.name,)))
        for layer in keras_reader.read_alone(described, weights, dialect)
        if layer.weights
    ]


def _attach_the_rest(
    contents: Contents, model: StoredModel, by_layer: Mapping[LayerName, Sequence[OwnedWeight]], read: set[LayerName]
) -> None:
    """Attaches the penalties and the constraints of all but the layers that the reader of the graph has `read`."""

    def weights_of(attached: Penalty | Constraint) -> list[Weight] | None:
        """Returns None if the file does not tell which are meant."""
        if not attached.layer:
            return [model.weights[attached.weight]] if attached.weight in model.weights else []
        own = by_layer.get(attached.layer, ())
        roles = [attached.weight, *(["kernel"] if attached.weight == "depthwise_kernel" else [])]
        is_of_a_known_kind = any(each.role in ("kernel", "depthwise_kernel", "gamma", "moving_mean") for each in own)
        does_without = attached.weight in ("bias", "gamma", "beta") and is_of_a_known_kind
        return [each.weight for each in own if each.role in roles] or ([] if does_without else None)

    for penalty in (each for each in contents.inventory.penalties if each.layer not in read):
        weights, regularizer = weights_of(penalty), Regularizer.of(penalty)
        if weights is None:
            model.other_penalties.append(penalty)
            continue
        for weight in weights:
            is_attached = bool(penalty.layer) and regularizer in weight.penalties  # a graph may add one twice
            if not is_attached:
                weight.penalties.append(regularizer)
    for constraint in (each for each in contents.inventory.constraints if each.layer not in read):
        weights = weights_of(constraint)
        if weights is None:
            model.other_constraints.append(constraint)
            continue
        for weight in weights:
            weight.constraints = [KerasObject(constraint.description)]
