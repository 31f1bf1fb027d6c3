"""Running a graph on demand, while holding little more than the values that are still needed."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from tfadam._model import ops
from tfadam._model.ops import BatchStatistic, Draw
from tfadam._model.records import Graph, Node
from tfadam._state import Array, Shape
from tfadam._support.graphs import inputs_first

_RECENT_BYTES = 32 << 20  # a search that goes back a few layers finds their values still here
_RAISED_ON_INPUTS_THAT_DO_NOT_FIT = (ValueError, TypeError, LookupError, ArithmeticError, MemoryError)


@dataclass
class Pass:
    """The mode of one pass over a batch, and what the layers did in it."""

    is_training: bool = False
    numbers_for: Callable[[Node, Draw], Array | None] = lambda node, draw: None
    earlier_states: Mapping[Node, Sequence[Array]] = field(default_factory=dict)
    draws: dict[Node, list[Draw]] = field(default_factory=dict)
    statistics: dict[tuple[Node, str], BatchStatistic] = field(default_factory=dict)  # by node and the weight's key
    states: dict[Node, Sequence[Array]] = field(default_factory=dict)

    def trains(self, node: Node) -> bool:
        return self.is_training if node.training is None else node.training


class _Context(ops.Context):
    def __init__(self, node: Node, whole: Pass) -> None:
        self.is_training = whole.trains(node)
        self._node = node
        self._pass = whole
        whole.draws.pop(node, None)  # a value that was forgotten is computed again

    def draw(self, draw: Draw) -> Array | None:
        self._pass.draws.setdefault(self._node, []).append(draw)
        return self._pass.numbers_for(self._node, draw)

    def follow(self, role: str, statistic: BatchStatistic) -> None:
        if weight := self._node.weight(role):
            self._pass.statistics[self._node, weight.key] = statistic

    def earlier_states(self) -> Sequence[Array]:
        return self._pass.earlier_states.get(self._node, ())

    def keep_states(self, states: Sequence[Array]) -> None:
        self._pass.states[self._node] = states


class Evaluation:
    """The values of one graph on one set of inputs and weights. A value that cannot be known is None."""

    def __init__(
        self,
        graph: Graph,
        fed: Mapping[Node, Array],
        weight: Callable[[str], Array],
        mode: Pass | None = None,
        precision: npt.DTypeLike = np.float32,
    ) -> None:
        self.mode = mode or Pass()
        self.shapes: dict[Node, Shape] = {node: array.shape for node, array in fed.items()}
        self.failures: dict[Node, Exception] = {}  # what each operation raised, when it last ran
        self._wiring = graph.in_training if self.mode.is_training else graph.in_inference
        self._baked_batch = graph.baked_batch
        self._weight = weight
        self._precision = precision
        self._fed = {node: self._in_precision(array) for node, array in fed.items()}
        self._supplied: Mapping[Node, Array] = {}
        self._needed: dict[Node, Any] = {}  # those with a consumer that has yet to be computed
        self._recent: dict[Node, Any] = {}  # the oldest first
        self._recent_bytes = 0
        self._computed: set[Node] = set()

    def value(self, node: Node) -> Array | None:
        missing = [each for each in inputs_first([node], self._missing_operands) if self._missing_operands(each)]
        self._computed.difference_update(missing)
        operands = {operand for each in missing for operand in self._wiring.operands(each)}
        for operand in operands & self._recent.keys():
            self._needed[operand] = self._recent.pop(operand)
            self._recent_bytes -= _size(self._needed[operand])
        for each in missing:
            self._forget_old_values()
            self._keep(each, self._apply(each, self._get))
        value = self._get(node)
        return value if isinstance(value, np.ndarray) else None

    def is_known(self, node: Node) -> bool:
        """Whether the node can be computed, also if it has several results."""
        return self.value(node) is not None or self._get(node) is not None

    def with_another_op(self, node: Node, op: ops.Op) -> Array | None:
        """Returns what the node would give under other settings."""
        changed = dataclasses.replace(node, layer=dataclasses.replace(node.layer, op=op))
        return self._apply(changed, self.value)

    def supply(self, supplied: Mapping[Node, Array]) -> None:
        """Takes these in place of values that cannot be known, and forgets any that were supplied before."""
        before = self._supplied
        changed = [node for node in (*before, *supplied) if before.get(node) is not supplied.get(node)]
        consumers = self._wiring.consumers
        for node in inputs_first(changed, lambda node: [each for each in consumers[node] if each in self._computed]):
            self._computed.discard(node)
            self._needed.pop(node, None)
            self._recent_bytes -= _size(self._recent.pop(node, None))
        self._supplied = dict(supplied)
        self.shapes |= {node: array.shape for node, array in supplied.items()}

    def _missing_operands(self, node: Node) -> list[Node]:
        is_held = any(node in held for held in (self._fed, self._supplied, self._needed, self._recent))
        return [] if is_held or node not in self._wiring.from_inputs else self._wiring.operands(node)

    def _get(self, node: Node) -> Any:
        for held in (self._fed, self._supplied, self._needed, self._recent):
            if node in held:
                return held[node]
        # What comes from the weights alone is not kept, so that one layer's are in memory at a time.
        values: dict[Node, Any] = {}
        for each in inputs_first([node], lambda each: [] if each in self._fed else self._wiring.operands(each)):
            values[each] = self._fed[each] if each in self._fed else self._apply(each, values.__getitem__)
        return values[node]

    def _apply(self, node: Node, value_of: Callable[[Node], Any]) -> Any:
        if isinstance(node.op, (ops.Input, ops.Opaque)):
            return None
        if self.mode.trains(node) and self.mode.is_training and node.op.why_unknown_in_training():
            return None
        if any(value_of(each) is None for each in self._wiring.data_operands(node)):
            return None
        inputs = [value_of(each) for each in node.inputs_in(self.mode.is_training)]
        named = {name: value_of(each) for name, each in node.named.items()}
        if any(each is None for each in (*inputs, *named.values())):
            return None
        named |= {role: self._in_precision(self._weight(each.key)) for role, each in node.layer.weights.items()}
        try:
            with np.errstate(all="ignore"):
                result = node.op.run(_Context(node, self.mode), *map(self._for_this_batch, inputs), **named)
        except _RAISED_ON_INPUTS_THAT_DO_NOT_FIT as error:
            self.failures[node] = error.with_traceback(None)
            return None
        self.failures.pop(node, None)
        return tuple(map(self._in_precision, result)) if isinstance(result, tuple) else self._in_precision(result)

    def _in_precision(self, value: Any) -> Array:
        array = np.asarray(value)
        is_uniform = array.ndim > 1 and not any(array.strides)  # it must stay a view of one number
        return array.astype(self._precision, copy=False) if "float" in array.dtype.name and not is_uniform else array

    def _for_this_batch(self, array: Any) -> Any:
        """Resizes a uniform constant, such as a cell's first state, that has the run's batch size baked in."""
        if self._baked_batch is None or not self._fed or not isinstance(array, np.ndarray):
            return array
        if array.ndim > 1 and not any(array.strides) and len(array) == self._baked_batch:
            return np.broadcast_to(array[:1], (len(next(iter(self._fed.values()))), *array.shape[1:]))
        return array

    def _keep(self, node: Node, value: Any) -> None:
        self._computed.add(node)
        self._needed[node] = value
        if isinstance(value, np.ndarray):
            self.shapes[node] = value.shape
        for each in (node, *self._wiring.operands(node)):
            if self._needed.get(each) is not None and self._computed.issuperset(self._wiring.consumers[each]):
                self._recent[each] = self._needed.pop(each)
                self._recent_bytes += _size(self._recent[each])

    def _forget_old_values(self) -> None:
        while self._recent_bytes > _RECENT_BYTES and len(self._recent) > 4:
            self._recent_bytes -= _size(self._recent.pop(next(iter(self._recent))))


def _size(value: object) -> int:
    return sum(map(_size, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)
