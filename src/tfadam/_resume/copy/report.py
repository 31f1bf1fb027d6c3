"""What `match` returns: which stored tensor fills which parameter, and in what layout."""

from collections.abc import Sequence
from typing import NamedTuple

from tfadam._resume import open_points
from tfadam._resume.open_points import OpenPoint
from tfadam._resume.pairing.result import Pairing
from tfadam._resume.port import Link


class _Copy(NamedTuple):
    source: str | None  # None for a parameter that gets a constant
    target: str
    layout: str


class ReportRow(_Copy):
    """A tuple of `source`, `target` and `layout`. Its `evidence` says what shows that it is right."""

    evidence: str = ""

    @classmethod
    def of(cls, source: str | None, target: str, layout: str, evidence: str) -> "ReportRow":
        row = cls(source, target, layout)
        row.evidence = evidence
        return row


class Report(Sequence[ReportRow]):
    """A row for each copy. Print it to see them, what is unchecked, and the open points."""

    def __init__(self, pairing: Pairing, notes: Sequence[str], points: Sequence[OpenPoint]) -> None:
        self.open_points = open_points.lines(points)
        self.notes = list(notes)
        self._are_open = {each.text for each in points}
        self._rows = [
            ReportRow.of(link.key, link.name, _described(link), link.evidence.value) for link in pairing.links
        ]
        self._rows += [ReportRow.of(None, each.name, "a constant, frozen", "") for each in pairing.fixed]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> ReportRow:  # type: ignore[override]
        return self._rows[index]

    def __repr__(self) -> str:
        cells = [(*ReportRow._fields, "evidence")]
        cells += [(repr(row.source), repr(row.target), row.layout, row.evidence) for row in self._rows]
        widths = [max(map(len, column)) for column in zip(*cells)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        if notes := [each for each in self.notes if each not in self._are_open]:
            lines += ["", *notes]
        return "\n".join([*lines, *(["", "Open points:", *self.open_points] if self.open_points else [])])


def _described(link: Link) -> str:
    steps = [link.layout.description] if link.layout.description else []
    if link.reorders_features:
        steps.append("features from channels last to channels first")
    elif link.where and isinstance(place := link.where[-1], slice):
        steps.append(f"into {'rows' if len(link.where) == 1 else 'columns'} {place.start}:{place.stop}")
    elif link.where:
        steps.append("gates reordered")
    if link.offset is not None:
        steps.append("forget_bias added")
    return ", ".join(steps) or "as it is"
