"""Writing so that nothing is lost: the output appears whole, or not at all."""

import contextlib
import filecmp
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tfadam.checkpoint import _destination, _formats
from tfadam.checkpoint._errors import CheckpointError
from tfadam.checkpoint._formats import Format
from tfadam.checkpoint._formats.source import Draft, Progress, Source
from tfadam.checkpoint._formats.tensorflow import state_file


def write(
    destination: Path,
    kind: Format,
    draft: Draft,
    *,
    force: bool,
    becomes_latest: bool,
    protected: Source | None = None,
    origin: Source | None = None,
    progress: Progress = lambda size: None,
) -> list[str]:
    """Writes in a hidden folder, and then moves the files into place. Returns sentences for the user.

    Args:
        becomes_latest: Enter a bundle in the folder's `checkpoint` file, as a Saver does. Otherwise such a file is
            only ever made, in a folder with no other checkpoint.
        protected: A checkpoint that must not change.
        origin: The checkpoint of the same run that the tensors come from, whose .meta may stay beside the output.
    """
    meta = Path(f"{destination}.meta")
    has_meta = kind in (_formats.BUNDLE, _formats.V1) and meta.exists()
    replaced = [meta] if has_meta and (draft.graph_file or not _is_graph_of(origin or protected, meta)) else []
    replaced += kind.files_at(destination)
    _check(destination, replaced, force, protected)
    copied = draft.source if draft.source and draft.source.format in kind.names else None
    _destination.check_name(destination, copied.format if copied else kind.names[0], copied.path if copied else None)
    is_bundle = kind is _formats.BUNDLE
    enters = is_bundle and (becomes_latest or _will_be_alone(destination))
    state_text = state_file.text_with(destination) if enters else None

    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tfadam-", dir=destination.parent) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        kind.write(new / destination.name, draft, progress)
        written = [Path(shutil.copyfile(draft.graph_file, new / meta.name))] if draft.graph_file else []
        written += kind.files_at(new / destination.name)
        if state_text is not None:
            written.append(new / state_file.NAME)
            written[-1].write_text(state_text, "utf-8")
        _move_into_place(written, destination.parent, replaced, aside=Path(scratch))
    if is_bundle and not enters and not _is_named_as_latest(destination):
        return ["It is not the folder's latest checkpoint: the `checkpoint` file stays as it was. Open it by its name."]
    return []


def _is_graph_of(source: Source | None, meta: Path) -> bool:
    graph_file = source.graph_file if source else None
    return graph_file is not None and meta.is_file() and filecmp.cmp(graph_file, meta, shallow=False)


def _will_be_alone(prefix: Path) -> bool:
    """Returns whether the folder has no other checkpoint.

    A CheckpointManager adopts, and in time deletes, whatever a `checkpoint` file in its folder names.
    """
    folder = prefix.parent
    others = set(folder.glob("*.index")) - {Path(f"{prefix}.index")}
    return not others and not (folder / state_file.NAME).exists()


def _is_named_as_latest(prefix: Path) -> bool:
    try:
        latest = state_file.latest(prefix.parent)
    except CheckpointError:
        return False
    return latest is not None and prefix.parent / latest == prefix


def _check(destination: Path, replaced: Sequence[Path], force: bool, protected: Source | None) -> None:
    if protected is not None:
        companions = [protected.graph_file, protected.path.parent / state_file.NAME]
        sources = [path for path in (*protected.files, *companions) if path is not None and path.exists()]
        if any(path.exists() and path.samefile(source) for path in (destination, *replaced) for source in sources):
            raise ValueError(
                f"{destination} is the source, or a part of it, which is never changed. Choose another name."
            )
    if destination.parent / state_file.NAME in replaced:
        raise FileExistsError(
            f"{destination} lists the folder's checkpoints, and is never replaced. Choose another name."
        )
    for path in (destination, *replaced):
        if path.exists() and not path.is_file():
            raise FileExistsError(f"{path} is not an ordinary file, and is never replaced. Choose another name.")
    if replaced and not force:
        is_foreign_graph = replaced[-1].name == f"{destination.name}.meta"
        reason = ", and its settings would be read as this checkpoint's" if is_foreign_graph else ""
        raise FileExistsError(
            f"{replaced[-1]} exists{reason}. Choose another name, or replace it with --force (force=True)."
        )


def _move_into_place(written: Sequence[Path], folder: Path, replaced: Sequence[Path], aside: Path) -> None:
    """Moves the new files over the old.

    A single file takes one rename. Of several, the index leaves first and arrives last, so none is seen mixed.
    """
    moves = [(path, aside / path.name) for path in reversed(replaced)] if len(written) > 1 or len(replaced) > 1 else []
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
