"""The `step` in each entry of `optimizer.state`. It shows the groups' count, and what is written to it sets that."""

import operator
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import SupportsFloat

import numpy as np
import torch
from torch import Tensor

from tfadam._backends.torch import compat
from tfadam._rule import Number
from tfadam._support.interrupts import NativeCall
from tfadam.torch import _clocks, _groups
from tfadam.torch._groups import Group
from tfadam.torch._moments import ParameterState

KEY = "step"
# A run loses its count once both powers have underflowed. Any large count then gives the same steps.
_IN_PLACE_OF_NONE = 1_000_000
_step_in = operator.itemgetter(KEY)


def as_shown(count: int | None) -> float:
    """Returns the count as an entry holds it, which as in torch is a float32."""
    return float(np.float32(_IN_PLACE_OF_NONE if count is None else count))


def written_count(steps: Collection[SupportsFloat], shown: float) -> int | None:
    """Returns the count that these entries ask for, or None if they still show `shown`."""
    values = set(map(float, steps))
    edited = values - {shown}
    if not edited:
        return None
    if shown in values:
        raise ValueError(
            f"step is {max(edited):.0f} in some entries of the optimizer's state and {shown:.0f} in others, but as in "
            "TensorFlow all parameters share one count. Write the same step to every entry. To restart only some "
            "moments, zero those and leave their step alone, or delete their entries. Nothing was changed."
        )
    if not all(value >= 0 and value.is_integer() for value in edited):
        raise ValueError(f"step is {min(edited)}, but must be a whole number, 0 or more. Nothing was changed.")
    return int(max(edited))


class _OnTheHost:
    """The entries' steps in one array, so that one call advances them all. Its last number is what they should be."""

    def __init__(self, length: int) -> None:
        self._values = np.zeros(length + 1, np.float32)
        self.steps = [torch.from_numpy(self._values[number, ...]) for number in range(length)]

    def shown(self) -> float:
        return float(self._values[-1])

    def is_untouched(self) -> bool:
        raw = self._values.tobytes()
        return raw[4:] == raw[:-4]  # each number equals the one before

    def showing(self, count: Number, steps_ahead: int) -> NativeCall:
        return partial(self._values.fill, _IN_PLACE_OF_NONE if count is None else count + steps_ahead)


class _OnADevice:
    """The same in a tensor, which a CUDA graph can advance. Reading would wait, so its version tells an edit."""

    def __init__(self, length: int, device: torch.device) -> None:
        self._values = torch.zeros(length + 1, dtype=torch.float32, device=device)
        self._version = compat.version(self._values)
        self.steps = [self._values[number] for number in range(length)]

    def shown(self) -> float:
        return float(self._values[-1])

    def is_untouched(self) -> bool:
        return compat.version(self._values) == self._version

    def showing(self, count: Number, steps_ahead: int) -> NativeCall:
        shown = torch.where(count < 0, _IN_PLACE_OF_NONE, count + steps_ahead)

        def show() -> None:
            self._values.copy_(shown)
            self._version = compat.version(self._values)

        return show

    def capture_edits(self, groups: Sequence[Group]) -> None:
        """Sets the clocks by tensor operations, since a replayed graph runs no Python. The largest edit counts."""
        is_edited = self._values != self._values[-1]
        count = torch.where(is_edited, self._values, 0).max()
        for group in groups:
            settings = _groups.settings_of(group)
            written = {
                "step": count,
                "beta1_power": float(settings.beta1) ** (count + 1),
                "beta2_power": float(settings.beta2) ** (count + 1),
            }
            for key, value in written.items():
                group[key].copy_(torch.where(is_edited.any(), value.to(group[key].dtype), group[key]))


class Counts:
    """The steps of one optimizer's entries."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        # Entries get no step before the first step or load. A distributed checkpoint makes them ahead of a load, and
        # would demand the key of older checkpoints, which lack it.
        self.were_shown = False
        self._storage: _OnTheHost | _OnADevice = _OnTheHost(length=0)
        self._params: list[Tensor] = []  # whose entries have the storage's steps
        self._device = torch.device("cpu")

    def are_as_shown(self, state: Mapping[Tensor, ParameterState]) -> bool:
        """Returns whether no entry has come or gone, and no step was edited. Every step asks, so it loops in C."""
        try:
            steps = list(map(_step_in, filter(None, state.values())))
        except KeyError:
            return False
        ours = self._storage.steps
        return len(steps) == len(ours) and all(map(operator.is_, steps, ours)) and self._storage.is_untouched()

    def follow_edits(self, groups: Sequence[Group], state: Mapping[Tensor, ParameterState]) -> None:
        """Sets the groups' clocks to what the user has written to the entries. An empty state means a fresh start."""
        if self.are_as_shown(state):
            return
        count = self._written(groups, state) if any(state.values()) else 0
        if count is None:
            return
        for group in groups:
            if count == 0 or as_shown(count) != as_shown(_clocks.of(group).stored().step):  # or its powers stay
                _clocks.set_count(group, count)

    def _written(self, groups: Sequence[Group], state: Mapping[Tensor, ParameterState]) -> int | None:
        steps = {param: entry[KEY] for param, entry in state.items() if KEY in entry}
        if self._storage.is_untouched() and set(map(id, steps.values())) <= set(map(id, self._storage.steps)):
            return None
        known = set(self._params)
        # A new entry that starts from zero joins the clock of the others.
        others = [step for param, step in steps.items() if param in known or step != 0]
        shown = self._storage.shown() if known else as_shown(_clocks.of(groups[0]).stored().step)
        return written_count(others or steps.values(), shown)

    def show(self, groups: Sequence[Group], state: Mapping[Tensor, ParameterState]) -> None:
        """Puts the groups' count into every entry that is not empty."""
        count = _clocks.of(groups[0]).count()
        device = count.device if isinstance(count, Tensor) else torch.device("cpu")
        entries = {param: entry for param, entry in state.items() if entry}
        if device != self._device or list(map(id, entries)) != list(map(id, self._params)):
            self._make_storage(list(entries), device)
        self._storage.showing(count, steps_ahead=0)()
        for entry, step in zip(entries.values(), self._storage.steps):
            entry[KEY] = step
        self.were_shown = True

    def _make_storage(self, params: list[Tensor], device: torch.device) -> None:
        earlier = dict(zip(self._params, self._storage.steps)) if device == self._device else {}
        with torch.inference_mode(False):
            storage = _OnTheHost(len(params)) if device.type == "cpu" else _OnADevice(len(params), device)
            for number, param in enumerate(params):
                if (
                    param in earlier and device.type == "cpu"
                ):  # the user may hold it, and in torch it would go on counting
                    storage.steps[number] = earlier[param].set_(storage.steps[number])  # type: ignore[call-overload]
        self._storage, self._params, self._device = storage, params, device

    def advancing(self, count: Number) -> NativeCall:
        """Returns the call that shows the count after this one."""
        return self._storage.showing(count, steps_ahead=1)

    def capture_edits(self, groups: Sequence[Group]) -> None:
        """Lets the CUDA graph that is being captured follow later edits, such as zeroing the state after a warm-up."""
        if isinstance(self._storage, _OnADevice):
            self._storage.capture_edits(groups)
