"""Write docs/reference.md from the public docstrings. Run it in the development environment after changing one.

The page is committed so that it reads as a plain file. A test fails while it is out of date.
"""

import importlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import griffe

PAGE = Path(__file__).parent.parent / "docs/reference.md"
MODULES = ["tfadam", *(f"tfadam.{name}" for name in ("torch", "jax", "keras", "tensorflow", "checkpoint"))]
NOT_IN_A_STAR_IMPORT = {"tfadam.jax": ["resume_nnx"]}
WIDTH = 100
INTRODUCTION = """\
<!-- scripts/write_reference.py writes this page from the docstrings. Change those, and run it. -->

# Reference

These are all the public names. The examples run in a clone, once you have imported the name and the usual `np`,
`torch`, `nn`, `jax`, `jnp`, `optax` or `keras`. `tfadam.__version__` is the version, as a string.

The commands are `tfadam demo`, [`port`](writing.md), [`verify`](exactness.md#checking-your-machine), and [`inspect`,
`convert`, `strip`, `reset`, `rename` and `diff`](checkpoints.md#commands). Each has `--help`."""
COLUMN_OF_SECTION = {
    griffe.DocstringSectionKind.parameters: "Argument",
    griffe.DocstringSectionKind.attributes: "Attribute",
    griffe.DocstringSectionKind.raises: "Error",
}


def signature(name: str, function: Callable[..., object]) -> str:
    """Returns the call without its annotations, since many of those are private aliases."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if not re.match("self$|_", each.name)]
    return f"{name}{inspect.Signature(bare)}".replace("'", '"')


def prose(docstring: str) -> Iterator[str]:
    """Yields the docstring's sections as Markdown: examples in fences, and lists of arguments as tables."""
    for section in griffe.parse_google(griffe.Docstring(docstring), warnings=False):
        if section.kind is griffe.DocstringSectionKind.text:
            yield re.sub(r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", section.value, flags=re.MULTILINE)
            continue
        rows = [f"| {COLUMN_OF_SECTION[section.kind]} | Meaning |", "|---|---|"]
        for entry in section.value:
            names = re.sub(r"\w+", r"`\g<0>`", getattr(entry, "name", None) or str(entry.annotation))
            assert not names.endswith(","), f"griffe takes one attribute a line, but {names} has several"
            rows.append(f"| {names} | {' '.join(entry.description.split())} |")
        yield "\n".join(rows)


def members(owner: type) -> Iterator[str]:
    """Yields an item for each method and property that the class itself documents."""
    for name, member in vars(owner).items():
        if name.startswith("_") or not (inspect.isfunction(member) or isinstance(member, property)):
            continue
        if member.__doc__:
            usage = name if isinstance(member, property) else signature(name, member)
            yield f"- `{usage}`: {' '.join(member.__doc__.split())}"


def entry(module: str, name: str, value: Callable[..., object]) -> Iterator[str]:
    yield f"### {module}.{name}"
    if name not in ("Checkpoint", "CheckpointError", "StoredAdam"):  # only tfadam makes these
        call = textwrap.fill(signature(name, value), WIDTH, subsequent_indent="    ", break_on_hyphens=False)
        yield f"```text\n{call}\n```"
    yield from prose(inspect.cleandoc(value.__doc__))
    if inspect.isclass(value) and (items := list(members(value))):
        yield "\n".join(items)


def page() -> str:
    blocks = [INTRODUCTION]
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        blocks += [f"## {module_name}", inspect.cleandoc(module.__doc__)]
        for name in sorted([*module.__all__, *NOT_IN_A_STAR_IMPORT.get(module_name, [])]):
            blocks += entry(module_name, name, getattr(module, name))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
