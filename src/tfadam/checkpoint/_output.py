"""Writing so that nothing is lost: the output appears whole, or not at all."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from tfadam.checkpoint import _bundle


@contextlib.contextmanager
def staged(destination: Path, force: bool, sources: Iterable[Path] = ()) -> Iterator[Path]:
    """Yields a file name or prefix to write to. What is written there then moves to `destination`."""
    destination = destination.expanduser().absolute()
    if destination.is_dir():
        raise IsADirectoryError(f"{destination} is a folder. Give a name inside it, such as {destination / 'model'}.")
    replaced = [path for path in (*_bundle.files(destination), destination) if path.exists()]
    if any(path.samefile(source) for source in sources for path in replaced):
        raise ValueError(f"{destination} is the source, which is never changed. Choose another name.")
    if replaced and not force:
        raise FileExistsError(f"{replaced[-1]} exists. Choose another name, or replace it with --force (force=True).")

    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tfadam-", dir=destination.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        old.mkdir()
        yield new / destination.name
        # The index leaves first and arrives last, so no moment shows a mixed bundle.
        moves = [(path, old / path.name) for path in reversed(replaced)]
        moves += [(path, destination.parent / path.name) for path in sorted(new.iterdir())]
        with contextlib.ExitStack() as undo:
            for origin, target in moves:
                undo.callback(_move_back, origin, target)
                origin.rename(target)
            undo.pop_all()


def _move_back(origin: Path, target: Path) -> None:
    if not origin.exists():
        target.rename(origin)
