"""`save`: a torch run under the names and layouts of a TensorFlow checkpoint, so that TensorFlow trains on."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tfadam import _state
from tfadam._backends.torch import tensors
from tfadam._resume import Accept, Layouts, Names, RunPath, Trained, write_back
from tfadam._state import Array
from tfadam.torch import _clocks, _groups, _moments
from tfadam.torch._optimizer import Adam, groups_as_given, our_optimizer
from tfadam.torch._resume import loading
from tfadam.torch._resume.description import describe, tensors_of


def save(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    destination: str | os.PathLike[str],
    *,
    like: RunPath,
    example: Any = None,
    accept: Accept = (),
    names: Names | None = None,
    layouts: Layouts | None = None,
    force: bool = False,
) -> None:
    """Writes a bundle that the TensorFlow program which wrote `like` restores, and trains on from.

    Tensors that the model lacks are copied from `like`. The powers, the counters and `global_step` advance, and
    the rate and the betas are written where `like` has variables for them.

    >>> import tfadam
    >>> model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
    >>> optimizer = tfadam.torch.resume(model, "examples/run/model.ckpt")
    >>> model(torch.ones(1, 1, 8, 8)).sum().backward()
    >>> optimizer.step()
    >>> save(model, optimizer, "back/model.ckpt", like="examples/run/model.ckpt")
    >>> print(tfadam.checkpoint.read("back/model.ckpt").tensors["global_step"])
    11

    Args:
        like: A name-based or object-based checkpoint, as `resume` takes it.
        example, names, layouts: As for `resume`. A model that was resumed from `like` does not need them again.
        accept: As for `resume`: the words of the open points in spite of which to write.
        force: Replace a checkpoint at `destination`.
    """
    adam = our_optimizer(optimizer)
    targets, _ = tensors_of(model)
    loading.check_is_of_the_model(adam, targets)
    groups = groups_as_given(adam)
    settings = [_groups.settings_of(group) for group in groups]
    clock = _clocks.of(groups[0]).seeded(settings[0])
    slots = _state.slot_names(amsgrad=any(each.amsgrad for each in settings))
    ours = Trained(
        shapes={name: tuple(tensor.shape) for name, tensor in targets.items()},
        weight=lambda name: tensors.whole_array(targets[name]),
        moments={slot: functools.partial(_moment, adam, targets, slot) for slot in slots},
        has_moments={name for name, tensor in targets.items() if adam.state.get(tensor)},
        clock=clock,
        groups=settings,
    )
    write_back(
        destination,
        like,
        ours,
        latest=loading.latest_pairing(model) if example is None and names is None and layouts is None else None,
        describe=lambda: describe(model, example).port,
        names=names,
        layouts=layouts,
        accept=accept,
        force=force,
    )


def _moment(optimizer: Adam, targets: Mapping[str, Tensor], slot: str, name: str) -> Array:
    moment = optimizer.state.get(targets[name], {}).get(_moments.KEY_OF_SLOT[slot])
    return np.zeros(targets[name].shape, np.float32) if moment is None else tensors.whole_array(moment)
