"""Reusing the last step's tasks. Sorting would take most of a small step's time."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from tfadam._backends.torch import compat, tensors
from tfadam._backends.torch.dispatch import Task
from tfadam._backends.torch.tensors import address


@runtime_checkable
class _Reusable(Protocol):
    """Work that knows its variables by address, and can take other gradients that are laid out alike."""

    def set_gradients(self, addresses: Sequence[int]) -> None: ...


class _Batch(NamedTuple):
    work: _Reusable
    members: list[int]


class Plan:
    """Tasks that serve again while the weights and moments stay where they are.

    It compares every address at every step, so storage may be replaced at any time.
    """

    def __init__(self, tasks: list[Task], updated: list[Tensor], gradients: list[Tensor]) -> None:
        """`updated` has the weights and all moments, in any order that the caller keeps."""
        self.tasks = tasks
        self._batches = [_Batch(task.work, task.members) for task in tasks if isinstance(task.work, _Reusable)]
        self._has_same_layouts = compat.layout_check([*updated, *gradients])
        self._addresses = list(map(address, updated))
        self._gradient_addresses = list(map(address, gradients))
        # No gradient may be at these: it would change during the step, or it has been freed.
        self._forbidden = frozenset([*self._addresses, 0])

    @classmethod
    def if_possible(cls, tasks: list[Task], updated: list[Tensor], gradients: list[Tensor]) -> "Plan | None":
        if not tasks or not all(isinstance(task.work, _Reusable) for task in tasks):
            return None
        return cls(tasks, updated, gradients) if all(map(tensors.is_plain_memory, (*updated, *gradients))) else None

    def take(self, updated: list[Tensor], gradients: list[Tensor]) -> bool:
        """Point the tasks at these gradients. False if the tensors must be sorted anew."""
        if len(updated) != len(self._addresses) or len(gradients) != len(self._gradient_addresses):
            return False
        if not self._has_same_layouts(*updated, *gradients) or list(map(address, updated)) != self._addresses:
            return False
        addresses = list(map(address, gradients))
        if addresses != self._gradient_addresses:
            if not self._forbidden.isdisjoint(addresses):
                return False
            self._gradient_addresses = addresses
            for batch in self._batches:
                batch.work.set_gradients([addresses[member] for member in batch.members])
        return True
