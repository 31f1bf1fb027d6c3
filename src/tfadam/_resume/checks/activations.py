"""The activations just before a stored layer that cannot be run, which only a check of their own can show."""

from collections.abc import Iterator, Sequence

import numpy as np

from tfadam._model import Node, ops
from tfadam._resume.compare import agreement
from tfadam._resume.compare.sides import is_opaque
from tfadam._resume.compare.walk import Walk
from tfadam._resume.port import Value
from tfadam._support.graphs import inputs_first

_MAY_BE_WRITTEN_OTHERWISE = ("softmax", "log_softmax", "exponential")


def without_a_partner(walk: Walk, outputs: Sequence[Node]) -> Iterator[tuple[Node, Value]]:
    """Yields the activations before a gap that the port lacks, each with the last value that agrees.

    No later tensor shows these, since the gap gets the port's value whatever came before.
    """
    partner_of = {node: value for value, (node, _) in walk.partners.items()}

    def leading_to(node: Node) -> list[Node]:
        """Returns the nodes before it, back to those that agree or are gaps."""
        return inputs_first(
            walk.stored.data_operands(node),
            lambda each: [] if each in partner_of or is_opaque(each) else walk.stored.data_operands(each),
        )

    gaps = [node for node in walk.stored.leading_to(outputs) if is_opaque(node)]
    for node in dict.fromkeys(each for later in gaps for each in leading_to(later)):
        if not isinstance(node.op, ops.Activation) or node.op.name in _MAY_BE_WRITTEN_OTHERWISE or node in partner_of:
            continue
        earlier = leading_to(node)
        agreeing = [partner_of[each] for each in earlier if each in partner_of]
        # Nothing has judged the value that a gap took just before.
        if agreeing and not any(is_opaque(each) for each in earlier) and _has_an_effect(walk, node):
            yield node, agreeing[-1]


def _has_an_effect(walk: Walk, activation: Node) -> bool:
    before, after = walk.evaluation.value(activation.inputs[0]), walk.evaluation.value(activation)
    if before is None or after is None:
        return False
    return bool(np.abs(after - before).max(initial=0) > agreement.limit(before, walk.tolerance))
