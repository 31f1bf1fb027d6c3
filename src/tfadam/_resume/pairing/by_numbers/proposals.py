"""The stored tensors that could fill a layer of the port, the likeliest first."""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tfadam._model.weights.groups import LOOSE, Kind, Part, WeightGroup
from tfadam._model.weights.layouts import AS_IS, Layout
from tfadam._resume.compare.sides import KeySet, PortSide, StoredSide, is_within
from tfadam._resume.pairing import connecting
from tfadam._resume.pairing import corrections as given
from tfadam._resume.pairing.by_numbers import forms
from tfadam._resume.pairing.by_numbers.forms import leading_role
from tfadam._resume.pairing.connecting import Shapes
from tfadam._resume.pairing.corrections import Corrections
from tfadam._resume.pairing.vocabulary import Vocabulary
from tfadam._resume.port import Port, PortLayer
from tfadam._resume.port.filling import Filling, Link

_OPTIONAL_ROLES = ("gamma", "beta")
_MOST_IN_A_LAYER = 4  # tensors
_MOST_SELECTIONS = 512
_MOST_JOINS = 64


class Proposal(NamedTuple):
    filling: Filling
    keys: KeySet
    is_customary: bool = False  # whether it is what names and shapes alone would give
    refusal: str = ""


class Proposer:
    def __init__(
        self, stored: StoredSide, side: PortSide, port: Port, corrections: Corrections, trained: Collection[str]
    ) -> None:
        self._stored = stored
        self._side = side
        self._shapes = Shapes(stored.shapes, port.shapes)
        self._corrections = corrections
        self._trained = trained
        self._label = functools.cache(Vocabulary(stored.model.groups, port.layers).label)
        self._named_keys: dict[str, list[str]] = defaultdict(list)  # by name in the port
        for key, name in corrections.tensors.items():
            self._named_keys[name].append(key)
        for pair in corrections.layers:
            for name in (name for layer in pair.in_port for name in layer.tensor_names()):
                self._named_keys[name] += pair.keys
        self._spoken_for = corrections.named_keys | corrections.skipped_keys

    def names_correspond(self, layer: PortLayer, key: str) -> bool:
        return bool(self._label(layer)) and self._label(layer) == self._label(self._stored.group_of[key])

    def candidates(self, layer: PortLayer, placed: KeySet) -> list[str]:
        """Returns the stored tensors that could be the layer's main one, and whose turn it is."""
        role = leading_role(layer)
        keys = [key for key in self._unplaced(layer, role, placed) if self._forms(key, layer, role)]
        if layer.kind in (Kind.LSTM, Kind.RNN):
            rows, width = layer.shapes["kernel"]
            fused = (rows + layer.shapes["recurrent_kernel"][0], width)
            of_its_size = self._unplaced(layer, role, placed, math.prod(fused))
            keys += [key for key in of_its_size if self._stored.shapes[key] == fused]
        return [key for key in keys if any(self._selections(layer, key, placed))]

    def of(self, layer: PortLayer, candidates: Sequence[str], placed: KeySet, upstream: KeySet) -> Iterator[Proposal]:
        """Yields each candidate's likeliest form, then each one's next. `upstream` is what leads to the layer."""
        stored = self._stored

        def unlikeliness(key: str) -> tuple[bool, ...]:
            group = stored.group_of[key]
            is_trained = any(each in self._trained for each in group.tensor_names())
            return (
                not self.names_correspond(layer, key),
                stored.needs[key] != upstream,
                not is_trained,
                group.kind is not layer.kind,
            )

        selections = [
            each for key in sorted(candidates, key=unlikeliness) for each in self._selections(layer, key, placed)
        ]
        sequences = [self._in_each_form(layer, selection) for selection in selections]
        for one_of_each in itertools.zip_longest(*sequences, self._joined(layer, placed)):
            yield from filter(None, one_of_each)

    def _unplaced(self, layer: PortLayer, role: str, placed: KeySet, size: int | None = None) -> list[str]:
        """Returns the keys of the role's size that the caller's names allow, and that wait for no other layer."""
        stored, unplaced = self._stored, ~placed
        named = [key for part in layer.parts[role] for key in self._named_keys.get(part.name, ())]
        return [
            key
            for key in stored.keys_by_size.get(math.prod(layer.shapes[role]) if size is None else size, [])
            if stored.bits[key] & unplaced
            and (stored.needs[key] & unplaced).bit_count() < _MOST_IN_A_LAYER
            and (key in named if named else key not in self._spoken_for)
        ]

    def _forms(self, key: str, layer: PortLayer, role: str) -> list[Layout]:
        is_given = bool({key, layer.parts[role][0].name} & self._corrections.layouts.keys())
        return forms.of_one_tensor(key, self._stored.group_of[key], self._stored.shapes[key], layer, role, is_given)

    def _selections(self, layer: PortLayer, leading_key: str, placed: KeySet) -> Iterator[dict[str, str]]:
        """Yields a key for each of the layer's roles, such that all of them can run now."""
        stored, main_role = self._stored, leading_role(layer)
        has_both_kernels = math.prod(stored.shapes[leading_key]) != math.prod(layer.shapes[main_role])
        options: dict[str, Sequence[str | None]] = {main_role: [leading_key]}
        for role, parts in layer.parts.items():
            is_filled = role == main_role or (has_both_kernels and role == "recurrent_kernel")
            if not is_filled and parts[0].name not in self._corrections.kept_names:
                options[role] = self._companions(layer, role, leading_key, placed)
        for keys in itertools.islice(itertools.product(*options.values()), _MOST_SELECTIONS):
            selection = {role: key for role, key in zip(options, keys) if key}
            chosen = stored.set_of(selection.values())
            can_run = all(is_within(stored.needs[key], placed | chosen) for key in selection.values())
            if can_run and chosen.bit_count() == len(selection):
                yield selection

    def _companions(self, layer: PortLayer, role: str, leading_key: str, placed: KeySet) -> Sequence[str | None]:
        """Returns the keys for a further role. Tensors that the file names as one layer stay together."""
        stored = self._stored
        group = stored.group_of[leading_key]
        if group.role_of(leading_key) == leading_role(layer) != LOOSE and role in group.parts:
            own = group.parts[role][0].name
            fits = layer.is_recurrent or self._forms(own, layer, role)  # cells differ in their biases, and are told so
            if fits and own in self._unplaced(layer, role, placed, math.prod(stored.shapes[own])):
                return [own]
        fitting = [key for key in self._unplaced(layer, role, placed) if self._forms(key, layer, role)]
        of_no_other_layer = [
            key for key in fitting if stored.group_of[key] is group or stored.group_of[key].kind is Kind.TENSOR
        ]
        return [*(of_no_other_layer or fitting), *([None] if role in _OPTIONAL_ROLES else [])]

    def _in_each_form(self, layer: PortLayer, selection: Mapping[str, str]) -> Iterator[Proposal]:
        own_roles = {role: self._stored.group_of[key].role_of(key) for role, key in selection.items()}
        keeps_roles = all(own == role or LOOSE in (role, own) for role, own in own_roles.items())
        for number, source in enumerate(self._as_layers(layer, selection)):
            yield self._connected(source, layer)._replace(is_customary=keeps_roles and not number)
        for source in self._as_layers(layer, selection):
            for regrouped in forms.with_features_regrouped(source, self._stored, self._side):
                yield self._connected(regrouped, layer)

    def _as_layers(self, layer: PortLayer, selection: Mapping[str, str]) -> Iterator[WeightGroup]:
        """Yields the selected tensors as a stored layer of the port's kind."""
        group = self._stored.group_of[selection[leading_role(layer)]]
        if layer.is_recurrent and "recurrent_kernel" not in selection:
            yield from self._as_fused_cells(group.name, layer, selection)
            return
        shapes = {role: layer.shapes[role] for role in selection}
        if group.kind is layer.kind and group.is_recurrent and "bias" in group.shapes.keys() & shapes:
            shapes["bias"] = group.shapes["bias"]
        like = (
            dataclasses.replace(group, forget_bias=0.0)
            if group.kind is layer.kind
            else WeightGroup(group.name, layer.kind, {}, {})
        )
        for chosen in itertools.product(*(self._forms(key, layer, role) or [AS_IS] for role, key in selection.items())):
            parts = {role: [Part(key, form)] for (role, key), form in zip(selection.items(), chosen)}
            yield dataclasses.replace(like, shapes=shapes, parts=parts)

    def _as_fused_cells(self, name: str, layer: PortLayer, selection: Mapping[str, str]) -> Iterator[WeightGroup]:
        shapes = {role: self._stored.shapes[key] for role, key in selection.items()}
        dense = WeightGroup(name, Kind.DENSE, shapes, {role: [Part(key)] for role, key in selection.items()})
        if cell := connecting.as_the_cell(dense, layer, self._corrections.forget_bias):
            yield cell
            if self._corrections.forget_bias is None:
                yield dataclasses.replace(
                    cell, forget_bias=connecting.USUAL_FORGET_BIAS if cell.forget_bias == 0 else 0.0
                )

    def _connected(self, source: WeightGroup, layer: PortLayer) -> Proposal:
        kept = self._corrections.kept_names
        layer = dataclasses.replace(
            layer, parts={role: each for role, each in layer.parts.items() if each[0].name not in kept}
        )
        if refusal := connecting.refusal(source, layer):
            return Proposal(Filling(), keys=0, refusal=refusal)
        try:
            filling = connecting.connect(source, layer, self._shapes)
        except ValueError:  # of a reshape
            return Proposal(Filling(), keys=0, refusal=f"{source.summary()} does not fit {layer.summary()}.")
        filling.links = [given.with_given_layout(link, self._corrections, _is_packed(link)) for link in filling.links]
        return self._proposal(filling)

    def _proposal(self, filling: Filling) -> Proposal:
        return Proposal(filling, self._stored.set_of(filling.keys))

    def _joined(self, layer: PortLayer, placed: KeySet) -> Iterator[Proposal]:
        """One dense layer may hold several stored ones side by side, or a cell's two kernels one above the other."""
        if layer.kind is not Kind.DENSE or layer.parts["kernel"][0].where:
            return
        for keys in self._dense_layers_side_by_side(layer, placed):
            yield self._proposal(forms.side_by_side(layer, keys, -1, self._stored.shapes))
        for keys in self._kernels_of_a_cell(layer, placed):
            yield self._proposal(forms.side_by_side(layer, keys, 0, self._stored.shapes))

    def _dense_layers_side_by_side(self, layer: PortLayer, placed: KeySet) -> Iterator[dict[str, list[str]]]:
        rows, width = layer.shapes["kernel"]
        stored = self._stored
        for count in 3, 2, 4:
            keys = self._unplaced(layer, "kernel", placed, rows * width // count)
            groups = [stored.group_of[key] for key in keys if is_within(stored.needs[key], placed)]
            fitting = [
                each
                for each in groups
                if each.shapes.get("kernel") == (rows, width / count) and each.parts.keys() == layer.parts.keys()
            ]
            for chosen in itertools.islice(itertools.permutations(fitting, count), _MOST_JOINS):
                yield {role: [each.parts[role][0].name for each in chosen] for role in layer.parts}

    def _kernels_of_a_cell(self, layer: PortLayer, placed: KeySet) -> Iterator[dict[str, list[str]]]:
        rows, width = layer.shapes["kernel"]
        for key in (
            key for inputs in range(1, rows) for key in self._unplaced(layer, "kernel", placed, inputs * width)
        ):
            cell = self._stored.group_of[key]
            if (
                not cell.is_recurrent
                or cell.role_of(key) != "kernel"
                or cell.shapes.get("bias") != layer.shapes.get("bias")
            ):
                continue
            kernels = [key, cell.parts["recurrent_kernel"][0].name]
            biases = {"bias": [cell.parts["bias"][0].name]} if "bias" in cell.parts else {}
            if sum(self._stored.shapes[each][0] for each in kernels) == rows:
                yield from ({"kernel": each} | biases for each in (kernels, kernels[::-1]))


def _is_packed(link: Link) -> bool:
    return len(link.where) == 1 and isinstance(link.where[0], slice) and link.where[0] != slice(None)
