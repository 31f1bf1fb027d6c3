"""Keeping a restart from mixing two runs: the file's weights, and the moments of a later state dict.

Lightning loads a checkpoint's weights, then calls `configure_optimizers`, and then loads the optimizer's state. A
`resume` in the middle would rewind the weights.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, StateDict

from tfadam._backends.torch import tensors
from tfadam.torch._groups import Group
from tfadam.torch._optimizer import Adam, check_before_next_step, count_of, our_optimizer

SAMPLE_KEY = "tfadam_weights"
_SAMPLED = 8  # parameters, and elements of each
_REMEDY = (
    "Call resume before the checkpoint's weights are loaded: in Lightning, in __init__ or before fit, and only return "
    "its optimizer from configure_optimizers. Nothing was changed."
)

Sample = dict[str, list[float]]


def sample(named: Iterable[tuple[str, Tensor]]) -> Sample:
    """Returns a few numbers of each parameter, which tell the weights of one step from those of another."""
    usable = (
        (name, each)
        for name, each in named
        if each.is_floating_point() and not (each.is_meta or tensors.is_distributed(each))
    )
    return {name: _first_numbers(each) for name, each in usable}


def _first_numbers(param: Tensor) -> list[float]:
    row = param.detach()
    while row.ndim > 1 and row.numel():
        row = row[0]
    return torch.atleast_1d(row)[:_SAMPLED].flatten().tolist()


def _sample_of(groups: Sequence[Group]) -> Sample:
    """Returns the sample of an optimizer's weights. The last parameters are taken, since every step reaches them."""
    named = [
        pair for group in groups for pair in zip(group.get("param_names", ()), group["params"]) if pair[1].requires_grad
    ]
    return sample(named[-_SAMPLED:])


def guard(optimizer: Adam, overwritten: Sample) -> None:
    """Gives an optimizer from `resume` the check on a restart. `overwritten` is what the model held before."""
    own = _Guard(overwritten, resumed=_sample_of(optimizer.param_groups), resumed_step=count_of(optimizer))
    optimizer.register_state_dict_post_hook(_add_sample)
    optimizer.register_load_state_dict_pre_hook(own.before_loading)
    optimizer.register_load_state_dict_post_hook(own.after_loading)


def _add_sample(optimizer: Optimizer, state_dict: StateDict) -> None:
    state_dict[SAMPLE_KEY] = _sample_of(optimizer.param_groups)


@dataclass
class _Guard:
    overwritten: Sample
    resumed: Sample
    resumed_step: int | None
    loaded: Sample | None = None  # that of the latest state dict, if it had one

    def before_loading(self, optimizer: Optimizer, state_dict: StateDict) -> None:
        loaded = self.loaded = state_dict.get(SAMPLE_KEY)
        were_overwritten = loaded and loaded != self.resumed and loaded.items() <= self.overwritten.items()
        if were_overwritten and _sample_of(optimizer.param_groups) == self.resumed:
            raise ValueError(
                f"resume has replaced the weights that this state dict belongs to by older ones. {_REMEDY}"
            )

    def after_loading(self, optimizer: Optimizer) -> None:
        adam = our_optimizer(optimizer)
        is_of_another_step = self.loaded != self.resumed if self.loaded else count_of(adam) != self.resumed_step
        if self.resumed and is_of_another_step:  # the weights may well be loaded after the state dict
            check_before_next_step(adam, functools.partial(self._check_the_weights, adam.param_groups))

    def _check_the_weights(self, groups: Sequence[Group]) -> None:
        if _sample_of(groups) == self.resumed:
            raise ValueError(
                f"the optimizer has loaded the state of another step, but the model still has the weights that resume "
                f"gave it. Load the model's state too. {_REMEDY}"
            )
