"""Clipping by norm, in any framework. `_rule.clip` applies the scales that are worked out here."""

from collections.abc import Callable, Hashable, Sequence

from tfadam import _rule
from tfadam._rule import Coefficients, Number, Ops, Options
from tfadam._settings import Settings


def scale_within(ops: Ops, sum_of_squares: Number, limit: Number) -> Number:
    """Returns the factor that brings a gradient with this sum of squares within the norm `limit`."""
    return limit / ops.maximum(ops.sqrt(sum_of_squares), limit)


def global_scale_within(ops: Ops, sum_of_squares: Number, limit: Number) -> Number:
    """Returns what `scale_within` does; but an infinite norm makes every gradient NaN, as it does in TensorFlow."""
    zero_or_nan = sum_of_squares - sum_of_squares
    return scale_within(ops, sum_of_squares, limit) + zero_or_nan


def norm_scales(
    ops: Ops, sums_of_squares: Sequence[Number], settings: Settings, total: Callable[[Sequence[Number]], Number] = sum
) -> list[Number]:
    """Returns a scale for each of the sums, under `clipnorm` or `global_clipnorm`.

    A sum may be a vector, with an element for each gradient of a batch. `total` must then add up all elements.
    """
    if settings.global_clipnorm is None:
        return [scale_within(ops, each, settings.clipnorm) for each in sums_of_squares]
    scale = global_scale_within(ops, total(sums_of_squares), settings.global_clipnorm)
    return [scale for _ in sums_of_squares]


def joined(sums_of_squares: Sequence[Number], variables: Sequence[Hashable]) -> list[Number]:
    """Returns, for each part of a variable, the sum over all of its parts."""
    totals: dict[Hashable, Number] = {}
    for variable, own in zip(variables, sums_of_squares):
        totals[variable] = totals[variable] + own if variable in totals else own
    return [totals[variable] for variable in variables]


def clipped(
    ops: Ops,
    gradients: Sequence[Number],
    settings: Settings,
    *,
    cast_like: Callable[[Number, Number], Number],
    reduce_sum: Callable[[Number], Number],
    variables: Sequence[Hashable] = (),
) -> list[Number]:
    """Returns new, clipped gradients: for frameworks whose compiler fuses this into the update.

    If `variables` is given, gradients with the same entry have one norm under `clipnorm`.
    """
    if settings.clipvalue is not None:
        by_value = Options(clips_by_value=True)
        gradients = [
            _rule.clip(by_value, Coefficients(clipvalue=cast_like(settings.clipvalue, g)), ops, g, scale=None)
            for g in gradients
        ]
    if settings.clips_by_norm and gradients:
        widest = max(gradients, key=_is_float64)
        sums_of_squares = [cast_like(reduce_sum(g * g), widest) for g in gradients]
        if variables and settings.clipnorm is not None:
            sums_of_squares = joined(sums_of_squares, variables)
        by_scale = Options(scales_gradient=True)
        gradients = [
            _rule.clip(by_scale, Coefficients(), ops, g, cast_like(scale, g))
            for g, scale in zip(gradients, norm_scales(ops, sums_of_squares, settings))
        ]
    return list(gradients)


def _is_float64(tensor: Number) -> bool:
    return "float64" in str(tensor.dtype)
