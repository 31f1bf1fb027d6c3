"""A Keras model as the matching sees it."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras

from tfadam._resume import (
    Constraint,
    Host,
    KerasLayer,
    LayerName,
    Model,
    NotRunError,
    Penalty,
    Place,
    Variable,
    as_call,
    penalty_of,
    place_within,
    places_in,
    recognise_layers,
)
from tfadam.keras._resume import tracing
from tfadam.keras._variables import dtype_of

_TRAITS = ("epsilon", "momentum", "reset_after", "strides", "dilation_rate")


class _Keras(Host):
    is_keras = True
    keywords = (
        "name",
        "use_ema",
        "ema_momentum",
        "ema_overwrite_frequency",
        "loss_scale_factor",
        "gradient_accumulation_steps",
    )

    def penalty_line(self, names: Sequence[str], l1: float, l2: float) -> str:
        arguments = " and ".join(
            f"{name.rpartition('/')[2]}_regularizer of {name.rpartition('/')[0]}" for name in names
        )
        return f"keras.regularizers.L1L2(l1={l1}, l2={l2})  # as the {arguments}"


class Described(NamedTuple):
    model: Model
    variables: dict[str, keras.Variable]  # by path
    layers: dict[str, keras.Layer]  # the one that each variable belongs to


class _Sublayer(NamedTuple):
    layer: keras.Layer
    names: LayerName
    attributes: tuple[str, ...]  # by which the layers around it know it, or else its names


def _sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=False)  # Keras has no public way, but for models


def _walk(found: _Sublayer) -> Iterator[_Sublayer]:
    yield found
    attribute_of = {id(value): name for name, value in vars(found.layer).items() if isinstance(value, keras.Layer)}
    for inner in _sublayers(found.layer):
        yield from _walk(
            _Sublayer(inner, (*found.names, inner.name), (*found.attributes, attribute_of.get(id(inner), inner.name)))
        )


def _config_of(model: keras.Model) -> KerasLayer:
    """Returns the model's configuration.

    Only the graph is needed, which a model of the user's own class does not have.
    """
    try:
        serialized = keras.saving.serialize_keras_object(model)
    except (NotImplementedError, TypeError, ValueError):
        serialized = {}
    return KerasLayer.parse(json.loads(json.dumps(serialized, default=str)))


def describe(model: keras.Model, example: object, needs_whole_example: bool) -> Described:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"the model is a {type(model).__name__}, but must be a Keras 3 model.")
    if not model.built or not model.weights:
        raise ValueError("the model has no weights yet. Build it, or call it once, and then resume.")
    owners: dict[int, _Sublayer] = {}
    everything = list(_walk(_Sublayer(model, names=(), attributes=())))
    for found in sorted(everything, key=lambda each: -len(each.names)):  # the innermost layer that has it
        for variable in found.layer.weights:
            owners.setdefault(id(variable), found)
    weights = [w for w in model.weights if "float" in dtype_of(w) or "complex" in dtype_of(w)]
    by_path = {w.path: w for w in weights}
    if len(by_path) < len(weights):
        raise ValueError("two variables have the same path. Give each layer its own name.")

    with_weights = {owners[id(w)].names[:depth] for w in weights for depth in range(len(owners[id(w)].names) + 1)}
    places = places_in(_config_of(model), with_weights)
    numbers = {layer.name: number for number, layer in enumerate(_sublayers(model))}
    is_chain = isinstance(model, (keras.Sequential, keras.Function))

    def place_of(found: _Sublayer) -> Place:
        depth = max((depth for depth in range(len(found.names) + 1) if found.names[:depth] in places), default=0)
        if depth:
            outer = places[found.names[:depth]]
        elif is_chain and found.names:
            depth, outer = 1, Place(found.names[:1], position=(numbers[found.names[0]],))
        else:
            outer = Place((), position=())
        place = place_within(outer, found.attributes[depth:])
        return place._replace(
            class_name=type(found.layer).__name__, config=_traits_of(found.layer), other_words=found.names[depth:]
        )

    described = [Variable(w.path, w.name, tuple(w.shape), place_of(owners[id(w)])) for w in weights]
    layers = recognise_layers(described)
    for layer in layers:
        layer.traits["stops_when_frozen"] = True
    try:
        forward = None if example is None else tracing.trace(model, example, needs_whole_example)
    except NotRunError as failure:
        raise failure.on_the_example() from failure.__cause__
    return Described(
        model=Model(
            layers=layers,
            shapes={path: tuple(w.shape) for path, w in by_path.items()},
            aliases={},
            host=_Keras(),
            forward=forward,
            trace=functools.partial(tracing.made_up_pass, model) if example is None else None,
            how_to_run="Pass example, so that the model can be run." if example is None else "",
            untrainable={path for path, w in by_path.items() if not w.trainable},
            penalties=list(_penalties(everything, weights)),
            constraints=[Constraint((), w.path, as_call(_serialized(w.constraint))) for w in weights if w.constraint],
        ),
        variables=by_path,
        layers={path: owners[id(w)].layer for path, w in by_path.items()},
    )


def _serialized(regularizer_or_constraint: object) -> object:
    try:
        return keras.saving.serialize_keras_object(regularizer_or_constraint)
    except (NotImplementedError, TypeError, ValueError):
        return type(regularizer_or_constraint).__name__


def _penalties(everything: list[_Sublayer], weights: list[keras.Variable]) -> Iterator[Penalty]:
    penalties = [penalty_of((), w.path, _serialized(w.regularizer)) for w in weights if w.regularizer]
    for found in everything:
        if regularizer := found.layer.activity_regularizer:
            penalties.append(penalty_of(found.names, "activity", _serialized(regularizer)))
    return (each for each in penalties if each.l1 or each.l2 or each.description)


def _traits_of(layer: keras.Layer) -> dict[str, object]:
    traits = {name: getattr(layer, name) for name in _TRAITS if hasattr(layer, name)}
    if hasattr(layer, "recurrent_kernel"):  # elsewhere, an activation may as well be a layer of its own
        for name in ("activation", "recurrent_activation"):
            traits[name] = getattr(getattr(layer, name, None), "__name__", None)
    return traits
