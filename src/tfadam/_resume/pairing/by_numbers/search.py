"""A backtracking search: fill the port's layers in running order, keep what agrees, and go back where nothing does."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tfadam._model import Node
from tfadam._model.weights.groups import Kind
from tfadam._resume.compare import diagnosis, endings, gaps
from tfadam._resume.compare.agreement import Axes
from tfadam._resume.compare.endings import Ending
from tfadam._resume.compare.sides import KeySet, is_opaque, is_within, union
from tfadam._resume.compare.walk import Stage, Values, Verdict, Walk
from tfadam._resume.pairing.by_numbers.proposals import Proposal, Proposer
from tfadam._resume.pairing.result import Choice
from tfadam._resume.port import PortLayer, Value
from tfadam._resume.port.filling import Filling
from tfadam._state import Array

_MOST_TRIES = 600  # without getting any further
_MOST_UNVERIFIED = 12  # layers in a row
_REMEMBERED_BYTES = 48 << 20  # of the activations to go back to
_ALWAYS_REMEMBERED = 6  # stages


class Rules(NamedTuple):
    of_others: KeySet = 0  # tensors of other networks in the file, or that the caller skips
    known_faults: frozenset[int] = frozenset()  # stages past which to go on with the stored numbers
    allowed: Mapping[PortLayer, KeySet] = {}
    other_than: Mapping[Value, Axes] = {}  # the order of axes in which an output must not be read


class Fault(NamedTuple):
    stage: int
    text: str


class SearchResult(NamedTuple):
    choices: list[Choice]  # by stage; with a fault, those before it
    endings: dict[Value, Ending]
    fault: Fault | None
    compared: int = 0  # how many stored tensors numbers have compared
    has_given_up: bool = False  # whether a limit kept it from trying every way


@dataclass(frozen=True)
class _Progress:
    """A point that the search has reached, and can come back to."""

    before: "_Progress | None" = None
    choice: Choice | None = None
    stage: int = 0  # the next
    placed: KeySet = 0  # the stored tensors that have a place
    compared: KeySet = 0  # those of them that numbers have compared, or never will
    unverified: int = 0  # layers in a row whose outputs had nothing to be compared with
    supplied: Mapping[Node, Array] = field(default_factory=dict)  # for the gaps so far

    def choices(self) -> list[Choice]:
        found = []
        progress: _Progress | None = self
        while progress and progress.choice:
            found.append(progress.choice)
            progress = progress.before
        return found[::-1]


class _Step(NamedTuple):
    progress: _Progress
    values: Values  # that later stages need


class _Frame(NamedTuple):
    """One level of the search's stack."""

    remaining: Iterator[_Step]
    size: int  # in bytes, of the values that it holds
    had_alternatives: bool


class _Turn(NamedTuple):
    """The port's layer that is to be filled next."""

    layer: PortLayer
    upstream: KeySet  # what leads to it
    candidates: list[str]  # the stored tensors that could be its main one


class Search:
    def __init__(self, walk: Walk, proposer: Proposer, rules: Rules) -> None:
        self._walk = walk
        self._proposer = proposer
        self._rules = rules
        self._failure = SearchResult([], {}, Fault(0, "No pairing was found under which the outputs agree."))
        self._rank_of_failure = (-1, False)
        self._tries = 0
        self._has_left_ways_out = False

    def run(self) -> SearchResult:
        stack = [_Frame(self._first_steps(), size=0, had_alternatives=False)]
        most_compared = 0
        while stack and self._tries < _MOST_TRIES:
            step = next(stack[-1].remaining, None)
            if step is None:
                stack.pop()
                continue
            if (compared := step.progress.compared.bit_count()) > most_compared:
                most_compared, self._tries = compared, 0
            if step.progress.stage < len(self._walk.side.stages):
                self._push(stack, step)
            elif (found := self._endings(step)) is not None:
                return SearchResult(step.progress.choices(), found, fault=None, compared=most_compared)
        return self._failure._replace(has_given_up=self._has_left_ways_out or self._tries >= _MOST_TRIES)

    def _push(self, stack: list[_Frame], step: _Step) -> None:
        size = sum(getattr(array, "nbytes", 0) for array in step.values.values())
        choice = step.progress.choice
        stack.append(_Frame(self._next_steps(*step), size, had_alternatives=bool(choice and choice.alternatives)))
        while len(stack) > _ALWAYS_REMEMBERED and sum(frame.size for frame in stack) > _REMEMBERED_BYTES:
            del stack[0]
            self._has_left_ways_out |= stack[0].had_alternatives

    def _endings(self, step: _Step) -> dict[Value, Ending] | None:
        """Returns where the port's outputs are in the stored graph, or None if one is nowhere."""
        walk, rules = self._walk, self._rules
        walk.supply(step.progress.supplied)
        self._tries += 1
        found = endings.agreeing(walk, step.values, rules.of_others, rules.other_than)
        if (output := endings.first_unexplained(walk, found)) is None:
            return found
        self._note_failure(step.progress, lambda: diagnosis.of_output(walk, output, step.values, rules.of_others))
        return None

    def _first_steps(self) -> Iterator[_Step]:
        start, nothing = _Progress(), Proposal(Filling(), keys=0, is_customary=True)
        return self._steps_with(start, None, nothing, self._try(start, {}, nothing))

    def _next_steps(self, progress: _Progress, values: Values) -> Iterator[_Step]:
        """Yields each way to go on: first with the proposals that agree, and then with those that may yet."""
        turn = self._turn(progress)
        postponed = []
        refusals = []
        for proposal in self._proposer.of(turn.layer, turn.candidates, progress.placed, turn.upstream):
            refusals += [proposal.refusal] if proposal.refusal else []
            if proposal.refusal or not is_within(proposal.keys, self._rules.allowed.get(turn.layer, -1)):
                continue
            stage = self._try(progress, values, proposal)
            if stage.verdict is Verdict.AGREES:
                yield from self._steps_with(progress, turn, proposal, stage)
            elif self._may_yet_agree(progress, turn, proposal, stage):
                postponed.append(proposal)
            if self._tries >= _MOST_TRIES:
                return
        for proposal in postponed:
            yield from self._steps_with_a_postponed(progress, turn, proposal, self._try(progress, values, proposal))
        self._note_failure(
            progress,
            lambda: refusals[0] if refusals else diagnosis.of_missing_partner(self._walk, turn.layer, progress.placed),
        )

    def _turn(self, progress: _Progress) -> _Turn:
        walk = self._walk
        layer = walk.side.layers[progress.stage - 1]
        operands = walk.side.data_operands(walk.side.users[layer][0])
        upstream = union(walk.upstream.get(each, 0) for each in operands)
        return _Turn(layer, upstream, self._proposer.candidates(layer, progress.placed))

    def _try(self, progress: _Progress, values: Values, proposal: Proposal) -> Stage:
        self._tries += bool(self._walk.side.stages[progress.stage])
        self._walk.supply(progress.supplied)
        stage = self._walk.advance(progress.stage, values, proposal.filling)
        is_inside_a_gap = any(is_opaque(self._walk.stored.first_user[key]) for key in proposal.filling.keys)
        return stage._replace(verdict=Verdict.NOT_COMPUTABLE) if is_inside_a_gap else stage

    def _may_yet_agree(self, progress: _Progress, turn: _Turn, proposal: Proposal, stage: Stage) -> bool:
        """Returns whether a proposal that does not agree now may still be the right one, and notes how it failed."""
        walk = self._walk
        if stage.verdict is Verdict.NOT_COMPUTABLE:
            return proposal.is_customary
        if stage.verdict is Verdict.DIFFERS:
            self._note_failure(
                progress, lambda: diagnosis.of_layer(walk, progress.stage, stage, proposal.keys), is_measured=True
            )
            if progress.stage in self._rules.known_faults:
                return True
        elif self._is_a_part(progress, turn, proposal):
            return True
        if self._is_judged_later(turn.layer):
            return True
        placed = progress.placed | proposal.keys
        self._note_failure(progress, lambda: diagnosis.of_missing_weights(walk, turn.layer, proposal.keys, placed))
        return False

    def _is_judged_later(self, layer: PortLayer) -> bool:
        """A part of a cell or of a hand-written layer may have no counterpart until the other parts are there."""
        if layer.kind is Kind.TENSOR or layer.is_recurrent:  # an unrolled cell gives no sequence
            return True
        return len(self._walk.side.users[layer]) > len(layer.tensor_names())

    def _is_a_part(self, progress: _Progress, turn: _Turn, proposal: Proposal) -> bool:
        """Whether the rest of a module is still to come, or the stored layer differs only by further tensors."""
        stored = self._walk.stored
        needs = union(stored.needs[key] for key in stored.keys_in(proposal.keys))
        return not self._walk.side.stages[progress.stage] or needs & progress.placed == turn.upstream

    def _steps_with_a_postponed(
        self, progress: _Progress, turn: _Turn, proposal: Proposal, stage: Stage
    ) -> Iterator[_Step]:
        if stage.verdict is Verdict.DIFFERS and progress.stage in self._rules.known_faults:
            if mended := self._walk.with_stored_numbers(progress.stage, stage, proposal.keys):
                yield from self._steps_with(progress, turn, proposal, mended)
        elif stage.verdict is Verdict.NOT_COMPUTABLE:
            yield from self._steps_with(progress, turn, proposal, stage)
        elif progress.unverified < _MOST_UNVERIFIED:
            yield from self._steps_with(progress, turn, proposal, stage._replace(verdict=Verdict.NO_COUNTERPART))
        else:
            self._has_left_ways_out = True

    def _steps_with(self, progress: _Progress, turn: _Turn | None, proposal: Proposal, stage: Stage) -> Iterator[_Step]:
        """Yields the step that takes this proposal: one for each way past the gaps of its stage."""
        walk = self._walk
        choice = Choice(
            layer=turn.layer if turn else None,
            filling=proposal.filling,
            keys=proposal.keys,
            is_customary=proposal.is_customary,
            alternatives=walk.stored.set_of(turn.candidates if turn else ()) & ~proposal.keys,
            verdict=stage.verdict,
            agreeing=stage.agreeing,
        )
        after = self._after(progress, choice)
        values = {
            each: array for each, array in stage.values.items() if walk.side.last_needed.get(each, 0) >= after.stage
        }
        for substitutes, supplied in gaps.ways_past(walk, progress.stage, stage, progress.supplied):
            keeps_arrangement = all(gaps.keeps_the_arrangement(walk, each) for each in substitutes)
            past_the_gaps = dataclasses.replace(
                after,
                choice=choice._replace(substitutes=substitutes, keeps_arrangement=keeps_arrangement),
                compared=after.compared | union(walk.stored.upstream[each.node] for each in substitutes),
                unverified=0 if substitutes else after.unverified,
                supplied=supplied,
            )
            yield _Step(past_the_gaps, values)

    def _after(self, progress: _Progress, choice: Choice) -> _Progress:
        is_conclusive = choice.verdict is not Verdict.NO_COUNTERPART
        placed = progress.placed | choice.keys
        compared = progress.compared | union(choice.agreeing) | (choice.keys if is_conclusive else 0)
        unverified = progress.unverified
        if is_conclusive or compared == placed:
            unverified = 0
        elif self._walk.side.stages[progress.stage]:
            unverified += 1
        return _Progress(progress, choice, progress.stage + 1, placed=placed, compared=compared, unverified=unverified)

    def _note_failure(self, progress: _Progress, describe: Callable[[], str], is_measured: bool = False) -> None:
        """Keeps the failure that got furthest. After as many layers, a difference tells more than a dead end."""
        rank = (progress.compared.bit_count(), is_measured)
        if rank > self._rank_of_failure:
            fault = Fault(progress.stage, self._of_an_unverified_layer(progress) or describe())
            self._failure, self._rank_of_failure = SearchResult(progress.choices(), {}, fault, rank[0]), rank

    def _of_an_unverified_layer(self, progress: _Progress) -> str:
        """Blames the first layer that should have been compared by now, if there is one."""
        for number, choice in enumerate(progress.choices() if progress.compared != progress.placed else ()):
            if choice.layer is None or is_within(choice.keys, progress.compared):
                continue
            if self._walk.side.stages[number] and not self._is_judged_later(choice.layer):
                return diagnosis.of_missing_weights(self._walk, choice.layer, choice.keys, progress.placed)
        return ""
