"""The variables of a checkpoint, and their places, from the way that its format names variables."""

import itertools
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tfadam._model.weights import order, places
from tfadam._model.weights.order import Assumed, Position
from tfadam._model.weights.variables import Place, Variable
from tfadam._state import Shape
from tfadam._support import json_values
from tfadam.checkpoint._for_resuming import (
    ROOT,
    VARIABLE_SUFFIX,
    Contents,
    H5Weight,
    KerasLayer,
    LayerName,
    Naming,
    ObjectGraph,
    Source,
    attribute_path,
    h5_weights,
    is_bookkeeping,
    layer_names_of,
    variable_groups,
)

_LISTED_LAYER = re.compile(r"layer_with_weights-(\d+)")
# Attributes by which Keras and its optimizers reach a variable a second time.
_DETOURS = re.compile(
    r"layer-\d+|keras_api|_?(non_)?(trainable_)?variables|_(in|out)bound_nodes|_nodes_by_depth|_operations_by_depth"
    r"|_self_tracked_trackables|signatures|regularization_losses|_build_shapes_dict|_model_weights"
)


def variables_in(contents: Contents) -> list[Variable]:
    source, inventory = contents.source, contents.inventory
    trained = {variable for adam in inventory.optimizers for variable in adam.slots}
    shapes = {
        key: stored.shape
        for key, stored in contents.weights.items()
        if key in trained or (stored.is_float and key not in inventory.variable_of and not is_bookkeeping(key))
    }
    if source.naming is Naming.OBJECT_GRAPH:
        found = _of_object_graph(source, shapes)
    elif source.naming is Naming.KERAS_H5:
        found = _of_h5(source, shapes)
    elif variable_groups(shapes):
        found = _of_numbered_vars(source, shapes)
    else:
        found = (_by_name(key, shape) for key, shape in shapes.items())
    return [each for each in found if each.shape or each.name in trained or _may_own_a_scalar(each.place)]


def _may_own_a_scalar(place: Place) -> bool:
    """Whether it is an Attention or a Normalization. Any other scalar that is not trained is a count or a rate."""
    return "use_scale" in place.config or {"mean", "axis"} <= place.config.keys()


def _by_name(key: str, shape: Shape) -> Variable:
    """Returns the variable that a key alone describes.

    TensorFlow 1 numbers its layers as they are made. Keys of other kinds come here through safetensors.
    """
    *path, leaf = attribute_path(key) if key.endswith(VARIABLE_SUFFIX) else key.removesuffix(":0").split("/")
    return Variable(key, leaf.strip("_"), shape, Place(tuple(path), position=order.position_from_names(path)))


def _of_h5(source: Source, shapes: Mapping[str, Shape]) -> Iterator[Variable]:
    weights = [weight for weight in h5_weights(source) if weight.key in shapes]
    listed = {weight.key for weight in weights}
    weights = _without_tied_copies(weights, source)
    configured: dict[str, list[LayerName]] = {}
    for name, _ in source.keras_model.walk():
        configured.setdefault(name[0], []).append(name)

    def holder_of(weight: H5Weight) -> LayerName:
        scopes = weight.name.split("/")[:-1]
        inner = [name for name in configured.get(weight.layer, []) if name[1:]]
        # In a graph, a model that was loaded beside its original has a number after each scope.
        unnumbered = [re.sub(r"_\d+$", "", scope) for scope in scopes[-1:]]
        named = [name for name in inner if name[-1] in scopes] or [name for name in inner if name[-1] in unnumbered]
        return max(named, key=len, default=(weight.layer,))

    holders = [holder_of(weight) for weight in weights]
    known = places.places_in(
        source.keras_model, {holder[:depth] for holder in holders for depth in range(len(holder) + 1)}
    )
    layer_numbers = {layer: number for number, layer in enumerate(dict.fromkeys(weight.layer for weight in weights))}
    # A subclassed model puts its own name before those of its layers, and lists them as they were made.
    is_in_running_order = all(each.name.startswith((each.layer, "sequential")) for each in weights)
    number = int if is_in_running_order else Assumed
    for weight, holder in zip(weights, holders):
        *scopes, leaf = weight.name.removesuffix(":0").split("/")
        unconfigured = Place(holder, position=(number(layer_numbers[weight.layer]),))
        place = places.place_within(known.get(holder, unconfigured), _scopes_inside(holder[-1], scopes))
        leaf = leaf.removeprefix(f"{holder[-1]}_")  # Keras 1 writes dense_1_W
        yield Variable(weight.key, re.sub(r"_\d+$", "", leaf), shapes[weight.key], place)
    yield from (_by_name(key, shape) for key, shape in shapes.items() if key not in listed)


def _without_tied_copies(weights: Sequence[H5Weight], source: Source) -> list[H5Weight]:
    """Returns the weights less the copies of tied ones.

    A head that shares an embedding stores it again, under the name that it has in its own layer.
    """
    at_home = {each.name: each.key for each in weights if each.layer in each.name.split("/")}

    def is_a_copy(weight: H5Weight) -> bool:
        original = at_home.get(weight.name, weight.key)
        if weight.layer in weight.name.split("/") or original == weight.key:
            return False
        return np.array_equal(source.tensors[original].load(), source.tensors[weight.key].load())

    return [weight for weight in weights if source.config or not is_a_copy(weight)]


def _scopes_inside(layer: str, scopes: list[str]) -> list[str]:
    """Returns the scopes below the layer's own. A layer's own scope gets a number if its name was taken."""
    own = [index for index, scope in enumerate(scopes) if re.fullmatch(rf"{re.escape(layer)}(_\d+)?", scope)]
    return scopes[own[0] + 1 :] if own else scopes


def _of_numbered_vars(source: Source, shapes: Mapping[str, Shape]) -> Iterator[Variable]:
    groups = variable_groups(shapes)
    holders = layer_names_of(groups, source.keras_model)
    known = places.places_in(
        source.keras_model, {name[:depth] for name in holders.values() for depth in range(len(name) + 1)}
    )
    model_name = json_values.as_text(source.attributes.get("vars", {}).get("name"))
    is_in_running_order = model_name.startswith("sequential") or "layers/input_layer/vars" in source.attributes
    for group, keys in groups.items():
        parts = [part for part in re.split(r"[/\\]", group) if part]
        holder = holders[group]
        if holder in known:
            place = places.place_within(known[holder], _inside(parts, len(holder)))
        else:
            place = places.place_within(Place((), position=()), parts)
            if is_in_running_order and parts[0] == "layers":  # Keras numbers the layers of each class as it lists them
                own = len(order.position_from_names(parts[:2]))
                steps = place.position or ()
                place = place._replace(
                    position=tuple(
                        int(each) if isinstance(each, int) and index < own else each for index, each in enumerate(steps)
                    )
                )
        if parts[-2:-1] == ["layers"] and not place.class_name:
            place = place._replace(class_name=re.sub(r"_\d+$", "", parts[-1]))
        if layer_name := json_values.as_text(source.attributes.get(f"{group}/vars", {}).get("name")):
            place = place._replace(other_words=(layer_name,))
            if not place.class_name and re.match(r"(depthwise_|separable_)?conv\dd|embedding|dense", layer_name):
                place = place._replace(class_name=layer_name)
        roles = _roles_by_shape(place, [shapes[key] for key in keys])
        for position, key in enumerate(keys):
            yield Variable(key, roles[position] if roles else str(position), shapes[key], place)


def _inside(parts: Sequence[str], depth: int) -> Sequence[str]:
    """Returns what follows that many of "layers/NAME". A wrapped model has a "layer" before its own."""
    for _ in range(depth):
        parts = parts[3:] if parts[0] == "layer" else parts[2:]
    return parts


def _roles_by_shape(place: Place, shapes: Sequence[Shape]) -> Sequence[str]:
    """Returns the roles of a layer's variables, which are in the order of creation; none for an unknown kind."""
    ranks = [len(shape) for shape in shapes]
    scale_and_offset = [
        role for role, option in (("gamma", "scale"), ("beta", "center")) if place.config.get(option, True)
    ]
    if place.mentions("batchnorm") or (len(shapes) == 4 and set(ranks) == {1}):
        roles = [*scale_and_offset, "moving_mean", "moving_variance"]
        return roles if len(roles) == len(shapes) else []
    if place.class_name.lower() == "normalization":
        return ["mean", "variance"] if len(shapes) == 2 else []
    if place.mentions("norm") or (ranks == [1, 1] and shapes[0] == shapes[1]):
        return scale_and_offset[: len(shapes)] if len(shapes) <= len(scale_and_offset) else []
    if ranks[:2] == [2, 2] and len(shapes) <= 3 and shapes[0][1] == shapes[1][1] and place.path[-1:] != ("attention",):
        return ["kernel", "recurrent_kernel", "bias"]
    if len(shapes) in (2, 3) and ranks[0] == ranks[1] > 2:
        return ["depthwise_kernel", "pointwise_kernel", "bias"]
    is_known_class = any(place.mentions(word) for word in ("dense", "conv", "embedding"))
    if ranks[0] >= 2 and ((len(shapes) == 2 and ranks[1] < ranks[0]) or (len(shapes) == 1 and is_known_class)):
        return ["kernel", "bias"]
    return []


def _of_object_graph(source: Source, shapes: Mapping[str, Shape]) -> Iterator[Variable]:
    graph = source.object_graph
    paths = _attribute_paths(graph)
    holders = {key: _keras_layers_on(path, graph, source) for key, path in paths.items()}
    configured = {name for name, _ in source.keras_model.walk()}
    for key, shape in shapes.items():
        *scopes, own_name = graph.full_names.get(key, "").split("/")
        if key in paths:
            *path, leaf = paths[key]
            place = Place(tuple(path), position=_position_of(path), other_words=tuple(scopes))
            place = place._replace(
                class_name=scopes[-1] if scopes and re.match(r".*conv\dd|embedding", scopes[-1]) else ""
            )
            if holders[key]:
                names = tuple(layer.name for layer in holders[key])
                depth = max((depth for depth in range(len(names) + 1) if names[:depth] in configured), default=0)
                config = holders[key][-1].innermost_config
                place = place._replace(graph_name=names[:depth] or names[-1:], config=config)
            yield Variable(key, own_name if leaf.isdecimal() else leaf.strip("_"), shape, place)
        else:  # Keras 3 can store a weight in its optimizer's list, and nowhere else
            yield Variable(
                key, own_name, shape, Place(tuple(scopes) or (key,), position=order.position_from_names(scopes))
            )


def _keras_layers_on(path: Sequence[str], graph: ObjectGraph, source: Source) -> list[KerasLayer]:
    """Returns the layers of a SavedModel that hold a variable, from the outermost in."""
    nodes = itertools.accumulate(path, lambda node, attribute: graph.children[node][attribute], initial=ROOT)
    return [source.keras_nodes[node] for node in nodes if node in source.keras_nodes]


def _attribute_paths(graph: ObjectGraph) -> dict[str, tuple[str, ...]]:
    """Returns the shortest way to each variable through the model itself. Its key may show another."""
    paths: dict[int, tuple[str, ...]] = {ROOT: ()}
    waiting = deque([ROOT] if graph.children else [])
    while waiting:
        node = waiting.popleft()
        for name, child in graph.children[node].items():
            if child not in paths and not _DETOURS.fullmatch(name):
                paths[child] = (*paths[node], name)
                waiting.append(child)
    return {key: paths[node] for node, key in graph.key_of.items() if paths.get(node)}


def _position_of(path: Sequence[str]) -> Position:
    steps: list[int | str] = []
    for parent, name in zip(["", *path], path):
        if listed := _LISTED_LAYER.fullmatch(name):
            steps.append(int(listed[1]))
        elif parent in ("_operations", "_layers") and name.isdecimal():
            steps.append(int(name))
        else:
            steps += places.steps_for(name)
    return tuple(steps)
