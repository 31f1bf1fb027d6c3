"""TensorFlow's ops as nodes. An op that needs no translation is named above its function, by `@tensorflow_op`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tfadam._graph.graph import Node
from tfadam._graph.operations import registry

# These only state dtypes, counts, or how to compute.
_WITHOUT_EFFECT = frozenset({
    "T", "U", "N", "Tidx", "Tshape", "Tperm", "Tindices", "Tparams", "Taxis", "Tdim", "Tpaddings", "Tmultiples", "Tlen",
    "Tblock_shape", "Tcrops", "TI", "Index", "SrcT", "out_type", "index_type", "dtype", "num", "validate_indices",
    "use_cudnn_on_gpu", "Truncate", "incompatible_shape_error", "grad_a", "grad_b", "grad_x", "grad_y", "Ta", "Tb",
    "Tout", "exponential_avg_factor", "is_training",
})  # fmt: skip


class Translation(NamedTuple):
    """How one of TensorFlow's ops becomes one of ours."""

    op: str
    inputs: Sequence[str] = ()  # the keyword for each input; without one, it goes by position
    attributes: Mapping[str, str] = {}  # our name for each of its own
    fixed: Mapping[str, object] = {}
    has_several_outputs: bool = False


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _declared(function: Callable[..., object]) -> Translation:
    """Returns the translation that `@tensorflow_op` implies."""
    attributes = inspect.getfullargspec(function).kwonlyargs
    return Translation(registry.name_of(function), attributes=_same(*attributes))


_ELEMENTWISE = {
    "Add": "add", "AddV2": "add", "AddN": "add", "Sub": "subtract", "Mul": "multiply", "RealDiv": "divide",
    "Div": "divide", "DivNoNan": "divide_no_nan", "FloorDiv": "floor_divide", "FloorMod": "mod", "Pow": "power",
    "Neg": "negative", "Abs": "abs", "Square": "square", "Sqrt": "sqrt", "Rsqrt": "rsqrt", "Exp": "exp", "Log": "log",
    "Log1p": "log1p", "Reciprocal": "reciprocal", "Floor": "floor", "Sign": "sign", "Sin": "sin", "Cos": "cos",
    "Tanh": "tanh", "Maximum": "maximum", "Minimum": "minimum", "SquaredDifference": "squared_difference",
    "ClipByValue": "clip", "Equal": "equal", "NotEqual": "not_equal", "Less": "less", "LessEqual": "less_equal",
    "Greater": "greater", "GreaterEqual": "greater_equal", "LogicalAnd": "logical_and", "LogicalOr": "logical_or",
    "LogicalNot": "logical_not", "SelectV2": "where", "ZerosLike": "zeros_like", "OnesLike": "ones_like",
}  # fmt: skip
_RESIZE = _same("align_corners", "half_pixel_centers")
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "Any", "All")
_ADJOINTS = {"adj_x": "transpose_a", "adj_y": "transpose_b"}
TRANSLATIONS = {
    **{theirs: _declared(function) for theirs, function in registry.FUNCTION_OF_TENSORFLOW_OP.items()},
    **{theirs: Translation(ours) for theirs, ours in _ELEMENTWISE.items()},
    **{name: Translation(name.lower(), attributes={"keep_dims": "keepdims"}) for name in _REDUCTIONS},
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2"), Translation("matmul", attributes=_ADJOINTS)),
    **dict.fromkeys(("Gather", "GatherV2", "ResourceGather"), Translation("embedding", ["embeddings", "", "axis"])),
    "LeakyRelu": Translation("leaky_relu", attributes={"alpha": "negative_slope"}),
    "Cast": Translation("cast", attributes={"DstT": "dtype"}),
    "Squeeze": Translation("squeeze", attributes={"squeeze_dims": "axis"}),
    "Unpack": Translation("unstack", attributes=_same("axis"), has_several_outputs=True),
    "Concat": Translation("concatenate", ["axis"]),
    "Split": Translation("split", ["axis"], {"num_split": "count"}, has_several_outputs=True),
    "SplitV": Translation("split", ["", "sizes", "axis"], {"num_split": "count"}, has_several_outputs=True),
    "BroadcastTo": Translation("fill", ["value"]),
    "ResizeNearestNeighbor": Translation("resize", ["", "size"], _RESIZE, {"method": "nearest"}),
    "ResizeBilinear": Translation("resize", ["", "size"], _RESIZE, {"method": "bilinear"}),
}  # fmt: skip


def build(name: str, op: str, inputs: list[Node], stored: Mapping[str, object]) -> Node | None:
    """Returns None if the op, or one of its attributes, is not known."""
    attributes = {key: value for key, value in stored.items() if key not in _WITHOUT_EFFECT and not key.startswith("_")}
    if op == "ConcatV2":
        node = Node.of(name, "concatenate", *inputs[:-1], axis=inputs[-1])
    elif op in TRANSLATIONS:
        translation = TRANSLATIONS[op]
        keywords = [*translation.inputs, *[""] * len(inputs)]
        named = {keyword: each for keyword, each in zip(keywords, inputs) if keyword}
        own = {ours: attributes.pop(theirs, None) for theirs, ours in translation.attributes.items()}
        node = Node.of(
            name,
            translation.op,
            *(each for keyword, each in zip(keywords, inputs) if not keyword),
            **named,
            **own,
            **translation.fixed,
        )
    elif op in _OF_IMAGES:
        node = _of_images(name, _OF_IMAGES[op], inputs, attributes)
    else:
        return None
    return None if any(attributes.values()) else node


class _ImageOp(NamedTuple):
    """What an op with a `data_format` has in common with the others."""

    name: str
    x: Node  # with the channels last
    others: list[Node]
    attributes: dict[str, Any]
    is_channels_first: bool

    def spatial(self, attribute: str, otherwise: str = "") -> tuple[int, ...]:
        """Takes an attribute that has a number for every axis, and returns those for space."""
        values = self.attributes.pop(attribute, None) or (1,) * len(self.attributes[otherwise])
        return values[2:] if self.is_channels_first else values[1:-1]

    def window(self) -> dict[str, object]:
        explicit = self.attributes.pop("explicit_paddings", ())
        pairs = list(zip(explicit[0::2], explicit[1::2]))
        padding = self.attributes.pop("padding")
        if padding == "EXPLICIT":
            padding = pairs[2:] if self.is_channels_first else pairs[1:-1]
        return {"padding": padding, "strides": self.spatial("strides")}


def _of_images(name: str, builder: Callable[[_ImageOp], Node], inputs: list[Node], attributes: dict[str, Any]) -> Node:
    is_channels_first = str(attributes.pop("data_format", "")).startswith("NC")
    x, *others = inputs[::-1] if builder is _transposed_convolution else inputs
    if not is_channels_first:
        return builder(_ImageOp(name, x, others, attributes, is_channels_first))
    x = Node.of(name, "move_axis", x, source=1, destination=-1)
    y = builder(_ImageOp(name, x, others, attributes, is_channels_first))
    return Node.of(name, "move_axis", y, source=-1, destination=1)


def _convolution(op: str) -> Callable[[_ImageOp], Node]:
    def builder(image: _ImageOp) -> Node:
        rates = image.spatial("dilations", otherwise="strides")
        return Node.of(image.name, op, image.x, kernel=image.others[0], dilation_rate=rates, **image.window())

    return builder


def _transposed_convolution(image: _ImageOp) -> Node:
    kernel, shape = image.others
    rates = image.spatial("dilations", otherwise="strides")
    if image.is_channels_first:
        shape = Node.of(image.name, "subscript", shape, index=[[0, *range(2, len(rates) + 2), 1]])
    return Node.of(
        image.name,
        "transposed_convolution",
        image.x,
        kernel=kernel,
        output_shape=shape,
        dilation_rate=rates,
        **image.window(),
    )


def _pooling(op: str) -> Callable[[_ImageOp], Node]:
    return lambda image: Node.of(image.name, op, image.x, window=image.spatial("ksize"), **image.window())


def _batch_norm(image: _ImageOp) -> Node:
    weights = dict(zip(("gamma", "beta", "moving_mean", "moving_variance"), image.others))
    op = "batch_norm" if "moving_mean" in weights else "norm_of_this_batch"
    return Node.of(image.name, op, image.x, epsilon=image.attributes.pop("epsilon", 1e-4), **weights)


def _by_blocks(op: str) -> Callable[[_ImageOp], Node]:
    return lambda image: Node.of(image.name, op, image.x, block_size=image.attributes.pop("block_size"))


_OF_IMAGES: dict[str, Callable[[_ImageOp], Node]] = {
    **dict.fromkeys(("Conv2D", "Conv3D"), _convolution("convolution")),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), _transposed_convolution),
    **dict.fromkeys(("MaxPool", "MaxPool3D"), _pooling("max_pool")),
    **dict.fromkeys(("AvgPool", "AvgPool3D"), _pooling("average_pool")),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_norm),
    "DepthwiseConv2dNative": _convolution("depthwise_convolution"),
    "BiasAdd": lambda image: Node.of(image.name, "add", image.x, *image.others),
    "DepthToSpace": _by_blocks("depth_to_space"),
    "SpaceToDepth": _by_blocks("space_to_depth"),
}
