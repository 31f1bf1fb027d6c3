"""From a stored layer and one of the port to the links that fill the one from the other, and to what differs."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tfadam._model import ops
from tfadam._model.weights import layouts, variables
from tfadam._model.weights.groups import LOOSE, Kind, Part, WeightGroup
from tfadam._model.weights.layouts import Layout
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.port import PortLayer
from tfadam._resume.port.filling import Filling, FixedValue, Link, shape_at
from tfadam._state import Array, Shape

_NEUTRAL_VALUES = {"gamma": 1.0, "beta": 0.0}
_NORMS = (ops.BatchNorm, ops.LayerNorm, ops.GroupNorm)
_WINDOWS = (ops.Convolution, ops.TransposedConvolution)
USUAL_FORGET_BIAS = 1.0


class Shapes(NamedTuple):
    stored: Mapping[str, Shape]  # by key
    in_port: Mapping[str, Shape]  # by name


def as_the_cell(dense: WeightGroup, layer: PortLayer, forget_bias: float | None) -> WeightGroup | None:
    """Returns what looks like a dense layer as the port's cell, if it fits. A TensorFlow 1 cell has one kernel."""
    if dense.kind is not Kind.DENSE or layer.kind not in (Kind.LSTM, Kind.RNN):
        return None
    cell = variables.as_fused_cell(dense, gates=4 if layer.kind is Kind.LSTM else 1)
    return with_forget_bias(cell, forget_bias) if cell and cell.signature == layer.signature else None


def with_forget_bias(group: WeightGroup, given: float | None) -> WeightGroup:
    return dataclasses.replace(group, forget_bias=given) if group.forget_bias is None and given is not None else group


def refusal(stored: WeightGroup, layer: PortLayer) -> str:
    """Returns why the one cannot fill the other, or nothing."""
    reason = layer.refusal or _of_cells(stored, layer)
    for name in ("heads", "is_transposed"):
        theirs, ours = getattr(stored, name), getattr(layer, name)
        if not reason and None not in (theirs, ours) and theirs != ours:
            reason = f"its {name} is {theirs!r}, but the model's is {ours!r}"
    return reason and f"{stored.name!r} cannot continue as {layer.name!r}: {reason}."


def _of_cells(stored: WeightGroup, layer: PortLayer) -> str:
    if stored.kind is Kind.GRU:
        if {_resets_after(stored), _resets_after(layer)} == {True, False}:
            return (
                "a GRU with reset_after=False computes another function than one with reset_after=True, such as torch's"
            )
        if stored.shapes.keys() != layer.shapes.keys():
            return "only one of them has a bias"
    if stored.kind is Kind.LSTM and len(stored.shapes.get("bias", ())) == 2 and not layer.second_bias:
        return "cuDNN's LSTM trains two biases that add up, so the model's one would move half as fast"
    if isinstance(stored.op, ops.Recurrent) and isinstance(layer.op, ops.Recurrent):
        for name in ("recurrent_activation", "activation"):
            theirs, ours = (getattr(op, name).function for op in (stored.op, layer.op))
            if theirs != ours:
                return f"its {name} is {theirs!r}, but the model's is {ours!r}"
    return ""


def _resets_after(gru: WeightGroup) -> bool | None:
    if "bias" in gru.shapes:
        return len(gru.shapes["bias"]) == 2
    return gru.op.reset_after if isinstance(gru.op, ops.Recurrent) else None


def connect(stored: WeightGroup, layer: PortLayer, shapes: Shapes) -> Filling:
    filling = Filling(open_points=[OpenPoint(Word.OUTPUTS, text) for text in _differences(stored, layer)])
    if layer.second_bias and len(stored.shapes.get("bias", ())) == 2:
        layer = _with_both_biases(layer, layer.second_bias)
    # Whatever their roles, two single tensors are each other's.
    roles = dict(zip(layer.parts, stored.parts if stored.kind is Kind.TENSOR else layer.parts))
    for role, targets in layer.parts.items():
        if roles[role] not in stored.parts:
            neutral = np.full(layer.shapes[role], _NEUTRAL_VALUES[role])
            filling.fixed += [FixedValue(target.name, neutral) for target in targets]
            continue
        (source,) = stored.parts[roles[role]]
        for target in targets:
            layout = _layout(source, layer.shapes[role], target, shapes)
            link = Link(source.name, target.name, role, layout, target.where, target.doubt, target.reorders_features)
            if role == "bias" and stored.forget_bias != 0 and not layer.second_bias:
                link = link._replace(offset=target.layout.apply(_forget_gate(stored)))
            filling.links.append(_without_a_settled_doubt(link, stored))
    if layer.second_bias:  # training both of torch's biases would double the bias's step
        filling.fixed.append(FixedValue(layer.second_bias, _forget_gate(stored)))
    if stored.forget_bias is None:
        text = "A TensorFlow 1 LSTM cell does not store its forget_bias, so it is taken to be 1. Pass forget_bias."
        filling.open_points.append(OpenPoint(Word.ASSUMED, text))
    return filling


def _with_both_biases(cell: PortLayer, second_bias: str) -> PortLayer:
    """Returns the cell with both of torch's biases to be filled, since cuDNN's LSTM trains two as well."""
    names = cell.parts["bias"][0].name, second_bias
    parts = [Part(name, layouts.one_row(number)) for number, name in enumerate(names)]
    shapes = cell.shapes | {"bias": (2, *cell.shapes["bias"])}
    return dataclasses.replace(cell, shapes=shapes, parts=cell.parts | {"bias": parts}, second_bias=None)


def _layout(source: Part, keras_shape: Shape, target: Part, shapes: Shapes) -> Layout:
    source_shape, wanted = shapes.stored[source.name], shape_at(shapes.in_port[target.name], target.where)
    layout = source.layout.then(layouts.reshaped(source.layout.shape_of_result(source_shape), keras_shape))
    result_shape = target.layout.shape_of_result(keras_shape)
    if source.layout is target.layout is layouts.AS_IS:
        return layouts.reshaped(source_shape, wanted)
    return layout.then(target.layout).then(layouts.reshaped(result_shape, wanted))


def _without_a_settled_doubt(link: Link, stored: WeightGroup) -> Link:
    is_doubt_about_flatten = link.reorders_features and link.doubt
    if is_doubt_about_flatten and stored.follows_flatten is False:
        return link._replace(doubt="", reorders_features=False)
    if LOOSE in stored.parts and not link.reorders_features:  # only a kernel has another layout in torch
        return link._replace(doubt="")
    return link


def _forget_gate(stored: WeightGroup) -> Array:
    units, width = stored.shapes["recurrent_kernel"]
    bias = np.zeros(width)
    if stored.kind is Kind.LSTM:
        bias[units : 2 * units] = USUAL_FORGET_BIAS if stored.forget_bias is None else stored.forget_bias
    return bias


def _differences(stored: WeightGroup, layer: PortLayer) -> Iterator[str]:
    """Yields the settings in which the two differ. Where a port cannot be run, nothing else shows them."""
    theirs, ours = stored.op, layer.op
    # Keras has 1.001e-5 where cuDNN wants more than 1e-5.
    if isinstance(theirs, _NORMS) and isinstance(ours, _NORMS):
        if not math.isclose(theirs.epsilon, ours.epsilon, rel_tol=2e-3):
            yield f"{layer.name!r} has epsilon {ours.epsilon}, but the run had {theirs.epsilon}."
    elif isinstance(theirs, _WINDOWS) and isinstance(ours, _WINDOWS):
        for name in ("strides", "dilation_rate"):
            stated, own = getattr(theirs, name), getattr(ours, name)
            if len(stated) != len(own):  # one side has an axis of length 1
                stated, own = ([each for each in sizes if each != 1] for sizes in (stated, own))
            if stated != own:
                yield f"{layer.name!r} has {name} {getattr(ours, name)}, but the run had {getattr(theirs, name)}."
