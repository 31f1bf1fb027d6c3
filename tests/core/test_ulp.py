"""The distances through which every comparison of bits goes. The oracle is `np.nextafter`."""

import hypothesis
import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import pytest

from tfadam._support.ulp import scaled_ulps, ulps

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@hypothesis.given(
    st.floats(2**-10, 1e4), st.sampled_from([1, -1]), st.sampled_from([np.inf, -np.inf]), st.integers(0, 9)
)
def test_it_counts_the_neighbours_between_two_numbers(dtype, size, sign, direction, count):
    start = end = np.array([1, sign * size], dtype)
    for _ in range(count):
        end = np.nextafter(end, np.array([1, direction], dtype))
    assert ulps(start, end) == ulps(end, start) == count


@pytest.mark.parametrize(
    ("a", "b", "distance"),
    [
        (0.0, -0.0, 1),
        (1e-45, -1e-45, 3),
        (np.inf, np.finfo("f").max, 1),
        (np.nan, -np.nan, 0),
        (-np.inf, np.inf, 0xFF000001),
    ],
)
def test_zeros_infinities_and_nan(a, b, distance):
    assert ulps(np.float32([a]), np.float32([b])) == distance


def test_one_nan_is_far_from_any_number_and_hides_no_other_gap():
    assert ulps(np.float32([np.nan]), np.float32([np.inf])) > 0
    assert ulps(np.float32([np.nan, 1]), np.float32([np.nan, 1 + 2**-22])) == 2
    assert not scaled_ulps(np.float32([np.nan, 1]), np.float32([1, 1])) <= 1e30


def test_strides_do_not_matter_but_shapes_and_dtypes_do():
    square = np.arange(4, dtype="f").reshape(2, 2)
    assert ulps(square, np.asfortranarray(square)) == 0 < ulps(square, square.T)
    for other in square.ravel(), square.astype("d"):
        with pytest.raises(ValueError, match="cannot be compared"):
            ulps(square, other)


def test_the_scaled_distance_is_in_ulp_of_the_largest_expected_element():
    assert scaled_ulps(np.float32([3 * 2**-21, -4]), np.float32([0, -4])) == 3
