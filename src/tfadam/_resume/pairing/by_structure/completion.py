"""Completing what numbers have paired: first layer to layer, and then tensor to tensor."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar

from tfadam._model import StoredModel
from tfadam._model.weights import layouts
from tfadam._model.weights.groups import LOOSE, Kind, WeightGroup
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.pairing import corrections as given
from tfadam._resume.pairing.by_structure import forced, named, refusals
from tfadam._resume.pairing.by_structure.forced import ForcedPairs, Lookalikes
from tfadam._resume.pairing.corrections import Corrections
from tfadam._resume.pairing.result import Pairing
from tfadam._resume.pairing.vocabulary import Vocabulary
from tfadam._resume.port import Port, PortLayer
from tfadam._resume.port.filling import Evidence, Filling, Link
from tfadam._support.messages import listed

_Group = TypeVar("_Group", bound=WeightGroup)


class Completed(NamedTuple):
    pairing: Pairing
    undecided: Sequence[Lookalikes]  # layers that could be paired in several ways


def with_all_the_rest(
    stored: StoredModel, port: Port, corrections: Corrections, by_numbers: Filling, optional: Collection[str] = ()
) -> Completed:
    """Every weight on either side must find its place, but for the keys that are `optional`."""
    problems: list[str] = []
    reread = named.as_the_port_has_them(stored.groups, port, corrections)
    groups = list(reread.values())
    open_entries = _without(corrections, by_numbers.keys)
    pairs = named.partners(reread, port, open_entries, problems)
    settled = _Settled(
        keys={*corrections.tensors, *corrections.skipped_keys, *by_numbers.keys},
        names={*corrections.tensors.values(), *corrections.kept_names, *by_numbers.names},
    )
    found = _forced_pairs(Lookalikes(groups, port.layers), pairs, settled, port)

    connected = named.connect_all(pairs | found.partners, stored.shapes, port, open_entries)
    evidence = {key: how for group, how in found.evidence.items() for key in group.tensor_names()}
    connected.filling.links = [
        link._replace(evidence=evidence.get(link.key, link.evidence)) for link in connected.filling.links
    ]
    filling = Filling.joined([by_numbers, connected.filling])
    problems += connected.refusals
    problems += map(refusals.contradiction, found.contradictory)
    problems += [refusals.ambiguity(lookalikes, port) for lookalikes in found.ambiguous]
    if found.by_assumed_order:
        filling.open_points.append(OpenPoint(Word.ORDER, refusals.assumed_order(found.by_assumed_order, port)))

    explained = {*connected.refused, *optional, *(name for layer in found.unresolved for name in layer.tensor_names())}
    everything = Lookalikes(groups, port.layers)
    filling.links += _by_given_layouts(
        _left_over(everything, filling, corrections, explained), stored, port, corrections
    )
    if any(left_over := _left_over(everything, filling, corrections, explained)):
        problems.append(refusals.left_over(left_over))
    undecided = [*found.by_assumed_order, *found.ambiguous, *found.contradictory]
    return Completed(_finished(filling, problems, stored, port, corrections), undecided)


def with_only_the_named(stored: StoredModel, port: Port, corrections: Corrections, by_numbers: Filling) -> Pairing:
    """Returns only what `names` places. A layer that is named in part is filled in part."""
    problems: list[str] = []
    pairs = named.partners(named.as_the_port_has_them(stored.groups, port, corrections), port, corrections, problems)
    connected = named.connect_all(pairs, stored.shapes, port, corrections)
    named_keys, proven_keys = corrections.named_keys, by_numbers.keys
    links = [link for link in connected.filling.links if link.key in named_keys]
    filled = {link.name for link in links}
    second_biases = {
        layer.second_bias for layer in pairs.values() if layer.second_bias and layer.parts["bias"][0].name in filled
    }
    fixed = [each for each in connected.filling.fixed if each.name in second_biases]
    is_all_proven = proven_keys >= named_keys
    filling = Filling(
        links=[*by_numbers.links, *(link for link in links if link.key not in proven_keys)],
        fixed=list({each.name: each for each in (*fixed, *by_numbers.fixed)}.values()),
        open_points=[
            *by_numbers.open_points,
            *(each for each in connected.filling.open_points if not (is_all_proven and each.word is Word.ASSUMED)),
        ],
    )
    return _finished(filling, [*problems, *connected.refusals], stored, port, corrections)


class _Settled(NamedTuple):
    """The tensors on either side that need no partner."""

    keys: set[str]
    names: set[str]


def _without(corrections: Corrections, keys: set[str]) -> Corrections:
    return dataclasses.replace(
        corrections,
        tensors={key: name for key, name in corrections.tensors.items() if key not in keys},
        layers=[pair for pair in corrections.layers if keys.isdisjoint(pair.keys)],
    )


def _forced_pairs(
    everything: Lookalikes, known: Mapping[WeightGroup, PortLayer], settled: _Settled, port: Port
) -> ForcedPairs:
    taken = {*known, *known.values()}
    whole = Lookalikes(
        stored=[
            each for each in everything.stored if each not in taken and settled.keys.isdisjoint(each.tensor_names())
        ],
        in_port=[
            each for each in everything.in_port if each not in taken and settled.names.isdisjoint(each.tensor_names())
        ],
    )
    kinds = [each for each in whole.divided(lambda layer: layer.signature).values() if not _are_tensors(each)]
    found = forced.pair_up(kinds, Vocabulary(*everything), port.forward)

    taken |= {*found.partners, *found.partners.values(), *found.unresolved}
    tensors = Lookalikes(
        stored=[each for group in everything.stored if group not in taken for each in _tensors_of(group, settled.keys)],
        in_port=[
            each
            for layer in everything.in_port
            if layer not in taken and not settled.names.issuperset(layer.tensor_names())
            for each in _tensors_of(layer.with_flattens_followed(), settled.names)
        ],
    )
    return forced.pair_up(_tensor_lookalikes(tensors), Vocabulary(*tensors), port.forward, beside=found)


def _are_tensors(lookalikes: Lookalikes) -> bool:
    return (lookalikes.stored or lookalikes.in_port)[0].kind is Kind.TENSOR


def _tensors_of(layer: _Group, settled: set[str]) -> list[_Group]:
    """Returns each tensor as a layer of its own. Those of recurrent layers have no meaning alone."""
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
        if parts[0].name not in settled and not layer.is_recurrent
    ]


def _tensor_lookalikes(tensors: Lookalikes) -> list[Lookalikes]:
    """Groups single tensors that could be each other.

    A bias is never a norm's scale, but a tensor without a role may be either.
    """
    groups = []
    for group in tensors.divided(lambda layer: layer.signature).values():
        if any(LOOSE in layer.parts for layer in (*group.stored, *group.in_port)):
            groups.append(group)
        else:
            groups += group.divided(lambda layer: tuple(layer.parts)).values()
    return groups


def _left_over(everything: Lookalikes, filling: Filling, corrections: Corrections, explained: set[str]) -> Lookalikes:
    """Returns layers, cut down to their tensors that have no place."""

    def unplaced(layers: Sequence[_Group], placed: set[str]) -> list[_Group]:
        cut_down = []
        for layer in layers:
            parts = {role: own for role, own in layer.parts.items() if any(part.name not in placed for part in own)}
            if parts:
                cut_down.append(
                    dataclasses.replace(layer, parts=parts, shapes={role: layer.shapes[role] for role in parts})
                )
        return cut_down

    return Lookalikes(
        stored=unplaced(everything.stored, filling.keys | corrections.skipped_keys | explained),
        in_port=unplaced(everything.in_port, filling.names | corrections.kept_names | explained),
    )


def _by_given_layouts(left_over: Lookalikes, stored: StoredModel, port: Port, corrections: Corrections) -> list[Link]:
    """A tensor may fit only in the layout that the caller gives. Then it needs no name, if just one place is left."""
    keys = [key for group in left_over.stored for key in group.tensor_names() if corrections.layouts]
    names = [name for layer in left_over.in_port for name in layer.tensor_names()]
    fitting = [
        link
        for key in keys
        for name in names
        if (layout := corrections.layouts.get(key) or corrections.layouts.get(name))
        and not given.misfit(link := Link(key, name, LOOSE, layout), stored.shapes, port.shapes)
    ]
    links_from, links_to = Counter(link.key for link in fitting), Counter(link.name for link in fitting)
    return [link for link in fitting if links_from[link.key] == links_to[link.name] == 1]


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


def _finished(
    filling: Filling, found: Sequence[str], stored: StoredModel, port: Port, corrections: Corrections
) -> Pairing:
    problems = [*corrections.problems, *found]
    links = [_in_order_of_ids(link, stored, corrections, problems) for link in filling.links]
    for link in links:
        if link.reorders_features and stored.may_flatten_channels_first and link.evidence is not Evidence.OUTPUTS:
            link = link._replace(doubt="the stored model moves its channels, so its features may be in either order")
        if misfit := given.misfit(link, stored.shapes, port.shapes):
            problems.append(misfit)
    used = {end for link in links for end in (link.key, link.name)}
    unused = [entry for entry in corrections.layouts if entry not in used]
    if unused := [entry for entry in unused if not problems or entry not in {*stored.shapes, *port.shapes}]:
        problems.append(f"layouts has {listed(unused)}, which is not among the tensors that are copied")
    places = {name: place for place, name in enumerate(port.shapes)}
    return Pairing(sorted(links, key=lambda link: places[link.name]), filling.fixed, filling.open_points, problems)
