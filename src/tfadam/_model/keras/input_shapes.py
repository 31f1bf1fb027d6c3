"""The shape of a Sequential's input where the file leaves it out, as far as its first weights tell."""

from tfadam._model import ops
from tfadam._model.records import Graph, Node

_KEEP_THE_CHANNELS = (
    ops.Activation, ops.Rescaling, ops.Dropout, ops.GaussianNoise, ops.Augmentation, ops.Identity, ops.BatchNorm,
    ops.Pooling, ops.Resize,
)  # fmt: skip


def implied(graph: Graph) -> ops.Sizes | None:
    """Returns None if the weights add nothing to what is stated."""
    (node,) = graph.inputs
    stated = node.type.shape
    if stated is not None and stated[-1:] != (None,):
        return None
    while user := next((each for each in graph.in_training.consumers[node] if each.type.is_float), None):
        if not (isinstance(user.op, _KEEP_THE_CHANNELS) or _is_around_the_channels(user)):
            return _taken_by(user, stated)
        node = user
    return None


def _is_around_the_channels(node: Node) -> bool:
    op = node.op
    return isinstance(op, ops.Primitive) and op.name in ("pad", "crop") and not any(op.attributes["widths"][-1])


def _taken_by(node: Node, stated: ops.Sizes | None) -> ops.Sizes | None:
    op, weights = node.op, node.layer.weights
    if isinstance(op, ops.Convolution):
        groups = node.layer.settings.get("groups")
        rank, width = len(op.strides) + 2, weights["kernel"].shape[-2] * (groups if isinstance(groups, int) else 1)
    elif isinstance(op, ops.Recurrent):
        rank, width = 3, weights["kernel"].shape[0]
    elif stated and isinstance(op, ops.Dense):
        rank, width = len(stated), weights["kernel"].shape[0]
    elif stated and op == ops.Normalization(axes=(-1,)):
        rank, width = len(stated), weights["moving_mean"].shape[-1]
    else:
        return None
    return (*ops.TensorType(stated).sizes(rank)[:-1], width)
