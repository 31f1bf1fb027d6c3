"""Normalization layers."""

import math

from tfadam._model import ops
from tfadam._source.call import Call
from tfadam._source.definitions import NAME
from tfadam._source.modules import Module
from tfadam._source.ops.registry import writes
from tfadam._source.parameters import Parameter
from tfadam._source.tensors import Order, Tensor
from tfadam._source.text.literals import Code, compact, invocation, literal, unless

_IN_TORCH = {
    "gamma": ("weight", 1), "beta": ("bias", 0), "moving_mean": ("running_mean", 0),
    "moving_variance": ("running_var", 1),
}  # fmt: skip


def _module(call: Call, constructor: str, has: tuple[str, ...], remark: str = "") -> Module:
    """`has` lists which of gamma and beta torch's module has. Those that the run had not are frozen."""
    parameters = [
        Parameter.as_it_is(weight, *_IN_TORCH[role])._replace(is_a_statistic=role.startswith("moving"))
        for role, weight in call.weights.items()
    ]
    lacking = [_IN_TORCH[role][0] for role in has if role not in call.weights]
    setup = [f"layer.{name}.requires_grad_(False)  # the run's had none" for name in lacking]
    return Module(constructor, parameters, remark, setup, kind="norm")


def _positive(x: Tensor, axes: tuple[int, ...]) -> Order:
    return tuple(axis % x.rank for axis in axes)


def _frozen_class(call: Call, base: str) -> str:
    lines = [
        f"class {NAME}(nn.{base}):",
        '    """It stays in eval(), as the run\'s did: it uses its moving statistics, and leaves them as they are."""',
        "",
        "    def __init__(self, *args, **kwargs):",
        "        super().__init__(*args, **kwargs)",
        "        self.eval()",
        "",
        "    def train(self, mode=True):",
        "        return super().train(False)",
    ]
    return call.findings.definitions.define(f"Frozen{base}", lines)


@writes(ops.BatchNorm)
def _batch_norm(call: Call, op: ops.BatchNorm) -> Tensor:
    x, mask, mode = call.x, call.mask(), call.node.training
    is_frozen = all(each.training is False for each in call.all_calls)
    is_usual = len(op.axes) == 1 and all(2 <= (each.inputs[0].type.rank or 0) <= 5 for each in call.all_calls)
    base = f"BatchNorm{max(x.rank - 2, 1) if is_usual else 1}d"
    is_affine = bool({"gamma", "beta"} & call.weights.keys())
    constructor = invocation(
        _frozen_class(call, base) if is_frozen else f"nn.{base}",
        math.prod(call.weights["moving_mean"].shape),
        eps=op.epsilon,
        momentum=None if is_frozen else 0.0 if op.momentum is None else 1 - op.momentum,
        affine=unless(is_affine, True),
    )
    remark = f"Keras's {literal(op.momentum)}" if op.momentum and not is_frozen else ""
    norm = call.module(_module(call, constructor, ("gamma", "beta") if is_affine else (), remark))
    if mask and mode is not False:
        x = call.as_stored(x)
        return call.result(invocation("masked_batch_norm", norm, x.code, mask, training=mode), x.order)

    function = invocation("in_mode", norm, training=mode) if mode is not None and not is_frozen else norm
    if "sequence" in call.named and mode is not False:
        sequence = call.whole(call.named["sequence"])
        length = sequence.shape[sequence.dim(1)] if sequence.order else None
        function = invocation("at_each_time", function, length or Code(f"{sequence.code}.shape[{sequence.dim(1)}]"))
    if not is_usual:
        x = call.as_stored(x)
        return call.result(invocation("over_axes", function, x.code, op.axes), x.order)
    (axis,) = _positive(x, op.axes)
    if not (x.is_whole and x.dim(axis) == 1):
        x = call.arranged(x, (0, axis, *(each for each in range(1, x.rank) if each != axis)))
    return call.result(invocation(function, x.code), x.order)


@writes(ops.LayerNorm)
def _layer_norm(call: Call, op: ops.LayerNorm) -> Tensor:
    x = call.x
    if x.order is not None or op.axes != (-1,):
        axes = _positive(x, op.axes)
        x = call.arranged(x, (*(each for each in range(x.rank) if each not in axes), *axes))
    if not call.weights:
        shape = Code(f"{x.code}.shape[-{len(op.axes)}:]")
        return call.result(invocation("F.layer_norm", x.code, shape, eps=op.epsilon), x.order)
    stored_shape = next(iter(call.weights.values())).shape
    sizes = stored_shape if len(stored_shape) > 1 else compact(stored_shape)
    if op.is_centred:
        constructor = invocation("nn.LayerNorm", sizes, eps=op.epsilon, bias=unless("beta" in call.weights, True))
    else:
        constructor = invocation("nn.RMSNorm", sizes, eps=op.epsilon)
    return call.result(invocation(call.module(_module(call, constructor, ("gamma",))), x.code), x.order)


@writes(ops.GroupNorm)
def _group_norm(call: Call, op: ops.GroupNorm) -> Tensor:
    x = call.channels_first(call.x, call.x.rank)
    if not call.weights:
        groups = Code(f"{x.code}.shape[1]") if op.groups == -1 else op.groups
        return call.result(invocation("F.group_norm", x.code, groups, eps=op.epsilon), x.order)
    (channels,) = next(iter(call.weights.values())).shape
    contiguous = Code(f"{x.code}.contiguous()")  # torch 2.13 crashes in the backward pass of a permuted input
    constructor = invocation("nn.GroupNorm", channels if op.groups == -1 else op.groups, channels, eps=op.epsilon)
    return call.result(invocation(call.module(_module(call, constructor, ("gamma", "beta"))), contiguous), x.order)


@writes(ops.Normalization)
def _normalization(call: Call, op: ops.Normalization) -> Tensor:
    x, shape = call.whole(call.x), call.weights["moving_mean"].shape
    if len(op.axes) > 1 or len(call.all_calls) > 1:
        x = call.as_stored(x)
    if op.axes and (x.order is not None or op.axes != (-1,)):
        sizes = dict(zip((x.dim(axis) % x.rank for axis in op.axes), shape))
        shape = tuple(sizes.get(dim, 1) for dim in range(min(sizes), x.rank))
    module = call.module(Module(invocation("Normalization", shape)))
    return call.result(invocation(module, x.code), x.order)
