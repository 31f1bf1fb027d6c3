"""Dropout, which no output in inference shows, compared as a setting."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tfadam._graph import Node, inputs_first
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.proof.walk import Walk

_RATE_ATTRIBUTES = ("rate", "dropout", "recurrent_dropout")


def open_points(walk: Walk, outputs: Sequence[Node]) -> Iterator[OpenPoint]:
    stored, side = walk.stored, walk.side
    if not (side.forward.shows_dropout and stored.graph.shows_dropout) or side.without_counterpart:
        return
    nodes = inputs_first(outputs, lambda node: node.operands)
    theirs = [
        (node, round(rate, 4)) for node in nodes for name in _RATE_ATTRIBUTES if (rate := node.attributes.get(name))
    ]
    ours = [(value, round(rate, 4)) for stage in side.stages for value in stage for rate in value.dropout_rates if rate]
    their_rates, our_rates = Counter(rate for _, rate in theirs), Counter(rate for _, rate in ours)
    if their_rates != our_rates:
        in_run = [f"{rate} in {node.name!r}" for node, rate in theirs if their_rates[rate] > our_rates[rate]]
        in_model = [
            f"{rate} ({value.line or value.name})" for value, rate in ours if our_rates[rate] > their_rates[rate]
        ]
        yield OpenPoint(
            Word.LAYERS,
            f"The dropout differs. Only the run has: {', '.join(in_run[:3]) or 'none'}. "
            f"Only the model has: {', '.join(in_model[:3]) or 'none'}.",
        )
    elif all(node.op == "dropout" for node, _ in theirs) and all("dropout" in value.name.lower() for value, _ in ours):
        places = {(walk.upstream[value], rate) for value, rate in ours}
        for node, rate in theirs:
            if (stored.upstream[node], rate) not in places:
                yield OpenPoint(
                    Word.LAYERS, f"The model has the dropout of {node.name!r} ({rate}) between other layers."
                )
