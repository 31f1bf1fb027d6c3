"""The factor that norm clipping gives each gradient. The update applies it; `.grad` is only read."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from tfadam._backends.torch import compat, tensors
from tfadam._backends.torch.arithmetic import TENSOR_OPS
from tfadam._backends.torch.dispatch import GroupStep
from tfadam._gradients import clipping

_clips_by_norm = operator.attrgetter("settings.clips_by_norm")


def scales(groups: Sequence[GroupStep]) -> list[Tensor | None]:
    """Returns, for each group, a vector with a factor for each gradient, one factor for all, or None."""
    if not any(map(_clips_by_norm, groups)):
        return [None] * len(groups)
    limits = {group.settings.global_clipnorm for group in groups}
    if len(limits) > 1:
        raise ValueError(
            f"the groups have different values of global_clipnorm: {limits}. It is one limit on all "
            "gradients, so set it on the optimizer. Nothing was changed."
        )
    (global_limit,) = limits
    sums = [_sums_of_squares(group) if group.settings.clips_by_norm and group.tasks else None for group in groups]
    if global_limit is None:
        return [
            None if each is None else clipping.scale_within(TENSOR_OPS, each, float(group.settings.clipnorm))
            for group, each in zip(groups, sums)
        ]
    present = [each for each in sums if each is not None]
    if not present:
        return sums
    total = torch.cat(_on_one_device(present)).sum()
    scale = clipping.global_scale_within(TENSOR_OPS, total, float(global_limit))
    return [scale for _ in groups]


@torch.no_grad()
def _sums_of_squares(group: GroupStep) -> Tensor:
    """Returns the sum of squares of each whole gradient, over all of its shards."""
    by_task = _on_one_device([task.sums_of_squares(group.settings) for task in group.tasks])
    if len(by_task) == 1:
        sums = by_task[0]
    else:
        by_member: dict[int, Tensor] = {}
        for task, vector in zip(group.tasks, by_task):
            by_member.update(zip(task.members, vector.unbind()))
        sums = torch.stack([by_member[member] for member in sorted(by_member)])
    _add_other_shards(sums, group.gradients)
    return torch.stack(clipping.joined(sums.unbind(), group.variables)) if group.variables else sums


def _add_other_shards(sums: Tensor, gradients: Sequence[Tensor]) -> None:
    sharded_over: dict[torch.distributed.ProcessGroup, list[int]] = {}
    for member, gradient in enumerate(gradients):
        if not tensors.is_distributed(gradient):
            continue
        for axis, placement in enumerate(gradient.placements):
            if not placement.is_replicate():
                sharded_over.setdefault(gradient.device_mesh.get_group(axis), []).append(member)
    for processes, members in sharded_over.items():
        own = [sums[member] for member in members]
        totals = torch.stack(own)
        torch.distributed.all_reduce(totals, group=processes)
        compat.foreach_copy_(own, totals.unbind())


def _on_one_device(parts: list[Tensor]) -> list[Tensor]:
    """Moves the parts to one device: an accelerator if any part is on one, so that it need not wait."""
    home = next((part for part in parts if not part.is_cpu), parts[0])
    return [part.to(home) for part in parts]
