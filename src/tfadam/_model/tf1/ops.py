"""TensorFlow's ops as nodes. A primitive that needs no translation names its ops itself, by `@tensorflow_op`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfadam._model import ops
from tfadam._model.ops import primitive
from tfadam._model.ops.shapes import index_of_a_strided_slice
from tfadam._model.ops.windows import Padding
from tfadam._model.records import Layer, Node
from tfadam.checkpoint._for_resuming import NodeDef

# These only state dtypes, counts, or how to compute; or the reader of the graph uses them.
_WITHOUT_EFFECT = frozenset({
    "T", "U", "N", "Tidx", "Tshape", "Tperm", "Tindices", "Tparams", "Taxis", "Tdim", "Tpaddings", "Tmultiples", "Tlen",
    "Tblock_shape", "Tcrops", "TI", "Index", "SrcT", "out_type", "index_type", "dtype", "num", "validate_indices",
    "use_cudnn_on_gpu", "Truncate", "incompatible_shape_error", "grad_a", "grad_b", "grad_x", "grad_y", "Ta", "Tb",
    "Tout", "exponential_avg_factor", "is_training",
})  # fmt: skip
WITH_SEVERAL_OUTPUTS = ("Unpack", "Split", "SplitV")


class Translation(NamedTuple):
    """How one of TensorFlow's ops becomes a primitive."""

    function: str
    inputs: Sequence[str] = ()  # the keyword for each input; without one, it goes by position
    attributes: Mapping[str, str] = {}  # our name for each of its own


def _declared(function: Callable[..., object]) -> Translation:
    """Returns the translation that `@tensorflow_op` implies."""
    attributes = inspect.getfullargspec(function).kwonlyargs
    return Translation(primitive.name_of(function), attributes={name: name for name in attributes})


_ELEMENTWISE = {
    "Add": "add", "AddV2": "add", "AddN": "add", "Sub": "subtract", "Mul": "multiply", "RealDiv": "divide",
    "Div": "divide", "DivNoNan": "divide_no_nan", "FloorDiv": "floor_divide", "FloorMod": "mod", "Pow": "power",
    "Neg": "negative", "Abs": "abs", "Square": "square", "Sqrt": "sqrt", "Rsqrt": "rsqrt", "Exp": "exp", "Log": "log",
    "Log1p": "log1p", "Reciprocal": "reciprocal", "Floor": "floor", "Sign": "sign", "Sin": "sin", "Cos": "cos",
    "Erf": "erf", "Erfc": "erfc", "Maximum": "maximum", "Minimum": "minimum", "SquaredDifference": "squared_difference",
    "ClipByValue": "clip", "Equal": "equal", "NotEqual": "not_equal", "Less": "less", "LessEqual": "less_equal",
    "Greater": "greater", "GreaterEqual": "greater_equal", "LogicalAnd": "logical_and", "LogicalOr": "logical_or",
    "LogicalNot": "logical_not", "SelectV2": "where", "ZerosLike": "zeros_like", "OnesLike": "ones_like",
}  # fmt: skip
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "Any", "All")
_ADJOINTS = {"adj_x": "transpose_a", "adj_y": "transpose_b"}
_PRIMITIVES = {
    **{theirs: _declared(function) for theirs, function in primitive.FUNCTION_OF_TENSORFLOW_OP.items()},
    **{theirs: Translation(ours) for theirs, ours in _ELEMENTWISE.items()},
    **{name: Translation(name.lower(), attributes={"keep_dims": "keepdims"}) for name in _REDUCTIONS},
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2"), Translation("matmul", attributes=_ADJOINTS)),
    "Cast": Translation("cast", attributes={"DstT": "dtype"}),
    "Squeeze": Translation("squeeze", attributes={"squeeze_dims": "axis"}),
    "Unpack": Translation("unstack", attributes={"axis": "axis"}),
    "Concat": Translation("concatenate", ["axis"]),
    "Split": Translation("split", ["axis"], {"num_split": "count"}),
    "SplitV": Translation("split", ["", "sizes", "axis"], {"num_split": "count"}),
    "StridedSlice": _declared(index_of_a_strided_slice)._replace(function="strided_slice"),
    "BroadcastTo": Translation("fill", ["value"]),
}
_ACTIVATIONS = {
    **{name: ops.Activation(name.lower()) for name in ("Relu", "Elu", "Selu", "Tanh", "Sigmoid")},
    **{name: ops.Activation(name.lower()) for name in ("Softplus", "Softsign", "Softmax")},
    "Relu6": ops.Activation("relu", max_value=6.0),
    "LogSoftmax": ops.Activation("log_softmax"),
}


def node_of(stored: NodeDef, op: ops.Op, *inputs: Node, **named: Node) -> Node:
    return Node(Layer((stored.name,), op, kind=stored.op), inputs, named, call=(0,))


@dataclass
class _Use:
    """One op in a graph. Whatever reads an attribute takes it out."""

    stored: NodeDef
    attributes: dict[str, Any]
    momentum: float | None  # of a norm's moving statistics
    is_channels_first: bool = False

    def apply(self, op: ops.Op, *inputs: Node, **named: Node) -> Node:
        return node_of(self.stored, op, *inputs, **named)

    def spatial(self, attribute: str, count: int = 0) -> tuple[int, ...]:
        """Takes an attribute that has a number for every axis, and returns those for space."""
        values = self.attributes.pop(attribute, None) or (1,) * (count + 2)
        return values[2:] if self.is_channels_first else values[1:-1]

    def padding(self) -> Padding:
        explicit = self.attributes.pop("explicit_paddings", ())
        pairs = tuple(zip(explicit[0::2], explicit[1::2]))
        padding = self.attributes.pop("padding").lower()
        if padding != "explicit":
            return padding
        return pairs[2:] if self.is_channels_first else pairs[1:-1]


def build(stored: NodeDef, inputs: list[Node], momentum: float | None = None) -> Node:
    """Returns an opaque node if the op, or one of its attributes, is not known."""
    attributes = {
        name: value for name, value in stored.attributes.items() if name not in _WITHOUT_EFFECT and name[:1] != "_"
    }
    use = _Use(stored, attributes, momentum)
    node = _of_images(use, inputs) if stored.op in _OF_IMAGES else _of_any_shape(use, inputs)
    if node is None:
        return use.apply(ops.Opaque(f"its op {stored.op} is unknown"), *inputs)
    if unread := [name for name, value in attributes.items() if value]:
        return use.apply(ops.Opaque(f"it has {unread[0]}={attributes[unread[0]]!r:.40}"), *inputs)
    return node


def _of_any_shape(use: _Use, inputs: list[Node]) -> Node | None:
    name = use.stored.op
    if name in _ACTIVATIONS:
        return use.apply(_ACTIVATIONS[name], *inputs)
    if name == "LeakyRelu":
        return use.apply(ops.Activation("leaky_relu", slope=round(use.attributes.pop("alpha", 0.2), 7)), *inputs)
    if name == "ConcatV2":
        return use.apply(ops.Primitive("concatenate"), *inputs[:-1], axis=inputs[-1])
    if name in ("Gather", "GatherV2", "ResourceGather"):
        table, ids, *axis = inputs
        return use.apply(ops.Embedding(), ids, embeddings=table, **({"axis": axis[0]} if axis else {}))
    if name in ("ResizeNearestNeighbor", "ResizeBilinear"):
        options = {each: bool(use.attributes.pop(each, False)) for each in ("align_corners", "half_pixel_centers")}
        method = "bilinear" if name == "ResizeBilinear" else "nearest"
        return use.apply(ops.Resize(method, (), (), **options), inputs[0], size=inputs[1])
    if name not in _PRIMITIVES:
        return None
    translation = _PRIMITIVES[name]
    keywords = [*translation.inputs, *[""] * len(inputs)]
    given = {ours: use.attributes.pop(theirs, None) for theirs, ours in translation.attributes.items()}
    op = ops.Primitive(translation.function, {name: value for name, value in given.items() if value is not None})
    named = {keyword: each for keyword, each in zip(keywords, inputs) if keyword}
    return use.apply(op, *(each for keyword, each in zip(keywords, inputs) if not keyword), **named)


def _of_images(use: _Use, inputs: list[Node]) -> Node:
    builder = _OF_IMAGES[use.stored.op]
    use.is_channels_first = str(use.attributes.pop("data_format", "")).startswith("NC")
    x, *others = inputs[::-1] if builder is _transposed_convolution else inputs
    if not use.is_channels_first:
        return builder(use, x, *others)
    y = builder(use, use.apply(ops.Primitive("move_axis", {"source": 1, "destination": -1}), x), *others)
    return use.apply(ops.Primitive("move_axis", {"source": -1, "destination": 1}), y)


def _convolution(use: _Use, x: Node, kernel: Node) -> Node:
    strides, is_depthwise = use.spatial("strides"), use.stored.op.startswith("Depthwise")
    op = ops.Convolution(strides, use.padding(), use.spatial("dilations", len(strides)), is_depthwise)
    return use.apply(op, x, kernel=kernel)


def _transposed_convolution(use: _Use, x: Node, kernel: Node, shape: Node) -> Node:
    strides = use.spatial("strides")
    if use.is_channels_first:
        shape = use.apply(ops.Primitive("subscript", {"index": [[0, *range(2, len(strides) + 2), 1]]}), shape)
    op = ops.TransposedConvolution(strides, use.padding(), use.spatial("dilations", len(strides)))
    return use.apply(op, x, kernel=kernel, output_shape=shape)


def _pooling(use: _Use, x: Node) -> Node:
    kind = "max" if use.stored.op.startswith("Max") else "average"
    return use.apply(ops.Pooling(kind, use.spatial("ksize"), use.spatial("strides"), use.padding()), x)


def _batch_norm(use: _Use, x: Node, *weights: Node) -> Node:
    op = ops.BatchNorm(float(f"{use.attributes.pop('epsilon', 1e-4):.7g}"), use.momentum)
    node = use.apply(op, x, **dict(zip(("gamma", "beta", "moving_mean", "moving_variance"), weights)))
    node.training = None if use.stored.attributes.get("is_training", True) else False
    return node


def _bias_add(use: _Use, x: Node, bias: Node) -> Node:
    return use.apply(ops.Primitive("add"), x, bias)


def _by_blocks(use: _Use, x: Node) -> Node:
    function = "depth_to_space" if use.stored.op == "DepthToSpace" else "space_to_depth"
    return use.apply(ops.Primitive(function, {"block_size": use.attributes.pop("block_size")}), x)


_OF_IMAGES: dict[str, Callable[..., Node]] = {
    "Conv2D": _convolution, "Conv3D": _convolution, "DepthwiseConv2dNative": _convolution,
    "Conv2DBackpropInput": _transposed_convolution, "Conv3DBackpropInputV2": _transposed_convolution,
    "MaxPool": _pooling, "MaxPool3D": _pooling, "AvgPool": _pooling, "AvgPool3D": _pooling,
    "FusedBatchNorm": _batch_norm, "FusedBatchNormV2": _batch_norm, "FusedBatchNormV3": _batch_norm,
    "DepthToSpace": _by_blocks, "SpaceToDepth": _by_blocks, "BiasAdd": _bias_add,
}  # fmt: skip
