"""What both sides are run on: random inputs, and stand-in weights."""

import functools
import math
import zlib
from collections.abc import Sequence

import numpy as np

from tfadam._model import ops
from tfadam._model.weights.groups import LOOSE
from tfadam._resume.compare import agreement
from tfadam._resume.compare.feeds import Feed
from tfadam._resume.compare.sides import StoredSide
from tfadam._state import Array, Shape


def inputs(example: Sequence[Array], feed: Feed, loudness: float = 1.0, seed: int = 0) -> list[Array]:
    """Returns random inputs, since users pass zeros. Integers that are no ids may be lengths or masks, and stay."""
    random = np.random.default_rng(seed)
    probes = []
    for array, route in zip(example, feed):
        if route and route.vocabulary:
            probe = random.integers(min(1, route.vocabulary - 1), route.vocabulary, array.shape).astype(array.dtype)
        elif array.dtype == np.uint8:
            probe = random.integers(0, 256, array.shape, np.uint8)
        elif route and array.dtype.kind == "f":
            probe = random.standard_normal(array.shape, np.float32) * np.float32(loudness)
            probe = np.abs(probe) if array.size > 64 and 0 < array.min() < array.max() else probe
        else:
            probe = array
        probes.append(probe)
    return [_for_no_padding(array, example, feed) if route is None else array for array, route in zip(probes, feed)]


def sequence_shape(example: Sequence[Array], feed: Feed) -> Shape:
    """Returns the batch and the length of the first input that may be a sequence, or nothing."""
    shapes = (
        route.arranged(array).shape[:2]
        for array, route in zip(example, feed)
        if route and array.ndim >= (2 if route.vocabulary else 3)
    )
    return next(shapes, ())


def are_lengths(array: Array, sequences: Shape) -> bool:
    is_one_for_each = bool(sequences) and array.shape == sequences[:1] and array.dtype.kind == "i"
    return is_one_for_each and 0 < array.min() <= array.max()


def is_a_mask(array: Array, sequences: Shape) -> bool:
    return array.shape == sequences and bool(np.isin(array, (0, 1)).all())


def _for_no_padding(array: Array, example: Sequence[Array], feed: Feed) -> Array:
    """A port may take the lengths or the mask that Keras derives from the zeros. The probe has none."""
    sequences = sequence_shape(example, feed)
    if are_lengths(array, sequences):
        return np.full_like(array, sequences[1])
    if is_a_mask(array, sequences):  # the longest sequence shows which value stands for a real step
        fullest = max(array, key=lambda row: abs(2 * int(row.sum()) - len(row)) * (row.min() == row.max()))
        return np.full_like(array, fullest[0])
    return array


def uniform(key: str, shape: Shape, seed: int = 0) -> Array:
    """Returns numbers between 0 and 1, which are the same each time for one key."""
    return np.asarray(np.random.default_rng([seed, zlib.crc32(key.encode(errors="replace"))]).random(shape, np.float32))


class StandIns:
    """Random weights. Real ones have zero biases, equal norms and dead units, which make wrong pairings agree."""

    def __init__(self, stored: StoredSide) -> None:
        self._stored = stored
        self._stays_positive = functools.cache(self._may_be_a_divisor)

    def __call__(self, key: str) -> Array:
        shape = self._stored.shapes[key]
        numbers = uniform(key, shape)
        if key not in self._stored.bits or self._stays_positive(key):
            return np.asarray(numbers + np.float32(0.5))
        return np.asarray((numbers - np.float32(0.5)) * np.float32(math.sqrt(12 / max(self._fan_in(key, shape), 1))))

    def for_a_whole_pass(self, key: str) -> Array:
        """Returns weights under which a deep model in training does not amplify its rounding.

        It does where each batch norm puts half of the numbers on either side of a ReLU's bend.
        """
        group = self._stored.group_of.get(key)
        role = group.role_of(key) if group and "moving_mean" in group.parts else ""
        if role not in ("gamma", "beta"):
            return self(key)
        numbers = uniform(key, self._stored.shapes[key])
        return np.float32(0.3) * (1 + numbers) if role == "gamma" else numbers + np.float32(0.5)

    def _may_be_a_divisor(self, key: str) -> bool:
        if len(agreement.squeezed(self._stored.shapes[key])) > 1:
            return False
        role = self._stored.group_of[key].role_of(key)
        if role != LOOSE:
            return role in ("moving_variance", "gamma")
        weight = self._stored.model.tensors[key]
        return bool(weight.any() and (weight >= 0).all())

    def _fan_in(self, key: str, shape: Shape) -> int:
        op = user.op if (user := self._stored.first_user.get(key)) else None
        if isinstance(op, ops.Embedding):
            return 1
        if isinstance(op, ops.Convolution) and op.is_depthwise and len(shape) > 2:
            return math.prod(shape[:-2])
        return math.prod(shape[:-1]) if len(agreement.squeezed(shape)) > 1 else 9
