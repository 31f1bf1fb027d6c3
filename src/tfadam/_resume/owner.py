"""Which of a checkpoint's optimizers, and which of its layers, belong to the model. A GAN's file has two of each."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tfadam._messages import listed
from tfadam._resume import corrections as given
from tfadam._resume import keras_graph, match, stored
from tfadam._resume.corrections import Layouts, Names
from tfadam._resume.layers import Layer, Model
from tfadam._resume.match import Match, Stored
from tfadam._resume.words import Vocabulary
from tfadam.checkpoint._read import Contents, StoredAdam


class Resolved(NamedTuple):
    match: Match
    state: StoredAdam | None


def offered_by(contents: Contents) -> Stored:
    return Stored(
        layers=stored.layers_in(contents),
        shapes={key: tensor.shape for key, tensor in contents.source.tensors.items()},
        may_flatten_channels_first=keras_graph.may_flatten_channels_first(contents.source.config),
        partitioned=contents.findings.partitioned,
    )


def misfit_error(contents: Contents, problems: Sequence[str]) -> ValueError:
    lines = [f"- {problem.removesuffix('.')}." for problem in problems]
    return ValueError("\n".join([f"{contents.source.path} does not fit the model. Nothing was changed.", *lines]))


def resolve(
    contents: Contents,
    chosen: StoredAdam | None,
    model: Model,
    names: Names | None,
    layouts: Layouts | None,
    forget_bias: float | None = None,
) -> Resolved:
    offered = offered_by(contents)

    def attempt(layers: Sequence[Layer]) -> Match:
        corrections = given.read(names, layouts, offered.layers, offered.shapes, model, forget_bias)
        return match.automatic(offered._replace(layers=layers), model, corrections)

    found = attempt(offered.layers)
    if found.problems and len(contents.optimizers) + len(contents.findings.other_optimizers) > 1:
        candidates = contents.optimizers if chosen is None else [chosen]
        found = _match_one_network(contents, candidates, offered.layers, model, attempt) or found
    if found.problems:
        raise misfit_error(contents, found.problems)
    problems: list[str] = []
    state = chosen or owner_of(contents, {link.key for link in found.links}, problems)
    if problems:
        raise misfit_error(contents, problems)
    return Resolved(found, state)


def _match_one_network(
    contents: Contents,
    candidates: Sequence[StoredAdam],
    layers: Sequence[Layer],
    model: Model,
    attempt: Callable[[Sequence[Layer]], Match],
) -> Match | None:
    attempts: dict[frozenset[Layer], Match] = {}
    for state in candidates:
        for network in _networks(state, contents.optimizers, layers):
            if frozenset(network) not in attempts:
                attempts[frozenset(network)] = attempt(network)
            if not attempts[frozenset(network)].problems:
                break
    fitting = {
        network: found
        for network, found in attempts.items()
        if not found.problems
        and {link.key for link in found.links} & {key for layer in network for key in layer.tensor_names()}
    }
    if len(fitting) > 1:  # names that the model shares with only one of them may still tell
        vocabulary = Vocabulary(layers, model.layers)
        ours = {vocabulary.label(layer, with_automatic=False) for layer in model.layers}
        named = {
            network: found
            for network, found in fitting.items()
            if {vocabulary.label(layer, with_automatic=False) for layer in network} == ours
        }
        fitting = named or fitting
    if len({frozenset(link.key for link in found.links) for found in fitting.values()}) > 1:
        entries = [f"names={{{found.links[0].key!r}: {found.links[0].name!r}}}" for found in fitting.values()]
        problem = f"it is ambiguous which of the file's networks this model is. Pass {' or '.join(entries)}"
        return Match([], [], [], [problem], set())
    if fitting:
        return next(iter(fitting.values()))
    return min(attempts.values(), key=lambda found: (-len(found.links), len("".join(found.problems))), default=None)


def _networks(state: StoredAdam, optimizers: Sequence[StoredAdam], layers: Sequence[Layer]) -> Iterator[list[Layer]]:
    """The layers that this optimizer's network may consist of, from the likeliest guess on."""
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


def owner_of(contents: Contents, keys: set[str], problems: list[str]) -> StoredAdam | None:
    """The one Adam that trains these weights, if there is one."""
    owners = [state for state in contents.optimizers if not keys.isdisjoint(state.m)]
    if contents.findings.unpaired and not (len(owners) == 1 and _has_only_others_unpaired(contents, owners[0], keys)):
        problems.append(f"{' '.join(contents.findings.notes)} Then pass what tfadam.checkpoint.read returns")
        return None
    if not owners:
        has_taken_no_step = len(contents.optimizers) == 1 and not contents.optimizers[0].m
        return contents.optimizers[0] if has_taken_no_step else None
    trained = {key for state in owners for key in state.m} & keys
    complete = [state for state in owners if trained <= state.m.keys()]
    exact = [state for state in complete if state.m.keys() <= keys]
    best = exact or complete
    if len(best) == 1:
        return best[0]
    problems.append(
        f"the optimizers {listed(state.name for state in owners)} each train some or all of these weights. "
        "Resume each part of the model on its own, or pass one of tfadam.checkpoint.read(path).optimizers"
    )
    return None


def _has_only_others_unpaired(contents: Contents, owner: StoredAdam, keys: set[str]) -> bool:
    return len(contents.optimizers) > 1 and keys <= owner.m.keys()
