"""Keras's recurrent layers, with masks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tfadam._graph.operations.layers import dense
from tfadam._graph.operations.registry import OPERATIONS, operation
from tfadam._state import Array


class Activation(NamedTuple):
    """An operation on each element, with its attributes."""

    op: str
    attributes: dict[str, float]

    def __call__(self, x: Array) -> Array:
        return OPERATIONS[self.op](x, **self.attributes)

    def __repr__(self) -> str:
        return "".join([self.op, *(f"({name}={value:.4g})" for name, value in self.attributes.items())])


_Step = Callable[[Array, Sequence[Array]], list[Array]]  # from one time's projected input and the states to new states


@operation
def recurrent(
    x: Array,
    *initial_states: Array,
    cell: str,
    kernel: Array,
    recurrent_kernel: Array,
    activation: Activation,
    recurrent_activation: Activation | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    reset_after: bool = False,
    go_backwards: bool = False,
    zero_output_for_mask: bool = False,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
) -> tuple[Array, ...]:
    """Returns the output at every time, in the order of the steps, and then the last states."""
    units, width = recurrent_kernel.shape
    biases = np.zeros((2, width), np.float32)
    if bias is not None:  # a GRU that resets after, and cuDNN's cells, have one for the state too
        biases[: bias.size // width] = bias.reshape(-1, width)
    gate = recurrent_activation or activation

    def lstm(projected: Array, states: Sequence[Array]) -> list[Array]:
        h, c = states
        i, f, candidate, o = np.split(projected + h @ recurrent_kernel + biases[1], 4, axis=-1)
        c = gate(f) * c + gate(i) * activation(candidate)
        return [gate(o) * activation(c), c]

    def gru(projected: Array, states: Sequence[Array]) -> list[Array]:
        (h,) = states
        z, r, candidate = np.split(projected, 3, axis=-1)
        state_z, state_r, state_candidate = np.split(h @ recurrent_kernel + biases[1], 3, axis=-1)
        z, r = gate(z + state_z), gate(r + state_r)
        candidate = candidate + (r * state_candidate if reset_after else (r * h) @ recurrent_kernel[:, 2 * units :])
        return [z * h + (1 - z) * activation(candidate)]

    def simple(projected: Array, states: Sequence[Array]) -> list[Array]:
        return [activation(projected + states[0] @ recurrent_kernel)]

    steps: dict[str, _Step] = {"LSTM": lstm, "GRU": gru, "SimpleRNN": simple}
    states = list(initial_states) or [np.zeros((len(x), units), np.float32)] * (2 if cell == "LSTM" else 1)
    projected = dense(x, kernel, biases[0])
    outputs = [np.zeros_like(states[0])]
    for time in reversed(range(x.shape[1])) if go_backwards else range(x.shape[1]):
        new_states = steps[cell](projected[:, time], states)
        is_present = np.ones((), bool) if mask is None else mask[:, time, None]
        outputs.append(np.where(is_present, new_states[0], outputs[0 if zero_output_for_mask else -1]))
        states = [np.where(is_present, new, old) for new, old in zip(new_states, states)]
    return (np.stack(outputs[1:], axis=1).astype(np.float32), *(each.astype(np.float32) for each in states))


@operation
def from_cudnn(kernel: Array, gates: int) -> Array:
    """Returns a kernel of CuDNNLSTM or CuDNNGRU in Keras's form. They keep each gate's numbers in cuDNN's order."""
    return np.concatenate([each.reshape(each.shape[::-1]).T for each in np.split(kernel, gates, axis=1)], axis=1)
