"""Sorting the nodes of a graph back into the nested models that they came from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tfadam._model import Node
from tfadam._support.graphs import inputs_first


@dataclass(eq=False)
class ModelCall:
    """One call of a model. A mask or a penalty may be among its inputs and outputs."""

    path: tuple[str, ...]
    inputs: list[Node]
    members: list["Node | ModelCall"]  # in running order
    outputs: list[Node]


class _EntangledError(Exception):
    """Two models share a layer, so they cannot be two classes that each own theirs."""


def nested(inputs: Sequence[Node], ends: Sequence[Node]) -> ModelCall:
    nodes = [node for node in inputs_first(ends, lambda node: node.operands) if node not in inputs]
    try:
        return _model_call((), list(inputs), nodes, list(ends))
    except _EntangledError:
        return ModelCall((), list(inputs), list(nodes), list(ends))


def _model_call(path: tuple[str, ...], inputs: list[Node], nodes: Sequence[Node], outputs: list[Node]) -> ModelCall:
    depth = len(path)
    inner_calls: dict[tuple[str, int], list[Node]] = defaultdict(list)
    for node in nodes:
        if len(node.call) != len(node.layer.path):
            raise _EntangledError
        if len(node.call) > depth + 1:
            inner_calls[node.layer.path[depth], node.call[depth]].append(node)

    member_of: dict[Node, Node | ModelCall] = {node: node for node in nodes}
    for (name, _), own in inner_calls.items():
        inside = set(own)
        taken = dict.fromkeys(each for node in own for each in node.operands if each not in inside)
        given = dict.fromkeys([*(each for node in nodes if node not in inside for each in node.operands), *outputs])
        inner = _model_call((*path, name), _data_first(taken), own, _data_first([x for x in given if x in inside]))
        member_of |= dict.fromkeys(own, inner)

    # A shared layer may keep statistics or states, so its calls stay in their order.
    by_call = {(node.layer.path[depth], node.call[depth]): member_of[node] for node in nodes if node.layer.weights}
    before = {member: by_call.get((name, number - 1)) for (name, number), member in by_call.items()}

    def needs(member: Node | ModelCall) -> list[Node | ModelCall]:
        operands = member.operands if isinstance(member, Node) else member.inputs
        return [each for each in (before.get(member), *map(member_of.get, operands)) if each]

    members = inputs_first([member_of[each] for each in outputs if each in member_of], needs)
    places = {member: number for number, member in enumerate(members)}
    if any(places[each] > places[member] for member in members for each in needs(member)):
        raise _EntangledError
    return ModelCall(path, inputs, members, outputs)


def _data_first(nodes: Sequence[Node] | dict[Node, None]) -> list[Node]:
    return sorted(nodes, key=lambda node: (node.type.shape == (), node.type.dtype == "bool"))
