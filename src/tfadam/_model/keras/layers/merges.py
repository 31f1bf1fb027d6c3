"""The layers that join several tensors, and their masks."""

import functools

from tfadam._model.keras.call import LayerCall, MaskedTensor, NotKnownError
from tfadam._model.keras.layers.core import zeroed
from tfadam._model.keras.layers.registry import layer
from tfadam._model.records import Node


def _joined_masks(call: LayerCall) -> Node | None:
    masks = list(dict.fromkeys(each.mask for each in call.tensors if each.mask))
    if not masks or call.dialect.loses_masks_in_merges:
        return None
    if call.dialect.joins_masks_by_or and not all(each.mask for each in call.tensors):
        return None
    function = "logical_or" if call.dialect.joins_masks_by_or else "logical_and"
    return functools.reduce(functools.partial(call.primitive, function), masks)


def _of_equal_rank(call: LayerCall, inputs: list[Node]) -> list[Node]:
    """Keras puts the new axes of an input of lower rank after the batch, where NumPy would put them in front."""
    highest = max(each.type.rank or 0 for each in inputs)
    expanded = []
    for x in inputs:
        new_axes = tuple(range(1, 1 + highest - (x.type.rank or highest)))
        expanded.append(call.primitive("expand_dims", x, axis=new_axes) if new_axes else x)
    return expanded


@layer("(Add|Subtract|Multiply|Average|Maximum|Minimum)")
def _elementwise(call: LayerCall, kind: str) -> MaskedTensor:
    inputs, mask = [each.node for each in call.tensors], _joined_masks(call)
    skips_masked = call.dialect.joins_masks_by_or and any(each.mask for each in call.tensors)
    if skips_masked and kind in ("Maximum", "Minimum"):
        raise NotKnownError("it takes a mask")
    if skips_masked and kind == "Multiply":
        y = call.primitive("multiply", *_of_equal_rank(call, [_one_where_masked(call, each) for each in call.tensors]))
        return MaskedTensor(zeroed(call, y, mask) if mask else y, mask)
    return MaskedTensor(call.primitive(kind.lower(), *_of_equal_rank(call, inputs)), mask)


def _one_where_masked(call: LayerCall, tensor: MaskedTensor) -> Node:
    if tensor.mask is None:
        return tensor.node
    return call.primitive("where", call.primitive("expand_dims", tensor.mask, axis=-1), tensor.node, call.constant(1.0))


@layer("Concatenate")
def _concatenate(call: LayerCall) -> MaskedTensor:
    axis = call.number("axis")
    y = call.primitive("concatenate", *(each.node for each in call.tensors), axis=axis)
    has_masks = any(each.mask for each in call.tensors) and not call.dialect.loses_masks_in_merges
    if not has_masks or axis in (-1, call.rank - 1):
        return MaskedTensor(y, _joined_masks(call))

    def mask_of(tensor: MaskedTensor) -> Node:
        first_feature = call.primitive("subscript", tensor.node, index=(..., 0))
        return tensor.mask or call.primitive("cast", call.primitive("ones_like", first_feature), dtype="bool")

    return MaskedTensor(y, call.primitive("concatenate", *map(mask_of, call.tensors), axis=axis % call.rank))


@layer("Dot")
def _dot(call: LayerCall) -> Node:
    axes, inputs = call.for_each_axis("axes", 2), [each.node for each in call.tensors]
    if any((each.type.rank or 0) > 3 for each in inputs):
        raise NotKnownError("it takes tensors of more than three axes")
    if call.setting("normalize", False):
        inputs = [call.primitive("unit_norm", x, axis=axis) for x, axis in zip(inputs, axes)]
    return call.primitive("dot", *inputs, axes=axes)
