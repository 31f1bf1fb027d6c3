"""A Keras model as pairing sees it."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras

from tfadam._model import LayerName, Regularizer, object_of, ops, regularizer_of
from tfadam._model.ops.activations import ACTIVATIONS
from tfadam._model.weights.places import place_within, places_in
from tfadam._model.weights.variables import Place, Variable, recognise_groups
from tfadam._resume.port import Host, NotRunError, Port, PortLayer
from tfadam.keras._resume import tracing
from tfadam.keras._variables import dtype_of


class _Keras(Host):
    is_keras = True
    how_to_freeze_a_norm = "Call it with training=False, or give it trainable=False."
    how_to_train_a_norm = "Make it trainable, and call no layer before it with training=False."
    keywords = (
        "name",
        "use_ema",
        "ema_momentum",
        "ema_overwrite_frequency",
        "loss_scale_factor",
        "gradient_accumulation_steps",
    )

    def penalty_line(self, names: Sequence[str], regularizer: Regularizer) -> str:
        l1, l2, _ = regularizer
        arguments = " and ".join(
            f"{name.rpartition('/')[2]}_regularizer of {name.rpartition('/')[0]}" for name in names
        )
        return f"keras.regularizers.L1L2(l1={l1}, l2={l2})  # as the {arguments}"


class Described(NamedTuple):
    port: Port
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
    places = places_in(tracing.serialized(model), with_weights)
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
        return place._replace(class_name=type(found.layer).__name__, other_words=found.names[depth:])

    described = [Variable(w.path, w.name, tuple(w.shape), place_of(owners[id(w)])) for w in weights]
    layers = [PortLayer.of(group) for group in recognise_groups(described)]
    for layer in layers:
        layer.op = _op_of(owners[id(by_path[layer.tensor_names()[0]])].layer)
    try:
        forward = None if example is None else tracing.trace(model, example, needs_whole_example)
    except NotRunError as failure:
        raise failure.on_the_example() from failure.__cause__
    return Described(
        port=Port(
            layers=layers,
            shapes={path: tuple(w.shape) for path, w in by_path.items()},
            aliases={},
            host=_Keras(),
            forward=forward,
            trace=functools.partial(tracing.made_up_pass, model) if example is None else None,
            how_to_run="Pass example, so that the model can be run." if example is None else "",
            untrainable={path for path, w in by_path.items() if not w.trainable},
            penalties={
                w.path: each for w in weights if w.regularizer and (each := regularizer_of(_serialized(w.regularizer)))
            },
            constraints={w.path: str(object_of(_serialized(w.constraint))) for w in weights if w.constraint},
        ),
        variables=by_path,
        layers={path: owners[id(w)].layer for path, w in by_path.items()},
    )


def _serialized(regularizer_or_constraint: object) -> object:
    try:
        return keras.saving.serialize_keras_object(regularizer_or_constraint)
    except (NotImplementedError, TypeError, ValueError):
        return type(regularizer_or_constraint).__name__


def _op_of(layer: keras.Layer) -> ops.Op | None:
    """Returns the settings that can be compared without running the layer."""
    if hasattr(layer, "recurrent_kernel"):
        names = [
            getattr(getattr(layer, name, keras.activations.sigmoid), "__name__", "")
            for name in ("activation", "recurrent_activation")
        ]
        if not all(name in ACTIVATIONS for name in names):
            return None
        activation, of_gates = map(ops.Activation, names)
        return ops.Recurrent(type(layer).__name__, activation, of_gates, getattr(layer, "reset_after", False))
    if hasattr(layer, "dilation_rate") and not hasattr(layer, "pointwise_kernel"):
        return ops.Convolution(layer.strides, layer.padding, layer.dilation_rate)
    return ops.LayerNorm(layer.epsilon) if isinstance(getattr(layer, "epsilon", None), float) else None
