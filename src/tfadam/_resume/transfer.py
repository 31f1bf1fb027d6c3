"""What is about to be copied from a checkpoint into a model, and the last checks before that."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tfadam import _state
from tfadam._resume import copying, open_points
from tfadam._resume.links import Link
from tfadam._resume.match import Match
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.refusals import misfit_error
from tfadam._resume.report import Report
from tfadam._state import AdamState, Array
from tfadam.checkpoint._for_resuming import Contents, Tensors, as_stored


@dataclass(frozen=True)
class Transfer:
    contents: Contents
    match: Match
    state: AdamState | None  # None if only the weights come along
    open_points: list[OpenPoint]
    accepted: frozenset[Word]

    @property
    def weights(self) -> Mapping[str, Array]:
        return Tensors(self.contents.source.tensors)

    def links(self) -> dict[str, list[Link]]:
        """Returns the links by name in the model."""
        return copying.links_by_name(self.match.links)

    def trained_links(self) -> dict[str, list[Link]]:
        """Returns, by name in the model, the links whose stored tensor has moments."""
        return copying.links_by_name([link for link in self.match.links if self.state and link.key in self.state.m])

    def report(self) -> Report:
        return Report(self.match, [point for point in self.open_points if point.word not in self.accepted])

    def check(self) -> None:
        """Raises unless the run can go on as it would have. After this, only a failing disk can stop the copy."""
        path = self.contents.source.path
        if any(point.word is Word.OUTPUTS and point.word not in self.accepted for point in self.open_points):
            heading = f"{path} does not fit the model. Nothing was changed."
        else:
            heading = f"The run from {path} may not continue as it would have. Nothing was changed."
        open_points.check(self.open_points, self.accepted, heading)
        _verify(self.contents, self.match, self.state)

    @contextlib.contextmanager
    def changing_the_model(self) -> Iterator[None]:
        """Says plainly if the copy is cut short. The error is no ValueError, which would mean that nothing changed."""
        message = (
            f"Loading {self.contents.source.path} was cut short, and the model has changed: it holds only a part of "
            "the run. Load it again before you use it."
        )
        try:
            yield
        except KeyboardInterrupt as interrupt:
            raise KeyboardInterrupt(message) from interrupt
        except Exception as error:
            raise RuntimeError(f"{message} The cause: {error}") from error


def _verify(contents: Contents, matched: Match, state: AdamState | None) -> None:
    """Reads every tensor once, so that a damaged one is met before anything has changed."""
    keys = dict.fromkeys(link.key for link in matched.links)
    tensors = {key: [contents.source.tensors[key]] for key in keys}
    for moments in _state.slots_of(state).values() if state else ():
        described = as_stored(moments)
        for key in keys.keys() & described.keys():
            tensors[key].append(described[key])
    for key, (weight, *its_moments) in tensors.items():
        if not weight.is_numeric or any(moment.shape != weight.shape for moment in its_moments):
            raise misfit_error(contents, [f"{key!r} is not numeric, or its moments have another shape"])
        for tensor in (weight, *its_moments):
            for _ in tensor.chunks():
                pass
