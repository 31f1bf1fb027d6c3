"""Tables and messages. Names from files are shown as text, never as markup or terminal codes."""

import sys
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(title, overflow="fold") for title in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    width = None if sys.stdout.isatty() else 10_000  # in a pipe, a row stays on its line
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
