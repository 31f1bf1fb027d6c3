"""The proof as a whole: search on stand-in weights, look for a rival pairing, and check on the real weights."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfadam._graph import Graph, Node, inputs_first
from tfadam._messages import listed
from tfadam._resume.corrections import Corrections
from tfadam._resume.layers import LOOSE, Kind, Layer, Model, Part
from tfadam._resume.links import Evidence, Links
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.port import ForwardPass, Value
from tfadam._resume.proof import agreement, checks, dropout, probes, unknowns
from tfadam._resume.proof.agreement import Axes
from tfadam._resume.proof.probes import Feed
from tfadam._resume.proof.proposals import Proposer
from tfadam._resume.proof.search import Choice, Outcome, Rules, Search
from tfadam._resume.proof.sides import KeySet, ModelSide, StoredSide, is_within, union
from tfadam._resume.proof.walk import Verdict, Walk
from tfadam._state import Array, Shape

_STAND_IN_TOLERANCE = 3e-5  # of a tensor's largest number. Layers that agree differ by up to 4e-6.
_MOST_FAULTS = 3
_MOST_RIVALS = 24
_NO_RULES = Rules()


class Question(NamedTuple):
    graph: Graph
    layers: Sequence[Layer]  # the stored ones
    shapes: Mapping[str, Shape]
    weights: Mapping[str, Array]
    trained: Sequence[Collection[str]]  # by each of the file's optimizers
    preferred: Collection[str]  # those that the chosen optimizer trains, or any
    model: Model
    corrections: Corrections
    is_as_expected: Callable[[Links], bool] | None


class Proof(NamedTuple):
    made: Links  # for the layers that numbers have paired
    notes: list[str]
    is_complete: bool = False  # whether the model's outputs are the stored ones
    hides_an_arrangement: bool = False  # whether an unknown layer may move the channels
    forward: ForwardPass | None = None
    reached: Collection[str] = ()  # the keys that lead to the model's outputs
    of_other_parts: Collection[str] = ()  # the graph's other keys


class _Attempt(NamedTuple):
    walk: Walk
    feed: Feed
    proposer: Proposer
    outcome: Outcome

    @property
    def pairing(self) -> dict[Layer, KeySet]:
        return {choice.layer: choice.proposal.keys for choice in self.outcome.choices if choice.layer}


def prove(question: Question) -> Proof:
    return _Prover(question).prove()


class _Prover:
    def __init__(self, question: Question) -> None:
        self._question = question
        self._stored = StoredSide(question.graph, question.layers, question.shapes, question.corrections.skipped_keys)
        self._trained = self._stored.set_of(question.preferred)

    def prove(self) -> Proof:
        if all(node.op == "unknown" for node in self._stored.first_user.values()):
            return _unchecked("none of the stored layers is of a kind that tfadam can run")
        sides = self._model_sides()
        if not sides:
            return _unchecked(f"the model could not be run. {self._question.model.how_to_run}".rstrip(". "))
        starts = [(side, feed) for side in sides for feed in probes.feeds(side.forward.example, self._stored)]
        if not starts:
            ours = [each.shape for each in sides[0].forward.example]
            theirs = [node.attributes.get("shape") for node in self._stored.graph.inputs]
            return Proof(
                Links(open_points=[OpenPoint(Word.OUTPUTS, f"The model takes {ours}, but the run took {theirs}.")]), []
            )
        attempts = [self._attempt(side, feed) for side, feed in starts]
        if all(each.outcome.fault for each in attempts):
            later = [(side, moved) for side, feed in starts if (moved := probes.past_the_rescaling(feed, self._stored))]
            attempts += [self._attempt(side, feed) for side, feed in later]
        if agreeing := [each for each in attempts if not each.outcome.fault]:
            return self._proof_from(agreeing)
        return self._with_faults(max(attempts, key=lambda each: each.outcome.progress))

    def _model_sides(self) -> list[ModelSide]:
        model, corrections = self._question.model, self._question.corrections
        passes = [model.forward]
        if model.trace is not None:
            passes = [model.trace(each) for each in probes.made_up_examples(self._stored, model.host.may_move_axes)]
        in_layers = {name for layer in model.layers for name in (*layer.tensor_names(), layer.second_bias)}
        named_buffers = [
            Layer(name, Kind.TENSOR, {LOOSE: model.shapes[name]}, {LOOSE: [Part(name)]})
            for name in dict.fromkeys(corrections.tensors.values())
            if name not in in_layers
        ]
        layers = [*model.layers, *named_buffers]
        sides = [ModelSide(each, layers, model.shapes, corrections.kept_names) for each in passes if each]
        return [side for side in sides if side.layers]

    def _real_weight(self, key: str) -> Array:
        return np.asarray(self._question.weights[key], np.float32)

    @functools.cached_property
    def _stand_ins(self) -> probes.StandIns:
        """A variance or a divisor must stay positive. Any vector that may be one does."""
        vectors = [key for key in self._stored.bits if len(agreement.squeezed(self._stored.shapes[key])) <= 1]
        roles = {parts[0].name: role for layer in self._question.layers for role, parts in layer.parts.items()}
        positive = {key for key in vectors if roles.get(key) in ("moving_variance", "gamma")}
        for key in vectors:
            if roles.get(key) == LOOSE and (weight := self._real_weight(key)).any() and (weight >= 0).all():
                positive.add(key)
        return probes.StandIns(self._stored, positive)

    def _attempt(self, side: ModelSide, feed: Feed, rules: Rules = _NO_RULES) -> _Attempt:
        question = self._question
        walk = Walk(
            self._stored, side, feed, probes.inputs(side.forward.example, feed), self._stand_ins, _STAND_IN_TOLERANCE
        )
        proposer = Proposer(
            self._stored, side, question.model, question.corrections, set(self._stored.keys_in(self._trained))
        )
        outcome = Search(walk, proposer, rules._replace(of_others=self._of_others(side))).run()
        walk.release()
        return _Attempt(walk, feed, proposer, outcome)

    def _of_others(self, side: ModelSide) -> KeySet:
        """Returns what the caller skips, and what is trained by an optimizer of other sizes than the model's."""
        stored = self._stored
        trained = [stored.set_of(keys) for keys in self._question.trained] if len(self._question.trained) > 1 else []
        ours = sorted(math.prod(shape) for layer in side.layers for shape in layer.shapes.values() if len(shape) > 1)

        def matrices(keys: KeySet) -> list[int]:
            return sorted(math.prod(stored.shapes[key]) for key in stored.keys_in(keys) if len(stored.shapes[key]) > 1)

        own = [keys for keys in trained if matrices(keys) == ours]
        return stored.set_of(self._question.corrections.skipped_keys) | (union(trained) & ~union(own) if own else 0)

    def _proof_from(self, agreeing: Sequence[_Attempt]) -> Proof:
        best = max(agreeing, key=self._standing)
        is_as_expected = self._question.is_as_expected
        rivals = self._rivals(best, agreeing)
        points = []
        if is_as_expected is not None:
            best = self._as_expected(best, rivals, is_as_expected)
        else:
            for rival in rivals:
                if self._standing(rival) > self._standing(best):
                    return self._proof_from([rival, *agreeing])
                if self._standing(rival) == self._standing(best):
                    points.append(OpenPoint(Word.ORDER, self._both(best, rival)))
                    break
        side = best.walk.side
        faults = checks.faults(self._stored, side, best.feed, best.outcome, self._real_weight, self._of_others(side))
        points += [OpenPoint(Word.OUTPUTS, text) for text in faults]
        points += dropout.open_points(best.walk, [ending.output for ending in best.outcome.endings.values()])
        return self._proof(best, points, is_complete=True)

    def _as_expected(
        self, first: _Attempt, rivals: Iterator[_Attempt], is_as_expected: Callable[[Links], bool]
    ) -> _Attempt:
        seen = [first]
        waiting = [iter([first]), rivals]
        while waiting and len(seen) < _MOST_RIVALS:
            for attempt in waiting.pop(0):
                if (
                    attempt is first
                    or attempt.pairing not in [each.pairing for each in seen]
                    or attempt.feed != first.feed
                ):
                    if is_as_expected(Links.joined(choice.proposal.made for choice in attempt.outcome.choices)):
                        return attempt
                    seen.append(attempt)
                    waiting.append(self._rivals(attempt, []))
        return first

    def _standing(self, attempt: _Attempt) -> tuple[int, int]:
        """Numbers being equal, a trained network goes before its copy, and names that correspond go before others."""
        pairing = attempt.pairing
        named = [
            layer
            for layer, keys in pairing.items()
            if any(attempt.proposer.names_correspond(layer, key) for key in self._stored.keys_in(keys))
        ]
        return (union(pairing.values()) & self._trained).bit_count(), len(named)

    def _rivals(self, best: _Attempt, agreeing: Sequence[_Attempt]) -> Iterator[_Attempt]:
        """Yields the pairings that agree too, and give other outputs: by other inputs, or by ending at other nodes."""
        stored, walk = self._stored, best.walk
        yield from (each for each in agreeing if _entries(each) != _entries(best) and _filling(each) != _filling(best))
        for output, ending in best.outcome.endings.items():
            shape = output.shape or ()
            is_a_cube = len(shape) > 3 and len(set(shape[1:])) == 1 and shape[1] > 1
            if is_a_cube and self._question.model.host.may_move_axes and _is_unflattened(output, walk.side):
                rival = self._attempt(walk.side, best.feed, Rules(other_than={output: ending.axes}))
                if not rival.outcome.fault:
                    yield rival

        def sizes(keys: KeySet) -> list[int]:
            return sorted(math.prod(stored.shapes[key]) for key in stored.keys_in(keys))

        ends = dict.fromkeys(stored.upstream[node] for node in stored.graph.outputs)
        for output in best.outcome.endings:
            own = walk.upstream[output]
            for keys in ends:
                if keys != own and keys.bit_count() == own.bit_count() and sizes(keys) == sizes(own):
                    allowed = {layer: keys for layer, taken in best.pairing.items() if is_within(taken, own)}
                    rival = self._attempt(walk.side, best.feed, Rules(allowed=allowed))
                    if not rival.outcome.fault:
                        yield rival

    def _both(self, best: _Attempt, rival: _Attempt) -> str:
        def name(keys: KeySet) -> str:
            return self._stored.layer_of[self._stored.keys_in(keys)[0]].name

        theirs = {layer.name: keys for layer, keys in rival.pairing.items()}
        differing = [
            (layer.name, name(keys), name(theirs[layer.name]))
            for layer, keys in best.pairing.items()
            if theirs.get(layer.name, keys) != keys
        ]
        if not differing:
            return "The model fits with the channels first and with them last. Pass example, or else give layouts."
        taken = ", ".join(f"{ours!r} as {first!r} (or else {second!r})" for ours, first, second in differing[:4])
        remedy = "Say which is which in names={stored layer: the model's layer}, or pass expected."
        return f"Two pairings agree with the run, and give different outputs. One takes {taken}. {remedy}"

    def _with_faults(self, attempt: _Attempt) -> Proof:
        """Goes past each fault with the stored numbers, to show the next one and to pair what follows."""
        faults = []
        while attempt.outcome.fault:
            faults.append(attempt.outcome.fault)
            if len(faults) > _MOST_FAULTS or faults[-1].stage == len(attempt.walk.side.stages):
                break
            further = self._attempt(
                attempt.walk.side, attempt.feed, Rules(overruled=frozenset(each.stage for each in faults))
            )
            if further.outcome.fault and further.outcome.fault.stage <= faults[-1].stage:
                break
            attempt = further
        texts = [fault.text for fault in faults[:_MOST_FAULTS]]
        if (
            self._question.model.trace is not None
            and not faults[0].stage > 1
            and self._question.model.host.may_move_axes
        ):
            texts[0] += " If the model takes its input in another form than the run did, pass example."
        return self._proof(
            attempt, [OpenPoint(Word.OUTPUTS, text) for text in texts], is_complete=not attempt.outcome.fault
        )

    def _proof(self, attempt: _Attempt, points: Sequence[OpenPoint], is_complete: bool) -> Proof:
        choices = attempt.outcome.choices
        proven, doubtful = _proven_and_doubtful(choices, self._stored, is_complete and bool(attempt.outcome.endings))
        unsure = [each.node for choice in choices if not choice.keeps_arrangement for each in choice.adoptions]
        in_the_dark = unknowns.next_to(self._stored, unsure)
        next_to_unknowns = unknowns.next_to(
            self._stored, [each.node for choice in choices for each in choice.adoptions]
        )
        kept = []
        for choice in choices[1:]:
            assert choice.layer is not None
            made, keys = choice.proposal.made, choice.proposal.keys
            is_reordered = any(part.reorders_features for parts in choice.layer.parts.values() for part in parts)
            has_a_doubt = any(part.doubt for parts in choice.layer.parts.values() for part in parts)
            is_beyond_numbers = keys & next_to_unknowns and has_a_doubt and choice.layer.kind is not Kind.TENSOR
            if keys & doubtful or is_beyond_numbers or (keys & in_the_dark and is_reordered):
                continue
            if is_within(keys, proven):
                links = [link._replace(doubt="", evidence=Evidence.OUTPUTS) for link in made.links]
                kept.append(
                    dataclasses.replace(
                        made,
                        links=links,
                        open_points=[each for each in made.open_points if each.word is not Word.ASSUMED],
                    )
                )
            elif choice.proposal.is_customary:
                kept.append(
                    dataclasses.replace(made, links=[link._replace(evidence=Evidence.PLACE) for link in made.links])
                )
        whole = Links.joined(kept)
        whole.open_points[:0] = points
        reached = union(self._stored.upstream[ending.output] for ending in attempt.outcome.endings.values())
        return Proof(
            made=whole,
            notes=self._notes(attempt),
            is_complete=is_complete and not attempt.walk.side.without_counterpart,
            hides_an_arrangement=bool(in_the_dark),
            forward=attempt.walk.side.forward,
            reached=set(self._stored.keys_in(reached)),
            of_other_parts={key for key, bit in self._stored.bits.items() if not bit & reached},
        )

    def _notes(self, attempt: _Attempt) -> list[str]:
        notes = [ending.note for ending in attempt.outcome.endings.values() if ending.note]
        if any(entry and entry.node.op != "input" for entry in attempt.feed):
            notes.append("The model leaves the run's rescaling of its input to the loader.")
        reached = inputs_first(
            [ending.output for ending in attempt.outcome.endings.values()], lambda node: node.operands
        )
        if unknown := dict.fromkeys(node.name for node in reached if node.op == "unknown"):
            notes.append(f"Unchecked: {listed(unknown, 4)}, which tfadam cannot run. expected= checks the whole model.")
        if attempt.walk.side.without_counterpart:
            notes.append("Unchecked: all that follows a layer which keeps its own weights.")
        return list(dict.fromkeys(notes))


def _unchecked(reason: str) -> Proof:
    return Proof(Links(), [f"The port is unchecked, since {reason}."])


def _entries(attempt: _Attempt) -> list[tuple[Node, Axes] | None]:
    """Returns where each input enters. Only an image may have either order: a sequence that fits as it is, is so."""
    return [entry and (entry.node, entry.axes if len(entry.axes) > 3 else ()) for entry in attempt.feed]


def _is_unflattened(output: Value, side: ModelSide) -> bool:
    """Whether the last layer gave a vector, so that no weight shows which of the output's axes has the channels."""
    since_the_last_layer = inputs_first(
        [output], lambda each: [] if each in side.forward.uses else side.data_operands(each)
    )
    return any(len(each.shape or ()) == 2 for each in since_the_last_layer)


def _filling(attempt: _Attempt) -> list[tuple[str, str, str]]:
    links = [link for choice in attempt.outcome.choices for link in choice.proposal.made.links]
    return sorted((link.key, link.name, f"{link.layout.description} {link.reorders_features}") for link in links)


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
