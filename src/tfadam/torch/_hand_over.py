"""`hand_over`: leaving tfadam for torch's own Adam."""

import torch

from tfadam.torch import _counts, _groups, _moments
from tfadam.torch._optimizer import count_of, groups_as_given, our_optimizer


def hand_over(optimizer: torch.optim.Optimizer, to: torch.optim.Optimizer) -> None:
    """Copies the moments and the count into a `torch.optim.Adam` or `AdamW` of the same parameters.

    `to` keeps its own settings and groups. Its rule differs in one place: it adds epsilon to the corrected root.
    """
    adam = our_optimizer(optimizer)
    if not isinstance(to, (torch.optim.Adam, torch.optim.AdamW)):
        raise TypeError(f"`to` is {type(to)}, but must be a torch.optim.Adam or AdamW. Nothing was changed.")
    groups = groups_as_given(adam)
    own = {member.param: member for member in _groups.members(groups)}
    count = _counts.as_shown(count_of(adam))
    state = {}
    for position, member in enumerate(_groups.members(to.param_groups)):
        if member.param not in own:
            raise ValueError(f"`to` has the parameter {member.name!r}, which the optimizer lacks. Nothing was changed.")
        if not member.param.requires_grad:
            continue
        moments = adam.state.get(member.param) or {}
        if moments and member.group["amsgrad"] != own[member.param].group["amsgrad"]:
            raise ValueError(f"only one of the two has amsgrad for {member.name!r}. Nothing was changed.")
        keys = _moments.keys(member.group["amsgrad"])
        state[position] = {key: moments[key].clone() if moments else torch.zeros_like(member.param) for key in keys}
        state[position]["step"] = torch.tensor(count)
    to.load_state_dict(to.state_dict() | {"state": state})
