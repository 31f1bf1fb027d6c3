"""The result of pairing, which each check takes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfadam._model import Node
from tfadam._resume.compare.endings import Ending
from tfadam._resume.compare.feeds import Feed
from tfadam._resume.compare.gaps import Substitute
from tfadam._resume.compare.sides import KeySet, PortSide, StoredSide
from tfadam._resume.compare.walk import Partner, Verdict
from tfadam._resume.open_points import OpenPoint
from tfadam._resume.port import PortLayer, Value
from tfadam._resume.port.filling import Filling, FixedValue, Link


class Choice(NamedTuple):
    """What the search did at one stage."""

    layer: PortLayer | None  # None at stage 0
    filling: Filling
    keys: KeySet
    is_customary: bool  # whether it is what names and shapes alone would give
    alternatives: KeySet  # the other stored tensors whose turn it was
    verdict: Verdict
    agreeing: set[KeySet]  # what leads to each tensor that agrees
    substitutes: Sequence[Substitute] = ()
    keeps_arrangement: bool = True  # whether those leave the axes as they were


class Correspondence(NamedTuple):
    """How a port's pass runs along the stored graph, where the two agree on stand-in weights."""

    stored: StoredSide
    side: PortSide
    feed: Feed
    choices: Sequence[Choice]  # by stage
    endings: Mapping[Value, Ending]
    partners: Mapping[Value, Partner]
    of_other_networks: KeySet

    @property
    def compared_nodes(self) -> list[Node]:
        return [*(each.node for each in self.partners.values()), *(each.output for each in self.endings.values())]


class Pairing(NamedTuple):
    links: Sequence[Link]
    fixed: Sequence[FixedValue]
    open_points: Sequence[OpenPoint]
    problems: Sequence[str] = ()  # if there are any, the links are incomplete
    correspondence: Correspondence | None = None

    @property
    def filling(self) -> Filling:
        return Filling(list(self.links), list(self.fixed))

    @property
    def keys(self) -> set[str]:
        return {link.key for link in self.links}
