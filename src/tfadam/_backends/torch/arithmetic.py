"""The rule's operations on tensors and on lists of them. Each rounds once, and none waits for a device."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from tfadam import _coefficients, _rule
from tfadam._backends.torch import compat, tensors
from tfadam._clock import Clock
from tfadam._rule import Coefficients, Number, Ops
from tfadam._settings import Settings


class TensorList:
    """Tensors that take each operator together, in one `foreach` call."""

    __array_ufunc__ = None  # a NumPy scalar must not try to make an array of this

    def __init__(self, members: Iterable[Tensor]) -> None:
        self.members = list(members)

    def combined(self, operation: Callable[..., Iterable[Tensor]], other: Number) -> "TensorList":
        if isinstance(other, TensorList):
            other = other.members
        elif not isinstance(other, Tensor):
            other = float(other)
        return TensorList(operation(self.members, other))

    def __add__(self, other: Number) -> "TensorList":
        return self.combined(compat.foreach_add, other)

    def __sub__(self, other: Number) -> "TensorList":
        return self.combined(compat.foreach_sub, other)

    def __mul__(self, other: Number) -> "TensorList":
        return self.combined(compat.foreach_mul, other)

    def __truediv__(self, other: Number) -> "TensorList":
        if not isinstance(other, TensorList):  # CUDA would multiply by the reciprocal of a host scalar
            other = TensorList(torch.full_like(member, float(other)) for member in self.members)
        return self.combined(compat.foreach_div, other)


def _sqrt(tensor: Tensor) -> Tensor:
    """Returns the correctly rounded root.

    torch's CPU root is often one ULP off. NumPy's, like CUDA's, is correctly rounded.
    """
    if not tensor.is_cpu:
        return tensor.sqrt()
    if tensors.is_plain_memory(tensor):
        return torch.as_tensor(np.sqrt(tensor.detach().numpy()))
    return tensor.double().sqrt().to(tensor.dtype)


def _sqrt_of_each(values: TensorList) -> TensorList:
    return TensorList(map(_sqrt, values.members) if values.members[0].is_cpu else compat.foreach_sqrt(values.members))


TENSOR_OPS = Ops(sqrt=_sqrt, guard=_rule.unguarded, maximum=torch.clamp_min, minimum=torch.clamp_max)
LIST_OPS = Ops(
    sqrt=_sqrt_of_each,
    guard=_rule.unguarded,
    maximum=lambda values, other: values.combined(compat.foreach_maximum, other),
    minimum=lambda values, other: values.combined(compat.foreach_minimum, other),
)


@contextlib.contextmanager
def flushing_subnormals(device: torch.device) -> Iterator[None]:
    """Flushes subnormals on the CPU, as TensorFlow does. The mode belongs to one thread, so only this one computes."""
    if device.type != "cpu":
        yield
        return
    threads = torch.get_num_threads()
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
        torch.set_num_threads(threads)


def coefficients(settings: Settings, clock: Clock, moment: Tensor, sparse: bool = False) -> Coefficients:
    """Returns the scalars in the dtype of `moment`. What derives from a tensor is computed on the device."""
    host_math = _coefficients.host_math(tensors.DTYPE_NAMES[moment.dtype])
    if not any(isinstance(value, Tensor) for value in (settings.learning_rate, settings.weight_decay, *clock)):
        return _coefficients.coefficients(settings, host_math, clock, sparse)

    def cast(value: Number) -> Tensor:
        if isinstance(value, Tensor):
            return value.reshape(()).to(moment.device, moment.dtype)
        return torch.full((), float(value), dtype=moment.dtype, device=moment.device)  # a kernel, not a copy

    on_device = _coefficients.coefficients(settings, _coefficients.traced_math(TENSOR_OPS, cast, torch), clock, sparse)
    constants = _coefficients.uncorrected_coefficients(
        settings._replace(learning_rate=0.0, weight_decay=0.0), host_math
    )
    return constants._replace(
        step_size=on_device.step_size, weight_decay=on_device.weight_decay, decay_scale=on_device.decay_scale
    )


def on_host(value: Number) -> Number:
    """Returns a tensor as the NumPy scalar that the settings take. Anything else stays as it is."""
    if not isinstance(value, Tensor):
        return value
    return np.asarray(value.tolist(), np.float64 if value.dtype == torch.float64 else np.float32)[()]
