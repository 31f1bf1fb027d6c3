"""Tables and messages. Names from files are shown as text, never as markup or terminal codes."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], may_wrap: bool = True) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(title, overflow="fold") for title in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    width = None if may_wrap and sys.stdout.isatty() else 10_000  # in a pipe, a row stays on its line
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95 or unit == "GB":
            break
        count /= 1000
    return f"{count:.{0 if unit == 'B' else 1}f} {unit}"


@contextlib.contextmanager
def progress(title: str, total: int, is_long: bool = False) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with each number of bytes done. Only long work in a terminal gets a bar."""
    if not (is_long or total > 100e6) or not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        yield functools.partial(bar.advance, bar.add_task(title, total=total))
