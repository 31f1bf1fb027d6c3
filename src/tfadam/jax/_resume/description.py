"""A tree of parameters as pairing sees it. flax keeps TensorFlow's layouts, except in its recurrent cells."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from tfadam._model import Regularizer
from tfadam._model.weights.groups import RECURRENT_KIND_BY_GATES, Kind, Part
from tfadam._model.weights.layouts import part_of
from tfadam._model.weights.order import Position, attention_part, position_from_names
from tfadam._model.weights.variables import Place, Variable, recognise_groups
from tfadam._resume.port import Host, NotRunError, Port, PortLayer, Share
from tfadam.jax._resume import tracing
from tfadam.jax._resume.tracing import Apply
from tfadam.jax._resume.trial import Train
from tfadam.jax._state import Tree, leaves_by_name

_COLLECTIONS = ("params", "batch_stats")
_NNX_LEAVES = ("value", "raw_value")
_LSTM_GATES = "ifgo"  # in Keras's order
_CELL_PART = re.compile(r"[ih][ifgorzn]?_?|dense_[ih]")
_GRU_REFUSAL = (
    "flax's GRU cell has one bias for each of two gates where Keras trains two, so they would move half as fast"
)


class _Jax(Host):
    keywords = ("mask", "eps_root", "mu_dtype")
    how_to_freeze_a_norm = "Give it use_running_average=True, and keep that when you call train()."
    how_to_train_a_norm = "Give it use_running_average=False, as the module's train() does."

    def __init__(self, has_a_training_mode: bool) -> None:
        self.has_a_training_mode = has_a_training_mode

    def penalty_line(self, names: Sequence[str], regularizer: Regularizer) -> str:
        l1, l2, _ = regularizer
        terms = [f"{factor} * jnp.{function}(w).sum()" for factor, function in ((l1, "abs"), (l2, "square")) if factor]
        leaves = ["params" + "".join(f"[{part!r}]" for part in name.split("/")) for name in names]
        return f"loss += sum({' + '.join(terms)} for w in [{', '.join(leaves)}])"

    def can_clip(self, shares: Sequence[Share]) -> bool:
        return len(shares) == 1


def describe(params: Tree, apply: Apply | None, example: object, train: Train | None = None) -> Port:
    if example is not None and apply is None:
        raise ValueError("example needs apply, a function that is called as apply(params, *example).")
    leaves = {name: leaf for name, leaf in leaves_by_name(params).items() if _is_float(leaf)}
    found = [_variable(name, jnp.shape(leaf)) for name, leaf in leaves.items()]
    by_cell: dict[tuple[str, ...], dict[str, Variable]] = defaultdict(dict)
    for variable in found:
        *outer, part = variable.place.path or ("",)
        if _CELL_PART.fullmatch(part):
            by_cell[tuple(outer)][f"{part.rstrip('_')}/{variable.leaf}"] = variable
    cells = [cell for path, members in by_cell.items() if (cell := _cell(_place(path), members))]
    in_cells = {name for cell in cells for name in cell.tensor_names()}
    others = list(map(PortLayer.of, recognise_groups(variable for variable in found if variable.name not in in_cells)))
    for layer in others:
        if layer.is_transposed and layer.shapes["kernel"][-1] == layer.shapes["kernel"][-2]:
            doubt = "flax flips a transposed convolution's kernel and swaps its channels, unless transpose_kernel=True"
            layer.parts["kernel"] = [part._replace(doubt=doubt) for part in layer.parts["kernel"]]
    try:
        forward = tracing.trace(apply, train, params, leaves, example) if apply and example is not None else None
    except NotRunError as failure:
        raise failure.on_the_example() from failure.__cause__
    return Port(
        layers=cells + others,
        shapes={name: jnp.shape(leaf) for name, leaf in leaves.items()},
        aliases={},
        host=_Jax(has_a_training_mode=train is not None),
        forward=forward,
        not_run=None if apply else NotRunError("no function was given", "Pass apply, which computes the outputs."),
        trace=functools.partial(tracing.trace, apply, train, params, leaves) if apply and example is None else None,
        how_to_run=f"Pass {'example' if apply else 'apply and example'}, so that the model can be run."
        if example is None
        else "",
    )


def _is_float(leaf: jax.Array) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def _variable(name: str, shape: tuple[int, ...]) -> Variable:
    parts = name.split("/")
    if parts[0] in _COLLECTIONS and parts[1:]:
        parts = parts[1:]
    if parts[-1] in _NNX_LEAVES and parts[:-1]:
        parts = parts[:-1]
    return Variable(name, parts[-1], shape, _place(tuple(parts[:-1])))


def _place(path: tuple[str, ...]) -> Place:
    return Place(path, position=tuple(step for name in path for step in _steps(name)))


def _steps(name: str) -> Position:
    """Returns the position that a name gives.

    flax's numbers follow creation, and prove no order: in Dense()(Dense()(x)), Dense_0 runs last.
    """
    part = attention_part(name)
    if part is not None:
        return ("attention", part)
    return position_from_names([name])


def _cell(place: Place, members: Mapping[str, Variable]) -> PortLayer | None:
    """Returns the members as one recurrent layer, if they are a cell.

    flax gives each side, or each gate of each side, a dense layer of its own.
    """
    if all(f"{side}{gate}/kernel" in members for side in "ih" for gate in _LSTM_GATES):
        sides = {side: [f"{side}{gate}" for gate in _LSTM_GATES] for side in "ih"}
    elif all(f"{side}{gate}/kernel" in members for side in "ih" for gate in "zrn"):
        sides = {side: [f"{side}{gate}" for gate in "zrn"] for side in "ih"}
    elif "dense_i/kernel" in members and "dense_h/kernel" in members:
        sides = {"i": ["dense_i"], "h": ["dense_h"]}
    elif "i/kernel" in members and "h/kernel" in members:
        sides = {"i": ["i"], "h": ["h"]}
    else:
        return None
    side_with_bias = next((side for side in "hi" if all(f"{part}/bias" in members for part in sides[side])), None)
    pieces = {
        "kernel": [members[f"{part}/kernel"] for part in sides["i"]],
        "recurrent_kernel": [members[f"{part}/kernel"] for part in sides["h"]],
    }
    if side_with_bias:
        pieces["bias"] = [members[f"{part}/bias"] for part in sides[side_with_bias]]
    shapes = {role: (*own[0].shape[:-1], sum(each.shape[-1] for each in own)) for role, own in pieces.items()}
    units, width = shapes["recurrent_kernel"]
    kind = RECURRENT_KIND_BY_GATES.get(width // units)
    if kind is None:
        return None
    parts = {role: _side_by_side(own) for role, own in pieces.items()}
    if kind is Kind.GRU:
        parts["bias"] = [Part(variable.name) for variable in members.values() if variable.leaf == "bias"]
    name = "/".join(place.path) or pieces["kernel"][0].name
    return PortLayer(
        name,
        kind,
        shapes,
        parts,
        words=place.path,
        position=place.position,
        refusal=_GRU_REFUSAL if kind is Kind.GRU else "",
    )


def _side_by_side(pieces: list[Variable]) -> list[Part]:
    if len(pieces) == 1:
        return [Part(pieces[0].name)]
    width = pieces[0].shape[-1]
    return [
        Part(piece.name, part_of(len(piece.shape) - 1, number * width, (number + 1) * width))
        for number, piece in enumerate(pieces)
    ]
