"""Pairing by numbers as a whole: run the port, search, and look for another pairing that agrees as well."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tfadam._model import NoGraph, ops
from tfadam._model.weights.groups import LOOSE, Kind, Part
from tfadam._resume.compare import feeds
from tfadam._resume.compare.sides import PortSide, is_opaque, union
from tfadam._resume.open_points import PASS_EXPECTED, OpenPoint, Word
from tfadam._resume.pairing.by_numbers import alternatives, evidence
from tfadam._resume.pairing.by_numbers.attempts import Attempt, Question, Searcher
from tfadam._resume.pairing.by_numbers.search import Rules
from tfadam._resume.pairing.result import Correspondence
from tfadam._resume.port import ForwardPass, NotRunError, PortLayer
from tfadam._resume.port.filling import Filling
from tfadam._support.messages import listed

_MOST_FAULTS = 3


class Found(NamedTuple):
    filling: Filling  # of the layers that the graph has paired
    unchecked: Sequence[OpenPoint] = ()
    correspondence: Correspondence | None = None
    forward: ForwardPass | None = None
    is_known_to_fail: bool = False  # whether the port raised on a made-up input
    hides_an_arrangement: bool = False  # whether a gap may move the channels
    # Only where the search reached all of the port's outputs:
    reached: Collection[str] | None = None  # the keys that lead to them
    of_other_parts: Collection[str] = ()  # the graph's other keys


def find(question: Question) -> Found:
    graph = question.stored.graph
    if isinstance(graph, NoGraph):
        return _unchecked(f"the file has no architecture to run: {graph.reason}", PASS_EXPECTED)
    searcher = Searcher(question, graph)
    stored = searcher.stored
    if all(map(is_opaque, stored.first_user.values())):
        return _unchecked("none of the stored layers is of a kind that tfadam can run", PASS_EXPECTED)
    try:
        sides = _port_sides(searcher)
    except NotRunError as failure:
        found = _unchecked(f"the model could not be run: {failure}", failure.remedy, failure.__cause__)
        return found._replace(is_known_to_fail=failure.__cause__ is not None)
    if not sides:
        return _unchecked("no stored weight is used before a layer that keeps its own", "Compare it yourself.")
    feeds_by_side = {side: feeds.feeds(side.forward.example, stored) for side in sides}
    starts = [(side, feed) for side, own in feeds_by_side.items() for feed in own]
    if not starts:
        ours, theirs = [each.shape for each in sides[0].forward.example], [node.type.shape for node in graph.inputs]
        return Found(
            Filling(open_points=[OpenPoint(Word.OUTPUTS, f"The model takes {ours}, but the run took {theirs}.")])
        )

    attempts = [searcher.attempt(side, feed) for side, feed in starts]
    if all(each.result.fault for each in attempts):
        later = [(side, moved) for side, feed in starts if (moved := feeds.past_the_rescaling(feed, stored))]
        attempts += [searcher.attempt(side, feed) for side, feed in later]
    agreeing = [each for each in attempts if not each.result.fault]
    if not agreeing:
        return _with_faults(searcher, max(attempts, key=lambda each: each.result.compared))

    best, points = alternatives.best_of(searcher, agreeing)
    if any(len(own) == feeds.MOST_FEEDS for own in feeds_by_side.values()):
        points += alternatives.of_untried_inputs(best)
    return _agreeing(searcher, best, points)


def _unchecked(reason: str, remedy: str, cause: BaseException | None = None) -> Found:
    return Found(
        Filling(), [OpenPoint(Word.UNCHECKED, f"The port is unchecked, since {reason}. {remedy}".strip(), cause)]
    )


def _port_sides(searcher: Searcher) -> list[PortSide]:
    """Returns the pass on the caller's example, or else each on a made-up one that the port takes."""
    port, corrections = searcher.question.port, searcher.question.corrections
    passes = [port.forward] if port.forward else _made_up_passes(searcher)
    in_layers = {name for layer in port.layers for name in layer.all_names()}
    named_buffers = [
        PortLayer(name, Kind.TENSOR, {LOOSE: port.shapes[name]}, {LOOSE: [Part(name)]})
        for name in dict.fromkeys(corrections.tensors.values())
        if name not in in_layers
    ]
    sides = [PortSide(each, [*port.layers, *named_buffers], port.shapes, corrections.kept_names) for each in passes]
    return [side for side in sides if side.layers]


def _made_up_passes(searcher: Searcher) -> list[ForwardPass]:
    port = searcher.question.port
    if port.trace is None:
        assert port.not_run is not None
        raise port.not_run
    failures = []
    for examples in feeds.made_up_examples(searcher.stored, port.host.may_move_axes):
        passes = []
        for example in examples:
            try:
                passes.append(port.trace(example))
            except NotRunError as failure:  # it may take the input with its axes in another order
                failures.append(failure)
        if passes:
            return passes
    if not failures:
        raise NotRunError("no input could be made up from the stored shapes", port.how_to_run)
    furthest = max(failures, key=lambda each: each.steps_taken)
    are_sizes_made_up = any(None in (node.type.shape or ())[1:] for node in searcher.stored.graph.inputs)
    if are_sizes_made_up and furthest.__cause__ is not None:
        furthest.remedy = port.how_to_run
    raise furthest


def _found(attempt: Attempt, points: Sequence[OpenPoint]) -> Found:
    filling = evidence.standing_links(attempt)
    filling.open_points[:0] = [each for each in points if each.word is not Word.UNCHECKED]
    return Found(
        filling=filling,
        unchecked=[*_unchecked_parts(attempt), *(each for each in points if each.word is Word.UNCHECKED)],
        forward=attempt.walk.side.forward,
        hides_an_arrangement=bool(evidence.next_to_a_rearrangement(attempt)),
    )


def _agreeing(searcher: Searcher, attempt: Attempt, points: Sequence[OpenPoint]) -> Found:
    walk, stored, result = attempt.walk, searcher.stored, attempt.result
    found = _found(attempt, points)._replace(
        correspondence=Correspondence(
            stored, walk.side, attempt.feed, result.choices, result.endings, walk.partners, searcher.of_others
        )
    )
    if walk.side.without_counterpart:
        return found
    reached = set(stored.keys_in(union(stored.upstream[ending.output] for ending in result.endings.values())))
    return found._replace(reached=reached, of_other_parts=stored.bits.keys() - reached)


def _unchecked_parts(attempt: Attempt) -> Iterator[OpenPoint]:
    walk = attempt.walk
    reached = walk.stored.leading_to(ending.output for ending in attempt.result.endings.values())
    nodes = [node for node in reached if node in walk.gaps]
    if not walk.stored.graph.declares_outputs:  # a loop has many ops that only serve it
        nodes = [node for node in nodes if not walk.gaps.issuperset(walk.stored.consumers[node])] or nodes
    if gaps := {node.name: node.op for node in nodes}:
        name, op = next(iter(gaps.items()))
        reason = op.reason if isinstance(op, ops.Opaque) else "an op of the graph makes it, and no input of the model"
        why = f": {reason}" if len(gaps) == 1 else f". Of {name!r}, {reason}"
        text = f"The port is unchecked at {listed(gaps, 4)}, which tfadam cannot run{why}. {PASS_EXPECTED}"
        yield OpenPoint(Word.UNCHECKED, text)
    if walk.side.without_counterpart:
        text = "The port is unchecked after each layer that keeps its own weights. Compare that part yourself."
        yield OpenPoint(Word.UNCHECKED, text)


def _with_faults(searcher: Searcher, attempt: Attempt) -> Found:
    """Goes past each fault with the stored numbers, to show the next one and to pair what follows."""
    faults = []
    side = attempt.walk.side
    while attempt.result.fault:
        faults.append(attempt.result.fault)
        if len(faults) > _MOST_FAULTS or faults[-1].stage == len(side.stages):
            break
        further = searcher.attempt(side, attempt.feed, Rules(known_faults=frozenset(each.stage for each in faults)))
        if further.result.fault and further.result.fault.stage <= faults[-1].stage:
            break
        attempt = further
    texts = [fault.text for fault in faults[:_MOST_FAULTS]]
    port = searcher.question.port
    if port.trace is not None and port.host.may_move_axes and faults[0].stage <= 1:
        texts[0] += " If the model takes its input in another form than the run did, pass example."
    return _found(attempt, [OpenPoint(Word.OUTPUTS, text) for text in texts])
