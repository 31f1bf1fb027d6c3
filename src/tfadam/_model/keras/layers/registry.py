"""The table of the layers that we know, and what all of them have in common."""

import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tfadam._model.keras import objects
from tfadam._model.keras.call import LayerCall, MaskedTensor, NotKnownError, tensors_in
from tfadam._model.records import ActivityPenalty, Node, Regularizer

# It gets the call, and the groups of its pattern. It returns a bare node unless it decides on the mask itself.
_Function: TypeAlias = Callable[..., Node | MaskedTensor | list[MaskedTensor]]
ALWAYS, IN_KERAS_3, NEVER = (0,), (3,), (99,)


class Builder(NamedTuple):
    function: _Function
    passes_masks_since: tuple[int, ...]  # the first version of Keras in which its output has its input's mask


BUILDERS: dict[re.Pattern[str], Builder] = {}


def layer(class_names: str, passes_masks: tuple[int, ...] = NEVER) -> Callable[[_Function], _Function]:
    def enter(function: _Function) -> _Function:
        BUILDERS[re.compile(class_names)] = Builder(function, passes_masks)
        return function

    return enter


def build(call: LayerCall) -> list[MaskedTensor]:
    """Returns the layer's outputs. Raises NotKnownError unless all of its settings and weights are understood."""
    if not call.layer.is_keras_own:
        raise NotKnownError("it is of your own class")
    for pattern, builder in BUILDERS.items():
        if match := pattern.fullmatch(call.layer.class_name):
            result = builder.function(call, *match.groups())
            if isinstance(result, Node):
                passes_masks = call.dialect.since(*builder.passes_masks_since)
                result = MaskedTensor(result, call.tensors[0].mask if passes_masks else None)
            outputs = tensors_in(result)
            penalize_activity(call, outputs, call.unshown_setting("activity_regularizer"))
            call.check_all_was_read()
            return outputs
    raise NotKnownError("its code is your own" if call.layer.class_name == "Lambda" else "its class is unknown")


def penalize_activity(call: LayerCall, outputs: list[MaskedTensor], serialized: object) -> None:
    if regularizer := objects.regularizer_of(serialized):
        if call.dialect.is_standalone and len(call.site.path) > 1:  # it counted some twice, and some on the input
            regularizer = Regularizer(description="a nested model's activity regularizer before Keras 2.4")
        is_divided = call.dialect.divides_activity_by_the_batch
        call.findings.activity_penalties += [ActivityPenalty(each.node, regularizer, is_divided) for each in outputs]
