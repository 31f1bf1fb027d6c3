"""The bare operations in a Keras model, such as `x + y`: Keras 3's ops, and the layers that Keras 2 puts around one."""

import base64
from typing import Any

from tfadam._model import ops
from tfadam._model.keras import objects
from tfadam._model.keras.call import LayerCall, MaskedTensor, NotKnownError, tensors_in
from tfadam._model.ops import shapes
from tfadam._model.ops.primitive import ELEMENTWISE
from tfadam._model.records import Node
from tfadam._support import json_values

_WRAPPERS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer", "InstanceMethod")
# The keywords under which operands may come, in the order of their positions.
_OPERANDS = (
    "condition", "x", "x1", "features", "logits", "input", "input_tensor", "tensor", "values", "t", "a", "y", "x2", "b",
    "value", "bias",
)  # fmt: skip
# Names are in lower case here, and without underscores.
_WITHOUT_ATTRIBUTES = {
    **{name.replace("_", ""): name for name in (*ELEMENTWISE, "matmul") if name not in ("cast", "clip", "tanh")},
    "addv2": "add", "sub": "subtract", "mul": "multiply", "realdiv": "divide", "truediv": "divide", "neg": "negative",
    "truedivide": "divide", "pow": "power", "absolute": "abs", "eq": "equal", "ne": "not_equal",
}  # fmt: skip
# Each primitive with its attributes, under the names that either library gives them.
_WITH_ATTRIBUTES: dict[str, tuple[str, dict[str, str]]] = {
    **{
        prefix + name: (name, {"axis": "axis", "keepdims": "keepdims"})
        for name in ("sum", "mean", "max", "min", "any", "all")
        for prefix in ("", "reduce")
    },
    "expanddims": ("expand_dims", {"axis": "axis"}),
    "squeeze": ("squeeze", {"axis": "axis"}),
    "reshape": ("reshape", {"shape": "shape", "newshape": "shape"}),
    "transpose": ("transpose", {"perm": "axes", "axes": "axes"}),
    "concat": ("concatenate", {"axis": "axis"}),
    "concatenate": ("concatenate", {"axis": "axis"}),
    "stack": ("stack", {"axis": "axis"}),
    "pad": ("pad", {"paddings": "widths"}),
    "cast": ("cast", {"dtype": "dtype"}),
    "broadcastto": ("broadcast_to", {"shape": "shape"}),
    "depthtospace": ("depth_to_space", {"block_size": "block_size"}),
    "matmul": ("matmul", {"transpose_a": "transpose_a", "transpose_b": "transpose_b"}),
}
# Of the ops that TensorFlow 2.0 to 2.3 stored: what the last operand is, and what the attributes are.
_LAST_OPERANDS = {
    **dict.fromkeys(("Sum", "Mean", "Max", "Min", "ExpandDims", "ConcatV2"), "axis"),
    "Reshape": "shape", "Transpose": "perm", "Pad": "paddings",
}  # fmt: skip
_FLOATS = {"DT_HALF": "float16", "DT_FLOAT": "float32", "DT_DOUBLE": "float64"}
_KEYWORDS = {"keep_dims": "keepdims", "squeeze_dims": "axis", "DstT": "dtype"}
_WITHOUT_EFFECT = {"T", "Tidx", "Tdim", "Tperm", "Tshape", "Tpaddings", "SrcT", "N", "_cloned"}
_ACTIVATIONS = {"logsoftmax": "log_softmax", "leakyrelu": "leaky_relu", "hardsigmoid": "hard_sigmoid"}


def is_one(call: LayerCall) -> bool:
    layer = call.layer
    if not layer.is_keras_own:
        return False
    # Keras 3 writes an .h5 without modules. There, an op has neither a dtype policy nor a rate.
    is_without_a_module = call.dialect.is_keras_3 and layer.module == "keras"
    is_no_layer = is_without_a_module and not {"trainable", "rate"} & layer.config.keys()
    return layer.class_name in _WRAPPERS or ".ops" in layer.module or is_no_layer


def build(call: LayerCall) -> list[MaskedTensor]:
    operands = [*call.arguments, *(value for keyword in _OPERANDS if (value := call.keyword(keyword)) is not None)]
    if call.layer.class_name == "TensorFlowOpLayer":
        function, operands = _of_a_node_def(call)
    elif call.layer.class_name in _WRAPPERS:  # a path in TensorFlow, such as "math.reduce_mean"
        function = call.setting("function")
    else:
        function = call.layer.class_name
    y = _node(call, function.rpartition(".")[2].replace("_", "").lower(), operands)
    call.check_all_was_read()
    return [MaskedTensor(y)]


def _of_a_node_def(call: LayerCall) -> tuple[str, list[Any]]:
    """Returns the op that TensorFlow 2.0 to 2.3 stored, and its operands. All else becomes keywords of the call."""
    node_def = json_values.as_object(call.unshown_setting("node_def"))
    op = call.shown["op"] = node_def["op"]
    operands: list[Any] = call.tensors
    constants = json_values.as_object(call.unshown_setting("constants"))
    for position in sorted(constants, key=int):
        operands.insert(int(position), constants[position])
    attributes = {name: _attribute(value) for name, value in json_values.as_object(node_def.get("attr")).items()}
    if op == "StridedSlice":
        x, *bounds = operands
        masks = {name: value for name, value in attributes.items() if name.endswith("_mask")}
        return "subscript", [x, *shapes.index_of_a_strided_slice(*bounds, **masks)]
    if op in _LAST_OPERANDS:
        call.unread_keywords[_LAST_OPERANDS[op]] = operands.pop()
    for name in attributes.keys() - _WITHOUT_EFFECT:
        call.unread_keywords[_KEYWORDS.get(name, name)] = attributes[name]
    return op.removesuffix("V2"), operands


def _attribute(serialized: object) -> Any:
    """Returns the value of a protocol buffer that is spelled in JSON."""
    ((kind, value),) = json_values.as_object(serialized).items()
    if kind == "list":
        return tuple(map(int, value.get("i", ()))) or None
    if kind == "type":
        return _FLOATS.get(value, value.removeprefix("DT_").lower())
    return int(value) if kind == "i" else base64.b64decode(value).decode() if kind == "s" else value


def _given(call: LayerCall, name: str, default: Any = None) -> Any:
    """Returns an argument, which Keras 2 keeps with the call, and Keras 3 in the configuration."""
    value = call.keyword(name)
    if tensors_in(value):
        raise NotKnownError(f"its {name} is a tensor")
    return call.setting(name, default) if value is None else value


def _node(call: LayerCall, name: str, operands: list[Any]) -> Node:
    if name == "getitem":
        x, *index = operands
        index += [value for keyword in ("slice_spec", "key") if (value := _given(call, keyword)) is not None]
        (key,) = index
        return call.primitive("subscript", x.node, index=tuple(map(_index, key if isinstance(key, tuple) else [key])))
    if name == "subscript":
        x, *index = operands
        return call.primitive("subscript", x.node, index=tuple(index))
    if name == "biasadd" and call.keyword("data_format") in (None, "NHWC"):
        return call.primitive("add", *map(call.constant, operands))
    if name == "l2normalize" and (axis := _given(call, "axis")) is not None:
        return call.primitive("unit_norm", call.x, axis=axis)
    if name in ("identity", "stopgradient"):
        return call.apply(ops.Identity() if name == "identity" else ops.StopGradient(), *map(call.constant, operands))
    if name in ("clip", "clipbyvalue"):
        limits = [_given(call, each) for each in ("x_min", "x_max", "clip_value_min", "clip_value_max")]
        return call.primitive("clip", *map(call.constant, [*operands, *(each for each in limits if each is not None)]))
    if name in _WITH_ATTRIBUTES:
        function, spellings = _WITH_ATTRIBUTES[name]
        if call.keyword("data_format") not in (None, "NHWC") or not all(map(tensors_in, operands)):
            raise NotKnownError("it takes an argument that we do not read")
        attributes = {ours: value for theirs, ours in spellings.items() if (value := _given(call, theirs)) is not None}
        return call.primitive(function, *(each.node for each in tensors_in(operands)), **attributes)
    if name in _WITHOUT_ATTRIBUTES:
        y = call.primitive(_WITHOUT_ATTRIBUTES[name], *map(call.constant, operands))
        dtype = _given(call, "dtype") if name.endswith("like") else None
        return call.primitive("cast", y, dtype=dtype) if isinstance(dtype, str) else y
    return call.apply(_activation(call, name), call.x)


def _activation(call: LayerCall, name: str) -> ops.Activation:
    activation = objects.activation_named(_ACTIVATIONS.get(name, name), call.dialect)
    if activation is None:
        raise NotKnownError(f"its operation {name} is unknown")
    if activation.function in ("softmax", "log_softmax"):
        return ops.Activation(activation.function, axis=_given(call, "axis", -1))
    if activation.function == "leaky_relu":
        return ops.Activation("leaky_relu", slope=_given(call, "negative_slope", _given(call, "alpha", 0.2)))
    if activation.function == "gelu" and _given(call, "approximate", call.dialect.is_keras_3):
        return ops.Activation("gelu_by_tanh")
    return activation


def _index(serialized: object) -> object:
    if serialized is None or isinstance(serialized, int):
        return serialized
    outer = json_values.as_object(serialized)
    if outer.get("class_name") == "__ellipsis__":
        return ...
    bounds = json_values.as_object(outer.get("config", outer))
    if bounds.keys() != {"start", "stop", "step"} or tensors_in(bounds):
        raise NotKnownError("its index is no plain one")
    return slice(bounds["start"], bounds["stop"], bounds["step"])
