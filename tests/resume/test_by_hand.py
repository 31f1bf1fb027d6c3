"""Pairing and each check on their own, with no file and no framework."""

import hypothesis
import numpy as np
import pytest
from hand_built import TANH, Linear, Step, dense, port_chain, stored_chain
from hypothesis import strategies

from tfadam._model import Evaluation, Pass, ops
from tfadam._resume.checks import inference, training
from tfadam._resume.checks.both_sides import Bench
from tfadam._resume.pairing import corrections
from tfadam._resume.pairing.by_numbers import finding
from tfadam._resume.pairing.by_numbers.attempts import Question
from tfadam._resume.pairing.by_structure import completion
from tfadam._resume.port.filling import Evidence, Filling

pytestmark = pytest.mark.quick

STORED_TANH = ops.Activation("tanh")


def stored(*between):
    return stored_chain(3, dense("first", 3, 3), STORED_TANH, *between, dense("second", 3, 3))


def port(*between):
    return port_chain(3, Linear("z", 3, 3), TANH, *between, Linear("a", 3, 3))


def by_numbers(model, ported, names=None):
    return finding.find(Question(model, ported, corrections.read(names, None, model, ported)))


def texts(points):
    return " ".join(f"{point.word.value}: {point.text}" for point in points)


def test_a_stored_model_has_types_and_modes():
    model = stored(ops.Dropout(0.5), dense("narrow", 3, 2), dense("wide", 2, 3))
    assert [node.type.shape[1] for node in model.graph.nodes] == [3, 3, 3, 3, 2, 3, 3]
    fed, (_, _, before, after, *_) = {model.graph.inputs[0]: np.ones((4, 3))}, model.graph.nodes
    for mode, factor in (Pass(), 1), (Pass(is_training=True, numbers_for=lambda node, draw: np.ones(draw.shape)), 2):
        evaluation = Evaluation(model.graph, fed, model.tensors.__getitem__, mode, np.float64)
        np.testing.assert_array_equal(evaluation.value(after), factor * evaluation.value(before))
        assert evaluation.value(after).dtype == np.float64


@hypothesis.settings(max_examples=10)
@hypothesis.given(strategies.permutations("abcde"))
def test_equal_layers_pair_by_their_outputs_whatever_their_names(names):
    model = stored_chain(2, *(each for number in range(5) for each in (dense(str(number), 2, 2), STORED_TANH)))
    found = by_numbers(model, port_chain(2, *(each for name in names for each in (Linear(name, 2, 2), TANH))))
    assert [(link.key, link.name, link.evidence) for link in found.filling.links[::2]] == [
        (f"{number}/kernel", f"{name}.kernel", Evidence.OUTPUTS) for number, name in enumerate(names)
    ]


def test_the_search_names_the_layer_that_differs_and_checks_given_names():
    assert "up to 'z' and differ by" in texts(by_numbers(stored(), port(Step(np.abs))).filling.open_points)
    assert by_numbers(stored(), port(), {"first": "a"}).correspondence is None


def test_the_structure_takes_only_what_is_forced():
    model, ported = stored(), port()
    for names, problems in (None, 1), ({"first": "z"}, 0):
        given = corrections.read(names, None, model, ported)
        pairing = completion.with_all_the_rest(model, ported._replace(forward=None), given, Filling()).pairing
        assert len(pairing.problems) == problems
    assert {link.key: link.name for link in pairing.links}["second/bias"] == "a.bias"


def test_a_gap_is_passed_and_named():
    found = by_numbers(stored(ops.Opaque("it is a secret")), port(Step(np.square)))
    assert {link.evidence for link in found.filling.links} == {Evidence.OUTPUTS}
    assert "at 'Opaque', which tfadam cannot run: it is a secret" in texts(found.unchecked)


def test_only_large_inputs_show_a_cap():
    model = stored_chain(3, dense("first", 3, 3), ops.Activation("relu", max_value=20.0), dense("second", 3, 3))
    found = by_numbers(model, port_chain(3, Linear("z", 3, 3), Step(lambda x: x.clip(0)), Linear("a", 3, 3)))
    assert "outputs: On large inputs" in texts(inference.open_points(found.correspondence))


@pytest.mark.parametrize(
    ("in_the_run", "in_the_port", "finding_"),
    [
        ([], [], ""),
        ([ops.Dropout(0.25)], [Step(rate=0.25)], ""),
        ([ops.StopGradient()], [Step(slope=lambda x: 0)], ""),
        ([ops.Dropout(0.25)], [], "layers: The random layers differ"),
        ([], [Step(slope=lambda x: 0)], "layers: No gradient reaches the model's 'z'"),
        ([], [Step(slope=lambda x: 0.9)], "layers: The gradient of the model's 'z' differs"),
        ([ops.StopGradient()], [], "layers: The gradient of the model's 'z' differs"),
        ([ops.Dropout(None)], [], "unchecked: The port is unchecked in training at 'Dropout'"),
    ],
)
def test_training(in_the_run, in_the_port, finding_):
    found = by_numbers(stored(*in_the_run), ported := port(*in_the_port))
    assert inference.open_points(found.correspondence) == []
    said = texts(training.check(Bench(found.correspondence, ported), may_pad=False).points)
    assert said.startswith(finding_) if finding_ else said == ""
