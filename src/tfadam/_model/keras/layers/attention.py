"""Attention layers."""

from tfadam._model import ops
from tfadam._model.keras import initializers
from tfadam._model.keras.call import LayerCall, MaskedTensor, NotKnownError, tensors_in
from tfadam._model.keras.layers.core import zeroed
from tfadam._model.keras.layers.registry import layer
from tfadam._model.ops import EmptyRows
from tfadam._model.records import Node


def _attended(call: LayerCall, result: Node, returns_scores: bool) -> list[Node]:
    """Returns the attended values, and then the scores if they are asked for."""
    return [call.apply(ops.Item(number), result) for number in range(2)] if returns_scores else [result]


def _empty_rows_of_heads(call: LayerCall, takes_the_long_way: bool) -> EmptyRows:
    """From 3.7, Keras has a short way through `dot_product_attention`, for a call without dropout or scores."""
    if call.setting("softmax_robust_masking", False) or (call.dialect.since(3, 7) and not takes_the_long_way):
        return EmptyRows.MEAN
    return EmptyRows.ZEROS if call.dialect.since(3, 10) else EmptyRows.MEAN_BY_ROUNDING


@layer("MultiHeadAttention")
def _multi_head_attention(call: LayerCall) -> list[MaskedTensor]:
    call.sizes("num_heads", "key_dim", "value_dim", "use_bias", "output_shape")
    call.without_effect("query_shape", "key_shape", "value_shape", "flash_attention")
    call.only_by_default("use_gate", "sliding_window", "activity_regularizer")
    query, value, *keys = (*call.tensors, *tensors_in([call.keyword(name) for name in ("query", "value", "key")]))
    tensors = {"query": query, "key": keys[0] if keys else value, "value": value}
    weights = {part: call.weights("kernel", optional=["bias"], part=part) for part in (*tensors, "output")}
    axes = call.unshown_setting("attention_axes")
    if axes not in (None, 1, (1,)) or query.node.type.rank not in (None, 3):
        raise NotKnownError(f"it has attention_axes={axes}")
    if len(weights["output"]["kernel"].shape) != 3:
        raise NotKnownError(f"it has output_shape={call.setting('output_shape')}")
    for part, own in weights.items():
        initializers.count_fans_by_axes(own["kernel"], [0, 1] if part == "output" else [0], call.dialect)

    masks = {}
    for name, tensor in tensors.items():
        given = call.keyword(f"{name}_mask")
        masks[name] = call.constant(given) if given is not None else tensor.mask if call.dialect.since(2, 10) else None
    for tensor in tensors.values() if call.dialect.since(3, 8) else ():
        tensor.mask = None  # also for the layers that take this tensor later
    key_masks = list(dict.fromkeys(filter(None, [masks["key"], masks["value"]])))
    attention_mask = call.keyword("attention_mask")
    dropout, returns_scores = call.setting("dropout", 0.0), bool(call.keyword("return_attention_scores"))
    op = ops.Attention(
        key_dim=call.setting("key_dim"),
        is_causal=bool(call.keyword("use_causal_mask")),
        dropout=dropout,
        empty_rows=_empty_rows_of_heads(call, takes_the_long_way=bool(dropout or returns_scores)),
        returns_scores=returns_scores,
    )
    result = call.apply(
        op,
        *(call.apply(ops.Dense(), each.node, weights=weights[part], part=part) for part, each in tensors.items()),
        query_mask=masks["query"],
        key_mask=call.primitive("logical_and", *key_masks) if len(key_masks) > 1 else next(iter(key_masks), None),
        attention_mask=None if attention_mask is None else call.constant(attention_mask),
    )
    attended, *scores = _attended(call, result, returns_scores)
    y = call.apply(ops.Dense(axes=2), attended, weights=weights["output"], part="output")
    return [MaskedTensor(y, masks["query"]), *map(MaskedTensor, scores)]


@layer("(Additive|)Attention")
def _attention(call: LayerCall, additive: str) -> list[MaskedTensor]:
    if (mode := call.setting("score_mode", "dot")) != "dot":
        raise NotKnownError(f"it has score_mode={mode!r}")
    weight = call.weight("gamma", "0") if call.setting("use_scale") else None
    if call.setting("use_scale") and weight is None:
        raise NotKnownError("its scale is not in the file")
    if len(call.tensors) not in (2, 3) or any(each.node.type.rank not in (None, 3) for each in call.tensors):
        raise NotKnownError("it does not take two or three sequences")
    query, value, *keys = call.tensors
    given = call.keyword("mask") or (None, None)
    query_mask, value_mask = (each.mask if mask is None else mask.node for each, mask in zip((query, value), given))
    op = ops.Attention(
        is_additive=bool(additive),
        is_causal=bool(call.keyword("use_causal_mask")) | call.setting("causal", False),
        dropout=call.setting("dropout", 0.0),
        empty_rows=EmptyRows.ZEROS if call.dialect.since(3, 16) else EmptyRows.MEAN_BY_ROUNDING,
        returns_scores=bool(call.keyword("return_attention_scores")),
    )
    inputs = query.node, (keys[0] if keys else value).node, value.node
    result = call.apply(op, *inputs, weights={"scale": weight} if weight else None, key_mask=value_mask)
    y, *scores = _attended(call, result, op.returns_scores)
    return [MaskedTensor(zeroed(call, y, query_mask) if query_mask else y, query_mask), *map(MaskedTensor, scores)]
