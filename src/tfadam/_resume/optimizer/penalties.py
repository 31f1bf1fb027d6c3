"""The run's regularizers and constraints, as open points unless the port has the same ones."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from tfadam._model import Graph, Regularizer, StoredModel, Weight
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.pairing.result import Pairing
from tfadam._resume.port import Port
from tfadam._support.messages import listed


def _trained_weights(stored: StoredModel, pairing: Pairing, frozen: Collection[str]) -> list[tuple[str, Weight]]:
    links = [link for link in pairing.links if link.key in stored.weights and link.name not in frozen]
    return list(dict.fromkeys((link.name, stored.weights[link.key]) for link in links))


def of_weights(stored: StoredModel, pairing: Pairing, port: Port, frozen: Collection[str]) -> Iterator[OpenPoint]:
    spare = {name: each for name, each in port.penalties.items() if name not in frozen}
    lacking: dict[Regularizer, dict[str, None]] = defaultdict(dict)
    for name, weight in _trained_weights(stored, pairing, frozen):
        for regularizer in weight.penalties:
            if spare.get(name) == regularizer:
                del spare[name]
            else:
                lacking[regularizer][name] = None
    for penalty in stored.other_penalties:
        regularizer = Regularizer.of(penalty)
        twin = next(
            (name for name, each in spare.items() if each == regularizer and penalty.weight != "activity"), None
        )
        if twin:
            del spare[twin]
        else:
            text = f"The run's loss had a regularizer ({regularizer}) on the {penalty.weight} of {penalty.layer[-1]!r}."
            yield OpenPoint(Word.REGULARIZERS, f"{text} Add it to your loss.")
    for regularizer, names in lacking.items():
        if regularizer.description:
            remedy = f"Add it to your loss, for {listed(names, 3)}."
        else:
            remedy = f"Yours needs `{port.host.penalty_line(list(names), regularizer)}`."
        yield OpenPoint(Word.REGULARIZERS, f"The run's loss had a regularizer ({regularizer}). {remedy}")
    if spare and stored.states_penalties:
        yield OpenPoint(Word.REGULARIZERS, f"The model has a regularizer on {listed(spare, 4)} that the run had not.")


def of_activity(stored: StoredModel, pairing: Pairing) -> Iterator[OpenPoint]:
    if not isinstance(stored.graph, Graph):
        return
    found = pairing.correspondence
    nodes = set(found.stored.leading_to(found.compared_nodes) if found else stored.graph.nodes)
    for node, regularizer, is_divided in stored.graph.activity_penalties:
        if node in nodes:
            text = f"The run's loss had a regularizer ({regularizer}) on the activity of {node.name!r}."
            divided = ", divided by the batch size" if is_divided else ""
            remedy = f"Add it to your loss, as a sum over that layer's output{divided}."
            yield OpenPoint(Word.REGULARIZERS, f"{text} {remedy}")


def of_constraints(stored: StoredModel, pairing: Pairing, port: Port, frozen: Collection[str]) -> Iterator[OpenPoint]:
    spare = {name: each for name, each in port.constraints.items() if name not in frozen}
    lacking: dict[str, dict[str, None]] = defaultdict(dict)
    for name, weight in _trained_weights(stored, pairing, frozen):
        for description in map(str, weight.constraints):
            if spare.get(name) == description:
                del spare[name]
            else:
                lacking[description][name] = None
    for constraint in stored.other_constraints:
        if twin := next((name for name, each in spare.items() if each == constraint.description), None):
            del spare[twin]
        else:
            lacking[constraint.description][f"{constraint.layer[-1]}/{constraint.weight}"] = None
    for description, names in lacking.items():
        text = f"The run constrained {listed(names, 4)} by {description}. Do the same after each step."
        yield OpenPoint(Word.CONSTRAINTS, text)
    if spare and stored.states_penalties:
        yield OpenPoint(Word.CONSTRAINTS, f"The model has a constraint on {listed(spare, 4)} that the run had not.")
