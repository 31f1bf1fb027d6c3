"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import doctest
import importlib
import inspect
import re

import nbclient
import nbformat
import pytest
import tensorflow  # noqa: F401  (it must be loaded before its devices are set up)
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = ["tfadam", *(f"tfadam.{name}" for name in ("torch", "jax", "keras", "tensorflow", "checkpoint"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)), page.name, "exec"), {})


@pytest.mark.parametrize(
    "module", ["_numpy.optimizer", "_verify.identify", "torch._optimizer", "jax._optimizer", "keras"]
)
def test_docstring_examples(module):
    results = doctest.testmod(importlib.import_module(f"tfadam.{module}"))
    assert results.attempted
    assert not results.failed


def test_links():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists()
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower()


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
