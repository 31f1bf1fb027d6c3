"""Keras's layers as nodes: a function for each family of classes."""

import re
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tfadam._graph.graph import Node
from tfadam._graph.keras_call import LayerCall, MaskedNode, NotKnownError, tensors_in
from tfadam._graph.operations.recurrent import Activation
from tfadam._support import json_values

# It gets the groups of its pattern. A bare node is one output that has no mask.
_Builder: TypeAlias = Callable[..., Node | MaskedNode | list[MaskedNode]]
_BUILDERS: dict[re.Pattern[str], _Builder] = {}
_ACTIVATIONS = {
    "linear": "identity", "swish": "silu", "hard_swish": "hard_silu", "exponential": "exp",
    **{name: name for name in ("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "hard_silu", "mish")},
    **{name: name for name in ("tanh", "sigmoid", "softmax", "log_softmax", "softplus", "softsign")},
}  # fmt: skip
_MERGES = {"Add": "add", "Subtract": "subtract", "Multiply": "multiply", "Average": "average", "Maximum": "maximum",
           "Minimum": "minimum"}  # fmt: skip


def build(class_name: str, call: LayerCall) -> list[MaskedNode]:
    """Returns the layer's outputs. Raises NotKnownError unless all of its settings and weights are understood."""
    for pattern, builder in _BUILDERS.items():
        if match := pattern.fullmatch(class_name):
            result = builder(call, *match.groups())
            call.check_all_was_read()
            return [MaskedNode(result)] if isinstance(result, Node) else tensors_in(result)
    raise NotKnownError


def _layer(class_names: str) -> Callable[[_Builder], _Builder]:
    def register(builder: _Builder) -> _Builder:
        _BUILDERS[re.compile(class_names)] = builder
        return builder

    return register


def _activation(call: LayerCall, setting: str = "activation", default: str = "linear") -> Activation:
    name = call.setting(setting, default)
    if (
        isinstance(name, dict)
        and name.get("class_name") == "function"
        and str(name.get("module")).startswith(("keras", "tensorflow"))
    ):
        name = name.get("config")
    if name == "hard_sigmoid":
        return Activation("hard_sigmoid", {"slope": 1 / 6 if call.is_keras_3 else 0.2})
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise NotKnownError
    return Activation(_ACTIVATIONS[name], {})


def _activated(call: LayerCall, y: Node) -> Node:
    try:
        op, attributes = _activation(call)
    except NotKnownError:  # the layer itself can still be checked
        return call.node("unknown", y, kind="its activation")
    return y if op == "identity" else call.node(op, y, **attributes)


def _with_channels_last(call: LayerCall, compute: Callable[[Node], Node]) -> Node:
    data_format = call.setting("data_format", "channels_last")
    if data_format in ("channels_last", "tf"):
        return compute(call.x)
    if data_format != "channels_first":  # Theano also flips its kernels
        raise NotKnownError
    y = compute(call.node("move_axis", call.x, source=1, destination=-1))
    return call.node("move_axis", y, source=-1, destination=1)


@_layer("Dense")
def _dense(call: LayerCall) -> MaskedNode:
    y = call.node("dense", call.x, kernel=call.needed_weight("kernel"), bias=call.weight("bias"))
    return MaskedNode(_activated(call, y), call.mask)


@_layer("EinsumDense")
def _einsum_dense(call: LayerCall) -> MaskedNode:
    equation = call.setting("equation")
    if not equation.endswith(call.setting("bias_axes", "")):
        raise NotKnownError
    y = call.node("einsum", call.x, kernel=call.needed_weight("kernel"), bias=call.weight("bias"), equation=equation)
    return MaskedNode(_activated(call, y), call.mask)


@_layer(r"(Depthwise|Separable|)Conv(?:olution)?([123])D(Transpose|)")
def _convolution(call: LayerCall, prefix: str, dimensions: str, transpose: str) -> Node:
    rank = int(dimensions)
    window = {
        "strides": call.for_each_axis("strides", rank),
        "padding": call.setting("padding", "valid"),
        "dilation_rate": call.for_each_axis("dilation_rate", rank),
    }
    kernel, bias = call.needed_weight("kernel", "depthwise_kernel"), call.weight("bias")

    def compute(x: Node) -> Node:
        if transpose:
            extra = call.setting("output_padding") and call.for_each_axis("output_padding", rank)
            return call.node("transposed_convolution", x, kernel=kernel, bias=bias, output_padding=extra, **window)
        if prefix != "Separable":
            return call.node(
                "depthwise_convolution" if prefix else "convolution", x, kernel=kernel, bias=bias, **window
            )
        y = call.node("depthwise_convolution", x, kernel=kernel, **window)
        ones, pointwise = (1,) * rank, call.needed_weight("pointwise_kernel")
        return call.node(
            "convolution", y, kernel=pointwise, bias=bias, strides=ones, padding="valid", dilation_rate=ones
        )

    return _activated(call, _with_channels_last(call, compute))


@_layer(r"(Max|Average|Avg)Pool(?:ing)?([123])D")
def _pooling(call: LayerCall, kind: str, rank: str) -> Node:
    window = call.for_each_axis("pool_size", int(rank), 2)
    strides, padding = call.for_each_axis("strides", int(rank), window), call.setting("padding", "valid")
    op = "max_pool" if kind == "Max" else "average_pool"
    return _with_channels_last(call, lambda x: call.node(op, x, window=window, strides=strides, padding=padding))


@_layer(r"Global(Max|Average|Avg)Pool(?:ing)?([123])D")
def _global_pooling(call: LayerCall, kind: str, rank: str) -> Node:
    axis, keepdims, mask = tuple(range(1, int(rank) + 1)), call.setting("keepdims", False), call.mask
    if kind != "Max" and rank == "1" and mask:
        return _with_channels_last(call, lambda x: call.node("masked_mean", x, mask=mask, keepdims=keepdims))
    return _with_channels_last(
        call, lambda x: call.node("max" if kind == "Max" else "mean", x, axis=axis, keepdims=keepdims)
    )


@_layer(r"(ZeroPadding|Cropping)([123])D")
def _padding(call: LayerCall, kind: str, rank: str) -> Node:
    given = np.array(call.setting("padding" if kind == "ZeroPadding" else "cropping"))
    pairs = np.broadcast_to(given[:, None] if given.ndim == 1 and rank != "1" else given, (int(rank), 2))
    widths = ((0, 0), *map(tuple, pairs.tolist()), (0, 0))
    return _with_channels_last(call, lambda x: call.node("pad" if kind == "ZeroPadding" else "crop", x, widths=widths))


@_layer(r"UpSampling([123])D")
def _upsampling(call: LayerCall, rank: str) -> Node:
    method, factors = call.setting("interpolation", "nearest"), call.for_each_axis("size", int(rank), 2)
    return _with_channels_last(
        call, lambda x: call.node("resize", x, method=method, factors=factors, half_pixel_centers=True)
    )


@_layer("Resizing")
def _resizing(call: LayerCall) -> Node:
    method, size = call.setting("interpolation", "bilinear"), (call.setting("height"), call.setting("width"))
    call.setting("fill_mode")  # it matters only with pad_to_aspect_ratio
    return _with_channels_last(
        call, lambda x: call.node("resize", x, method=method, size=size, half_pixel_centers=True)
    )


@_layer("Rescaling")
def _rescaling(call: LayerCall) -> MaskedNode:
    return MaskedNode(
        call.node("rescale", call.x, scale=call.setting("scale"), offset=call.setting("offset")), call.mask
    )


@_layer("Normalization")
def _normalization(call: LayerCall) -> MaskedNode:
    given = {"moving_mean": call.setting("mean"), "moving_variance": call.setting("variance")}
    if None in given.values():
        statistics = {role: call.needed_weight(role, role.removeprefix("moving_")) for role in given}
        axis = call.for_each_axis("axis", 1, ())
        return MaskedNode(call.node("normalization", call.x, axis=axis, **statistics), call.mask)
    if call.for_each_axis("axis", 1, -1) == (1,):
        raise NotKnownError
    mean, deviation = np.array(given["moving_mean"]), np.maximum(np.sqrt(given["moving_variance"]), 1e-7)
    return MaskedNode(
        call.node("rescale", call.x, scale=(1 / deviation).tolist(), offset=(-mean / deviation).tolist()), call.mask
    )


@_layer(r"(Batch|SyncBatch|Layer|Group|RMS)Normalization(?:V[12])?")
def _norm(call: LayerCall, kind: str) -> MaskedNode:
    axis, epsilon = call.for_each_axis("axis", 1, -1), call.setting("epsilon")
    common = {"epsilon": epsilon, "gamma": call.weight("gamma"), "beta": call.weight("beta")}
    if kind == "Group":
        if axis != (-1,):
            raise NotKnownError
        y = call.node("group_norm", call.x, groups=call.setting("groups"), **common)
    elif kind.endswith("Batch"):
        statistics = {role: call.needed_weight(role) for role in ("moving_mean", "moving_variance")}
        y = call.node("batch_norm", call.x, axis=axis, **common, **statistics)
    else:
        y = call.node("layer_norm" if kind == "Layer" else "rms_norm", call.x, axis=axis, **common)
    return MaskedNode(y, call.mask)


@_layer("UnitNormalization")
def _unit_norm(call: LayerCall) -> MaskedNode:
    return MaskedNode(call.node("unit_norm", call.x, axis=call.setting("axis")), call.mask)


@_layer("Activation")
def _bare_activation(call: LayerCall) -> MaskedNode:
    return MaskedNode(_activated(call, call.x), call.mask)


@_layer("(ReLU|LeakyReLU|ELU|Softmax|PReLU)")
def _advanced_activation(call: LayerCall, kind: str) -> MaskedNode:
    if kind == "ReLU":
        y = call.node(
            "relu",
            call.x,
            **{name: call.setting(name) or None for name in ("max_value", "negative_slope", "threshold")},
        )
    elif kind == "LeakyReLU":
        y = call.node(
            "leaky_relu", call.x, negative_slope=round(call.setting("negative_slope", call.setting("alpha")), 7)
        )
    elif kind == "ELU":
        y = call.node("elu", call.x, alpha=call.setting("alpha"))
    elif kind == "PReLU":
        y = call.node("prelu", call.x, alpha=call.needed_weight("alpha", "alphas", "0", "kernel"))
    else:
        y = call.node("softmax", call.x, axis=call.setting("axis"))
    return MaskedNode(y, call.mask)


@_layer(r"(?:Spatial|Alpha|Gaussian|)Dropout(?:[123]D)?")
def _dropout(call: LayerCall) -> MaskedNode:
    call.setting("data_format")
    return MaskedNode(call.node("dropout", call.x, rate=call.setting("rate")), call.mask)


@_layer("Identity|GaussianNoise|ActivityRegularization|Random(?:Flip|Rotation|Zoom|Translation|Contrast|Brightness)")
def _idle_in_inference(call: LayerCall) -> MaskedNode:
    call.read_all_settings()
    return MaskedNode(call.node("identity", call.x), call.mask)


@_layer("Flatten")
def _flatten(call: LayerCall) -> Node:
    x = call.x
    if call.setting("data_format") == "channels_first":
        x = call.node("move_axis", x, source=1, destination=-1)
    return call.node("reshape", x, shape=(-1,), keeps_batch=True)


@_layer("Reshape")
def _reshape(call: LayerCall) -> Node:
    return call.node("reshape", call.x, shape=call.setting("target_shape"), keeps_batch=True)


@_layer("Permute")
def _permute(call: LayerCall) -> Node:
    return call.node("transpose", call.x, axes=(0, *call.setting("dims")))


@_layer("RepeatVector")
def _repeat_vector(call: LayerCall) -> Node:
    return call.node("tile", call.node("expand_dims", call.x, axis=1), multiples=(1, call.setting("n"), 1))


@_layer(f"({'|'.join(_MERGES)}|Concatenate)")
def _merge(call: LayerCall, kind: str) -> MaskedNode:
    inputs = [tensor.node for tensor in call.tensors]
    masks = [tensor.mask for tensor in call.tensors if tensor.mask]
    if kind != "Concatenate":
        y = call.node(_MERGES[kind], *inputs)
    else:
        y = call.node("concatenate", *inputs, axis=call.setting("axis", -1))
    if len(set(masks)) > 1 or (masks and y.attributes.get("axis") == 1):  # each version joins them in its own way
        return MaskedNode(y, call.node("unknown", *masks, kind="a merge of masks"))
    return MaskedNode(y, masks[0] if masks else None)


@_layer("Dot")
def _dot(call: LayerCall) -> Node:
    axes, inputs = call.for_each_axis("axes", 2), [tensor.node for tensor in call.tensors]
    if call.setting("normalize"):
        inputs = [call.node("unit_norm", x, axis=axis) for x, axis in zip(inputs, axes)]
    return call.node("dot", *inputs, axes=axes)


@_layer("Embedding")
def _embedding(call: LayerCall) -> MaskedNode:
    y = call.node("embedding", call.x, embeddings=call.needed_weight("embeddings", "kernel"))
    return MaskedNode(y, call.node("not_equal", call.x, call.constant(0)) if call.setting("mask_zero") else None)


@_layer("Masking")
def _masking(call: LayerCall) -> MaskedNode:
    mask = call.node("any", call.node("not_equal", call.x, call.constant(call.setting("mask_value", 0.0))), axis=-1)
    return MaskedNode(call.node("multiply", call.x, call.node("expand_dims", mask, axis=-1)), mask)


@_layer("(CuDNN|)(LSTM|GRU|SimpleRNN)")
def _recurrent(call: LayerCall, cudnn: str, cell: str) -> list[MaskedNode]:
    x, *states = (tensor.node for tensor in (*call.tensors, *tensors_in(call.keyword("initial_state"))))
    kernels = {role: call.needed_weight(role) for role in ("kernel", "recurrent_kernel")}
    if cudnn:
        kernels = {
            role: call.node("from_cudnn", each, gates=4 if cell == "LSTM" else 3) for role, each in kernels.items()
        }
    call.setting("stateful")  # a port starts from zeros too
    mask = call.mask
    results = call.node(
        "recurrent",
        x,
        *states,
        cell=cell,
        bias=call.weight("bias"),
        mask=mask,
        activation=_activation(call, default="tanh"),
        recurrent_activation=None if cell == "SimpleRNN" else _activation(call, "recurrent_activation", "sigmoid"),
        reset_after=call.setting("reset_after", bool(cudnn)) if cell == "GRU" else None,
        **{
            name: call.setting(name) or None
            for name in ("go_backwards", "zero_output_for_mask", "dropout", "recurrent_dropout")
        },
        **kernels,
    )
    sequence, *last_states = (call.node("item", results, number=number) for number in range(3 if cell == "LSTM" else 2))
    output = MaskedNode(sequence, mask) if call.setting("return_sequences") else MaskedNode(last_states[0])
    return [output, *map(MaskedNode, last_states if call.setting("return_state") else ())]


@_layer("RNN")
def _around_a_cell(call: LayerCall) -> list[MaskedNode]:
    cell = json_values.as_object(call.setting("cell"))
    names = ("return_sequences", "return_state", "go_backwards", "stateful", "zero_output_for_mask")
    config = json_values.as_object(cell.get("config")) | {name: call.setting(name) for name in names}
    return _wrapped(
        call, {"class_name": json_values.as_text(cell.get("class_name")).removesuffix("Cell"), "config": config}
    )


def _wrapped(
    call: LayerCall, layer: json_values.Object, part: str | None = None, **overrides: object
) -> list[MaskedNode]:
    inner = call.within(json_values.as_object(layer.get("config")) | overrides, part)
    return build(json_values.as_text(layer.get("class_name")), inner)


@_layer("Bidirectional")
def _bidirectional(call: LayerCall) -> list[MaskedNode]:
    if len(call.tensors) > 1 or call.keyword("initial_state"):
        raise NotKnownError
    layer = json_values.as_object(call.setting("layer"))
    config = json_values.as_object(layer.get("config"))
    is_sequence = bool(config.get("return_sequences"))
    backward_layer = call.setting("backward_layer") or layer | {
        "config": config | {"go_backwards": not config.get("go_backwards")}
    }
    forward, *forward_states = _wrapped(call, layer, "forward", zero_output_for_mask=is_sequence)
    backward, *backward_states = _wrapped(call, backward_layer, "backward", zero_output_for_mask=is_sequence)
    both = [forward.node, call.node("reverse", backward.node, axis=1) if is_sequence else backward.node]
    merge = {"concat": "concatenate", "sum": "add", "mul": "multiply", "ave": "average", None: None}[
        call.setting("merge_mode")
    ]
    outputs = [call.node(merge, *both)] if merge else both
    return [*(MaskedNode(each, forward.mask) for each in outputs), *forward_states, *backward_states]


@_layer("TimeDistributed")
def _time_distributed(call: LayerCall) -> MaskedNode:
    x, mask = call.x, call.mask
    call.arguments = [MaskedNode(call.node("merge_time", x))]
    call.keyword("mask")
    (y,) = _wrapped(call, json_values.as_object(call.setting("layer")))
    return MaskedNode(call.node("split_time", y.node, call.node("shape", x)), mask)


@_layer("MultiHeadAttention")
def _multi_head_attention(call: LayerCall) -> MaskedNode:
    query, value, *keys = (*call.tensors, *tensors_in([call.keyword("value"), call.keyword("key")]))
    if call.for_each_axis("attention_axes", 1) != (1,):
        raise NotKnownError
    call.setting("num_heads")

    def projected(part: str, x: Node, axes: int | None = None) -> Node:
        return call.node(
            "dense", x, kernel=call.needed_weight("kernel", part=part), bias=call.weight("bias", part=part), axes=axes
        )

    masks = {name: tensors_in(call.keyword(f"{name}_mask")) for name in ("query", "key", "value", "attention")}
    attended = call.node(
        "attention",
        projected("query", query.node),
        projected("key", (keys[0] if keys else value).node),
        projected("value", value.node),
        key_dim=call.setting("key_dim"),
        value_mask=masks["value"][0].node if masks["value"] else value.mask,
        attention_mask=masks["attention"][0].node if masks["attention"] else None,
        is_causal=call.keyword("use_causal_mask") or None,
        dropout=call.setting("dropout") or None,
    )
    return MaskedNode(projected("output", attended, axes=2), query.mask)


@_layer("Attention")
def _attention(call: LayerCall) -> MaskedNode:
    query, value, *keys = call.tensors
    if call.setting("score_mode", "dot") != "dot":
        raise NotKnownError
    y = call.node(
        "attention",
        query.node,
        (keys[0] if keys else value).node,
        value.node,
        scale=call.needed_weight("gamma", "0") if call.setting("use_scale") else None,
        value_mask=value.mask,
        is_causal=call.keyword("use_causal_mask") or call.setting("causal") or None,
        dropout=call.setting("dropout") or None,
    )
    return MaskedNode(y, query.mask)
