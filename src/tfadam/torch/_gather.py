"""From a parameter group to the tasks of one step."""

import itertools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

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
        self._plan_for_subsets: _PlanForSubsets | None = None
        self._may_plan_for_subsets = True

    def gather(self, group: Group, all_groups: Sequence[Group], state: Mapping[Tensor, ParameterState]) -> GroupUpdate:
        settings = _groups.settings_of(group)
        if settings.has_schedule:
            settings = _clocks.evaluated(settings, group)
        params = group["params"]
        gradients = list(map(_gradient_of, params))
        if self._plan_for_subsets and (update := self._for_a_subset(group, settings, gradients, state)):
            return update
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

        had_a_plan, self._plan = self._plan is not None, None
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
        is_a_new_subset = had_a_plan and len(params) < len(group["params"])
        if is_a_new_subset and self._may_plan_for_subsets and self._plan and self._plan.can_leave_some_out:
            self._plan_for_subsets = _plan_for_subsets(group, state)
            self._may_plan_for_subsets = self._plan_for_subsets is not None
        return GroupUpdate(settings, params, gradients, tasks)

    def _for_a_subset(
        self, group: Group, settings: Settings, gradients: list[Tensor | None], state: Mapping[Tensor, ParameterState]
    ) -> GroupUpdate | None:
        """Under stochastic depth or with experts, other parameters have gradients at each step."""
        if settings.clips_by_norm or _groups.path_of(group) is not Path.DEFAULT:
            self._may_plan_for_subsets = False
        elif self._plan_for_subsets and len(gradients) == len(self._plan_for_subsets.is_planned):
            plan, is_planned, stand_ins = self._plan_for_subsets
            params = list(itertools.compress(group["params"], is_planned))
            own = list(itertools.compress(gradients, is_planned))
            is_taken = [gradient is not None for gradient in own]
            given = [stand_in if gradient is None else gradient for gradient, stand_in in zip(own, stand_ins)]
            if len(own) == len(gradients) or sum(is_taken) == sum(each is not None for each in gradients):
                updated = _weights_and_moments(params, state, bool(group["amsgrad"]))
                if tasks := plan.tasks_for_some(updated, given, is_taken):
                    return GroupUpdate(settings, list(itertools.compress(params, is_taken)), given, tasks)
        self._plan_for_subsets = None
        return None


class _PlanForSubsets(NamedTuple):
    plan: Plan
    is_planned: list[bool]  # for each of the group's parameters: whether it has moments
    stand_ins: list[Tensor]  # for absent gradients. Nothing touches their memory, so they occupy none.


def _plan_for_subsets(group: Group, state: Mapping[Tensor, ParameterState]) -> _PlanForSubsets | None:
    is_planned = [bool(state.get(param)) for param in group["params"]]
    params = list(itertools.compress(group["params"], is_planned))
    updated = _weights_and_moments(params, state, bool(group["amsgrad"]))
    states = [VariableState(*updated[number :: len(params)]) for number in range(len(params))] if updated else []
    if not states or not all(map(_is_ready_for_the_cpu_kernel, states)):
        return None
    stand_ins = [torch.empty_like(param) for param in params]
    plan = Plan.if_possible(dispatch.sort(states, stand_ins, Path.DEFAULT), updated, stand_ins)
    return _PlanForSubsets(plan, is_planned, stand_ins) if plan and plan.can_leave_some_out else None


def _is_ready_for_the_cpu_kernel(state: VariableState[Tensor]) -> bool:
    """A parameter with no gradient in this step has not been checked, and may have changed since it had one."""
    w, *moments = state.tensors()
    wanted = (torch.promote_types(w.dtype, torch.float32), w.shape, True)
    return (
        w.is_cpu
        and tensors.is_plain_memory(w)
        and all((each.dtype, each.shape, each.is_cpu) == wanted for each in moments)
    )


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
