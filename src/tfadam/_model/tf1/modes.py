"""What differs between inference and training in a TensorFlow 1 graph: branches, dropout, and moving statistics."""

import functools
from typing import NamedTuple

import numpy as np

from tfadam._support.graphs import inputs_first
from tfadam.checkpoint._for_resuming import VARIABLE_OPS, GraphDef, NodeDef, Output, constant_number

SWITCHES = ("Switch", "RefSwitch")
MERGES = ("Merge", "RefMerge")
_BOTH_MODES = frozenset({False, True})
_MEAN = ["Squeeze", "Mean"]  # the last ops of `tf.nn.moments`


class DropoutPattern(NamedTuple):
    x: Output
    rate: float | None  # None if it is fed
    shared_axes: tuple[int, ...]


def dropout(graph: GraphDef, node: NodeDef) -> DropoutPattern | None:
    """Recognises the last op of `tf.nn.dropout`, which keeps some of a tensor that was scaled up."""
    if node.op not in ("Mul", "SelectV2", "Select") or len(node.inputs) < 2:
        return None
    scaled, kept = map(graph.maker, node.inputs[:2] if node.op == "Mul" else node.inputs[1::-1])
    if kept.op not in ("Floor", "GreaterEqual") or scaled.op not in ("Mul", "RealDiv", "Div"):
        return None
    if not any(graph.nodes[each.node].op == "RandomUniform" for each in graph.ancestors(Output(kept.name), most=16)):
        return None
    of_mask, of_result = ([*each.output_shapes(), None][0] or () for each in (kept, node))
    shared_axes = tuple(axis for axis, sizes in enumerate(zip(of_mask, of_result)) if sizes[0] == 1 != sizes[1])
    factor = constant_number(graph, scaled.inputs[1])
    rate = round(1 - (1 / factor if scaled.op == "Mul" else factor), 6) if factor else None
    return DropoutPattern(scaled.inputs[0], rate, shared_axes)


def is_a_training_norm(node: NodeDef) -> bool:
    return node.op.startswith("FusedBatchNorm") and bool(node.attributes.get("is_training", True))


class MovingAverage(NamedTuple):
    variable: Output
    momentum: float | None


class Modes:
    """Tells in which modes each tensor is computed. A mode is True for training."""

    def __init__(self, graph: GraphDef) -> None:
        self._graph = graph
        self._modes: dict[Output, frozenset[bool]] = {}
        self._means_inference = functools.cache(self._has_its_training_on_false)

    def of(self, tensor: Output) -> frozenset[bool]:
        for each in inputs_first([tensor], lambda each: [] if each in self._modes else self._conditions(each)):
            if each not in self._modes:
                self._modes[each] = self._from_its_conditions(each)
        return self._modes[tensor]

    def _conditions(self, tensor: Output) -> list[Output]:
        """Returns what must be computed first. An op without inputs is in a branch if it waits for one in there."""
        node = self._graph.nodes[tensor.node]
        pivots = [Output(name) for name in node.waits_for if name in self._graph.nodes and not node.inputs]
        return [] if node.op in ("Exit", "NextIteration") else [*node.inputs, *pivots]

    def _from_its_conditions(self, tensor: Output) -> frozenset[bool]:
        node = self._graph.nodes[tensor.node]
        of_conditions = [self._modes.get(each, _BOTH_MODES) for each in self._conditions(tensor)]
        if node.op in MERGES:
            return frozenset[bool]().union(*of_conditions)
        modes = _BOTH_MODES.intersection(*of_conditions)
        if node.op in SWITCHES:
            return frozenset(mode for mode in modes if self._flag(node.inputs[1], mode) in (None, bool(tensor.number)))
        return modes

    def _flag(self, tensor: Output, training: bool) -> bool | None:
        """Returns the value of a condition in this mode, or None if it depends on the data."""
        node, is_negated = self._source_of_flag(tensor)
        if node.op.startswith("Placeholder") or node.op in VARIABLE_OPS:
            return training ^ is_negated ^ self._means_inference(node)
        constant = node.constant()
        return bool(constant.item()) ^ is_negated if constant is not None and constant.size == 1 else None

    def _source_of_flag(self, tensor: Output) -> tuple[NodeDef, bool]:
        node, is_negated = self._graph.maker(tensor), False
        for op in ("Squeeze", "LogicalNot", "Squeeze"):
            if node.op == op:
                node, is_negated = self._graph.maker(node.inputs[0]), is_negated or op == "LogicalNot"
        return node, is_negated

    def _has_its_training_on_false(self, flag: NodeDef) -> bool:
        """Whether a flag that is fed is an `is_test`, which shows by the branches that drop or take a batch's mean."""
        graph = self._graph
        sides = set()
        for switch in (node for node in graph.nodes.values() if node.op in SWITCHES):
            source, is_negated = self._source_of_flag(switch.inputs[1])
            for taker in graph.consumers[switch.name] if source is flag else ():
                drops = any(dropout(graph, each) for each in graph.consumers[taker.name])
                takes_a_mean = [graph.nodes[each.node].op for each in graph.ancestors(switch.inputs[0], 2)] == _MEAN
                if drops or takes_a_mean or is_a_training_norm(taker):
                    sides |= {bool(each.number) ^ is_negated for each in taker.inputs if each.node == switch.name}
        return sides == {False}

    def in_training(self, tensor: Output) -> Output:
        """Returns the tensor that this one passes on in training."""
        tensor = self._graph.origin(tensor)
        node = self._graph.nodes[tensor.node]
        live = [each for each in node.inputs if True in self.of(each)] if node.op in MERGES else []
        return self._graph.origin(live[0]) if len(live) == 1 else tensor

    def _number_in_training(self, tensor: Output) -> float | None:
        graph = self._graph
        merges = [each for each in graph.ancestors(tensor, most=8) if graph.nodes[each.node].op in MERGES]
        numbers = {each: constant_number(graph, self.in_training(each)) for each in merges}
        return constant_number(graph, tensor, {each: np.array(value) for each, value in numbers.items() if value})

    @functools.cached_property
    def moving_averages(self) -> dict[Output, MovingAverage]:
        """For each statistic of a batch, the variable that follows it, and that takes its place in inference."""
        graph = self._graph
        found = {}
        for node in graph.nodes.values():
            if node.op in ("AssignSub", "AssignSubVariableOp") and len(node.inputs) > 1:
                variable, product = graph.origin(node.inputs[0]), graph.maker(node.inputs[1])
                gap = graph.maker(product.inputs[0]) if product.op == "Mul" and product.inputs else product
                if gap.op == "Sub" and gap is not product and graph.origin(gap.inputs[0]) == variable:
                    share = self._number_in_training(product.inputs[1])
                    average = MovingAverage(variable, None if share is None else round(1 - share, 6))
                    found[self._statistic(gap.inputs[1])] = average
            elif node.op in ("Assign", "AssignVariableOp") and len(node.inputs) > 1:
                statistic = self.in_training(node.inputs[1])
                norm = graph.nodes[statistic.node]
                factor = norm.attributes.get("exponential_avg_factor")
                if isinstance(factor, float) and is_a_training_norm(norm):
                    found[statistic] = MovingAverage(graph.origin(node.inputs[0]), round(1 - factor, 6))
        return {each: average for each, average in found.items() if graph.nodes[each.node].op not in VARIABLE_OPS}

    def _statistic(self, tensor: Output) -> Output:
        """Returns what a moving average follows. Keras takes Bessel's correction out of a fused norm's by a factor."""
        statistic = self.in_training(tensor)
        node = self._graph.nodes[statistic.node]
        if node.op == "Mul" and is_a_training_norm(self._graph.nodes[(fused := self.in_training(node.inputs[0])).node]):
            return fused
        return statistic
