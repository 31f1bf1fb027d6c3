"""The NumPy front end against every recording of a real optimizer."""

import pytest
import scenarios

from tfadam import _variants
from tfadam._cli import main
from tfadam._cli.verify import machine
from tfadam._cli.verify.drivers import run_numpy

pytestmark = pytest.mark.quick

RECORDED = [name for name, scenario in scenarios.SCENARIOS.items() if isinstance(scenario, scenarios.Recorded)]


@pytest.mark.parametrize("name", RECORDED)
def test_recorded_scenario(name):
    problem, _ = scenarios.load(name)
    scenarios.check(name, run_numpy(problem))


def test_verify_passes_also_with_a_variant_that_has_no_recording_yet(monkeypatch):
    import tfadam

    monkeypatch.setattr(machine, "_is_installed", lambda module: False)
    monkeypatch.setitem(_variants.VARIANTS, "new", _variants.VARIANTS["tf1"])
    assert main(["verify"]) == 0
    assert "new" not in tfadam.verify(lambda w, g, state, learning_rate: (w, None))
