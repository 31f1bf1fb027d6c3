"""Dense layers, embeddings and activations."""

import math
from collections.abc import Mapping

from tfadam._model import Weight, ops
from tfadam._source.call import Call
from tfadam._source.modules import Module
from tfadam._source.ops.registry import writes
from tfadam._source.parameters import Parameter
from tfadam._source.tensors import Tensor
from tfadam._source.text.literals import Code, invocation, unless

_FUNCTIONS = {
    "selu": "F.selu", "gelu": "F.gelu", "tanh": "torch.tanh", "sigmoid": "torch.sigmoid", "silu": "F.silu",
    "hard_silu": "F.hardswish", "mish": "F.mish", "softplus": "F.softplus", "softsign": "F.softsign",
    "exponential": "torch.exp",
}  # fmt: skip


def linear(weights: Mapping[str, Weight], input_axes: int = 1) -> Module:
    kernel, bias = weights["kernel"], weights.get("bias")
    inputs, outputs = math.prod(kernel.shape[:input_axes]), math.prod(kernel.shape[input_axes:])
    order = (*range(input_axes, len(kernel.shape)), *range(input_axes))
    parameters = [Parameter(kernel, "weight", order, (outputs, inputs))]
    parameters += [Parameter.as_it_is(bias, "bias")._replace(merged_shape=(outputs,))] if bias else []
    return Module(invocation("nn.Linear", inputs, outputs, bias=unless(bool(bias), True)), parameters)


@writes(ops.Dense)
def _dense(call: Call, op: ops.Dense) -> Tensor:
    x = call.as_stored(call.x)
    return call.result(invocation(call.module(linear(call.weights)), x.code), None, is_major=True)


@writes(ops.EinsumDense)
def _einsum_dense(call: Call, op: ops.EinsumDense) -> Tensor:
    kernel, bias = call.weights["kernel"], call.weights.get("bias")
    constructor = invocation("EinsumDense", op.equation, kernel.shape, bias_shape=bias and bias.shape)
    parameters = [Parameter.as_it_is(weight, role, starts_from=0) for role, weight in call.weights.items()]
    module = call.module(Module(constructor, parameters, kind="einsum"))
    return call.result(invocation(module, call.as_stored(call.x).code), None, is_major=True)


@writes(ops.Embedding)
def _embedding(call: Call, op: ops.Embedding) -> Tensor:
    table, ids = call.weights["embeddings"], call.as_stored(call.inputs[0])
    is_sparse = call.findings.has_sparse_tables and table.trainable
    constructor = invocation("nn.Embedding", *table.shape, sparse=unless(is_sparse, False))
    remark = "the run's Adam treated each row of the gradient on its own" if is_sparse else ""
    module = call.module(Module(constructor, [Parameter.as_it_is(table, "weight")], remark, kind="embedding"))
    code = ids.code if ids.type.dtype in ("int32", "int64") else Code(f"{ids.code}.long()")
    return call.result(invocation(module, code), None, is_major=True)


def activated(op: ops.Activation, x: Code, dim: object = -1) -> Code:
    name = op.function
    if name in _FUNCTIONS:
        return invocation(_FUNCTIONS[name], x)
    if name in ("relu", "leaky_relu"):
        return _rectified(op, x)
    if name == "hard_sigmoid":
        return invocation("hard_sigmoid" if op.slope == 0.2 else "F.hardsigmoid", x)
    if name == "elu":
        return invocation("F.elu", x, alpha=unless(op.alpha, 1))
    if name == "gelu_by_tanh":
        return invocation("F.gelu", x, approximate="tanh")
    if name in ("softmax", "log_softmax"):
        return invocation(f"F.{name}", x, dim)
    assert op == ops.LINEAR, op
    return x


def _rectified(op: ops.Activation, x: Code) -> Code:
    if op == ops.Activation("relu", max_value=6.0):
        return invocation("F.relu6", x)
    if op.threshold:
        y = invocation("thresholded_relu", x, op.threshold, slope=unless(op.slope, 0))
    else:
        y = invocation("F.leaky_relu", x, op.slope) if op.slope else invocation("F.relu", x)
    return y if op.max_value is None else invocation(f"{y}.clamp", max=op.max_value)


@writes(ops.Activation)
def _activation(call: Call, op: ops.Activation) -> Tensor:
    if "softmax" not in op.function:
        return call.result(activated(op, call.x.code), call.x.order)
    x = call.whole(call.x)
    dims = x.dims(op.axis)
    if isinstance(dims, tuple):
        shifted = f"{x.code} - {invocation(f'{x.code}.logsumexp', dims, keepdim=True)}"
        return call.result(shifted if op.function == "log_softmax" else f"({shifted}).exp()", x.order)
    return call.result(activated(op, x.code, dims), x.order)


@writes(ops.PReLU)
def _prelu(call: Call, op: ops.PReLU) -> Tensor:
    alpha, suffix = call.weights["alpha"], "" if call.node.layer.kind in ("PReLU", "TimeDistributed") else "activation"
    parameter = Parameter.as_it_is(alpha, "weight", starts_from=0)
    if math.prod(alpha.shape[:-1]) == 1:
        x = call.channels_first(call.x, len(alpha.shape) + 1)
        constructor = invocation("nn.PReLU", alpha.shape[-1], init=0)
        parameter = parameter._replace(merged_shape=alpha.shape[-1:])
    else:
        x, constructor = call.as_stored(call.x), invocation("PReLU", alpha.shape)
    return call.result(invocation(call.module(Module(constructor, [parameter], kind="prelu"), suffix), x.code), x.order)


@writes(ops.StopGradient)
def _stop_gradient(call: Call, op: ops.StopGradient) -> Tensor:
    return call.result(f"{call.inputs[0].code}.detach()", call.inputs[0].order)
