"""The search: fill the model's layers in running order, keep what agrees, and go back where nothing does."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tfadam._graph import Node
from tfadam._resume.forward_pass import Value
from tfadam._resume.layers import Kind, Layer
from tfadam._resume.links import Links
from tfadam._resume.proof import diagnosis, endings, unknowns
from tfadam._resume.proof.agreement import Axes
from tfadam._resume.proof.endings import Ending
from tfadam._resume.proof.proposals import Proposal, Proposer
from tfadam._resume.proof.sides import KeySet, is_within, union
from tfadam._resume.proof.walk import Adoption, Stage, Values, Verdict, Walk
from tfadam._state import Array

_MOST_TRIALS = 600  # without getting any further
_MOST_WAITING = 12  # layers in a row that nothing has judged yet
_REMEMBERED_BYTES = 48 << 20  # of the activations to go back to
_ALWAYS_REMEMBERED = 6  # stages


class Choice(NamedTuple):
    """What was done at one stage."""

    layer: Layer | None
    proposal: Proposal
    rivals: KeySet  # the other tensors whose turn it was
    verdict: Verdict
    agreeing: set[KeySet]
    adoptions: Sequence[Adoption] = ()
    keeps_arrangement: bool = True

    @property
    def contested(self) -> KeySet:
        return self.proposal.keys | self.rivals


@dataclass
class _Reached:
    """A point that the search has reached, and can come back to."""

    before: "_Reached | None" = None
    choice: Choice | None = None
    next_stage: int = 0
    taken: KeySet = 0  # the stored tensors that have a place
    judged: KeySet = 0  # those of them that numbers have compared
    waiting: int = 0  # layers in a row that nothing has judged
    adopted: Mapping[Node, Array] = field(default_factory=dict)

    def choices(self) -> list[Choice]:
        found = []
        state: _Reached | None = self
        while state and state.choice:
            found.append(state.choice)
            state = state.before
        return found[::-1]


class _Turn(NamedTuple):
    """The model's layer that is to be filled next."""

    layer: Layer
    upstream: KeySet  # what leads to it
    candidates: list[str]  # the stored tensors that could be its main one
    rivals: KeySet  # the same, as a set


class Fault(NamedTuple):
    stage: int
    text: str


class SearchResult(NamedTuple):
    choices: list[Choice]  # by stage; with a fault, those before it
    endings: dict[Value, Ending]
    fault: Fault | None
    progress: int
    has_given_up: bool = False  # whether a limit kept it from trying every way


class Rules(NamedTuple):
    of_others: KeySet = 0  # tensors of other networks in the file, or that the caller skips
    overruled: frozenset[int] = frozenset()  # stages with a known fault
    allowed: Mapping[Layer, KeySet] = {}
    other_than: Mapping[Value, Axes] = {}  # the order of axes in which an output must not be read


class Search:
    def __init__(self, walk: Walk, proposer: Proposer, rules: Rules) -> None:
        self._walk = walk
        self._proposer = proposer
        self._rules = rules
        self._furthest: SearchResult | None = None
        self._has_a_gap = False
        self._progress = 0
        self._trials = 0
        self._has_left_ways_out = False

    def run(self) -> SearchResult:
        side = self._walk.side
        stack = [self._successors(_Reached(), {})]
        sizes = [0]
        are_contested = [False]  # whether another stored layer could have been taken on the way to each
        while stack and self._trials < _MOST_TRIALS:
            successor = next(stack[-1], None)
            if successor is None:
                del stack[-1], sizes[-1], are_contested[-1]
                continue
            state, values = successor
            if state.judged.bit_count() > self._progress:
                self._progress, self._trials = state.judged.bit_count(), 0
            if state.next_stage < len(side.stages):
                stack.append(self._successors(state, values))
                sizes.append(sum(getattr(array, "nbytes", 0) for array in values.values()))
                are_contested.append(bool(state.choice and state.choice.rivals))
                while len(stack) > _ALWAYS_REMEMBERED and sum(sizes) > _REMEMBERED_BYTES:
                    del stack[0], sizes[0], are_contested[0]
                    self._has_left_ways_out |= are_contested[0]
            elif outcome := self._finished(state, values):
                return outcome
        furthest = self._furthest or SearchResult(
            [], {}, Fault(0, "No pairing was found under which the outputs agree."), 0
        )
        return furthest._replace(has_given_up=self._has_left_ways_out or self._trials >= _MOST_TRIALS)

    def _finished(self, state: _Reached, values: Values) -> SearchResult | None:
        walk = self._walk
        walk.adopt(state.adopted)
        self._trials += 1
        found = endings.agreeing(walk, values, self._rules.of_others, self._rules.other_than)
        if (output := endings.first_unexplained(walk, found)) is None:
            return SearchResult(state.choices(), found, None, self._progress)
        if self._is_furthest(state):
            self._note(
                state, self._waiting_text(state) or diagnosis.of_output(walk, output, values, self._rules.of_others)
            )
        return None

    def _successors(self, state: _Reached, values: Values) -> Iterator[tuple[_Reached, Values]]:
        """Yields each way to go on: first with the proposals that agree, and then with those that may yet."""
        if state.next_stage == 0:  # it needs no weights
            nothing = Proposal(Links(), 0, is_customary=True)
            yield from self._after(state, None, nothing, self._try(state, values, nothing))
            return

        turn = self._turn(state)
        postponed = []
        refusals = []
        for proposal in self._proposer.of(turn.layer, turn.candidates, state.taken, turn.upstream):
            refusals += proposal.made.refusals
            if proposal.made.refusals or not is_within(proposal.keys, self._rules.allowed.get(turn.layer, -1)):
                continue
            stage = self._try(state, values, proposal)
            if stage.verdict is Verdict.AGREES:
                yield from self._after(state, turn, proposal, stage)
            else:
                self._note_a_gap(state, proposal, stage)
                if self._is_worth_postponing(state, turn, proposal, stage):
                    postponed.append(proposal)
                else:
                    self._note_missing_weights(state, turn, proposal, stage)
            if self._trials >= _MOST_TRIALS:
                return
        for proposal in postponed:
            yield from self._after_a_postponed(state, turn, proposal, self._try(state, values, proposal))
        if self._is_furthest(state):
            text = self._waiting_text(state)
            self._note(state, text or diagnosis.of_missing_partner(self._walk, turn.layer, state.taken, refusals))

    def _turn(self, state: _Reached) -> _Turn:
        walk = self._walk
        layer = walk.side.layers[state.next_stage - 1]
        operands = walk.side.data_operands(walk.side.users[layer][0])
        candidates = self._proposer.candidates(layer, state.taken)
        return _Turn(
            layer=layer,
            upstream=union(walk.upstream.get(each, 0) for each in operands),
            candidates=candidates,
            rivals=walk.stored.set_of(candidates),
        )

    def _is_worth_postponing(self, state: _Reached, turn: _Turn, proposal: Proposal, stage: Stage) -> bool:
        """Returns whether a proposal that does not agree now may still be the right one."""
        if stage.verdict is Verdict.UNKNOWN:
            return proposal.is_customary
        if stage.verdict is Verdict.DIFFERS and state.next_stage in self._rules.overruled:
            return True
        if stage.verdict is Verdict.UNDECIDED and self._is_a_part(state, turn, proposal):
            return True
        return self._may_agree_later(turn.layer)

    def _after_a_postponed(
        self, state: _Reached, turn: _Turn, proposal: Proposal, stage: Stage
    ) -> Iterator[tuple[_Reached, Values]]:
        if stage.verdict is Verdict.DIFFERS and state.next_stage in self._rules.overruled:
            if overruled := self._walk.overrule(state.next_stage, stage, proposal.keys):
                yield from self._after(state, turn, proposal, overruled, is_overruled=True)
        elif state.waiting < _MOST_WAITING or stage.verdict is Verdict.UNKNOWN:
            yield from self._after(state, turn, proposal, stage)
        else:
            self._has_left_ways_out = True

    def _note_a_gap(self, state: _Reached, proposal: Proposal, stage: Stage) -> None:
        if stage.verdict is Verdict.DIFFERS and self._is_furthest(state, has_a_gap=True):
            text = self._waiting_text(state) or diagnosis.of_layer(self._walk, state.next_stage, stage, proposal)
            self._note(state, text, has_a_gap=True)

    def _note_missing_weights(self, state: _Reached, turn: _Turn, proposal: Proposal, stage: Stage) -> None:
        if stage.verdict is not Verdict.UNKNOWN and self._is_furthest(state):
            taken = state.taken | proposal.keys
            self._note(state, diagnosis.of_missing_weights(self._walk, turn.layer, proposal, taken))

    def _may_agree_later(self, layer: Layer) -> bool:
        """Returns whether a layer can be judged only later.

        A part of a cell or of a hand-written layer may have no counterpart until the other parts are there.
        """
        if layer.kind is Kind.TENSOR or "recurrent_kernel" in layer.shapes:  # an unrolled cell gives no sequence
            return True
        return len(self._walk.side.users[layer]) > len(layer.tensor_names())

    def _is_a_part(self, state: _Reached, turn: _Turn, proposal: Proposal) -> bool:
        """Whether the rest of a module is still to come, or the stored layer differs only by further tensors."""
        stored = self._walk.stored
        needs = union(stored.needs[key] for key in stored.keys_in(proposal.keys))
        return not self._walk.side.stages[state.next_stage] or needs & state.taken == turn.upstream

    def _try(self, state: _Reached, values: Values, proposal: Proposal) -> Stage:
        self._trials += bool(self._walk.side.stages[state.next_stage])
        self._walk.adopt(state.adopted)
        return self._walk.advance(state.next_stage, values, proposal.made)

    def _after(
        self,
        state: _Reached,
        turn: _Turn | None,
        proposal: Proposal,
        stage: Stage,
        is_overruled: bool = False,
    ) -> Iterator[tuple[_Reached, Values]]:
        walk, number = self._walk, state.next_stage
        verdict = Verdict.UNDECIDED if stage.verdict is Verdict.DIFFERS and not is_overruled else stage.verdict
        layer, rivals = (turn.layer, turn.rivals) if turn else (None, 0)
        choice = Choice(layer, proposal, rivals & ~proposal.keys, verdict, stage.agreeing)
        taken = state.taken | proposal.keys
        judged = state.judged | union(stage.agreeing) | (0 if verdict is Verdict.UNDECIDED else proposal.keys)
        waiting = (
            0 if judged == taken or verdict is not Verdict.UNDECIDED else state.waiting + bool(walk.side.stages[number])
        )
        needed = {value: array for value, array in stage.values.items() if walk.side.last_needed.get(value, 0) > number}
        ways = unknowns.ways_past(walk, number, stage, state.adopted)
        for adoptions, adopted in ways:
            keeps_arrangement = all(unknowns.keeps_the_arrangement(walk, each) for each in adoptions)
            passed = union(walk.stored.upstream[each.node] for each in adoptions)
            made = choice._replace(adoptions=adoptions, keeps_arrangement=keeps_arrangement)
            yield (
                _Reached(state, made, number + 1, taken, judged | passed, 0 if adoptions else waiting, adopted),
                needed,
            )

    def _is_furthest(self, state: _Reached, has_a_gap: bool = False) -> bool:
        """Returns whether a failure here is the one to report.

        Of two failures after as many layers, one with a gap tells more: the other may come of a wrong turn.
        """
        return self._furthest is None or (state.judged.bit_count(), has_a_gap) > (
            self._furthest.progress,
            self._has_a_gap,
        )

    def _note(self, state: _Reached, text: str, has_a_gap: bool = False) -> None:
        self._has_a_gap = has_a_gap
        self._furthest = SearchResult(state.choices(), {}, Fault(state.next_stage, text), state.judged.bit_count())

    def _waiting_text(self, state: _Reached) -> str:
        """Blames the first layer that nothing has judged, if there is one."""
        for number, choice in enumerate(state.choices() if state.judged != state.taken else ()):
            if choice.layer is None or is_within(choice.proposal.keys, state.judged):
                continue
            if self._walk.side.stages[number] and not self._may_agree_later(choice.layer):
                return diagnosis.of_missing_weights(self._walk, choice.layer, choice.proposal, state.taken)
        return ""
