import re

import numpy as np
import pytest
from support import ROOT, python

from tfadam._cli import demo


def test_the_demo_gives_the_published_losses_and_powers():
    published = [
        206.27879333496094,
        82.32612609863281,
        20.670351028442383,
        3.098949909210205,
        7.379493713378906,
    ]
    steps = demo.with_tfadam()
    assert [step.loss for step in steps] == pytest.approx(published, rel=1e-5)
    assert [(step.beta1_power, step.beta2_power) for step in steps] == [(0.25 / 2**count,) * 2 for count in range(5)]


@pytest.mark.parametrize("origin", ["live", "recorded from version 2.22"])
def test_the_demo_shows_identical_rows_and_says_where_tensorflows_come_from(origin, command, monkeypatch):
    if origin != "live":
        monkeypatch.setattr(demo.importlib.util, "find_spec", lambda name: None)
    printed = command("demo")
    ours, theirs = (re.findall(rf" {who} +(\d.*\d)", printed) for who in ("tfadam", "TensorFlow"))
    assert f"are {origin}" in printed
    assert len(ours) == 5
    assert ours == theirs


def test_the_demo_fails_rather_than_claim_bits_that_differ(command, monkeypatch):
    steps = demo.with_tensorflow()
    steps[2] = steps[2]._replace(b=float(np.nextafter(np.float32(steps[2].b), np.float32(0))))
    monkeypatch.setattr(demo, "with_tensorflow", lambda: steps)
    assert "1 of 5 steps differ" in command("demo", fails=True)


def test_digits_example():
    printed = python(ROOT / "examples" / "digits.py")
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 95
    assert re.search(r": 0 of [\d,]{6,}", printed)
