"""What is about to be copied from a checkpoint into a model, and the last checks before that."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tfadam import _state
from tfadam._resume import open_points
from tfadam._resume.copy.report import Report
from tfadam._resume.open_points import OpenPoint, Word, misfit_error
from tfadam._resume.optimizer import clipping
from tfadam._resume.pairing.result import Pairing
from tfadam._resume.port import Link, Share
from tfadam._resume.port.filling import links_by_name
from tfadam._state import AdamState, Array
from tfadam.checkpoint._for_resuming import Contents, Tensors, as_stored


@dataclass(frozen=True)
class Transfer:
    contents: Contents
    pairing: Pairing
    notes: Sequence[str]
    state: AdamState | None  # None if only the weights come along
    open_points: list[OpenPoint]
    accepted: frozenset[Word]
    is_for_inference: bool

    @property
    def weights(self) -> Mapping[str, Array]:
        return Tensors(self.contents.source.tensors)

    def links(self) -> dict[str, list[Link]]:
        """Returns the links by name in the model."""
        return links_by_name(self.pairing.links)

    def trained_links(self) -> dict[str, list[Link]]:
        """Returns, by name in the model, the links whose stored tensor has moments."""
        return links_by_name([link for link in self.pairing.links if self.state and link.key in self.state.m])

    def clipnorm_shares(self) -> dict[str, list[Share]]:
        return clipping.clipnorm_shares(self.pairing.links)

    def report(self) -> Report:
        unchecked = [point.text for point in self.open_points if point.word is Word.UNCHECKED]
        return Report(
            self.pairing,
            [*self.notes, *unchecked],
            [point for point in self.open_points if point.word not in self.accepted],
        )

    def check(self) -> None:
        """Raises unless the run can go on as it would have. After this, only a failing disk can stop the copy."""
        path = self.contents.source.path
        if any(point.word is Word.OUTPUTS and point.word not in self.accepted for point in self.open_points):
            heading = f"{path} does not fit the model. Nothing was changed."
        elif self.is_for_inference:
            heading = f"The weights from {path} may not compute what they did. Nothing was changed."
        else:
            heading = f"The run from {path} may not continue as it would have. Nothing was changed."
        open_points.check(self.open_points, self.accepted, heading)
        _verify(self.contents, self.pairing, self.state)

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


def _verify(contents: Contents, pairing: Pairing, state: AdamState | None) -> None:
    """Reads every tensor once, so that a damaged one is met before anything has changed."""
    keys = dict.fromkeys(link.key for link in pairing.links)
    tensors = {key: [contents.source.tensors[key]] for key in keys}
    for moments in _state.slots_of(state).values() if state else ():
        described = as_stored(moments)
        for key in keys.keys() & described.keys():
            tensors[key].append(described[key])
    for key, (weight, *its_moments) in tensors.items():
        if not weight.is_numeric or any(moment.shape != weight.shape for moment in its_moments):
            raise misfit_error(contents.source.path, [f"{key!r} is not numeric, or its moments have another shape"])
        for tensor in (weight, *its_moments):
            for _ in tensor.chunks():
                pass
