import re

import pytest
from support import ROOT, python

from tfadam._cli import demo, main


def test_the_demo_gives_the_published_losses_and_powers():
    published = [
        206.27879333496094,
        82.32612609863281,
        20.670351028442383,
        3.098949909210205,
        7.379493713378906,
    ]
    rows = demo.with_tfadam()
    assert [row[0] for row in rows] == pytest.approx(published, rel=1e-5)
    assert [row[3:] for row in rows] == [[0.25 / 2**step] * 2 for step in range(5)]


def test_the_demo_says_where_tensorflows_figures_come_from(capsys, monkeypatch):
    assert main(["demo"]) == 0
    assert "are live" in capsys.readouterr().out
    monkeypatch.setattr(demo.importlib.util, "find_spec", lambda name: None)
    assert main(["demo"]) == 0
    assert re.search(r"recorded from version 2\.22.*TensorFlow +206\.2788", capsys.readouterr().out, re.S)


def test_digits_example():
    printed = python(ROOT / "examples" / "digits.py")
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 95
    assert re.search(r": 0 of [\d,]{6,}", printed)
