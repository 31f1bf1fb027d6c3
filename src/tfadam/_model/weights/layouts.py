"""Ways to rearrange a tensor. Each moves numbers and computes none, so it applies to w, m and v alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tfadam._state import Array, Shape

GivenLayout: TypeAlias = Sequence[int] | Callable[[Array], Array] | str | None  # as users write one
Index: TypeAlias = tuple[slice | Array, ...]


class Layout(NamedTuple):
    description: str
    apply: Callable[[Array], Array]
    runs_users_code: bool = False  # which may also compute, or write to its argument
    regroups_features: bool = False  # as around a flatten

    def then(self, second: "Layout") -> "Layout":
        description = ", ".join(part for part in (self.description, second.description) if part)
        return Layout(
            description,
            lambda array: second.apply(self.apply(array)),
            runs_users_code=self.runs_users_code or second.runs_users_code,
            regroups_features=self.regroups_features or second.regroups_features,
        )

    def shape_of_result(self, shape: Shape) -> Shape:
        return self.apply(np.broadcast_to(np.float32(0), shape)).shape


AS_IS = Layout("", lambda array: array)
TRANSPOSED = Layout("transposed", np.transpose)
DEPTHWISE_AS_GROUPS = Layout("", lambda kernel: kernel.reshape(*kernel.shape[:-2], 1, -1))


def with_axes(axes: Sequence[int]) -> Layout:
    return Layout(f"axes {tuple(axes)}", lambda array: array.transpose(axes))


def channels_first(rank: int) -> Layout:
    """Returns the layout from TensorFlow's kernel of a convolution, (space..., a, b), to torch's (b, a, space...)."""
    return with_axes((rank - 1, rank - 2, *range(rank - 2)))


def reshaped(old: Shape, new: Shape) -> Layout:
    return AS_IS if old == new else Layout(f"reshaped to {new}", lambda array: array.reshape(new))


def part_of(axis: int, start: int, stop: int) -> Layout:
    index = (*[slice(None)] * axis, slice(start, stop))
    return Layout(f"{start}:{stop} of axis {axis}", lambda array: array[index])


def one_row(number: int) -> Layout:
    return Layout(f"row {number}", lambda array: array[number])


def block_positions(order: Sequence[int], block_size: int) -> Array:
    return np.concatenate([np.arange(block * block_size, (block + 1) * block_size) for block in order])


def gates_in_order(order: Sequence[int], block_size: int) -> Layout:
    positions = block_positions(order, block_size)
    return Layout(f"gates in the order {tuple(order)}", lambda array: array[..., positions])


def positions_when_channels_first(channels: int, places: int) -> Array:
    """Returns where each feature goes. TensorFlow flattens an image place by place, and torch channel by channel."""
    return np.arange(channels * places).reshape(channels, places).T.ravel()


def regrouped(axis: int, by: str, order: Array) -> Layout:
    description = f"{'outputs' if axis == -1 else 'inputs'} regrouped by {by}"
    return Layout(description, lambda array: array.take(order, axis), regroups_features=True)


def flipped(spatial_rank: int) -> Layout:
    return Layout("flipped", lambda kernel: np.flip(kernel, tuple(range(spatial_rank))))


def dealt_rows(part_rows: Sequence[int]) -> Layout:
    """Returns the layout from the joined parts of a table looked up by "mod" to its rows in the order of ids."""
    position_in_part, part = np.divmod(np.arange(sum(part_rows)), len(part_rows))
    first_rows = np.cumsum([0, *part_rows])
    return Layout('rows by "mod"', lambda table: table[first_rows[part] + position_in_part])


def from_user(given: GivenLayout) -> Layout:
    if isinstance(given, str):
        raise ValueError(f'layouts has {given!r}, but the only words that it takes are "mod" and "div".')
    if given is None:
        return AS_IS
    if callable(given):
        return Layout("your function", lambda array: np.asarray(given(array)), runs_users_code=True)
    return with_axes(given)
