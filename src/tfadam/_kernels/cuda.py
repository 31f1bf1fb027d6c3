"""Dense updates of many tensors in one Triton kernel: the only second copy of the rule.

Every operation is IEEE-rounded and unfused, and subnormals are flushed by hand, as an x86 CPU
flushes them for TensorFlow. Keep the order of operations that of `_rule.update`.
"""

import itertools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tfadam import _rule
from tfadam._kernels import foreach
from tfadam._rule import Form, Number
from tfadam._state import Clock
from tfadam._variants import Settings

BLOCK = 1024
OPTIONS = {"enable_fp_fusion": False, "num_warps": 4}
_GAP, _BEFORE, _INSIDE, _AFTER = map(tl.constexpr, (_rule.GAP, _rule.BEFORE, _rule.INSIDE, _rule.AFTER))
# bfloat16 is rounded in integers, which Triton's interpreter does exactly as a GPU does.
_STORED = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.uint16,
}


@triton.jit
def _flush(x, quadrupled):
    """`quadrupled` is 4x rounded at full precision, which is what decides at the very threshold."""
    threshold: tl.constexpr = 2.0**-1020 if x.dtype == tl.float64 else 2.0**-124
    return tl.where(tl.abs(quadrupled) < tl.full((), threshold, x.dtype), x * 0, x)


@triton.jit
def _add(a, b):
    return _flush(a + b, (a + b) * 4)


@triton.jit
def _subtract(a, b):
    return _flush(a - b, (a - b) * 4)


@triton.jit
def _multiply(a, b):
    return _flush(a * b, (a * 4) * b)


@triton.jit
def _divide(a, b):
    return _flush(_quotient(a, b), _quotient(a * 4, b))


@triton.jit
def _quotient(a, b):
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)  # in float64 the plain forms are IEEE's


@triton.jit
def _sqrt(x):
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def _average(old, new, beta, gain, AVERAGE: tl.constexpr):
    if AVERAGE == _GAP:
        result = _add(old, _multiply(_subtract(new, old), gain))
    else:
        result = _add(_multiply(old, beta), _multiply(new, gain))
    return result


@triton.jit
def _pointer(address, STORED: tl.constexpr, ALIGNED: tl.constexpr):
    pointer = tl.load(address).to(tl.pointer_type(STORED))
    if ALIGNED:  # allows 128-bit loads and stores
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _load(pointers, mask):
    x = tl.load(pointers, mask)
    if x.dtype == tl.uint16:
        x = (x.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        x = x.to(tl.float32)
    return _flush(x, x * 4)


@triton.jit
def _store(pointers, x, mask):
    if pointers.dtype.element_ty == tl.uint16:
        bits = x.to(tl.uint32, bitcast=True)
        x = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    tl.store(pointers, x.to(pointers.dtype.element_ty), mask)


@triton.jit
def _update_block(
    row, count, k, scale, offsets, mask,
    WEIGHT: tl.constexpr, GRADIENT: tl.constexpr, ALIGNED: tl.constexpr, AVERAGE: tl.constexpr,
    DECAY: tl.constexpr, NESTEROV: tl.constexpr, AMSGRAD: tl.constexpr, CLAMPS: tl.constexpr, SCALES: tl.constexpr,
):  # fmt: skip
    alpha, beta1, beta2 = tl.load(k), tl.load(k + 1), tl.load(k + 2)
    gain1, gain2, epsilon = tl.load(k + 3), tl.load(k + 4), tl.load(k + 5)
    decay, decay_rate, limit = tl.load(k + 6), tl.load(k + 7), tl.load(k + 8)
    gs = _pointer(row + 2 * count, GRADIENT, ALIGNED) + offsets
    ws = _pointer(row + 3 * count, WEIGHT, ALIGNED) + offsets
    ms = _pointer(row + 4 * count, alpha.dtype, ALIGNED) + offsets
    vs = _pointer(row + 5 * count, alpha.dtype, ALIGNED) + offsets
    g, w, m, v = _load(gs, mask), _load(ws, mask), _load(ms, mask), _load(vs, mask)

    if CLAMPS:
        g = tl.where(g > limit, limit, tl.where(g < -limit, -limit, g))
    if SCALES:
        g = _multiply(g, tl.load(scale))
    if DECAY == _BEFORE:
        w = _subtract(w, _multiply(_multiply(w, decay), decay_rate))
    m = _average(m, g, beta1, gain1, AVERAGE)
    v = _average(v, _multiply(g, g), beta2, gain2, AVERAGE)
    _store(ms, m, mask)
    _store(vs, v, mask)
    if AMSGRAD:
        vhats = _pointer(row + 6 * count, alpha.dtype, ALIGNED) + offsets
        v = tl.maximum(_load(vhats, mask), v, propagate_nan=tl.PropagateNan.ALL)
        _store(vhats, v, mask)
    if NESTEROV:
        m = _add(_multiply(g, gain1), _multiply(m, beta1))
    root = _add(_sqrt(v), epsilon)
    if DECAY == _INSIDE:
        w = _subtract(w, _multiply(_add(_divide(m, root), _multiply(w, decay)), alpha))
    else:
        w = _subtract(w, _divide(_multiply(m, alpha), root))
    if DECAY == _AFTER:
        w = _subtract(w, _multiply(_multiply(w, decay), decay_rate))
    _store(ws, w, mask)


@triton.jit(do_not_specialize=["count"])
def kernel(
    table, count, k, scales, SIZE: tl.constexpr, DEPTH: tl.constexpr,
    WEIGHT: tl.constexpr, GRADIENT: tl.constexpr, ALIGNED: tl.constexpr, AVERAGE: tl.constexpr,
    DECAY: tl.constexpr, NESTEROV: tl.constexpr, AMSGRAD: tl.constexpr, CLAMPS: tl.constexpr, SCALES: tl.constexpr,
):  # fmt: skip
    """`table` has `count` words for each of: first block, length, and the addresses of g, w, m, v, vhat."""
    block, tensor = tl.program_id(0), 0
    for level in tl.static_range(DEPTH):  # bisect for the tensor that owns this block
        probe = tl.minimum(tensor + (1 << (DEPTH - 1 - level)), count - 1)
        tensor = tl.where(tl.load(table + probe) <= block, probe, tensor)
    row = table + tensor
    start, length = (block - tl.load(row)) * SIZE, tl.load(row + count)
    offsets = start + tl.arange(0, SIZE)
    if start + SIZE <= length:  # without a mask, accesses are vectorised
        _update_block(row, count, k, scales + tensor, offsets, None,
                      WEIGHT, GRADIENT, ALIGNED, AVERAGE, DECAY, NESTEROV, AMSGRAD, CLAMPS, SCALES)  # fmt: skip
    else:
        _update_block(row, count, k, scales + tensor, offsets, offsets < length,
                      WEIGHT, GRADIENT, ALIGNED, AVERAGE, DECAY, NESTEROV, AMSGRAD, CLAMPS, SCALES)  # fmt: skip


def constants(form: Form, weight: torch.dtype, gradient: torch.dtype, count: int, aligned: bool) -> dict[str, Any]:
    flags = {name.upper(): value for name, value in form._asdict().items() if name != "present"}
    layout = {"SIZE": BLOCK, "DEPTH": count.bit_length(), "ALIGNED": aligned}
    return flags | layout | {"WEIGHT": _STORED[weight], "GRADIENT": _STORED[gradient]}


class Flat(NamedTuple):
    """As `foreach.Dense`, where each variable's tensors fill blocks of memory in the same order."""

    states: list[list[torch.Tensor]]
    gradients: list[torch.Tensor]

    def apply(self, settings: Settings, clock: Clock, scale: Number) -> None:
        (weights, moment, *_), count = self.states[0], len(self.states)
        lengths = [gradient.numel() for gradient in self.gradients]
        *firsts, blocks = itertools.accumulate((-(-length // BLOCK) for length in lengths), initial=0)
        addresses = [tensor.data_ptr() for column in (self.gradients, *zip(*self.states)) for tensor in column]
        table = _upload([*firsts, *lengths, *addresses], torch.int64, moment.device)

        k = foreach.coefficients(settings, clock, moment)
        scalars = _upload([0.0 if torch.is_tensor(x) else float(x) for x in k], moment.dtype, moment.device)
        for index, value in enumerate(k):
            if torch.is_tensor(value):
                scalars[index] = value
        scales = scale.to(moment) if torch.is_tensor(scale) else moment.new_full((count,), scale)

        aligned = not any(address % 16 for address in addresses)
        fixed = constants(settings.form(), weights.dtype, self.gradients[0].dtype, count, aligned)
        with torch.cuda.device_of(moment):
            kernel[(blocks,)](table, count, scalars, scales, **fixed, **OPTIONS)


def _upload(values: list[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Through pinned memory, so that the host does not wait."""
    pinned = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return pinned.to(device, non_blocking=True)
