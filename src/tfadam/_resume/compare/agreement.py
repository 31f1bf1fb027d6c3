"""Whether a tensor of the model and one of the stored graph hold the same numbers, whatever the order of their axes."""

from typing import NamedTuple, TypeAlias

import numpy as np

from tfadam._state import Array, Shape

Axes: TypeAlias = tuple[int, ...]  # what to give `transpose`, to get from the model's tensor to the stored one


class Alignment(NamedTuple):
    axes: Axes | None  # None if the numbers agree only when they are sorted
    stored_numbers: Array  # in the model's arrangement


def usual_axes(rank: int) -> list[Axes]:
    """Returns the usual orders: as it is, the channels from first to last and back, and the time before the batch.

    A video may also have its channels after its time.
    """
    if rank < 2:
        return [tuple(range(rank))]
    first, second, *others = range(rank)
    moves = [(first, second, *others), (first, *others, second), (first, *others[-1:], second, *others[:-1])]
    after_time = [(first, second, *others[1:], others[0])] if rank > 3 else []
    return list(dict.fromkeys([*moves, (second, first, *others), *after_time]))


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def fitting_axes(ours: Shape, theirs: Shape) -> list[Axes]:
    return [axes for axes in usual_axes(len(ours)) if squeezed(tuple(ours[axis] for axis in axes)) == squeezed(theirs)]


def extent(array: Array) -> tuple[int, float, float]:
    """Returns the size, the least and the greatest, which tell most tensors apart at once."""
    if not array.size:
        return 0, 0.0, 0.0
    least, greatest = float(array.min()), float(array.max())
    return (
        (array.size, least, greatest)
        if np.isfinite(least + greatest)
        else extent(np.nan_to_num(array, posinf=0, neginf=0))
    )


def distance(ours: Array, theirs: Array) -> float:
    with np.errstate(all="ignore"):
        largest = float(np.abs(ours - theirs).max(initial=0))
        if np.isfinite(largest):
            return largest
        are_alike = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        return float(np.nan_to_num(np.where(are_alike, 0, np.abs(ours - theirs)), nan=np.inf).max())


def limit(theirs: Array, tolerance: float) -> float:
    _, least, greatest = extent(theirs)
    return tolerance * max(-least, greatest)


def as_the_port_has_it(theirs: Array, ours: Shape, axes: Axes) -> Array:
    return theirs.reshape([ours[axis] for axis in axes]).transpose(np.argsort(axes))


def in_order(ours: Array, theirs: Array, allowed: float) -> Alignment | None:
    """Compares element by element. Tensors of other shapes are read as they lie."""
    if ours.size != theirs.size:
        return None
    for axes in fitting_axes(ours.shape, theirs.shape) or usual_axes(ours.ndim)[:1]:
        arranged = as_the_port_has_it(theirs, ours.shape, axes)
        if distance(ours, arranged) <= allowed:
            return Alignment(axes, arranged)
    return None


def in_any_order(ours: Array, theirs: Array, allowed: float) -> Alignment | None:
    if agreement := in_order(ours, theirs, allowed):
        return agreement
    ranks, ascending = np.argsort(ours, axis=None), np.sort(theirs, axis=None)
    if distance(ours.ravel()[ranks], ascending) > allowed:
        return None
    arranged = np.empty(ours.size, ours.dtype)
    arranged[ranks] = ascending
    return Alignment(None, arranged.reshape(ours.shape))


def closest(ours: Array, theirs: Array) -> tuple[float, Array] | None:
    """Returns the least distance in any usual order of axes, and the stored numbers in that order."""
    arrangements = [as_the_port_has_it(theirs, ours.shape, axes) for axes in fitting_axes(ours.shape, theirs.shape)]
    return min(((distance(ours, each), each) for each in arrangements), key=lambda pair: pair[0], default=None)
