"""The activations just before a stored layer that cannot be run, which only a check of their own can show."""

from collections.abc import Iterator, Sequence

import numpy as np

from tfadam._graph import Node, inputs_first
from tfadam._resume.forward_pass import Value
from tfadam._resume.proof import agreement
from tfadam._resume.proof.walk import Walk

_ACTIVATIONS = (
    "relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "hard_silu", "mish", "tanh", "sigmoid",
    "hard_sigmoid", "softplus", "softsign",
)  # fmt: skip


def without_a_partner(walk: Walk, outputs: Sequence[Node]) -> Iterator[tuple[Node, Value]]:
    """Yields the activations before an unknown node that the model lacks, each with the last value that agrees.

    No later tensor shows these, since the unknown node gets the model's value whatever came before.
    """
    partner_of = {node: value for value, (node, _) in walk.partners.items()}

    def leading_to(node: Node) -> list[Node]:
        """Returns the nodes before it, back to those that agree or are unknown."""
        return inputs_first(
            walk.stored.data_operands(node),
            lambda each: [] if each in partner_of or each.op == "unknown" else walk.stored.data_operands(each),
        )

    unknown = [node for node in inputs_first(outputs, lambda node: node.operands) if node.op == "unknown"]
    for node in dict.fromkeys(each for later in unknown for each in leading_to(later)):
        if node.op not in _ACTIVATIONS or node in partner_of:
            continue
        earlier = leading_to(node)
        agreeing = [partner_of[each] for each in earlier if each in partner_of]
        # Nothing has judged the value that an unknown node took just before.
        if agreeing and not any(each.op == "unknown" for each in earlier) and _has_an_effect(walk, node):
            yield node, agreeing[-1]


def _has_an_effect(walk: Walk, activation: Node) -> bool:
    before, after = walk.evaluation.value(activation.inputs[0]), walk.evaluation.value(activation)
    if before is None or after is None:
        return False
    return bool(np.abs(after - before).max(initial=0) > agreement.limit(before, walk.tolerance))
