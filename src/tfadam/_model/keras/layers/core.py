"""Dense layers, embeddings, activations, and the layers that change a shape."""

import dataclasses

from tfadam._model import ops
from tfadam._model.keras import initializers, objects
from tfadam._model.keras.call import LayerCall, MaskedTensor, NotKnownError
from tfadam._model.keras.layers.registry import ALWAYS, IN_KERAS_3, build, layer, penalize_activity
from tfadam._model.ops.activations import MASKED_SCORE
from tfadam._model.records import Node
from tfadam._support import json_values
from tfadam.checkpoint._for_resuming import KerasLayer, as_call


def activated(call: LayerCall, y: Node) -> Node:
    """Applies the layer's `activation`. One that is unknown leaves the layer itself to be checked."""
    serialized = call.unshown_setting("activation") or "linear"
    if activation := objects.activation_named(serialized, call.dialect):
        if activation == ops.LINEAR:
            return y
        call.shown["activation"] = activation
        return call.apply(activation, y)
    inner = KerasLayer.parse(json_values.as_object(serialized))
    if inner.class_name in ("ReLU", "LeakyReLU", "ELU", "PReLU", "ThresholdedReLU", "Softmax", "Activation"):
        call.shown["activation"] = inner.class_name
        return build(call.within(inner, [MaskedTensor(y)]))[0].node
    node = call.apply(ops.Opaque(f"its activation {as_call(serialized):.60} is unknown"), y)
    node.type = y.type
    return node


def accounts_for_compression(call: LayerCall) -> None:
    call.only_by_default("lora_rank", "quantization_config")
    call.without_effect("lora_alpha")


@layer("Dense", passes_masks=ALWAYS)
def _dense(call: LayerCall) -> Node:
    call.sizes("units", "use_bias")
    accounts_for_compression(call)
    return activated(call, call.apply(ops.Dense(), call.x, weights=call.weights("kernel", optional=["bias"])))


@layer("EinsumDense")
def _einsum_dense(call: LayerCall) -> Node:
    call.sizes("output_shape")
    accounts_for_compression(call)
    call.only_by_default("gptq_unpacked_column_size")
    equation, bias_axes = call.setting("equation"), call.setting("bias_axes", "")
    if not equation.endswith(bias_axes):
        raise NotKnownError(f"it has bias_axes={bias_axes!r}")
    weights = call.weights("kernel", optional=["bias"])
    _, of_kernel, of_output = equation.replace("->", ",").split(",")
    input_axes = [axis for axis, letter in enumerate(of_kernel) if letter not in of_output]
    initializers.count_fans_by_axes(weights["kernel"], input_axes, call.dialect)
    return activated(call, call.apply(ops.EinsumDense(equation), call.x, weights=weights))


@layer("Embedding")
def _embedding(call: LayerCall) -> MaskedTensor:
    call.sizes("input_dim", "output_dim")
    accounts_for_compression(call)
    call.only_by_default("sparse")
    call.without_effect("weights")  # its first values
    table = call.weight("embeddings", "kernel")
    if table is None:
        raise NotKnownError("its table is not in the file")
    y = call.apply(ops.Embedding(), call.x, weights={"embeddings": table})
    masks_zero = call.setting("mask_zero", False)
    return MaskedTensor(y, call.primitive("not_equal", call.x, call.constant(0)) if masks_zero else None)


@layer("Masking")
def _masking(call: LayerCall) -> MaskedTensor:
    differs = call.primitive("not_equal", call.x, call.constant(call.setting("mask_value")))
    mask = call.primitive("any", differs, axis=-1)
    return MaskedTensor(zeroed(call, call.x, mask), mask)


def zeroed(call: LayerCall, x: Node, mask: Node) -> Node:
    return call.primitive("multiply", x, call.primitive("expand_dims", mask, axis=-1))


@layer("Rescaling", passes_masks=IN_KERAS_3)
def _rescaling(call: LayerCall) -> Node:
    return call.apply(ops.Rescaling(call.number("scale"), call.setting("offset", 0.0)), call.x)


@layer("Identity", passes_masks=IN_KERAS_3)
def _identity(call: LayerCall) -> Node:
    return call.apply(ops.Identity(), call.x)


@layer("ActivityRegularization", passes_masks=ALWAYS)
def _activity_regularization(call: LayerCall) -> Node:
    y = call.apply(ops.Identity(), call.x)
    config = {name: call.setting(name, 0.0) for name in ("l1", "l2")}
    if not call.layer.config.get("activity_regularizer"):  # some versions state it twice
        penalize_activity(call, [MaskedTensor(y)], {"class_name": "L1L2", "config": config})
    return y


@layer("Activation", passes_masks=ALWAYS)
def _activation(call: LayerCall) -> Node:
    y = activated(call, call.x)
    return call.apply(ops.Identity(), y) if y is call.x else y


@layer("(|Leaky|Thresholded)ReLU", passes_masks=ALWAYS)
def _relu(call: LayerCall, prefix: str) -> Node:
    def number(name: str, default: float | None = 0.0) -> float:
        return float(f"{call.setting(name, default):.7g}")  # Keras 2 stores it after rounding it to float32

    if prefix == "Leaky":
        op = ops.Activation("leaky_relu", slope=number("negative_slope", call.setting("alpha", None)))
    elif prefix == "Thresholded":
        op = ops.Activation("relu", threshold=number("theta"))
    else:
        op = ops.Activation("relu", slope=number("negative_slope"), threshold=number("threshold"))
        if call.setting("max_value", None) is not None:
            op = dataclasses.replace(op, max_value=number("max_value"))
    return call.apply(op, call.x)


@layer("ELU", passes_masks=ALWAYS)
def _elu(call: LayerCall) -> Node:
    return call.apply(ops.Activation("elu", alpha=float(f"{call.setting('alpha'):.7g}")), call.x)


@layer("PReLU", passes_masks=ALWAYS)
def _prelu(call: LayerCall) -> Node:
    call.sizes("shared_axes")
    alpha = call.weight("alpha", "alphas", "0", "kernel")
    if alpha is None:
        raise NotKnownError("its alpha is not in the file")
    return call.apply(ops.PReLU(), call.x, weights={"alpha": alpha})


@layer("Softmax")
def _softmax(call: LayerCall) -> MaskedTensor:
    axes = call.for_each_axis("axis", 1, -1)
    softmax = ops.Activation("softmax", axis=axes[0] if len(axes) == 1 else axes)
    is_robust = call.setting("robust_masking", call.dialect.since(3, 16))
    mask = call.mask() if call.dialect.since(2, 4) else None
    passes_a_given_mask = call.dialect.since(3, 11) or not call.dialect.is_keras_3
    passed_on = (passes_a_given_mask and mask) or call.tensors[0].mask
    if mask is None:
        return MaskedTensor(call.apply(softmax, call.x), passed_on)
    if mask.type.is_float and not is_robust:
        raise NotKnownError("its mask is not boolean")
    mask = call.primitive("greater", mask, call.constant(0.5)) if mask.type.dtype != "bool" else mask
    y = call.apply(softmax, call.primitive("where", mask, call.x, call.constant(MASKED_SCORE)))
    return MaskedTensor(call.primitive("multiply", y, mask) if call.dialect.since(3, 10) else y, passed_on)


@layer("Flatten")
def _flatten(call: LayerCall) -> Node:
    x = call.x
    if call.setting("data_format", None) == "channels_first":
        x = call.primitive("move_axis", x, source=1, destination=-1)
    return call.primitive("reshape", x, shape=(-1,), keeps_batch=True)


@layer("Reshape")
def _reshape(call: LayerCall) -> Node:
    shape = call.setting("target_shape")
    y = call.primitive("reshape", call.x, shape=shape, keeps_batch=True)
    if y.type.shape is None:
        y.type = ops.TensorType((None, *(None if size < 0 else size for size in shape)), call.x.type.dtype)
    return y


@layer("Permute")
def _permute(call: LayerCall) -> Node:
    return call.primitive("transpose", call.x, axes=(0, *call.setting("dims")))


@layer("RepeatVector")
def _repeat_vector(call: LayerCall) -> Node:
    return call.primitive("tile", call.primitive("expand_dims", call.x, axis=1), multiples=(1, call.setting("n"), 1))
