"""Writing so that nothing is lost: the output appears whole, or not at all."""

import contextlib
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tfadam.checkpoint import _formats
from tfadam.checkpoint._formats import Format, state_file
from tfadam.checkpoint._formats.source import Draft, Progress, Source


def write(
    destination: Path,
    kind: Format,
    draft: Draft,
    *,
    force: bool,
    protected: Source | None = None,
    progress: Progress = lambda size: None,
) -> list[str]:
    """Write in a hidden folder, and then move into place. Returns sentences for the user."""
    destination = destination.expanduser().absolute()
    meta = Path(f"{destination}.meta")
    replaced = [meta] if draft.graph_file and meta.exists() else []
    replaced += kind.files_at(destination)
    _check(destination, replaced, force, protected)
    notes = []
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tfadam-", dir=destination.parent) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        kind.write(new / destination.name, draft, progress)
        written = [Path(shutil.copyfile(draft.graph_file, new / meta.name))] if draft.graph_file else []
        written += kind.files_at(new / destination.name)
        if kind is _formats.BUNDLE:
            notes = _notes_on_neighbours(destination, writes_meta=draft.graph_file is not None)
            if (text := state_file.text_with(destination)) is not None:
                written.append(new / state_file.NAME)
                written[-1].write_text(text, "utf-8")
        _move_into_place(written, destination.parent, replaced, aside=Path(scratch))
    return notes


def _check(destination: Path, replaced: Sequence[Path], force: bool, protected: Source | None) -> None:
    if destination.is_dir():
        raise IsADirectoryError(f"{destination} is a folder. Give a name inside it, such as {destination / 'model'}.")
    if protected is not None:
        companions = [protected.graph_file, protected.path.parent / state_file.NAME]
        sources = [path for path in (*protected.files, *companions) if path is not None and path.exists()]
        if any(path.exists() and path.samefile(source) for path in (destination, *replaced) for source in sources):
            raise ValueError(
                f"{destination} is the source, or a part of it, which is never changed. Choose another name."
            )
    for path in (destination, *replaced):
        if path.exists() and not path.is_file():
            raise FileExistsError(f"{path} is not an ordinary file, and is never replaced. Choose another name.")
    if replaced and not force:
        raise FileExistsError(f"{replaced[-1]} exists. Choose another name, or replace it with --force (force=True).")


def _notes_on_neighbours(prefix: Path, writes_meta: bool) -> list[str]:
    notes = []
    meta = Path(f"{prefix}.meta")
    if meta.exists() and not writes_meta:
        notes.append(f"{meta} was left as it is. If it belongs to another run, delete it: settings are read from it.")
    if state_file.text_with(prefix) is None:
        notes.append(
            f"{prefix.parent / state_file.NAME} is not TensorFlow's list of checkpoints, and was left as it is."
        )
    return notes


def _move_into_place(written: Sequence[Path], folder: Path, replaced: Sequence[Path], aside: Path) -> None:
    """A single file takes one rename. Of several, the index leaves first and arrives last, so none is seen mixed."""
    moves = [(path, aside / path.name) for path in reversed(replaced)] if len(written) > 1 else []
    moves += [(path, folder / path.name) for path in written]
    with contextlib.ExitStack() as undo:
        for origin, target in moves[:-1]:
            undo.callback(_move_back, origin, target)
            origin.replace(target)
        last_origin, last_target = moves[-1]
        last_origin.replace(last_target)
        undo.pop_all()


def _move_back(origin: Path, target: Path) -> None:
    if not origin.exists():
        target.replace(origin)
