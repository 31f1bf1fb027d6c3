"""The check of random layers: what each side draws, how much of it, and where that goes."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfadam._model import Node, ops
from tfadam._model.ops import Draw, DrawKind
from tfadam._resume.checks.both_sides import Batch, Numbers
from tfadam._resume.compare import agreement, probes
from tfadam._state import Array
from tfadam._support.messages import in_brackets

_MOST_SHOWN = 3
_MOST_PATTERNS = 4  # stored draws to try a pattern on, and draws of the port for each


class Sort(NamedTuple):
    kind: DrawKind
    rate: float

    @classmethod
    def of(cls, draw: Draw) -> "Sort":
        return cls(draw.kind, round(draw.rate, 4))

    def __str__(self) -> str:
        return f"dropout at the rate {self.rate}" if self.kind is DrawKind.MASK else self.kind.value


def _stored_draws(batch: Batch) -> list[tuple[Node, Draw]]:
    return [(node, draw) for node in batch.nodes for draw in batch.mode.draws.get(node, ())]


def _totals(draws: Sequence[Draw]) -> Counter[Sort]:
    """Counts numbers and not calls, so that a port may draw one mask in pieces, or several as one."""
    totals: Counter[Sort] = Counter()
    for draw in draws:
        if draw.rate or draw.kind is not DrawKind.MASK:
            totals[Sort.of(draw)] += math.prod(draw.shape)
    return totals


_UNIFORM = Sort(DrawKind.UNIFORM, 0)


class _Balance(NamedTuple):
    """How many random numbers of each sort one side draws beyond the other's."""

    lacking: Counter[Sort]  # in the port
    extra: Counter[Sort]
    spare_uniform: int  # those that no dropout of the run's accounts for

    @classmethod
    def of(cls, batch: Batch) -> "_Balance":
        ours, theirs = _totals(batch.port_draws), _totals([draw for _, draw in _stored_draws(batch)])
        uniform = ours.pop(_UNIFORM, 0)
        lacking = theirs - ours
        masks = Counter({sort: count for sort, count in lacking.items() if sort.kind is DrawKind.MASK})
        if uniform < masks.total():
            return cls(lacking, ours - theirs, spare_uniform=0)
        # The port makes those masks by hand. Their rates show in the outputs.
        return cls(lacking - masks, ours - theirs, spare_uniform=uniform - masks.total())


def has_spare_uniform_numbers(batch: Batch) -> bool:
    return _Balance.of(batch).spare_uniform > 0 and not _may_draw_unseen(batch)


def _may_draw_unseen(batch: Batch) -> bool:
    return bool(batch.unknown or batch.bench.found.side.without_counterpart)


def of_totals(batch: Batch) -> str:
    lacking, extra, spare_uniform = _Balance.of(batch)
    # The size of a draw just after a gap is unknown, but the port must have one of its sort.
    after_gaps = {node: sort for node in batch.nodes if node in batch.unknown and (sort := _sort_of(node, batch))}
    unmatched = {node: sort for node, sort in after_gaps.items() if sort not in extra and not spare_uniform}
    if not (lacking or unmatched) and (not extra or _may_draw_unseen(batch)):
        return ""
    differing = lacking + extra
    in_the_run = [_of_the_run(node, draw) for node, draw in _stored_draws(batch) if Sort.of(draw) in differing]
    in_the_port = [_described(draw) + in_brackets(draw.line) for draw in batch.port_draws if Sort.of(draw) in differing]
    theirs = _some([*in_the_run, *(f"{sort} in {node.name!r}" for node, sort in unmatched.items())])
    text = f"The random layers differ in training. The run has {theirs}; the model has {_some(in_the_port)}."
    if in_the_run and in_the_port and not (lacking and extra):
        text += " One is missing or extra, in another place, or of another kind, such as a spatial or a recurrent one."
    if extra and any(node.training is False and isinstance(node.op, ops.Dropout) for node in batch.nodes):
        text += " A training=False in the run turned a dropout off; Keras 3.16 keeps that for all later layers."
    return text


def _sort_of(node: Node, batch: Batch) -> Sort | None:
    if not batch.mode.trains(node) or node.op.why_unknown_in_training():
        return None
    if isinstance(node.op, (ops.Dropout, ops.AlphaDropout)) and node.op.rate:
        return Sort(DrawKind.MASK, round(node.op.rate, 4))
    return Sort(DrawKind.NORMAL, 0) if isinstance(node.op, ops.GaussianNoise) and node.op.stddev else None


def _described(draw: Draw) -> str:
    return f"{Sort.of(draw)} of shape {draw.shape}"


def _of_the_run(node: Node, draw: Draw) -> str:
    text = f"{_described(draw)} in {node.name!r}"
    return f"{text}, with {node.op.masks}" if isinstance(node.op, ops.Recurrent) else text


def _some(descriptions: Sequence[str]) -> str:
    counts = Counter(descriptions)
    shown = [text if count == 1 else f"{count} times {text}" for text, count in counts.items()]
    more = f", and {len(shown) - _MOST_SHOWN} more" if len(shown) > _MOST_SHOWN else ""
    return ", and ".join(shown[:_MOST_SHOWN]) + more or "none like that"


def of_patterns(batch: Batch, numbers: Numbers) -> str:
    """Gives both sides the same real draw, where one that keeps all cannot show the place or the shared axes."""
    is_regrouped = any(link.layout.regroups_features for link in batch.bench.filling.links)
    stored = _stored_draws(batch)
    doubtful = [(node, draw) for node, draw in stored if _needs_a_pattern(node, draw, batch)]
    for node, draw in [each for each in doubtful if not (is_regrouped and len(each[1].shape) < 3)][:_MOST_PATTERNS]:
        place = [each for each, other in stored if Sort.of(other) == Sort.of(draw)].index(node)
        alike = [number for number, each in enumerate(batch.port_draws) if Sort.of(each) == Sort.of(draw)]
        nearest_first = sorted(alike, key=lambda number: abs(alike.index(number) - place))
        fitting = [each for each in nearest_first if agreement.fitting_axes(batch.port_draws[each].shape, draw.shape)]
        tries = itertools.chain.from_iterable(
            _patterns(batch, number, node, draw, numbers) for number in fitting[:_MOST_PATTERNS]
        )
        if fitting and all(_differs_with(each, batch) for each in tries):
            line = batch.port_draws[fitting[0]].line
            return (
                f"The model's {Sort.of(draw)}{in_brackets(line)} has the size of the run's {node.op} in "
                f"{node.name!r}, but the same draw gives other outputs. It is in another place, or shares other axes."
            )
    return ""


def _needs_a_pattern(node: Node, draw: Draw, batch: Batch) -> bool:
    """A uniform mask is only a factor, which passes through a step without a bias. A norm takes uniform noise out."""
    if not isinstance(node.op, (ops.Dropout, ops.GaussianNoise)):
        return False
    if draw.is_shared or draw.kind is DrawKind.NORMAL:
        return True
    return any(_mixes_without_a_bias(each) for each in _neighbours(node, batch))


def _neighbours(node: Node, batch: Batch) -> Iterator[Node]:
    """Yields the steps before and after the node, also beyond an activation."""
    for onwards in batch.wiring.data_operands, batch.wiring.consumers.__getitem__:
        for near in onwards(node):
            yield from onwards(near) if isinstance(near.op, ops.Activation) else [near]


def _mixes_without_a_bias(node: Node) -> bool:
    mixes = isinstance(node.op, (ops.Dense, ops.EinsumDense, ops.Convolution, ops.Pooling)) or node.op.name == "matmul"
    return mixes and node.weight("bias") is None and node.type.shape == node.inputs[0].type.shape


def _patterns(batch: Batch, number: int, node: Node, draw: Draw, numbers: Numbers) -> Iterator[Numbers]:
    shape = batch.port_draws[number].shape
    uniform = probes.uniform(node.name, shape)
    pattern: Array = (
        (uniform > np.median(uniform)).astype(np.float32) if draw.kind is DrawKind.MASK else 4 * uniform - 2
    )
    for axes in agreement.fitting_axes(shape, draw.shape):
        yield numbers._replace(
            of_port_draws={number: pattern}, of_nodes={node: pattern.transpose(axes).reshape(draw.shape)}
        )


def _differs_with(numbers: Numbers, batch: Batch) -> bool:
    with batch.bench.trial() as session:
        return session.run(batch.inputs, True, numbers).difference() is not None
