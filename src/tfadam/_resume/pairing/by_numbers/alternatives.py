"""Pairings that agree with the run as well as the one found, and yet give other outputs."""

import math
from collections.abc import Callable, Iterator, Sequence

from tfadam._model import Node
from tfadam._resume.compare import gaps
from tfadam._resume.compare.agreement import Axes
from tfadam._resume.compare.sides import KeySet, PortSide, StoredSide, is_opaque, is_within, union
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.pairing.by_numbers.attempts import Attempt, Searcher
from tfadam._resume.pairing.by_numbers.search import Rules
from tfadam._resume.port import Value
from tfadam._resume.port.filling import Filling
from tfadam._support.graphs import inputs_first

_MOST_TRIED_ON_EXPECTED = 24
_MOST_SHOWN = 4
_GAVE_UP = (
    "One pairing agrees with the run, but the search for a second one reached its limit. Check the pairing in `match`, "
    "or pass example and expected."
)


def best_of(searcher: Searcher, agreeing: Sequence[Attempt]) -> tuple[Attempt, list[OpenPoint]]:
    """Returns the pairing to take, and an open point if another has as good a claim, or may have."""
    best = max(agreeing, key=lambda attempt: _merit(searcher, attempt))
    alternatives = _alternatives(searcher, best, agreeing)
    if is_as_expected := searcher.question.is_as_expected:
        meeting = _as_expected(searcher, best, alternatives, is_as_expected) or [best]
        best = max(meeting, key=lambda attempt: _merit(searcher, attempt))
        alternatives = (each for each in meeting if each is not best)
    points = []
    for other in alternatives:
        if other.result.fault:
            points = [OpenPoint(Word.UNCHECKED, _GAVE_UP)]
        elif _merit(searcher, other) > _merit(searcher, best):
            return best_of(searcher, [other, *agreeing])
        elif _merit(searcher, other) == _merit(searcher, best):
            return best, [OpenPoint(Word.ORDER, _both(best, other))]
    return best, points


def of_untried_inputs(best: Attempt) -> list[OpenPoint]:
    """Returns the point for a model with more inputs than could be tried in every order, if any could be exchanged."""
    shapes = [each.shape for each, route in zip(best.walk.side.forward.example, best.feed) if route]
    return [OpenPoint(Word.UNCHECKED, _GAVE_UP)] if len(set(shapes)) < len(shapes) else []


def _merit(searcher: Searcher, attempt: Attempt) -> tuple[int, int]:
    """Ranks an attempt.

    Numbers being equal, a trained network goes before its copy, and names that correspond go before others.
    """
    stored, pairing = searcher.stored, attempt.keys_by_layer
    trained = union(pairing.values()) & stored.set_of(searcher.question.preferred)
    named = [
        layer
        for layer, keys in pairing.items()
        if any(attempt.proposer.names_correspond(layer, key) for key in stored.keys_in(keys))
    ]
    return trained.bit_count(), len(named)


def _as_expected(
    searcher: Searcher, first: Attempt, alternatives: Iterator[Attempt], is_as_expected: Callable[[Filling], bool]
) -> list[Attempt]:
    """Returns all that give the expected outputs, among the alternatives and theirs. On zeros, several may."""
    seen = [first]
    waiting = [alternatives]
    while waiting and len(seen) < _MOST_TRIED_ON_EXPECTED:
        for other in waiting.pop(0):
            if not other.result.fault and _copies(other) not in map(_copies, seen):
                seen.append(other)
                waiting.append(_alternatives(searcher, other, agreeing=[]))
    return [each for each in seen if is_as_expected(each.filling)] if len(seen) > 1 else seen


def _alternatives(searcher: Searcher, best: Attempt, agreeing: Sequence[Attempt]) -> Iterator[Attempt]:
    """Yields the other pairings that agree, and the searches for one that gave up."""
    yield from (each for each in agreeing if _routes(each) != _routes(best) and _copies(each) != _copies(best))
    for rules in (*_with_other_axes(searcher, best), *_with_other_endings(searcher, best), *_past_other_gaps(best)):
        other = searcher.attempt(best.walk.side, best.feed, rules)
        if not other.result.fault or other.result.has_given_up:
            yield other


def _with_other_axes(searcher: Searcher, best: Attempt) -> Iterator[Rules]:
    for output, ending in best.result.endings.items():
        shape = output.shape or ()
        is_a_cube = len(shape) > 3 and len(set(shape[1:])) == 1 and shape[1] > 1
        if is_a_cube and searcher.question.port.host.may_move_axes and _is_unflattened(output, best.walk.side):
            yield Rules(other_than={output: ending.axes})


def _is_unflattened(output: Value, side: PortSide) -> bool:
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
    named = stored.set_of(searcher.question.corrections.named_keys)
    for output in best.result.endings:
        own = best.walk.upstream[output]
        for keys in (each for each in ends if each != own and is_within(own & named, each)):
            if keys.bit_count() == own.bit_count() and sizes(keys) == sizes(own):
                yield Rules(
                    allowed={layer: keys for layer, taken in best.keys_by_layer.items() if is_within(taken, own)}
                )


def _past_other_gaps(best: Attempt) -> Iterator[Rules]:
    """Yields rules that exchange layers side by side, if their inputs come from different gaps.

    Each gap takes whichever of the port's values agrees, so both ways may.
    """
    stored = best.walk.stored
    if not best.walk.gaps:
        return
    for choice in best.result.choices:
        if choice.layer is None or not choice.keys:
            continue
        own = stored.keys_in(choice.keys)[0]
        if any(_may_be_exchanged(stored, own, other) for other in stored.keys_in(choice.alternatives)):
            yield Rules(allowed={choice.layer: ~choice.keys})


def _may_be_exchanged(stored: StoredSide, one: str, other: str) -> bool:
    if is_opaque(stored.first_user[one]):  # numbers have not paired it, so its structure must
        return False
    before_one, before_other = gaps.nearest_gaps(stored, one), gaps.nearest_gaps(stored, other)
    if not before_one or not before_other or before_one == before_other:
        return False
    return not _have_own_places(stored, one, other)


def _have_own_places(stored: StoredSide, one: str, other: str) -> bool:
    """Whether two branches meet in a concatenation whose order shows later, which saves a search for each."""
    both = stored.set_of([one, other])
    join = next((node for node in stored.graph.nodes if is_within(both, stored.upstream[node])), None)
    if join is None or join.op.name != "concatenate":
        return False
    return not any(each.op.name in ("sum", "mean", "max", "min", "prod") for each in stored.consumers[join])


def _routes(attempt: Attempt) -> list[tuple[Node, Axes] | None]:
    """Returns where each input enters. Only an image may have either order: a sequence is taken as it fits."""
    return [route and (route.node, route.axes if len(route.axes) > 3 else ()) for route in attempt.feed]


def _copies(attempt: Attempt) -> list[tuple[str, str, str, bool]]:
    return sorted(
        (link.key, link.name, link.layout.description, link.reorders_features) for link in attempt.filling.links
    )


def _both(best: Attempt, other: Attempt) -> str:
    stored = best.walk.stored

    def name(keys: KeySet) -> str:
        return stored.group_of[stored.keys_in(keys)[0]].name

    theirs = {layer.name: keys for layer, keys in other.keys_by_layer.items()}
    differing = [
        f"{layer.name!r} as {name(keys)!r} (or else {name(theirs[layer.name])!r})"
        for layer, keys in best.keys_by_layer.items()
        if theirs.get(layer.name, keys) != keys
    ]
    if not differing:
        return "The model fits with the channels first and with them last. Pass example, or else give layouts."
    return (
        f"Two pairings agree with the run, and give different outputs. One takes {', '.join(differing[:_MOST_SHOWN])}. "
        "Say which is which in names={stored layer: the model's layer}, or pass expected."
    )
