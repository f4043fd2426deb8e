"""Finds the rows of a token table that never got a gradient of their own.

All such rows get the same updates, so they end as one vector plus the noise that they began with. They are a *cluster*:
rows close to one centre, with no order among them. Lengths are measured in *spreads*, the median distance of the
table's rows from their middle. docs/tokens.md gives the whole rule.

The matrices here are float32, with a row for each token. A row that is zero or not finite takes no part.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ckptool.kernels.casting import copy_as_float32
from ckptool.kernels.moments import multiply_rows
from ckptool.kernels.row_norms import RowRange, find_ranges
from ckptool.tensors.dtypes import Array

SKETCH_COLUMNS = 32
"""So many of a table's columns tell well enough where to look for clusters."""
_ROWS_PER_STEP = 2048
"""So many rows of those columns stay in the processor's cache."""
_VALUES_PER_STEP = 128 * 1024
"""So many values of whole rows do."""
_MAX_TRIES = 24
_MAX_GROUPS = 6
_MAX_GROUP_ROWS = 64
_MIN_REACH = 0.1
"""A row this near to a cluster's centre has hardly moved, however tight the cluster is."""
_MAX_REACH = 0.5
_SAME_VECTOR = 0.02
_SAME_DIRECTION = 0.98
"""The least cosine, seen from the table's middle, between a cluster and a longer or shorter row of it."""
_DEVIATIONS = 4
"""A random row stays within so many standard deviations of what is expected of it."""
_MAX_NORMAL_VALUE = 6
"""None of a random row's values lies more standard deviations from zero."""


class Scale(NamedTuple):
    """Where a table's rows lie."""

    middle: Array
    spread: float
    """0 if most rows hardly differ from the one before, so that being close together means nothing."""


class Cluster(NamedTuple):
    """The rows within `reach` of `centre`."""

    centre: Array
    reach: float


class Draws(Struct, frozen=True, gc=False):
    """The rows that may have been drawn by one initializer."""

    rows: list[RowRange]
    near_misses: int
    """How many rows almost pass too. Where trained rows do, those that pass prove nothing."""


class Matches(Struct, frozen=True, gc=False):
    """The suspects among some consecutive rows."""

    clustered: list[RowRange]
    draws: list[Draws]
    """One for each initializer."""


def is_usable(rows: Array) -> Array:
    """Return for each row whether it is finite and not zero."""
    squares = _sum_squares(rows)
    usable: Array = np.isfinite(squares) & (squares > 0)
    return usable


def measure_scale(sample: Array) -> Scale:
    """Return the scale of the table from which these usable rows were taken."""
    middle = np.median(sample, axis=0)
    distances = _measure_distances(sample, middle)
    low, spread, high = np.quantile(distances, [0.25, 0.5, 0.75]).tolist()
    if np.median(_measure_distances(sample[1:], sample[:-1])) < _MIN_REACH * spread:
        return Scale(middle, 0.0)
    # Where most rows are one cluster, their distances agree as those of noise do. The others then give the spread.
    others = sample[distances > 4 * spread]
    if len(others) >= max(8, len(sample) / 100) and high <= low * (1 + 2 / math.sqrt(sample.shape[1])):
        spread = max(spread, float(np.median(_measure_distances(others, others.mean(axis=0)))))
    return Scale(middle, spread)


def propose_groups(sketch: Array) -> list[list[int]]:
    """Return a few groups of rows that lie close together in these columns. Each begins with the row that led to it."""
    positions = np.flatnonzero(is_usable(sketch))
    if len(positions) < 2:
        return []
    sketch = sketch[positions]
    middle, spread = measure_scale(sketch[:: max(1, len(sketch) // 1024)])
    # A row near zero has the other rows near zero for neighbours.
    gaps = np.sqrt(2 * _sum_squares(sketch))
    sketch -= middle
    # Untrained tokens mostly have neighbouring numbers. Those that do not are brought together by sorting by signs.
    codes = np.packbits(sketch > 0, axis=1)
    orders = [np.lexsort(codes[:, start : start + 2].T) for start in range(0, codes.shape[1], 2)]
    for order in (np.arange(len(sketch)), *orders):
        for start in range(0, len(order), _ROWS_PER_STEP):
            rows = order[start : start + _ROWS_PER_STEP + 1]
            steps = np.sqrt(_sum_squares(np.diff(sketch.take(rows, axis=0), axis=0)))
            gaps[rows[1:]] = np.minimum(gaps[rows[1:]], steps)

    squares = _sum_squares(sketch)
    groups: list[list[int]] = []
    for _ in range(_MAX_TRIES):
        seed = int(gaps.argmin())
        gap = float(gaps[seed])
        if gap > _MAX_REACH * spread or len(groups) == _MAX_GROUPS:
            break
        distances = squares - 2 * (sketch @ sketch[seed]) + squares[seed]
        distances[seed] = -np.inf
        # The smallest of many gaps is well under the usual one.
        near = np.flatnonzero(distances <= max(2 * gap, _MIN_REACH * spread) ** 2)
        gaps[near] = np.inf
        if len(near) >= _count_needed_rows(gap / math.sqrt(2) / spread if gap else 0):
            groups.append(positions[near[np.argsort(distances[near], kind="stable")[:_MAX_GROUP_ROWS]]].tolist())
    return groups


def find_cluster(rows: Array, spread: float) -> Cluster | None:
    """Return the cluster that the first of these usable rows makes with its nearest, if there is one."""
    rows = rows[np.argsort(_measure_distances(rows, rows[0]), kind="stable")]
    offsets = (rows - rows[0]).astype(np.float64) / spread
    products = offsets @ offsets.T
    squares = products.diagonal()
    apart = np.sqrt(np.maximum(squares[:, None] + squares - 2 * products, 0))
    np.fill_diagonal(apart, np.inf)
    for count in range(len(rows), 1, -1):
        means = products[:, :count].mean(axis=1)
        # The centre has a share of each row's own noise, which makes the row seem nearer.
        radii = np.sqrt(np.maximum(squares - 2 * means + means[:count].mean(), 0) * count / (count - 1))
        if count < _count_needed_rows(radii[:count].max()):
            continue
        reach = float(np.median(radii[:count])) * (1.15 + _DEVIATIONS / math.sqrt(2 * rows.shape[1]))
        reach = min(max(reach, _MIN_REACH), _MAX_REACH)
        # Noise leaves a row nearer to the centre than to any other row. Digits and timestamps have close neighbours.
        members = radii <= reach
        radius = np.median(radii[members])
        if radius <= max(_MIN_REACH / 2, np.median(apart[members].min(axis=1))):
            return Cluster(rows[:count].mean(axis=0), reach * spread)
    return None


def stands_out(cluster: Cluster, sample: Array, scale: Scale) -> bool:
    """Return whether a cluster is more than the table's shortest rows, which lie around its middle and thin out."""
    if np.linalg.norm(cluster.centre - scale.middle) > cluster.reach:
        return True
    distances = _measure_distances(sample, cluster.centre) / cluster.reach
    is_tight = cluster.reach <= _MIN_REACH * scale.spread
    inside = np.count_nonzero(distances <= 1)
    return is_tight or bool(np.count_nonzero(distances <= 1.5) - inside <= inside / 4)


def _count_needed_rows(radius: float) -> float:
    """Return how many rows make a cluster of that radius. Trained kin, such as weekdays, are close too, but few."""
    return 1.9 + 300 * radius**2


def find_cluster_at_mean(row: Array, mean_sketch: Array, spread: float) -> Cluster | None:
    """Return a cluster around a row if it is the table's mean, as a token is that has just been added."""
    columns = len(mean_sketch)
    distance = np.linalg.norm(row[:columns] - mean_sketch) * math.sqrt(len(row) / columns)
    return Cluster(row, _MIN_REACH * spread) if distance <= _SAME_VECTOR * spread else None


def match_rows(
    rows: Array, first_row: int, scale: Scale, clusters: Sequence[Cluster], initial_stds: Sequence[float]
) -> Matches:
    """Return the rows that are in a cluster or next to zero, and the others that look as an initializer drew them.

    `rows` may be floats of 16 bits too, which take less time to multiply than to convert.
    """
    squares = multiply_rows(rows, rows)
    is_clustered = squares <= (_SAME_VECTOR * scale.spread) ** 2

    def square_distances(centre: Array) -> Array:
        point = centre[None].astype(rows.dtype)
        distances: Array = squares - 2 * multiply_rows(rows, point) + multiply_rows(point, point)
        return distances

    to_middle = square_distances(scale.middle) if clusters else squares
    for centre, reach in clusters:
        to_centre = square_distances(centre)
        is_clustered |= to_centre <= reach * reach
        if (length := np.linalg.norm(centre - scale.middle)) > reach:
            cosines = (to_middle + length**2 - to_centre) / (2 * length * np.sqrt(to_middle))
            is_clustered |= cosines >= _SAME_DIRECTION

    # Normal noise has a known norm, no share in what the other rows have in common, and no values that stand out.
    width = rows.shape[1]
    norms = np.sqrt(squares)
    draws = []
    for std in initial_stds:
        deviations = np.abs(norms / (std * math.sqrt(width)) - 1) * math.sqrt(2 * width)
        near = np.flatnonzero((deviations <= 2 * _DEVIATIONS) & ~is_clustered)
        if not len(near):
            draws.append(Draws([], 0))
            continue
        products, largest = _score_rows(rows, near, std, scale.middle)
        shared = np.abs(products) / (np.linalg.norm(scale.middle) or 1)
        worst = np.maximum(deviations[near], shared)
        is_drawn = np.zeros(len(rows), bool)
        is_drawn[near] = (worst <= _DEVIATIONS) & (largest <= _MAX_NORMAL_VALUE)
        near_misses = int(np.count_nonzero(worst <= 2 * _DEVIATIONS) - np.count_nonzero(is_drawn))
        draws.append(Draws(list(find_ranges(is_drawn, first_row)), near_misses))
    return Matches(list(find_ranges(is_clustered, first_row)), draws)


def _score_rows(rows: Array, chosen: Array, std: float, middle: Array) -> tuple[Array, Array]:
    """Return each chosen row's dot product with `middle`, and its largest magnitude, both in units of `std`."""
    products, largest = np.empty((2, len(chosen)), np.float32)
    height = max(1, _VALUES_PER_STEP // rows.shape[1])
    for start in range(0, len(chosen), height):
        step = slice(start, start + height)
        scores = copy_as_float32(rows[chosen[step]])
        products[step] = np.vecdot(scores, middle)
        largest[step] = np.abs(scores, out=scores).max(axis=1)
    return products / std, largest / std


def _measure_distances(rows: Array, point: Array) -> Array:
    distances: Array = np.sqrt(_sum_squares(rows - point))
    return distances


def _sum_squares(rows: Array) -> Array:
    squares: Array = np.einsum("ij,ij->i", rows, rows)
    return squares
