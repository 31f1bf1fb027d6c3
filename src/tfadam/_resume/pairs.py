"""Which stored layer is which layer of the model. Where two answers remain possible, it gives none."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tfadam._resume import order
from tfadam._resume.layers import Layer
from tfadam._resume.words import Vocabulary


class Rivals(NamedTuple):
    """Layers of one kind and shape, on both sides."""

    stored: list[Layer]
    in_model: list[Layer]

    @property
    def is_balanced(self) -> bool:
        return len(self.stored) == len(self.in_model)

    def divided(self, label: Callable[[Layer], Hashable]) -> dict[Hashable, "Rivals"]:
        groups: dict[Hashable, Rivals] = defaultdict(lambda: Rivals([], []))
        for layer in self.stored:
            groups[label(layer)].stored.append(layer)
        for layer in self.in_model:
            groups[label(layer)].in_model.append(layer)
        return groups


@dataclass
class Outcome:
    partners: dict[Layer, Layer] = field(default_factory=dict)  # from the stored layer to the model's
    ambiguous: list[Rivals] = field(default_factory=list)
    contradictory: list[Rivals] = field(default_factory=list)  # their names and their order disagree
    unbalanced: list[Rivals] = field(default_factory=list)
    by_assumed_order: list[Layer] = field(default_factory=list)


class _Ordering(NamedTuple):
    layers: list[Layer]
    is_assumed: bool
    is_from_graph: bool
    has_parallel_layers: bool


def pair_up(groups: Iterable[Rivals], vocabulary: Vocabulary, known: Mapping[Layer, Layer]) -> Outcome:
    """By the names that people gave; then by order; then by neighbours; then by the names that frameworks gave."""
    outcome = Outcome(partners=dict(known))
    undecided = []
    for rivals in groups:
        by_names = _divided_by_names(rivals, lambda layer: vocabulary.label(layer, with_automatic=False))
        if _contradicts_the_graphs(rivals, by_names):
            outcome.contradictory.append(rivals)
        else:
            undecided += [part for part in by_names if not _pair_by_order(part, outcome)]

    for rivals in _pair_by_neighbours(undecided, outcome):
        for part in _divided_by_names(rivals, lambda layer: vocabulary.label(layer, with_automatic=True)):
            if not _pair_by_order(part, outcome):
                (outcome.ambiguous if part.is_balanced else outcome.unbalanced).append(part)
    return outcome


def _divided_by_names(rivals: Rivals, label: Callable[[Layer], Hashable]) -> list[Rivals]:
    """A name counts if as many layers bear it on either side. The others stay together."""
    if len(rivals.stored) <= 1 and rivals.is_balanced:
        return [rivals]
    parts = []
    rest = Rivals([], [])
    for name, group in rivals.divided(label).items():
        if name and group.is_balanced:
            parts.append(group)
        else:
            rest.stored.extend(group.stored)
            rest.in_model.extend(group.in_model)
    return [*parts, rest]


def _ordering(layers: Sequence[Layer]) -> _Ordering | None:
    opinion_count = min(len(layer.positions) for layer in layers)
    opinions = [order.sort([layer.positions[number] for layer in layers]) for number in range(opinion_count)]
    if not opinions or opinions[0] is None:
        return None
    indices, is_assumed = opinions[0]
    if any(opinion is None or opinion[0] != indices for opinion in opinions):
        return None
    mirrored = order.sort([layer.mirrored_position for layer in layers])
    return _Ordering(
        layers=[layers[index] for index in indices],
        is_assumed=is_assumed,
        is_from_graph=mirrored is not None and not is_assumed,
        has_parallel_layers=mirrored is not None and mirrored[0] != indices,
    )


def _pair_by_order(rivals: Rivals, outcome: Outcome) -> bool:
    if not rivals.is_balanced:
        return False
    if len(rivals.stored) <= 1:
        outcome.partners.update(zip(rivals.stored, rivals.in_model))
        return True
    stored, in_model = _ordering(rivals.stored), _ordering(rivals.in_model)
    if stored is None or in_model is None:
        return False
    outcome.partners.update(zip(stored.layers, in_model.layers))
    # Of layers side by side, only two graphs can show which is which.
    is_parallel = stored.has_parallel_layers or in_model.has_parallel_layers
    if (
        stored.is_assumed
        or in_model.is_assumed
        or (is_parallel and not (stored.is_from_graph and in_model.is_from_graph))
    ):
        outcome.by_assumed_order += stored.layers
    return True


def _contradicts_the_graphs(rivals: Rivals, by_names: list[Rivals]) -> bool:
    if len(by_names) == 1 or not rivals.is_balanced:
        return False
    stored, in_model = _ordering(rivals.stored), _ordering(rivals.in_model)
    if stored is None or in_model is None or not (stored.is_from_graph and in_model.is_from_graph):
        return False
    if stored.has_parallel_layers or in_model.has_parallel_layers:
        return False
    part_of = {layer: number for number, part in enumerate(by_names) for layer in (*part.stored, *part.in_model)}
    return any(part_of[first] != part_of[second] for first, second in zip(stored.layers, in_model.layers))


def _pair_by_neighbours(undecided: list[Rivals], outcome: Outcome) -> list[Rivals]:
    """A layer is told by the one that feeds it, as the norms in the two branches of a residual block are."""

    def feeder(layer: Layer) -> Layer | int | None:
        """In the model's terms, for either side."""
        return outcome.partners.get(layer.follows, layer.follows) if isinstance(layer.follows, Layer) else layer.follows

    while True:
        known = len(outcome.partners)
        remaining = []
        for rivals in undecided:
            for source, group in rivals.divided(feeder).items() if rivals.is_balanced else ():
                if source is not None and len(group.stored) == len(group.in_model) == 1:
                    outcome.partners[group.stored[0]] = group.in_model[0]
            taken = {outcome.partners[layer] for layer in rivals.stored if layer in outcome.partners}
            rest = Rivals(
                stored=[layer for layer in rivals.stored if layer not in outcome.partners],
                in_model=[layer for layer in rivals.in_model if layer not in taken],
            )
            if not _pair_by_order(rest, outcome):
                remaining.append(rest)
        undecided = remaining
        if len(outcome.partners) == known:
            return undecided
