"""Gives the site the repository's paths, so that one link works both there and between the plain files."""

import re
from collections.abc import Iterator
from pathlib import Path

import latex2mathml.converter
import nbformat
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
PUBLISHED = ["README.md", "CHANGELOG.md", "LICENSE", "docs/*.md", "docs/*.png", "examples/*.py"]
TUTORIAL = "docs/tutorial.ipynb"
FORMULA = re.compile(r"(?P<dollars>\$\$?)(?P<latex>[^$]+)(?P=dollars)")


class NotebookPage(File):
    def is_documentation_page(self) -> bool:
        return True


def as_mathml(formula: re.Match[str]) -> str:
    """Returns what browsers typeset themselves, so that the site needs no script from another host."""
    return latex2mathml.converter.convert(formula["latex"], display="block" if formula["dollars"] == "$$" else "inline")


def as_markdown(notebook: nbformat.NotebookNode) -> Iterator[str]:
    """Yields each cell with its committed outputs. Nothing is run."""
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            yield FORMULA.sub(as_mathml, cell.source)
            continue
        yield f"```python\n{cell.source}\n```"
        for output in cell.outputs:
            shown = output.get("data", {})
            if "image/png" in shown:
                yield f"![The plot that this code draws](data:image/png;base64,{shown['image/png'].strip()})"
            else:
                yield f"```text\n{(output.get('text') or shown['text/plain']).rstrip()}\n```"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    of_the_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT).as_posix() for pattern in PUBLISHED for path in ROOT.glob(pattern)]
    ours = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    tutorial = NotebookPage(TUTORIAL, str(ROOT), config.site_dir, config.use_directory_urls)
    tutorial.content_string = "\n\n".join(as_markdown(nbformat.read(ROOT / TUTORIAL, as_version=4)))
    return Files([*of_the_theme, *ours, tutorial])
