"""What every scheme reports, in stored keys."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfadam.checkpoint._stored import Source


class Hints(NamedTuple):
    """What the caller knows and the file does not."""

    owners: Callable[[str], str | None] | None = None
    trainable: Sequence[str] | None = None


@dataclass
class Found:
    """One Adam optimizer. These fields are also its entry in our safetensors layout."""

    name: str
    settings: dict[str, Any]  # keywords of `tfadam.Adam`, only those that the file gives
    slots: dict[str, list[str]] = field(default_factory=dict)  # variable: m, v and perhaps vhat
    powers: list[str] = field(default_factory=list)
    step: int | None = None
    assumed: list[str] = field(default_factory=list)


@dataclass
class Findings:
    optimizers: list[Found] = field(default_factory=list)
    state: set[str] = field(default_factory=set)  # of every optimizer, Adam or not
    unpaired: list[str] = field(default_factory=list)  # Adam's moments whose place cannot be told
    notes: list[str] = field(default_factory=list)
    name_based: bool = False  # the keys are those that a Saver looks for
    partitions: dict[str, str] = field(default_factory=dict)  # slots stored again under another key
    groups: set[str] = field(default_factory=set)  # in HDF5, those that hold nothing but state

    def not_adam(self, name: str) -> None:
        self.notes.append(f"It holds the state of {name!r}, which is not Adam.")


def scalar(source: Source, key: str) -> Any:
    return source.tensors[key].load().item()
