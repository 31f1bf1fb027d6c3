"""Which of a checkpoint's optimizers, and which of its layers, belong to the model. A GAN's file has two of each."""

import itertools
import math
from collections.abc import Iterator, Sequence

from tfadam._resume.corrections import Corrections
from tfadam._resume.layers import Layer, Model
from tfadam._resume.refusals import misfit_error
from tfadam._resume.vocabulary import Vocabulary
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import Contents, StoredAdam


def network_of(
    contents: Contents, chosen: StoredAdam | None, layers: Sequence[Layer], model: Model, corrections: Corrections
) -> Sequence[Layer]:
    """Returns the stored layers that the model stands for, in a file with several optimizers."""
    if len(contents.optimizers) + len(contents.inventory.other_optimizers) < 2:
        return layers
    ours = _matrix_sizes(model.layers, corrections.kept_names)
    if _matrix_sizes(layers, corrections.skipped_keys) == ours:
        return layers
    named = {*corrections.tensors, *(key for layer in corrections.layers for key in layer.tensor_names())}
    fitting = {
        frozenset(network): network
        for state in (contents.optimizers if chosen is None else [chosen])
        for network in _networks(state, contents.optimizers, layers)
        if _matrix_sizes(network, corrections.skipped_keys) == ours
        and named <= {key for layer in network for key in layer.tensor_names()}
    }
    networks = [network for own, network in fitting.items() if not any(own < other for other in fitting)]
    vocabulary = Vocabulary(layers, model.layers)
    labels = set(map(vocabulary.label, model.layers))
    networks = [network for network in networks if set(map(vocabulary.label, network)) == labels] or networks
    if len(networks) > 1:
        corrections.problems.append(
            f"it is ambiguous which of the file's networks this model is: that of "
            f"{' or that of '.join(repr(network[0].name) for network in networks)}. Pair one of its layers in names"
        )
    return networks[0] if networks else layers


def _matrix_sizes(layers: Sequence[Layer], left_out: set[str]) -> list[int]:
    """Returns the sorted sizes of the layers' matrices.

    A cell's two kernels count as one, which they are in TensorFlow 1.
    """
    sizes = [
        sum(math.prod(shape) for role, shape in layer.shapes.items() if len(shape) > 1 and role != "bias")
        for layer in layers
        if left_out.isdisjoint(layer.tensor_names())
    ]
    return sorted(filter(None, sizes))


def _networks(state: StoredAdam, optimizers: Sequence[StoredAdam], layers: Sequence[Layer]) -> Iterator[list[Layer]]:
    """Yields what an optimizer trains, with and without what others train too, and the frozen layers in its scope."""
    of_others = {key for other in optimizers if other is not state for key in other.m}
    own = [layer for layer in layers if any(key in state.m for key in layer.tensor_names())]
    untrained = [
        layer for layer in layers if not any(key in state.m or key in of_others for key in layer.tensor_names())
    ]
    for trained in (own, [layer for layer in own if of_others.isdisjoint(layer.tensor_names())]):
        if not trained:
            continue
        scope = _common_scope(trained)
        yield trained + [layer for layer in untrained if layer.name.startswith(f"{scope}/" if scope else "")]
        if not scope:
            yield trained


def _common_scope(layers: Sequence[Layer]) -> str:
    levels = zip(*(layer.name.split("/")[:-1] for layer in layers))
    return "/".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def owner_of(contents: Contents, keys: set[str]) -> StoredAdam | None:
    """Returns the one Adam that trains these weights, or None if there is none. It raises if several may."""
    owners = owners_of(contents, keys)
    if is_in_doubt(contents, owners, keys) or (contents.inventory.unpaired and len(contents.optimizers) == 1):
        raise misfit_error(
            contents, [f"{' '.join(contents.inventory.notes)} Then pass what tfadam.checkpoint.read returns"]
        )
    if not owners:
        has_taken_no_step = len(contents.optimizers) == 1 and not contents.optimizers[0].m
        return contents.optimizers[0] if has_taken_no_step else None

    trained = {key for state in owners for key in state.m} & keys
    complete = [state for state in owners if trained <= state.m.keys()]
    exact = [state for state in complete if state.m.keys() <= keys]
    if len(best := exact or complete) == 1:
        return best[0]
    problem = (
        f"the optimizers {listed(state.name for state in owners)} each train some or all of these weights. "
        "Resume each part of the model on its own, or pass one of tfadam.checkpoint.read(path).optimizers"
    )
    raise misfit_error(contents, [problem])


def owners_of(contents: Contents, keys: set[str]) -> list[StoredAdam]:
    """Returns each Adam that has moments for any of these weights."""
    return [state for state in contents.optimizers if not keys.isdisjoint(state.m)]


def is_in_doubt(contents: Contents, owners: Sequence[StoredAdam], keys: set[str]) -> bool:
    """Returns whether moments that the file cannot place may belong to these weights."""
    are_all_placed = len(owners) == 1 and keys <= owners[0].m.keys()
    return bool(contents.inventory.unpaired) and not are_all_placed
