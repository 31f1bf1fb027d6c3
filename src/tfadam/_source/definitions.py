"""The classes and functions of the written file, and the helpers and imports that those need."""

import ast
import functools
from collections.abc import Iterable, Sequence
from importlib import resources

from tfadam._source.text.literals import Code
from tfadam._source.text.names import OF_PYTHON, Namespace

NAME = "_NAME_"  # stands for the name of a definition within its own text
_IMPORTS = {
    "Path": "from pathlib import Path\n",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "nn": "from torch import nn",
    "pack_padded_sequence": "from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence",
}
_OF_EVERY_FILE = (
    "pad_packed_sequence", "tfadam", "model", "for_loss", "loss", "load", "load_weights", "FILE", "ARCHITECTURE",
    "TRAINABLE", "CHECKS",
)  # fmt: skip


@functools.cache
def _helpers() -> dict[str, str]:
    """Returns the text of each definition in `helpers`. Those files need torch, so they are read and not imported."""
    texts = {}
    for file in sorted(resources.files(__package__).joinpath("helpers").iterdir(), key=lambda each: each.name):
        text = file.read_text("utf-8") if file.name.endswith(".py") else ""
        lines = text.splitlines()
        for each in ast.parse(text).body:
            if isinstance(each, (ast.FunctionDef, ast.ClassDef)):
                texts[each.name] = "\n".join(lines[each.lineno - 1 : each.end_lineno])
    return texts


class Definitions:
    def __init__(self) -> None:
        self._reserved = {*OF_PYTHON, *_IMPORTS, *_OF_EVERY_FILE, *_helpers()}
        self._names = Namespace(self._reserved)
        self._by_text: dict[str, Code] = {}

    @property
    def not_for_variables(self) -> set[str]:
        """The names that a method may need. Of those made here, it calls only the constants, which are in capitals."""
        return self._reserved

    def new_name(self, wanted: str) -> Code:
        return Code(self._names.new(wanted))

    def define(self, wanted_name: str, lines: Sequence[str]) -> Code:
        """Adds a definition, unless there is one with the same text, and returns its name."""
        text = "\n".join(lines)
        if text not in self._by_text:
            self._by_text[text] = self.new_name(wanted_name)
        return self._by_text[text]

    def whole_file(self, heading: Sequence[str], constants: Sequence[str], main: Iterable[Sequence[str]]) -> str:
        """Returns the file. What the user has come for is at the top, and what serves that is below."""
        texts = ["\n".join(each) for each in main]
        texts += [text.replace(NAME, name, 1) for text, name in self._by_text.items()]
        used = _names_in("\n".join([*constants, *texts]))
        for name, text in reversed(_helpers().items()):  # a helper uses only those above it
            used |= _names_in(text) if name in used else set()
        texts += [text for name, text in _helpers().items() if name in used]
        imports = [line for name, line in _IMPORTS.items() if name in used]
        return "\n\n\n".join(["\n".join([*heading, "", *imports, "", *constants]), *texts]) + "\n"


def _names_in(source: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
