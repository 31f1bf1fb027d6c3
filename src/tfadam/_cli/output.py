"""Tables and messages. Names from files are shown as text, never as markup or terminal codes."""

import argparse
import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_BYTES_WORTH_A_BAR = 100e6


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints aligned columns. A library for tables takes a minute over the 100,000 rows that a checkpoint can have."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def size(byte_count: float) -> str:
    if byte_count < 1000:
        return f"{byte_count:.0f} B"
    for unit, unit_size in (("kB", 1e3), ("MB", 1e6)):
        if byte_count / unit_size < 999.95:
            return f"{byte_count / unit_size:.1f} {unit}"
    return f"{byte_count / 1e9:.1f} GB"


def finite_or_none(value: float | None) -> float | None:
    """Returns None for NaN and infinity, which JSON lacks."""
    return float(value) if value is not None and math.isfinite(value) else None


@contextlib.contextmanager
def progress(title: str, total: int, is_long: bool = False) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with each number of bytes done. Only long work in a terminal gets a bar."""
    if not (is_long or total > _BYTES_WORTH_A_BAR) or not sys.stderr.isatty():
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        yield functools.partial(bar.advance, bar.add_task(title, total=total))
