"""The edges of a histogram's bins."""

import sys

import pytest

from ckptool.kernels.statistics import compute_bin_edges


@pytest.mark.parametrize("bins", [3, 7, 64, 100])
def test_bins_are_equal_over_the_whole_range_of_float64(bins):
    largest = sys.float_info.max
    expected = [2 * number / bins - 1 for number in range(bins + 1)]
    assert [edge / largest for edge in compute_bin_edges(-largest, largest, bins)] == pytest.approx(expected)
