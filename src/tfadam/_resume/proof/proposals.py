"""The ways in which stored tensors could fill a layer of the model. Numbers judge them, so a silly one is harmless."""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfadam._resume import corrections as given
from tfadam._resume import layouts, links, variables
from tfadam._resume.corrections import Corrections
from tfadam._resume.layers import LOOSE, Kind, Layer, Model, Part
from tfadam._resume.layouts import AS_IS, Layout
from tfadam._resume.links import Link, Links
from tfadam._resume.proof.agreement import squeezed
from tfadam._resume.proof.sides import KeySet, ModelSide, StoredSide, is_within
from tfadam._resume.vocabulary import Vocabulary
from tfadam._state import Shape

_LEADING_ROLES = ("kernel", "embeddings", "moving_variance", "gamma", "beta", LOOSE)
_OPTIONAL_ROLES = ("gamma", "beta")
_MOST_IN_A_LAYER = 4  # tensors
_MOST_SELECTIONS = 64


class Proposal(NamedTuple):
    made: Links
    keys: KeySet
    is_customary: bool  # whether it is what names and shapes alone would give


class Proposer:
    def __init__(
        self, stored: StoredSide, side: ModelSide, model: Model, corrections: Corrections, trained: Collection[str]
    ) -> None:
        self._stored = stored
        self._side = side
        self._model = model
        self._corrections = corrections
        self._trained = trained
        self._vocabulary = Vocabulary(list(set(stored.layer_of.values())), model.layers)
        self._label = functools.cache(self._vocabulary.label)
        self._named_keys: dict[str, list[str]] = defaultdict(list)
        for key, name in corrections.tensors.items():
            self._named_keys[name].append(key)
        for source, target in corrections.layers.items():
            for name in target.tensor_names():
                self._named_keys[name] += source.tensor_names()
        self._spoken_for = {key for keys in self._named_keys.values() for key in keys} | corrections.skipped_keys

    def names_correspond(self, layer: Layer, key: str) -> bool:
        return bool(self._label(layer)) and self._label(layer) == self._label(self._stored.layer_of[key])

    def candidates(self, layer: Layer, taken: KeySet) -> list[str]:
        """Returns the stored tensors that could be the layer's main one, and whose turn it is."""
        role = _leading_role(layer)
        keys = [key for key in self._unused(layer, role, taken) if self._forms(key, layer, role)]
        if layer.kind in (Kind.LSTM, Kind.RNN):
            rows, width = layer.shapes["kernel"]
            fused = (rows + layer.shapes["recurrent_kernel"][0], width)
            keys += [
                key for key in self._unused(layer, role, taken, math.prod(fused)) if self._stored.shapes[key] == fused
            ]
        return [key for key in keys if any(self._selections(layer, key, taken))]

    def of(self, layer: Layer, candidates: Sequence[str], taken: KeySet, upstream: KeySet) -> Iterator[Proposal]:
        """Yields the likeliest first. `upstream` is what leads to the layer in the model."""
        stored = self._stored
        ranked = sorted(
            candidates,
            key=lambda key: (
                not self.names_correspond(layer, key),
                stored.needs[key] != upstream,
                not any(each in self._trained for each in stored.layer_of[key].tensor_names()),
                stored.layer_of[key].kind is not layer.kind,
            ),
        )
        ways = [self._ways(layer, selection) for key in ranked for selection in self._selections(layer, key, taken)]
        for round_ in itertools.zip_longest(*ways, self._joined(layer, taken)):
            yield from filter(None, round_)

    def _unused(self, layer: Layer, role: str, taken: KeySet, size: int | None = None) -> list[str]:
        stored = self._stored
        named = [key for part in layer.parts[role] for key in self._named_keys.get(part.name, ())]
        of_its_size = stored.keys_by_size.get(math.prod(layer.shapes[role]) if size is None else size, [])
        free = ~taken
        return [
            key
            for key in of_its_size
            if stored.bits[key] & free
            and (stored.needs[key] & free).bit_count() < _MOST_IN_A_LAYER
            and (key in named if named else key not in self._spoken_for)
        ]

    def _selections(self, layer: Layer, leading_key: str, taken: KeySet) -> Iterator[dict[str, str]]:
        """Yields a key for each role. Tensors that the file names as one layer stay together."""
        stored = self._stored
        home = stored.layer_of[leading_key]
        leading_role = _leading_role(layer)
        is_fused = math.prod(stored.shapes[leading_key]) != math.prod(layer.shapes[leading_role])
        is_like_home = _role_in(home, leading_key) == leading_role != LOOSE
        options: dict[str, Sequence[str | None]] = {leading_role: [leading_key]}
        for role, parts in layer.parts.items():
            if (
                role in options
                or (is_fused and role == "recurrent_kernel")
                or parts[0].name in self._corrections.kept_names
            ):
                continue
            companion = home.parts[role][0].name if is_like_home and role in home.parts else None
            if companion and companion in self._unused(layer, role, taken, math.prod(stored.shapes[companion])):
                options[role] = [companion]
                continue
            others = [key for key in self._unused(layer, role, taken) if self._forms(key, layer, role)]
            strays = [key for key in others if stored.layer_of[key].kind is Kind.TENSOR or stored.layer_of[key] is home]
            options[role] = [*(strays or others), *([None] if role in _OPTIONAL_ROLES else [])]
        for keys in itertools.islice(itertools.product(*options.values()), _MOST_SELECTIONS * 8):
            chosen = [key for key in keys if key]
            available = taken | stored.set_of(chosen)
            if len(set(chosen)) == len(chosen) and all(is_within(stored.needs[key], available) for key in chosen):
                yield {role: key for role, key in zip(options, keys) if key}

    def _forms(self, key: str, layer: Layer, role: str) -> list[Layout]:
        """Returns the layouts that lead from the stored tensor to the role's shape, the customary one first."""
        shape, wanted = self._stored.shapes[key], layer.shapes[role]
        home = self._stored.layer_of[key]
        own_role = _role_in(home, key)
        if len(wanted) == 1 and own_role != role and LOOSE not in (own_role, role):  # a mean is never a variance
            return []
        has_given_layout = {key, layer.parts[role][0].name} & self._corrections.layouts.keys()
        if own_role == role and (home.shapes[role] == wanted or (role == "bias" and layer.second_bias)):
            forms = [home.parts[role][0].layout]
        else:
            forms = [AS_IS] if has_given_layout or _merges_axes(shape, wanted) or _merges_axes(wanted, shape) else []
        rank = len(shape)
        if layer.kind is Kind.CONVOLUTION and rank > 2 and role == "kernel":
            orders: Sequence[tuple[int, ...]] = [(*range(rank - 2), rank - 1, rank - 2)]
        elif rank <= 4:
            long_axes = [axis for axis in range(rank) if shape[axis] > 1]
            short_axes = [axis for axis in range(rank) if shape[axis] <= 1]
            orders = [(*each, *short_axes) for each in itertools.permutations(long_axes)][1:]
        else:
            orders = []
        forms += [
            layouts.with_axes(axes)
            for axes in orders
            if squeezed(tuple(shape[axis] for axis in axes)) == squeezed(wanted)
        ]
        if layer.kind is Kind.CONVOLUTION and math.prod(shape[:-2]) > 1:
            forms += [layouts.flipped(rank - 2).then(form) for form in forms]
        return forms

    def _ways(self, layer: Layer, selection: Mapping[str, str]) -> Iterator[Proposal]:
        plain = dataclasses.replace(layer, parts=layer.plain_parts or layer.parts)
        is_traced = any(part.reorders_features for parts in layer.parts.values() for part in parts)
        homes = {role: self._stored.layer_of[key] for role, key in selection.items()}
        keeps_roles = all(
            LOOSE in (role, own := _role_in(home, selection[role])) or own == role for role, home in homes.items()
        )
        for number, source in enumerate(self._sources(layer, selection)):
            if is_traced or not number:
                yield self._connected(source, layer, is_customary=keeps_roles and not number)
            if is_traced or number:
                yield self._connected(source, plain, is_customary=False)
        for source in self._sources(layer, selection):
            for reordered in self._with_features_reordered(source):
                yield self._connected(reordered, plain, is_customary=False)

    def _sources(self, layer: Layer, selection: Mapping[str, str]) -> Iterator[Layer]:
        """Yields the selected tensors as a stored layer, in each of their forms."""
        stored = self._stored
        leading_role = _leading_role(layer)
        home = stored.layer_of[selection[leading_role]]
        if "recurrent_kernel" in layer.shapes and "recurrent_kernel" not in selection:
            shapes = {role: stored.shapes[key] for role, key in selection.items()}
            dense = Layer(home.name, Kind.DENSE, shapes, {role: [Part(key)] for role, key in selection.items()})
            if cell := variables.as_fused_cell(dense, gates=4 if layer.kind is Kind.LSTM else 1):
                if self._corrections.forget_bias is not None:
                    yield dataclasses.replace(cell, forget_bias=self._corrections.forget_bias, traits={})
                    return
                yield cell
                yield dataclasses.replace(cell, forget_bias=float(not cell.forget_bias), traits={})
            return
        shapes = {role: layer.shapes[role] for role in selection}
        if home.kind is layer.kind and "recurrent_kernel" in home.shapes and "bias" in home.shapes.keys() & shapes:
            shapes["bias"] = home.shapes["bias"]
        traits = home.traits if home.kind is layer.kind else {"trainable": home.traits.get("trainable")}
        for forms in itertools.product(*(self._forms(key, layer, role) or [AS_IS] for role, key in selection.items())):
            parts = {role: [Part(key, form)] for (role, key), form in zip(selection.items(), forms)}
            yield Layer(home.name, layer.kind, shapes, parts, traits=traits)

    def _with_features_reordered(self, source: Layer) -> Iterator[Layer]:
        """Yields the layer with its features in other orders.

        The model may flatten, unflatten or shuffle with the channels at the other end.
        """
        leading = source.shapes[_leading_role(source)]
        counts = self._side.channel_counts
        of_inputs = [None, *(counts.get(leading[-2], ()) if len(leading) > 1 else ())]
        of_outputs = [
            None,
            *(counts.get(leading[-1], ()) if leading and "recurrent_kernel" not in source.shapes else ()),
        ]
        for before, after in sorted(itertools.product(of_inputs, of_outputs), key=lambda pair: all(pair))[1:]:
            parts = {}
            for role, (part,) in source.parts.items():
                shape = source.shapes[role]
                layout = part.layout.then(
                    layouts.reshaped(part.layout.shape_of_result(self._stored.shapes[part.name]), shape)
                )
                if before and role == _leading_role(source):
                    layout = layout.then(layouts.with_channels_first(axis=-2, channels=before, length=shape[-2]))
                if after and shape[-1:] == leading[-1:]:
                    layout = layout.then(layouts.with_channels_first(axis=-1, channels=after, length=shape[-1]))
                parts[role] = [Part(part.name, layout)]
            yield dataclasses.replace(source, parts=parts)

    def _connected(self, source: Layer, layer: Layer, is_customary: bool) -> Proposal:
        kept = self._corrections.kept_names
        filled = {role: parts for role, parts in layer.parts.items() if parts[0].name not in kept}
        made = Links()
        try:
            links.connect(
                source, dataclasses.replace(layer, parts=filled), self._stored.shapes, self._model.shapes, into=made
            )
        except ValueError:  # its sizes do not fit
            made.refusals.append(f"{source.summary()} does not fit {layer.summary()}.")
        made.links = [
            given.with_given_layout(link, self._corrections, keeps_place=_is_packed(link)) for link in made.links
        ]
        return Proposal(made, self._stored.set_of(link.key for link in made.links), is_customary)

    def _joined(self, layer: Layer, taken: KeySet) -> Iterator[Proposal]:
        """Yields proposals that join stored tensors.

        One dense layer may hold several stored ones side by side, or a cell's two kernels one above the other.
        """
        if layer.kind is not Kind.DENSE or layer.parts["kernel"][0].where:
            return
        rows, width = layer.shapes["kernel"]
        stored = self._stored
        for count in 3, 2, 4:
            keys = self._unused(layer, "kernel", taken, rows * width // count)
            homes = [stored.layer_of[key] for key in keys if is_within(stored.needs[key], taken)]
            fitting = [
                home
                for home in homes
                if home.shapes.get("kernel") == (rows, width / count) and home.parts.keys() == layer.parts.keys()
            ]
            for chosen in itertools.islice(itertools.permutations(fitting, count), _MOST_SELECTIONS):
                yield self._side_by_side(
                    layer, {role: [home.parts[role][0].name for home in chosen] for role in layer.parts}, axis=-1
                )
        for key in (key for inputs in range(1, rows) for key in self._unused(layer, "kernel", taken, inputs * width)):
            cell = stored.layer_of[key]
            if (
                "recurrent_kernel" in cell.parts
                and _role_in(cell, key) == "kernel"
                and ("bias" in cell.parts) == ("bias" in layer.parts)
            ):
                kernels = [key, cell.parts["recurrent_kernel"][0].name]
                biases = {"bias": [part.name for part in cell.parts["bias"]]} if "bias" in cell.parts else {}
                if sum(stored.shapes[each][0] for each in kernels) == rows and cell.shapes.get("bias", (width,)) == (
                    width,
                ):
                    yield from (
                        self._side_by_side(layer, {"kernel": each} | biases, axis=0)
                        for each in (kernels, kernels[::-1])
                    )

    def _side_by_side(self, layer: Layer, keys: Mapping[str, Sequence[str]], axis: int) -> Proposal:
        """Returns the proposal that joins these tensors.

        `axis` is that of Keras's form along which the tensors are joined.
        """
        made = Links()
        for role, own in keys.items():
            (part,) = (layer.plain_parts or layer.parts)[role]
            whole = layer.shapes[role]
            joined_axis = axis % len(whole)
            axis_in_model = len(whole) - 1 - joined_axis if part.layout is layouts.TRANSPOSED else joined_axis
            start = 0
            for key in own:
                shape = self._stored.shapes[key]
                length = math.prod(shape) * whole[joined_axis] // math.prod(whole)
                piece = (*whole[:joined_axis], length, *whole[joined_axis + 1 :])
                where = (*[slice(None)] * axis_in_model, slice(start, start + length)) if len(own) > 1 else ()
                made.links.append(Link(key, part.name, role, layouts.reshaped(shape, piece).then(part.layout), where))
                start += length
        return Proposal(made, self._stored.set_of(link.key for link in made.links), is_customary=False)


def _is_packed(link: Link) -> bool:
    return len(link.where) == 1 and isinstance(link.where[0], slice) and link.where[0] != slice(None)


def _leading_role(layer: Layer) -> str:
    return next(role for role in _LEADING_ROLES if role in layer.shapes)


def _role_in(layer: Layer, key: str) -> str:
    return next(role for role, parts in layer.parts.items() if parts[0].name == key)


def _merges_axes(shape: Shape, merged: Shape) -> bool:
    """Whether some neighbouring axes of `shape` give `merged`."""
    return math.prod(shape) == math.prod(merged) and {1, *np.cumprod(merged).tolist()} <= {
        1,
        *np.cumprod(shape).tolist(),
    }
