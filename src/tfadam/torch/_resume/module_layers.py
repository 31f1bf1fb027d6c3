"""Each of torch's modules as layers in Keras's terms, with the layouts that lead to its parameters."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from tfadam._backends.torch import compat
from tfadam._model import ops
from tfadam._model.weights.groups import LOOSE, Kind, Part
from tfadam._model.weights.layouts import (
    AS_IS,
    DEPTHWISE_AS_GROUPS,
    TRANSPOSED,
    Index,
    Layout,
    block_positions,
    channels_first,
    one_row,
)
from tfadam._resume.port import PortLayer
from tfadam._state import Array, Shape
from tfadam.torch._resume.containers import CONVOLUTIONS
from tfadam.torch._resume.passes.features import FeatureOrders
from tfadam.torch._resume.passes.tracing import FirstUse

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_OTHER_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_NORM_ROLES = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}
_CELL_ATTRIBUTES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_GRU_GATE_POSITIONS = (1, 0, 2)  # where Keras's z, r and h are in torch
FLATTEN_DOUBT = (
    "it may follow a flatten, which orders its features differently in torch. "
    "Pass example, or give (1, 0) if the model permutes to channels last"
)
_SHUFFLE_DOUBT = "it may border on a pixel shuffle, which orders channels otherwise than depth_to_space"
_UNFLATTEN_DOUBT = "its outputs may become an image, which orders them differently in torch. Pass example"


class Held(NamedTuple):
    """A parameter or a buffer."""

    name: str
    shape: Shape


def held_by(module: nn.Module, names: Mapping[int, str]) -> dict[str, Held]:
    """Returns a module's tensors by attribute.

    Under pruning or a parametrization, the original stands for the result.
    """
    tensors: dict[str, Tensor] = dict(module.named_parameters(recurse=False)) | dict(
        module.named_buffers(recurse=False)
    )
    found = {attribute.removesuffix("_orig"): tensor for attribute, tensor in tensors.items()}
    for attribute, parametrization in getattr(module, "parametrizations", {}).items():
        if hasattr(parametrization, "original"):
            found[attribute] = parametrization.original
    return {attribute: Held(names[id(t)], tuple(t.shape)) for attribute, t in found.items() if id(t) in names}


def layers_of(module: nn.Module, held: dict[str, Held], orders: FeatureOrders) -> dict[str, PortLayer]:
    """Returns a module's layers by their names within it, or none if it is not one of torch's own kinds."""
    if isinstance(module, (nn.RNNBase, nn.RNNCellBase)):
        return _recurrent(module, held, orders)
    if isinstance(module, nn.MultiheadAttention):
        return _attention(module, held)
    if isinstance(module, (*_BATCH_NORMS, *_OTHER_NORMS)):
        return _norm(module, held, orders)
    if "weight" not in held:
        return {}
    if isinstance(module, nn.Linear):
        return {"": _dense(held["weight"], held.get("bias"), orders)}
    if isinstance(module, CONVOLUTIONS):
        return {"": _convolution(module, held, orders)}
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        table = held["weight"]
        layer = PortLayer("", Kind.EMBEDDING, {"embeddings": table.shape}, {"embeddings": [Part(table.name)]})
        layer.padding_row, layer.has_dense_gradients = module.padding_idx, not module.sparse
        return {"": layer}
    return {}


def _reordered(
    name: str, layout: Layout, rank: int, rows: Array | None, columns: Array | None, is_feature_order: bool
) -> Part:
    where: Index = ()
    if rows is not None and columns is not None:
        where = np.ix_(rows, columns)
    elif rows is not None:
        where = (rows,)
    elif columns is not None:
        where = (*[slice(None)] * (rank - 1), columns)
    return Part(name, layout, where, reorders_features=is_feature_order)


def _kernel(weight: Held, orders: FeatureOrders, rows: Array | None = None) -> Part:
    if weight.name in orders.unknown:
        return Part(weight.name, TRANSPOSED, doubt=FLATTEN_DOUBT, reorders_features=True)
    if weight.name in orders.unknown_outputs:
        return Part(weight.name, TRANSPOSED, doubt=_UNFLATTEN_DOUBT)
    columns = orders.of_inputs.get(weight.name)
    outputs = orders.of_outputs.get(weight.name)
    is_feature_order = columns is not None or outputs is not None
    return _reordered(weight.name, TRANSPOSED, 2, outputs if rows is None else rows, columns, is_feature_order)


def _vector(held: Held, positions: Array | None) -> Part:
    fits = positions is not None and held.shape == positions.shape
    return _reordered(held.name, AS_IS, 1, positions if fits else None, None, is_feature_order=fits)


def _dense(weight: Held, bias: Held | None, orders: FeatureOrders) -> PortLayer:
    layer = PortLayer("", Kind.DENSE, {"kernel": weight.shape[::-1]}, {"kernel": [_kernel(weight, orders)]})
    if bias:
        layer.shapes["bias"] = bias.shape
        layer.parts["bias"] = [_vector(bias, orders.of_outputs.get(weight.name))]
    return layer


def _convolution(module: compat.Convolution, held: dict[str, Held], orders: FeatureOrders) -> PortLayer:
    weight = held["weight"]
    first, second, *space = weight.shape
    layout = channels_first(len(weight.shape))
    if module.groups == module.in_channels > 1 and not module.transposed:
        layout = DEPTHWISE_AS_GROUPS.then(layout)
    of_outputs = _SHUFFLE_DOUBT if module.out_channels in orders.shuffled_widths else ""
    of_inputs = _SHUFFLE_DOUBT if module.in_channels in orders.unshuffled_widths else ""
    layer = PortLayer(
        name="",
        kind=Kind.CONVOLUTION,
        shapes={"kernel": (*space, second, first)},
        parts={"kernel": [Part(weight.name, layout, doubt=of_outputs or of_inputs)]},
        op=ops.Convolution(module.stride, "valid", module.dilation),  # only numbers compare the padding
        is_transposed=module.transposed,
        groups=module.groups,
    )
    if "bias" in held:
        layer.shapes["bias"] = held["bias"].shape
        layer.parts["bias"] = [Part(held["bias"].name, doubt=of_outputs)]
    return layer


def _norm(module: nn.Module, held: dict[str, Held], orders: FeatureOrders) -> dict[str, PortLayer]:
    own = {role: held[attribute] for attribute, role in _NORM_ROLES.items() if attribute in held}
    if not own:
        return {}
    known = orders.of_inputs | orders.of_outputs
    positions = next((known[each.name] for each in own.values() if each.name in known), None)
    layer = PortLayer(
        name="",
        kind=Kind.BATCH_NORM if "moving_mean" in own else Kind.NORM,
        shapes={role: each.shape for role, each in own.items()},
        parts={role: [_vector(each, positions)] for role, each in own.items()},
        op=ops.LayerNorm(module.eps) if isinstance(module.eps, float) else None,  # for its epsilon
    )
    return {"": layer}


def _recurrent(
    module: nn.RNNBase | nn.RNNCellBase, held: dict[str, Held], orders: FeatureOrders
) -> dict[str, PortLayer]:
    """Returns a layer for each level and direction, in the order in which they run."""
    if getattr(module, "proj_size", 0):
        return {}
    suffixes = [match[1] for attribute in held if (match := re.fullmatch(r"weight_ih(_l\d+(_reverse)?|)", attribute))]
    return {
        suffix.lstrip("_"): _cell(module, {name: held.get(name + suffix) for name in _CELL_ATTRIBUTES}, orders)
        for suffix in suffixes
    }


def _cell(module: nn.RNNBase | nn.RNNCellBase, held: Mapping[str, Held | None], orders: FeatureOrders) -> PortLayer:
    kernel, recurrent_kernel, bias, second_bias = (held[attribute] for attribute in _CELL_ATTRIBUTES)
    assert kernel and recurrent_kernel
    is_gru = isinstance(module, (nn.GRU, nn.GRUCell))
    kind = Kind.GRU if is_gru else Kind.LSTM if isinstance(module, (nn.LSTM, nn.LSTMCell)) else Kind.RNN
    gates = block_positions(_GRU_GATE_POSITIONS, module.hidden_size) if is_gru else None
    takes_image = len(orders.of_inputs.get(kernel.name, ())) == kernel.shape[1]  # only the first level does
    of_inputs_alone = FeatureOrders(of_inputs=orders.of_inputs if takes_image else {})
    layer = PortLayer(
        name="",
        kind=kind,
        shapes={"kernel": kernel.shape[::-1], "recurrent_kernel": recurrent_kernel.shape[::-1]},
        parts={
            "kernel": [_kernel(kernel, of_inputs_alone, rows=gates)],
            "recurrent_kernel": [_kernel(recurrent_kernel, FeatureOrders(), rows=gates)],
        },
        op=ops.Recurrent(kind.value, ops.Activation(getattr(module, "nonlinearity", "tanh")), reset_after=is_gru),
    )
    if bias and second_bias and gates is not None:  # Keras's GRU has both biases, as the rows of one matrix
        layer.shapes["bias"] = (2, *bias.shape)
        layer.parts["bias"] = [
            Part(each.name, one_row(number), (gates,)) for number, each in enumerate((bias, second_bias))
        ]
    elif bias and second_bias:
        layer.shapes["bias"] = bias.shape
        layer.parts["bias"] = [Part(bias.name)]
        layer.second_bias = second_bias.name
    return layer


def _attention(module: nn.MultiheadAttention, held: dict[str, Held]) -> dict[str, PortLayer]:
    """Returns the query, the key and the value as dense layers. The `out_proj` is a module of its own."""
    width = module.embed_dim
    layers = {}
    for number, name in enumerate(("query", "key", "value")):
        rows = (slice(number * width, (number + 1) * width),)
        weight = held.get("in_proj_weight") or held.get(f"{name[0]}_proj_weight")
        if weight is None:
            return {}
        kernel = Part(weight.name, TRANSPOSED, rows if "in_proj_weight" in held else ())
        layers[name] = PortLayer(
            "",
            Kind.DENSE,
            {"kernel": (weight.shape[1], width)},
            {"kernel": [kernel]},
            heads=module.num_heads,
        )
        if "in_proj_bias" in held:
            layers[name].shapes["bias"] = (width,)
            layers[name].parts["bias"] = [Part(held["in_proj_bias"].name, where=rows)]
    return layers


def loose(held: Held, module: nn.Module, use: FirstUse | None, orders: FeatureOrders) -> PortLayer:
    """Returns a parameter of the user's own module as a layer. Only its use can tell its layout."""
    shape = held.shape
    part = Part(held.name)
    is_direct = use is not None and use.takes_it_as_it_is
    refusal = ""
    if use and len(shape) == 2 and use.operation == "linear":
        shape, part = shape[::-1], _kernel(held, orders)
    elif use and is_direct and len(shape) > 2 and use.operation.startswith("conv"):
        shape, part = (*shape[2:], shape[1], shape[0]), Part(held.name, channels_first(len(shape)))
    elif isinstance(module, (nn.RNNBase, nn.Bilinear)) and len(shape) > 1:
        part = part._replace(doubt=f"{type(module).__name__} packs its weights in its own way")
    elif len(shape) == 2 and shape[0] == shape[1] > 1 and not is_direct:
        part = part._replace(doubt="it is square, so it fits both as it is (None) and transposed ((1, 0))")
    elif len(shape) == 2 and held.name in orders.of_inputs and shape[:1] == orders.of_inputs[held.name].shape:
        part = _reordered(held.name, AS_IS, 2, orders.of_inputs[held.name], None, is_feature_order=True)
    if re.search(r"(_[gv]|\.original\d)$", held.name):
        refusal = "weight_norm and its like train other variables than the kernel, so they cannot continue its moments"
    return PortLayer("", Kind.TENSOR, {LOOSE: shape}, {LOOSE: [part]}, refusal=refusal)
