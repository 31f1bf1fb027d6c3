"""Statements, comments and docstrings as lines that ruff's formatter would leave as they are."""

import ast
import textwrap
from collections.abc import Iterable, Sequence

WIDTH = 120
INDENT = "    "


def indented(lines: Iterable[str], depth: int = 1) -> list[str]:
    return [INDENT * depth + line if line else "" for line in lines]


def fits(line: str, depth: int) -> bool:
    return len(INDENT) * depth + len(line) <= WIDTH


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


def comment(text: str, depth: int) -> list[str]:
    return [f"# {line}" for line in _wrapped(text, WIDTH - len(INDENT) * depth - 2)]


def docstring(paragraphs: Sequence[str], depth: int) -> list[str]:
    """Each paragraph ends in a full stop, so none can run into the closing quotes."""
    if len(paragraphs) == 1 and fits(one_line := f'"""{paragraphs[0]}"""', depth):
        return [one_line]
    first, *others = paragraphs
    lines = _wrapped(f'"""{first}', WIDTH - len(INDENT) * depth - len('"""'))  # or a formatter would close the line
    for paragraph in others:
        lines += ["", *_wrapped(paragraph, WIDTH - len(INDENT) * depth)]
    return [*lines, '"""']


def statement(start: str, expression: str, depth: int, remark: str = "") -> list[str]:
    """Returns `start`, such as "x = " or "return ", with the expression. The remark goes behind it or above it."""
    if remark and fits(line := f"{start}{expression}  # {remark}", depth):
        return [line]
    if ", " in start and not fits(f"{start}{expression.partition('(')[0]}(", depth):
        targets = indented(f"{each}," for each in start.removesuffix(" = ").split(", "))
        return [*comment(remark, depth), "(", *targets, *_split(") = ", expression, "", depth)]
    return [*comment(remark, depth), *_split(start, expression, "", depth)]


def signature(name: str, parameters: Sequence[str], depth: int) -> list[str]:
    if fits(line := f"def {name}({', '.join(parameters)}):", depth):
        return [line]
    return [f"def {name}(", *indented(f"{each}," for each in parameters), "):"]


def _split(start: str, expression: str, end: str, depth: int) -> list[str]:
    """Puts each argument or element on a line of its own. The comma after the last keeps a formatter from joining."""
    line = f"{start}{expression}{end}"
    if fits(line, depth):
        return [line]
    tree = ast.parse(expression, mode="eval").body

    def text(node: ast.expr) -> str:
        return expression[node.col_offset : node.end_col_offset]  # which counts bytes, and all is ASCII

    if isinstance(tree, ast.Call) and "(" not in text(tree.func):
        brackets = f"{text(tree.func)}(", ")"
        parts = [("", each) for each in tree.args]
        parts += [(f"{each.arg}=" if each.arg else "**", each.value) for each in tree.keywords]
    elif isinstance(tree, (ast.List, ast.Tuple)):
        brackets = ("[", "]") if isinstance(tree, ast.List) else ("(", ")")
        parts = [("", each) for each in tree.elts]
    elif isinstance(tree, ast.Dict):
        brackets = "{", "}"
        parts = [(f"{text(key)}: ", value) for key, value in zip(tree.keys, tree.values) if key]
    else:
        return [line if end and isinstance(tree, ast.Constant) else f"{line}  # fmt: skip"]
    inner = [each for before, part in parts for each in _split(before, text(part), ",", depth + 1)]
    return [start + brackets[0], *indented(inner), brackets[1] + end]
