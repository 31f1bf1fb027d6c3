"""The pairs of layers that the caller's `names` gives, and the links of any pairs under the caller's corrections."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfadam._model.weights.groups import Kind, WeightGroup
from tfadam._resume.pairing import connecting
from tfadam._resume.pairing import corrections as given
from tfadam._resume.pairing.by_structure import forced
from tfadam._resume.pairing.by_structure.forced import Lookalikes
from tfadam._resume.pairing.connecting import Shapes
from tfadam._resume.pairing.corrections import Corrections
from tfadam._resume.pairing.vocabulary import Vocabulary
from tfadam._resume.port import Port, PortLayer
from tfadam._resume.port.filling import Filling
from tfadam._state import Shape


class Connected(NamedTuple):
    filling: Filling
    refusals: list[str]
    refused: set[str]  # the keys and the names of those layers


def as_the_port_has_them(
    groups: Sequence[WeightGroup], port: Port, corrections: Corrections
) -> dict[WeightGroup, WeightGroup]:
    """Returns each stored layer, read as the kind that the port has.

    Under a name of the user's own, a TensorFlow 1 cell looks dense, and a depthwise convolution looks ordinary.
    """
    wanted = {layer.signature for layer in port.layers}
    wanted_groups = {(layer.signature, layer.groups) for layer in port.layers}
    cells = [layer for layer in port.layers if layer.is_recurrent]

    def reread(group: WeightGroup) -> WeightGroup:
        if group.signature in wanted or group.refusal:
            return connecting.with_forget_bias(group, corrections.forget_bias)
        if group.kind is Kind.CONVOLUTION and group.is_transposed is None:
            *space, channels, multiplier = group.shapes["kernel"]
            depthwise = dataclasses.replace(group, shapes=group.shapes | {"kernel": (*space, 1, channels * multiplier)})
            return depthwise if (depthwise.signature, channels) in wanted_groups else group
        return next(
            filter(None, (connecting.as_the_cell(group, each, corrections.forget_bias) for each in cells)), group
        )

    return {group: reread(group) for group in groups}


def partners(
    reread: Mapping[WeightGroup, WeightGroup], port: Port, corrections: Corrections, problems: list[str]
) -> dict[WeightGroup, PortLayer]:
    """To name one tensor is to name its layer, provided that the two layers fit and no other entry objects."""
    found: dict[WeightGroup, PortLayer] = {}
    for pair in corrections.layers:
        both = Lookalikes([reread.get(group, group) for group in pair.stored], pair.in_port)
        kinds = both.divided(lambda layer: layer.signature).values()
        paired = forced.pair_up(kinds, Vocabulary(*both), port.forward).partners
        found |= paired
        if len(paired) < len(pair.stored):
            stored, own = (" and ".join(each.summary() for each in side[:3]) for side in both)
            problems.append(f"names pairs {stored} with {own}, which differs. Name single layers or tensors")

    holders: dict[str, list[PortLayer]] = defaultdict(list)
    for layer in port.layers:
        for name in layer.tensor_names():
            holders[name].append(layer)
    by_key = {key: group for group in reread.values() if group.kind is not Kind.TENSOR for key in group.tensor_names()}
    taken = set(found.values())
    for source in dict.fromkeys(by_key[key] for key in corrections.tensors if key in by_key):
        entries = {(key, corrections.tensors[key]) for key in source.tensor_names() if key in corrections.tensors}
        fitting = [
            layer
            for layer in holders[min(entries)[1]]
            if layer not in taken
            and layer.signature == source.signature
            and entries <= _possible_entries(source, layer)
        ]
        # Of the three layers in one packed parameter, the one of the same name; or else the next.
        if target := min(fitting, key=lambda each: each.words[-1:] != source.words[-1:], default=None):
            found[source] = target
            taken.add(target)
    return found


def _possible_entries(source: WeightGroup, target: PortLayer) -> set[tuple[str, str]]:
    return {
        (ours.name, theirs.name)
        for role in source.parts
        for ours in source.parts[role]
        for theirs in target.parts.get(role, [])
    }


def connect_all(
    pairs: Mapping[WeightGroup, PortLayer], stored_shapes: Mapping[str, Shape], port: Port, corrections: Corrections
) -> Connected:
    refusals = {source: text for source, target in pairs.items() if (text := connecting.refusal(source, target))}
    refused = {name for source in refusals for name in (*source.tensor_names(), *pairs[source].tensor_names())}
    filling = Filling.joined(
        connecting.connect(source, target.with_flattens_followed(), Shapes(stored_shapes, port.shapes))
        for source, target in pairs.items()
        if source not in refusals
    )
    linked = {(link.key, link.name) for link in filling.links}
    direct = {
        key: name for key, name in corrections.tensors.items() if (key, name) not in linked and key not in refused
    }
    replaced_names = set(direct.values()) | corrections.kept_names
    links_to = Counter(link.name for link in filling.links)
    filling.links = [
        given.with_given_layout(link, corrections, keeps_place=links_to[link.name] > 1)
        for link in filling.links
        if link.key not in corrections.skipped_keys and link.name not in replaced_names
    ]
    filling.links += given.direct_links(direct, corrections, stored_shapes, port)
    given_names = set(corrections.tensors.values()) | corrections.kept_names
    filling.fixed = [each for each in filling.fixed if each.name not in given_names]
    return Connected(filling, list(refusals.values()), refused)
