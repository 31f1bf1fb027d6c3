"""A stored architecture as plain data to show."""

from typing import NamedTuple

import numpy as np

from tfadam._graph import Evaluation, Graph, Node, UnreadableError
from tfadam._resume import architecture, stored_layers
from tfadam._resume.proof import probes
from tfadam._resume.proof.sides import StoredSide
from tfadam.checkpoint._for_resuming import Contents, Penalty


class OutlineEntry(NamedTuple):
    name: str
    kind: str
    shape: tuple[int | None, ...] | None  # of its output, with None for the batch
    takes: list[str]  # in the order of its arguments, which is that of a concatenation
    settings: str


class Outline(NamedTuple):
    layers: list[OutlineEntry]
    outputs: list[str]
    loss: str
    regularizers: list[str]
    unknown: list[str]


def outline_of(contents: Contents) -> Outline:
    try:
        graph = architecture.read(contents)
    except UnreadableError as error:
        raise ValueError(f"{contents.source.path} has no architecture to show: {error}.") from None
    shapes = _shapes(graph, contents)
    return Outline(
        layers=[
            OutlineEntry(each.name, each.kind, shapes.get(each.output), each.takes, each.settings)
            for each in graph.listing
        ],
        outputs=[node.name for node in graph.outputs],
        loss=graph.loss,
        regularizers=[_in_words(penalty) for penalty in contents.inventory.penalties],
        unknown=list(dict.fromkeys(node.name for node in graph.nodes if node.op == "unknown")),
    )


def _shapes(graph: Graph, contents: Contents) -> dict[Node, tuple[int | None, ...]]:
    """Runs the graph on ones. An axis that the input leaves open gets a made-up length."""
    sizes = {key: tensor.shape for key, tensor in contents.source.tensors.items()}
    examples = probes.made_up_examples(StoredSide(graph, stored_layers.layers_in(contents), sizes), may_move_axes=False)
    fed = dict(zip(graph.inputs, examples[0])) if examples else {}
    evaluation = Evaluation(graph, fed, lambda key: np.zeros(sizes[key], np.float32))
    for node in graph.outputs:
        evaluation.value(node)
    batch = examples[0][0].shape[:1] if examples else None
    shapes = {node: (None, *shape[1:]) if shape[:1] == batch else shape for node, shape in evaluation.shapes.items()}
    return shapes | {node: node.attributes["shape"] for node in graph.inputs if "shape" in node.attributes}


def _in_words(penalty: Penalty) -> str:
    factors = [f"{name}={value}" for name, value in (("l1", penalty.l1), ("l2", penalty.l2)) if value]
    return f"{penalty.description or ' and '.join(factors)} on {'/'.join((*penalty.layer, penalty.weight))}"
