"""Where the model may end, and whether its outputs are the stored ones, element by element."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tfadam._graph import OPERATIONS, Node, inputs_first
from tfadam._resume.forward_pass import Value
from tfadam._resume.proof import agreement
from tfadam._resume.proof.agreement import Axes
from tfadam._resume.proof.sides import KeySet, StoredSide, is_within, union
from tfadam._resume.proof.walk import Values, Walk
from tfadam._state import Array

_PASSING_ON = ("reshape", "squeeze", "expand_dims", "transpose", "identity", "cast", "concatenate")


class Ending(NamedTuple):
    output: Node  # the stored output that it stands for
    node: Node  # what is compared
    takes_log_softmax: bool = False
    axes: Axes = ()

    @property
    def note(self) -> str:
        if self.takes_log_softmax:
            return "The model ends in log_softmax, which its loss must expect."
        return "" if self.node is self.output else f"The model leaves the last {self.output.op} to its loss."

    def array(self, walk: Walk) -> Array | None:
        array = walk.evaluation.value(self.node)
        return OPERATIONS["log_softmax"](array) if self.takes_log_softmax and array is not None else array


def stored_outputs(stored: StoredSide, keys: KeySet, of_others: KeySet) -> list[Node]:
    """Returns the nodes that these keys lead to, and at which the model or another network's part of it begins."""

    def feeds_another_network(node: Node) -> bool:
        def onwards(each: Node) -> list[Node]:
            return (
                stored.graph.consumers[each]
                if each is node or (each.op in _PASSING_ON and stored.upstream[each] == keys)
                else []
            )

        added = [stored.upstream[each] & ~keys for each in inputs_first([node], onwards)]
        return any(each and is_within(each, of_others) for each in added)

    nodes = stored.nodes_after.get(keys, ())
    return [node for node in nodes if node in stored.graph.outputs or (of_others and feeds_another_network(node))]


def _endings(output: Node) -> Iterator[Ending]:
    yield Ending(output, output)
    logits = output.inputs[0] if output.op in ("softmax", "sigmoid") else output
    if logits is not output:
        yield Ending(output, logits)
    if output.op != "sigmoid":
        yield Ending(output, logits, takes_log_softmax=True)


def agreeing(walk: Walk, values: Values, of_others: KeySet, other_than: Mapping[Value, Axes]) -> dict[Value, Ending]:
    found = {}
    for value in walk.side.outputs:
        outputs = stored_outputs(walk.stored, walk.upstream[value], of_others)
        for ending in (ending for output in outputs for ending in _endings(output)):
            axes = agreeing_axes(walk, values[value], ending)
            if axes is not None and axes != other_than.get(value):
                found[value] = ending._replace(axes=axes)
                break
    return found


def agreeing_axes(walk: Walk, ours: Array | None, ending: Ending) -> Axes | None:
    theirs = ending.array(walk)
    if ours is None or theirs is None:
        return None
    ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    found = agreement.in_order(ours, theirs, agreement.limit(theirs, walk.tolerance))
    return found.axes if found else None


def first_unexplained(walk: Walk, endings: Mapping[Value, Ending]) -> Value | None:
    """Returns an output that must agree and does not. The model may return more, such as its hidden states."""
    covered = union(walk.upstream[value] for value in endings)
    others: Collection[Value] = [value for value in walk.side.outputs if value not in endings]
    graph = walk.stored.graph
    reached = {ending.output for ending in endings.values()}
    missed = {walk.stored.upstream[node] for node in graph.outputs if graph.declares_outputs and node not in reached}
    return next(
        (each for each in others if not is_within(walk.upstream[each], covered) or walk.upstream[each] in missed), None
    )
