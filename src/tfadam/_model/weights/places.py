"""What a Keras model's configuration tells of each layer's place."""

import itertools
from collections.abc import Container, Iterator, Sequence

from tfadam._model.weights import order
from tfadam._model.weights.order import Assumed, Chained, Position
from tfadam._model.weights.variables import Place
from tfadam.checkpoint._for_resuming import KerasLayer, LayerName, arguments_of, references_in

_FLATTENING = {"Flatten", "Reshape", "Lambda", "TimeDistributed", "TFOpLambda", "TensorFlowOpLayer"}


def places_in(model: KerasLayer, with_weights: Container[LayerName]) -> dict[LayerName, Place]:
    outermost = Place(path=(), position=())
    return {place.graph_name: place for place in _places_within(model, outermost, with_weights)}


def may_flatten_channels_first(model: KerasLayer) -> bool:
    return any(
        layer.class_name in ("Permute", "Transpose")
        or layer.config.get("data_format") == "channels_first"
        or layer.config.get("dim_ordering") == "th"
        for _, layer in model.walk()
    )


def _inputs_of(layer: KerasLayer, layers: Container[str]) -> list[str]:
    return [each.layer for call in layer.calls for each in references_in(arguments_of(call, layers))]


def _places_within(model: KerasLayer, around: Place, with_weights: Container[LayerName]) -> Iterator[Place]:
    """Yields the place of each layer in a model. Keras lists each layer after those that feed it."""
    model = model.wrapped or model
    layers = {layer.name: layer for layer in model.layers}
    names = list(layers)
    if model.is_functional:
        inputs_of = {name: _inputs_of(layer, layers) for name, layer in layers.items()}
        is_chain = all(set(inputs_of[later]) == {earlier} for earlier, later in itertools.pairwise(names))
        number: type[int] = Chained if is_chain else int
    else:
        inputs_of = {name: names[max(index - 1, 0) : index] for index, name in enumerate(names)}
        number = Chained if model.class_name == "Sequential" else Assumed

    is_flattened: dict[str, bool] = {}
    for index, (name, layer) in enumerate(layers.items()):
        graph_name = (*around.graph_name, name)
        follows_flatten = any(is_flattened.get(each, True) for each in inputs_of[name])
        passes_features_on = graph_name not in with_weights or "Normalization" in layer.class_name
        may_flatten = layer.class_name in _FLATTENING or bool(layer.layers)
        starts_inner_model = bool(around.path) and not inputs_of[name]
        is_flattened[name] = may_flatten or starts_inner_model or (follows_flatten and passes_features_on)
        place = Place(
            path=graph_name,
            position=(*(around.position or ()), number(index)),
            graph_name=graph_name,
            class_name=layer.class_name,
            config=layer.innermost_config,
            follows_flatten=follows_flatten or starts_inner_model,
        )
        yield place
        yield from _places_within(layer, place, with_weights)


def place_within(outer: Place, names: Sequence[str]) -> Place:
    """Returns the place of a layer inside one that the configuration describes only as a whole."""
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
    """Returns the position that a name gives.

    Within a layer of the user's own, the numbers in names tell only the order of definition.
    """
    part = order.attention_part(name)
    return order.position_from_names([name]) if part is None or name == "out" else ("attention", part)
