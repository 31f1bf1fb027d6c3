"""From a parameter group to the tasks of one step."""

import operator
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from tfadam._backends.torch import dispatch, pieces, tensors
from tfadam._backends.torch.dispatch import Path
from tfadam._backends.torch.norms import GroupUpdate
from tfadam._backends.torch.plan import Plan
from tfadam._rule import VariableState
from tfadam._settings import Settings
from tfadam.torch import _checks, _clocks, _groups, _moments
from tfadam.torch._groups import Group
from tfadam.torch._moments import ParameterState

# A small step's time goes into the loops of this module, so they are written with `map`.
_gradient_of = operator.attrgetter("grad")
_MOMENT_GETTERS = {amsgrad: list(map(operator.itemgetter, _moments.keys(amsgrad))) for amsgrad in (False, True)}


class Gatherer:
    """Gathers for one group. It checks and sorts the tensors again only when their layout changes."""

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._planned_path = Path.DEFAULT

    def gather(self, group: Group, all_groups: Sequence[Group], state: Mapping[Tensor, ParameterState]) -> GroupUpdate:
        settings = _groups.settings_of(group)
        if settings.has_schedule:
            settings = _clocks.evaluated(settings, group)
        params = group["params"]
        gradients = list(map(_gradient_of, params))
        if type(None) in map(type, gradients):
            params = [param for param, gradient in zip(params, gradients) if gradient is not None]
            gradients = [gradient for gradient in gradients if gradient is not None]

        path = _groups.path_of(group)
        amsgrad = bool(group["amsgrad"])
        has_shares = settings.clipnorm is not None and any(group.get(_groups.SHARES_KEY, ()))
        if self._plan and path is self._planned_path and not has_shares:
            tasks = self._plan.tasks(_weights_and_moments(params, state, amsgrad), gradients)
            if tasks is not None:
                return GroupUpdate(settings, params, gradients, tasks)

        self._plan = None
        names = {id(member.param): member.name for member in _groups.members(all_groups)}
        states = []
        for param, gradient in zip(params, gradients):
            name = names[id(param)]
            _checks.check_gradient(name, param, gradient)
            states.append(_moments.ensure(state[param], name, param, amsgrad))
            _checks.check_memory(name, states[-1], gradient)
            if tensors.is_distributed(param):  # its local tensor has a version counter of its own
                with torch.no_grad():
                    torch.autograd.graph.increment_version(param.to_local())
        if has_shares:
            return _update_by_shares(group, settings, states, path)
        tasks = dispatch.sort(states, gradients, path)
        self._plan = Plan.if_possible(tasks, _weights_and_moments(params, state, amsgrad), gradients)
        self._planned_path = path
        return GroupUpdate(settings, params, gradients, tasks)


def _update_by_shares(group: Group, settings: Settings, states: list[VariableState[Tensor]], path: Path) -> GroupUpdate:
    """Divides the parameters as the resumed run's variables divide them, since clipnorm limits each of those."""
    shares_of = dict(zip(group["params"], group[_groups.SHARES_KEY]))
    parts, gradients = [], []
    variables: list[Hashable] = []
    for state in states:
        assert state.w.grad is not None
        for variable, rows in shares_of[state.w] or [(state.w, None)]:
            parts.append(pieces.part(state.map(Tensor.detach), (slice(*rows),)) if rows else state)
            gradients.append(state.w.grad[slice(*rows)] if rows else state.w.grad)
            variables.append(variable)
    params = [state.w for state in states]
    return GroupUpdate(settings, params, gradients, dispatch.sort(parts, gradients, path), variables)


def _weights_and_moments(params: list[Tensor], state: Mapping[Tensor, ParameterState], amsgrad: bool) -> list[Tensor]:
    """Empty if a moment has yet to be made."""
    states = list(map(state.__getitem__, params))
    found = params.copy()
    try:
        for moment_of in _MOMENT_GETTERS[amsgrad]:
            found += map(moment_of, states)
    except KeyError:
        return []
    return found
