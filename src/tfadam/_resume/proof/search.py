"""The search: fill the model's layers in running order, keep what agrees, and go back where nothing does."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tfadam._graph import Node
from tfadam._resume.layers import Kind, Layer
from tfadam._resume.links import Links
from tfadam._resume.port import Value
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
class _State:
    before: "_State | None" = None
    choice: Choice | None = None
    next_stage: int = 0
    taken: KeySet = 0
    judged: KeySet = 0
    waiting: int = 0
    adopted: Mapping[Node, Array] = field(default_factory=dict)

    def choices(self) -> list[Choice]:
        found = []
        state: _State | None = self
        while state and state.choice:
            found.append(state.choice)
            state = state.before
        return found[::-1]


class Fault(NamedTuple):
    stage: int
    text: str


class Outcome(NamedTuple):
    choices: list[Choice]  # by stage; with a fault, those before it
    endings: dict[Value, Ending]
    fault: Fault | None
    progress: int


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
        self._furthest: Outcome | None = None
        self._has_a_gap = False
        self._progress = 0
        self._trials = 0

    def run(self) -> Outcome:
        side = self._walk.side
        stack = [self._successors(_State(), {})]
        sizes = [0]
        while stack and self._trials < _MOST_TRIALS:
            successor = next(stack[-1], None)
            if successor is None:
                del stack[-1], sizes[-1]
                continue
            state, values = successor
            if state.judged.bit_count() > self._progress:
                self._progress, self._trials = state.judged.bit_count(), 0
            if state.next_stage < len(side.stages):
                stack.append(self._successors(state, values))
                sizes.append(sum(getattr(array, "nbytes", 0) for array in values.values()))
                while len(stack) > _ALWAYS_REMEMBERED and sum(sizes) > _REMEMBERED_BYTES:
                    del stack[0], sizes[0]
            elif outcome := self._finished(state, values):
                return outcome
        return self._furthest or Outcome([], {}, Fault(0, "No pairing was found under which the outputs agree."), 0)

    def _finished(self, state: _State, values: Values) -> Outcome | None:
        walk = self._walk
        walk.adopt(state.adopted)
        self._trials += 1
        found = endings.agreeing(walk, values, self._rules.of_others, self._rules.other_than)
        if (output := endings.first_unexplained(walk, found)) is None:
            return Outcome(state.choices(), found, None, self._progress)
        if self._is_furthest(state):
            self._note(
                state, self._waiting_text(state) or diagnosis.of_output(walk, output, values, self._rules.of_others)
            )
        return None

    def _successors(self, state: _State, values: Values) -> Iterator[tuple[_State, Values]]:
        walk, number = self._walk, state.next_stage
        if not number:
            nothing = Proposal(Links(), 0, is_customary=True)
            yield from self._after(state, None, nothing, 0, self._try(state, values, nothing))
            return
        layer = walk.side.layers[number - 1]
        upstream = union(walk.upstream.get(each, 0) for each in walk.side.data_operands(walk.side.users[layer][0]))
        candidates = self._proposer.candidates(layer, state.taken)
        rivals = walk.stored.set_of(candidates)
        undecided = []
        refusals = []
        for proposal in self._proposer.of(layer, candidates, state.taken, upstream):
            refusals += proposal.made.refusals
            if proposal.made.refusals or not is_within(proposal.keys, self._rules.allowed.get(layer, -1)):
                continue
            stage = self._try(state, values, proposal)
            if stage.verdict is Verdict.AGREES:
                yield from self._after(state, layer, proposal, rivals, stage)
            elif stage.verdict is Verdict.UNKNOWN:
                undecided += [proposal] if proposal.is_customary else []
            else:
                if stage.verdict is Verdict.DIFFERS and self._is_furthest(state, has_a_gap=True):
                    self._note(
                        state,
                        self._waiting_text(state) or diagnosis.of_layer(walk, number, stage, proposal),
                        has_a_gap=True,
                    )
                is_overruled = stage.verdict is Verdict.DIFFERS and number in self._rules.overruled
                is_a_part = stage.verdict is Verdict.UNDECIDED and self._is_a_part(
                    number, proposal, upstream, state.taken
                )
                if is_overruled or is_a_part or self._may_agree_later(layer):
                    undecided.append(proposal)
                elif self._is_furthest(state):
                    self._note(state, diagnosis.of_missing_weights(walk, layer, proposal, state.taken | proposal.keys))
            if self._trials >= _MOST_TRIALS:
                return
        for proposal in undecided:
            stage = self._try(state, values, proposal)
            if number in self._rules.overruled and stage.verdict is Verdict.DIFFERS:
                if overruled := walk.overrule(number, stage, proposal.keys):
                    yield from self._after(state, layer, proposal, rivals, overruled, is_overruled=True)
            elif state.waiting < _MOST_WAITING or stage.verdict is Verdict.UNKNOWN:
                yield from self._after(state, layer, proposal, rivals, stage)
        if self._is_furthest(state):
            self._note(
                state, self._waiting_text(state) or diagnosis.of_missing_partner(walk, layer, state.taken, refusals)
            )

    def _may_agree_later(self, layer: Layer) -> bool:
        """A part of a cell or of a hand-written layer may have no counterpart until the other parts are there."""
        if layer.kind is Kind.TENSOR or "recurrent_kernel" in layer.shapes:  # an unrolled cell gives no sequence
            return True
        return len(self._walk.side.users[layer]) > len(layer.tensor_names())

    def _is_a_part(self, number: int, proposal: Proposal, upstream: KeySet, taken: KeySet) -> bool:
        """Whether the rest of a module is still to come, or the stored layer differs only by further tensors."""
        stored = self._walk.stored
        needs = union(stored.needs[key] for key in stored.keys_in(proposal.keys))
        return not self._walk.side.stages[number] or needs & taken == upstream

    def _try(self, state: _State, values: Values, proposal: Proposal) -> Stage:
        self._trials += bool(self._walk.side.stages[state.next_stage])
        self._walk.adopt(state.adopted)
        return self._walk.advance(state.next_stage, values, proposal.made)

    def _after(
        self,
        state: _State,
        layer: Layer | None,
        proposal: Proposal,
        rivals: KeySet,
        stage: Stage,
        is_overruled: bool = False,
    ) -> Iterator[tuple[_State, Values]]:
        walk, number = self._walk, state.next_stage
        verdict = Verdict.UNDECIDED if stage.verdict is Verdict.DIFFERS and not is_overruled else stage.verdict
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
            yield _State(state, made, number + 1, taken, judged | passed, 0 if adoptions else waiting, adopted), needed

    def _is_furthest(self, state: _State, has_a_gap: bool = False) -> bool:
        """Of two failures after as many layers, one with a gap tells more: the other may come of a wrong turn."""
        return self._furthest is None or (state.judged.bit_count(), has_a_gap) > (
            self._furthest.progress,
            self._has_a_gap,
        )

    def _note(self, state: _State, text: str, has_a_gap: bool = False) -> None:
        self._has_a_gap = has_a_gap
        self._furthest = Outcome(state.choices(), {}, Fault(state.next_stage, text), state.judged.bit_count())

    def _waiting_text(self, state: _State) -> str:
        """Blames the first layer that nothing has judged, if there is one."""
        for number, choice in enumerate(state.choices() if state.judged != state.taken else ()):
            if choice.layer is None or is_within(choice.proposal.keys, state.judged):
                continue
            if self._walk.side.stages[number] and not self._may_agree_later(choice.layer):
                return diagnosis.of_missing_weights(self._walk, choice.layer, choice.proposal, state.taken)
        return ""
