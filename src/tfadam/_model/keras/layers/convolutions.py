"""Convolutions, pooling, and the layers that pad, crop or resize an image."""

from collections.abc import Callable

import numpy as np

from tfadam._model import ops
from tfadam._model.keras.call import LayerCall, NotKnownError
from tfadam._model.keras.layers.core import accounts_for_compression, activated
from tfadam._model.keras.layers.registry import layer
from tfadam._model.records import Node


def with_channels_last(call: LayerCall, compute: Callable[[Node], Node]) -> Node:
    data_format = call.setting("data_format", "channels_last")
    if data_format in ("channels_last", "tf"):
        return compute(call.x)
    if data_format != "channels_first":  # Theano also flips its kernels
        raise NotKnownError(f"it has data_format={data_format!r}")
    y = compute(call.primitive("move_axis", call.x, source=1, destination=-1))
    return call.primitive("move_axis", y, source=-1, destination=1)


def _padding(call: LayerCall) -> str:
    padding = call.setting("padding", "valid").lower()
    if padding not in ("valid", "same", "causal"):
        raise NotKnownError(f"it has padding={padding!r}")
    return padding


@layer(r"(Depthwise|Separable|)Conv(?:olution)?([123])D(Transpose|)")
def _convolution(call: LayerCall, prefix: str, dimensions: str, transpose: str) -> Node:
    if call.dialect.is_on_theano:
        raise NotKnownError("Theano ran it, which flips a kernel and pads in its own way")
    rank = int(dimensions)
    call.sizes("filters", "kernel_size", "nb_row", "nb_col", "groups", "depth_multiplier", "use_bias")
    accounts_for_compression(call)
    strides, padding, rates = (
        call.for_each_axis("strides", rank),
        _padding(call),
        call.for_each_axis("dilation_rate", rank),
    )

    def ordinary(x: Node) -> Node:
        weights = call.weights("kernel", optional=["bias"])
        if not transpose:
            return call.apply(ops.Convolution(strides, padding, rates), x, weights=weights)
        extra = None if call.setting("output_padding", None) is None else call.for_each_axis("output_padding", rank)
        return call.apply(ops.TransposedConvolution(strides, padding, rates, extra), x, weights=weights)

    def by_channel(x: Node) -> Node:
        call.without_effect("kernel_initializer", "kernel_regularizer", "kernel_constraint")  # Keras never applies them
        kernel, bias = call.weight("depthwise_kernel", "kernel"), call.weights(optional=["bias"])
        if kernel is None:
            raise NotKnownError("its kernel is not in the file")
        depthwise = ops.Convolution(strides, padding, rates, is_depthwise=True)
        if prefix == "Depthwise":
            return call.apply(depthwise, x, weights={"kernel": kernel} | bias)
        y = call.apply(depthwise, x, weights={"kernel": kernel}, part="depthwise")
        pointwise = {"kernel": call.weights("pointwise_kernel")["pointwise_kernel"]} | bias
        return call.apply(ops.Convolution((1,) * rank, "valid", (1,) * rank), y, weights=pointwise, part="pointwise")

    return activated(call, with_channels_last(call, by_channel if prefix else ordinary))


@layer(r"(Max|Average|Avg)Pool(?:ing)?([123])D")
def _pooling(call: LayerCall, kind: str, rank: str) -> Node:
    window = call.for_each_axis("pool_size", int(rank), 2)
    strides = call.for_each_axis("strides", int(rank), window)
    op = ops.Pooling("max" if kind == "Max" else "average", window, strides, _padding(call))
    return with_channels_last(call, lambda x: call.apply(op, x))


@layer(r"Global(Max|Average|Avg)Pool(?:ing)?([123])D")
def _global_pooling(call: LayerCall, kind: str, rank: str) -> Node:
    axes, keepdims, mask = tuple(range(1, int(rank) + 1)), call.setting("keepdims", False), call.mask()

    def pooled(x: Node) -> Node:
        if kind != "Max" and rank == "1" and mask:
            y = call.primitive("masked_mean", x, mask, keepdims=keepdims)
        else:
            y = call.primitive("max" if kind == "Max" else "mean", x, axis=axes, keepdims=keepdims)
        batch, *_, channels = x.type.sizes(len(axes) + 2)
        y.type = ops.TensorType((batch, *[1] * len(axes) * keepdims, channels))
        return y

    return with_channels_last(call, pooled)


@layer(r"(ZeroPadding|Cropping)([123])D")
def _padding_or_cropping(call: LayerCall, kind: str, rank: str) -> Node:
    given = np.array(call.setting("padding" if kind == "ZeroPadding" else "cropping"))
    pairs = np.broadcast_to(given[:, None] if given.ndim == 1 and rank != "1" else given, (int(rank), 2))
    widths = ((0, 0), *map(tuple, pairs.tolist()), (0, 0))
    function = "pad" if kind == "ZeroPadding" else "crop"
    return with_channels_last(call, lambda x: call.primitive(function, x, widths=widths))


@layer("CenterCrop")
def _center_crop(call: LayerCall) -> Node:
    wanted = call.setting("height"), call.setting("width")

    def cropped(x: Node) -> Node:
        excess = [(size or 0) - new for size, new in zip(x.type.sizes(4)[1:3], wanted)]
        if min(excess) < 0:
            raise NotKnownError("it may have to enlarge its image")
        return call.primitive("crop", x, widths=((0, 0), *((each // 2, each - each // 2) for each in excess), (0, 0)))

    return with_channels_last(call, cropped)


def _interpolation(call: LayerCall, default: str) -> str:
    method = call.setting("interpolation", default)
    if method not in ("nearest", "bilinear", "bicubic"):
        raise NotKnownError(f"it has interpolation={method!r}")
    return method


@layer(r"UpSampling([123])D")
def _upsampling(call: LayerCall, rank: str) -> Node:
    method, factors = _interpolation(call, "nearest"), call.for_each_axis("size", int(rank), 2)
    op = ops.Resize(method, factors=factors, half_pixel_centers=method == "nearest" or not call.dialect.is_standalone)
    return with_channels_last(call, lambda x: call.apply(op, x))


@layer("Resizing")
def _resizing(call: LayerCall) -> Node:
    op = ops.Resize(_interpolation(call, "bilinear"), size=(call.setting("height"), call.setting("width")))
    call.only_by_default("crop_to_aspect_ratio", "pad_to_aspect_ratio", "antialias")
    call.without_effect("fill_mode", "fill_value")  # they matter only with pad_to_aspect_ratio

    def resized(x: Node) -> Node:
        may_shrink = any(old is None or old > new for old, new in zip(x.type.sizes(4)[1:3], op.size))
        if op.method == "bicubic" and may_shrink:  # each of Keras's backends does that in its own way
            raise NotKnownError("it may shrink its image by a cubic")
        return call.apply(op, x)

    return with_channels_last(call, resized)
