"""What a Keras model's configuration tells of each layer's place."""

from collections.abc import Container, Iterator, Mapping, Sequence

from tfadam._resume import order
from tfadam._resume.order import Assumed, Position
from tfadam._resume.variables import Place
from tfadam.checkpoint import _json
from tfadam.checkpoint._pairing import keras_layers

# For any other layer, such as Add or Attention, a faithful port may have the inputs in another order.
_KEEPS_ITS_ORDER = ("Concatenate", "Subtract")
_FLATTENING = {"Flatten", "Reshape", "Lambda", "TimeDistributed", "TFOpLambda", "TensorFlowOpLayer"}

GraphName = tuple[str, ...]  # a layer's name, after those of the models around it


def places(model: _json.Object, with_weights: Container[GraphName]) -> dict[GraphName, Place]:
    outermost = Place(path=(), positions=((), ()), mirrored_position=())
    return {place.graph_name: place for place in _places_in(model, outermost, with_weights)}


def all_names(model: _json.Object, around: GraphName = ()) -> Iterator[GraphName]:
    for layer in keras_layers.inner_layers(model):
        name = (*around, _name_of(layer))
        yield name
        yield from all_names(layer, name)


def may_flatten_channels_first(model: _json.Object) -> bool:
    return any(
        layer["class_name"] in ("Permute", "Transpose")
        or _config_of(layer).get("data_format") == "channels_first"
        or _config_of(layer).get("dim_ordering") == "th"
        or may_flatten_channels_first(layer)
        for layer in keras_layers.inner_layers(model)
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
    layers = {_name_of(layer): layer for layer in keras_layers.inner_layers(model)}
    names = list(layers)
    config = _config_of(model)
    if "output_layers" in config:
        inputs_of = {name: list(_layers_named_in(layer.get("inbound_nodes"), layers)) for name, layer in layers.items()}
        outputs = list(_layers_named_in([config["output_layers"]], layers))
        model_inputs = list(_layers_named_in([config.get("input_layers")], layers))
    else:
        inputs_of = {name: names[max(index - 1, 0) : index] for index, name in enumerate(names)}
        outputs, model_inputs = names[-1:], []
    is_graph = "output_layers" in config or model.get("class_name") == "Sequential"

    def free_ones_mirrored(name: str) -> Sequence[str]:
        return inputs_of[name][::-1] if layers[name]["class_name"] not in _KEEPS_ITS_ORDER else inputs_of[name]

    in_order = order.inputs_first(outputs, inputs_of.__getitem__)
    opinions = [_ranks(in_order), _ranks(order.inputs_first(outputs, free_ones_mirrored))]
    mirrored = _ranks(order.inputs_first(outputs[::-1], lambda name: inputs_of[name][::-1]))

    source_of: dict[str, GraphName | int | None] = {}  # what each layer's output comes from, if one thing
    is_flattened: dict[str, bool] = {}
    for name in in_order:
        layer = layers[name]
        graph_name = (*around.graph_name, name)
        sources = {source_of.get(each) for each in inputs_of[name]}
        follows = sources.pop() if len(sources) == 1 else None
        follows_flatten = any(is_flattened.get(each) for each in inputs_of[name])
        has_weights = graph_name in with_weights
        if has_weights:
            source_of[name] = graph_name
        else:
            source_of[name] = model_inputs.index(name) if name in model_inputs and not around.path else follows
        passes_features_on = not has_weights or "Normalization" in _json.as_text(layer["class_name"])
        may_flatten = layer["class_name"] in _FLATTENING or bool(keras_layers.inner_layers(layer))
        starts_inner_model = bool(around.path) and not inputs_of[name]
        is_flattened[name] = may_flatten or starts_inner_model or (follows_flatten and passes_features_on)

        def extended(position: Position, ranks: Mapping[str, int], name: str = name) -> Position:
            return (*position, ranks[name] if is_graph else Assumed(ranks[name]))

        place = Place(
            path=graph_name,
            positions=tuple(map(extended, around.positions, opinions)),
            mirrored_position=extended(around.mirrored_position or (), mirrored),
            follows=follows,
            graph_name=graph_name,
            class_name=_json.as_text(layer["class_name"]),
            config=innermost_config(layer),
            follows_flatten=follows_flatten or starts_inner_model,
        )
        yield place
        yield from _places_in(layer, place, with_weights)


def _ranks(names: Sequence[str]) -> dict[str, int]:
    return {name: rank for rank, name in enumerate(names)}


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
    return order.from_names([name], number=Assumed) if part is None or name == "out" else ("attention", part)
