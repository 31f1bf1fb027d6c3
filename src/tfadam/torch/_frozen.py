"""The parameters that a resumed run does not train. Their group notes them, so that a state dict freezes them again."""

from collections.abc import Sequence

from torch import Tensor

from tfadam.torch._groups import Group

_KEY = "frozen"  # their positions


def freeze(frozen: Sequence[Tensor], groups: Sequence[Group]) -> None:
    for tensor in frozen:
        tensor.requires_grad_(False)
        tensor.grad = None
    identities = set(map(id, frozen))
    for group in groups:
        if positions := tuple(number for number, param in enumerate(group["params"]) if id(param) in identities):
            group[_KEY] = positions


def freeze_again(groups: Sequence[Group]) -> None:
    freeze([group["params"][position] for group in groups for position in group.get(_KEY, ())], groups)


def still_frozen(group: Group) -> Group:
    """Returns the entry for a state dict, if there is one. The user may have thawed some."""
    if _KEY not in group:
        return {}
    return {_KEY: tuple(position for position in group[_KEY] if not group["params"][position].requires_grad)}
