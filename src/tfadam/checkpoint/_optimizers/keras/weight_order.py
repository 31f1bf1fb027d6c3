"""Which weights a list of unnamed moments belongs to.

The moments follow the model's trainable weights, whose order a file tells only in part: it gives *chains* of
layers, each in a known order. The model's order is an interleaving of the chains that has the moments' shapes.
Any layer may be left out, as frozen.
"""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._optimizers.inventory import AdamRecord, Hints, Inventory
from tfadam.checkpoint._optimizers.keras import slot_lists
from tfadam.checkpoint._optimizers.keras.slot_lists import VariableSlots

_MOST_VISITS = 200_000


class LayerWeights(NamedTuple):
    keys: list[str]  # of the weights that can be trained
    is_flagged_frozen: bool = False
    stage: int | None = None  # layers of an earlier stage come first, whatever their chain


Chain: TypeAlias = list[LayerWeights]


class WeightOrder(NamedTuple):
    variables: list[str] | None  # None if it is ambiguous, or impossible
    is_possible: bool
    doubt: str = ""  # why the variables may be wrong, or why there are none


class _SearchTooLongError(Exception):
    pass


def find(source: Source, chains: Sequence[Chain], rows: Sequence[VariableSlots]) -> WeightOrder:
    try:
        return _find(source, chains, rows)
    except _SearchTooLongError:
        return WeightOrder(
            None, is_possible=True, doubt=f"the search for their order was stopped after {_MOST_VISITS:,} tries"
        )


def _find(source: Source, chains: Sequence[Chain], rows: Sequence[VariableSlots]) -> WeightOrder:
    wanted = source.shapes([row.moments.m for row in rows])

    def has_the_shape(key: str, position: int) -> bool:
        return source.tensors[key].shape == wanted[position]

    @functools.cache
    def is_all_zero(key: str) -> bool:
        return not source.tensors[key].load().any()

    def may_own(key: str, position: int) -> bool:
        """Returns whether the moments at this position may be this weight's.

        A bias that is still exactly zero has not been moved by these moments.
        """
        if not has_the_shape(key, position):
            return False
        return len(wanted[position]) != 1 or not is_all_zero(key) or is_all_zero(rows[position].moments.v)

    unfrozen = [[layer for layer in chain if not layer.is_flagged_frozen] for chain in chains]
    by_flags = _orders(unfrozen, len(rows), has_the_shape)
    if unfrozen == list(chains) or len(by_flags) > 1:
        return WeightOrder(by_flags[0] if len(by_flags) == 1 else None, is_possible=bool(by_flags))

    # The flags are those at the time of saving, but the moments follow those at the time of `compile`.
    whatever_the_flags = _orders(chains, len(rows), has_the_shape)
    if len(whatever_the_flags) == 1:
        return WeightOrder(whatever_the_flags[0], is_possible=True)
    if not by_flags or not all(may_own(key, position) for position, key in enumerate(by_flags[0])):
        return WeightOrder(None, is_possible=bool(by_flags or whatever_the_flags))
    if _orders(chains, len(rows), may_own) == by_flags:
        return WeightOrder(by_flags[0], is_possible=True)
    doubt = "it follows the layers' trainable flags, and is wrong if those changed after compile"
    return WeightOrder(by_flags[0], is_possible=True, doubt=doubt)


def assign(
    source: Source, adam: AdamRecord, rows: Sequence[VariableSlots], order: WeightOrder, hints: Hints
) -> Inventory:
    """Enters the slots in the record in this order, with any doubt about it."""
    notes = []
    if order.doubt and not slot_lists.fits_the_hint(source, rows, hints):
        if order.variables:
            adam.assumed.append("pairing")
        notes.append(slot_lists.note_ambiguity(adam, order.doubt))
    return Inventory(notes=notes) | slot_lists.assign(source, adam, rows, order.variables or [None] * len(rows), hints)


class _Partial(NamedTuple):
    """The start of an order, as a linked list, so that extending it copies nothing."""

    earlier: "_Partial | None"
    keys: list[str]

    def all_keys(self) -> list[str]:
        layers = []
        link: _Partial | None = self
        while link is not None:
            layers.append(link.keys)
            link = link.earlier
        return [key for keys in reversed(layers) for key in keys]


_Progress: TypeAlias = tuple[int, ...]  # for each chain, how many of its layers have been taken or passed


def _orders(chains: Sequence[Chain], length: int, fits: Callable[[str, int], bool]) -> list[list[str]]:
    """Returns up to two orders of `length` weights, in which each fits its position."""
    weights_before = [[0, *itertools.accumulate(len(layer.keys) for layer in chain)] for chain in chains]
    may_skip = sum(counts[-1] for counts in weights_before) - length
    stages = [[layer.stage for layer in chain if layer.stage is not None] for chain in chains]

    def after_taking(progress: _Progress, chain_number: int, index: int) -> _Progress:
        stage = chains[chain_number][index].stage
        moved = [
            done if stage is None else max(done, bisect.bisect_left(own_stages, stage))
            for done, own_stages in zip(progress, stages)
        ]
        moved[chain_number] = index + 1
        return tuple(moved)

    # By the number of weights placed, and then by progress: up to two ways to get there.
    reached: dict[int, dict[_Progress, list[_Partial]]] = defaultdict(lambda: defaultdict(list))
    reached[0][(0,) * len(chains)].append(_Partial(None, []))
    visits = 0
    for placed in range(length):
        for progress, partials in reached.pop(placed, {}).items():
            for chain_number, chain in enumerate(chains):
                for index in range(progress[chain_number], len(chain)):
                    visits += 1
                    if visits > _MOST_VISITS + length * len(chains):
                        raise _SearchTooLongError
                    keys = chain[index].keys
                    following = after_taking(progress, chain_number, index)
                    now_placed = placed + len(keys)
                    if sum(counts[done] for counts, done in zip(weights_before, following)) - now_placed > may_skip:
                        break
                    if now_placed <= length and all(fits(key, position) for position, key in enumerate(keys, placed)):
                        ways = reached[now_placed][following]
                        ways += [_Partial(partial, keys) for partial in partials][: 2 - len(ways)]
    return [partial.all_keys() for ways in reached[length].values() for partial in ways][:2]
