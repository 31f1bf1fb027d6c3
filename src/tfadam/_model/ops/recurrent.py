"""Keras's recurrent layers, with masks, dropout and states."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tfadam._model.ops.activations import Activation
from tfadam._model.ops.base import Context, NamedTypes, Op, TensorType, Types, checked
from tfadam._model.ops.random import dropout_factor
from tfadam._state import Array

GATES_OF_CELL = {"LSTM": 4, "GRU": 3, "SimpleRNN": 1}
TANH, SIGMOID = Activation("tanh"), Activation("sigmoid")


class DropoutMasks(enum.Enum):
    """Which masks a recurrent layer draws for its dropout. That depends on the version, and on its other settings."""

    ONE_FOR_THE_SEQUENCE = "one mask for the whole sequence"
    ONE_FOR_EACH_GATE = "a mask for each gate, for the whole sequence"
    ONE_FOR_EACH_STEP = "a new mask at each step"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Recurrent(Op):
    """It takes a sequence, and perhaps its first states. It gives each step's output, and then the last states."""

    cell: str = field(repr=False)  # a key of GATES_OF_CELL
    activation: Activation = TANH
    recurrent_activation: Activation = SIGMOID
    reset_after: bool = False
    go_backwards: bool = False
    zero_output_for_mask: bool = False  # otherwise a masked step repeats the output before it
    stateful: bool = False
    dropout: float = 0.0
    recurrent_dropout: float = 0.0
    masks: DropoutMasks = DropoutMasks.ONE_FOR_THE_SEQUENCE
    drops_the_kept_state: bool = False  # whether a GRU's recurrent dropout also hits the share of the state that stays
    is_from_cudnn: bool = False  # whether its kernels are in cuDNN's order

    @property
    def name(self) -> str:
        return self.cell

    @property
    def gates(self) -> int:
        return GATES_OF_CELL[self.cell]

    @property
    def state_count(self) -> int:
        return 2 if self.cell == "LSTM" else 1

    def output_type(self, inputs: Types, named: NamedTypes) -> TensorType:
        batch, length, _ = inputs[0].sizes(3)
        units = named["recurrent_kernel"].sizes(2)[0]
        states = (TensorType((batch, units)),) * self.state_count
        return TensorType(None, items=(TensorType((batch, length, units)), *states))

    def run(
        self,
        context: Context,
        x: Array,
        *first_states: Array,
        kernel: Array,
        recurrent_kernel: Array,
        bias: Array | None = None,
        mask: Array | None = None,
    ) -> tuple[Array, ...]:
        if self.is_from_cudnn:
            kernel, recurrent_kernel = from_cudnn(kernel, self.gates), from_cudnn(recurrent_kernel, self.gates)
        units, width = recurrent_kernel.shape
        checked([*x.shape[:2], width])
        biases = np.zeros((2, width), kernel.dtype)
        if bias is not None:  # a GRU that resets after, and cuDNN's cells, have one for the state too
            biases[: bias.size // width] = bias.reshape(-1, width)
        projected = self._projected(context, x.astype(kernel.dtype, copy=False), kernel) + biases[0]
        state_factors = self._dropout_factors(context, self.recurrent_dropout, (len(x), units))
        step = _CellStep(self, recurrent_kernel, biases[1], state_factors)

        states = list(first_states or (context.earlier_states() if self.stateful else ()))
        states = states or [np.zeros((len(x), units), kernel.dtype)] * self.state_count
        outputs = [np.zeros_like(states[0])]
        for time in reversed(range(x.shape[1])) if self.go_backwards else range(x.shape[1]):
            new_states = step(projected[:, time], states)
            is_present = np.ones((), bool) if mask is None else mask[:, time, None].astype(bool)
            outputs.append(np.where(is_present, new_states[0], outputs[0 if self.zero_output_for_mask else -1]))
            states = [np.where(is_present, new, old) for new, old in zip(new_states, states)]
        if self.stateful:
            context.keep_states(states)
        return (np.stack(outputs[1:], axis=1), *states)

    def _dropout_factors(self, context: Context, rate: float, shape: tuple[int, ...]) -> list[Array]:
        """Returns one for all gates, one for each, or none."""
        count = self.gates if self.masks is DropoutMasks.ONE_FOR_EACH_GATE else 1
        factors = [dropout_factor(context, rate, shape, is_shared=len(shape) == 2) for _ in range(count)]
        return [each for each in factors if each is not None]

    def _projected(self, context: Context, x: Array, kernel: Array) -> Array:
        if self.masks is DropoutMasks.ONE_FOR_EACH_STEP:
            factors = self._dropout_factors(context, self.dropout, x.shape)
        else:
            factors = [each[:, None] for each in self._dropout_factors(context, self.dropout, x[:, 0].shape)]
        return _product(x, kernel, factors)


def _product(x: Array, kernel: Array, factors: Sequence[Array]) -> Array:
    """Returns `x @ kernel`, in which each gate's columns meet `x` under their own dropout."""
    if not factors:
        return x @ kernel
    blocks = np.split(kernel, len(factors), axis=1)
    return np.concatenate([(x * factor) @ block for factor, block in zip(factors, blocks)], axis=-1)


@dataclass
class _CellStep:
    """From one time's projected input and the states to the next states."""

    op: Recurrent
    kernel: Array
    bias: Array
    factors: Sequence[Array]

    def __call__(self, projected: Array, states: Sequence[Array]) -> list[Array]:
        of_state = _product(states[0], self.kernel, self.factors) + self.bias
        if self.op.cell == "LSTM":
            return self._lstm(projected + of_state, c=states[1])
        if self.op.cell == "GRU":
            return self._gru(projected, of_state, h=states[0])
        return [self.op.activation(projected + of_state)]

    def _lstm(self, gates: Array, c: Array) -> list[Array]:
        activation, gate = self.op.activation, self.op.recurrent_activation
        i, f, candidate, o = np.split(gates, 4, axis=-1)
        c = gate(f) * c + gate(i) * activation(candidate)
        return [gate(o) * activation(c), c]

    def _gru(self, of_input: Array, of_state: Array, h: Array) -> list[Array]:
        z, r, candidate = np.split(of_input, 3, axis=-1)
        state_z, state_r, state_candidate = np.split(of_state, 3, axis=-1)
        z, r = self.op.recurrent_activation(z + state_z), self.op.recurrent_activation(r + state_r)
        if self.op.reset_after:
            candidate = candidate + r * state_candidate
        else:
            candidate = candidate + _product(r * h, self.kernel[:, -h.shape[-1] :], self.factors[-1:])
        kept = h * self.factors[0] if self.op.drops_the_kept_state and self.factors else h
        return [z * kept + (1 - z) * self.op.activation(candidate)]


def from_cudnn(kernel: Array, gates: int) -> Array:
    """Returns a kernel of CuDNNLSTM or CuDNNGRU in Keras's form. They keep each gate's numbers in cuDNN's order."""
    return np.concatenate([each.reshape(each.shape[::-1]).T for each in np.split(kernel, gates, axis=1)], axis=1)
