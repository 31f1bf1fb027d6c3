"""Attention, with heads and without."""

from tfadam._model import Node, ops
from tfadam._source import fused
from tfadam._source.call import Call
from tfadam._source.modules import Module
from tfadam._source.ops.layers import linear
from tfadam._source.ops.random import random_layer
from tfadam._source.ops.registry import writes
from tfadam._source.parameters import Parameter
from tfadam._source.tensors import Tensor
from tfadam._source.text.literals import Code, invocation, literal, unless

_SOFTMAX = {
    ops.EmptyRows.MEAN: "masked_softmax",
    ops.EmptyRows.MEAN_BY_ROUNDING: "penalized_softmax",
    ops.EmptyRows.ZEROS: "masked_softmax_or_zeros",
}
_OF_THE_INPUTS = ("query", "key", "value")


def _allowed(call: Call, op: ops.Attention, query: Code, key: Code, has_heads: bool) -> Code | None:
    """Returns which keys each query may see, in a shape that broadcasts against the scores."""
    heads = "None, " if has_heads else ""
    masks = []
    if mask := call.mask("query_mask"):
        masks.append(f"{mask}[:, {heads}:, None]")
    if mask := call.mask("key_mask"):
        masks.append(f"{mask}[:, {heads}None]")
    if mask := call.mask("attention_mask"):
        masks.append(f"{mask}[:, None]" if call.named["attention_mask"].rank == 3 else mask)
    if op.is_causal:
        masks.append(f"causal_mask({query}, {key})")
    return call.step(" & ".join(masks), hint="allowed") if masks else None


@writes(ops.Attention)
def _without_heads(call: Call, op: ops.Attention) -> Tensor | list[Tensor]:
    query, key, value = (call.arranged(each, (0, 1, 2)).code for each in call.inputs)
    factor = ""
    if scale := call.weights.get("scale"):
        limit = (3 / scale.shape[0]) ** 0.5 if scale.shape else 0
        start = f"torch.empty({literal(scale.shape)}).uniform_({literal(-limit)}, {literal(limit)})"
        constructor = f"nn.Parameter({start if op.is_additive else f'torch.ones({literal(scale.shape)})'})"
        factor = f" * {call.module(Module(constructor, [Parameter.as_it_is(scale, '')]), 'scale')}"
    if op.is_additive:
        scores = call.step(
            f"(torch.tanh({query}[:, :, None] + {key}[:, None]){factor}).sum(-1)", "scores", is_major=True
        )
    else:
        scores = call.step(f"{query} @ {key}.mT{factor}", "scores", is_major=True)
    weights = _normalized(call, op, scores, _allowed(call, op, query, key, has_heads=False))
    if op.dropout:
        weights = call.step(
            invocation(random_layer(call, invocation("nn.Dropout", op.dropout), "dropout"), weights), "weights"
        )
    if not op.returns_scores:
        return call.result(f"{weights} @ {value}", None, is_major=True)
    return _both(call, call.step(f"{weights} @ {value}", is_major=True), weights)


def _normalized(call: Call, op: ops.Attention, scores: Code, allowed: Code | None) -> Code:
    return call.step(
        invocation(_SOFTMAX[op.empty_rows], scores, allowed) if allowed else f"{scores}.softmax(-1)", "weights"
    )


def _both(call: Call, attended: Code, scores: Code) -> list[Tensor]:
    return [call.tensor(code, type_=type_) for code, type_ in zip((attended, scores), call.node.type.items)]


@writes(fused.MultiHeadAttention)
def _with_heads(call: Call, whole: fused.MultiHeadAttention) -> Tensor | list[Tensor]:
    op = whole.attention
    inputs = [call.arranged(call.in_floats(each), (0, 1, 2)).code for each in call.inputs]
    if "output" not in whole.projections:
        return _only_the_scores(call, whole, *inputs)
    needs_the_scores = any(each.named or _attention_of(each).returns_scores for each in call.all_calls)
    is_causal = any(_attention_of(each).is_causal for each in call.all_calls)
    is_torchs_own = not (needs_the_scores or is_causal) and _suits_torch(whole)
    module = call.module(_torchs_own(whole) if is_torchs_own else _four_linears(whole, needs_the_scores))
    function = invocation("in_mode", module, training=True) if call.node.training and op.dropout else module
    if is_torchs_own:
        attended = call.new_variable()
        call.body.assign(f"{attended}, _", invocation(function, *inputs, need_weights=False), is_major=True)
        return call.tensor(attended)
    if not needs_the_scores:
        return call.result(invocation(function, *inputs, is_causal=unless(op.is_causal, False)), None, is_major=True)
    allowed = _allowed(call, op, query=inputs[0], key=inputs[1], has_heads=True)
    attended, scores = call.new_variable(), call.body.variable("scores", keeps_its_name=True)
    call.body.assign(f"{attended}, {scores}", invocation(function, *inputs, *filter(None, [allowed])), is_major=True)
    return _both(call, attended, scores) if op.returns_scores else call.tensor(attended)


def _only_the_scores(call: Call, whole: fused.MultiHeadAttention, query: Code, key: Code) -> list[Tensor]:
    linears = {part: linear(each.weights) for part, each in whole.projections.items()}
    heads = whole.projections["query"].weights["kernel"].shape[1]
    constructor = invocation("AttentionScores", heads, *(Code(each.constructor) for each in linears.values()))
    parameters = [each.inside(part) for part, module in linears.items() for each in module.parameters]
    module = call.module(Module(constructor, parameters, kind="attention"))
    scores = call.step(invocation(module, query, key), "scores", is_major=True)
    weights = _normalized(call, whole.attention, scores, _allowed(call, whole.attention, query, key, has_heads=True))
    return _both(call, attended=Code("None"), scores=weights)


def _attention_of(node: Node) -> ops.Attention:
    assert isinstance(node.op, fused.MultiHeadAttention)
    return node.op.attention


def _suits_torch(whole: fused.MultiHeadAttention) -> bool:
    """Whether all four kernels are square, and no constraint needs one of them on its own."""
    layers = whole.projections
    width, heads, key_dim = layers["query"].weights["kernel"].shape
    wanted = {**dict.fromkeys(_OF_THE_INPUTS, (width, heads, key_dim)), "output": (heads, key_dim, width)}
    has_constraints = any(weight.constraints for each in layers.values() for weight in each.weights.values())
    shapes = {part: each.weights["kernel"].shape for part, each in layers.items()}
    return heads * key_dim == width and shapes == wanted and not has_constraints


def _torchs_own(whole: fused.MultiHeadAttention) -> Module:
    layers = whole.projections
    width, heads, _ = layers["query"].weights["kernel"].shape
    parameters = [
        *(
            each._replace(name=f"in_proj_{each.name}[{_rows(number, width)}]", is_whole=False)
            for number, part in enumerate(_OF_THE_INPUTS)
            for each in linear(layers[part].weights).parameters
        ),
        *(each.inside("out_proj") for each in linear(layers["output"].weights, 2).parameters),
    ]
    constructor = invocation(
        "nn.MultiheadAttention",
        width,
        heads,
        dropout=unless(whole.attention.dropout, 0),
        bias=unless("bias" in layers["query"].weights, True),
        batch_first=True,
    )
    # Only its biases start from zero.
    parameters = [each._replace(starts_from=0 if "bias" in each.name else None) for each in parameters]
    return Module(constructor, parameters, kind="attention")


def _rows(number: int, width: int) -> str:
    return f"{number * width or ''}:{(number + 1) * width if number < 2 else ''}"


def _four_linears(whole: fused.MultiHeadAttention, needs_the_scores: bool) -> Module:
    op = whole.attention
    linears = {part: linear(each.weights, 2 if part == "output" else 1) for part, each in whole.projections.items()}
    constructor = invocation(
        "MaskedAttention" if needs_the_scores else "Attention",
        heads=whole.projections["query"].weights["kernel"].shape[1],
        **{part: Code(each.constructor) for part, each in linears.items()},
        softmax=Code(_SOFTMAX[op.empty_rows]) if needs_the_scores else None,
        dropout=unless(op.dropout, 0),
    )
    parameters = [each.inside(part) for part, module in linears.items() for each in module.parameters]
    return Module(constructor, parameters, kind="attention")
