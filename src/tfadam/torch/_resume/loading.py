"""Following a finished pairing into a model and its optimizer, one stored tensor at a time."""

import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tfadam._backends.torch import tensors
from tfadam._resume import Pairing
from tfadam._resume.port import Link, Share, assembled, links_by_name, placed_values
from tfadam._state import Array
from tfadam.torch import _groups, _moments
from tfadam.torch._optimizer import Adam
from tfadam.torch._resume import containers
from tfadam.torch._resume.description import Described

_latest_pairings: weakref.WeakKeyDictionary[nn.Module, Pairing] = weakref.WeakKeyDictionary()


def latest_pairing(model: nn.Module) -> Pairing | None:
    """Returns how this model was last filled. `save` runs it backwards, and so needs no example or names again."""
    return _latest_pairings.get(containers.unwrapped(model))


def check_is_of_the_model(optimizer: Adam, targets: Mapping[str, Tensor]) -> None:
    own = set(map(id, targets.values()))
    if own.isdisjoint(id(member.param) for member in _groups.members(optimizer.param_groups)):
        raise ValueError(
            "the optimizer has none of this model's parameters. Build it from model.parameters(), after any copy of "
            "the model. Nothing was changed."
        )


def check_can_be_filled(targets: Mapping[str, Tensor], pairing: Pairing) -> None:
    for link in pairing.links:
        if targets[link.name].is_meta:
            raise ValueError(
                f"{link.name!r} is on the meta device, and has no memory. Call to_empty first. Nothing was changed."
            )


@torch.no_grad()
def fill_weights(
    model: nn.Module, targets: Mapping[str, Tensor], pairing: Pairing, weights: Mapping[str, Array]
) -> None:
    for name, links in links_by_name(pairing.links).items():
        _fill(targets[name], links, weights, are_weights=True)
    for fixed in pairing.fixed:
        target = targets[fixed.name]
        target.copy_(tensors.placed_like(torch.from_numpy(fixed.value), target))
    _latest_pairings[containers.unwrapped(model)] = pairing._replace(correspondence=None)  # which holds the model


def set_clipnorm_shares(optimizer: Adam, described: Described, shares: Mapping[str, Sequence[Share]]) -> None:
    by_identity = {
        id(described.tensors[name]): tuple(map(tuple, own))  # as plain data, for the state dict
        for name, own in shares.items()
        if described.port.host.can_clip(own)
    }
    for group in optimizer.param_groups:
        if any(id(param) in by_identity for param in group["params"]):
            group[_groups.SHARES_KEY] = tuple(by_identity.get(id(param), ()) for param in group["params"])


@torch.no_grad()
def load_moments(
    optimizer: Adam,
    targets: Mapping[str, Tensor],
    links: Mapping[str, Sequence[Link]],
    moments: Mapping[str, Mapping[str, Array]],
) -> None:
    """Fills the optimizer's moments. What TensorFlow never updated starts from zero, at its first gradient."""
    names = {id(tensor): name for name, tensor in targets.items()}
    optimizer.state.clear()
    for member in _groups.members(optimizer.param_groups):
        own_links = links.get(names.get(id(member.param), ""))
        if not own_links:
            continue
        state = _moments.ensure(optimizer.state[member.param], member.name, member.param, member.group["amsgrad"])
        for slot, stored in moments.items():
            if getattr(state, slot) is not None:
                _fill(getattr(state, slot), own_links, stored, are_weights=False)


def _fill(target: Tensor, links: Sequence[Link], stored: Mapping[str, Array], are_weights: bool) -> None:
    if tensors.is_distributed(target):
        whole = _as_tensor(assembled(links, stored.__getitem__, tuple(target.shape), are_weights))
        target.copy_(tensors.placed_like(whole.contiguous(), target))
        return
    for link, value in placed_values(links, stored.__getitem__, are_weights):
        if link.where:
            where = tuple(index if isinstance(index, slice) else torch.from_numpy(index) for index in link.where)
            target[where] = _as_tensor(value).to(target.device, target.dtype)
        else:
            target.copy_(_as_tensor(value))
        del value  # before the next is read


def _as_tensor(array: Array) -> Tensor:
    """Returns a view, wherever torch can have one."""
    array = np.asarray(array)
    can_be_viewed = array.flags.writeable and all(stride >= 0 for stride in array.strides)
    return tensors.from_array(array if can_be_viewed else array.copy())
