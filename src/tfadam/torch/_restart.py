"""Keeping a restart from mixing two runs: the file's weights, and the moments of a later state dict.

Lightning loads a checkpoint's weights, then calls `configure_optimizers`, and then loads the optimizer's state. A
`resume` in the middle would rewind the weights.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from tfadam._backends.torch import tensors
from tfadam.torch._groups import Group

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


@dataclass
class Guard:
    """The check on a restart that an optimizer from `resume` carries."""

    overwritten: Sample  # what the model held before
    resumed: Sample
    resumed_step: int | None
    awaits_weights: bool = False

    @classmethod
    def of(cls, overwritten: Sample, groups: Sequence[Group], step: int | None) -> "Guard":
        return cls(overwritten, _sample_of(groups), step)

    def saved(self, groups: Sequence[Group]) -> StateDict:
        return {SAMPLE_KEY: _sample_of(groups)}

    def before_loading(self, state_dict: StateDict, groups: Sequence[Group]) -> None:
        theirs = state_dict.get(SAMPLE_KEY)
        were_overwritten = theirs and theirs != self.resumed and theirs.items() <= self.overwritten.items()
        if were_overwritten and _sample_of(groups) == self.resumed:
            raise ValueError(
                f"resume has replaced the weights that this state dict belongs to by older ones. {_REMEDY}"
            )

    def after_loading(self, state_dict: StateDict, step: int | None) -> None:
        theirs = state_dict.get(SAMPLE_KEY)
        self.awaits_weights = bool(self.resumed) and (theirs != self.resumed if theirs else step != self.resumed_step)

    def before_the_next_step(self, groups: Sequence[Group]) -> None:
        """Raises if the model still has the file's weights. The weights may well be loaded after the state dict."""
        if _sample_of(groups) == self.resumed:
            raise ValueError(
                f"the optimizer has loaded the state of another step, but the model still has the weights that resume "
                f"gave it. Load the model's state too. {_REMEDY}"
            )
        self.awaits_weights = False
