"""Dropout, noise and augmentation."""

from collections.abc import Sequence

from tfadam._model import ops
from tfadam._source.call import Call
from tfadam._source.modules import Module
from tfadam._source.ops import stubs
from tfadam._source.ops.registry import writes
from tfadam._source.tensors import Tensor, subscripted
from tfadam._source.text.literals import Code, invocation, unless

_FILL_MODES = ("reflect", "wrap", "nearest", "constant")


def random_layer(call: Call, constructor: str, suffix: str = "") -> Code:
    """Returns what to call. A call with `training=True` draws in inference too."""
    module = call.module(Module(constructor), suffix)
    return invocation("in_mode", module, training=True) if call.node.training else module


@writes(ops.Dropout)
def _dropout(call: Call, op: ops.Dropout) -> Tensor:
    x, kind = call.x, call.node.layer.kind
    suffix = "" if "Dropout" in kind or kind == "TimeDistributed" else "dropout"
    if op.shared_axes in ((1, 2), (1, 2, 3)) and x.type.rank in (None, len(op.shared_axes) + 2):
        x = call.channels_first(x, len(op.shared_axes) + 2)
        dropout = random_layer(call, invocation(f"nn.Dropout{len(op.shared_axes)}d", op.rate))
        return call.result(invocation(dropout, x.code), x.order)
    dropout = random_layer(call, invocation("nn.Dropout", op.rate), suffix)
    if not op.shared_axes:
        return call.result(invocation(dropout, x.code), x.order)
    x = call.whole(x)
    dims = [x.dim(axis) for axis in op.shared_axes]
    one = subscripted(x.code, [slice(None, 1 if dim in dims else None) for dim in range(max(dims) + 1)])
    remark = "one mask for all times" if op.shared_axes == (1,) else ""
    return call.result(f"{x.code} * {dropout}(torch.ones_like({one}))", x.order, remark)


@writes(ops.AlphaDropout)
def _alpha_dropout(call: Call, op: ops.AlphaDropout) -> Tensor:
    dropout = random_layer(call, invocation("nn.AlphaDropout", op.rate))
    return call.result(invocation(dropout, call.x.code), call.x.order)


@writes(ops.GaussianNoise)
def _gaussian_noise(call: Call, op: ops.GaussianNoise) -> Tensor:
    noise = random_layer(call, invocation("GaussianDropout" if op.multiplies else "GaussianNoise", op.stddev))
    return call.result(invocation(noise, call.x.code), call.x.order)


@writes(ops.Augmentation)
def _augmentation(call: Call, op: ops.Augmentation) -> Tensor | Sequence[Tensor]:
    constructor = _augmenting_module(op)
    if constructor is None or call.x.type.rank not in (None, 4):
        return stubs.write(call, "torch has no such augmentation", only_in_training=True)
    x = call.channels_first(call.x, 4)
    return call.result(invocation(random_layer(call, constructor), x.code), x.order, is_major=True)


def _augmenting_module(op: ops.Augmentation) -> Code | None:
    settings = op.settings
    if op.kind == "RandomFlip":
        by_mode = {"horizontal": [3], "vertical": [2], "horizontal_and_vertical": [2, 3]}
        dims = by_mode.get(settings["mode"])
        if dims is None:
            return None
        return invocation(op.kind, [tuple(dims)] if op.flips_both_or_none else [(each,) for each in dims])
    if op.kind in ("RandomContrast", "RandomBrightness"):
        return invocation(
            op.kind, settings["factor"], settings["value_range"], by_batch=op.is_alike_for_a_batch or None
        )
    if op.kind not in ("RandomRotation", "RandomZoom", "RandomTranslation"):
        return None
    if settings["fill_mode"] not in _FILL_MODES or settings["interpolation"] not in ("bilinear", "nearest"):
        return None
    return invocation(
        op.kind,
        *(value for name, value in settings.items() if name.endswith("factor") and value is not None),
        fill_mode=unless(settings["fill_mode"], "reflect"),
        fill_value=unless(settings["fill_value"], 0),
        interpolation=unless(settings["interpolation"], "bilinear"),
    )
