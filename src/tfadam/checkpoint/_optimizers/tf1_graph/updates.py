"""Recognising Adam's updates in a graph: its own op, and the chains of ordinary ops that sparse gradients get."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tfadam.checkpoint._formats.tensorflow.graph_def import GraphDef, NodeDef, Output

# A pattern is an op and a pattern for each of its first inputs. A name stands for any tensor, and captures it.
_Pattern: TypeAlias = "str | tuple[_Pattern, ...]"
_SAME_OP = {
    "AddV2": "Add", "Div": "RealDiv", "GatherV2": "Gather", "ResourceGather": "Gather", "AssignVariableOp": "Assign",
    "AssignSubVariableOp": "AssignSub", "ResourceScatterAdd": "ScatterAdd", "ResourceScatterSub": "ScatterSub",
    "ResourceScatterUpdate": "ScatterUpdate", "ResourceApplyAdam": "ApplyAdam",
}  # fmt: skip

_DENSE = ("ApplyAdam", "_", "m", "v", "beta1_power", "_", "learning_rate", "beta1", "beta2", "epsilon", "gradient")
_STEP_SIZE = ("RealDiv", ("Mul", "learning_rate", ("Sqrt", ("Sub", "_", "_"))), ("Sub", "_", "beta1_power"))
_DENOMINATOR = ("Add", ("Sqrt", "_"), "epsilon")
_DENSE_DECAYS: list[tuple[_Pattern, int]] = [
    (("AssignSub", "variable", ("Mul", "share", "variable")), 1),
    (("AssignSub", "variable", ("Mul", "variable", "share")), 1),
]
_SPARSE_DECAYS: list[tuple[_Pattern, int]] = [
    (("ScatterAdd", "variable", "_", ("Mul", ("Neg", "share"), ("Gather", "variable"))), 1),
    (("ScatterAdd", "variable", "_", ("Mul", "share", ("Gather", "variable"))), -1),
]


class DecayShare(NamedTuple):
    share: Output
    sign: int  # -1 if the graph holds the negated share


class _SparseRule(NamedTuple):
    """The patterns of the ops that write a variable and its two moments."""

    weight: _Pattern
    m: _Pattern
    v: _Pattern
    lazy: bool = False
    nesterov: bool = False


_ADD_TO_M = ("ScatterAdd", "m", "_", ("Mul", "gradient", ("Sub", "_", "beta1")))
_ADD_TO_V = ("ScatterAdd", "v", "_", ("Mul", "_", ("Sub", "_", "beta2")))
_SPARSE_RULES = [
    _SparseRule(("AssignSub", "_", ("RealDiv", ("Mul", _STEP_SIZE, "_"), _DENOMINATOR)), _ADD_TO_M, _ADD_TO_V),
    _SparseRule(
        ("ScatterAdd", "_", "_", ("RealDiv", ("Mul", ("Neg", _STEP_SIZE), ("Add", "_", "_")), _DENOMINATOR)),
        _ADD_TO_M,
        _ADD_TO_V,
        nesterov=True,
    ),
    _SparseRule(
        ("ScatterSub", "_", "_", ("RealDiv", ("Mul", _STEP_SIZE, "_"), _DENOMINATOR)),
        ("ScatterUpdate", "m", "_", ("Add", "_", ("Mul", ("Sub", "_", "beta1"), "gradient"))),
        ("ScatterUpdate", "v", "_", ("Add", "_", ("Mul", ("Sub", "_", "beta2"), "_"))),
        lazy=True,
    ),
]


class AdamUpdate(NamedTuple):
    """One application of Adam to one variable, or to one part of it."""

    writer: NodeDef  # of the variable
    variable: NodeDef
    tensors: dict[str, Output]  # "m", "v", "beta1_power", "gradient", and each setting
    is_sparse: bool = False
    lazy: bool = False
    nesterov: bool = False


def adam_update(graph: GraphDef, writer: NodeDef, writers_in_its_scope: Sequence[NodeDef]) -> AdamUpdate | None:
    """Returns the update that `writer` completes, if it is Adam's."""
    if tensors := _captured(graph, writer, _DENSE):
        nesterov = bool(writer.attributes.get("use_nesterov"))
        return AdamUpdate(writer, graph.maker(writer.inputs[0]), tensors, nesterov=nesterov)
    for rule in _SPARSE_RULES:
        if tensors := _captured(graph, writer, rule.weight):
            # The first moment is written first, and the pattern of the second would also fit it.
            of_m = [found for each in writers_in_its_scope if (found := _captured(graph, each, rule.m))]
            of_v = [found for each in writers_in_its_scope if (found := _captured(graph, each, rule.v))]
            if of_m and len(of_v) == 2:
                variable = graph.maker(writer.inputs[0])
                return AdamUpdate(writer, variable, tensors | of_m[0] | of_v[1], True, rule.lazy, rule.nesterov)
    return None


def decay_in(graph: GraphDef, writer: NodeDef, update: AdamUpdate) -> DecayShare | None:
    """Returns the share by which `writer` shrinks the variable, if it is a part of the update, as in AdamW."""
    if writer.name.rpartition("/")[0] != update.writer.name.rpartition("/")[0] or "update_" not in writer.name:
        return None
    for pattern, sign in _SPARSE_DECAYS if update.is_sparse else _DENSE_DECAYS:
        if tensors := _captured(graph, writer, pattern):
            return DecayShare(tensors["share"], sign)
    return None


def _captured(graph: GraphDef, node: NodeDef, pattern: _Pattern) -> dict[str, Output] | None:
    op, operands = pattern[0], pattern[1:]
    if _SAME_OP.get(node.op, node.op) != op or len(node.inputs) < len(operands):
        return None
    tensors: dict[str, Output] = {}
    for operand, tensor in zip(operands, node.inputs):
        found = (
            {operand: graph.origin(tensor)}
            if isinstance(operand, str)
            else _captured(graph, graph.maker(tensor), operand)
        )
        if found is None:
            return None
        for name, each in found.items():
            if name != "_" and tensors.setdefault(name, each) != each:
                return None
    return tensors
