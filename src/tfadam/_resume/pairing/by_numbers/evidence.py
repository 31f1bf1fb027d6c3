"""Which of an attempt's links numbers have proven, which stand by their place, and which are left to the structure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tfadam._model.weights.groups import Kind
from tfadam._resume.compare import gaps
from tfadam._resume.compare.sides import KeySet, StoredSide, is_within, union
from tfadam._resume.compare.walk import Verdict
from tfadam._resume.open_points import Word
from tfadam._resume.pairing.by_numbers.attempts import Attempt
from tfadam._resume.pairing.result import Choice
from tfadam._resume.port import PortLayer
from tfadam._resume.port.filling import Evidence, Filling


def standing_links(attempt: Attempt) -> Filling:
    return Filling.joined(_standing(attempt))


def next_to_a_rearrangement(attempt: Attempt) -> KeySet:
    """Returns the tensors beside a gap that may move the channels. Any order of features agrees with a substitute."""
    choices = [choice for choice in attempt.result.choices if not choice.keeps_arrangement]
    return gaps.next_to(attempt.walk.stored, [each.node for choice in choices for each in choice.substitutes])


def _standing(attempt: Attempt) -> Iterator[Filling]:
    stored, choices = attempt.walk.stored, attempt.result.choices
    tally = _Tally(stored)
    for choice in choices:
        tally.add(choice)
    ambiguous = tally.ambiguous(ends_alike=bool(attempt.result.endings))
    next_to_a_gap = gaps.next_to(stored, [each.node for choice in choices for each in choice.substitutes])
    order_is_unseen = next_to_a_rearrangement(attempt) | ~tally.proven
    for choice in choices:
        layer, filling = choice.layer, choice.filling
        if layer is None or choice.keys & ambiguous:
            continue
        if (choice.keys & order_is_unseen and _is_reordered(layer)) or (
            choice.keys & (next_to_a_gap | ~tally.proven) and _is_in_doubt(layer)
        ):
            continue
        if is_within(choice.keys, tally.proven):
            links = [link._replace(doubt="", evidence=Evidence.OUTPUTS) for link in filling.links]
            yield Filling(links, filling.fixed, [each for each in filling.open_points if each.word is not Word.ASSUMED])
        elif choice.is_customary:
            yield Filling(
                [link._replace(evidence=Evidence.PLACE) for link in filling.links], filling.fixed, filling.open_points
            )


def _is_reordered(layer: PortLayer) -> bool:
    return any(part.reorders_features for parts in layer.with_flattens_followed().parts.values() for part in parts)


def _is_in_doubt(layer: PortLayer) -> bool:
    parts = layer.with_flattens_followed().parts
    return layer.kind is not Kind.TENSOR and any(part.doubt for own in parts.values() for part in own)


@dataclass
class _Tally:
    """Follows the choices in order.

    Of equal layers side by side, each agrees with any of the stored ones. Such a tie is broken only where a tensor that
    joins them all agrees, and never if the search passes over one of them first.
    """

    stored: StoredSide
    proven: KeySet = 0
    passed_over: KeySet = 0  # no later agreement says anything about these
    open_ties: list[Choice] = field(default_factory=list)
    lasting_ties: list[Choice] = field(default_factory=list)

    def add(self, choice: Choice) -> None:
        if choice.alternatives:
            self.open_ties.append(choice)
        self.proven |= union(choice.agreeing) & ~self.passed_over
        self.open_ties = [tie for tie in self.open_ties if not self._breaks(tie, choice.agreeing)]
        passed_over = self._passed_over_by(choice)
        self.passed_over |= passed_over & ~self.proven
        self.lasting_ties += [tie for tie in self.open_ties if tie.keys & passed_over]

    def _breaks(self, tie: Choice, agreeing: set[KeySet]) -> bool:
        return any(is_within(tie.keys | tie.alternatives, keys & self.proven) for keys in agreeing)

    def _passed_over_by(self, choice: Choice) -> KeySet:
        """Returns what leads to a gap, or to a layer that differs or cannot be computed."""
        stored = self.stored
        keys = union(stored.upstream[each.node] for each in choice.substitutes)
        if choice.verdict in (Verdict.DIFFERS, Verdict.NOT_COMPUTABLE):
            keys |= choice.keys | union(stored.needs[key] for key in stored.keys_in(choice.keys))
        return keys

    def ambiguous(self, ends_alike: bool) -> KeySet:
        """Returns the tensors of the ties that remain, and those that follow in just one of the tied branches."""
        ties: Sequence[Choice] = self.lasting_ties if ends_alike else [*self.lasting_ties, *self.open_ties]
        tied = {tie.keys | tie.alternatives for tie in ties}
        needs = self.stored.needs
        in_one_branch = [key for key in needs for keys in tied if needs[key] & keys and not is_within(keys, needs[key])]
        return union(tied) | self.stored.set_of(in_one_branch)
