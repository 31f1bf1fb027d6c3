"""`restore`: a checkpoint into a torch model and the caller's own optimizer, under names that the caller gives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tfadam import _state
from tfadam._resume import Accept, Layouts, Names, OwnOptimizer, RunPath, prepare_restoration
from tfadam._state import AdamState
from tfadam.torch import _clocks, _frozen, _groups
from tfadam.torch._optimizer import continue_from, groups_as_given, our_optimizer
from tfadam.torch._resume import loading
from tfadam.torch._resume.description import Described, describe
from tfadam.torch._resume.passes import no_trace


def restore(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    ck: RunPath,
    names: Names,
    *,
    example: Any = None,
    accept: Accept = (),
    layouts: Layouts | None = None,
    state: AdamState | None = None,
    strict: bool = True,
) -> None:
    """Loads weights and optimizer state from `ck`. Every problem is listed before anything changes.

    The optimizer keeps its own settings, and it is an open point where the checkpoint's run had others.

    Args:
        optimizer: None loads the weights alone.
        ck: A path, or what `tfadam.checkpoint.read` returns.
        names: From a stored key to the name of a parameter or buffer; None skips the key. A function
            is asked about every weight but counters, strings and untrained scalars.
        example, accept: As for `resume`.
        layouts: By stored key or torch name: an order of axes, a function of the array, or None for no
            change. It replaces the layout that the owning module's type gives, for m and v too.
        state: The stored optimizer to use, where several train these weights.
        strict: False lets parameters that nothing is mapped to keep their values.
    """
    adam = None if optimizer is None else our_optimizer(optimizer)
    with no_trace.lazy_again(model, unless_it_succeeds=True):
        described = describe(model, example)
        if adam is not None:
            loading.check_is_of_the_model(adam, described.tensors)
        groups = [] if adam is None else groups_as_given(adam)
        own = None if adam is None else _own_optimizer(groups, described)
        transfer = prepare_restoration(
            ck, described.port, own, names=names, layouts=layouts, accept=accept, state=state, strict=strict
        )
        loading.check_can_be_filled(described.tensors, transfer.pairing)
        if transfer.state is not None:
            _state.check_amsgrad(transfer.state, any(group["amsgrad"] for group in groups))
            clock = _clocks.checked(transfer.state, groups)
        transfer.check()

    with transfer.changing_the_model():
        loading.fill_weights(model, described.tensors, transfer.pairing, transfer.weights)
        constants = [described.tensors[constant.name] for constant in transfer.pairing.fixed]
        _frozen.freeze(constants, adam.param_groups if adam else ())
        if adam is not None and transfer.state is not None:
            if any(group["clipnorm"] is not None for group in groups):
                loading.set_clipnorm_shares(adam, described, transfer.clipnorm_shares())
            loading.load_moments(adam, described.tensors, transfer.trained_links(), _state.slots_of(transfer.state))
            continue_from(adam, clock)


def _own_optimizer(groups: Sequence[_groups.Group], described: Described) -> OwnOptimizer:
    optimized = {id(member.param) for member in _groups.members(groups)}
    return OwnOptimizer(
        names={name for name, tensor in described.tensors.items() if id(tensor) in optimized},
        # A scheduler keeps the rate that the user gave as `initial_lr`.
        groups=[_groups.settings_of(group | {"lr": group.get("initial_lr", group["lr"])}) for group in groups],
    )
