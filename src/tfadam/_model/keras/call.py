"""One call of a Keras layer, as the function that turns it into nodes sees it."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tfadam._model import ops
from tfadam._model.keras import initializers, objects
from tfadam._model.keras.dialect import Dialect
from tfadam._model.records import ActivityPenalty, Layer, Node, Weight
from tfadam._support import json_values
from tfadam.checkpoint._for_resuming import KerasLayer, LayerName

# Every layer may have these. They do not bear on what it computes, or the reader of the model uses them.
_OF_EVERY_LAYER = (
    "name", "trainable", "dtype", "autocast", "seed", "batch_input_shape", "batch_shape", "input_shape", "input_dtype",
    "input_dim", "input_length", "dynamic", "rng_type", "force_generator",
)  # fmt: skip
_KERAS_1_SPELLINGS = {
    "padding": "border_mode", "strides": "subsample", "rate": "p", "data_format": "dim_ordering",
    "pool_size": "pool_length", "recurrent_activation": "inner_activation", "units": "output_dim",
    "filters": "nb_filter", "use_bias": "bias", "kernel_initializer": "init", "kernel_regularizer": "W_regularizer",
    "bias_regularizer": "b_regularizer", "kernel_constraint": "W_constraint", "bias_constraint": "b_constraint",
    "embeddings_initializer": "init", "gamma_initializer": "gamma_init", "beta_initializer": "beta_init",
}  # fmt: skip
_REQUIRED: Any = object()


class NotKnownError(Exception):
    """A layer, or this use of it, is not one that we can run. The message says why, as in "it has lora_rank=4"."""


@dataclass(eq=False)
class MaskedTensor:
    node: Node
    mask: Node | None = None  # which times are not padding; a later layer may take it away


class OwnedWeight(NamedTuple):
    weight: Weight
    role: str  # such as "kernel"
    part: str  # "forward" or "backward"; "query", "key", "value" or "output"; or empty


@dataclass
class Findings:
    """What all calls in one model share."""

    dialect: Dialect
    layers: dict[Hashable, Layer] = field(default_factory=dict)  # those with weights, which may be called again
    activity_penalties: list[ActivityPenalty] = field(default_factory=list)


class Site(NamedTuple):
    """Where a call is, and what the calls around it pass on."""

    path: LayerName = ()
    call: tuple[int, ...] = ()
    training: bool | None = None
    sequence: Node | None = None  # the input of a TimeDistributed that calls its layer for each time


@dataclass
class LayerCall:
    """It notes which settings, keywords and weights were read: one that was not may change what the layer computes."""

    layer: KerasLayer
    site: Site
    arguments: Sequence[Any]
    unread_keywords: dict[str, Any]
    unread_weights: list[OwnedWeight]
    findings: Findings
    call_model: Callable[[KerasLayer, Site, Sequence[Any]], list[MaskedTensor]]
    kind: str  # the class of the outermost of the layers that wrap each other
    part: str = ""
    shown: dict[str, object] = field(default_factory=dict)
    accounted_for: set[str] = field(default_factory=lambda: set(_OF_EVERY_LAYER))

    @property
    def dialect(self) -> Dialect:
        return self.findings.dialect

    def within(self, layer: KerasLayer, arguments: Sequence[Any], part: str | None = None) -> "LayerCall":
        """Returns the call of a layer that this one wraps, which takes over the keywords and that part's weights."""
        weights = [each for each in self.unread_weights if part in (None, each.part)]
        self.unread_weights[:] = [each for each in self.unread_weights if each not in weights]
        return dataclasses.replace(
            self,
            layer=layer,
            arguments=arguments,
            unread_weights=[each._replace(part="") for each in weights] if part else weights,
            part=part or self.part,
            accounted_for=set(_OF_EVERY_LAYER),
        )

    # Its arguments

    @property
    def tensors(self) -> list[MaskedTensor]:
        return tensors_in(self.arguments)

    @property
    def x(self) -> Node:
        if len(self.tensors) != 1:
            raise NotKnownError(f"it takes {len(self.tensors)} tensors")
        return self.tensors[0].node

    @property
    def rank(self) -> int:
        rank = self.tensors[0].node.type.rank
        if rank is None:
            raise NotKnownError("the shape of its input is unknown")
        return rank

    def keyword(self, name: str) -> Any:
        return self.unread_keywords.pop(name, None)

    def mask(self) -> Node | None:
        """Returns the mask that is given, or else the one that comes with the first input.

        Keras 3 hands that one to a layer only if no other argument, such as a first state, has a tensor.
        """
        given = self.keyword("mask")
        first = given[0] if isinstance(given, tuple) and given else given
        if first is not None:
            return self.constant(first)
        has_other_tensors = tensors_in([self.arguments[1:], self.unread_keywords])
        return None if has_other_tensors and self.dialect.is_keras_3 else self.tensors[0].mask

    # Its settings

    def setting(self, name: str, default: Any = _REQUIRED) -> Any:
        """Returns a setting. Without a default it must be there, or the class is another of the same name."""
        value = self.unshown_setting(name)
        if value is None and default is _REQUIRED:
            raise NotKnownError(f"it has no {name}")
        if value is not None and type(default) in (int, float):
            _check_is_numeric(name, value)
        if value is not None:
            self.shown[name] = value
        return default if value is None else value

    def number(self, name: str) -> Any:
        """Returns a setting that must be there, and be one number or several."""
        value = self.setting(name)
        _check_is_numeric(name, value)
        return value

    def unshown_setting(self, name: str) -> Any:
        stored_name = name if name in self.layer.config else _KERAS_1_SPELLINGS.get(name, name)
        self.accounted_for.update([name, stored_name])
        return json_values.plain_value(self.layer.config.get(stored_name))

    def for_each_axis(self, name: str, rank: int, default: Any = 1) -> tuple[Any, ...]:
        value = self.setting(name, default)
        return value if isinstance(value, tuple) else (value,) * rank

    def sizes(self, *names: str) -> None:
        """Accounts for settings that the shapes of the weights tell too."""
        for name in names:
            self.setting(name, None)

    def without_effect(self, *names: str) -> None:
        for name in names:
            self.unshown_setting(name)

    def only_by_default(self, *names: str) -> None:
        for name in names:
            if value := self.unshown_setting(name):
                raise NotKnownError(f"it has {name}={value!r:.40}")

    # Its weights

    def weights(self, *needed: str, optional: Sequence[str] = (), part: str = "") -> dict[str, Weight]:
        found = {role: weight for role in (*needed, *optional) if (weight := self.weight(role, part=part))}
        if missing := [role for role in needed if role not in found]:
            raise NotKnownError(f"its {missing[0]} is not in the file")
        return found

    def weight(self, role: str, *other_roles: str, part: str = "") -> Weight | None:
        """Takes a weight, and gives it the initializer, the regularizer and the constraint of its role."""
        prefix = role if role == "kernel" else role.removesuffix("_kernel")
        initializer, regularizer, constraint = (
            self.unshown_setting(f"{prefix}_{kind}") for kind in ("initializer", "regularizer", "constraint")
        )
        owned = next(
            (each for each in self.unread_weights if each.part == part and each.role in (role, *other_roles)), None
        )
        if owned is None:
            return None
        self.unread_weights.remove(owned)
        weight = owned.weight
        is_penalized = weight.trainable or not self.dialect.is_keras_3
        weight.initializer = initializers.read(initializer, weight, self.dialect) if initializer else None
        weight.penalties = [penalty] if is_penalized and (penalty := objects.regularizer_of(regularizer)) else []
        weight.constraints = [objects.object_of(constraint)] if constraint else []
        return weight

    # Its nodes

    def apply(
        self,
        op: ops.Op,
        *inputs: Node,
        weights: Mapping[str, Weight] | None = None,
        part: str = "",
        **named: Node | None,
    ) -> Node:
        layer = Layer(self.site.path, op, weights or {}, self.kind, part or self.part, self.shown)
        if weights:
            layer = self.findings.layers.setdefault((op, *weights.values()), layer)
        masks = {name: each for name, each in named.items() if each is not None}
        node = Node(layer, inputs, masks, training=self.site.training, call=self.site.call)
        node.type = node.infer_type()
        return node

    def primitive(self, function: str, *inputs: Node, **attributes: object) -> Node:
        return self.apply(ops.Primitive(function, attributes), *inputs)

    def constant(self, value: object) -> Node:
        if isinstance(value, MaskedTensor):
            return value.node
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise NotKnownError(f"it takes {value!r:.40}")
        return self.apply(ops.Constant(array))

    def check_all_was_read(self) -> None:
        """A setting that we do not know is taken to be at its default if it is None, False, zero or empty."""
        self.only_by_default(*(name for name in self.layer.config if name not in self.accounted_for))
        for name, value in self.unread_keywords.items():
            if value and name not in ("name", "mask"):
                raise NotKnownError(f"it is called with {name}")
        if self.unread_weights:
            raise NotKnownError(f"it has the weight {self.unread_weights[0].weight.key!r}")


def _check_is_numeric(name: str, value: object) -> None:
    if np.asarray(value).dtype.kind not in "biuf":
        raise NotKnownError(f"its {name} is no number")


def tensors_in(value: object) -> list[MaskedTensor]:
    if isinstance(value, MaskedTensor):
        return [value]
    if isinstance(value, (list, tuple, dict)):
        return [found for each in (value.values() if isinstance(value, dict) else value) for found in tensors_in(each)]
    return []
