"""Where an optimizer's arrays lie in memory, and so which way each one takes to the kernel."""

import bisect
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tfadam import _rule
from tfadam._kernels import cpu
from tfadam._kernels.threads import Team
from tfadam._numpy import gradients
from tfadam._state import Array, Clock
from tfadam._variants import Settings

_TEAM = Team()
_ARRAY_OPS = _rule.Ops(np.sqrt, _rule.unguarded, np.maximum, np.minimum)


class _Variable:
    def __init__(self, name: str, weights: Array, moments: list[Array], decays: bool, shared: bool) -> None:
        # A view of our own: it keeps its shape, and NumPy will not move memory that has a view.
        view = weights.view(np.ndarray)
        self.name, self.original, self.state = name, weights, [view, *moments]
        self.shape, self.dtype, self.decays = view.shape, view.dtype, decays
        reals = cpu.as_reals(view)
        self.kind = (cpu.dtype_name(reals.dtype), decays)
        self.words = (reals.size, *map(cpu.address, self.state), 0)[:5]
        # Only variables that own their memory may be updated at the same time as others.
        flat = not shared and all(_steps(moment) == _steps(view) for moment in moments)
        self.strides = view.strides if flat else None


def _steps(array: Array) -> list[int | float]:
    return [stride / array.itemsize for size, stride in zip(array.shape, array.strides) if size > 1]


class Layout:
    def __init__(
        self, params: Mapping[str, Array], moments: Mapping[str, list[Array]], undecayed: frozenset[str]
    ) -> None:
        spans = sorted((*byte_bounds(array), index) for index, array in enumerate(params.values()))
        self._starts = [start for start, _, _ in spans]
        self._reach = [0, *itertools.accumulate((end for _, end, _ in spans), max)]
        shared = {
            index
            for place, (start, end, index) in enumerate(spans)
            if start < self._reach[place] or bisect.bisect_left(self._starts, end) > place + 1
        }
        self._variables = [
            _Variable(name, array, moments[name], name not in undecayed, index in shared)
            for index, (name, array) in enumerate(params.items())
        ]
        self._columns: dict[tuple[str, bool], tuple[list[_Variable], list[int], bytes]] = {}

    def step(self, grads: list[Any], settings: Settings, clock: Clock) -> None:
        undecayed = settings._replace(weight_decay=0.0) if settings.decays else settings
        work = [(item, settings if decays else undecayed) for item, decays in self._gather(grads)]
        scales: list[Any] = [1.0] * len(work)
        if settings.clips_norm:
            scales = _norm_scales([item.squares(settings, _TEAM) for item, _ in work], settings)
        sweep = cpu.Sweep(_TEAM)
        for (item, own_settings), scale in zip(work, scales):
            item.apply(own_settings, clock, scale, sweep)
        sweep.run()

    def _gather(self, grads: list[Any]) -> list[tuple[cpu.Work, bool]]:
        """Check every gradient. Converted ones replace theirs in `grads`, which keeps them alive."""
        work: list[tuple[cpu.Work, bool]] = []
        flat: dict[tuple[str, bool], tuple[list[_Variable], list[int]]] = {}
        for index, (variable, g) in enumerate(zip(self._variables, grads)):
            if g is None:
                continue
            if not variable.original.flags.writeable:
                raise gradients.read_only(variable.name)
            if isinstance(g, gradients.IndexedSlices):
                values, indices = gradients.checked_sparse(variable.name, g, variable.state[0])
                work.append((cpu.Sparse(variable.state, self._apart(values), indices[None]), variable.decays))
                continue
            if type(g) is not np.ndarray or g.dtype is not variable.dtype or g.shape != variable.shape:
                g = grads[index] = gradients.checked_dense(variable.name, g, variable.state[0])
            if g.strides == variable.strides:
                start = cpu.address(g)
                if not self._holds_weights(start, start + g.nbytes):
                    members, addresses = flat.setdefault(variable.kind, ([], []))
                    members.append(variable)
                    addresses.append(start)
                    continue
            work.append((cpu.Strided(variable.state, self._apart(g)), variable.decays))
        return work + [(self._flat(kind, *batch), kind[1]) for kind, batch in flat.items()]

    def _flat(self, kind: tuple[str, bool], members: list[_Variable], addresses: list[int]) -> cpu.Flat:
        if kind not in self._columns or self._columns[kind][0] != members:
            columns = list(zip(*(variable.words for variable in members)))
            self._columns[kind] = (members, list(columns[0]), b"".join(map(cpu.column, columns)))
        _, lengths, packed = self._columns[kind]
        return cpu.Flat(kind[0], kind[0], lengths, packed + cpu.column(addresses))

    def _holds_weights(self, start: int, end: int) -> bool:
        return self._reach[bisect.bisect_left(self._starts, end)] > start

    def _apart(self, gradient: Array) -> Array:
        """A gradient can be a view of weights, as in a bilinear loss; the step must not change it."""
        return gradient.copy() if self._holds_weights(*byte_bounds(gradient)) else gradient


def _norm_scales(squares: list[Array], settings: Settings) -> list[Any]:
    if settings.global_clipnorm is not None:
        squares = [each.sum() for each in squares]
    with np.errstate(invalid="ignore"):
        return _rule.norm_scales(_ARRAY_OPS, squares, settings.clipnorm, settings.global_clipnorm)
