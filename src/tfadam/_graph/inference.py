"""What makes a TensorFlow 1 training graph compute as in inference: its flags, dropout, and the statistics of norms."""

from typing import NamedTuple

from tfadam.checkpoint._for_resuming import VARIABLE_OPS, GraphDef, NodeDef, Output, constant_number


def flag(graph: GraphDef, tensor: Output) -> bool | None:
    """Returns the value of a condition in inference, or None if it depends on the data. A flag that is fed is False."""
    node = graph.maker(tensor)
    if node.op in ("Squeeze", "LogicalNot") and graph.maker(node.inputs[0]).op != node.op:
        inner = flag(graph, node.inputs[0])
        return inner if inner is None or node.op == "Squeeze" else not inner
    if node.op.startswith("Placeholder") or node.op in VARIABLE_OPS:
        return False
    constant = node.constant()
    return bool(constant.item()) if constant is not None and constant.size == 1 else None


class Dropout(NamedTuple):
    x: Output
    rate: float | None  # None if it is fed


def dropout(graph: GraphDef, node: NodeDef) -> Dropout | None:
    """Recognises the last op of `tf.nn.dropout`, which keeps some of a tensor that was scaled up."""
    if node.op not in ("Mul", "SelectV2", "Select") or len(node.inputs) < 2:
        return None
    scaled, kept = map(graph.maker, node.inputs[:2] if node.op == "Mul" else node.inputs[1::-1])
    if kept.op not in ("Floor", "GreaterEqual") or scaled.op not in ("Mul", "RealDiv", "Div"):
        return None
    if not any(graph.nodes[each.node].op == "RandomUniform" for each in graph.ancestors(Output(kept.name), most=16)):
        return None
    factor = constant_number(graph, scaled.inputs[1])
    if not factor:
        return Dropout(scaled.inputs[0], None)
    return Dropout(scaled.inputs[0], round(1 - (1 / factor if scaled.op == "Mul" else factor), 6))


class MovingAverage(NamedTuple):
    variable: Output
    momentum: float | None


def moving_averages(graph: GraphDef) -> dict[Output, MovingAverage]:
    """Returns, for each statistic of a batch, the variable that follows it, which takes its place in inference."""
    found = {}
    for node in graph.nodes.values():
        if node.op in ("AssignSub", "AssignSubVariableOp") and len(node.inputs) > 1:
            variable, product = graph.origin(node.inputs[0]), graph.maker(node.inputs[1])
            gap = graph.maker(product.inputs[0]) if product.op == "Mul" and product.inputs else product
            if gap.op == "Sub" and gap is not product and graph.origin(gap.inputs[0]) == variable:
                share = constant_number(graph, product.inputs[1])
                average = MovingAverage(variable, None if share is None else round(1 - share, 6))
                found[_statistic(graph, gap.inputs[1])] = average
        elif node.op in ("Assign", "AssignVariableOp") and len(node.inputs) > 1:
            statistic = graph.origin(node.inputs[1])
            norm = graph.nodes[statistic.node]
            if norm.op.startswith("FusedBatchNorm") and isinstance(
                factor := norm.attributes.get("exponential_avg_factor"), float
            ):
                found[statistic] = MovingAverage(graph.origin(node.inputs[0]), round(1 - factor, 6))
    return {statistic: each for statistic, each in found.items() if graph.nodes[statistic.node].op not in VARIABLE_OPS}


def _statistic(graph: GraphDef, tensor: Output) -> Output:
    """Returns the statistic that a moving average follows.

    Keras removes Bessel's correction from a fused norm's variance by a factor.
    """
    node = graph.maker(tensor)
    if node.op == "Mul" and graph.maker(node.inputs[0]).op.startswith("FusedBatchNorm"):
        return graph.origin(node.inputs[0])
    return graph.origin(tensor)
