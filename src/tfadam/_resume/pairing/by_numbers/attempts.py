"""What the search is asked, and one attempt at an answer, on stand-in weights."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from tfadam._model import Graph, StoredModel
from tfadam._resume.compare import probes
from tfadam._resume.compare.feeds import Feed
from tfadam._resume.compare.sides import KeySet, PortSide, StoredSide
from tfadam._resume.compare.walk import Walk
from tfadam._resume.pairing.by_numbers.proposals import Proposer
from tfadam._resume.pairing.by_numbers.search import Rules, Search, SearchResult
from tfadam._resume.pairing.corrections import Corrections
from tfadam._resume.port import Port, PortLayer
from tfadam._resume.port.filling import Filling

_TOLERANCE = 3e-5  # of a tensor's largest number. Layers that agree differ by a few millionths.
_NO_RULES = Rules()


class Question(NamedTuple):
    stored: StoredModel
    port: Port
    corrections: Corrections
    preferred: Collection[str] = ()  # the keys that the chosen optimizer trains, or any
    of_other_networks: Collection[str] = ()
    is_as_expected: Callable[[Filling], bool] | None = None


class Attempt(NamedTuple):
    walk: Walk
    feed: Feed
    proposer: Proposer
    result: SearchResult

    @property
    def keys_by_layer(self) -> dict[PortLayer, KeySet]:
        return {choice.layer: choice.keys for choice in self.result.choices if choice.layer}

    @property
    def filling(self) -> Filling:
        return Filling.joined(choice.filling for choice in self.result.choices)


class Searcher:
    """What all attempts at one question share."""

    def __init__(self, question: Question, graph: Graph) -> None:
        self.question = question
        skipped = question.corrections.skipped_keys
        self.stored = StoredSide(question.stored, graph, skipped)
        self.of_others = self.stored.set_of([*skipped, *question.of_other_networks])
        self._stand_ins = probes.StandIns(self.stored)

    def attempt(self, side: PortSide, feed: Feed, rules: Rules = _NO_RULES) -> Attempt:
        question = self.question
        walk = Walk(self.stored, side, feed, probes.inputs(side.forward.example, feed), self._stand_ins, _TOLERANCE)
        proposer = Proposer(self.stored, side, question.port, question.corrections, question.preferred)
        result = Search(walk, proposer, rules._replace(of_others=self.of_others)).run()
        walk.release()
        return Attempt(walk, feed, proposer, result)
