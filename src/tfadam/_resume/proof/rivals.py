"""Pairings that agree with the run as well as the one found, and yet give other outputs."""

import math
from collections.abc import Callable, Iterator, Sequence

from tfadam._graph import Node, inputs_first
from tfadam._resume.forward_pass import Value
from tfadam._resume.links import Links
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.proof import unknowns
from tfadam._resume.proof.agreement import Axes
from tfadam._resume.proof.attempts import Attempt, Searcher
from tfadam._resume.proof.search import Rules
from tfadam._resume.proof.sides import KeySet, ModelSide, StoredSide, is_within, union

_MOST_TRIED_ON_EXPECTED = 24
_MOST_SHOWN = 4
_GAVE_UP = (
    "One pairing agrees with the run, but the search for a second one reached its limit. Check the pairing in `match`, "
    "or pass example and expected."
)


def best_of(searcher: Searcher, agreeing: Sequence[Attempt]) -> tuple[Attempt, list[OpenPoint]]:
    """Returns the pairing to take, and an open point if another has as good a claim, or may have."""
    best = max(agreeing, key=lambda attempt: _standing(searcher, attempt))
    rivals = _rivals(searcher, best, agreeing)
    if is_as_expected := searcher.question.is_as_expected:
        meeting = _as_expected(searcher, best, rivals, is_as_expected) or [best]
        best = max(meeting, key=lambda attempt: _standing(searcher, attempt))
        rivals = (each for each in meeting if each is not best)
    points = []
    for rival in rivals:
        if rival.outcome.fault:
            points = [OpenPoint(Word.UNCHECKED, _GAVE_UP)]
        elif _standing(searcher, rival) > _standing(searcher, best):
            return best_of(searcher, [rival, *agreeing])
        elif _standing(searcher, rival) == _standing(searcher, best):
            return best, [OpenPoint(Word.ORDER, _both(best, rival))]
    return best, points


def of_untried_inputs(best: Attempt) -> list[OpenPoint]:
    """Returns the point for a model with more inputs than could be tried in every order, if any could be exchanged."""
    shapes = [entry.shape for entry in best.feed if entry]
    return [OpenPoint(Word.UNCHECKED, _GAVE_UP)] if len(set(shapes)) < len(shapes) else []


def _standing(searcher: Searcher, attempt: Attempt) -> tuple[int, int]:
    """Ranks an attempt.

    Numbers being equal, a trained network goes before its copy, and names that correspond go before others.
    """
    stored, pairing = searcher.stored, attempt.pairing
    trained = union(pairing.values()) & stored.set_of(searcher.question.preferred)
    named = [
        layer
        for layer, keys in pairing.items()
        if any(attempt.proposer.names_correspond(layer, key) for key in stored.keys_in(keys))
    ]
    return trained.bit_count(), len(named)


def _as_expected(
    searcher: Searcher, first: Attempt, rivals: Iterator[Attempt], is_as_expected: Callable[[Links], bool]
) -> list[Attempt]:
    """Returns all that give the expected outputs, among the rivals and theirs. On zeros, several may."""
    seen = [first]
    waiting = [rivals]
    while waiting and len(seen) < _MOST_TRIED_ON_EXPECTED:
        for rival in waiting.pop(0):
            if not rival.outcome.fault and _filling(rival) not in map(_filling, seen):
                seen.append(rival)
                waiting.append(_rivals(searcher, rival, agreeing=[]))
    return [each for each in seen if is_as_expected(each.made)] if len(seen) > 1 else seen


def _rivals(searcher: Searcher, best: Attempt, agreeing: Sequence[Attempt]) -> Iterator[Attempt]:
    """Yields the other pairings that agree, and the searches for one that gave up."""
    yield from (each for each in agreeing if _entries(each) != _entries(best) and _filling(each) != _filling(best))
    for rules in (*_with_other_axes(searcher, best), *_with_other_endings(searcher, best), *_past_other_unknowns(best)):
        rival = searcher.attempt(best.side, best.feed, rules)
        if not rival.outcome.fault or rival.outcome.has_given_up:
            yield rival


def _with_other_axes(searcher: Searcher, best: Attempt) -> Iterator[Rules]:
    for output, ending in best.outcome.endings.items():
        shape = output.shape or ()
        is_a_cube = len(shape) > 3 and len(set(shape[1:])) == 1 and shape[1] > 1
        if is_a_cube and searcher.question.model.host.may_move_axes and _is_unflattened(output, best.side):
            yield Rules(other_than={output: ending.axes})


def _is_unflattened(output: Value, side: ModelSide) -> bool:
    """Whether the last layer gave a vector, so that no weight shows which of the output's axes has the channels."""
    since = inputs_first([output], lambda each: [] if each in side.forward.uses else side.data_operands(each))
    return any(len(each.shape or ()) == 2 for each in since)


def _with_other_endings(searcher: Searcher, best: Attempt) -> Iterator[Rules]:
    """Yields rules that lead to other stored outputs.

    An output may be another stored one, if tensors of the same sizes lead to that.
    """
    stored = searcher.stored

    def sizes(keys: KeySet) -> list[int]:
        return sorted(math.prod(stored.shapes[key]) for key in stored.keys_in(keys))

    ends = dict.fromkeys(stored.upstream[node] for node in stored.graph.outputs)
    for output in best.outcome.endings:
        own = best.walk.upstream[output]
        for keys in ends:
            if keys != own and keys.bit_count() == own.bit_count() and sizes(keys) == sizes(own):
                yield Rules(allowed={layer: keys for layer, taken in best.pairing.items() if is_within(taken, own)})


def _past_other_unknowns(best: Attempt) -> Iterator[Rules]:
    """Yields rules that exchange layers side by side, if their inputs come from different nodes that cannot be run.

    Each of those nodes takes whichever of the model's values agrees, so both ways may.
    """
    stored = best.walk.stored
    if not stored.has_unknown_nodes:
        return
    for choice in best.outcome.choices:
        if choice.layer is None or not choice.proposal.keys:
            continue
        own = stored.keys_in(choice.proposal.keys)[0]
        if any(_may_be_exchanged(stored, own, rival) for rival in stored.keys_in(choice.rivals)):
            yield Rules(allowed={choice.layer: ~choice.proposal.keys})


def _may_be_exchanged(stored: StoredSide, one: str, other: str) -> bool:
    if stored.first_user[one].op == "unknown":  # numbers have not paired it, so the matcher does
        return False
    before_one, before_other = unknowns.nearest_unknowns(stored, one), unknowns.nearest_unknowns(stored, other)
    if not before_one or not before_other or before_one == before_other:
        return False
    return not _have_own_places(stored, one, other)


def _have_own_places(stored: StoredSide, one: str, other: str) -> bool:
    """Whether two branches meet in a concatenation whose order shows later, which saves a search for each."""
    both = stored.set_of([one, other])
    join = next((node for node in stored.graph.nodes if is_within(both, stored.upstream[node])), None)
    if join is None or join.op != "concatenate":
        return False
    return not any(each.op in ("sum", "mean", "max", "min", "prod") for each in stored.graph.consumers[join])


def _entries(attempt: Attempt) -> list[tuple[Node, Axes] | None]:
    """Returns where each input enters. Only an image may have either order: a sequence is taken as it fits."""
    return [entry and (entry.node, entry.axes if len(entry.axes) > 3 else ()) for entry in attempt.feed]


def _filling(attempt: Attempt) -> list[tuple[str, str, str, bool]]:
    return sorted((link.key, link.name, link.layout.description, link.reorders_features) for link in attempt.made.links)


def _both(best: Attempt, rival: Attempt) -> str:
    stored = best.walk.stored

    def name(keys: KeySet) -> str:
        return stored.layer_of[stored.keys_in(keys)[0]].name

    theirs = {layer.name: keys for layer, keys in rival.pairing.items()}
    differing = [
        f"{layer.name!r} as {name(keys)!r} (or else {name(theirs[layer.name])!r})"
        for layer, keys in best.pairing.items()
        if theirs.get(layer.name, keys) != keys
    ]
    if not differing:
        return "The model fits with the channels first and with them last. Pass example, or else give layouts."
    return (
        f"Two pairings agree with the run, and give different outputs. One takes {', '.join(differing[:_MOST_SHOWN])}. "
        "Say which is which in names={stored layer: the model's layer}, or pass expected."
    )
