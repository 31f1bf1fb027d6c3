"""Launching the Triton kernel: its table of addresses, and its scalars."""

import functools
from collections import deque
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from tfadam._backends.torch import arithmetic
from tfadam._backends.torch.executors import operations, trial, triton_kernel
from tfadam._backends.torch.executors.triton_kernel import BLOCK_SIZE, Specialisation
from tfadam._backends.torch.tensors import address
from tfadam._clock import Clock
from tfadam._rule import Coefficients, Number, Options, VariableState
from tfadam._settings import Settings
from tfadam._state import Array

# bfloat16 is rounded in integers, which Triton's interpreter does exactly as a GPU does.
_ELEMENT_TYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.uint16,
}
_KNOWN_OPTIONS = [name for name in Specialisation._fields if name in Options._fields]


def constants(
    options: Options, weight: torch.dtype, gradient: torch.dtype, rows: int, is_aligned: bool
) -> dict[str, object]:
    """Returns the kernel's compile-time arguments."""
    if not options.uses_only(_KNOWN_OPTIONS):
        raise ValueError(f"the Triton kernel does not implement {options}. Leave fused unset.")
    known = {name: getattr(options, name) for name in _KNOWN_OPTIONS}
    return {
        "W_TYPE": _ELEMENT_TYPES[weight],
        "G_TYPE": _ELEMENT_TYPES[gradient],
        "FIXED": Specialisation(is_aligned=is_aligned, search_depth=rows.bit_length(), **known),
    }


class _AddressTable:
    """The kernel's rows. They go to the device again only when a gradient has moved."""

    def __init__(self, states: list[VariableState[Tensor]]) -> None:
        lengths = np.array([state.w.numel() for state in states], np.int64)
        blocks = (lengths + BLOCK_SIZE - 1) // BLOCK_SIZE
        self.block_count = int(blocks.sum())
        self._rows = np.zeros(len(states), triton_kernel.ROW)
        self._rows["first_block"] = np.cumsum(blocks) - blocks
        self._rows["length"] = lengths
        for field, column in zip(VariableState._fields, zip(*(state.tensors() for state in states))):
            self._rows[field] = list(map(address, column))
        self._gradient_addresses: list[int] = []
        self._on_device: Tensor | None = None
        self.is_aligned = False

    def on_device(self, gradients: list[Tensor]) -> Tensor:
        addresses = list(map(address, gradients))
        if self._on_device is None or addresses != self._gradient_addresses:
            self._gradient_addresses = addresses
            self._rows["gradient"] = addresses
            self.is_aligned = not any((self._rows[field] % 16).any() for field in (*VariableState._fields, "gradient"))
            self._on_device = _upload(self._rows.view(np.int64), gradients[0].device)
        return self._on_device


class TritonBatch:
    """Variables on one device whose tensors each fill a block of memory, in the same order."""

    def __init__(
        self, states: list[VariableState[Tensor]], gradients: list[Tensor], table: _AddressTable | None = None
    ) -> None:
        self._states = states
        self._gradients = gradients
        self._table = table or _AddressTable(states)

    def recipe(self) -> "functools.partial[TritonBatch]":
        return functools.partial(TritonBatch, table=self._table)

    def sums_of_squares(self, settings: Settings) -> Tensor:
        return operations.sums_of_squares(self._gradients, settings)

    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None:
        first = self._states[0]
        count = len(self._states)
        if trial.is_capturing(first.w.device):  # a graph would replay this step's uploads
            operations.DenseBatch(self._states, self._gradients).apply(settings, clock, scale)
            return
        with torch.cuda.device_of(first.m):
            table = self._table.on_device(self._gradients)
            scalars = _on_device(arithmetic.coefficients(settings, clock, first.m), like=first.m)
            if isinstance(scale, Tensor):
                scales = scale.to(first.m).expand(count).contiguous()
            else:
                scales = first.m.new_full((count,), scale)
            fixed = constants(
                settings.options(), first.w.dtype, self._gradients[0].dtype, count, self._table.is_aligned
            )
            launch = triton_kernel.kernel[(self._table.block_count,)]
            launch(table, count, scalars, scales, **fixed, **triton_kernel.COMPILER_OPTIONS)


def _on_device(scalars: Coefficients, like: Tensor) -> Tensor:
    known_to_host = [0.0 if isinstance(value, Tensor) else value for value in scalars]
    vector = _upload(np.array(known_to_host, np.float64 if like.dtype == torch.float64 else np.float32), like.device)
    for position, value in enumerate(scalars):
        if isinstance(value, Tensor):
            vector[position] = value
    return vector


class _Upload(NamedTuple):
    source: Tensor
    finished: torch.cuda.Event


_uploads_under_way: deque[_Upload] = deque()


def _upload(array: Array, device: torch.device) -> Tensor:
    """Copies an array to the device through pinned memory, so that the host does not wait.

    That must outlive the copy.
    """
    if device.type != "cuda":  # Triton's interpreter
        return torch.from_numpy(array.copy())
    while _uploads_under_way and _uploads_under_way[0].finished.query():
        _uploads_under_way.popleft()
    pinned = torch.from_numpy(array).pin_memory()
    uploaded = pinned.to(device, non_blocking=True)
    _uploads_under_way.append(_Upload(pinned, torch.cuda.current_stream(device).record_event()))
    return uploaded
