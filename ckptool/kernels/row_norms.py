"""Measures the rows of a tensor, which are its parts along the first axis, and keeps only those that stand out.

The values come in C order, so each block holds either whole rows or a part of one row.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ckptool.kernels.moments import multiply_rows
from ckptool.tensors.dtypes import Array, widen_to_numpy

RANKED_ROWS = 5
_EQUAL_NORM_TOLERANCE = 1e-4
"""Rows that were set to the mean of the others, with a little noise, have norms that agree this closely."""
_VALUES_PER_STEP = 128 * 1024
"""Only this many values are converted at a time."""
_ROWS_PER_STEP = 16 * 1024
_MAX_SORTED_ROWS = 256
_ROUGH_DTYPES = ("float32", "float16", "bfloat16")
_ROUGH_TOLERANCE = 1e-3
"""A norm that is summed in float32 is well within this share of the true one, if it lies in `_ROUGH_RANGE`."""
_ROUGH_RANGE = (1e-12, 1e18)

RowRange: TypeAlias = tuple[int, int]
"""A half-open range of rows."""
RankedRow: TypeAlias = tuple[int, float]
"""A row's index and its L2 norm."""


class RowPart(Struct, frozen=True, gc=False):
    """The norm of some of the values of one row. States save its fields by name."""

    row: int
    count: int
    finite: int
    l2: float


class EqualRun(Struct, frozen=True, gc=False):
    """Neighbouring rows, each with nearly the norm of the one before. States save its fields by name."""

    start: int
    stop: int
    first_l2: float
    last_l2: float


class RowNorms(Struct, frozen=True, gc=False):
    """What stands out among some consecutive rows. States save its fields by name.

    A row is *ranked* if it has a finite value and is not all zeros. Its norm covers its finite values.
    """

    zero: tuple[RowRange, ...] = ()
    nonfinite: tuple[RowRange, ...] = ()
    smallest: tuple[RankedRow, ...] = ()
    largest: tuple[RankedRow, ...] = ()
    last_run: EqualRun | None = None
    """The run that ends with the last ranked row."""
    unfinished: RowPart | None = None
    """The part of a row that follows the whole ones."""


def measure_rows(values: Array, offset: int, row_size: int) -> RowNorms:
    """Return the norms of a block that starts `offset` values into a selection whose rows have `row_size` values."""
    with np.errstate(all="ignore"):
        steps = _iter_norms_of_steps(values.reshape(-1), offset, row_size)
        return reduce(partial(merge_row_norms, row_size=row_size), steps, next(steps, RowNorms()))


def merge_row_norms(a: RowNorms, b: RowNorms, row_size: int) -> RowNorms:
    """Return the norms of two blocks together. `b` follows `a`."""
    if part := b.unfinished:
        if earlier := a.unfinished:
            l2 = math.hypot(earlier.l2, part.l2)
            part = RowPart(part.row, earlier.count + part.count, earlier.finite + part.finite, l2)
        if part.count < row_size:
            return replace(a, unfinished=part)
        b = _pick_notable_rows(np.array([part.l2]), np.array([part.finite]), part.row, row_size)
    return RowNorms(
        zero=_join_ranges(a.zero, b.zero),
        nonfinite=_join_ranges(a.nonfinite, b.nonfinite),
        smallest=rank_smallest(a.smallest + b.smallest),
        largest=rank_largest(a.largest + b.largest),
        last_run=_join_runs(a.last_run, b.last_run),
    )


def rank_smallest(rows: tuple[RankedRow, ...]) -> tuple[RankedRow, ...]:
    """Return the few rows with the smallest norms. Of equal ones, the earlier comes first."""
    return tuple(sorted(rows, key=lambda row: (row[1], row[0]))[:RANKED_ROWS])


def rank_largest(rows: tuple[RankedRow, ...]) -> tuple[RankedRow, ...]:
    """Return the few rows with the largest norms. Of equal ones, the earlier comes first."""
    return tuple(sorted(rows, key=lambda row: (-row[1], row[0]))[:RANKED_ROWS])


def _iter_norms_of_steps(values: Array, offset: int, row_size: int) -> Iterator[RowNorms]:
    """Cut a flat block into steps, each of whole rows or of a part of one, and yield the norms of each."""
    start = 0
    while start < values.size:
        row, start_in_row = divmod(offset + start, row_size)
        max_count = min(_VALUES_PER_STEP, values.size - start)
        if start_in_row == 0 and row_size <= max_count:
            count = min((values.size - start) // row_size, _ROWS_PER_STEP) * row_size
            l2, finite = _compute_norms(values[start : start + count].reshape(-1, row_size))
            yield _pick_notable_rows(l2, finite, row, row_size)
        else:
            count = min(max_count, row_size - start_in_row)
            l2, finite = _compute_norms(values[start : start + count].reshape(1, count))
            yield RowNorms(unfinished=RowPart(row, count, int(finite[0]), float(l2[0])))
        start += count


def _compute_norms(matrix: Array) -> tuple[Array, Array]:
    """Return for each row the L2 norm of its finite values, and how many those are.

    Floats are first summed in float32, which is several times faster. Only rows that may be reported are done again.
    """
    l2 = np.zeros(len(matrix))
    finite = np.full(len(matrix), matrix.shape[1])
    is_ordinary = np.zeros(len(matrix), bool)
    has_unranked_rows = len(matrix) > 2 * RANKED_ROWS
    if has_unranked_rows and matrix.dtype.name in _ROUGH_DTYPES and matrix.flags.aligned and matrix.flags.c_contiguous:
        l2 = np.sqrt(multiply_rows(matrix, matrix), dtype=np.float64)
        ranked = np.sort(l2[(l2 > _ROUGH_RANGE[0]) & (l2 < _ROUGH_RANGE[1])])
        if len(ranked) > RANKED_ROWS:
            low, high = ranked[RANKED_ROWS - 1], ranked[-RANKED_ROWS]
            is_ordinary = (l2 > low * (1 + _ROUGH_TOLERANCE)) & (l2 < high * (1 - _ROUGH_TOLERANCE))
    notable = np.flatnonzero(~is_ordinary)
    height = _VALUES_PER_STEP // matrix.shape[1]
    for start in range(0, len(notable), height):
        rows = notable[start : start + height]
        l2[rows], finite[rows] = _compute_exact_norms(matrix[rows])
    return l2, finite


def _compute_exact_norms(matrix: Array) -> tuple[Array, Array]:
    """Do so in float64, where the square of a narrower number neither vanishes nor overflows."""
    if matrix.itemsize <= 4:
        squares = widen_to_numpy(matrix).astype(np.float64)
        norms = np.sqrt(np.square(squares, out=squares).sum(axis=1))
        if np.isfinite(norms).all():
            return norms, np.full(len(matrix), matrix.shape[1])
    wide = widen_to_numpy(matrix).astype(np.complex128 if matrix.dtype.kind == "c" else np.float64)
    is_finite = np.isfinite(wide)
    parts = np.where(is_finite, wide, 0).view(np.float64)
    # Each row is scaled by a power of two, which is exact, to bring its largest value near 1.
    _, exponents = np.frexp(np.abs(parts).max(axis=1))
    scaled = np.ldexp(parts, -exponents[:, None])
    return np.ldexp(np.sqrt(np.square(scaled).sum(axis=1)), exponents), is_finite.sum(axis=1)


def _pick_notable_rows(l2: Array, finite: Array, first_row: int, row_size: int) -> RowNorms:
    """Return what stands out among whole rows, given the norm of each and how many of its values are finite."""
    is_zero = (l2 == 0) & (finite == row_size)
    positions = np.flatnonzero(~is_zero & (finite > 0))
    indices = positions + first_row
    ranked_l2 = l2[positions]

    def pick(chosen: Array) -> tuple[RankedRow, ...]:
        return tuple(zip(indices[chosen].tolist(), ranked_l2[chosen].tolist(), strict=True))

    return RowNorms(
        zero=find_ranges(is_zero, first_row),
        nonfinite=find_ranges(finite < row_size, first_row),
        smallest=pick(_find_lowest(ranked_l2)),
        largest=pick(_find_lowest(-ranked_l2)),
        last_run=_find_last_run(indices, ranked_l2),
    )


def _find_lowest(keys: Array) -> Array:
    """Return the positions of the few lowest keys in order, without sorting all of them."""
    if len(keys) <= _MAX_SORTED_ROWS:
        return keys.argsort(kind="stable")[:RANKED_ROWS]
    candidates = np.flatnonzero(keys <= np.partition(keys, RANKED_ROWS - 1)[RANKED_ROWS - 1])
    return candidates[keys[candidates].argsort(kind="stable")[:RANKED_ROWS]]


def find_ranges(is_member: Array, first_row: int) -> tuple[RowRange, ...]:
    """Return the ranges of the rows that are members, of which the first has the number `first_row`."""
    if not is_member.any():
        return ()
    edges = (np.flatnonzero(np.diff(is_member, prepend=False, append=False)) + first_row).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def _join_ranges(a: tuple[RowRange, ...], b: tuple[RowRange, ...]) -> tuple[RowRange, ...]:
    if a and b and a[-1][1] == b[0][0]:
        return (*a[:-1], (a[-1][0], b[0][1]), *b[1:])
    return a + b


def _find_last_run(indices: Array, l2: Array) -> EqualRun | None:
    if not len(indices):
        return None
    breaks = np.flatnonzero((indices[1:] - indices[:-1] != 1) | ~_is_nearly_equal(l2[:-1], l2[1:]))
    first = breaks[-1] + 1 if len(breaks) else 0
    return EqualRun(int(indices[first]), int(indices[-1]) + 1, float(l2[first]), float(l2[-1]))


def _join_runs(a: EqualRun | None, b: EqualRun | None) -> EqualRun | None:
    if a and b and a.stop == b.start and _is_nearly_equal(a.last_l2, b.first_l2):
        return EqualRun(a.start, b.stop, a.first_l2, b.last_l2)
    return b or a


def _is_nearly_equal(earlier_l2: Any, later_l2: Any) -> Any:
    """Compare two norms, or two arrays of them."""
    return abs(later_l2 - earlier_l2) < _EQUAL_NORM_TOLERANCE * earlier_l2
