"""The work of `tfadam port`: writing the model, checking it, and saying what is left to do."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tfadam import _model, _resume, _source, checkpoint
from tfadam._cli.output import printable
from tfadam._model import Graph, NoGraph, StoredModel
from tfadam._resume import open_points
from tfadam._resume.open_points import Word
from tfadam._settings import CLIP_LIMITS
from tfadam._source import Location, Origin, Written
from tfadam.checkpoint import Checkpoint, StoredAdam
from tfadam.checkpoint._for_commands import Contents, contents_of, record_of

_DIFFERENCES = (Word.OUTPUTS, Word.LAYERS)


class _Verdict(NamedTuple):
    lines: list[str]
    has_failed: bool = False


def port(path: str, output: str | None, architecture: str | None, trainable: list[str] | None, force: bool) -> int:
    destination = None if output is None else _checked_destination(output, force)
    run = checkpoint.read(path, architecture=architecture, trainable=trainable)
    contents = contents_of(run)
    model = _model.read(contents)
    origin = Origin(
        weights=_location(path, destination),
        architecture=None if architecture is None else _location(architecture, destination),
        trainable=trainable,
        has_sparse_tables=any(map(_sees_slices, contents.optimizers)),
    )
    written = _source.write(model, _keras_graph(contents, model), origin)
    if destination is None:
        print(written.source, end="", flush=True)
    else:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with destination.open("w" if force else "x", encoding="utf-8", newline="\n") as file:
            file.write(written.source)
        _say([f"Wrote {output}, with {len(written.source.splitlines())} lines."], is_aside=False)

    _say(written.notes, is_aside=destination is None)
    verdict = _of_stubs(written) if written.stubs else _checked(written, run, destination or Path("model.py"))
    _say(verdict.lines, is_aside=destination is None or verdict.has_failed)
    return int(verdict.has_failed)


def _sees_slices(state: StoredAdam) -> bool:
    """Whether the optimizer treats a sparse gradient otherwise than a dense one."""
    return any(state.settings.get(name) for name in ("lazy", *CLIP_LIMITS)) and not record_of(state).clips_summed_rows


def _say(lines: Iterable[str], is_aside: bool) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr if is_aside else sys.stdout, flush=True)


def _checked_destination(given: str, force: bool) -> Path:
    destination = Path(os.path.expanduser(given))
    if destination.suffix != ".py":
        raise ValueError(f"{given} does not end in .py, so Python could not import it. Choose another name.")
    if destination.exists() and not force:
        raise FileExistsError(f"{given} exists. Choose another name, or replace it with --force.")
    return destination


def _keras_graph(contents: Contents, model: StoredModel) -> Graph:
    source, graph = contents.source, model.graph
    if isinstance(graph, Graph) and graph.declares_outputs:
        return graph
    if not isinstance(graph, NoGraph):
        cause = "is a TensorFlow 1 graph, which has no layers to write"
        remedy = "`tfadam inspect --model` lists its operations. Write the model from that, and `resume` checks it."
    elif source.config:
        cause = f"has no architecture to write: {graph.reason}"
        remedy = "Write the model by hand. `resume` fills it, and checks it against `expected`."
    else:
        cause = "has weights, but no architecture"
        remedy = "If you have the text of Keras's to_json, give it with --architecture."
    raise ValueError(f"{source.path} {cause}. {remedy} Nothing was written.")


def _location(given: str, destination: Path | None) -> Location:
    """A relative path is to hold wherever the program starts, and after the two files have moved together."""
    path = Path(os.path.expanduser(given))
    if destination is None or path.is_absolute():
        return Location(path.as_posix())
    whole, folder = path.parent.resolve() / path.name, destination.resolve().parent
    if whole.anchor != folder.anchor:
        return Location(whole.as_posix())
    return Location(Path(os.path.relpath(whole, folder)).as_posix(), is_from_its_own_folder=True)


def _of_stubs(written: Written) -> _Verdict:
    lines = ["The model is unchecked, and raises until you have written these stubs:"]
    lines += [f"- {each.class_name}, for the layer {each.layer!r}: {each.reason}." for each in written.stubs]
    return _Verdict(lines, has_failed=True)


def _failed(reasons: Iterable[str]) -> _Verdict:
    return _Verdict(["The check failed, and `load` will refuse the model:", *reasons], has_failed=True)


def _checked(written: Written, run: Checkpoint, destination: Path) -> _Verdict:
    """Runs the written model through all that its `load` will check."""
    try:
        from tfadam.torch._resume.description import describe
    except ImportError as error:
        return _Verdict([f"The model is unchecked, since torch cannot be imported ({error}). `load` will check it."])
    defined: dict[str, Any] = {"__name__": destination.stem, "__file__": str(destination)}
    exec(compile(written.source, destination, "exec"), defined)  # our own text, which has the file's only as literals
    checks = {"example": None, "names": None, "layouts": None} | defined["CHECKS"]
    try:
        described = describe(defined[written.class_name](), checks.pop("example"))
        prepared = _resume.prepare_run(
            run, described.port, expected=None, accept=written.accepted, keywords={}, **checks
        )
    except ValueError as error:
        return _failed(str(error).splitlines())
    points = [each for each in prepared.open_points if each.word not in prepared.accepted]
    words = {each.word for each in points}
    if not words.isdisjoint(_DIFFERENCES):
        return _failed(open_points.lines(points))
    if Word.UNCHECKED in words:
        lines = ["Only a part of the model could be checked."]
    else:
        lines = ["Checked: it computes what the stored model does, in inference and in training."]
    if points:
        lines += ["`load` will raise for these open points:", *open_points.lines(points)]
    if acceptable := [word.value for word in Word if word in words]:
        lines.append(f"Settle each point, or go on in spite of them with load(accept={json.dumps(acceptable)})")
    return _Verdict(lines)
