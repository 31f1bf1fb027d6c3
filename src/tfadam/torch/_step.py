"""One step over all parameter groups: gathering each group's tensors, and advancing its clock."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from tfadam._backends.torch import dispatch, pieces, step, tensors
from tfadam._backends.torch.dispatch import GroupStep
from tfadam._backends.torch.planner import Planner
from tfadam._clock import Clock
from tfadam._rule import VariableState
from tfadam._settings import Settings
from tfadam.torch import _checks, _clocks, _groups, _moments
from tfadam.torch._clocks import GroupClock
from tfadam.torch._counts import Counts
from tfadam.torch._groups import Group
from tfadam.torch._moments import ParameterState

# A small step's time goes into the loops of this module, so they are written with `map`.
_gradient_of = operator.attrgetter("grad")
_MOMENT_GETTERS = {amsgrad: list(map(operator.itemgetter, _moments.keys(amsgrad))) for amsgrad in (False, True)}


class Stepper:
    """What an optimizer keeps from one step to the next, apart from its state."""

    def __init__(self) -> None:
        self.counts = Counts()
        self.has_checked_lazy = False
        self.check_before_next_step: Callable[[], None] | None = None  # it is asked until it no longer raises
        self._planners: dict[int, Planner] = defaultdict(Planner)  # by the number of the group
        self._may_have_new_entries = False

    def catch_up(self, groups: Sequence[Group], state: Mapping[Tensor, ParameterState]) -> None:
        """Takes in what the user has done to the state since the last step."""
        if not self.counts.are_as_shown(state):
            self.counts.follow_edits(groups, state)
            self.counts.show(groups, state)
        if self.check_before_next_step is not None:
            self.check_before_next_step()
            self.check_before_next_step = None

    def step(
        self, groups: Sequence[Group], state: Mapping[Tensor, ParameterState], entries: Mapping[Tensor, ParameterState]
    ) -> None:
        """Takes a step. `entries` is the optimizer's own state, of which under torch.compile `state` is a copy."""
        steps = []
        advance_clocks = []
        for number, group in enumerate(groups):
            clock = _clocks.of(group)
            gathered = self.gather(number, groups, clock, state)
            steps.append(gathered)
            advance_clocks += clock.advancing(gathered.clock, gathered.settings)
        if not self.has_checked_lazy:
            self.has_checked_lazy = _checks.check_lazy_has_work(steps)
        if self._may_have_new_entries and not self.counts.are_as_shown(entries):
            self.counts.show(groups, entries)
        self._may_have_new_entries = False
        advance_clocks.append(self.counts.advancing(steps[0].clock.step))
        step.take(steps, advance_clocks)

    def gather(
        self, number: int, groups: Sequence[Group], group_clock: GroupClock, state: Mapping[Tensor, ParameterState]
    ) -> GroupStep:
        """Returns one group's work. It checks the tensors and makes the missing moments, but updates nothing."""
        group = groups[number]
        settings = _groups.settings_of(group)
        if settings.has_schedule:
            settings = group_clock.evaluated(settings)
        clock = group_clock.for_step(settings)
        path = _groups.path_of(group)
        if settings.clipnorm is not None and any(group.get(_groups.SHARES_KEY, ())):
            self._may_have_new_entries = True
            return _step_by_shares(group, settings, clock, _checked_states(number, groups, state))

        params = group["params"]
        gradients = list(map(_gradient_of, params))
        positions: Sequence[int] = range(len(params))
        if type(None) in map(type, gradients):
            positions = [position for position, gradient in enumerate(gradients) if gradient is not None]
            params = list(map(params.__getitem__, positions))
            gradients = list(map(gradients.__getitem__, positions))
        planner = self._planners[number]
        columns = _columns(params, state, bool(group["amsgrad"]))
        if repeated := planner.repeat(settings, clock, positions, columns, gradients, path):
            return repeated
        self._may_have_new_entries = True
        states = _checked_states(number, groups, state)
        return planner.plan(settings, clock, states, dict(zip(positions, gradients)), path)


def _columns(params: list[Tensor], state: Mapping[Tensor, ParameterState], amsgrad: bool) -> list[list[Tensor]]:
    """Returns the weights, and then a list for each kind of moment. It is empty if a moment has yet to be made."""
    states: Collection[ParameterState] = state.values()
    if len(state) != len(params) or not all(map(operator.is_, state, params)):  # to hash a tensor is slow
        states = list(map(state.__getitem__, params))
    columns = [params]
    try:
        for moment_of in _MOMENT_GETTERS[amsgrad]:
            columns.append(list(map(moment_of, states)))
    except KeyError:
        return []
    return columns


def _checked_states(
    number: int, groups: Sequence[Group], state: Mapping[Tensor, ParameterState]
) -> dict[int, VariableState[Tensor]]:
    """Returns, by position, each parameter that has a gradient, or that could take a step as it is."""
    group = groups[number]
    names = _groups.names_in(group, first_position=sum(len(each["params"]) for each in groups[:number]))
    states = {}
    for position, name, param in zip(itertools.count(), names, group["params"]):
        if param.grad is None:
            if idle := _moments.if_ready(state.get(param), name, param, group["amsgrad"]):
                states[position] = idle
            continue
        _checks.check_gradient(name, param, param.grad)
        states[position] = _moments.ensure(state[param], name, param, group["amsgrad"])
        _checks.check_memory(name, states[position], param.grad)
        if tensors.is_distributed(param):  # its local tensor has a version counter of its own
            with torch.no_grad():
                torch.autograd.graph.increment_version(param.to_local())
    return states


def _step_by_shares(
    group: Group, settings: Settings, clock: Clock, states: Mapping[int, VariableState[Tensor]]
) -> GroupStep:
    """Divides the parameters as the resumed run's variables divide them, since clipnorm limits each of those."""
    weights, parts, gradients = [], [], []
    variables: list[Hashable] = []
    for position, state in states.items():
        if (gradient := state.w.grad) is None:
            continue
        weights.append(state.w)
        for variable, rows in group[_groups.SHARES_KEY][position] or [(state.w, None)]:
            parts.append(pieces.part(state.map(Tensor.detach), (slice(*rows),)) if rows else state)
            gradients.append(gradient[slice(*rows)] if rows else gradient)
            variables.append(variable)
    tasks = dispatch.sort(parts, gradients, _groups.path_of(group))
    return GroupStep(settings, clock, weights, gradients, tasks, variables)
