"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import doctest
import importlib
import inspect
import re
import shlex
import shutil

import nbclient
import nbformat
import pytest
import tensorflow  # noqa: F401  (it must be loaded before its devices are set up)
from support import ROOT

from tfadam._cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = ["tfadam", *(f"tfadam.{name}" for name in ("torch", "jax", "keras", "tensorflow", "checkpoint"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)), page.name, "exec"), {})


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "\ntfadam " in page.read_text()], ids=lambda page: page.name
)
def test_the_commands_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    lines = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)).splitlines()
    for line in lines:
        program, *arguments = shlex.split(line, comments=True)
        if program == "tfadam" and arguments != ["verify"]:  # test_verify.py runs that
            assert main(arguments) == (1 if arguments[0] == "diff" else 0), line


@pytest.mark.parametrize(
    "module", ["_numpy.optimizer", "_verify.identify", "torch._optimizer", "jax._optimizer", "keras"]
)
def test_docstring_examples(module):
    results = doctest.testmod(importlib.import_module(f"tfadam.{module}"))
    assert results.attempted
    assert not results.failed


def test_links():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists()
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.M)
                assert anchor.replace("-", " ") in headings


@pytest.mark.parametrize("name", PUBLIC)
def test_the_reference_has_every_public_name_and_argument(name):
    module, text = importlib.import_module(name), (ROOT / "docs/reference.md").read_text()
    options, section = (text.split(f"## {title}\n")[1].split("\n## ")[0] for title in ("Options", f"`{name}`"))
    for public in module.__all__:
        assert f"`{public}" in section
        if f"`{public}(" in section:
            arguments = set(inspect.signature(getattr(module, public)).parameters) - {"kwargs"}
            assert arguments <= set(re.findall(r"\w+", options + section))


def test_the_tutorial_runs_and_is_committed_with_its_outputs():
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", 4)
    plots = lambda: sum(
        "image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())
    )
    assert plots() == 3
    nbclient.NotebookClient(notebook, timeout=300).execute()
    assert plots() == 3
