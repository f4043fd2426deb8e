"""Measures how near the rows of two matrices are, and finds those that may be near without trying every combination.

A row's hash says on which side of some planes it lies, so rounding seldom changes it. With several hashes, it is
unlikely that two near rows differ in all of them. This is locality-sensitive hashing.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from ckptool.tensors.dtypes import Array

_TINY = 1e-300
"""What is added to a divisor that may be zero."""
_MIN_SPREAD = 0.02
"""A row that is nearly constant is treated as if it varied by this share of its norm."""

_HASHES = 5
_BITS_PER_HASH = 24
_OFFSETS = np.arange(-2, 2)
"""Where many rows share a hash, only so many on either side in sorted order count as neighbours."""
_ROWS_FOR_MEDIAN = 256


def correlate_rows(a: Array, b: Array) -> Array:
    """Return the correlation of each row of `a` with each row of `b`. That of a constant row is 0."""
    correlations: Array = standardize(a) @ standardize(b).T
    return correlations


def correlate_row_by_row(a: Array, b: Array) -> Array:
    """Return the correlation of each row of `a` with the same row of `b`."""
    correlations: Array = np.einsum("ij,ij->i", standardize(a), standardize(b))
    return correlations


def measure_row_distances(a: Array, b: Array) -> Array:
    """Return the distance of each row of `a` from each row of `b`, in units of how much that row of `a` varies."""
    squares_a = np.einsum("ij,ij->i", a, a)[:, np.newaxis]
    squares_b = np.einsum("ij,ij->i", b, b)
    return _divide_by_spread(np.maximum(0, squares_a + squares_b - 2 * (a @ b.T)), a)


def measure_distances_row_by_row(a: Array, b: Array) -> Array:
    """Return the distance of each row of `a` from the same row of `b`, in the same units."""
    gaps = a - b
    return _divide_by_spread(np.einsum("ij,ij->i", gaps, gaps)[:, np.newaxis], a)[:, 0]


def _divide_by_spread(squared_distances: Array, a: Array) -> Array:
    squares = np.einsum("ij,ij->i", a, a)
    squared_spreads = np.maximum(squares - a.sum(axis=1) ** 2 / a.shape[1], squares * _MIN_SPREAD**2)
    with np.errstate(over="ignore"):
        distances: Array = np.sqrt(squared_distances / (squared_spreads[:, np.newaxis] + _TINY))
    return distances


def standardize(rows: Array) -> Array:
    """Return the rows with a mean of 0 and a norm of 1. A constant one becomes zeros."""
    centered = rows - rows.sum(axis=1, keepdims=True) / rows.shape[1]
    standardized: Array = centered / np.sqrt(np.einsum("ij,ij->i", centered, centered) + _TINY)[:, np.newaxis]
    return standardized


def project(rows: Array) -> Array:
    """Return how far each row reaches in some fixed directions, which is all that `find_neighbours` needs of it."""
    with np.errstate(over="ignore", invalid="ignore"):
        projected: Array = rows.astype(np.float32) @ _make_directions(rows.shape[1])
    return projected


def find_neighbours(projected_a: Array, projected_b: Array) -> list[tuple[int, int]]:
    """Return the numbers of the rows of A and of B that share a hash. Each row of A is in a few pairs at most."""
    found = []
    with np.errstate(over="ignore", invalid="ignore"):
        # Planes through the middle of the rows split them even if they have most of their values in common.
        larger = max(projected_a, projected_b, key=len)
        middle = np.median(larger[:: len(larger) // _ROWS_FOR_MEDIAN + 1], axis=0)
        for keys_a, keys_b in zip(_make_keys(projected_a, middle), _make_keys(projected_b, middle), strict=True):
            order = keys_b.argsort(kind="stable")
            sorted_b = keys_b[order]
            places = (sorted_b.searchsorted(keys_a)[:, np.newaxis] + _OFFSETS).clip(0, len(order) - 1)
            rows_a, columns = np.nonzero(sorted_b.real[places] == keys_a.real[:, np.newaxis])
            found.append(rows_a * len(order) + order[places[rows_a, columns]])
    rows_a, rows_b = np.divmod(np.unique(np.concatenate(found)), len(projected_b))
    return list(zip(rows_a.tolist(), rows_b.tolist(), strict=True))


def _make_keys(projected: Array, middle: Array) -> Array:
    """Return for each hash a complex number for each row, which sorts by the hash and then along one direction."""
    sides = np.packbits(projected > middle, axis=1).reshape(len(projected), _HASHES, -1)
    hashes = sides @ 256 ** np.arange(sides.shape[2])
    keys: Array = hashes + 1j * np.nan_to_num(projected[:, ::_BITS_PER_HASH])
    return keys.T


@lru_cache(maxsize=16)
def _make_directions(length: int) -> Array:
    """Return directions that are as good as random, and the same in every run."""
    numbers = np.arange(1.0, 1 + length * _HASHES * _BITS_PER_HASH)
    return np.sin(numbers**2).astype(np.float32).reshape(length, -1)
