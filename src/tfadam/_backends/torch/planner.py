"""Making each step's record. Sorting would take most of a small step's time, so the last step's tasks serve again."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tfadam._backends.torch import compat, dispatch, tensors
from tfadam._backends.torch.dispatch import GroupStep, Path, Task, Work
from tfadam._backends.torch.tensors import address
from tfadam._clock import Clock
from tfadam._cpu.dense import ContiguousBatch
from tfadam._rule import VariableState
from tfadam._settings import Settings

_Recipe = Callable[[list[VariableState[Tensor]], list[Tensor]], Work]


class Planner:
    """The planner of one group. It knows a variable by its position in the group."""

    def __init__(self) -> None:
        self._plan: _Plan | None = None

    def repeat(
        self,
        settings: Settings,
        clock: Clock,
        positions: Sequence[int],
        columns: list[list[Tensor]],
        gradients: list[Tensor],
        path: Path,
    ) -> GroupStep | None:
        """Returns the step if the tensors are as `plan` saw them. The columns are all w, all m, and so on."""
        if not positions:
            return GroupStep(settings, clock, weights=[], gradients=[], tasks=[])
        plan = self._plan
        tasks = plan.tasks(positions, columns, gradients) if plan and plan.path is path else None
        return None if tasks is None else GroupStep(settings, clock, columns[0], gradients, tasks)

    def plan(
        self,
        settings: Settings,
        clock: Clock,
        states: Mapping[int, VariableState[Tensor]],
        gradients: Mapping[int, Tensor],
        path: Path,
    ) -> GroupStep:
        """Returns the step of the variables that have gradients, which the caller has checked.

        Under stochastic depth or with experts, the others in `states` will have one next, so the plan covers them too.
        """
        stepping = {position: states[position] for position in gradients}
        tasks = dispatch.sort(list(stepping.values()), list(gradients.values()), path)
        self._plan = _Plan.if_possible(tasks, stepping, list(gradients.values()), path)
        if self._plan and self._plan.can_leave_some_out and len(states) > len(stepping):
            self._plan = _plan_for_all(states, gradients, path) or self._plan
        return GroupStep(settings, clock, [state.w for state in stepping.values()], list(gradients.values()), tasks)


def _plan_for_all(
    states: Mapping[int, VariableState[Tensor]], gradients: Mapping[int, Tensor], path: Path
) -> "_Plan | None":
    on_the_cpu = {position: state for position, state in states.items() if state.w.is_cpu}
    # Only the strides of a stand-in count. Nothing touches its memory, so it occupies none.
    given = [gradients[each] if each in gradients else torch.empty_like(state.w) for each, state in on_the_cpu.items()]
    plan = _Plan.if_possible(dispatch.sort(list(on_the_cpu.values()), given, path), on_the_cpu, given, path)
    return plan if plan and plan.can_leave_some_out else None


class _CpuBatch(NamedTuple):
    work: ContiguousBatch
    members: list[int]


class _DeviceBatch(NamedTuple):
    """A plan must not keep tensors alive, so it makes work that holds some anew at each step."""

    recipe: _Recipe
    members: list[int]


class _Plan:
    """Tasks that serve again while the weights and moments stay where they are.

    It compares every dtype, stride and address at every step, so storage may be replaced at any time.
    """

    def __init__(
        self, tasks: list[Task], states: Mapping[int, VariableState[Tensor]], gradients: list[Tensor], path: Path
    ) -> None:
        self.path = path
        self._member_at = {position: member for member, position in enumerate(states)}
        columns = list(zip(*map(VariableState.tensors, states.values())))
        self._guard_of_all = compat.guard_for(*itertools.chain(*columns, gradients))
        self._guards = list(map(compat.guard_for, *columns, gradients))  # for steps that leave some out
        self._all_addresses = [list(map(address, column)) for column in columns]
        # No gradient may be at these: it would change during the step, or it has been freed.
        self._forbidden = frozenset([*itertools.chain(*self._all_addresses), 0])
        self._all_cpu_batches = [_CpuBatch(work, own) for work, own in tasks if isinstance(work, ContiguousBatch)]
        self._device_batches = [_DeviceBatch(work.recipe(), own) for work, own in tasks if hasattr(work, "recipe")]

        # These are for the variables that take part in the current step.
        self._positions: Sequence[int] = ()
        self._taken: list[int] = []
        self._addresses: list[list[int]] = []
        self._gradient_addresses: list[int] = []
        self._cpu_batches: list[_CpuBatch] = []
        self._cpu_tasks: list[Task] = []

    @classmethod
    def if_possible(
        cls, tasks: list[Task], states: Mapping[int, VariableState[Tensor]], gradients: list[Tensor], path: Path
    ) -> "_Plan | None":
        if not tasks or not all(isinstance(work, ContiguousBatch) or hasattr(work, "recipe") for work, _ in tasks):
            return None
        every_tensor = itertools.chain(gradients, *map(VariableState.tensors, states.values()))
        are_as_sorted = all(tensors.is_plain_memory(each) and not each.is_complex() for each in every_tensor)
        return cls(tasks, states, gradients, path) if are_as_sorted else None

    @property
    def can_leave_some_out(self) -> bool:
        return not self._device_batches

    def tasks(
        self, positions: Sequence[int], columns: list[list[Tensor]], gradients: list[Tensor]
    ) -> list[Task] | None:
        """Returns None if the tensors must be sorted anew."""
        if positions != self._positions and not self._select(positions):
            return None
        if len(columns) != len(self._addresses) or not self._pass_their_guards(columns, gradients):
            return None
        for column, planned in zip(columns, self._addresses):
            if list(map(address, column)) != planned:
                return None

        addresses = list(map(address, gradients))
        if addresses != self._gradient_addresses:
            if not self._forbidden.isdisjoint(addresses):
                return None
            self._gradient_addresses = addresses
            for work, members in self._cpu_batches:
                work.set_gradients([addresses[member] for member in members])
        if not self._device_batches:
            return self._cpu_tasks
        states = list(map(VariableState, *columns))
        return self._cpu_tasks + [
            Task(recipe([states[each] for each in members], [gradients[each] for each in members]), members)
            for recipe, members in self._device_batches
        ]

    def _pass_their_guards(self, columns: list[list[Tensor]], gradients: list[Tensor]) -> bool:
        if len(self._taken) == len(self._guards):
            return self._guard_of_all(*itertools.chain(*columns, gradients))
        rows = zip(self._taken, zip(*columns, gradients))
        return all(self._guards[member](*own) for member, own in rows)

    def _select(self, positions: Sequence[int]) -> bool:
        """Prepares the steps of just these variables, and returns whether the plan allows that."""
        if not self._member_at.keys() >= set(positions):
            return False
        if len(positions) < len(self._member_at) and not self.can_leave_some_out:
            return False
        taken = list(map(self._member_at.__getitem__, positions))
        renumbered = {member: number for number, member in enumerate(taken)}
        self._positions = positions
        self._taken = taken
        self._addresses = [list(map(column.__getitem__, taken)) for column in self._all_addresses]
        self._gradient_addresses = []
        self._cpu_batches = []
        for work, members in self._all_cpu_batches:
            is_taken = list(map(renumbered.__contains__, members))
            if any(is_taken):
                work.take_only(is_taken)
                self._cpu_batches.append(_CpuBatch(work, [renumbered[each] for each in members if each in renumbered]))
        self._cpu_tasks = [Task(*batch) for batch in self._cpu_batches]
        return True
