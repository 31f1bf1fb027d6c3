"""Convolutions, pooling and resizing. They have their channels first."""

from collections.abc import Sequence
from typing import TypeAlias

from tfadam._model import Layer, Node, ops
from tfadam._model.ops.windows import Padding, pads, spans_of
from tfadam._source import fused
from tfadam._source.call import Call
from tfadam._source.modules import Module
from tfadam._source.ops.registry import writes
from tfadam._source.parameters import Parameter
from tfadam._source.tensors import NotWrittenError, Tensor, subscripted
from tfadam._source.text.literals import Code, compact, invocation, unless

Widths: TypeAlias = tuple[tuple[int, int], ...]  # before and after each axis
_ANY_SIZE = 16
_CHANNELS_IN_A_VECTOR = 16  # with fewer, oneDNN writes past a buffer of a strided 1 x 1 convolution on the CPU


def for_pad(widths: Sequence[tuple[int, int]]) -> tuple[int, ...]:
    """Returns them as `F.pad` takes them, from the last axis backwards."""
    return tuple(width for both in reversed(widths) for width in both)


def _widths(node: Node, padding: Padding, spans: Sequence[int], strides: Sequence[int]) -> Widths | None:
    """Returns None if they depend on a size that is unknown."""
    sizes = node.inputs[0].type.sizes(len(spans) + 2)[1:-1]
    if padding == "same" and any(
        size is None and step > 1 and span > 1 for size, step, span in zip(sizes, strides, spans)
    ):
        return None
    return tuple(pads(padding, [size or _ANY_SIZE for size in sizes], spans, strides))


def _on_each_side(widths: Widths | None) -> int | tuple[int, ...] | None:
    """Returns torch's `padding`, if it can say the same."""
    if widths is None or any(before != after for before, after in widths):
        return None
    return compact(tuple(before for before, _ in widths))


def _padded(
    call: Call, x: Code, widths: Widths | None, op: ops.Convolution | ops.Pooling, spans: Sequence[int]
) -> Code:
    value = -float("inf") if isinstance(op, ops.Pooling) else None
    if widths is None:
        return call.step(invocation("pad_same", x, tuple(spans), op.strides, value=value))
    remark = "causal" if op.padding == "causal" else "SAME pads more at the end"
    return call.step(invocation("F.pad", x, for_pad(widths), value=value), remark=remark)


def _convolution_module(layer: Layer, channels: int | None, padding: object) -> Module:
    op, kernel, bias = layer.op, layer.weights["kernel"], layer.weights.get("bias")
    assert isinstance(op, ops.Convolution)
    *window, inputs, outputs = kernel.shape
    rank = len(window)
    if op.is_depthwise:
        groups, outputs = inputs, inputs * outputs
        weight = Parameter(kernel, "weight", (rank, rank + 1, *range(rank)), (outputs, 1, *window))
    else:
        stated = layer.settings.get("groups") if layer.part == "" else 1
        groups = channels // inputs if channels else stated if isinstance(stated, int) else 1
        inputs, weight = inputs * groups, Parameter(kernel, "weight", (rank + 1, rank, *range(rank)))
    constructor = invocation(
        f"nn.Conv{rank}d",
        inputs,
        outputs,
        compact(tuple(window)),
        stride=unless(compact(op.strides), 1),
        padding=unless(padding, 0),
        dilation=unless(compact(op.dilation_rate), 1),
        groups=unless(groups, 1),
        bias=unless(bool(bias), True),
    )
    return Module(constructor, [weight, *([Parameter.as_it_is(bias, "bias")] if bias else [])])


@writes(ops.Convolution, fused.Separable)
def _convolution(call: Call, whole: ops.Convolution | fused.Separable) -> Tensor:
    layer = whole.depthwise if isinstance(whole, fused.Separable) else call.node.layer
    op = layer.op
    assert isinstance(op, ops.Convolution)
    spans = spans_of(layer.weights["kernel"].shape[:-2], op.dilation_rate)
    x = call.channels_first(call.x, len(spans) + 2)
    widths = _widths(call.node, op.padding, spans, op.strides)
    is_the_same_in_all = all(_widths(each, op.padding, spans, op.strides) == widths for each in call.all_calls)
    padding = _on_each_side(widths) if is_the_same_in_all else None
    module = _convolution_module(layer, x.shape[1], padding)
    if isinstance(whole, fused.Separable):
        pointwise = _convolution_module(whole.pointwise, channels=None, padding=0)
        parameters = [each._replace(name=f"depthwise.{each.name}") for each in module.parameters]
        parameters += [each._replace(name=f"pointwise.{each.name}") for each in pointwise.parameters]
        constructor = invocation("Separable", Code(module.constructor), Code(pointwise.constructor))
        module = Module(constructor, parameters, kind="separable")
    attribute = call.module(module)
    code = _padded(call, x.code, widths, op, spans) if padding is None else x.code
    if set(spans) == {1} and set(op.strides) != {1} and layer.weights["kernel"].shape[-2] < _CHANNELS_IN_A_VECTOR:
        remark = "on a permuted image, torch's gradient of this layer may crash"
        return call.result(invocation(attribute, Code(f"{code}.contiguous()")), x.order, remark, is_major=True)
    return call.result(invocation(attribute, code), x.order, is_major=True)


@writes(ops.TransposedConvolution)
def _transposed_convolution(call: Call, op: ops.TransposedConvolution) -> Tensor:
    kernel, bias = call.weights["kernel"], call.weights.get("bias")
    *window, outputs, inputs = kernel.shape
    rank, spans = len(window), spans_of(window, op.dilation_rate)
    sizes = [op.output_size(axis, _ANY_SIZE, span) for axis, span in enumerate(spans)]
    padding = [before for before, _ in pads(op.padding, sizes, spans, op.strides)]
    # What torch's output lacks at its end, or has too much, after it has cut `padding` off each side.
    lacking = [
        size - ((_ANY_SIZE - 1) * step + span - 2 * cut)
        for size, step, span, cut in zip(sizes, op.strides, spans, padding)
    ]
    if any(each >= step for each, step in zip(lacking, op.strides)):
        raise NotWrittenError("its output_padding is more than torch allows")
    constructor = invocation(
        f"nn.ConvTranspose{rank}d",
        inputs,
        outputs,
        compact(tuple(window)),
        stride=unless(compact(op.strides), 1),
        padding=unless(compact(tuple(padding)), 0),
        output_padding=unless(compact(tuple(max(each, 0) for each in lacking)), 0),
        dilation=unless(compact(op.dilation_rate), 1),
        bias=unless(bool(bias), True),
    )
    parameters = [Parameter(kernel, "weight", (rank + 1, rank, *range(rank)))]
    module = call.module(Module(constructor, parameters + ([Parameter.as_it_is(bias, "bias")] if bias else [])))
    x = call.channels_first(call.x, rank + 2)
    y: str = invocation(module, x.code)
    if min(lacking) < 0:
        y = subscripted(y, [..., *(slice(None, each if each < 0 else None) for each in lacking)])
    return call.result(y, x.order, is_major=True)


@writes(ops.Pooling)
def _pooling(call: Call, op: ops.Pooling) -> Tensor:
    rank = len(op.window)
    x, widths = call.channels_first(call.x, rank + 2), _widths(call.node, op.padding, op.window, op.strides)
    padding = _on_each_side(widths)
    if op.kind == "average" and padding != 0 and (padding is None or rank == 3):
        return call.result(invocation("average_pool_same", x.code, op.window, op.strides), x.order, is_major=True)
    pooled = invocation(
        f"F.{'max' if op.kind == 'max' else 'avg'}_pool{rank}d",
        _padded(call, x.code, widths, op, op.window) if padding is None else x.code,
        compact(op.window),
        stride=unless(compact(op.strides), compact(op.window)),
        padding=unless(padding, 0),
        count_include_pad=False if op.kind == "average" and padding else None,
    )
    return call.result(pooled, x.order, is_major=True)


@writes(ops.Resize)
def _resize(call: Call, op: ops.Resize) -> Tensor:
    if op.method == "nearest" and len(op.factors) == 1:
        x = call.whole(call.inputs[0])
        return call.result(invocation(f"{x.code}.repeat_interleave", op.factors[0], x.dim(1)), x.order)
    x = call.channels_first(call.x, len(op.size or op.factors) + 2)
    if not op.half_pixel_centers:
        if op.method != "bilinear":
            raise NotWrittenError(f"it resizes by an early form of {op.method}")
        return call.result(invocation("upsample_from_the_corner", x.code, op.factors), x.order, is_major=True)
    resized = invocation(
        "F.interpolate",
        x.code,
        size=op.size or None,
        scale_factor=compact(op.factors) if op.factors else None,
        mode=unless("nearest-exact" if op.method == "nearest" and op.size else op.method, "nearest"),
        antialias=True if op.method == "bicubic" else None,  # which chooses TensorFlow's cubic
    )
    return call.result(resized, x.order, is_major=True)
