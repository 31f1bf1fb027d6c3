"""From a checkpoint and a model to the links between them: by numbers where it can, and by what is forced elsewhere."""

from collections.abc import Collection
from typing import NamedTuple

from tfadam._graph import UnreadableError
from tfadam._resume import architecture, keras_places, match, owner, stored_layers
from tfadam._resume import corrections as given
from tfadam._resume.corrections import Corrections, Layouts, Names
from tfadam._resume.expected import Expectation
from tfadam._resume.layers import Model
from tfadam._resume.links import Evidence, Links
from tfadam._resume.match import Match, StoredModel
from tfadam._resume.open_points import OpenPoint, Word, cause_of
from tfadam._resume.proof import Proof, Question, prove
from tfadam._resume.refusals import PASS_EXPECTED, misfit_error
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import Contents, StoredAdam, Tensors


class Help(NamedTuple):
    """What the caller adds to the file."""

    names: Names | None = None
    layouts: Layouts | None = None
    forget_bias: float | None = None
    expected: object = None
    accepted: Collection[Word] = ()


class Resolved(NamedTuple):
    match: Match
    state: StoredAdam | None


def offered_by(contents: Contents) -> StoredModel:
    return StoredModel(
        layers=stored_layers.layers_in(contents),
        shapes={key: tensor.shape for key, tensor in contents.source.tensors.items()},
        may_flatten_channels_first=keras_places.may_flatten_channels_first(contents.source.keras_model),
        partitioned=contents.inventory.partitioned,
    )


def resolve(contents: Contents, chosen: StoredAdam | None, model: Model, help_: Help) -> Resolved:
    """Raises if some weight has no place, or could have several."""
    offered = offered_by(contents)
    corrections = given.read(help_.names, help_.layouts, offered.layers, offered.shapes, model, help_.forget_bias)
    expectation = (
        None if help_.expected is None else Expectation(help_.expected, model, Tensors(contents.source.tensors))
    )
    proof = _proof(contents, chosen, offered, model, corrections, expectation)
    model = model._replace(forward=model.forward or proof.forward)
    if proof.forward or proof.is_known_to_fail:
        model = model._replace(how_to_run="")
    offered = _the_models_part(contents, chosen, offered, model, corrections, proof)

    def match_with(entries: dict[str, str]) -> Match:
        with_entries = corrections._replace(tensors=corrections.tensors | entries)
        found = match.automatic(offered, model, with_entries, proof.made)
        return found._replace(notes=proof.notes, unchecked=proof.unchecked or _not_compared(found))

    matched = expectation.chosen(match_with) if expectation else match_with({})
    if matched.problems:
        differences = [each.text for each in proof.made.open_points if each.word is Word.OUTPUTS]
        is_only_a_consequence = differences and Word.OUTPUTS not in help_.accepted and not corrections.problems
        failures = [each.text for each in proof.unchecked if proof.is_known_to_fail]
        problems = matched.problems[: 1 if is_only_a_consequence or failures else None]
        raise misfit_error(contents, [*failures, *differences, *problems]) from cause_of(proof.unchecked)
    return Resolved(matched, chosen or owner.owner_of(contents, {link.key for link in matched.links}))


def _not_compared(matched: Match) -> list[OpenPoint]:
    """Returns the point for weights that no output has checked, unless the outputs are known to differ."""
    names = dict.fromkeys(link.name for link in matched.links if link.evidence is not Evidence.OUTPUTS)
    if not names or any(point.word is Word.OUTPUTS for point in matched.open_points):
        return []
    return [OpenPoint(Word.UNCHECKED, f"No output was compared that shows {listed(names, 4)}. Check them in `match`.")]


def as_named(contents: Contents, offered: StoredModel, model: Model, corrections: Corrections) -> Match:
    """Returns only what `names` places, checked by numbers as far as all layers before it are placed too."""
    matched = match.as_named(offered, model, corrections._replace(problems=[*corrections.problems]), Links())
    filled = {link.name for link in matched.links} | {each.name for each in matched.constants}
    entries = {link.key: link.name for link in matched.links} | corrections.tensors
    only_those = corrections._replace(tensors=entries, layers={}, kept_names=model.shapes.keys() - filled)
    proof = _proof(contents, None, offered, model, only_those, expectation=None)
    proof.made.constants = [each for each in proof.made.constants if each.name in filled]
    return match.as_named(offered, model, corrections, proof.made)


def _proof(
    contents: Contents,
    chosen: StoredAdam | None,
    offered: StoredModel,
    model: Model,
    corrections: Corrections,
    expectation: Expectation | None,
) -> Proof:
    if corrections.problems:
        return Proof(Links())
    try:
        graph = architecture.read(contents)
    except UnreadableError as error:
        text = f"The port is unchecked, since the file has no architecture to run: {error}. {PASS_EXPECTED}"
        return Proof(Links(), unchecked=[OpenPoint(Word.UNCHECKED, text)])
    for layer in offered.layers:
        for key in layer.tensor_names():
            layer.traits |= graph.traits.get(key, {})
    question = Question(
        graph=graph,
        layers=offered.layers,
        shapes=offered.shapes,
        weights=Tensors(contents.source.tensors),
        trained=[state.m.keys() for state in contents.optimizers],
        preferred=chosen.m.keys() if chosen else {key for state in contents.optimizers for key in state.m},
        model=model,
        corrections=corrections,
        is_as_expected=expectation.is_met if expectation else None,
    )
    return prove(question)


def _the_models_part(
    contents: Contents,
    chosen: StoredAdam | None,
    offered: StoredModel,
    model: Model,
    corrections: Corrections,
    proof: Proof,
) -> StoredModel:
    """Leaves out the other networks in the file, and the copies that nothing trains, such as a target network."""
    offered = offered._replace(
        may_flatten_channels_first=offered.may_flatten_channels_first or proof.hides_an_arrangement
    )
    if not proof.is_complete or contents.source.config:
        return offered._replace(layers=owner.network_of(contents, chosen, offered.layers, model, corrections))
    proven = {link.key for link in proof.made.links}
    owners = [state for state in owner.owners_of(contents, proven) if chosen is None or state.name == chosen.name]
    # Of two optimizers that train the model, one may train another network too.
    trained = min((set(state.m) for state in owners), key=len, default=set[str]())
    layers = [
        layer
        for layer in offered.layers
        if any(key in trained or key not in proof.of_other_parts for key in layer.tensor_names())
    ]
    untrained = [
        key for layer in layers for key in layer.tensor_names() if key not in trained and key not in proof.reached
    ]
    return offered._replace(layers=layers, optional=untrained)
