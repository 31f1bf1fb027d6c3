"""The manual's code runs, and its reference is up to date. `mkdocs build` checks its links."""

import doctest
import importlib
import operator
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import jax
import keras
import nbclient
import nbformat
import numpy as np
import optax
import pytest
import tensorflow  # noqa: F401  (it must be loaded before its devices are set up)
import torch
from support import ROOT

import tfadam
from tfadam._cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def in_a_clone(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("model", None)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if re.search("```python|\ntfadam ", page.read_text())], ids=lambda page: page.name
)
def test_the_code_and_the_commands_run_in_their_order(page, in_a_clone):
    names = {}
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.S):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
            continue
        for line in block.splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if program == "tfadam" and arguments != ["verify"]:  # test_verify.py runs that
                assert main(arguments) == (1 if arguments[0] == "diff" else 0), line
                importlib.invalidate_caches()


def test_the_manual_shows_what_port_writes_and_says(in_a_clone, command):
    said, page = command("port", "examples/run/model.h5", "-o", "model.py"), (ROOT / "docs/writing.md").read_text()
    assert f"```text\n{said}```" in page
    assert f"```py\n{Path('model.py').read_text()}```" in page


EXAMPLES = [
    *("Adam", "verify", "checkpoint.read", "checkpoint.write", "torch.Adam", "torch.save", "jax.adam", "keras.Adam"),
    *(
        f"{front_end}.{function}"
        for front_end in ("torch", "jax", "keras")
        for function in ("resume", "match", "load_weights")
    ),
]


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_docstrings_example_runs_as_the_reference_shows_it(name, in_a_clone):
    """It gets only the name itself, and the usual imports."""
    public = operator.attrgetter(name)(tfadam)
    names = {public.__name__: public, "np": np, "torch": torch, "nn": torch.nn, "keras": keras}
    names |= {"jax": jax, "jnp": jax.numpy, "optax": optax}
    example = doctest.DocTestParser().get_doctest(public.__doc__, names, name, filename=None, lineno=None)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted
    assert not results.failed


def test_the_reference_is_that_of_todays_docstrings():
    page = runpy.run_path(str(ROOT / "scripts/write_reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text("utf-8") == page, "Run scripts/write_reference.py."
    assert page.count("```pycon") == len(EXAMPLES)


def test_the_paths_that_the_internals_name_exist():
    text = "".join(
        (ROOT / "docs" / page).read_text() for page in ("internals.md", "internals-resume.md", "contributing.md")
    )
    files = [path.as_posix() for top in ("src", "tests", "scripts") for path in (ROOT / top).rglob("*.py")]
    named = set(re.findall(r"`([\w/]+\.py)`", text))
    assert len(named) > 30
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_the_tutorial_runs_and_is_committed_with_its_outputs():
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", 4)
    plots = lambda: sum(
        "image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())
    )
    assert plots() == 3
    nbclient.NotebookClient(notebook, timeout=300).execute()
    assert plots() == 3
