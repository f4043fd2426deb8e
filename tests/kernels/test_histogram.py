"""The edges of a histogram's bins, and their counts."""

import sys

import numpy as np
import pytest

from ckptool.kernels.histograms import compute_bin_edges, count_in_bins
from ckptool.tensors.dtypes import DTYPES, array_dtype


@pytest.mark.parametrize("bins", [3, 7, 64, 100])
def test_bins_are_equal_over_the_whole_range_of_float64(bins):
    largest = sys.float_info.max
    expected = [2 * number / bins - 1 for number in range(bins + 1)]
    assert [edge / largest for edge in compute_bin_edges(-largest, largest, bins)] == pytest.approx(expected)


def draw(kind, size):
    rng = np.random.default_rng(0)
    return {
        "normal": rng.normal(0, 3, size),
        "heavy-tailed": rng.standard_t(2, size).clip(-100, 100),
        "on the edges": rng.integers(-10, 11, size) * rng.choice([-1.0, 1.0], size),
        "sparse": rng.normal(0, 3, size) * (rng.random(size) < 0.001),
        "constant": np.full(size, 2.0),
    }[kind]


def assert_counted_as_by_numpy(values, bins):
    with np.errstate(all="ignore"):
        exact = values.astype(np.float64)
    finite = exact[np.isfinite(exact)]
    edges = compute_bin_edges(finite.min(), finite.max(), bins)
    assert count_in_bins(values, edges) == np.histogram(finite, edges)[0].tolist()


@pytest.mark.parametrize("kind", ["normal", "heavy-tailed", "on the edges", "sparse", "constant"])
@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float4_e2m1fn", "int8", "int16", "bool"]
)
def test_counts_are_exact(kind, dtype):
    for size, bins in [(1000, 20), (40_001, 1), (40_001, 200), (131_073, 20)]:
        assert_counted_as_by_numpy(draw(kind, size).astype(array_dtype(dtype)), bins)


@pytest.mark.parametrize(
    "dtype", [name for name in DTYPES if name.startswith(("float8", "float16", "bfloat16", "float32"))]
)
def test_any_bits_are_counted_and_nonfinite_values_are_not(dtype):
    dtype = array_dtype(dtype)
    noise = np.random.default_rng(0).bytes(100_000 * dtype.itemsize + 1)
    values = np.frombuffer(noise, dtype, offset=1)
    assert_counted_as_by_numpy(values, 20)
    assert_counted_as_by_numpy(values.reshape(100, -1).T[::-2], 20)


@pytest.mark.parametrize("filler", [np.nan, np.inf, -np.inf])
def test_a_few_finite_values_are_found_among_others(filler):
    values = np.full(70_000, filler, np.float32)
    values[[1, 2, 69_999]] = [np.finfo(np.float32).max, 0, np.finfo(np.float32).min]
    assert_counted_as_by_numpy(values, 20)


def test_float32_values_next_to_an_edge_fall_on_their_own_side():
    edges = np.array(compute_bin_edges(-1, 2, 20), np.float32)[1:-1]
    values = np.concatenate([[-1, 2], edges, np.nextafter(edges, 9), np.nextafter(edges, -9)]).astype(np.float32)
    assert_counted_as_by_numpy(np.tile(values, 1000), 20)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int16", "uint16", "int8", "float8_e5m2", "float8_e8m0fnu"])
def test_every_value_of_a_narrow_dtype_falls_on_its_own_side_of_any_edge(dtype):
    dtype = array_dtype(dtype)
    with np.errstate(all="ignore"):
        every = np.arange(2**16).astype(f"u{dtype.itemsize}").view(dtype)
        every = every[np.isfinite(every.astype(np.float64))]
    exact = every.astype(np.float64)
    rng = np.random.default_rng(0)
    for end in rng.choice(exact, 40):
        for other_end in (-end, 0, end * 4, end * -0.37, rng.choice(exact)):
            within = every[(exact >= min(end, other_end)) & (exact <= max(end, other_end))]
            assert_counted_as_by_numpy(np.resize(within, 70_000), 20)
