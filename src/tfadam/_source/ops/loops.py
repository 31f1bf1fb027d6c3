"""A recurrent layer as a loop over two Linears. Its class has only the options that the run used."""

from typing import NamedTuple

from tfadam._model import ops
from tfadam._source import fused
from tfadam._source.call import Call
from tfadam._source.definitions import NAME
from tfadam._source.modules import Module
from tfadam._source.ops.layers import activated
from tfadam._source.parameters import Parameter
from tfadam._source.text import lines
from tfadam._source.text.literals import Code, invocation, unless

KINDS = {"LSTM": "lstm", "GRU": "gru", "SimpleRNN": "rnn"}


def module(call: Call, op: ops.Recurrent) -> Module:
    kernel, recurrent_kernel, bias = call.weights["kernel"], call.weights["recurrent_kernel"], call.weights.get("bias")
    loop = _Loop(op, biases=len(bias.shape) if bias else 0, is_masked=any(each.named for each in call.all_calls))
    name = call.findings.definitions.define(f"Looped{KINDS[op.cell].upper()}", loop.source())
    rates = {"dropout": unless(op.dropout, 0), "recurrent_dropout": unless(op.recurrent_dropout, 0)}
    parameters = [Parameter(kernel, "of_input.weight", (1, 0)), Parameter(recurrent_kernel, "of_state.weight", (1, 0))]
    if bias and loop.biases == 2:
        parameters.append(Parameter.as_it_is(bias, "biases", starts_from=0))
    elif bias:
        parameters.append(Parameter.as_it_is(bias, "of_input.bias"))
    constructor = invocation(name, kernel.shape[0], recurrent_kernel.shape[0], **rates)
    return Module(constructor, parameters, kind=f"looped_{KINDS[op.cell]}")


class _Loop(NamedTuple):
    op: ops.Recurrent
    biases: int  # a GRU that resets after has one for the state too
    is_masked: bool

    @property
    def _is_by_gate(self) -> bool:
        return self.op.masks is ops.DropoutMasks.ONE_FOR_EACH_GATE

    def source(self) -> list[str]:
        about = f"Keras's {self.op.cell} as a loop, since torch's {fused.what_torch_lacks(self.op)}."
        body = [*lines.docstring([about], 1), "", *self._init(), "", *self._forward()]
        return [f"class {NAME}(nn.Module):", *lines.indented(body)]

    def _init(self) -> list[str]:
        op = self.op
        rates = [name for name in ("dropout", "recurrent_dropout") if getattr(op, name)]
        gates = f"{op.gates} * units" if op.gates > 1 else "units"
        body = [
            "super().__init__()",
            f"self.of_input = nn.Linear(width, {gates}{'' if self.biases == 1 else ', bias=False'})",
            f"self.of_state = nn.Linear(units, {gates}, bias=False)",
            *([f"self.biases = nn.Parameter(torch.zeros(2, {gates}))"] if self.biases == 2 else []),
            *(f"self.{name} = nn.Dropout({name})" for name in rates),
        ]
        return [f"def __init__({', '.join(['self', 'width', 'units', *rates])}):", *lines.indented(body)]

    def _forward(self) -> list[str]:
        is_lstm = self.op.cell == "LSTM"
        zeros = "x.new_zeros(len(x), self.of_state.in_features)"
        body = [f"h, c = state or [{zeros}] * 2" if is_lstm else f"h = {zeros} if state is None else state"]
        if self.is_masked:
            body += ["if mask is None:", "    mask = x.new_ones(x.shape[:2], dtype=torch.bool)"]
        if self.op.recurrent_dropout:
            body.append(f"kept = {self._masks('self.recurrent_dropout', 'h')}  # the same at every step")
        if self.op.cell == "GRU" and not self.op.reset_after:
            body.append("of_z, of_r, of_candidate = self.of_state.weight.chunk(3)")
        body += [f"x = {self._projected_input()}", "outputs = []"]
        if self.is_masked:
            body.append("for step, is_real in zip(x.unbind(1), mask[..., None].unbind(1)):")
        else:
            body.append("for step in x.unbind(1):")
        body += lines.indented([*self._step(), "outputs.append(h)"])
        body.append(f"return torch.stack(outputs, 1), {'(h, c)' if is_lstm else 'h'}")
        return [f"def forward(self, x, state=None{', mask=None' * self.is_masked}):", *lines.indented(body)]

    def _masks(self, dropout: str, like: str) -> str:
        mask = f"{dropout}(torch.ones_like({like}))"
        return f"[{mask} for _ in range({self.op.gates})]" if self._is_by_gate else mask

    def _projected_input(self) -> str:
        bias = " + self.biases[0]" if self.biases == 2 else ""
        if not self.op.dropout:
            return f"self.of_input(x){bias}"
        if self.op.masks is ops.DropoutMasks.ONE_FOR_EACH_STEP:
            return f"self.of_input(self.dropout(x)){bias}"
        masks = self._masks("self.dropout", "x[:, :1]")
        return f"by_gate(self.of_input, x, {masks}){bias}" if self._is_by_gate else f"self.of_input(x * {masks}){bias}"

    def _projected_state(self) -> str:
        bias = " + self.biases[1]" if self.biases == 2 else ""
        if not self.op.recurrent_dropout:
            return f"self.of_state(h){bias}"
        return f"by_gate(self.of_state, h, kept){bias}" if self._is_by_gate else f"self.of_state(h * kept){bias}"

    def _dropped_state(self, gate: int) -> str:
        if not self.op.recurrent_dropout:
            return "h"
        return f"h * kept[{gate}]" if self._is_by_gate else "h * kept"

    def _activation(self, x: str) -> str:
        return activated(self.op.activation, Code(x))

    def _gate(self, x: str) -> str:
        return activated(self.op.recurrent_activation, Code(x))

    def _updated(self, state: str, value: str) -> str:
        return f"{state} = torch.where(is_real, {value}, {state})" if self.is_masked else f"{state} = {value}"

    def _step(self) -> list[str]:
        if self.op.cell == "SimpleRNN":
            return [self._updated("h", self._activation(f"step + {self._projected_state()}"))]
        if self.op.cell == "LSTM":
            return [
                f"i, f, candidate, o = (step + {self._projected_state()}).chunk(4, 1)",
                self._updated("c", f"{self._gate('f')} * c + {self._gate('i')} * {self._activation('candidate')}"),
                self._updated("h", f"{self._gate('o')} * {self._activation('c')}"),
            ]
        written = ["z, r, candidate = step.chunk(3, 1)"]
        if self.op.reset_after:
            projected = f"({self._projected_state()})" if self.biases == 2 else self._projected_state()
            written.append(f"of_z, of_r, of_candidate = {projected}.chunk(3, 1)")
            z, r, candidate = "of_z", "of_r", "r * of_candidate"
        else:
            z, r = f"F.linear({self._dropped_state(0)}, of_z)", f"F.linear({self._dropped_state(1)}, of_r)"
            candidate = f"F.linear(r * {self._dropped_state(2)}, of_candidate)"
        kept = self._dropped_state(0) if self.op.drops_the_kept_state else "h"
        return [
            *written,
            f"z = {self._gate(f'z + {z}')}",
            f"r = {self._gate(f'r + {r}')}",
            f"candidate = {self._activation(f'candidate + {candidate}')}",
            self._updated("h", f"z * {kept} + (1 - z) * candidate"),
        ]
