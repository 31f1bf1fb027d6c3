"""What a Keras model's configuration tells of each layer's place."""

import itertools
from collections.abc import Container, Iterator, Sequence

from tfadam._resume import order
from tfadam._resume.order import Assumed, Chained, Position
from tfadam._resume.variables import Place
from tfadam.checkpoint import _json
from tfadam.checkpoint._optimizers.keras import layer_groups

_FLATTENING = {"Flatten", "Reshape", "Lambda", "TimeDistributed", "TFOpLambda", "TensorFlowOpLayer"}

GraphName = tuple[str, ...]  # a layer's name, after those of the models around it


def places(model: _json.Object, with_weights: Container[GraphName]) -> dict[GraphName, Place]:
    outermost = Place(path=(), position=())
    return {place.graph_name: place for place in _places_in(model, outermost, with_weights)}


def all_names(model: _json.Object, around: GraphName = ()) -> Iterator[GraphName]:
    for layer in layer_groups.inner_layers(model):
        name = (*around, _name_of(layer))
        yield name
        yield from all_names(layer, name)


def may_flatten_channels_first(model: _json.Object) -> bool:
    return any(
        layer["class_name"] in ("Permute", "Transpose")
        or _config_of(layer).get("data_format") == "channels_first"
        or _config_of(layer).get("dim_ordering") == "th"
        or may_flatten_channels_first(layer)
        for layer in layer_groups.inner_layers(model)
    )


def _config_of(layer: _json.Object) -> _json.Object:
    return _json.as_object(layer.get("config"))


def _name_of(layer: _json.Object) -> str:
    return _json.as_text(layer.get("name") or _config_of(layer).get("name"))


def _layers_named_in(value: object, names: Container[str]) -> Iterator[str]:
    """Every version of Keras refers to a layer's output as [name, call, output], however deep it puts that."""
    if isinstance(value, (list, tuple)) and len(value) >= 3 and isinstance(value[0], str) and value[0] in names:
        yield value[0]
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _layers_named_in(item, names)


def _places_in(model: _json.Object, around: Place, with_weights: Container[GraphName]) -> Iterator[Place]:
    """Keras lists each layer after those that feed it."""
    layers = {_name_of(layer): layer for layer in layer_groups.inner_layers(model)}
    names = list(layers)
    if "output_layers" in _config_of(model):
        inputs_of = {name: list(_layers_named_in(layer.get("inbound_nodes"), layers)) for name, layer in layers.items()}
        is_chain = all(set(inputs_of[later]) == {earlier} for earlier, later in itertools.pairwise(names))
        number: type[int] = Chained if is_chain else int
    else:
        inputs_of = {name: names[max(index - 1, 0) : index] for index, name in enumerate(names)}
        number = Chained if model.get("class_name") == "Sequential" else Assumed

    is_flattened: dict[str, bool] = {}
    for index, (name, layer) in enumerate(layers.items()):
        graph_name = (*around.graph_name, name)
        follows_flatten = any(is_flattened.get(each, True) for each in inputs_of[name])
        passes_features_on = graph_name not in with_weights or "Normalization" in _json.as_text(layer["class_name"])
        may_flatten = layer["class_name"] in _FLATTENING or bool(layer_groups.inner_layers(layer))
        starts_inner_model = bool(around.path) and not inputs_of[name]
        is_flattened[name] = may_flatten or starts_inner_model or (follows_flatten and passes_features_on)
        place = Place(
            path=graph_name,
            position=(*(around.position or ()), number(index)),
            graph_name=graph_name,
            class_name=_json.as_text(layer["class_name"]),
            config=innermost_config(layer),
            follows_flatten=follows_flatten or starts_inner_model,
        )
        yield place
        yield from _places_in(layer, place, with_weights)


def innermost_config(layer: _json.Object) -> _json.Object:
    """Bidirectional, TimeDistributed and RNN keep that of the layer which they wrap."""
    config = _config_of(layer)
    wrapped = _json.as_object(config.get("layer") or config.get("cell"))
    return config | innermost_config(wrapped) if wrapped else config


def place_within(outer: Place, names: Sequence[str]) -> Place:
    """The place of a layer inside one that the configuration describes only as a whole."""
    is_keras_own = outer.class_name in (
        "MultiHeadAttention",
        "Bidirectional",
        "TimeDistributed",
        "RNN",
        "LSTM",
        "GRU",
        "SimpleRNN",
    )
    place = outer if is_keras_own or not names else outer._replace(class_name="", config={}, follows_flatten=None)
    for name in names:
        place = place.inside(name, *steps_for(name))
    return place._replace(class_name="") if names else place


def steps_for(name: str) -> Position:
    """Within a layer of the user's own, the numbers in names tell only the order of definition."""
    part = order.attention_part(name)
    return order.from_names([name]) if part is None or name == "out" else ("attention", part)
