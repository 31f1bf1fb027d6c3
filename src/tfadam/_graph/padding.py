"""What a window's padding comes to on a given input."""

from tfadam._graph.graph import Node
from tfadam._graph.operations.windows import pads, spans_of
from tfadam._state import Shape


def padding_of(node: Node, input_shape: Shape, kernel_shape: Shape | None) -> list[tuple[int, int]] | None:
    """Returns what comes before and after each axis, or None unless the node is a convolution or a pooling."""
    if node.op in ("max_pool", "average_pool"):
        spans = node.attributes["window"]
    elif node.op in ("convolution", "depthwise_convolution") and kernel_shape:
        rates = node.attributes["dilation_rate"]
        spans = spans_of(kernel_shape[:-2], rates) if len(kernel_shape) == len(rates) + 2 else ()
    else:
        return None
    return pads(node.attributes["padding"], input_shape[1:-1], spans, node.attributes["strides"])
