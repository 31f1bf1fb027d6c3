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
from tfadam._resume import open_points, owner, pairing, run, way_back
from tfadam._resume.corrections import Layouts, Names, misfit
from tfadam._resume.layers import Model
from tfadam._resume.match import Match
from tfadam._resume.open_points import Accept
from tfadam._resume.run import Path
from tfadam._state import Array
from tfadam.checkpoint._read import Contents, StoredAdam
from tfadam.torch import _clocks, _groups, _moments
from tfadam.torch._optimizer import Adam, groups_as_given, our_optimizer
from tfadam.torch._resume import loading
from tfadam.torch._resume.description import describe, tensors_of
from tfadam.torch._resume.host import Torch


def save(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    destination: str | os.PathLike[str],
    *,
    like: Path,
    example: Any = None,
    accept: Accept = (),
    names: Names | None = None,
    layouts: Layouts | None = None,
    force: bool = False,
) -> None:
    """Write a bundle that the TensorFlow program which wrote `like` restores, and trains on from.

    Tensors that the model lacks are copied from `like`. The powers, the counters and `global_step` advance, and
    the rate and the betas are written where `like` has variables for them.

    Args:
        like: A name-based or object-based checkpoint, as `resume` takes it.
        example, names, layouts: As for `resume`. A model that was resumed from `like` does not need them again.
        accept: As for `resume`: the words of the open points in spite of which to write.
        force: Replace a checkpoint at `destination`.
    """
    adam = our_optimizer(optimizer)
    accepted = open_points.accepted_words(accept)
    contents, chosen = run.open_run(like)
    way_back.check_format(contents)
    targets, aliases = tensors_of(model)
    remembered = loading.latest_match(model) if example is None and names is None and layouts is None else None
    if remembered and _still_fits(
        remembered, contents, Model([], {name: tuple(t.shape) for name, t in targets.items()}, aliases, Torch(model))
    ):
        matched = remembered._replace(open_points=[])  # they were accepted then
        state = chosen or _owner(contents, matched)
    else:
        matched, state = pairing.resolve(
            contents, chosen, describe(model, example).model, pairing.Help(names, layouts, accepted=accepted)
        )
    for constant in matched.constants:
        if not np.array_equal(tensors.whole_array(targets[constant.name]), constant.value):
            raise ValueError(
                f"{constant.name!r} has no place in {contents.source.path}, and must keep the value that resume gives "
                "it, frozen. Nothing was written."
            )

    groups = groups_as_given(adam)
    settings = [_groups.settings_of(group) for group in groups]
    clock = _clocks.clock_of(groups[0], settings[0])
    slots = _state.slot_names(amsgrad=any(each.amsgrad for each in settings))
    ours = way_back.Trained(
        weight=lambda name: tensors.whole_array(targets[name]),
        moments={slot: functools.partial(_moment, adam, targets, slot) for slot in slots},
        has_moments={name for name, tensor in targets.items() if adam.state.get(tensor)},
        clock=clock,
        groups=settings,
    )
    way_back.write(destination, contents, state, matched, ours, accepted, force)


def _still_fits(matched: Match, contents: Contents, model: Model) -> bool:
    shapes = {key: stored.shape for key, stored in contents.source.tensors.items()}
    return all(
        link.key in shapes and link.name in model.shapes and not misfit(link, shapes, model) for link in matched.links
    )


def _owner(contents: Contents, matched: Match) -> StoredAdam | None:
    problems: list[str] = []
    state = owner.owner_of(contents, {link.key for link in matched.links}, problems)
    if problems:
        raise pairing.misfit_error(contents, problems)
    return state


def _moment(optimizer: Adam, targets: Mapping[str, Tensor], slot: str, name: str) -> Array:
    moment = optimizer.state.get(targets[name], {}).get(_moments.KEY_OF_SLOT[slot])
    return np.zeros(targets[name].shape, np.float32) if moment is None else tensors.whole_array(moment)
