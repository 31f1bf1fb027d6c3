"""What an attempt has proven: the links that stand, and what stays unchecked."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tfadam._graph import inputs_first
from tfadam._resume.forward_pass import ForwardPass
from tfadam._resume.layers import Kind, Layer
from tfadam._resume.links import Evidence, Links
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.proof import unknowns
from tfadam._resume.proof.attempts import Attempt
from tfadam._resume.proof.search import Choice
from tfadam._resume.proof.sides import KeySet, StoredSide, is_within, union
from tfadam._resume.proof.walk import Verdict
from tfadam._resume.refusals import PASS_EXPECTED
from tfadam._support.messages import listed


class Proof(NamedTuple):
    made: Links  # for the layers that the graph has paired
    notes: Sequence[str] = ()
    unchecked: Sequence[OpenPoint] = ()
    is_known_to_fail: bool = False  # whether the model raised on a made-up input
    is_complete: bool = False  # whether the search reached the model's outputs
    hides_an_arrangement: bool = False  # whether an unknown layer may move the channels
    forward: ForwardPass | None = None
    reached: Collection[str] = ()  # the keys that lead to the model's outputs
    of_other_parts: Collection[str] = ()  # the graph's other keys


def unchecked(reason: str, remedy: str, cause: BaseException | None = None) -> Proof:
    return Proof(
        Links(),
        unchecked=[OpenPoint(Word.UNCHECKED, f"The port is unchecked, since {reason}. {remedy}".strip(), cause)],
    )


def of(attempt: Attempt, points: Sequence[OpenPoint]) -> Proof:
    stored, outcome = attempt.walk.stored, attempt.outcome
    choices, endings, fault = outcome.choices, outcome.endings, outcome.fault
    proven, doubtful = _proven_and_doubtful(choices, stored, ends_alike=bool(endings))
    adopted = {each.node: choice.keeps_arrangement for choice in choices for each in choice.adoptions}
    by_an_unknown = unknowns.next_to(stored, list(adopted))
    by_a_rearrangement = unknowns.next_to(stored, [node for node, keeps in adopted.items() if not keeps])
    standing = [Links(open_points=[each for each in points if each.word is not Word.UNCHECKED])]
    for choice in choices:
        made, keys = choice.proposal.made, choice.proposal.keys
        if choice.layer is None or keys & doubtful:
            continue
        # A value that was adopted agrees in any order of its features.
        if (keys & by_a_rearrangement and _is_reordered(choice.layer)) or (
            keys & by_an_unknown and _is_in_doubt(choice.layer)
        ):
            continue
        if is_within(keys, proven):
            links = [link._replace(doubt="", evidence=Evidence.OUTPUTS) for link in made.links]
            still_open = [each for each in made.open_points if each.word is not Word.ASSUMED]
            standing.append(dataclasses.replace(made, links=links, open_points=still_open))
        elif choice.proposal.is_customary:
            standing.append(
                dataclasses.replace(made, links=[link._replace(evidence=Evidence.PLACE) for link in made.links])
            )
    reached = union(stored.upstream[ending.output] for ending in endings.values())
    return Proof(
        made=Links.joined(standing),
        notes=_notes(attempt),
        unchecked=[
            *(OpenPoint(Word.UNCHECKED, text) for text in _unchecked_parts(attempt)),
            *(each for each in points if each.word is Word.UNCHECKED),
        ],
        is_complete=not (fault or attempt.side.without_counterpart),
        hides_an_arrangement=bool(by_a_rearrangement),
        forward=attempt.side.forward,
        reached=set(stored.keys_in(reached)),
        of_other_parts={key for key, bit in stored.bits.items() if not bit & reached},
    )


def _is_reordered(layer: Layer) -> bool:
    return any(part.reorders_features for parts in layer.parts.values() for part in parts)


def _is_in_doubt(layer: Layer) -> bool:
    return layer.kind is not Kind.TENSOR and any(part.doubt for parts in layer.parts.values() for part in parts)


def _notes(attempt: Attempt) -> list[str]:
    endings = attempt.outcome.endings.values()
    notes = [ending.note for ending in endings if ending.note]
    if any(entry and entry.node.op != "input" for entry in attempt.feed):
        notes.append("The model leaves the run's rescaling of its input to the loader.")
    return list(dict.fromkeys(notes))


def _unchecked_parts(attempt: Attempt) -> Iterator[str]:
    reached = inputs_first([ending.output for ending in attempt.outcome.endings.values()], lambda node: node.operands)
    if unknown := dict.fromkeys(node.name for node in reached if node.op == "unknown"):
        yield f"The port is unchecked at {listed(unknown, 4)}, which tfadam cannot run. {PASS_EXPECTED}"
    if attempt.side.without_counterpart:
        yield "The port is unchecked after each layer that keeps its own weights. Compare that part yourself."


def _proven_and_doubtful(choices: Sequence[Choice], stored: StoredSide, ends_alike: bool) -> tuple[KeySet, KeySet]:
    """Returns the tensors that numbers have judged, and those of which they leave open whether a rival is right.

    Of layers side by side, each agrees with any of the stored ones. Only the tensor that joins them tells which.
    """
    proven = passed = 0
    unsettled: list[Choice] = []
    left_open: set[KeySet] = set()  # each has a choice and its rivals
    for choice in choices:
        unsettled += [choice] if choice.rivals else []
        proven |= union(choice.agreeing) & ~passed
        unsettled = [
            each for each in unsettled if not any(is_within(each.contested, keys & proven) for keys in choice.agreeing)
        ]
        skipped = union(stored.upstream[each.node] for each in choice.adoptions)
        if choice.verdict in (Verdict.DIFFERS, Verdict.UNKNOWN):
            skipped |= union(stored.needs[key] | stored.bits[key] for key in stored.keys_in(choice.proposal.keys))
        passed |= skipped & ~proven
        left_open.update(each.contested for each in unsettled if each.proposal.keys & skipped)
    if not ends_alike:
        left_open.update(each.contested for each in unsettled)
    in_those_branches = [
        key for key, needs in stored.needs.items() for keys in left_open if needs & keys and not is_within(keys, needs)
    ]
    return proven, union(left_open) | stored.set_of(in_those_branches)
