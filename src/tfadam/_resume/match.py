"""Pairing without numbers, of only what is forced: first layer to layer, and then tensor to tensor."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tfadam._resume import corrections as given
from tfadam._resume import forced, layouts, links, refusals, variables
from tfadam._resume.corrections import Corrections
from tfadam._resume.forced import Lookalikes
from tfadam._resume.layers import LOOSE, Constant, Kind, Layer, Model
from tfadam._resume.links import Evidence, Link, Links
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.vocabulary import Vocabulary
from tfadam._state import Shape
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import Partitions

_RECURRENT = (Kind.LSTM, Kind.GRU, Kind.RNN)


class StoredModel(NamedTuple):
    """What a checkpoint offers."""

    layers: Sequence[Layer]
    shapes: Mapping[str, Shape]  # of every tensor, also those in no layer
    may_flatten_channels_first: bool = False
    partitioned: Mapping[str, Partitions] = {}
    optional: Collection[str] = ()  # keys that need no place


class Match(NamedTuple):
    links: list[Link]
    constants: list[Constant]
    open_points: list[OpenPoint]
    problems: list[str]  # if there are any, the links are incomplete
    flagged_frozen: set[str]  # the names of the weights whose stored layer is not trainable
    undecided: Sequence[Lookalikes] = ()  # layers that could be paired in several ways
    notes: Sequence[str] = ()  # such as what the model leaves to its loss or its loader
    unchecked: Sequence[OpenPoint] = ()  # what no numbers have compared


def automatic(stored: StoredModel, model: Model, corrections: Corrections, proven: Links) -> Match:
    """Pairs what numbers have not. Every weight on either side must find its place."""
    proven_keys = {link.key for link in proven.links}
    proven_names = {link.name for link in proven.links} | {each.name for each in proven.constants}
    open_entries = corrections._replace(
        tensors={key: name for key, name in corrections.tensors.items() if key not in proven_keys},
        layers={a: b for a, b in corrections.layers.items() if proven_keys.isdisjoint(a.tensor_names())},
    )
    layers = _as_the_model_has_them(stored.layers, model, corrections)
    known = _given_partners(layers, model, open_entries)
    settled_keys = corrections.tensors.keys() | corrections.skipped_keys | proven_keys
    settled_names = {*corrections.tensors.values(), *corrections.kept_names, *proven_names}
    partnered = {*known, *known.values()}
    free = Lookalikes(
        stored=[each for each in layers if each not in partnered and settled_keys.isdisjoint(each.tensor_names())],
        in_model=[
            each for each in model.layers if each not in partnered and settled_names.isdisjoint(each.tensor_names())
        ],
    )
    groups = [group for group in free.divided(lambda layer: layer.signature).values() if not _are_tensors(group)]
    by_layers = forced.pair_up(groups, Vocabulary(layers, model.layers), model.forward)
    unresolved = {
        layer for group in (*by_layers.ambiguous, *by_layers.contradictory) for side in group for layer in side
    }
    taken = {*partnered, *by_layers.partners, *by_layers.partners.values(), *unresolved}
    remaining = Lookalikes(
        stored=[each for layer in layers if layer not in taken for each in _tensors_of(layer, settled_keys)],
        in_model=[each for layer in model.layers if layer not in taken for each in _tensors_of(layer, settled_names)],
    )
    by_tensors = forced.pair_up(_tensor_lookalikes(remaining), Vocabulary(*remaining), model.forward)

    own = _connect(known | by_layers.partners | by_tensors.partners, stored, model, open_entries)
    evidence = {
        key: how for layer, how in (by_layers.evidence | by_tensors.evidence).items() for key in layer.tensor_names()
    }
    own.links = [link._replace(evidence=evidence.get(link.key, link.evidence)) for link in own.links]
    made = Links.joined([proven, own])
    contradictory = by_layers.contradictory + by_tensors.contradictory
    ambiguous = by_layers.ambiguous + by_tensors.ambiguous
    assumed = by_layers.by_assumed_order + by_tensors.by_assumed_order
    made.refusals += map(refusals.contradiction, contradictory)
    made.refusals += [refusals.ambiguity(lookalikes, model) for lookalikes in ambiguous]
    if assumed:
        made.open_points.append(OpenPoint(Word.ORDER, refusals.assumed_order(assumed, model)))
    unresolved.update(layer for group in (*ambiguous, *contradictory) for side in group for layer in side)
    explained = {name for layer in (*unresolved, *made.refused) for name in layer.tensor_names()}
    left_over = _left_over(Lookalikes(list(layers), model.layers), made, corrections, explained | set(stored.optional))
    _link_by_given_layouts(left_over, made, stored, model, corrections)
    if left_over.stored or left_over.in_model:
        made.refusals.append(refusals.left_over(left_over))
    return _finished(made, stored, model, corrections)._replace(undecided=[*assumed, *ambiguous, *contradictory])


def as_named(stored: StoredModel, model: Model, corrections: Corrections, proven: Links) -> Match:
    """Returns only what `names` places. A layer that is named in part is filled in part."""
    partners = _given_partners(_as_the_model_has_them(stored.layers, model, corrections), model, corrections)
    made = _connect(partners, stored, model, corrections)
    named = corrections.tensors.keys() | {key for layer in corrections.layers for key in layer.tensor_names()}
    made.links = [link for link in made.links if link.key in named]
    filled = {link.name for link in made.links}
    biases = {target.second_bias: target.parts.get("bias") for target in partners.values()}
    made.constants = [each for each in made.constants if (parts := biases.get(each.name)) and parts[0].name in filled]
    proven_keys = {link.key for link in proven.links}
    made.links = [*proven.links, *(link for link in made.links if link.key not in proven_keys)]
    made.constants = list({each.name: each for each in (*made.constants, *proven.constants)}.values())
    settled = [each for each in made.open_points if each.word is Word.ASSUMED and proven_keys >= named]
    made.open_points = [each for each in (*proven.open_points, *made.open_points) if each not in settled]
    return _finished(made, stored, model, corrections)


def _are_tensors(group: Lookalikes) -> bool:
    return (group.stored or group.in_model)[0].kind is Kind.TENSOR


def _as_the_model_has_them(stored: Sequence[Layer], model: Model, corrections: Corrections) -> list[Layer]:
    """Returns the stored layers, each read as the kind that the model has.

    Under a name of the user's own, a TensorFlow 1 cell looks dense, and a depthwise convolution looks ordinary.
    """
    wanted = {layer.signature for layer in model.layers}
    wanted_groups = {(layer.signature, layer.traits.get("groups")) for layer in model.layers}

    def reread(layer: Layer) -> Layer:
        if layer.signature in wanted or layer in corrections.layers or layer.refusal:
            return layer
        if layer.kind is Kind.DENSE:
            cells = [variables.as_fused_cell(layer, gates) for gates in (4, 1)]
            return next((cell for cell in cells if cell and cell.signature in wanted), layer)
        if layer.kind is Kind.CONVOLUTION and "is_transposed" not in layer.traits:
            *space, channels, multiplier = layer.shapes["kernel"]
            depthwise = dataclasses.replace(layer, shapes=layer.shapes | {"kernel": (*space, 1, channels * multiplier)})
            return depthwise if (depthwise.signature, channels) in wanted_groups else layer
        return layer

    def with_given_forget_bias(layer: Layer) -> Layer:
        if corrections.forget_bias is None or not layer.traits.get("forget_bias_is_assumed"):
            return layer
        return dataclasses.replace(layer, forget_bias=corrections.forget_bias, traits={})

    return [with_given_forget_bias(reread(layer)) for layer in stored]


def _given_partners(stored: Sequence[Layer], model: Model, corrections: Corrections) -> dict[Layer, Layer]:
    """Returns the pairs of layers that `names` gives.

    To name one tensor is to name its layer, provided that the two layers fit and no other entry objects.
    """
    partners = {}
    for source, target in corrections.layers.items():
        if source.signature == target.signature:
            partners[source] = target
        else:
            corrections.problems.append(f"names pairs {source.summary()} with {target.summary()}, which differs")
    holders: dict[str, list[Layer]] = {}
    for layer in model.layers:
        for name in layer.tensor_names():
            holders.setdefault(name, []).append(layer)
    key_order = {key: number for number, key in enumerate(corrections.tensors)}
    named = [
        layer for layer in stored if key_order.keys() & set(layer.tensor_names()) and layer.kind is not Kind.TENSOR
    ]
    taken = set(partners.values())
    for source in sorted(
        named, key=lambda layer: min(key_order.get(key, len(key_order)) for key in layer.tensor_names())
    ):
        entries = {(key, corrections.tensors[key]) for key in source.tensor_names() if key in corrections.tensors}
        fitting = [
            target
            for target in holders.get(min(entries)[1], [])
            if target not in taken
            and target.signature == source.signature
            and entries <= _possible_entries(source, target)
        ]
        # Of the three layers in one packed parameter, the one of the same name; or else the next.
        if target_layer := min(fitting, key=lambda each: each.words[-1:] != (source.words[-1:]), default=None):
            partners[source] = target_layer
            taken.add(target_layer)
    return partners


def _possible_entries(source: Layer, target: Layer) -> set[tuple[str, str]]:
    return {
        (ours.name, theirs.name)
        for role in source.parts
        for ours in source.parts[role]
        for theirs in target.parts.get(role, [])
    }


def _tensors_of(layer: Layer, settled: set[str]) -> list[Layer]:
    """Returns each tensor as a layer of its own. Those of recurrent layers have no meaning alone."""
    if layer.kind in _RECURRENT:
        return []
    return [
        dataclasses.replace(
            layer,
            name=layer.name if layer.kind is Kind.TENSOR else parts[0].name,
            kind=Kind.TENSOR,
            shapes={role: layer.shapes[role]},
            parts={role: parts},
            position=None if layer.position is None else (*layer.position, number),
            words=(*layer.words, role),
        )
        for number, (role, parts) in enumerate(layer.parts.items())
        if parts[0].name not in settled
    ]


def _tensor_lookalikes(tensors: Lookalikes) -> list[Lookalikes]:
    """Groups single tensors that could be each other.

    A bias is never a norm's scale, but a tensor without a role may be either.
    """
    groups = []
    for group in tensors.divided(lambda layer: layer.signature).values():
        if any(LOOSE in layer.parts for layer in (*group.stored, *group.in_model)):
            groups.append(group)
        else:
            groups += group.divided(lambda layer: tuple(layer.parts)).values()
    return groups


def _connect(partners: Mapping[Layer, Layer], stored: StoredModel, model: Model, corrections: Corrections) -> Links:
    made = Links()
    for source, target in partners.items():
        links.connect(source, target, stored.shapes, model.shapes, into=made)
    given_names = set(corrections.tensors.values()) | corrections.kept_names
    linked = {(link.key, link.name) for link in made.links}
    refused_keys = {key for layer in made.refused for key in layer.tensor_names()}
    direct = {
        key: name for key, name in corrections.tensors.items() if (key, name) not in linked and key not in refused_keys
    }
    replaced_names = set(direct.values()) | corrections.kept_names
    links_to = Counter(link.name for link in made.links)
    made.links = [
        given.with_given_layout(link, corrections, keeps_place=links_to[link.name] > 1)
        for link in made.links
        if link.key not in corrections.skipped_keys and link.name not in replaced_names
    ]
    made.links += given.direct_links(direct, corrections, stored.shapes, model)
    made.constants = [constant for constant in made.constants if constant.name not in given_names]
    return made


def _left_over(everything: Lookalikes, made: Links, corrections: Corrections, explained: set[str]) -> Lookalikes:
    """Returns layers, cut down to their tensors that have no place."""
    placed_keys = {link.key for link in made.links} | corrections.skipped_keys | explained
    placed_names = (
        {link.name for link in made.links} | {each.name for each in made.constants} | corrections.kept_names | explained
    )

    def unplaced(layers: Sequence[Layer], placed: set[str]) -> list[Layer]:
        cut_down = [
            dataclasses.replace(
                layer,
                parts={
                    role: parts for role, parts in layer.parts.items() if any(part.name not in placed for part in parts)
                },
            )
            for layer in layers
            if not placed.issuperset(layer.tensor_names())
        ]
        return [
            dataclasses.replace(layer, shapes={role: layer.shapes[role] for role in layer.parts}) for layer in cut_down
        ]

    return Lookalikes(unplaced(everything.stored, placed_keys), unplaced(everything.in_model, placed_names))


def _link_by_given_layouts(
    left_over: Lookalikes, made: Links, stored: StoredModel, model: Model, corrections: Corrections
) -> None:
    """Links what is left by the caller's layouts.

    A tensor may fit only in the layout that the caller gives. Then it needs no name, if just one place is left.
    """
    if not corrections.layouts:
        return
    keys = [key for layer in left_over.stored for key in layer.tensor_names()]
    names = [name for layer in left_over.in_model for name in layer.tensor_names()]
    fitting = [
        link
        for key in keys
        for name in names
        if (layout := corrections.layouts.get(key) or corrections.layouts.get(name))
        and not given.misfit(link := Link(key, name, LOOSE, layout), stored.shapes, model.shapes)
    ]
    uses = Counter(end for link in fitting for end in (("key", link.key), ("name", link.name)))
    made.links += [link for link in fitting if uses["key", link.key] == uses["name", link.name] == 1]
    rest = _left_over(left_over, made, corrections, explained=set())
    left_over.stored[:] = rest.stored
    left_over.in_model[:] = rest.in_model


def _in_order_of_ids(link: Link, stored: StoredModel, corrections: Corrections, problems: list[str]) -> Link:
    """Returns the link with a partitioned table's rows in the order of their ids.

    TensorFlow 1 deals the ids of a partitioned table out to its parts in turn, unless it is told otherwise.
    """
    partitions = stored.partitioned.get(link.key)
    strategy = corrections.strategies.get(link.key) or corrections.strategies.get(link.name)
    if partitions is None:
        return link
    has_given_layout = link.key in corrections.layouts or link.name in corrections.layouts
    strategy = strategy or ("div" if has_given_layout else partitions.strategy)
    if strategy is None and link.role in ("embeddings", LOOSE) and len(stored.shapes[link.key]) > 1:
        problems.append(
            f"{link.key!r} is partitioned, and the file does not tell the partition_strategy of its lookup. It is "
            f'"mod" by default in tf.nn.embedding_lookup, and "div" in feature columns. Give it that word in layouts'
        )
    return link._replace(layout=layouts.dealt_rows(partitions.rows).then(link.layout)) if strategy == "mod" else link


def _finished(made: Links, stored: StoredModel, model: Model, corrections: Corrections) -> Match:
    found = [*corrections.problems, *made.refusals]
    made.links = [_in_order_of_ids(link, stored, corrections, found) for link in made.links]
    for link in made.links:
        if link.reorders_features and stored.may_flatten_channels_first and link.evidence is not Evidence.OUTPUTS:
            link = link._replace(doubt="the stored model moves its channels, so its features may be in either order")
        if misfit := given.misfit(link, stored.shapes, model.shapes):
            found.append(misfit)
    used = {end for link in made.links for end in (link.key, link.name)}
    if unused := [
        entry
        for entry in corrections.layouts
        if entry not in used and (not found or entry not in {*stored.shapes, *model.shapes})
    ]:
        found.append(f"layouts has {listed(unused)}, which is not among the tensors that are copied")
    order_in_model = {name: number for number, name in enumerate(model.shapes)}
    made.links.sort(key=lambda link: order_in_model[link.name])
    return Match(made.links, made.constants, made.open_points, found, made.flagged_frozen)
