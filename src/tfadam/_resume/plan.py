"""From a checkpoint and a port to the links between them, and to what the checks say of those."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple, NoReturn

from tfadam._model import StoredModel
from tfadam._model.weights.groups import WeightGroup
from tfadam._resume.checks import boundaries, inference, padding, statistics, training
from tfadam._resume.checks.both_sides import Batch, Bench
from tfadam._resume.checks.expected import Chosen, Expectation
from tfadam._resume.checks.training import TrainingCheck
from tfadam._resume.open_points import OpenPoint, Word, cause_of, misfit_error
from tfadam._resume.optimizer import owner
from tfadam._resume.pairing import corrections as given
from tfadam._resume.pairing import network
from tfadam._resume.pairing.by_numbers import finding
from tfadam._resume.pairing.by_numbers.attempts import Question
from tfadam._resume.pairing.by_numbers.finding import Found
from tfadam._resume.pairing.by_structure import completion
from tfadam._resume.pairing.by_structure.completion import Completed
from tfadam._resume.pairing.corrections import Corrections, Layouts, Names
from tfadam._resume.pairing.result import Pairing
from tfadam._resume.port import Port
from tfadam._resume.port.filling import Evidence, Filling
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import Contents, StoredAdam


class Help(NamedTuple):
    """What the caller adds to the file."""

    names: Names | None = None
    layouts: Layouts | None = None
    forget_bias: float | None = None
    expected: object = None
    accepted: Collection[Word] = ()


class Plan(NamedTuple):
    """A pairing that has been checked in inference."""

    stored: StoredModel
    port: Port  # with the pass that was recorded
    pairing: Pairing
    points: list[OpenPoint]
    notes: list[str]
    padded: Batch | None = None  # a batch of padded sequences on which the outputs agree


def for_the_whole_port(
    contents: Contents, stored: StoredModel, chosen: StoredAdam | None, port: Port, help_: Help
) -> Plan:
    """Raises if some weight has no place, or could have several."""
    corrections = given.read(help_.names, help_.layouts, stored, port, help_.forget_bias)
    expectation = None if help_.expected is None else Expectation(help_.expected, port, stored.tensors)
    by_adam = [state.m.keys() for state in contents.optimizers]
    trainings = network.Training(
        by_adam, by_adam[_index_of(chosen, contents)] if chosen else None, bool(contents.inventory.other_optimizers)
    )
    networks = network.fitting(stored.groups, trainings, port, corrections)
    of_the_networks = network.keys_of([group for each in networks for group in each])
    question = Question(
        stored=stored,
        port=port,
        corrections=corrections,
        preferred=trainings.preferred,
        of_other_networks={key for keys in by_adam for key in keys if networks and key not in of_the_networks},
        is_as_expected=expectation.is_met if expectation else None,
    )
    found = Found(Filling()) if corrections.problems else finding.find(question)
    port = port._replace(forward=port.forward or found.forward)
    if found.forward or found.is_known_to_fail:
        port = port._replace(how_to_run="")

    if found.reached is None or contents.source.config:
        own_part, optional = _by_sizes_and_names(stored, networks, port, corrections), list[str]()
    else:
        own_part, optional = _by_the_graph(contents, stored, chosen, found)
    own_part.may_flatten_channels_first |= found.hides_an_arrangement

    def completed_with(entries: dict[str, str]) -> Completed:
        with_entries = dataclasses.replace(corrections, tensors=corrections.tensors | entries)
        return completion.with_all_the_rest(own_part, port, with_entries, found.filling, optional)

    chosen_pairing = expectation.choose(completed_with) if expectation else Chosen(completed_with({}).pairing)
    pairing = chosen_pairing.pairing._replace(correspondence=found.correspondence)
    if pairing.problems:
        _refuse(
            contents, pairing, found, is_a_consequence=Word.OUTPUTS not in help_.accepted and not corrections.problems
        )

    plan = _checked_in_inference(stored, port, pairing)
    unchecked = [*found.unchecked, *(each for each in plan.points if each.word is Word.UNCHECKED)] or _not_compared(
        plan
    )
    if unchecked and expectation and chosen_pairing.is_met:
        unchecked = expectation.left_unchecked(pairing.links)
    points = [*(each for each in plan.points if each.word is not Word.UNCHECKED), *unchecked]
    return plan._replace(points=points, notes=[*plan.notes, *filter(None, [chosen_pairing.note])])


def _index_of(chosen: StoredAdam, contents: Contents) -> int:
    return next(number for number, state in enumerate(contents.optimizers) if state.name == chosen.name)


def for_the_named(stored: StoredModel, port: Port, corrections: Corrections) -> Plan:
    """Plans only what `names` places, checked by numbers as far as all layers before it are placed too."""
    named = completion.with_only_the_named(stored, port, corrections, Filling()).filling
    entries = {link.key: link.name for link in named.links} | corrections.tensors
    only_those = dataclasses.replace(
        corrections, tensors=entries, layers=[], kept_names=port.shapes.keys() - named.names
    )
    found = Found(Filling()) if corrections.problems else finding.find(Question(stored, port, only_those))
    found.filling.fixed = [each for each in found.filling.fixed if each.name in named.names]
    pairing = completion.with_only_the_named(stored, port, corrections, found.filling)
    port = port._replace(forward=port.forward or found.forward)
    return _checked_in_inference(stored, port, pairing._replace(correspondence=found.correspondence))


def _by_sizes_and_names(
    stored: StoredModel, networks: Sequence[list[WeightGroup]], port: Port, corrections: Corrections
) -> StoredModel:
    """Returns the port's part of a file that may hold several networks."""
    networks = network.by_their_names(networks, stored.groups, port)
    if len(networks) > 1:
        corrections.problems.append(
            f"it is ambiguous which of the file's networks this model is: that of "
            f"{' or that of '.join(repr(each[0].name) for each in networks)}. Pair one of its layers in names"
        )
    return dataclasses.replace(stored, groups=networks[0] if networks else stored.groups)


def _by_the_graph(
    contents: Contents, stored: StoredModel, chosen: StoredAdam | None, found: Found
) -> tuple[StoredModel, list[str]]:
    """Returns the port's part of a TensorFlow 1 graph, and the keys in that which need no place, such as a target's."""
    owners = [
        state for state in owner.owners_of(contents, found.filling.keys) if chosen is None or state.name == chosen.name
    ]
    # Of two optimizers that train the port, one may train another network too.
    trained = min((set(state.m) for state in owners), key=len, default=set[str]())
    groups = [
        group
        for group in stored.groups
        if any(key in trained or key not in found.of_other_parts for key in group.tensor_names())
    ]
    optional = [key for key in network.keys_of(groups) if key not in trained and key not in (found.reached or ())]
    return dataclasses.replace(stored, groups=groups), optional


def _refuse(contents: Contents, pairing: Pairing, found: Found, is_a_consequence: bool) -> NoReturn:
    """Where the outputs differ or the port fails, that is the cause, and one problem is enough to show."""
    differences = [each.text for each in found.filling.open_points if each.word is Word.OUTPUTS]
    failures = [each.text for each in found.unchecked if found.is_known_to_fail]
    problems = pairing.problems[: 1 if (differences and is_a_consequence) or failures else None]
    raise misfit_error(contents.source.path, [*failures, *differences, *problems]) from cause_of(found.unchecked)


def _checked_in_inference(stored: StoredModel, port: Port, pairing: Pairing) -> Plan:
    found = pairing.correspondence
    plan = Plan(stored, port, pairing, points=list(pairing.open_points), notes=[])
    if found is None or pairing.problems:
        return plan
    plan.notes.extend(boundaries.notes(found))
    plan.points.extend(inference.open_points(found))
    plan.points.extend(boundaries.of_rescaling(found))
    if _outputs_differ(plan):
        return plan
    points, batch = padding.check(Bench(found, port))
    return plan._replace(points=[*plan.points, *points], padded=batch)


def _outputs_differ(plan: Plan) -> bool:
    return any(point.word is Word.OUTPUTS for point in plan.points)


def _not_compared(plan: Plan) -> list[OpenPoint]:
    """Returns the point for weights that no output has checked, unless the outputs are known to differ."""
    names = dict.fromkeys(link.name for link in plan.pairing.links if link.evidence is not Evidence.OUTPUTS)
    if not names or _outputs_differ(plan):
        return []
    return [OpenPoint(Word.UNCHECKED, f"No output was compared that shows {listed(names, 4)}. Check them in `match`.")]


def check_training(plan: Plan, frozen: Collection[str], is_from_keras: bool) -> TrainingCheck:
    """Runs the checks that matter only to one who trains on. `frozen` has the weights that `resume` would freeze."""
    found, port = plan.pairing.correspondence, plan.port
    result = TrainingCheck()
    if found is not None:
        bench = Bench(found, port, frozen)
        result = training.check(bench, may_pad=plan.padded is not None)
        result.points += [*boundaries.of_last_activations(found), *boundaries.of_augmentation(found)]
        result.points += padding.of_the_loss(bench, plan.padded)
    if not any(point.word is Word.UNCHECKED and point.cause for point in result.points):
        stopping = frozen if is_from_keras else ()
        result.points += statistics.of_the_other_norms(plan.stored, plan.pairing, port, stopping, result.compared)
    return result
