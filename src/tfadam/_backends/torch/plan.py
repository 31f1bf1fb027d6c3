"""Reusing the last step's tasks. Sorting would take most of a small step's time."""

import itertools
from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from tfadam._backends.torch import compat, tensors
from tfadam._backends.torch.dispatch import Task, Work
from tfadam._backends.torch.tensors import address
from tfadam._cpu.dense import ContiguousBatch
from tfadam._rule import VariableState

_Recipe = Callable[[list[VariableState[Tensor]], list[Tensor]], Work]


@runtime_checkable
class _HasRecipe(Protocol):
    """Work that holds tensors. A plan must not keep those alive, so it makes such work anew at each step."""

    def recipe(self) -> _Recipe: ...


class _CpuBatch(NamedTuple):
    work: ContiguousBatch
    members: list[int]


class _DeviceBatch(NamedTuple):
    recipe: _Recipe
    members: list[int]


class Plan:
    """Tasks that serve again while the weights and moments stay where they are.

    It compares every address at every step, so storage may be replaced at any time. In its arguments, `updated`
    has all weights, then all m, all v, and perhaps all vhat.
    """

    def __init__(self, tasks: list[Task], updated: list[Tensor], gradients: list[Tensor]) -> None:
        self._cpu_batches = [_CpuBatch(work, members) for work, members in tasks if isinstance(work, ContiguousBatch)]
        self._cpu_tasks = [Task(*batch) for batch in self._cpu_batches]
        self._device_batches = [
            _DeviceBatch(work.recipe(), members) for work, members in tasks if isinstance(work, _HasRecipe)
        ]
        self._has_same_layouts = compat.layout_check([*updated, *gradients])
        self._addresses = list(map(address, updated))
        self._gradient_addresses = list(map(address, gradients))
        # No gradient may be at these: it would change during the step, or it has been freed.
        self._forbidden = frozenset([*self._addresses, 0])

    @classmethod
    def if_possible(cls, tasks: list[Task], updated: list[Tensor], gradients: list[Tensor]) -> "Plan | None":
        if not tasks or not all(isinstance(task.work, (ContiguousBatch, _HasRecipe)) for task in tasks):
            return None
        are_as_sorted = all(tensors.is_plain_memory(each) and not each.is_complex() for each in (*updated, *gradients))
        return cls(tasks, updated, gradients) if are_as_sorted else None

    @property
    def can_leave_some_out(self) -> bool:
        return not self._device_batches

    def tasks_for_some(self, updated: list[Tensor], gradients: list[Tensor], is_taken: list[bool]) -> list[Task] | None:
        """As `tasks`, but only the taken variables are updated. The others' gradients are stand-ins of their layout."""
        if len(gradients) != len(self._gradient_addresses) or not self._is_where_it_was(updated, gradients):
            return None
        addresses = list(map(address, gradients))
        if not self._forbidden.isdisjoint(itertools.compress(addresses, is_taken)):
            return None
        every_address, taken = np.array(addresses), np.array(is_taken)
        for work, members in self._cpu_batches:
            own = members if len(self._cpu_batches) > 1 else slice(None)
            work.set_gradients(every_address[own])
            work.take_only(taken[own])
        return self._cpu_tasks

    def _is_where_it_was(self, updated: list[Tensor], gradients: list[Tensor]) -> bool:
        if len(updated) != len(self._addresses) or not self._has_same_layouts(*updated, *gradients):
            return False
        return list(map(address, updated)) == self._addresses

    def tasks(self, updated: list[Tensor], gradients: list[Tensor]) -> list[Task] | None:
        """None if the tensors must be sorted anew."""
        if len(gradients) != len(self._gradient_addresses) or not self._is_where_it_was(updated, gradients):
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
        count = len(gradients)
        return self._cpu_tasks + [
            Task(
                recipe(
                    [VariableState(*updated[each::count]) for each in members], [gradients[each] for each in members]
                ),
                members,
            )
            for recipe, members in self._device_batches
        ]
