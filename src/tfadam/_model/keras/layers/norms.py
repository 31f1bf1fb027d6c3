"""Normalization layers."""

import numpy as np

from tfadam._model import ops
from tfadam._model.keras.call import LayerCall, NotKnownError
from tfadam._model.keras.layers.registry import ALWAYS, IN_KERAS_3, layer
from tfadam._model.records import Node


def _axes(call: LayerCall, default: object = -1) -> tuple[int, ...]:
    """Returns the axes as counted from the end, where the rank is known."""
    axes, rank = call.for_each_axis("axis", 1, default), call.x.type.rank
    return axes if rank is None else tuple(sorted(axis % rank - rank for axis in axes))


@layer(r"(?:Sync)?BatchNormalization(?:V[12])?", passes_masks=ALWAYS)
def _batch_norm(call: LayerCall) -> Node:
    call.sizes("center", "scale")
    call.without_effect("synchronized", "fused", "renorm_momentum")
    call.only_by_default("renorm", "renorm_clipping", "virtual_batch_size", "adjustment", "mode")
    momentum, is_frozen = float(f"{call.number('momentum'):.7g}"), call.layer.is_frozen
    op = ops.BatchNorm(call.number("epsilon"), None if is_frozen else momentum, _axes(call))
    weights = call.weights("moving_mean", "moving_variance", optional=["gamma", "beta"])
    mask = call.mask() if call.dialect.since(2, 12) and op.axes == (-1,) else None
    y = call.apply(op, call.x, weights=weights, mask=mask, sequence=call.site.sequence)
    if is_frozen and not call.dialect.is_standalone:
        y.training = False
    return y


@layer("LayerNormalization", passes_masks=ALWAYS)
def _layer_norm(call: LayerCall) -> Node:
    call.sizes("center", "scale")
    call.only_by_default("rms_scaling")
    op = ops.LayerNorm(call.number("epsilon"), _axes(call))
    return call.apply(op, call.x, weights=call.weights(optional=["gamma", "beta"]))


@layer("RMSNormalization")
def _rms_norm(call: LayerCall) -> Node:
    op = ops.LayerNorm(call.number("epsilon"), _axes(call), is_centred=False)
    return call.apply(op, call.x, weights=call.weights("gamma"))


@layer("GroupNormalization", passes_masks=ALWAYS)
def _group_norm(call: LayerCall) -> Node:
    call.sizes("center", "scale")
    if _axes(call) != (-1,):
        raise NotKnownError(f"it has axis={call.setting('axis')}")
    if call.mask() and not call.dialect.is_keras_3:
        raise NotKnownError("it takes a mask")
    op = ops.GroupNorm(call.number("epsilon"), call.number("groups"))
    return call.apply(op, call.x, weights=call.weights(optional=["gamma", "beta"]))


@layer("UnitNormalization", passes_masks=ALWAYS)
def _unit_norm(call: LayerCall) -> Node:
    return call.primitive("unit_norm", call.x, axis=_axes(call))


@layer("Normalization", passes_masks=IN_KERAS_3)
def _normalization(call: LayerCall) -> Node:
    call.only_by_default("invert")
    axes, mean, variance = _axes(call, default=()), call.setting("mean", None), call.setting("variance", None)
    if mean is None:
        statistics = {f"moving_{role}": call.weight(f"moving_{role}", role) for role in ("mean", "variance")}
        weights = {role: weight for role, weight in statistics.items() if weight}
        if len(weights) < len(statistics):
            raise NotKnownError("its statistics are not in the file")
        return call.apply(ops.Normalization(axes), call.x, weights=weights)
    means, deviations = np.broadcast_arrays(np.squeeze(mean), np.maximum(np.sqrt(np.squeeze(variance)), 1e-7))
    if means.ndim > 1 or (means.ndim and len(axes) != 1):
        raise NotKnownError("its given statistics have several axes")
    scale, offset = (
        (tuple(each.tolist()) if each.ndim else float(each)) for each in (1 / deviations, -means / deviations)
    )
    return call.apply(ops.Rescaling(scale, offset, axis=axes[0] if means.ndim else -1), call.x)
