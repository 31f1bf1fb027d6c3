"""What is asked of the proof, and one search for an answer, on stand-in weights."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfadam._graph import Graph
from tfadam._resume.corrections import Corrections
from tfadam._resume.layers import LOOSE, Layer, Model
from tfadam._resume.links import Links
from tfadam._resume.proof import agreement, probes
from tfadam._resume.proof.probes import Feed
from tfadam._resume.proof.proposals import Proposer
from tfadam._resume.proof.search import Rules, Search, SearchResult
from tfadam._resume.proof.sides import KeySet, ModelSide, StoredSide, union
from tfadam._resume.proof.walk import Walk
from tfadam._state import Array, Shape

_TOLERANCE = 3e-5  # of a tensor's largest number. Layers that agree differ by a few millionths.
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


class Attempt(NamedTuple):
    walk: Walk
    feed: Feed
    proposer: Proposer
    outcome: SearchResult

    @property
    def side(self) -> ModelSide:
        return self.walk.side

    @property
    def pairing(self) -> dict[Layer, KeySet]:
        return {choice.layer: choice.proposal.keys for choice in self.outcome.choices if choice.layer}

    @property
    def made(self) -> Links:
        return Links.joined(choice.proposal.made for choice in self.outcome.choices)


class Searcher:
    """What all attempts at one question share."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self.stored = StoredSide(question.graph, question.layers, question.shapes, question.corrections.skipped_keys)

    def attempt(self, side: ModelSide, feed: Feed, rules: Rules = _NO_RULES) -> Attempt:
        question = self.question
        walk = Walk(self.stored, side, feed, probes.inputs(side.forward.example, feed), self._stand_ins, _TOLERANCE)
        proposer = Proposer(self.stored, side, question.model, question.corrections, question.preferred)
        outcome = Search(walk, proposer, rules._replace(of_others=self.of_other_networks(side))).run()
        walk.release()
        return Attempt(walk, feed, proposer, outcome)

    def real_weight(self, key: str) -> Array:
        return np.asarray(self.question.weights[key], np.float32)

    @functools.cached_property
    def _stand_ins(self) -> probes.StandIns:
        """A variance or a divisor must stay positive. Any vector that may be one does."""
        vectors = [key for key in self.stored.bits if len(agreement.squeezed(self.stored.shapes[key])) <= 1]
        roles = {parts[0].name: role for layer in self.question.layers for role, parts in layer.parts.items()}
        positive = {key for key in vectors if roles.get(key) in ("moving_variance", "gamma")}
        for key in vectors:
            if roles.get(key) == LOOSE and (weight := self.real_weight(key)).any() and (weight >= 0).all():
                positive.add(key)
        return probes.StandIns(self.stored, positive)

    def of_other_networks(self, side: ModelSide) -> KeySet:
        """Returns what the caller skips, and what is trained by an optimizer of other sizes than the model's."""
        stored = self.stored
        skipped = stored.set_of(self.question.corrections.skipped_keys)
        if len(self.question.trained) < 2:
            return skipped
        ours = sorted(math.prod(shape) for layer in side.layers for shape in layer.shapes.values() if len(shape) > 1)

        def matrix_sizes(keys: KeySet) -> list[int]:
            shapes = [stored.shapes[key] for key in stored.keys_in(keys)]
            return sorted(math.prod(shape) for shape in shapes if len(shape) > 1)

        trained = [stored.set_of(keys) for keys in self.question.trained]
        own = [keys for keys in trained if matrix_sizes(keys) == ours]
        return skipped | (union(trained) & ~union(own) if own else 0)
