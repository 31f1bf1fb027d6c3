"""Where the port may end, and whether its outputs are the stored ones, element by element."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tfadam._model import Evaluation, Node, ops
from tfadam._resume.compare import agreement
from tfadam._resume.compare.agreement import Axes
from tfadam._resume.compare.sides import KeySet, StoredSide, is_within, union
from tfadam._resume.compare.walk import Values, Walk
from tfadam._resume.port import Value
from tfadam._state import Array
from tfadam._support.graphs import inputs_first

_PASSING_ON = ("reshape", "squeeze", "expand_dims", "transpose", "cast", "concatenate")
_LOG_SOFTMAX = ops.Activation("log_softmax")


class Ending(NamedTuple):
    output: Node  # the stored output that it stands for
    node: Node  # what is compared
    log_softmax: ops.Activation | None = None  # that the port applies to the node
    axes: Axes = ()

    @property
    def is_exact(self) -> bool:
        return self.node is self.output and self.log_softmax is None

    def array(self, evaluation: Evaluation) -> Array | None:
        array = evaluation.value(self.node)
        return self.log_softmax(array) if self.log_softmax and array is not None else array


def stored_outputs(stored: StoredSide, keys: KeySet, of_others: KeySet) -> list[Node]:
    """Returns the nodes that these keys lead to, and at which the model or another network's part of it begins."""

    def feeds_another_network(node: Node) -> bool:
        def onwards(each: Node) -> list[Node]:
            passes_on = each.op.name in _PASSING_ON or type(each.op) in (ops.Identity, ops.StopGradient)
            return stored.consumers[each] if each is node or (passes_on and stored.upstream[each] == keys) else []

        added = [stored.upstream[each] & ~keys for each in inputs_first([node], onwards)]
        return any(each and is_within(each, of_others) for each in added)

    nodes = stored.nodes_after.get(keys, ())
    return [node for node in nodes if node in stored.graph.outputs or (of_others and feeds_another_network(node))]


def _endings(output: Node) -> Iterator[Ending]:
    yield Ending(output, output)
    logits = output.inputs[0] if output.op.name in ("softmax", "sigmoid") else output
    if logits is not output:
        yield Ending(output, logits)
    if output.op.name != "sigmoid":
        yield Ending(output, logits, _LOG_SOFTMAX)


def agreeing(walk: Walk, values: Values, of_others: KeySet, other_than: Mapping[Value, Axes]) -> dict[Value, Ending]:
    found = {}
    for value in walk.side.outputs:
        outputs = stored_outputs(walk.stored, walk.upstream[value], of_others)
        endings = [ending for output in outputs for ending in _endings(output)]
        for ending in sorted(endings, key=lambda ending: not ending.is_exact):
            axes = agreeing_axes(walk, values[value], ending)
            if axes is not None and axes != other_than.get(value):
                found[value] = ending._replace(axes=axes)
                break
    return found


def agreeing_axes(walk: Walk, ours: Array | None, ending: Ending) -> Axes | None:
    theirs = ending.array(walk.evaluation)
    if ours is None or theirs is None:
        return None
    ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    found = agreement.in_order(ours, theirs, agreement.limit(theirs, walk.tolerance))
    return found.axes if found else None


def first_unexplained(walk: Walk, endings: Mapping[Value, Ending]) -> Value | None:
    """Returns an output that must agree and does not. The port may return more, such as its hidden states."""
    covered = union(walk.upstream[value] for value in endings)
    graph = walk.stored.graph
    reached = {ending.output for ending in endings.values()}
    missed = {walk.stored.upstream[node] for node in graph.outputs if graph.declares_outputs and node not in reached}
    for value in walk.side.outputs:
        if value not in endings and (not is_within(walk.upstream[value], covered) or walk.upstream[value] in missed):
            return value
    return None
