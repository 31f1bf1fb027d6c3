"""The factor that norm clipping gives each gradient. The update applies it; `.grad` is only read."""

from typing import Any

import torch

from tfadam import _rule
from tfadam._kernels import cpu
from tfadam._kernels.foreach import TENSOR_OPS
from tfadam._kernels.openmp import TEAM
from tfadam._variants import Settings
from tfadam.torch import _tensors


@torch.no_grad()
def scales(groups: list[tuple[Settings, list[torch.Tensor], bool]]) -> list[torch.Tensor | None]:
    """For each group, given as its settings, its gradients and whether it uses kernels."""
    limits = {settings.global_clipnorm for settings, _, _ in groups}
    if len(limits) > 1:
        raise ValueError(
            f"the groups have different values of global_clipnorm: {limits}. It is one limit on all "
            "gradients, so set it on the optimizer. Nothing was changed."
        )
    squares = [_squares(*group) if group[0].clips_norm and group[1] else None for group in groups]
    present = [each for each in squares if each is not None]
    if (limit := limits.pop()) is None or not present:
        return [
            None if each is None else _rule.norm_scale(TENSOR_OPS, each, float(settings.clipnorm))
            for each, (settings, _, _) in zip(squares, groups)
        ]
    total = _joined(present).sum()
    scale = _rule.global_norm_scale(TENSOR_OPS, total, float(limit))
    return [None if each is None else scale.expand(len(each)) for each in squares]


def _squares(settings: Settings, gradients: list[torch.Tensor], kernels: bool) -> torch.Tensor:
    """The sum of squares of each whole gradient, over all of its shards."""
    values = list(map(_tensors.gradient_values, gradients))
    dtype = values[0].dtype
    if kernels and all(g.dtype == dtype and _tensors.is_plain_cpu(g) and _tensors.is_compact(g) for g in values):
        lengths, addresses = [g.numel() for g in values], cpu.column([g.data_ptr() for g in values])
        squares = torch.from_numpy(cpu.flat_squares(_tensors.DTYPE_NAMES[dtype], lengths, addresses, settings, TEAM))
    else:
        squares = _joined([_square(g, settings, kernels) for g in values])

    sharded: dict[Any, list[int]] = {}
    for index, gradient in enumerate(gradients):
        for axis, placement in enumerate(getattr(gradient, "placements", ())):
            if not placement.is_replicate():
                sharded.setdefault(gradient.device_mesh.get_group(axis), []).append(index)
    for processes, indices in sharded.items():
        parts = torch.stack([squares[index] for index in indices])
        torch.distributed.all_reduce(parts, group=processes)
        torch._foreach_copy_([squares[index] for index in indices], parts.unbind())
    return squares


def _square(g: torch.Tensor, settings: Settings, kernels: bool) -> torch.Tensor:
    if kernels and _tensors.is_plain_cpu(g):
        return torch.from_numpy(cpu.strided_squares(_tensors.as_array(g), settings, TEAM))
    if settings.clipvalue is not None:
        g = g.clamp(-settings.clipvalue, settings.clipvalue)
    # On an accelerator, a float64 norm would copy the gradient.
    dtype = torch.float64 if g.is_cpu else torch.promote_types(g.dtype, torch.float32)
    return torch.linalg.vector_norm(g, dtype=dtype).square()[None]


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """On an accelerator if any part is, so that it need not wait."""
    home = next((part for part in parts if not part.is_cpu), parts[0])
    return torch.cat([part.to(home) for part in parts])
