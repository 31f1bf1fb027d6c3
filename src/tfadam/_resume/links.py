"""From a pair of layers to the copies that fill one from the other, and to what differs between them."""

import dataclasses
import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tfadam._resume import layouts
from tfadam._resume.layers import LOOSE, Constant, Kind, Layer, Part
from tfadam._resume.layouts import Index, Layout
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._state import Array, Shape
from tfadam.checkpoint._for_resuming import STATISTICS

_NEUTRAL_VALUES = {"gamma": 1.0, "beta": 0.0}
_MUST_AGREE = ("heads", "is_transposed", "recurrent_activation")
_SHOULD_AGREE = ("epsilon", "momentum", "strides", "dilation_rate", "activation")


class Evidence(str, enum.Enum):
    """What shows that a link is right."""

    OUTPUTS = "outputs agree"
    EXPECTED = "as expected"
    PLACE = "its place; unchecked"
    GIVEN = "given; unchecked"
    SHAPE = "its shape; unchecked"
    NAME = "its name; unchecked"
    ORDER = "the order; unchecked"


class Link(NamedTuple):
    """One copy: `model[name][where] = layout(checkpoint[key])`, for the weight and for each of its moments."""

    key: str
    name: str
    role: str
    layout: Layout
    where: Index = ()
    doubt: str = ""
    reorders_features: bool = False
    offset: Array | None = None  # added to the weight alone
    evidence: Evidence = Evidence.GIVEN


@dataclass
class Links:
    links: list[Link] = field(default_factory=list)
    constants: list[Constant] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    refused: list[Layer] = field(default_factory=list)
    open_points: list[OpenPoint] = field(default_factory=list)
    flagged_frozen: set[str] = field(default_factory=set)

    @classmethod
    def joined(cls, parts: Iterable["Links"]) -> "Links":
        whole = cls()
        for part in parts:
            whole.links += part.links
            whole.constants += part.constants
            whole.refusals += part.refusals
            whole.refused += part.refused
            whole.open_points += part.open_points
            whole.flagged_frozen |= part.flagged_frozen
        return whole


def shape_at(shape: Shape, where: Index) -> Shape:
    sizes = [len(range(size)[index]) if isinstance(index, slice) else index.size for size, index in zip(shape, where)]
    return (*sizes, *shape[len(where) :])


def connect(
    stored: Layer, in_model: Layer, stored_shapes: Mapping[str, Shape], model_shapes: Mapping[str, Shape], into: Links
) -> None:
    subject = f"{stored.name!r} cannot continue as {in_model.name!r}"
    if refusal := _refusal(stored, in_model):
        into.refusals.append(f"{subject}: {refusal}.")
        into.refused += [stored, in_model]
        return
    into.open_points += _differences(stored, in_model)
    if in_model.second_bias and len(stored.shapes.get("bias", ())) == 2:
        in_model = _with_both_biases(in_model, in_model.second_bias)
    if stored.traits.get("trainable") is False:
        weights = [parts for role, parts in in_model.parts.items() if role not in STATISTICS]
        into.flagged_frozen.update(part.name for parts in weights for part in parts)
    if stored.kind is Kind.TENSOR:  # whatever their roles, each has just one
        roles = dict(zip(in_model.parts, stored.parts))
    else:
        roles = {role: role for role in in_model.parts}

    for role, targets in in_model.parts.items():
        if roles[role] not in stored.parts:
            neutral = np.full(in_model.shapes[role], _NEUTRAL_VALUES[role])
            into.constants += [Constant(target.name, neutral) for target in targets]
            continue
        (source,) = stored.parts[roles[role]]
        for target in targets:
            layout = _layout(
                source, stored_shapes[source.name], in_model.shapes[role], target, model_shapes[target.name]
            )
            link = Link(source.name, target.name, role, layout, target.where, target.doubt, target.reorders_features)
            if target.reorders_features or target.doubt:
                link = _checked_against_the_file(link, stored)
            if role == "bias" and stored.forget_bias and not in_model.second_bias:
                link = link._replace(offset=target.layout.apply(_forget_gate(stored)))
            into.links.append(link)
    if in_model.second_bias:  # training both of torch's biases would double the bias's step
        into.constants.append(Constant(in_model.second_bias, _forget_gate(stored)))
    if stored.traits.get("forget_bias_is_assumed"):
        text = "A TensorFlow 1 LSTM cell does not store its forget_bias, so it is taken to be 1. Pass forget_bias."
        into.open_points.append(OpenPoint(Word.ASSUMED, text))


def _with_both_biases(cell: Layer, second_bias: str) -> Layer:
    """Returns the cell with both of torch's biases to be filled, since cuDNN's LSTM trains two as well."""
    parts = [
        Part(name, layouts.one_row(number)) for number, name in enumerate((cell.parts["bias"][0].name, second_bias))
    ]
    shapes = cell.shapes | {"bias": (2, *cell.shapes["bias"])}
    return dataclasses.replace(cell, shapes=shapes, parts=cell.parts | {"bias": parts}, second_bias=None)


def _layout(source: Part, source_shape: Shape, keras_shape: Shape, target: Part, target_shape: Shape) -> Layout:
    layout = source.layout.then(layouts.reshaped(source.layout.shape_of_result(source_shape), keras_shape))
    result_shape = target.layout.shape_of_result(keras_shape)
    wanted = shape_at(target_shape, target.where)
    if source.layout is target.layout is layouts.AS_IS:
        return layouts.reshaped(source_shape, wanted)
    return layout.then(target.layout).then(layouts.reshaped(result_shape, wanted))


def _checked_against_the_file(link: Link, stored: Layer) -> Link:
    is_doubt_about_flatten = link.reorders_features and link.doubt
    if is_doubt_about_flatten and stored.traits.get("follows_flatten") is False:
        return link._replace(doubt="", reorders_features=False)
    if LOOSE in stored.parts and not link.reorders_features:  # only a kernel has another layout in torch
        return link._replace(doubt="")
    return link


def _forget_gate(stored: Layer) -> Array:
    units, width = stored.shapes["recurrent_kernel"]
    bias = np.zeros(width)
    if stored.kind is Kind.LSTM:
        bias[units : 2 * units] = stored.forget_bias
    return bias


def _refusal(stored: Layer, in_model: Layer) -> str:
    if in_model.refusal:
        return in_model.refusal
    if stored.kind is Kind.GRU:
        resets_after = [
            len(layer.shapes["bias"]) == 2 if "bias" in layer.shapes else layer.traits.get("reset_after")
            for layer in (stored, in_model)
        ]
        if None not in resets_after and len(set(resets_after)) > 1:
            return (
                "a GRU with reset_after=False computes another function than one with reset_after=True, such as torch's"
            )
        if stored.shapes.keys() != in_model.shapes.keys():
            return "only one of them has a bias"
    if stored.kind is Kind.LSTM and len(stored.shapes.get("bias", ())) == 2 and not in_model.second_bias:
        return "cuDNN's LSTM trains two biases that add up, so the model's one would move half as fast"
    is_recurrent = stored.kind in (Kind.LSTM, Kind.GRU, Kind.RNN)
    for trait in (*_MUST_AGREE, "activation") if is_recurrent else _MUST_AGREE:
        if _disagree(stored, in_model, trait):
            return f"its {trait} is {stored.traits[trait]!r}, but the model's is {in_model.traits[trait]!r}"
    return ""


def _disagree(stored: Layer, in_model: Layer, trait: str) -> bool:
    theirs, ours = stored.traits.get(trait), in_model.traits.get(trait)
    if isinstance(theirs, float) and isinstance(ours, float):
        return not math.isclose(
            theirs, ours, rel_tol=2e-3 if trait == "epsilon" else 1e-5
        )  # Keras has 1.001e-5 for cuDNN
    if isinstance(theirs, (list, tuple)) and isinstance(ours, (list, tuple)):
        if len(theirs) != len(ours):  # one side has an axis of length 1
            return [each for each in theirs if each != 1] != [each for each in ours if each != 1]
        return list(theirs) != list(ours)
    return type(theirs) is type(ours) and isinstance(theirs, (str, int)) and theirs != ours


def _differences(stored: Layer, in_model: Layer) -> list[OpenPoint]:
    points = []
    for trait in _SHOULD_AGREE:
        if not _disagree(stored, in_model, trait):
            continue
        theirs, ours = stored.traits[trait], in_model.traits[trait]
        if trait == "momentum" and in_model.traits.get("counts_momentum_from_the_batch"):
            assert isinstance(theirs, float) and isinstance(ours, float)
            theirs, ours = round(1 - theirs, 9), round(1 - ours, 9)  # in the model's own terms
        word = Word.LAYERS if trait == "momentum" else Word.OUTPUTS
        points.append(OpenPoint(word, f"{in_model.name!r} has {trait} {ours}, but the run had {theirs}."))
    if stored.traits.get("uses_moving_statistics") and not in_model.traits.get("stops_when_frozen"):
        text = f"The run kept {in_model.name!r} on its moving statistics, also in training. Keep it in eval()."
        points.append(OpenPoint(Word.LAYERS, text))
    if in_model.traits.get("padding_idx") is not None and not stored.traits.get("mask_zero"):
        text = (
            f"{in_model.name!r} has a padding_idx, whose row gets no gradient. In TensorFlow it does, so leave it out."
        )
        points.append(OpenPoint(Word.LAYERS, text))
    return points
