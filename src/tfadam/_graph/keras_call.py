"""One call of a Keras layer, as the function that turns it into nodes sees it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfadam._graph.graph import KerasWeight, Node
from tfadam._support import json_values

# These do not bear on what a layer computes from its weights, whose shapes tell the rest.
_WITHOUT_EFFECT = re.compile(
    r"name|trainable|dtype|autocast|seed|(batch_)?input_(shape|dim|length|dtype)|batch_shape|(.*_)?(init|initializer)"
    r"|(.*_)?(regularizer|constraint)|units|filters|kernel_size|groups|depth_multiplier|output_dim|nb_(filter|row|col)"
    r"|(use_)?bias|center|scale|momentum|synchronized|implementation|unroll|unit_forget_bias|noise_shape|use_cudnn"
    r"|num_heads|value_dim|(query|key|value|output)_shape|renorm_momentum|lora_alpha|shared_axes|fused"
)
_KERAS_1_ARGUMENTS = {
    "padding": "border_mode", "strides": "subsample", "rate": "p", "data_format": "dim_ordering",
    "pool_size": "pool_length", "recurrent_activation": "inner_activation",
}  # fmt: skip


class NotKnownError(Exception):
    """A layer, or this use of it, is not one that we can run."""


class MaskedNode(NamedTuple):
    node: Node
    mask: Node | None = None  # which times are not padding


class LayerCall:
    """One call of a layer.

    It notes which settings and weights were read: one that was not may change what the layer computes.
    """

    def __init__(
        self,
        name: str,
        config: json_values.Object,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        weights: Sequence[tuple[KerasWeight, Node]],
        is_keras_3: bool,
    ) -> None:
        self.name = name
        self.arguments = arguments
        self.is_keras_3 = is_keras_3
        self.settings_read: dict[str, object] = {}
        self._config = config
        self._unread_keywords = {key: value for key, value in keywords.items() if value is not None}
        self._unread_weights = list(weights)

    def within(self, config: json_values.Object, part: str | None = None) -> "LayerCall":
        """Returns the call of a layer that this one wraps, which takes over the keywords and that part's weights."""
        weights = [(each._replace(part=""), node) for each, node in self._unread_weights if part in (None, each.part)]
        self._unread_weights = [pair for pair in self._unread_weights if part not in (None, pair[0].part)]
        inner = LayerCall(self.name, config, self.arguments, self._unread_keywords, weights, self.is_keras_3)
        inner.settings_read = self.settings_read
        return inner

    @property
    def tensors(self) -> list[MaskedNode]:
        return tensors_in(self.arguments)

    @property
    def x(self) -> Node:
        (only,) = self.tensors
        return only.node

    @property
    def mask(self) -> Node | None:
        given = tensors_in(self.keyword("mask"))
        return given[0].node if given else self.tensors[0].mask

    def setting(self, name: str, default: Any = None) -> Any:
        stored_name = name if name in self._config else _KERAS_1_ARGUMENTS.get(name, name)
        value = json_values.plain_value(self._config.get(stored_name))
        self.settings_read[stored_name] = value
        return default if value is None else value

    def read_all_settings(self) -> None:
        for name in self._config:
            if not _WITHOUT_EFFECT.fullmatch(name):
                self.setting(name)

    def for_each_axis(self, name: str, rank: int, default: Any = 1) -> tuple[Any, ...]:
        value = self.setting(name, default)
        return value if isinstance(value, tuple) else (value,) * rank

    def keyword(self, name: str) -> Any:
        return self._unread_keywords.pop(name, None)

    def weight(self, *roles: str, part: str = "") -> Node | None:
        for pair in self._unread_weights:
            if pair[0].role in roles and pair[0].part == part:
                self._unread_weights.remove(pair)
                return pair[1]
        return None

    def needed_weight(self, *roles: str, part: str = "") -> Node:
        weight = self.weight(*roles, part=part)
        if weight is None:
            raise NotKnownError
        return weight

    def node(self, op: str, /, *inputs: Node, **keywords: object) -> Node:
        return Node.of(self.name, op, *inputs, **keywords)

    def constant(self, value: object) -> Node:
        if isinstance(value, MaskedNode):
            return value.node
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise NotKnownError
        return self.node("constant", value=array)

    def check_all_was_read(self) -> None:
        unread_settings = [
            name
            for name, value in self._config.items()
            if value and name not in self.settings_read and not _WITHOUT_EFFECT.fullmatch(name)
        ]
        unread_keywords = [
            name
            for name, value in self._unread_keywords.items()
            if name not in ("training", "name", "mask") and (value or tensors_in(value))
        ]
        if unread_settings or unread_keywords or self._unread_weights:
            raise NotKnownError


def tensors_in(value: object) -> list[MaskedNode]:
    if isinstance(value, MaskedNode):
        return [value]
    if isinstance(value, (list, tuple, dict)):
        return [
            tensor for each in (value.values() if isinstance(value, dict) else value) for tensor in tensors_in(each)
        ]
    return []
