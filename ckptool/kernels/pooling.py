"""Finds what stands out in a selection of any size, for a person to look at.

`CellGrid` pools the values into a small grid, without losing an extreme value or a NaN. `find_candidate` finds where
the first NaN, the largest value or the smallest lies in one block of real numbers.
"""

from __future__ import annotations

from itertools import pairwise
from math import prod
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ckptool.tensors.dtypes import Array, widen_to_numpy
from ckptool.tensors.selection import Region, Selection, region_shape
from ckptool.tensors.tiling import divide_rounding_up

# A cell keeps four figures, each in a layer of the grid. All are maxima, so that one operation merges them:
# of the finite values, of their negatives, of 1 for each NaN, and of 1 for each infinity.
_HIGHEST, _NEGATED_LOWEST, _HAS_NAN, _HAS_INF = range(4)
_LAYERS = 4

Goal: TypeAlias = Literal["nan", "largest", "smallest"]
"""Where there is no NaN, an infinity meets that goal. The largest and the smallest are among the finite values."""


class PooledBlock(NamedTuple):
    """The cells that one block touches, and the block's maxima in them."""

    cell_rows: Array
    cell_columns: Array
    maxima: Array
    """The axes are layer, cell row and cell column."""


class Candidate(NamedTuple):
    """The value of a block that best meets a goal."""

    position: int
    """Its position among the block's values, in C order."""
    rank: float
    """Of two blocks' candidates, the one with the higher rank is the better."""
    is_unbeatable: bool = False


class CellGrid:
    """A selection as a matrix, pooled into at most `max_cells` rows and columns of cells.

    The last axis that is longer than 1 gives the matrix's columns, and the axes before it together give its rows.
    """

    def __init__(self, selection: Selection, max_cells: tuple[int, int]) -> None:
        self._selection = selection
        sizes = region_shape(selection.region)
        long_axes = [axis for axis, size in enumerate(sizes) if size > 1]
        self._column_axis = long_axes[-1] if long_axes else len(sizes)
        rows = prod(sizes[: self._column_axis])
        columns = prod(sizes[self._column_axis :])
        cell_height = divide_rounding_up(rows, max_cells[0])
        cell_width = divide_rounding_up(columns, max_cells[1])
        self.matrix_shape = (rows, columns)
        self.cell_shape = (cell_height, cell_width)
        grid_shape = (divide_rounding_up(rows, cell_height), divide_rounding_up(columns, cell_width))
        self._maxima = np.full((_LAYERS, *grid_shape), -np.inf)

    def pool_block(self, values: Array, region: Region) -> PooledBlock:
        """Pool the values of one region of the tensor. This leaves the grid unchanged, so any thread may call it."""
        values = widen_to_numpy(values)
        row_numbers = np.zeros(1, np.int64)
        column_numbers = np.zeros(1, np.int64)
        for axis, (in_block, selected) in enumerate(zip(region, self._selection.region, strict=True)):
            first = selected.index(in_block[0])
            last = selected.index(in_block[-1])
            if first > last:  # A block in storage order may run against the selection.
                values = np.flip(values, axis)
            positions = np.arange(min(first, last), max(first, last) + 1)
            if axis < self._column_axis:
                row_numbers = (row_numbers[:, None] * len(selected) + positions).reshape(-1)
            elif axis == self._column_axis:
                column_numbers = positions
        matrix = values.reshape(len(row_numbers), len(column_numbers))
        if matrix.dtype in (np.float16, np.bool_):
            matrix = matrix.astype(np.float32)

        cell_rows, row_starts = _group_into_cells(row_numbers, self.cell_shape[0])
        cell_columns, column_starts = _group_into_cells(column_numbers, self.cell_shape[1])
        row_bounds = pairwise([*row_starts, len(matrix)])
        maxima = [_pool_row_of_cells(matrix[start:stop], column_starts) for start, stop in row_bounds]
        return PooledBlock(cell_rows, cell_columns, np.stack(maxima, axis=1))

    def merge_block(self, block: PooledBlock) -> None:
        """Add what `pool_block` returned to the grid."""
        cells = (slice(None), block.cell_rows[:, None], block.cell_columns)
        self._maxima[cells] = np.maximum(self._maxima[cells], block.maxima)

    def pick_farthest_values(self, mean: float) -> Array:
        """Return each cell's finite value that lies farthest from `mean`, or NaN where a cell has none."""
        highest = self._maxima[_HIGHEST]
        lowest = -self._maxima[_NEGATED_LOWEST]
        midpoints = highest / 2 + np.nan_to_num(lowest) / 2
        farthest = np.where(midpoints >= mean, highest, lowest)
        return np.where(np.isfinite(highest), farthest, np.nan)

    @property
    def nan_cells(self) -> Array:
        """The mask of the cells that hold a NaN."""
        mask: Array = self._maxima[_HAS_NAN] > 0
        return mask

    @property
    def inf_cells(self) -> Array:
        """The mask of the cells that hold an infinity."""
        mask: Array = self._maxima[_HAS_INF] > 0
        return mask


def find_candidate(values: Array, goal: Goal) -> Candidate | None:
    """Return the first value that best meets `goal`, or None if none does."""
    flat = widen_to_numpy(values).reshape(-1)
    is_finite = np.isfinite(flat)
    if goal == "nan":
        if is_finite.all():
            return None
        is_nan = np.isnan(flat)
        if is_nan.any():
            return Candidate(int(is_nan.argmax()), rank=1, is_unbeatable=True)
        return Candidate(int(is_finite.argmin()), rank=0)
    if not is_finite.any():
        return None
    if not is_finite.all():
        flat = np.where(is_finite, flat, -np.inf if goal == "largest" else np.inf)
    if goal == "largest":
        position = int(flat.argmax())
        return Candidate(position, rank=flat[position].item())
    position = int(flat.argmin())
    return Candidate(position, rank=-flat[position].item())


def _group_into_cells(positions: Array, cell_size: int) -> tuple[Array, Array]:
    """Return the cells that ascending `positions` fall in, and the index in `positions` where each cell begins."""
    cells = np.arange(positions[0] // cell_size, positions[-1] // cell_size + 1)
    starts = positions.searchsorted(cells * cell_size)
    is_occupied = np.diff(starts, append=len(positions)) > 0
    return cells[is_occupied], starts[is_occupied]


def _pool_row_of_cells(rows: Array, column_starts: Array) -> Array:
    """Return the four layers of maxima for rows of the matrix that all fall in one row of cells."""

    def reduce_cells(reduction: np.ufunc, values: Array) -> Array:
        by_column = reduction.reduce(values) if len(values) > 1 else values[0]
        by_cell: Array = reduction.reduceat(by_column, column_starts)
        return by_cell.astype(np.float64)

    maxima = np.zeros((_LAYERS, len(column_starts)))
    with np.errstate(invalid="ignore"):
        maxima[_HIGHEST] = reduce_cells(np.maximum, rows)
        maxima[_NEGATED_LOWEST] = -reduce_cells(np.minimum, rows)
        if not np.isfinite(maxima).all():
            is_finite = np.isfinite(rows)
            maxima[_HIGHEST] = reduce_cells(np.maximum, np.where(is_finite, rows, -np.inf))
            maxima[_NEGATED_LOWEST] = reduce_cells(np.maximum, np.where(is_finite, -rows, -np.inf))
            maxima[_HAS_NAN] = reduce_cells(np.maximum, np.isnan(rows))
            maxima[_HAS_INF] = reduce_cells(np.maximum, np.isinf(rows))
    return maxima
