"""Following links backwards: from a port's parameters to the tensor that a checkpoint stores."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tfadam._model.weights import layouts
from tfadam._model.weights.layouts import Layout
from tfadam._resume.port.filling import Link
from tfadam._state import Array, Shape

_ROWS_IN_CACHE = 128  # a transposed copy of this many at a time reads each cache line once


def _through_a_view(layout: Layout, shape: Shape, value: Array) -> Array | None:
    """Returns the stored tensor by writing through the layout's view, or None if the layout gives no view."""
    if layout.runs_users_code:
        return None
    restored = np.empty(shape, value.dtype)
    view = layout.apply(restored)
    if not (view.ndim and view.size == restored.size and view.flags.writeable and np.may_share_memory(view, restored)):
        return None
    for start in range(0, len(view), _ROWS_IN_CACHE):
        view[start : start + _ROWS_IN_CACHE] = value[start : start + _ROWS_IN_CACHE]
    return restored


def stored_tensor(links: Sequence[Link], shape: Shape, parameter: Callable[[str], Array]) -> Array:
    """Returns one stored tensor from the parameters that it fills.

    A layout shows its inverse by moving the positions.
    """
    first, *others = links
    if first.layout is layouts.AS_IS and not others:
        return parameter(first.name)[first.where]
    size = math.prod(shape)
    if not others and (viewed := _through_a_view(first.layout, shape, parameter(first.name)[first.where])) is not None:
        return viewed
    positions = np.arange(size, dtype=np.int32 if size < 2**31 else np.int64).reshape(shape)
    times_filled = np.zeros(size, np.uint8)
    restored = None
    for link in links:
        moved = link.layout.apply(positions)
        value = parameter(link.name)[link.where]
        if moved.dtype.kind != "i" or (moved.size and not 0 <= moved.min() <= moved.max() < size):
            break
        restored = np.empty(size, value.dtype) if restored is None else restored
        restored[moved] = value
        times_filled[moved] += 1
    if restored is None or (times_filled != 1).any():
        raise ValueError(f"the layout of {first.key!r} does more than move its numbers, so it cannot be run backwards.")
    return restored.reshape(shape)
