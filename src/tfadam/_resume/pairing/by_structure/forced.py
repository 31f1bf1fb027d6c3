"""Which stored layer is which, without numbers. Where two answers remain possible, it gives none."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tfadam._model.weights import order
from tfadam._model.weights.groups import WeightGroup
from tfadam._model.weights.order import Strength
from tfadam._resume.pairing.vocabulary import Vocabulary
from tfadam._resume.port import ForwardPass, PortLayer
from tfadam._resume.port.filling import Evidence


class Lookalikes(NamedTuple):
    """Layers of one kind and shape, on both sides."""

    stored: list[WeightGroup]
    in_port: list[PortLayer]

    @property
    def is_balanced(self) -> bool:
        return len(self.stored) == len(self.in_port)

    def divided(self, label: Callable[[WeightGroup], Hashable]) -> dict[Hashable, "Lookalikes"]:
        groups: dict[Hashable, Lookalikes] = defaultdict(lambda: Lookalikes([], []))
        for layer in self.stored:
            groups[label(layer)].stored.append(layer)
        for own in self.in_port:
            groups[label(own)].in_port.append(own)
        return groups


@dataclass
class ForcedPairs:
    partners: dict[WeightGroup, PortLayer] = field(default_factory=dict)  # from the stored layer to the port's
    evidence: dict[WeightGroup, Evidence] = field(default_factory=dict)  # by stored layer
    ambiguous: list[Lookalikes] = field(default_factory=list)
    contradictory: list[Lookalikes] = field(default_factory=list)  # their names and their order disagree
    by_assumed_order: list[Lookalikes] = field(default_factory=list)

    @property
    def unresolved(self) -> set[WeightGroup]:
        return {layer for lookalikes in (*self.ambiguous, *self.contradictory) for side in lookalikes for layer in side}

    def add(self, lookalikes: Lookalikes, evidence: Evidence) -> None:
        self.partners.update(zip(lookalikes.stored, lookalikes.in_port))
        self.evidence.update(dict.fromkeys(lookalikes.stored, evidence))


def pair_up(
    groups: Iterable[Lookalikes], vocabulary: Vocabulary, forward: ForwardPass | None, beside: ForcedPairs | None = None
) -> ForcedPairs:
    """Pairs by a unique kind and shape, then by the names that people gave, and then by order."""
    outcome = beside or ForcedPairs()
    for lookalikes in groups:
        if len(lookalikes.stored) == len(lookalikes.in_port) == 1:
            outcome.add(lookalikes, Evidence.SHAPE)
            continue
        by_names = _divided_by_names(lookalikes, vocabulary)
        if len(by_names) > 1 and _order_contradicts(lookalikes, by_names, forward):
            outcome.contradictory.append(lookalikes)
            continue
        for part in by_names:
            if not (part.is_balanced and part.stored):
                continue
            if len(part.stored) == 1:
                outcome.add(part, Evidence.NAME)
            elif in_order := _in_order(part, forward):
                outcome.add(in_order.lookalikes, Evidence.ORDER)
                outcome.by_assumed_order += [] if in_order.is_forced else [in_order.lookalikes]
            else:
                outcome.ambiguous.append(part)
    return outcome


def _divided_by_names(lookalikes: Lookalikes, vocabulary: Vocabulary) -> list[Lookalikes]:
    """Divides the layers by name. A name counts if as many bear it on either side; the others stay together."""
    parts = []
    rest = Lookalikes([], [])
    for name, group in lookalikes.divided(vocabulary.label).items():
        if name and group.is_balanced:
            parts.append(group)
        else:
            rest.stored.extend(group.stored)
            rest.in_port.extend(group.in_port)
    return [*parts, rest]


class _InOrder(NamedTuple):
    lookalikes: Lookalikes
    is_forced: bool


def _in_order(lookalikes: Lookalikes, forward: ForwardPass | None) -> _InOrder | None:
    """Returns both sides in running order, if that is known.

    A chain can run in one order only, so any running order of the other side forces the pairing.
    """
    stored = order.sort([layer.position for layer in lookalikes.stored])
    in_port = (forward and _order_in_the_pass(lookalikes.in_port, forward)) or order.sort(
        [layer.position for layer in lookalikes.in_port]
    )
    if stored is None or in_port is None:
        return None
    (stored_indices, stored_strength), (port_indices, port_strength) = stored, in_port
    strengths = {stored_strength, port_strength}
    return _InOrder(
        Lookalikes(
            [lookalikes.stored[index] for index in stored_indices],
            [lookalikes.in_port[index] for index in port_indices],
        ),
        is_forced=Strength.CHAIN in strengths and Strength.ASSUMED not in strengths,
    )


def _order_in_the_pass(layers: Sequence[WeightGroup], forward: ForwardPass) -> tuple[list[int], Strength] | None:
    uses = [forward.first_uses.get(layer.tensor_names()[0]) for layer in layers]
    known = [use for use in uses if use]
    if len(known) < len(uses):
        return None
    indices = sorted(range(len(layers)), key=lambda index: known[index].rank)

    def feeds(earlier: int, later: int) -> bool:
        if known[earlier].rank == known[later].rank:  # the levels and directions of one recurrent module
            return layers[earlier].is_recurrent
        return bool(known[later].upstream >> known[earlier].rank & 1)

    return indices, Strength.CHAIN if all(itertools.starmap(feeds, itertools.pairwise(indices))) else Strength.RUNNING


def _order_contradicts(lookalikes: Lookalikes, by_names: list[Lookalikes], forward: ForwardPass | None) -> bool:
    in_order = _in_order(lookalikes, forward) if lookalikes.is_balanced else None
    if in_order is None or not in_order.is_forced:
        return False
    part_of = {layer: number for number, part in enumerate(by_names) for layer in (*part.stored, *part.in_port)}
    return any(part_of[first] != part_of[second] for first, second in zip(*in_order.lookalikes))
