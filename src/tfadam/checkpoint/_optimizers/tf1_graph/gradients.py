"""What lies between backpropagation and Adam, and which terms of a gradient come from a penalty on the weights."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfadam._state import Array
from tfadam.checkpoint._formats.tensorflow.graph_def import VARIABLE_OPS, GraphDef, NodeDef, Output
from tfadam.checkpoint._optimizers.inventory import Penalty
from tfadam.checkpoint._optimizers.tf1_graph.arithmetic import Evaluator, UnknownError
from tfadam.checkpoint._optimizers.tf1_graph.updates import AdamUpdate

_SCOPE_OF_A_GRADIENT = re.compile(r"(?P<path>.*)_grad(_\d+)?/")
_TAPE_SCOPE = re.compile(r"(^|/)gradient_tape/")
_TINY = 1e-12
_HUGE = 1e9


class Backpropagation:
    def __init__(self, graph: GraphDef, trained: set[str]) -> None:
        """Finds the gradients' scopes. `trained` has the keys of the variables that an optimizer updates."""
        self._graph = graph
        self._trained = trained
        paths = {match["path"] for name in graph.nodes if (match := _SCOPE_OF_A_GRADIENT.match(name))}
        self._scope_of = {path: scope for path in paths if (scope := self._scope_before_a_node(path))}
        self._scopes = tuple(set(self._scope_of.values()))

    def differentiated(self) -> set[str]:
        """Returns the names of the nodes between the weights and a loss, as far as their gradients have nodes."""
        return {path.removeprefix(scope) for path, scope in self._scope_of.items()}

    def _scope_before_a_node(self, path: str) -> str | None:
        """Returns the scope of a gradient's node. `tf.gradients` names the gradient of each node SCOPE/NODE_grad."""
        parts = path.split("/")
        cuts = (cut for cut in range(1, min(len(parts), 16)) if "/".join(parts[cut:]) in self._graph.nodes)
        return next(("/".join(parts[:cut]) + "/" for cut in cuts), None)

    def holds(self, node: NodeDef) -> bool:
        if node.op == "AddN":  # a tape adds up its terms outside its scope
            return self._is_in_scope(node) or all(self._is_in_scope(self._graph.maker(each)) for each in node.inputs)
        return self._is_in_scope(node)

    def _is_in_scope(self, node: NodeDef) -> bool:
        return node.name.startswith(self._scopes) or bool(_TAPE_SCOPE.search(node.name))

    def raw_gradient(self, update: AdamUpdate) -> Output | None:
        """Returns the result of backpropagation that is nearest to the update."""
        gradient = update.tensors["gradient"]
        node = self._graph.maker(gradient)
        if node.op == "UnsortedSegmentSum" and not self.holds(node):  # its indices are nearer than its values
            gradient = node.inputs[0]
        nearest = self._graph.ancestors(gradient, most=40)
        return next((each for each in nearest if self.holds(self._graph.nodes[each.node])), None)

    def clipping(
        self, updates: Sequence[AdamUpdate], ranks: Sequence[int], known: Mapping[Output, Array]
    ) -> dict[str, float] | None:
        """Returns the clipping as a setting, or nothing if the gradients arrive unchanged. None if it is neither.

        It tries tiny gradients, huge ones, and some near the limit. `known` has stand-ins for scalar variables.
        """
        raw = [self.raw_gradient(update) for update in updates]
        if None in raw:
            return None
        random = np.random.default_rng(0)
        probes = {each: random.uniform(0.5, 2, (2,) * min(rank, 8)) for each, rank in zip(raw, ranks) if each}
        for number, probe in enumerate(probes.values()):
            probe *= np.resize([1, -1] if number % 2 else [-1, 1], probe.shape)

        def before_and_after(scale: float) -> tuple[list[Array], list[Array]]:
            evaluator = Evaluator(self._graph, {**known, **{each: probe * scale for each, probe in probes.items()}})
            before = [evaluator.value(each) for each in raw if each]
            return before, [evaluator.value(update.tensors["gradient"]) for update in updates]

        try:
            before, after = before_and_after(_HUGE)
            for name, (limit_of, clip) in _CLIPS.items():
                limit = limit_of(after)
                scales = (_TINY, _HUGE, limit, limit / 3)
                if 0 < limit < np.inf and all(_agree(clip(x, limit), y) for x, y in map(before_and_after, scales)):
                    return {} if _agree(before, after) else {name: float(np.float32(limit))}
        except UnknownError:
            return None
        return {} if _agree(before, after) and _agree(*before_and_after(_TINY)) else None

    def penalties(self, update: AdamUpdate) -> Iterator[Penalty]:
        """Yields one for each term of the gradient that depends on the weights and not on the data."""
        raw = self.raw_gradient(update)
        terms = self._terms(raw) if raw else []
        penalizing = [term for term in terms if self._is_of_a_penalty(term, update.variable)]
        for term in penalizing if len(penalizing) < len(terms) else ():
            yield self._penalty(term, update.variable)

    def _terms(self, gradient: Output) -> list[Output]:
        terms: list[Output] = []
        waiting = [gradient]
        while waiting and len(terms) + len(waiting) < 10_000:
            tensor = self._graph.origin(waiting.pop())
            node = self._graph.nodes[tensor.node]
            if node.op == "AddN":
                waiting += node.inputs
            elif node.op == "ConcatV2" and "_grad/" not in node.name:  # how sparse gradients are added
                waiting += node.inputs[:-1]
            else:
                terms.append(tensor)
        return terms

    def _is_of_a_penalty(self, term: Output, variable: NodeDef) -> bool:
        if term.node not in self._from_data:
            return term.node in self._from_weights
        # Its factor may be fed, in a placeholder that looks like data.
        scope = _SCOPE_OF_A_GRADIENT.match(term.node)
        return scope is not None and any(
            scope["path"].endswith(f"/{name}") for name in self._l2_losses.get(variable.name, ())
        )

    @functools.cached_property
    def _l2_losses(self) -> dict[str, list[str]]:
        by_variable: dict[str, list[str]] = {}
        for node in self._graph.nodes.values():
            if node.op == "L2Loss" and node.inputs:
                by_variable.setdefault(self._graph.origin(node.inputs[0]).node, []).append(node.name)
        return by_variable

    @functools.cached_property
    def _from_weights(self) -> set[str]:
        return self._graph.computed_from(lambda node: node.op in VARIABLE_OPS and node.key in self._trained)

    @functools.cached_property
    def _from_data(self) -> set[str]:
        def is_data(node: NodeDef) -> bool:
            if (constant := node.constant()) is not None:
                is_shape = constant.dtype == np.int32 and constant.ndim == 1
                return constant.size > 1 and any(constant.strides) and not is_shape
            if node.op in VARIABLE_OPS or node.op.startswith("Placeholder"):
                return node.attributes.get("shape") != () and node.key not in self._trained
            return bool(re.search("Iterator|Dequeue|Unstage|Random|PyFunc", node.op))

        return self._graph.computed_from(is_data)

    def _penalty(self, term: Output, variable: NodeDef) -> Penalty:
        """Returns the penalty that has this term as its gradient.

        The gradient of the usual penalties is `l1 * sign(w) + 2 * l2 * w`.
        """
        weights = np.array([1.0, 2.0, -5.0])
        try:
            values = np.broadcast_to(
                Evaluator(self._graph, {Output(variable.name): weights}).value(term), weights.shape
            )
            l2 = (values[1] - values[0]) / 2
            l1 = values[0] - 2 * l2
            if np.isclose(values[2], -l1 - 10 * l2, rtol=1e-6, atol=0):
                l1, l2 = (float(f"{each:.6g}") if abs(each) > 1e-9 * abs(values[0]) else 0.0 for each in (l1, l2))
                return Penalty((), variable.key, l1=l1, l2=l2)
        except (UnknownError, ValueError):
            pass
        return Penalty((), variable.key, description=f"the term whose gradient is {term.node!r}")


def _norm(*arrays: Array) -> float:
    return float(np.sqrt(sum(np.square(each).sum() for each in arrays)))


def _by_global_norm(gradients: list[Array], limit: float) -> list[Array]:
    scale = min(1, limit / _norm(*gradients))
    return [each * scale for each in gradients]


class _Clip(NamedTuple):
    limit_of: Callable[[list[Array]], float]  # read off huge gradients that were clipped
    apply: Callable[[list[Array], float], list[Array]]


_CLIPS = {
    "global_clipnorm": _Clip(limit_of=lambda clipped: _norm(*clipped), apply=_by_global_norm),
    "clipnorm": _Clip(
        limit_of=lambda clipped: _norm(clipped[0]),
        apply=lambda gradients, limit: [each * min(1, limit / _norm(each)) for each in gradients],
    ),
    "clipvalue": _Clip(
        limit_of=lambda clipped: float(np.abs(clipped[0]).max()),
        apply=lambda gradients, limit: [each.clip(-limit, limit) for each in gradients],
    ),
}


def _agree(first: Sequence[Array], second: Sequence[Array]) -> bool:
    return all(a.shape == b.shape and np.allclose(a, b, rtol=1e-6, atol=0) for a, b in zip(first, second))
