"""Which stored layer is which, without numbers. Where two answers remain possible, it gives none."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tfadam._resume import order
from tfadam._resume.forward_pass import ForwardPass
from tfadam._resume.layers import Layer
from tfadam._resume.links import Evidence
from tfadam._resume.order import Strength
from tfadam._resume.vocabulary import Vocabulary


class Lookalikes(NamedTuple):
    """Layers of one kind and shape, on both sides."""

    stored: list[Layer]
    in_model: list[Layer]

    @property
    def is_balanced(self) -> bool:
        return len(self.stored) == len(self.in_model)

    def divided(self, label: Callable[[Layer], Hashable]) -> dict[Hashable, "Lookalikes"]:
        groups: dict[Hashable, Lookalikes] = defaultdict(lambda: Lookalikes([], []))
        for layer in self.stored:
            groups[label(layer)].stored.append(layer)
        for layer in self.in_model:
            groups[label(layer)].in_model.append(layer)
        return groups


@dataclass
class ForcedPairs:
    partners: dict[Layer, Layer] = field(default_factory=dict)  # from the stored layer to the model's
    evidence: dict[Layer, Evidence] = field(default_factory=dict)  # by stored layer
    ambiguous: list[Lookalikes] = field(default_factory=list)
    contradictory: list[Lookalikes] = field(default_factory=list)  # their names and their order disagree
    by_assumed_order: list[Lookalikes] = field(default_factory=list)

    def add(self, lookalikes: Lookalikes, evidence: Evidence) -> None:
        self.partners.update(zip(lookalikes.stored, lookalikes.in_model))
        self.evidence.update(dict.fromkeys(lookalikes.stored, evidence))


def pair_up(groups: Iterable[Lookalikes], vocabulary: Vocabulary, forward: ForwardPass | None) -> ForcedPairs:
    """Pairs by a unique kind and shape, then by the names that people gave, and then by order."""
    outcome = ForcedPairs()
    for lookalikes in groups:
        if len(lookalikes.stored) == len(lookalikes.in_model) == 1:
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
            rest.in_model.extend(group.in_model)
    return [*parts, rest]


class _InOrder(NamedTuple):
    lookalikes: Lookalikes
    is_forced: bool


def _in_order(lookalikes: Lookalikes, forward: ForwardPass | None) -> _InOrder | None:
    """Returns both sides in running order, if that is known.

    A chain can run in one order only, so any running order of the other side forces the pairing.
    """
    stored = order.sort([layer.position for layer in lookalikes.stored])
    in_model = (forward and _order_in_the_pass(lookalikes.in_model, forward)) or order.sort(
        [layer.position for layer in lookalikes.in_model]
    )
    if stored is None or in_model is None:
        return None
    (stored_indices, stored_strength), (model_indices, model_strength) = stored, in_model
    strengths = {stored_strength, model_strength}
    return _InOrder(
        Lookalikes(
            [lookalikes.stored[index] for index in stored_indices],
            [lookalikes.in_model[index] for index in model_indices],
        ),
        is_forced=Strength.CHAIN in strengths and Strength.ASSUMED not in strengths,
    )


def _order_in_the_pass(layers: Sequence[Layer], forward: ForwardPass) -> tuple[list[int], Strength] | None:
    uses = [forward.first_uses.get(layer.tensor_names()[0]) for layer in layers]
    known = [use for use in uses if use]
    if len(known) < len(uses):
        return None
    indices = sorted(range(len(layers)), key=lambda index: known[index].rank)

    def feeds(earlier: int, later: int) -> bool:
        if known[earlier].rank == known[later].rank:  # the levels and directions of one recurrent module
            return "recurrent_kernel" in layers[earlier].shapes
        return bool(known[later].upstream >> known[earlier].rank & 1)

    return indices, Strength.CHAIN if all(itertools.starmap(feeds, itertools.pairwise(indices))) else Strength.RUNNING


def _order_contradicts(lookalikes: Lookalikes, by_names: list[Lookalikes], forward: ForwardPass | None) -> bool:
    in_order = _in_order(lookalikes, forward) if lookalikes.is_balanced else None
    if in_order is None or not in_order.is_forced:
        return False
    part_of = {layer: number for number, part in enumerate(by_names) for layer in (*part.stored, *part.in_model)}
    return any(part_of[first] != part_of[second] for first, second in zip(*in_order.lookalikes))
