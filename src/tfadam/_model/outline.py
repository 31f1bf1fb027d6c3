"""A stored architecture as plain data to show."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tfadam._model import ops
from tfadam._model.reading import StoredModel
from tfadam._model.records import Graph, Node, Regularizer, Wiring

_LARGEST_CONSTANT = 8  # elements, of one that is shown
_LONGEST_SETTING = 60  # characters
_NOT_WORTH_SHOWING = ("dtype", "batch_input_shape", "trainable", "use_bias", "center", "scale")


class OutlineEntry(NamedTuple):
    name: str
    kind: str
    shape: ops.Sizes | None  # of its output
    takes: list[str]  # in the order of its arguments, which is that of a concatenation
    settings: str


class Outline(NamedTuple):
    layers: list[OutlineEntry]
    outputs: list[str]
    loss: str
    regularizers: list[str]
    constraints: list[str]
    unknown: list[str]  # each with the reason


def outline_of(model: StoredModel, graph: Graph) -> Outline:
    outputs = graph.likely_outputs or graph.outputs
    wiring = graph.in_inference if graph.declares_outputs else Wiring(outputs)
    calls: dict[object, list[Node]] = defaultdict(list)
    for node in wiring.nodes:
        if node in wiring.from_inputs:
            calls[node.layer.path, node.call].append(node)
    roles = {weight: f"{layer.name}/{role}" for layer in model.layers for role, weight in layer.weights.items()}
    names = {
        weight: roles.get(weight, weight.key) if graph.declares_outputs else weight.key
        for weight in model.weights.values()
    }
    return Outline(
        layers=[_entry(nodes, wiring, graph) for nodes in calls.values()],
        outputs=[node.name for node in outputs],
        loss=model.loss.description if model.loss else "",
        regularizers=[
            *dict.fromkeys(f"{each} on {name}" for weight, name in names.items() for each in weight.penalties),
            *(f"{each.regularizer} on {each.node.name}/activity" for each in graph.activity_penalties),
            *(f"{Regularizer.of(each)} on {'/'.join((*each.layer, each.weight))}" for each in model.other_penalties),
        ],
        constraints=[
            *dict.fromkeys(f"{each} on {name}" for weight, name in names.items() for each in weight.constraints)
        ],
        unknown=[*{f"{node.name} ({node.op.reason})": 0 for node in wiring.nodes if isinstance(node.op, ops.Opaque)}],
    )


def _entry(nodes: Sequence[Node], wiring: Wiring, graph: Graph) -> OutlineEntry:
    """Returns the entry for one call of a layer, or for one op."""
    own = set(nodes)
    results = [node for node in nodes if node in graph.outputs or not own.issuperset(wiring.consumers[node])] or nodes
    output = next((node for node in results if node.type.dtype != "bool"), results[0])
    operands = [each for node in nodes for each in (node.inputs if graph.declares_outputs else node.operands)]
    takes = [each for each in operands if each in wiring.from_inputs or isinstance(each.op, ops.ReadVariable)]
    if len(nodes) > 1:  # each part of a layer may take its input anew
        takes = list(dict.fromkeys(takes))
    settings = _settings(nodes, has_a_config=graph.declares_outputs)
    return OutlineEntry(
        output.name, output.layer.kind, output.type.shape, [each.name for each in takes if each not in own], settings
    )


def _settings(nodes: Sequence[Node], has_a_config: bool) -> str:
    first = nodes[0]
    if isinstance(first.op, ops.Input):
        return first.type.dtype
    shown = [
        f"{name}={value!s:.{_LONGEST_SETTING}}"
        for name, value in first.layer.settings.items()
        if _is_worth_showing(name, value)
    ]
    if not has_a_config or first.layer.kind in ("TFOpLambda", "SlicingOpLambda"):
        shown += [str(node.op) for node in nodes if str(node.op) != node.op.name or isinstance(node.op, ops.Dropout)]
    if not has_a_config or len(nodes) == 1:
        constants = [each.op.value for node in nodes for each in node.operands if isinstance(each.op, ops.Constant)]
        shown += [str(value.tolist()) for value in constants if value.size <= _LARGEST_CONSTANT]
    if first.training is not None and first.layer.settings.get("trainable") is not False and has_a_config:
        shown.append(f"training={first.training}")
    return ", ".join(shown)


def _is_worth_showing(name: str, value: object) -> bool:
    if name in _NOT_WORTH_SHOWING and not isinstance(value, (float, tuple)):
        return value is False
    if name in ("groups", "depth_multiplier", "dilation_rate") and value in (1, (1,), (1, 1), (1, 1, 1)):
        return False
    return bool(value) and value != "channels_last" and not isinstance(value, dict)
