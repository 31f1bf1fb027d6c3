"""The trial step that a kernel must pass on a device before it touches a user's weights.

Our use of torch's fused kernel is undocumented, and Triton's code depends on the compiler at hand. So each takes one
tiny step beside the exact operations, once for each device and process. No other step waits for a device.
"""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from tfadam._backends.torch.executors import operations
from tfadam._clock import Clock
from tfadam._rule import Number, VariableState
from tfadam._settings import Settings


class _Batch(Protocol):
    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None: ...


Kernel: TypeAlias = Callable[[list[VariableState[Tensor]], list[Tensor]], _Batch]

# An epsilon this large shows where it is added, and a first step shows any bias correction of the kernel's own.
_SETTINGS = Settings(learning_rate=0.5, beta1=0.75, beta2=0.875, epsilon=0.25)
_LENGTH = 67  # a vectorised body and a tail
_RELATIVE_TOLERANCE = 1e-5

_faults: dict[tuple[Kernel, torch.device], str | None] = {}


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_postponed(kernel: Kernel, device: torch.device) -> bool:
    """Whether the trial is still to come and cannot run now: a CUDA graph must not hold it, or wait for it."""
    return (kernel, device) not in _faults and is_capturing(device)


def fault_of(kernel: Kernel, device: torch.device) -> str | None:
    """Returns what went wrong in the trial step, or None if the kernel passed."""
    if device.type == "meta":  # it has no numbers to compare
        return None
    if (kernel, device) not in _faults:
        _faults[kernel, device] = _try(kernel, device)
    return _faults[kernel, device]


@torch.no_grad()
def _try(kernel: Kernel, device: torch.device) -> str | None:
    expected = _state_after_a_step(operations.DenseBatch, device)
    try:
        actual = _state_after_a_step(kernel, device)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError) as error:
        return f"it raised {type(error).__name__}: {error}"
    if not torch.allclose(actual, expected, rtol=_RELATIVE_TOLERANCE, atol=0):
        return "it disagrees with the exact operations"
    return None


def _state_after_a_step(kernel: Kernel, device: torch.device) -> Tensor:
    ramp = torch.linspace(1, 2, _LENGTH, dtype=torch.float32, device=device)
    state = VariableState(w=-ramp, m=ramp / 2, v=ramp / 4)
    kernel([state], [3 - ramp]).apply(_SETTINGS, Clock.after(0, _SETTINGS), scale=1.0)
    return torch.stack(state.tensors())
