"""A Keras model's configuration, of any age, as plain records. Nothing in it is built or run."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from tfadam._support import json_values

LayerName: TypeAlias = tuple[str, ...]  # a layer's name, after those of the models around it
KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow")


@dataclass(frozen=True)
class KerasLayer:
    """A layer, or a model with the layers in it."""

    class_name: str
    name: str
    module: str  # "keras" where an early version does not say; empty if it is the user's own
    config: json_values.Object  # the arguments of its class
    calls: list[object] = field(default_factory=list)  # Keras's "inbound nodes", as each version spells them
    input_shape: object = None  # that it was built with
    layers: tuple["KerasLayer", ...] = ()  # of a model, or of the one that a TimeDistributed wraps

    @classmethod
    def parse(cls, serialized: json_values.Object) -> "KerasLayer":
        given = serialized.get("config")
        config = json_values.as_object(given)
        # Early Sequential models are a bare list. A layer of the user's own may keep anything under `layers`.
        listed = given if isinstance(given, list) else json_values.as_list(config.get("layers"))
        layers = tuple(cls.parse(each) for each in listed if isinstance(each, dict) and "class_name" in each)
        if serialized.get("class_name") == "TimeDistributed":
            layers = cls.parse(json_values.as_object(config.get("layer"))).layers
        return cls(
            class_name=json_values.as_text(serialized.get("class_name")),
            name=json_values.as_text(serialized.get("name") or config.get("name")),
            module=json_values.as_text(serialized.get("module", "keras")),
            config=config,
            calls=json_values.as_list(serialized.get("inbound_nodes")),
            input_shape=json_values.as_object(serialized.get("build_config")).get("input_shape"),
            layers=layers,
        )

    @property
    def is_functional(self) -> bool:
        return "output_layers" in self.config

    @property
    def is_graph(self) -> bool:
        """Whether it states how its layers are connected, which a model of the user's own class does not."""
        return bool(self.layers) and (self.is_functional or self.class_name == "Sequential")

    @property
    def is_frozen(self) -> bool:
        return self.config.get("trainable") is False

    @property
    def is_keras_own(self) -> bool:
        return self.module.partition(".")[0] in KERAS_PACKAGES

    @property
    def wrapped(self) -> "KerasLayer | None":
        """The layer inside a Bidirectional, a TimeDistributed or an RNN."""
        serialized = json_values.as_object(self.config.get("layer") or self.config.get("cell"))
        return KerasLayer.parse(serialized) if serialized else None

    @property
    def innermost_config(self) -> json_values.Object:
        """Its arguments, with those of the layer that it wraps."""
        wrapped = self.wrapped
        return self.config | wrapped.innermost_config if wrapped else self.config

    def walk(self, around: LayerName = ()) -> Iterator[tuple[LayerName, "KerasLayer"]]:
        """Yields every layer inside, at any depth, each before those inside it."""
        for layer in self.layers:
            yield (*around, layer.name), layer
            yield from layer.walk((*around, layer.name))
