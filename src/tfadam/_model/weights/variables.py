"""Recognising layers among variables that have TensorFlow's layouts: those of a checkpoint, of Keras and of flax."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tfadam._model.ops.recurrent import from_cudnn
from tfadam._model.weights import layouts, order
from tfadam._model.weights.groups import ATTENTION_OUTPUT, LOOSE, RECURRENT_KIND_BY_GATES, Kind, Part, WeightGroup
from tfadam._model.weights.layouts import Layout
from tfadam._model.weights.order import Position
from tfadam._state import Shape

_ROLES = {
    "kernel": "kernel", "weights": "kernel", "weight": "kernel", "W": "kernel", "w": "kernel", "Matrix": "kernel",
    "filter": "kernel", "bias": "bias", "biases": "bias", "b": "bias", "Bias": "bias",
    "recurrent_kernel": "recurrent_kernel",
    "depthwise_kernel": "depthwise_kernel", "depthwise_weights": "depthwise_kernel",
    "pointwise_kernel": "pointwise_kernel", "pointwise_weights": "pointwise_kernel",
    "gamma": "gamma", "scale": "gamma", "beta": "beta", "offset": "beta",
    "moving_mean": "moving_mean", "mean": "moving_mean", "running_mean": "moving_mean",
    "moving_variance": "moving_variance", "var": "moving_variance", "running_std": "moving_variance",
    "embeddings": "embeddings", "embedding": "embeddings", "embedding_weights": "embeddings",
    "output_weights": "transposed_kernel", "output_bias": "bias",  # BERT's heads
}  # fmt: skip
_TF1_GATE_ORDER = (0, 2, 1, 3)  # from i, j, f, o to Keras's i, f, c, o


class Place(NamedTuple):
    """What is known of a layer apart from its tensors."""

    path: tuple[str, ...]
    position: Position | None = None
    graph_name: tuple[str, ...] = ()  # of the layer in Keras's graph that it is, or is part of
    other_words: tuple[str, ...] = ()
    class_name: str = ""
    config: Mapping[str, object] = {}
    follows_flatten: bool | None = None

    def mentions(self, word: str) -> bool:
        names = [self.class_name] if self.class_name else self.path[-2:]
        return any(word in name.lower().replace("_", "") for name in names)

    def inside(self, name: str, *steps: int | str) -> "Place":
        position = None if self.position is None else (*self.position, *steps)
        return self._replace(path=(*self.path, name), position=position)


class Variable(NamedTuple):
    name: str  # its key, or its name in the model
    leaf: str  # its name within its layer
    shape: Shape
    place: Place


def role_of(variable: Variable) -> str:
    return _ROLES.get(variable.leaf, variable.leaf)


def recognise_groups(variables: Iterable[Variable]) -> list[WeightGroup]:
    by_path: dict[tuple[str, ...], list[Variable]] = defaultdict(list)
    for variable in variables:
        by_path[variable.place.path].append(variable)
    return [layer for members in by_path.values() for layer in _layers_at(members)]


def _layers_at(members: list[Variable]) -> list[WeightGroup]:
    """Returns the layers in one scope. A scope may also hold tensors that are no part of its layer."""
    place = members[0].place
    by_role: dict[str, Variable] = {}
    for variable in members:
        by_role.setdefault(_ROLES.get(variable.leaf, LOOSE), variable)
    by_role.pop(LOOSE, None)
    layers = _recognised(place, by_role)
    taken = {name for layer in layers for name in layer.tensor_names()}
    return layers + [_loose(variable) for variable in members if variable.name not in taken]


def _new_group(place: Place, kind: Kind, variables: Mapping[str, Variable], **shapes: Shape) -> WeightGroup:
    """Returns a layer of these variables. `shapes` has Keras's form of those tensors that are kept in another shape."""
    return WeightGroup(
        name="/".join(place.path) or next(iter(variables.values())).name,
        kind=kind,
        shapes={role: shapes.get(role, variable.shape) for role, variable in variables.items()},
        parts={role: [Part(variable.name)] for role, variable in variables.items()},
        words=(*place.path, *place.other_words),
        position=place.position,
        follows_flatten=place.follows_flatten,
    )


def _loose(variable: Variable) -> WeightGroup:
    place = variable.place.inside(variable.leaf, *order.position_from_names([variable.leaf]))
    is_embedding = len(variable.shape) == 2 and re.search(r"(word|token_type|position)_embeddings", variable.leaf)
    if is_embedding:
        return _new_group(place, Kind.EMBEDDING, {"embeddings": variable})
    return _new_group(place, Kind.TENSOR, {LOOSE: variable})


def _only(by_role: Mapping[str, Variable], *roles: str) -> dict[str, Variable]:
    return {role: by_role[role] for role in roles if role in by_role}


def _recognised(place: Place, by_role: dict[str, Variable]) -> list[WeightGroup]:
    ranks = {role: len(variable.shape) for role, variable in by_role.items()}
    if "bias" in by_role and ("gamma" in by_role or "moving_mean" in by_role) and "kernel" not in by_role:
        by_role["beta"] = by_role.pop("bias")  # as flax calls it
    if "moving_mean" in by_role and "moving_variance" in by_role:
        return [_new_group(place, Kind.BATCH_NORM, _only(by_role, "gamma", "beta", "moving_mean", "moving_variance"))]
    if ranks.get("kernel") == ranks.get("recurrent_kernel") == 2:
        return _recurrent(place, by_role)
    if ranks.get("depthwise_kernel", 0) > 2 or (ranks.get("kernel", 0) > 2 and _is_depthwise(place, by_role)):
        return _depthwise(place, by_role)
    if ranks.get("embeddings") == 2 or (ranks == {"kernel": 2} and place.mentions("embed")):
        return [_new_group(place, Kind.EMBEDDING, {"embeddings": by_role.get("embeddings") or by_role["kernel"]})]
    if ranks.get("transposed_kernel") == 2:
        kernel = by_role["transposed_kernel"]
        layer = _new_group(place, Kind.DENSE, {"kernel": kernel} | _only(by_role, "bias"), kernel=kernel.shape[::-1])
        layer.parts["kernel"] = [Part(kernel.name, layouts.TRANSPOSED)]
        return [layer]
    if ranks.get("kernel", 0) >= 2:
        return [_dense_or_convolution(place, _only(by_role, "kernel", "bias"))]
    if "gamma" in by_role or ("beta" in by_role and place.mentions("norm")):
        return [_new_group(place, Kind.NORM, _only(by_role, "gamma", "beta"))]
    return []


def _recurrent(place: Place, by_role: dict[str, Variable]) -> list[WeightGroup]:
    units, width = by_role["recurrent_kernel"].shape
    kind = RECURRENT_KIND_BY_GATES.get(width // units if units else 0)
    if kind is None:
        return []
    layer = _new_group(place, kind, _only(by_role, "kernel", "recurrent_kernel", "bias"))
    if layer.shapes.get("bias") == (2 * width,):  # CuDNNLSTM or CuDNNGRU
        layer.shapes["bias"] = (2, width)
        layout = Layout("from cuDNN's order", functools.partial(from_cudnn, gates=width // units))
        for role in "kernel", "recurrent_kernel":
            layer.parts[role] = [Part(by_role[role].name, layout)]
    return [layer]


def _is_depthwise(place: Place, by_role: dict[str, Variable]) -> bool:
    *_, channels, multiplier = by_role["kernel"].shape
    has_bias_for_each = "bias" in by_role and channels > 1 and by_role["bias"].shape == (channels * multiplier,)
    return place.mentions("depthwise") or (has_bias_for_each and not place.mentions("transpose"))


def _depthwise(place: Place, by_role: dict[str, Variable]) -> list[WeightGroup]:
    """Returns a depthwise or a separable convolution as ordinary ones.

    A depthwise convolution is one with a group for each channel. A separable one has a pointwise one after it.
    """
    kernel = by_role.get("depthwise_kernel") or by_role["kernel"]
    *space, channels, multiplier = kernel.shape
    grouped = (*space, 1, channels * multiplier)
    bias = _only(by_role, "bias")
    if "pointwise_kernel" not in by_role:
        return [_new_group(place, Kind.CONVOLUTION, {"kernel": kernel} | bias, kernel=grouped)]
    return [
        _new_group(place.inside("depthwise", 0), Kind.CONVOLUTION, {"kernel": kernel}, kernel=grouped),
        _new_group(
            place.inside("pointwise", 1),
            Kind.CONVOLUTION,
            {"kernel": by_role["pointwise_kernel"]} | bias,
        ),
    ]


def _dense_or_convolution(place: Place, variables: dict[str, Variable]) -> WeightGroup:
    shape = variables["kernel"].shape
    bias = variables.get("bias")
    if len(shape) == 2:
        layer = _new_group(
            place,
            Kind.DENSE,
            variables,
            **({"bias": (shape[1],)} if bias and math.prod(bias.shape) == shape[1] else {}),
        )
        if place.mentions("lstmcell") or place.mentions("basicrnncell"):
            return as_fused_cell(layer, gates=4 if place.mentions("lstm") else 1) or layer
        if place.path[-1:] in (("gates",), ("candidate",)):
            layer.refusal = "TensorFlow 1's GRUCell resets before it multiplies, so no stock GRU computes its function"
        return layer

    part = order.attention_part(place.path[-1]) if place.path and not place.mentions("conv") else None
    if len(shape) == 3 and part is not None:  # (model, heads, head) for the inputs, and (heads, head, model) after
        is_output = part == 3
        flat = (shape[0] * shape[1], shape[2]) if is_output else (shape[0], shape[1] * shape[2])
        layer = _new_group(place, Kind.DENSE, variables, kernel=flat, bias=flat[1:])
        layer.heads = shape[0] if is_output else shape[1]
        layer.words += (ATTENTION_OUTPUT,) if is_output else ()
        return layer

    layer = _new_group(place, Kind.CONVOLUTION, variables)
    if place.mentions("transpose") or "conv" in place.class_name.lower():
        layer.is_transposed = place.mentions("transpose")
    return layer


def as_fused_cell(dense: WeightGroup, gates: int) -> WeightGroup | None:
    """Returns the dense layer as a cell, if its shape allows.

    TensorFlow 1's cells keep one kernel, for the input and the state side by side.
    """
    rows, width = dense.shapes["kernel"]
    units, remainder = divmod(width, gates)
    inputs = rows - units
    if remainder or inputs <= 0:
        return None
    reordered = layouts.gates_in_order(_TF1_GATE_ORDER, units) if gates == 4 else layouts.AS_IS
    kernel = dense.parts["kernel"][0].name
    cell = WeightGroup(
        name=dense.name,
        kind=RECURRENT_KIND_BY_GATES[gates],
        shapes=dense.shapes | {"kernel": (inputs, width), "recurrent_kernel": (units, width)},
        parts={
            "kernel": [Part(kernel, layouts.part_of(0, 0, inputs).then(reordered))],
            "recurrent_kernel": [Part(kernel, layouts.part_of(0, inputs, rows).then(reordered))],
        },
        words=dense.words,
        position=dense.position,
        forget_bias=None if gates == 4 and "cudnn_compatible" not in dense.name else 0.0,
    )
    if "bias" in dense.parts:
        cell.parts["bias"] = [Part(dense.parts["bias"][0].name, reordered)]
    return cell
