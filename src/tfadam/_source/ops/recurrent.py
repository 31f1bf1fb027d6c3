"""Recurrent layers: torch's own where those compute the same, and a loop otherwise."""

from collections.abc import Sequence

from tfadam._model import Layer, ops
from tfadam._source import fused
from tfadam._source.call import Call, variable_name
from tfadam._source.modules import Module
from tfadam._source.ops import loops
from tfadam._source.ops.registry import writes
from tfadam._source.parameters import Parameter
from tfadam._source.tensors import Tensor
from tfadam._source.text.literals import Code, invocation, literal, unless

_TWO_BIASES = "# Keras has one bias where torch has two. Training both would double its steps."


def _torchs_own(op: ops.Recurrent, directions: Sequence[Layer]) -> Module:
    parameters, setup = [], []
    for layer, suffix in zip(directions, ("l0", "l0_reverse")):
        kernel, recurrent_kernel, bias = (layer.weights.get(role) for role in ("kernel", "recurrent_kernel", "bias"))
        assert kernel and recurrent_kernel
        parameters += [Parameter(kernel, f"weight_ih_{suffix}", (1, 0))]
        parameters += [Parameter(recurrent_kernel, f"weight_hh_{suffix}", (1, 0))]
        if bias and bias.shape == kernel.shape[1:]:
            parameters.append(Parameter.as_it_is(bias, f"bias_ih_{suffix}"))
            setup.append(f"nn.init.zeros_(layer.bias_hh_{suffix}).requires_grad_(False)")
        elif bias:
            halves = f"bias_ih_{suffix}", f"bias_hh_{suffix}"
            parameters += [Parameter(bias, name, (0,), kernel.shape[1:], is_whole=False) for name in halves]
    weights = directions[0].weights
    constructor = invocation(
        "nn.RNN" if op.cell == "SimpleRNN" else f"nn.{op.cell}",
        weights["kernel"].shape[0],
        weights["recurrent_kernel"].shape[0],
        nonlinearity=unless(op.activation.function, "tanh"),
        bias=unless("bias" in weights, True),
        batch_first=True,
        bidirectional=unless(len(directions) == 2, False),
    )
    return Module(constructor, parameters, setup=[_TWO_BIASES, *setup] if setup else [], kind=loops.KINDS[op.cell])


@writes(ops.Recurrent, fused.Bidirectional)
def _recurrent(call: Call, whole: ops.Recurrent | fused.Bidirectional) -> list[Tensor]:
    directions = [whole.forward, whole.backward] if isinstance(whole, fused.Bidirectional) else [call.node.layer]
    op = directions[0].op
    assert isinstance(op, ops.Recurrent)
    is_a_loop = bool(fused.what_torch_lacks(op))
    rnn = call.module(loops.module(call, op) if is_a_loop else _torchs_own(op, directions))
    x, mask = call.arranged(call.x, (0, 1, 2)).code, call.mask()
    if op.go_backwards:
        x, mask = call.step(f"{x}.flip(1)"), mask and call.step(f"{mask}.flip(1)", hint="mask")
    kept = call.owner.state(call.node.layer) if op.stateful else None
    first = _first_states(call, len(directions), is_a_loop) or kept

    if is_a_loop:
        function = invocation("in_mode", rnn, training=True) if call.node.training else rnn
        expression = invocation(function, x, *filter(None, [first]), mask=mask)
    else:
        expression = (
            invocation("skip_padding", rnn, x, mask, first=first)
            if mask
            else invocation(rnn, x, *filter(None, [first]))
        )
    sequence = call.body.variable(variable_name(call.node))
    states = [call.body.variable(name, keeps_its_name=True) for name in "hc"[: op.state_count]]
    call.body.assign(f"{sequence}, {_as_torch_has_them(states)}", expression, is_major=True)
    if kept:
        call.body.assign(kept, _as_torch_has_them([Code(f"{each}.detach()") for each in states]))

    if mask and op.zero_output_for_mask:
        sequence = call.step(f"{sequence} * {mask}[..., None]")
    elif mask and first and is_a_loop:
        sequence = call.step(f"{sequence} * ({mask}.cumsum(1) > 0)[..., None]", remark="zeros until the first step")
    if not is_a_loop:
        states = [call.step(f"{state}[{number}]") for state in states for number in range(len(directions))]
    return [call.tensor(code, type_=type_) for code, type_ in zip([sequence, *states], call.node.type.items)]


def _as_torch_has_them(states: Sequence[Code]) -> Code:
    return literal(tuple(states)) if len(states) > 1 else states[0]


def _first_states(call: Call, directions: int, is_a_loop: bool) -> Code | None:
    states = [call.as_stored(each).code for each in call.inputs[1:]]
    if directions == 2:
        states = [invocation("torch.stack", states[start : start + 2]) for start in range(0, len(states), 2)]
    elif not is_a_loop:
        states = [Code(f"{each}[None]") for each in states]
    return _as_torch_has_them(states) if states else None
