"""Running a graph on demand, while holding little more than the values that are still needed."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfadam._graph.graph import Graph, Node, inputs_first
from tfadam._graph.operations import OPERATIONS
from tfadam._state import Array, Shape

_RECENT_BYTES = 32 << 20  # a search that goes back a few layers finds their values still here


class Evaluation:
    """The values of one graph on one set of inputs and weights. A value that cannot be known is None."""

    def __init__(self, graph: Graph, fed: Mapping[Node, Array], weight: Callable[[str], Array]) -> None:
        self._graph = graph
        self._weight = weight
        self._given: dict[Node, Array] = dict(fed)
        self._needed: dict[Node, Any] = {}  # those with a consumer that has yet to be computed
        self._recent: dict[Node, Any] = {}  # the oldest first
        self._recent_bytes = 0
        self._computed: set[Node] = set()
        self._fed = set(fed)
        self.failures: dict[Node, Exception] = {}  # what each operation raised, when it last ran
        self.shapes: dict[Node, Shape] = {node: array.shape for node, array in fed.items()}

    def value(self, node: Node) -> Array | None:
        missing = [each for each in inputs_first([node], self._missing_operands) if self._missing_operands(each)]
        self._computed.difference_update(missing)
        for operand in {operand for each in missing for operand in each.operands if operand in self._recent}:
            self._needed[operand] = self._recent.pop(operand)
            self._recent_bytes -= _size(self._needed[operand])
        for each in missing:
            self._forget_old_values()
            self._keep(each, self._compute(each))
        value = self._get(node)
        return value if isinstance(value, np.ndarray) else None

    def is_known(self, node: Node) -> bool:
        """Whether the node can be computed, also if it has several results."""
        return self.value(node) is not None or self._get(node) is not None

    def adopt(self, adopted: Mapping[Node, Array]) -> None:
        """Takes these in place of values that cannot be known, and forgets any that were adopted before."""
        current = {node: value for node, value in self._given.items() if node not in self._fed}
        if current.keys() == adopted.keys() and all(current[node] is adopted[node] for node in adopted):
            return
        changed = [node for node in (*current, *adopted) if current.get(node) is not adopted.get(node)]
        for node in inputs_first(
            changed, lambda node: [each for each in self._graph.consumers[node] if each in self._computed]
        ):
            self._computed.discard(node)
            self._needed.pop(node, None)
            self._recent_bytes -= _size(self._recent.pop(node, None))
        self._given = {node: self._given[node] for node in self._fed} | dict(adopted)
        self.shapes |= {node: array.shape for node, array in adopted.items()}

    def _has(self, node: Node) -> bool:
        return node in self._given or node in self._needed or node in self._recent

    def _missing_operands(self, node: Node) -> list[Node]:
        return [] if self._has(node) or node not in self._graph.from_inputs else node.operands

    def _get(self, node: Node) -> Any:
        for held in (self._given, self._needed, self._recent):
            if node in held:
                return held[node]
        # Weights are not kept, so that one layer's are in memory at a time.
        values: dict[Node, Any] = {}
        for each in inputs_first([node], lambda each: each.operands):
            values[each] = self._apply(each, values.__getitem__)
        return values[node]

    def _compute(self, node: Node) -> Any:
        if any(self._get(each) is None for each in node.operands if each in self._graph.from_inputs):
            return None
        return self._apply(node, self._get)

    def _apply(self, node: Node, value_of: Callable[[Node], Any]) -> Any:
        if node.op == "weight":
            return self._weight(node.attributes["key"])
        if node.op not in OPERATIONS:
            return None
        inputs = [value_of(each) for each in node.inputs]
        named = {name: value_of(each) for name, each in node.named.items()}
        if any(each is None for each in (*inputs, *named.values())):
            return None
        try:
            with np.errstate(all="ignore"):
                result = OPERATIONS[node.op](*self._for_this_batch(inputs), **named, **node.attributes)
        except (ValueError, TypeError, LookupError, ArithmeticError, MemoryError) as error:  # its inputs do not fit
            self.failures[node] = error.with_traceback(None)
            return None
        self.failures.pop(node, None)
        if isinstance(result, tuple):
            return result
        result = np.asarray(result)
        return result.astype(np.float32) if result.dtype == np.float64 else result

    def _for_this_batch(self, inputs: list[Any]) -> list[Any]:
        """Resizes uniform constants to our batch.

        Zeros and ones, as for a cell's first state, may have the run's batch size baked in.
        """
        batch = self._graph.baked_batch
        if batch is None or not self._fed:
            return inputs
        ours = len(self._given[next(iter(self._fed))])

        def resized(array: Any) -> Any:
            is_uniform = isinstance(array, np.ndarray) and array.ndim > 1 and not any(array.strides)
            return np.broadcast_to(array[:1], (ours, *array.shape[1:])) if is_uniform and len(array) == batch else array

        return list(map(resized, inputs))

    def _keep(self, node: Node, value: Any) -> None:
        self._computed.add(node)
        self._needed[node] = value
        if isinstance(value, np.ndarray):
            self.shapes[node] = value.shape
        for each in (node, *node.operands):
            if self._needed.get(each) is not None and self._computed.issuperset(self._graph.consumers[each]):
                self._recent[each] = self._needed.pop(each)
                self._recent_bytes += _size(self._recent[each])

    def _forget_old_values(self) -> None:
        while self._recent_bytes > _RECENT_BYTES and len(self._recent) > 4:
            self._recent_bytes -= _size(self._recent.pop(next(iter(self._recent))))


def _size(value: object) -> int:
    return sum(map(_size, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)
