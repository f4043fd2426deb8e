"""Divides a range into equal bins, and counts exactly how many of a block's values lie in each."""

from __future__ import annotations

import math
from contextlib import suppress

import numkong
import numpy as np

from ckptool.kernels.casting import copy_as_floats
from ckptool.kernels.moments import is_exact_in_float32
from ckptool.tensors.dtypes import Array, array_dtype

_MIN_NUMBERED_VALUES = 32 * 1024
_MAX_NUMBERED_BINS = 64
"""With fewer values or more bins, sorting is faster."""
_BYTES_PER_STEP = 1024 * 1024
"""Only this much is converted at a time, so that it stays in the processor's cache."""
_ROW_VALUES = 4096
_NO_BIN = 255


def compute_bin_edges(low: float, high: float, bins: int) -> list[float]:
    """Return the edges of `bins` equal bins from `low` to `high`.

    There are fewer bins where the range holds too few distinct floats, and one bin if `low` equals `high`.
    """
    low = float(low)
    high = float(high)
    # Near the ends of float64's range, `high - low` would overflow unless both are scaled down first.
    scale = 0.25 if max(abs(low), abs(high)) > 1e300 else 1.0
    inner_edges = (np.linspace(low * scale, high * scale, bins + 1)[1:-1] / scale).tolist()
    distinct_edges = {edge for edge in inner_edges if low < edge < high}
    return [low, *sorted(distinct_edges), high]


def count_in_bins(values: Array, edges: list[float]) -> list[int]:
    """Count the finite values in each bin. The outer edges must enclose them all.

    A bin includes its lower edge, and the last one its upper edge too.
    """
    flat = values.ravel("K")
    if flat.size >= _MIN_NUMBERED_VALUES and len(edges) <= _MAX_NUMBERED_BINS + 1 and is_exact_in_float32(flat):
        with suppress(FloatingPointError), np.errstate(all="ignore", invalid="raise"):
            return _count_by_numbering(flat, edges)
    with np.errstate(all="ignore"):
        return _count_by_sorting(flat, edges)


def merge_counts(earlier: list[int] | None, counts: list[int]) -> list[int]:
    """Add a block's counts to those of the earlier blocks, if there were any."""
    if not earlier:
        return counts
    return [a + b for a, b in zip(earlier, counts, strict=True)]


def _count_by_sorting(values: Array, edges: list[float]) -> list[int]:
    ordered = copy_as_floats(values, np.float32 if is_exact_in_float32(values) else np.float64)
    ordered.sort()
    below = ordered.searchsorted(np.array([*edges[:-1], math.nextafter(edges[-1], math.inf)]))
    counts: list[int] = (below[1:] - below[:-1]).tolist()
    return counts


def _count_by_numbering(values: Array, edges: list[float]) -> list[int]:
    """Compute the number of each value's bin, and count the numbers. NumPy calls it invalid if one is not finite.

    Rounding may give a wrong number to a value beside an edge. Since the numbers rise with the values, the two
    neighbours of an edge show whether it does. If so, the values are compared with that edge instead.
    """
    bins = len(edges) - 1
    is_narrow = values.itemsize == 1 or values.dtype.name in ("bfloat16", "float16")
    wide = np.float32 if is_narrow else np.float64
    low = wide(edges[0])
    # A little more keeps a value that is exactly on an edge from being rounded into the bin below.
    bins_per_unit = bins / wide(edges[-1] - edges[0]) * (1 + 2 * np.finfo(wide).eps)

    def number_in_place(floats: Array) -> Array:
        floats -= low
        floats *= bins_per_unit
        return floats

    before, after = _find_neighbours(np.array(edges[1:-1]), values)
    inner = np.arange(1, bins)
    is_sound = (number_in_place(before.astype(wide)) < inner) & (number_in_place(after.astype(wide)) >= inner)
    unsound = np.flatnonzero(~is_sound)
    compared_edges = after[unsound].astype(wide)
    compared_counts = np.zeros(len(unsound), np.int64)

    numbers = np.empty(values.size + -values.size % _ROW_VALUES, np.uint8)
    numbers[values.size :] = _NO_BIN
    step_size = _BYTES_PER_STEP // low.itemsize
    for start in range(0, values.size, step_size):
        floats = copy_as_floats(values[start : start + step_size], wide)
        compared_counts += np.array([np.count_nonzero(floats < edge) for edge in compared_edges], np.int64)
        numbers[start : start + floats.size] = number_in_place(floats)

    below = _count_each(numbers, bins - 1).cumsum()
    below[unsound] = compared_counts
    counts: list[int] = np.diff(below, prepend=0, append=values.size).tolist()
    return counts


def _find_neighbours(edges: Array, values: Array) -> tuple[Array, Array]:
    """Return the last float below each edge and the first that is not, in the narrowest dtype that holds `values`."""
    name = "bfloat16" if values.itemsize == 1 else values.dtype.name if "float" in values.dtype.name else "float32"
    nearest = edges.astype(array_dtype(name))
    infinity = np.array(np.inf, nearest.dtype)
    after = np.where(nearest.astype(np.float64) < edges, np.nextafter(nearest, infinity), nearest)
    return np.nextafter(after, -infinity), after


def _count_each(numbers: Array, stop: int) -> Array:
    """Return how often each number below `stop` occurs among whole rows of bytes, in a fifth of `bincount`'s time."""
    if not stop:
        return np.zeros(0, np.int64)
    constant_rows = np.repeat(np.arange(stop, dtype=np.uint8)[:, None], _ROW_VALUES, axis=1)
    unequal = numkong.cdist(numbers.reshape(-1, _ROW_VALUES), constant_rows, metric="hamming", dtype="uint8")
    counts: Array = numbers.size - np.asarray(unequal).reshape(-1, stop).sum(axis=0).astype(np.int64)
    return counts
