"""The check of gradients: the port's own, against a directional difference of the stored model in float64."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from tfadam._model import ops
from tfadam._resume.checks.both_sides import Batch, Source
from tfadam._resume.compare import agreement, probes
from tfadam._resume.compare.endings import Ending
from tfadam._resume.compare.sides import union
from tfadam._resume.port import PortLayer
from tfadam._resume.port.filling import Link
from tfadam._state import Array

_STEP = 1e-7  # the most that a weight moves, as a rule. A larger step would cross the bends of too many ReLUs.
_DIRECTIONS = 2
# A direction is scaled so that each tensor adds about 1 to the derivative. These two are errors in that unit.
_SUSPICIOUS = 1e-2
_CERTAIN = 2e-2  # for one tensor
# A gradient this small beside its neighbours' may be all rounding, as that of a bias before a norm is.
_ROUNDING = 1e-2
_NEIGHBOURS = 3  # on either side, in running order
# These two are shares of the objective's size.
_SMALLEST_CHANGE = 1e-11  # that float64 shows
_SMALLEST_NORM = 1e-5


def findings(batch: Batch) -> tuple[set[str], str]:
    """Returns the keys whose gradients were compared, and how they differ if they do."""
    compared: set[str] = set()
    outputs: dict[Source, Ending] = {
        source: ending for source, ending in batch.compared.items() if isinstance(source, int)
    }
    landmarks: list[dict[Source, Ending]] = [
        {source: ending} for source, ending in batch.compared.items() if isinstance(source, str)
    ]
    for tensors in filter(None, [outputs, *landmarks]):
        links = _testable_links(batch, tensors.values(), but_for=compared)
        compared.update(links)
        if links and (text := _Objective(batch, tensors, links).finding()):
            return compared, text
    return compared, ""


def _testable_links(batch: Batch, endings: Collection[Ending], but_for: Collection[str]) -> dict[str, list[Link]]:
    """Returns, by key in running order, the trained weights that lead to these tensors by no way through a gap."""
    bench, stored = batch.bench, batch.bench.found.stored
    nodes = [ending.node for ending in endings]
    behind_gaps = [node for node in stored.leading_to(nodes) if node in batch.supplied] if batch.supplied else []
    keys = union(stored.upstream[node] for node in nodes) & ~union(stored.upstream[node] for node in behind_gaps)
    links: dict[str, list[Link]] = {key: [] for key in stored.keys_in(keys) if key not in but_for}
    for link in bench.filling.links:
        is_trained = link.name not in bench.frozen and link.name not in bench.port.untrainable
        if link.key in links and is_trained and stored.model.weights[link.key].trainable:
            links[link.key].append(link)
    return {key: own for key, own in links.items() if own}


class _Objective:
    """A sum of some tensors' numbers, each times a random factor."""

    def __init__(self, batch: Batch, tensors: Mapping[Source, Ending], links: Mapping[str, Sequence[Link]]) -> None:
        self._batch = batch
        self._tensors = tensors
        self._links = links
        self._factors: dict[Source, Array] = {}  # in the stored form
        cotangents = {}
        for source, ending in tensors.items():
            theirs, ours = batch.theirs(ending), batch.ours(source)
            assert ours is not None
            counts = batch.counted(ending, theirs) & np.isfinite(theirs)
            self._factors[source] = (probes.uniform(str(source), theirs.shape) - np.float32(0.5)) * counts
            cotangents[source] = agreement.as_the_port_has_it(self._factors[source], ours.shape, ending.axes)
        self._gradient = batch.port.gradient(cotangents, {link.name for own in links.values() for link in own})
        self._norms = {key: self._norm(key) for key in links}
        terms = (self._factors[source] * np.nan_to_num(batch.theirs(ending)) for source, ending in tensors.items())
        self._size = sum(float(np.linalg.norm(each)) for each in terms) or 1.0
        self._scales = self._scales_of_the_directions()

    def _scales_of_the_directions(self) -> dict[str, float]:
        norms = list(self._norms.values())
        scales = {}
        for place, (key, norm) in enumerate(self._norms.items()):
            nearby = max(norms[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS + 1])
            scales[key] = max(norm, _ROUNDING * nearby if norm else 0, _SMALLEST_NORM * self._size)
        return scales

    def _norm(self, key: str) -> float:
        return float(np.sqrt(sum(np.square(each, dtype=np.float64).sum() for _, each in self._pieces(key))))

    def _pieces(self, key: str) -> Iterator[tuple[Link, Array]]:
        return (
            (link, self._gradient[link.name][link.where]) for link in self._links[key] if link.name in self._gradient
        )

    def finding(self) -> str:
        if broken := [key for key, norm in self._norms.items() if not np.isfinite(norm)]:
            return f"The model's gradient of {self._named(broken[-1])} is not finite, where the run's is."
        without = [key for key, norm in self._norms.items() if norm == 0]
        # Far from the outputs, the true gradient may be too small to measure. It is still not missing.
        unreached = [key for key in without if not any(self._pieces(key)) and not self._stops_after(key)]
        if key := next(reversed(unreached), None) or (self._last_that_differs(without, seed=0) if without else None):
            cause = self._batch.bench.port.host.what_stops_a_gradient
            text = f"No gradient reaches the model's {self._named(key)}, though one did in the run."
            return f"{text} Look for {cause} in it or after it."
        others = [key for key, norm in self._norms.items() if norm > 0]
        for seed in range(_DIRECTIONS if others else 0):
            if key := self._last_that_differs(others, seed):
                return self._of_another_gradient(key)
        return ""

    def _last_that_differs(self, keys: Sequence[str], seed: int) -> str | None:
        """Bisects. A wrong gradient makes all before it wrong, so the last is the one to name."""
        error = self._error(keys, seed)
        if abs(error) <= _SUSPICIOUS:
            return None
        while len(keys) > 1:
            middle = len(keys) // 2
            of_later = self._error(keys[middle:], seed)
            if abs(of_later) > max(_SUSPICIOUS / 2, abs(error - of_later) / 20):
                keys, error = keys[middle:], of_later
            else:
                keys, error = keys[:middle], error - of_later
        # Rounding in many tensors may add up to something suspicious, but none of them then differs by itself.
        errors = [error, *(self._error(keys, _DIRECTIONS + each) for each in range(2))]
        return keys[0] if np.sqrt(np.mean(np.square(errors))) > _CERTAIN else None

    def _direction(self, key: str, seed: int) -> Array:
        numbers = probes.uniform(key, self._batch.bench.found.stored.shapes[key], seed + 1)
        return (numbers - np.float32(0.5)) * np.float32(12**0.5 / self._scales[key])

    def _error(self, keys: Collection[str], seed: int) -> float:
        """Returns by how much the two derivatives differ, along a random direction in these tensors."""
        batch, moved = self._batch, set(keys)
        step = max(_STEP * min(self._scales[key] for key in keys), _SMALLEST_CHANGE * self._size)
        ours = sum(
            float(np.multiply(piece, link.layout.apply(self._direction(key, seed))).sum(dtype=np.float64))
            for key in keys
            for link, piece in self._pieces(key)
        )

        def weight(key: str) -> Array:
            stand_in = batch.bench.stand_in(key)
            return stand_in + step * self._direction(key, seed).astype(np.float64) if key in moved else stand_in

        # The difference would see through a `stop_gradient`, were its output not held.
        held = [node for node in batch.values if isinstance(node.op, ops.StopGradient)]
        evaluation = batch.evaluation(weight, np.float64, held)
        change = 0.0
        for source, ending in self._tensors.items():
            after = ending.array(evaluation)
            assert after is not None
            change += float(
                np.sum(self._factors[source] * (after - batch.theirs(ending)), where=self._factors[source] != 0)
            )
        return ours - change / step

    def _layer(self, key: str) -> PortLayer:
        found = self._batch.bench.found
        return next(each.layer for each in found.choices if each.layer and each.keys & found.stored.bits[key])

    def _named(self, key: str) -> str:
        return self._batch.bench.found.side.named(self._layer(key))

    def _stops_after(self, key: str) -> list[str]:
        stored = self._batch.bench.found.stored
        stops = [node for node in self._batch.nodes if isinstance(node.op, ops.StopGradient)]
        return [node.name for node in stops if stored.upstream.get(node, 0) & stored.bits[key]]

    def _of_another_gradient(self, key: str) -> str:
        layer = self._layer(key)
        text = f"The gradient of the model's {self._named(key)} differs from the run's, though the outputs agree."
        if stops := self._stops_after(key):
            return f"{text} The run stops the gradient at {stops[0]!r}. The model must do so there, and nowhere else."
        if layer.padding_row is not None:
            return f"{text} It has a padding_idx, whose row gets no gradient. In TensorFlow it does, so leave it out."
        cause = (
            "scale_grad_by_freq, " if "embeddings" in layer.parts and self._batch.bench.port.host.may_move_axes else ""
        )
        stop = self._batch.bench.port.host.what_stops_a_gradient
        return f"{text} Look for {cause}{stop}, a hook or a backward pass of your own, in it or after it."
