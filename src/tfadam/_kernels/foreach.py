"""The rule in torch's tensor operations, for any device. Nothing here waits for the device."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tfadam import _rule
from tfadam._rule import Coefficients, Form, Number, Ops
from tfadam._state import Clock
from tfadam._variants import HOST, Settings

_BUCKET = 1 << 24  # elements updated together; bounds the temporaries


class _Many:
    """Tensors that take each operator together, in one `foreach` call."""

    __array_ufunc__ = None

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = list(tensors)

    def call(self, operation: Callable[..., Any], other: Number) -> "_Many":
        if not torch.is_tensor(other):
            other = other.tensors if isinstance(other, _Many) else float(other)
        return _Many(operation(self.tensors, other))

    def __add__(self, other: Number) -> "_Many":
        return self.call(torch._foreach_add, other)

    def __sub__(self, other: Number) -> "_Many":
        return self.call(torch._foreach_sub, other)

    def __mul__(self, other: Number) -> "_Many":
        return self.call(torch._foreach_mul, other)

    def __truediv__(self, other: Number) -> "_Many":
        if not isinstance(other, _Many):  # CUDA would multiply by the reciprocal of a host scalar
            other = _Many([torch.full_like(tensor, float(other)) for tensor in self.tensors])
        return self.call(torch._foreach_div, other)


def exact_sqrt(tensor: torch.Tensor) -> torch.Tensor:
    """torch's CPU root is often one ULP off. NumPy's, like CUDA's, is correctly rounded."""
    return torch.as_tensor(np.sqrt(tensor.detach().numpy())) if tensor.is_cpu else tensor.sqrt()


TENSOR_OPS = Ops(exact_sqrt, _rule.unguarded, torch.clamp_min, torch.clamp_max)


def _sqrt(many: _Many) -> _Many:
    tensors = many.tensors
    return _Many([exact_sqrt(tensor) for tensor in tensors] if tensors[0].is_cpu else torch._foreach_sqrt(tensors))


_OPS = Ops(
    _sqrt,
    _rule.unguarded,
    lambda many, other: many.call(torch._foreach_maximum, other),
    lambda many, other: many.call(torch._foreach_minimum, other),
)


@contextlib.contextmanager
def flushing_subnormals(device: torch.device) -> Iterator[None]:
    """On the CPU, flush as TensorFlow does. The mode belongs to one thread, so only this one computes."""
    if device.type != "cpu":
        yield
        return
    threads, was_flushing = torch.get_num_threads(), sys.float_info.min / 2 == 0
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
        torch.set_num_threads(threads)


def coefficients(settings: Settings, clock: Clock, moment: torch.Tensor, sparse: bool = False) -> Coefficients:
    """Host scalars; but what derives from a learning rate on a device stays there."""
    host = HOST[np.dtype(np.float64 if moment.dtype == torch.float64 else np.float32)]
    if not torch.is_tensor(settings.learning_rate):
        return settings.coefficients(host, *clock, sparse)

    def cast(value: Number) -> Number:
        return _Many([value.reshape(()).to(moment)]) if torch.is_tensor(value) else host.cast(value)

    k = settings.coefficients(host._replace(cast=cast, ops=_OPS._replace(sqrt=host.ops.sqrt)), *clock, sparse)
    return Coefficients(*(value.tensors[0] if isinstance(value, _Many) else value for value in k))


class Dense(NamedTuple):
    """Real variables on one device, with one dtype. Each is given as [w, m, v] and perhaps vhat."""

    states: list[list[torch.Tensor]]
    gradients: list[torch.Tensor]

    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None:
        moment, form = self.states[0][1], settings.form()
        k = coefficients(settings, clock, moment)
        with flushing_subnormals(moment.device):
            for bucket in _buckets(self.gradients):
                g = _Many([gradient.to(moment.dtype) for gradient in self.gradients[bucket]])
                scales = _Many(scale[bucket].to(moment).unbind()) if torch.is_tensor(scale) else scale
                _update(form, k, self.states[bucket], _rule.clip(form, k, _OPS, g, scales))


class Sparse(NamedTuple):
    """One variable, and slices of its gradient at `indices`, which has a row for each leading axis."""

    state: list[torch.Tensor]
    values: torch.Tensor
    indices: torch.Tensor

    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None:
        moment, where = self.state[1], tuple(self.indices)
        form, absent = settings.form(sparse=True), settings.absent_form()
        k = coefficients(settings, clock, moment, sparse=True)
        rows = where[0]
        for size, index in zip(moment.shape[1:], where[1:]):
            rows = rows * size + index
        # Duplicates all get their row's total and write the same result. Dropping them needs a sync.
        places = torch.searchsorted(rows.sort().values, rows.contiguous())
        with flushing_subnormals(moment.device):
            scale = scale.reshape(()).to(moment) if torch.is_tensor(scale) else scale
            (slices,) = _rule.clip(form, k, _OPS, _Many([self.values.to(moment.dtype)]), scale).tensors
            totals = torch.zeros_like(slices).index_put_((places,), slices, accumulate=True)
            batch = [tensor[where] for tensor in self.state]
            _update(form, k, [batch], _Many([totals[places]]))
            if absent is not None:
                _update(absent, k, [self.state], None)
            for tensor, updated in zip(self.state, batch):
                tensor[where] = updated


def _update(form: Form, k: Coefficients, states: list[list[torch.Tensor]], g: _Many | None) -> None:
    columns = [list(column) for column in zip(*states)]
    w = _Many([weights.to(m.dtype) for weights, m in zip(*columns[:2])])
    m, v, vhat = _Many(columns[1]), _Many(columns[2]), _Many(columns[-1])
    for column, updated in zip(columns, _rule.update(form, k, _OPS, w, m, v, vhat, g)):
        torch._foreach_copy_(column, updated.tensors)


def _buckets(tensors: list[torch.Tensor]) -> Iterator[slice]:
    start = elements = 0
    for stop, tensor in enumerate(tensors, 1):
        elements += tensor.numel()
        if elements >= _BUCKET or stop == len(tensors):
            yield slice(start, stop)
            start, elements = stop, 0
