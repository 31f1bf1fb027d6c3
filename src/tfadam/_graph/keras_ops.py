"""The bare operations in a Keras model, such as `x + y`: Keras 3's ops, and Keras 2's TFOpLambda."""

from typing import Any

from tfadam._graph.keras_call import LayerCall, MaskedNode, NotKnownError, tensors_in
from tfadam._support import json_values

# The op of each name, and the keywords that it may take, in the order of their positions.
_OPERANDS = ("x", "x1", "features", "logits", "input", "input_tensor", "tensor", "a", "y", "x2", "b")
_ELEMENTWISE = {
    **{name: name for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "negative", "square")},
    **{name: name for name in ("sqrt", "exp", "log", "abs", "tanh", "sigmoid", "relu", "relu6", "elu", "selu", "silu")},
    **{name: name for name in ("softplus", "power", "equal", "matmul", "identity")},
    "truediv": "divide", "truedivide": "divide", "pow": "power", "absolute": "abs", "swish": "silu",
    "notequal": "not_equal", "logicaland": "logical_and", "logicalor": "logical_or", "stopgradient": "identity",
}  # fmt: skip
# For the others: the op, and its attributes under the names that either library gives them.
_WITH_ATTRIBUTES: dict[str, tuple[str, dict[str, str]]] = {
    **{
        prefix + name: (name, {"axis": "axis", "keepdims": "keepdims"})
        for name in ("sum", "mean", "max", "min", "any", "all")
        for prefix in ("", "reduce")
    },
    "softmax": ("softmax", {"axis": "axis"}),
    "logsoftmax": ("log_softmax", {"axis": "axis"}),
    "leakyrelu": ("leaky_relu", {"negative_slope": "negative_slope", "alpha": "negative_slope"}),
    "gelu": ("gelu", {"approximate": "approximate"}),
    "expanddims": ("expand_dims", {"axis": "axis"}),
    "squeeze": ("squeeze", {"axis": "axis"}),
    "reshape": ("reshape", {"shape": "shape", "newshape": "shape"}),
    "transpose": ("transpose", {"perm": "axes", "axes": "axes"}),
    "concat": ("concatenate", {"axis": "axis"}),
    "concatenate": ("concatenate", {"axis": "axis"}),
    "cast": ("cast", {"dtype": "dtype"}),
    "depthtospace": ("depth_to_space", {"block_size": "block_size"}),
}


def build(function: str, call: LayerCall) -> list[MaskedNode]:
    """Returns the output of a bare operation.

    `function` is a class of Keras 3, such as "TrueDivide", or a path in TensorFlow, such as "math.reduce_mean".
    """
    name = function.rpartition(".")[2].replace("_", "").lower()
    arguments = [*call.arguments, *(value for keyword in _OPERANDS if (value := call.keyword(keyword)) is not None)]
    if name == "getitem":
        x, *index = arguments
        index += [
            value for keyword in ("slice_spec", "key") if (value := call.keyword(keyword) or call.setting(keyword))
        ]
        y = call.node("subscript", x.node, index=[_index(each) for each in _as_tuple(*index)])
    elif name in _ELEMENTWISE:
        y = call.node(_ELEMENTWISE[name], *map(call.constant, arguments))
    elif name in _WITH_ATTRIBUTES and len(arguments) == 1:
        op, spellings = _WITH_ATTRIBUTES[name]
        given = {theirs: call.keyword(theirs) for theirs in spellings}
        values = {theirs: call.setting(theirs) if value is None else value for theirs, value in given.items()}
        if tensors_in(values) or call.keyword("data_format") not in (None, "NHWC"):
            raise NotKnownError
        attributes = {spellings[theirs]: value for theirs, value in values.items() if value is not None}
        y = call.node(op, *(tensor.node for tensor in tensors_in(arguments)), **attributes)
    else:
        raise NotKnownError
    call.check_all_was_read()
    return [MaskedNode(y)]


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (list, tuple)) else (value,)


def _index(serialized: object) -> object:
    if serialized is None or isinstance(serialized, int):
        return serialized
    outer = json_values.as_object(serialized)
    if outer.get("class_name") == "__ellipsis__":
        return ...
    bounds = json_values.as_object(outer.get("config", outer))
    if bounds.keys() != {"start", "stop", "step"} or tensors_in(bounds):
        raise NotKnownError
    return slice(bounds["start"], bounds["stop"], bounds["step"])
