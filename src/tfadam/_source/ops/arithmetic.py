"""Constants, arithmetic on each element, reductions and products."""

import textwrap
from collections.abc import Sequence

import numpy as np

from tfadam._model import ops
from tfadam._source import fused, tensors
from tfadam._source.call import Call
from tfadam._source.definitions import NAME
from tfadam._source.ops.registry import writes
from tfadam._source.tensors import NotWrittenError, Order, Tensor
from tfadam._source.text import lines
from tfadam._source.text.literals import Code, invocation, literal, unless
from tfadam._source.training import penalties
from tfadam._state import Array

_OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "//", "mod": "%", "equal": "==",
    "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "logical_and": "&",
    "logical_or": "|",
}  # fmt: skip
_SAME_NAME_IN_TORCH = (
    "abs", "square", "sqrt", "rsqrt", "exp", "log", "log1p", "reciprocal", "floor", "sign", "sin", "cos", "erf", "erfc",
    "negative", "logical_not", "zeros_like", "ones_like", "where", "clip",
)  # fmt: skip
_REDUCTIONS = {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin", "any": "any", "all": "all"}
_MOST_IN_A_LINE, _MOST_IN_THE_FILE = 8, 100_000  # numbers of one constant


def _constant(call: Call, value: Array, suffix: str) -> Code:
    if value.size > _MOST_IN_THE_FILE:
        raise NotWrittenError(f"it has a constant of more than {_MOST_IN_THE_FILE:,} numbers")
    numbers = literal(value.ravel().tolist())
    if value.size > _MOST_IN_A_LINE:
        rows = textwrap.wrap(f"{numbers[1:-1]},", lines.WIDTH - len(lines.INDENT), break_on_hyphens=False)
        numbers = call.findings.definitions.define("NUMBERS", [f"{NAME} = [", *lines.indented(rows), "]  # fmt: skip"])
    made = invocation("torch.tensor", numbers)
    return call.owner.buffer(
        call.node.layer, made if value.ndim == 1 else invocation(f"{made}.view", *value.shape), suffix
    )


@writes(ops.Constant)
def _stored_constant(call: Call, op: ops.Constant) -> Tensor:
    return call.tensor(_constant(call, op.value, "constant") if op.value.ndim else literal(op.value.item()))


@writes(ops.Rescaling)
def _rescaling(call: Call, op: ops.Rescaling) -> Tensor:
    x = call.whole(call.inputs[0])

    def factor(value: object, suffix: str) -> Code:
        array = np.array(value, np.float64)
        if array.size == 1:
            return literal(array.item())
        later_axes = 0 if x.order is None and op.axis == -1 else x.rank - 1 - x.dim(op.axis) % x.rank
        return _constant(call, array.reshape(-1, *[1] * later_axes), suffix)

    divisor = round(1 / op.scale, 1) if isinstance(op.scale, float) and 0 < op.scale < 1 else 0
    if divisor > 10 and literal(1 / divisor) == literal(op.scale):
        expression = f"{x.code} / {literal(int(divisor) if divisor % 1 == 0 else divisor)}"
    else:
        expression = f"{x.code} * {factor(op.scale, 'scale')}"
    if np.any(op.offset):
        expression = f"{expression} + {factor(op.offset, 'offset')}".replace("+ -", "- ")
    return call.result(expression, x.order)


def in_one_order(call: Call, operands: Sequence[Tensor]) -> tuple[list[Code], Order | None]:
    """Returns the operands such that they broadcast in torch as they did in Keras."""
    with_axes = [each for each in operands if each.type.rank != 0]
    order = None
    if len({each.type.rank for each in with_axes}) == 1:
        order = next((each.order for each in with_axes if each.is_whole), None)
    return [each.code if each.type.rank == 0 else call.arranged(each, order).code for each in operands], order


@writes(*_OPERATORS)
def _operator(call: Call) -> Tensor:
    symbol = _OPERATORS[call.node.op.name]
    (first, *others), order = in_one_order(call, call.inputs)
    for other in others[:-1]:
        first = call.step(f"{first} {symbol} {other}")
    return call.result(f"{first} {symbol} {others[-1]}", order)


@writes("average")
def _average(call: Call) -> Tensor:
    terms, order = in_one_order(call, call.inputs)
    return call.result(f"{call.step(invocation('sum', terms))} / {len(terms)}", order)


@writes(*_SAME_NAME_IN_TORCH, "power")
def _function(call: Call) -> Tensor:
    name, (operands, order) = call.node.op.name, in_one_order(call, call.inputs)
    return call.result(invocation("torch.pow" if name == "power" else f"torch.{name}", *operands), order)


@writes("maximum", "minimum")
def _extreme(call: Call) -> Tensor:
    name, operands = call.node.op.name, sorted(call.inputs, key=lambda each: each.is_a_number)
    (result, *others), order = in_one_order(call, operands)
    for other, tensor in zip(others, operands[1:]):
        limited = invocation(f"{result}.clamp", **{"min" if name == "maximum" else "max": other})
        result = call.step(limited if tensor.is_a_number else invocation(f"torch.{name}", result, other))
    return call.tensor(result, order)


@writes("squared_difference")
def _squared_difference(call: Call) -> Tensor:
    (a, b), order = in_one_order(call, call.inputs)
    return call.result(f"({a} - {b}).square()", order)


@writes("divide_no_nan")
def _divide_no_nan(call: Call) -> Tensor:
    operands, order = in_one_order(call, call.inputs)
    return call.result(invocation("divide_no_nan", *operands), order)


@writes("cast")
def _cast(call: Call, dtype: str) -> Tensor:
    x = call.inputs[0]
    if "float" in dtype:
        return call.x
    return call.result(f"{x.code}.{'bool' if dtype == 'bool' else 'long'}()", x.order)


@writes(*_REDUCTIONS)
def _reduction(call: Call, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> Tensor:
    x, method = call.whole(call.inputs[0]), _REDUCTIONS[call.node.op.name]
    if x.order is None and axis is not None and call.node.type.rank is None:
        return call.result(invocation(f"{x.code}.{method}", axis, keepdim=unless(keepdims, False)), None)
    if x.order is None and axis is not None:  # global pooling knows the rank
        x = call.arranged(x, tensors.as_stored(np.size(axis) + 2))
    axes = tuple(range(x.rank)) if axis is None else tuple(each % x.rank for each in np.ravel(axis).tolist())
    kept = [each for each in x.order or () if each not in axes]
    order = kept if keepdims else [sorted(kept).index(each) for each in kept]
    return call.result(invocation(f"{x.code}.{method}", x.dims(axes)), tuple(order), is_major=x.type.is_float)


@writes("masked_mean")
def _masked_mean(call: Call, keepdims: bool = False) -> Tensor:
    x, mask = call.arranged(call.x, (0, 1, 2)), call.as_stored(call.inputs[1])
    return call.result(invocation("masked_mean", x.code, mask.code), (0, 2) if keepdims else None, is_major=True)


@writes("unit_norm")
def _unit_norm(call: Call, axis: int | tuple[int, ...] = -1) -> Tensor:
    x = call.whole(call.x)
    return call.result(invocation("F.normalize", x.code, dim=x.dims(axis), eps=1e-6), x.order)


@writes("matmul")
def _matmul(call: Call, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    a, b = (call.as_stored(each).code for each in call.inputs)
    return call.result(f"{a}{'.mT' * transpose_a} @ {b}{'.mT' * transpose_b}", None, is_major=True)


@writes("dot")
def _dot(call: Call, axes: tuple[int, int]) -> Tensor:
    a, b = (call.as_stored(each) for each in call.inputs)
    if a.rank == b.rank == 2:
        return call.result(f"({a.code} * {b.code}).sum(1, keepdim=True)", None, is_major=True)
    of_a, of_b = (
        "".join("b" if not each else "k" if each == axis % tensor.rank else free for each in range(tensor.rank))
        for tensor, axis, free in zip((a, b), axes, "ij")
    )
    equation = f"{of_a},{of_b}->b{(of_a[1:] + of_b[1:]).replace('k', '')}"
    return call.result(invocation("torch.einsum", equation, a.code, b.code), None, is_major=True)


@writes(fused.ActivityPenalty)
def _activity_penalty(call: Call, op: fused.ActivityPenalty) -> Tensor:
    x = call.x.code
    total = call.step(penalties.term(op.regularizer, x), hint="penalty")
    return call.result(f"{total} / len({x})", ()) if op.is_divided_by_the_batch else call.tensor(total)
