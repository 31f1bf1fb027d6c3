"""Which of the stored layers the port stands for, in a file with several networks. A GAN's has two."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tfadam._model.weights.groups import WeightGroup
from tfadam._resume.pairing.corrections import Corrections
from tfadam._resume.pairing.vocabulary import Vocabulary
from tfadam._resume.port import Port


class Training(NamedTuple):
    """The keys that the file's optimizers train."""

    by_adam: Sequence[Collection[str]] = ()
    chosen: Collection[str] | None = None  # by the one that the caller has chosen
    has_other_optimizers: bool = False

    @property
    def preferred(self) -> Collection[str]:
        return {key for keys in self.by_adam for key in keys} if self.chosen is None else self.chosen


def fitting(
    groups: Sequence[WeightGroup], training: Training, port: Port, corrections: Corrections
) -> list[list[WeightGroup]]:
    """Returns the networks whose matrices have the sizes of the port's. There are none in a file that is just one."""
    ours = _matrix_sizes(port.layers, corrections.kept_names)
    if (
        len(training.by_adam) + training.has_other_optimizers < 2
        or _matrix_sizes(groups, corrections.skipped_keys) == ours
    ):
        return []
    found = {
        frozenset(network): network
        for own in (training.by_adam if training.chosen is None else [training.chosen])
        for network in _networks(own, training.by_adam, groups)
        if _matrix_sizes(network, corrections.skipped_keys) == ours and corrections.named_keys <= keys_of(network)
    }
    return [network for own, network in found.items() if not any(own < other for other in found)]


def by_their_names(
    networks: Sequence[list[WeightGroup]], groups: Sequence[WeightGroup], port: Port
) -> Sequence[list[WeightGroup]]:
    """Returns those whose names correspond to the port's, or else all."""
    vocabulary = Vocabulary(groups, port.layers)
    labels = set(map(vocabulary.label, port.layers))
    return [network for network in networks if set(map(vocabulary.label, network)) == labels] or networks


def keys_of(groups: Sequence[WeightGroup]) -> set[str]:
    return {key for group in groups for key in group.tensor_names()}


def _matrix_sizes(groups: Sequence[WeightGroup], left_out: set[str]) -> list[int]:
    """Returns the sorted sizes of the layers' matrices. A cell's two kernels count as one, as in TensorFlow 1."""
    sizes = [
        sum(math.prod(shape) for role, shape in group.shapes.items() if len(shape) > 1 and role != "bias")
        for group in groups
        if left_out.isdisjoint(group.tensor_names())
    ]
    return sorted(filter(None, sizes))


def _networks(
    own: Collection[str], by_adam: Sequence[Collection[str]], groups: Sequence[WeightGroup]
) -> Iterator[list[WeightGroup]]:
    """Yields what an optimizer trains, with and without what others train too, and the frozen layers in its scope."""
    of_others = {key for other in by_adam if other is not own for key in other}
    of_its_own = [group for group in groups if any(key in own for key in group.tensor_names())]
    untrained = [group for group in groups if not any(key in own or key in of_others for key in group.tensor_names())]
    for trained in filter(
        None, (of_its_own, [each for each in of_its_own if of_others.isdisjoint(each.tensor_names())])
    ):
        scope = _common_scope(trained)
        yield trained + [group for group in untrained if group.name.startswith(f"{scope}/" if scope else "")]
        if not scope:
            yield trained


def _common_scope(groups: Sequence[WeightGroup]) -> str:
    levels = zip(*(group.name.split("/")[:-1] for group in groups))
    return "/".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
