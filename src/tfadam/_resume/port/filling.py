"""The links that fill a port's parameters from stored tensors, and following them."""

import enum
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tfadam._model.weights.layouts import Index, Layout
from tfadam._resume.open_points import OpenPoint
from tfadam._state import Array, Shape


class Evidence(str, enum.Enum):
    """What shows that a link is right."""

    OUTPUTS = "outputs agree"
    EXPECTED = "as expected"
    PLACE = "its place; unchecked"
    GIVEN = "given; unchecked"
    SHAPE = "its shape; unchecked"
    NAME = "its name; unchecked"
    ORDER = "the order; unchecked"


class Link(NamedTuple):
    """One copy: `model[name][where] = layout(checkpoint[key])`, for the weight and for each of its moments."""

    key: str
    name: str
    role: str
    layout: Layout
    where: Index = ()
    doubt: str = ""
    reorders_features: bool = False
    offset: Array | None = None  # added to the weight alone
    evidence: Evidence = Evidence.GIVEN


class FixedValue(NamedTuple):
    """A parameter that the stored layer does without. It must hold this value, and stay frozen."""

    name: str
    value: Array


@dataclass
class Filling:
    """What goes into some of a port's parameters."""

    links: list[Link] = field(default_factory=list)
    fixed: list[FixedValue] = field(default_factory=list)
    open_points: list[OpenPoint] = field(default_factory=list)

    @classmethod
    def joined(cls, parts: Iterable["Filling"]) -> "Filling":
        whole = cls()
        for part in parts:
            whole.links += part.links
            whole.fixed += part.fixed
            whole.open_points += part.open_points
        return whole

    @property
    def keys(self) -> set[str]:
        return {link.key for link in self.links}

    @property
    def names(self) -> set[str]:
        return {each.name for each in self.links} | {each.name for each in self.fixed}

    def parameters(
        self, tensor: Callable[[str], Array], own_weight: Callable[[str], Array], shape_of: Callable[[str], Shape]
    ) -> Callable[[str], Array]:
        """Returns the function from a name to the parameter as it would be after the copy, in float32."""
        links = links_by_name(self.links)
        fixed = {each.name: each.value for each in self.fixed}

        def parameter(name: str) -> Array:
            if name in links:
                return np.asarray(assembled(links[name], tensor, shape_of(name), are_weights=True), np.float32)
            return fixed[name].astype(np.float32) if name in fixed else own_weight(name)

        return parameter


def links_by_name(links: Iterable[Link]) -> dict[str, list[Link]]:
    grouped = defaultdict(list)
    for link in links:
        grouped[link.name].append(link)
    return dict(grouped)


def shape_at(shape: Shape, where: Index) -> Shape:
    sizes = [len(range(size)[index]) if isinstance(index, slice) else index.size for size, index in zip(shape, where)]
    return (*sizes, *shape[len(where) :])


def placed_values(
    links: Sequence[Link], tensor: Callable[[str], Array], are_weights: bool
) -> Iterator[tuple[Link, Array]]:
    """Yields what to put at each link's place. It holds one stored tensor at a time."""
    for link in links:
        value = link.layout.apply(tensor(link.key))
        yield link, (value + link.offset.astype(value.dtype) if are_weights and link.offset is not None else value)
        del value


def assembled(links: Sequence[Link], tensor: Callable[[str], Array], shape: Shape, are_weights: bool) -> Array:
    """Returns one whole parameter, or one of its moments, from all of its links."""
    whole = None
    for link, value in placed_values(links, tensor, are_weights):
        if not link.where and value.shape == shape:
            return value
        if whole is None:
            whole = np.zeros(shape, np.float64 if value.dtype == np.float64 else np.float32)
        whole[link.where] = value
    assert whole is not None
    return whole
