"""The check of batch norms in training: whether their moving statistics move, and to where."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfadam._model import Graph, StoredModel, ops
from tfadam._model.ops import BatchStatistic
from tfadam._model.weights.groups import Kind
from tfadam._resume.checks import both_sides
from tfadam._resume.checks.both_sides import Batch, Numbers
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.pairing.result import Pairing
from tfadam._resume.port import ForwardPass, Host, NotRunError, Port, PortLayer, TrialSetup
from tfadam._resume.port.filling import Link
from tfadam._state import Array
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import STATISTICS

_TOLERANCE = 5e-3  # of a statistic's largest move
_ROUNDING = 1e-6  # of the statistic itself
_HUGE_VARIANCE = 1e12  # beside which a batch's own is nothing, so that what remains of it is the momentum


class Compared(NamedTuple):
    keys: set[str]  # of the statistics whose stored norm could be run
    of_modes: list[str]
    of_numbers: list[str]  # these may follow from a difference further up


def compare(batch: Batch) -> Compared:
    bench = batch.bench
    updates: dict[str, list[BatchStatistic]] = defaultdict(list)
    for (_, key), statistic in batch.mode.statistics.items():
        updates[key].append(statistic)
    roles = (*STATISTICS, "moving")
    unknown = {weight.key for node in batch.unknown for role in roles if (weight := node.weight(role))}
    known = {weight.key for node in batch.nodes for role in roles if (weight := node.weight(role))} - unknown
    found = Compared(known, [], [])
    for choice in bench.found.choices:
        for link in (each for each in choice.filling.links if each.key in known and choice.layer):
            assert choice.layer is not None
            of_mode, of_numbers = _findings(batch, link, updates[link.key], bench.found.side.named(choice.layer))
            found.of_modes.extend(filter(None, [of_mode]))
            found.of_numbers.extend(filter(None, [of_numbers]))
            if of_mode or of_numbers:
                break
    return found


def _findings(batch: Batch, link: Link, updates: Sequence[BatchStatistic], ours: str) -> tuple[str, str]:
    bench = batch.bench
    theirs, host = repr(bench.found.stored.group_of[link.key].name), bench.port.host
    before = bench.stand_in(link.key)
    move = batch.port.weight_after(link.name)[link.where] - link.layout.apply(before)
    if bool(updates) != move.any():
        return _of_the_mode(theirs, ours, host, run_trained_it=bool(updates)), ""
    moves = np.stack([link.layout.apply(each - before) for each in _outcomes(before, updates, len(batch.inputs[0]))])
    allowed = (_TOLERANCE + batch.port.tolerance) * np.abs(moves).max() + _ROUNDING * np.abs(before).max()
    if ((moves.min(axis=0) - allowed <= move) & (move <= moves.max(axis=0) + allowed)).all():
        return "", ""
    # Under another momentum, the whole move is longer or shorter by one factor.
    factor = float(np.vdot(move, moves[0]) / np.vdot(moves[0], moves[0]))
    if np.abs(move - factor * moves[0]).max() <= allowed * max(factor, 1) and "mean" in link.role:
        kept = float(np.prod([each.momentum for each in updates]))
        own = max(1 - factor * (1 - kept), 0) ** (1 / len(updates))
        return _of_the_momentum(ours, own, updates[0].momentum, host), ""
    statistic = link.role.replace("_", " ") or "moving statistic"
    return (
        "",
        f"In training, the {statistic} of the model's {ours} moves otherwise than that of the run's norm {theirs}.",
    )


def _outcomes(before: Array, updates: Sequence[BatchStatistic], batch_size: int) -> Iterator[Array]:
    """Yields the statistic after the pass, with the variance biased or not, and with the calls in either order."""
    for is_unbiased in False, True:
        for in_order in updates, updates[::-1]:
            value = before.astype(np.float64)
            for update in in_order:
                size = max(batch_size, 2) if update.sample_size is None else update.sample_size
                factor = size / (size - 1) if is_unbiased and size > 1 else 1
                value = value * update.momentum + factor * update.value.reshape(before.shape) * (1 - update.momentum)
            yield value


def _of_the_mode(theirs: str, ours: str, host: Host, run_trained_it: bool) -> str:
    if run_trained_it:
        return (
            f"In training, the model's norm {ours} leaves its moving statistics as they are, but the run's {theirs} "
            f"updated them from each batch. {host.how_to_train_a_norm}"
        ).strip()
    return (
        f"The run's norm {theirs} did not update its moving statistics in training, since it was frozen or called with "
        f"training=False, but the model's {ours} does. {host.how_to_freeze_a_norm}"
    ).strip()


def _of_the_momentum(ours: str, own: float, stored: float, host: Host) -> str:
    own, stored = (float(f"{1 - float(f'{1 - each:.3g}'):.8g}") for each in (own, stored))
    own, stored = (round(host.momentum_in_its_terms(each), 8) for each in (own, stored))
    return f"The norm {ours} has momentum {own}, but the run had {stored}."


def of_the_other_norms(
    stored: StoredModel, pairing: Pairing, port: Port, frozen: Collection[str], compared: Collection[str]
) -> list[OpenPoint]:
    """Checks the mode and the momentum of the norms whose stored input is unknown, as far as the file tells those.

    `frozen` has the weights whose norm stops with them, as it does in Keras.
    """
    keys = {
        link.name: link.key for link in pairing.links if link.role == "moving_variance" and link.key not in compared
    }
    norms = {layer.parts["moving_variance"][0].name: layer for layer in port.layers if layer.kind is Kind.BATCH_NORM}
    momenta = {name: _stored_momentum(stored, keys[name], norms[name], frozen) for name in keys if name in norms}
    wanted = {name: momentum for name, momentum in momenta.items() if momentum is not None}
    if not wanted:
        return []
    if port.forward is None or not port.host.has_a_training_mode:
        stopped = [norms[name].name for name, momentum in wanted.items() if momentum == 1]
        text = f"The run kept {listed(stopped, 4)} on their moving statistics in training. Nothing shows that yours do."
        return (
            [OpenPoint(Word.UNCHECKED, f"{text} {port.host.how_to_freeze_a_norm}".strip())]
            if stopped and not port.host.is_keras
            else []
        )
    try:
        kept = _shares_kept(stored, pairing, port, port.forward, frozen, wanted)
    except NotRunError as failure:
        return [both_sides.unchecked("in training", failure)]
    points = []
    for name, momentum in wanted.items():
        uses = sum(name in names for names in port.forward.uses.values())
        calls = np.array([1, uses])  # a graph has counted them already
        ours, theirs = repr(norms[name].name), repr(keys[name].rpartition("/")[0])
        if (kept[name] == 1) != (momentum == 1):
            points.append(OpenPoint(Word.LAYERS, _of_the_mode(theirs, ours, port.host, run_trained_it=momentum < 1)))
        elif not np.isclose(1 - kept[name], 1 - momentum**calls, _TOLERANCE, _ROUNDING).any():
            points.append(OpenPoint(Word.LAYERS, _of_the_momentum(ours, kept[name], momentum, port.host)))
    return points


def _stored_momentum(stored: StoredModel, key: str, norm: PortLayer, frozen: Collection[str]) -> float | None:
    """Returns the share of a statistic that a pass keeps, or None if the file does not tell."""
    nodes = stored.graph.in_training.nodes if isinstance(stored.graph, Graph) else ()
    calls = [node for node in nodes if (weight := node.weight("moving_variance")) and weight.key == key]
    if calls:
        momenta = [
            node.op.momentum for node in calls if isinstance(node.op, ops.BatchNorm) and node.training is not False
        ]
        return float(np.prod([each for each in momenta if each is not None]))
    weights = [part.name for role in ("gamma", "beta") for part in norm.parts.get(role, ())]
    if weights and all(name in frozen for name in weights):
        return 1.0
    op = next((group.op for group in stored.groups if key in group.tensor_names()), None)
    return op.momentum if isinstance(op, ops.BatchNorm) else None


def _shares_kept(
    stored: StoredModel,
    pairing: Pairing,
    port: Port,
    forward: ForwardPass,
    frozen: Collection[str],
    names: Collection[str],
) -> Mapping[str, float]:
    filled = pairing.filling.parameters(stored.tensors.__getitem__, forward.own_weight, port.shapes.__getitem__)

    def weight(name: str) -> Array:
        return np.full(port.shapes[name], _HUGE_VARIANCE, np.float32) if name in names else filled(name)

    has_one_sample = all(each.shape[:1] == (1,) for each in forward.example)
    inputs = [each.repeat(2, axis=0) if has_one_sample else each for each in forward.example]
    with forward.start_trial(TrialSetup(weight, frozen)) as trial:
        after = trial.run(inputs, training=True, numbers_for=Numbers().plain).weight_after
        return {name: float(np.median(after(name) / np.float32(_HUGE_VARIANCE))) for name in names}
