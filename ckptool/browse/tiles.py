"""Reads the values that the grid has in view, in small tiles and in the background, and keeps those last seen."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from ckptool.browse.background import Background, Task
from ckptool.errors import CkptoolError, UnsupportedError
from ckptool.pipeline.memory_cache import MemoryCache
from ckptool.pipeline.record_reader import RecordReader
from ckptool.pipeline.records import WorkUnit
from ckptool.reader.blocks import Readable
from ckptool.reader.tensor import Tensor
from ckptool.render.messages import describe_error
from ckptool.storage.caching import ByteCache
from ckptool.tensors.dtypes import Array, widen_to_numpy
from ckptool.tensors.selection import Region, Selection, Shape, region_shape, select_all, unravel
from ckptool.tensors.tiling import iter_flat_parts

_TILE_ROWS = 32
_TILE_COLUMNS = 32
_MAX_CACHED_BYTES = 16 * 1024 * 1024
_RECORD_OVERHEAD_BYTES = 1024


class Matrix:
    """A tensor as a grid: the last axis gives the columns, and the others together the rows. A vector is one column."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.has_column_axis = len(shape) > 1
        self.row_shape = shape[:-1] if self.has_column_axis else shape
        self.rows = prod(self.row_shape)
        self.columns = shape[-1] if self.has_column_axis else 1

    def to_index(self, row: int, column: int) -> Shape:
        """Return the index in the tensor of a cell."""
        return unravel(row * self.columns + column, self.shape)

    def to_cell(self, index: Shape) -> tuple[int, int]:
        """Return the row and the column of an index in the tensor."""
        return divmod(select_all(self.shape).flat_index(index), self.columns)

    def plan_regions(self, rows: range, columns: range) -> list[Region]:
        """Return the few regions of the tensor that hold these cells, from top to bottom."""
        parts = iter_flat_parts(select_all(self.row_shape).region, rows.start, rows.stop)
        return [(*part, columns) if self.has_column_axis else part for part in parts]


class Tile(NamedTuple):
    """A rectangle of the grid that is read as one."""

    rows: range
    columns: range


class Sheet(NamedTuple):
    """Values that the grid can show: those of a tensor, or the difference of two."""

    label: str
    """`A`, `B` or `B - A` in a comparison."""
    name: str
    readable: Readable
    matrix: Matrix
    value_dtype: str | None


class TileCache:
    """Keeps the tiles that were used last, up to 16 MiB, each in a memory cache. Any thread may use it."""

    def __init__(self) -> None:
        self._records_of_tile: ByteCache[MemoryCache] = ByteCache(_MAX_CACHED_BYTES)

    def get(self, sheet: Sheet, tile: Tile) -> Array | None:
        """Return a tile's values as a matrix, or None if it is not in memory. This never reads."""
        records = self._records_of_tile.get((sheet.label, sheet.name, tile))
        if records is None:
            return None
        return np.concatenate([record.value for record in records], axis=None).reshape(len(tile.rows), -1)

    def read(self, sheet: Sheet, tile: Tile) -> None:
        """Read a tile into memory. Nothing is kept of one that fails."""
        regions = sheet.matrix.plan_regions(tile.rows, tile.columns)
        units = [WorkUnit(sheet.readable, sheet.name, Selection(region, region_shape(region))) for region in regions]
        if isinstance(sheet.readable, Tensor):
            # The record reader would give no values, and no error, for a dtype that cannot be decoded.
            sheet.readable.require_values(units[0].selection)
        records = MemoryCache()
        with RecordReader(units) as reader:
            for record in reader:
                records.append(record)
        records.complete()
        if not records.is_completed:
            raise UnsupportedError("these values are too large to show", tensor=sheet.name, hint="Use `ckptool read`.")
        self._records_of_tile.put((sheet.label, sheet.name, tile), records, _count_bytes(records))


class VisibleTiles:
    """The values or the error of each tile that a window touches. A tile that leaves the window is forgotten."""

    def __init__(self, sheet: Sheet, cache: TileCache, background: Background, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the window has been set, and when values have arrived."""
        self.sheet = sheet
        self._cache = cache
        self._background = background
        self._on_change = on_change
        self._purpose = f"tiles of grid {id(self)}"
        """A grid may still be closing when the next one opens, and must cancel only its own reading."""
        self._tiles: list[Tile] = []
        self._values_of_tile: dict[Tile, Array] = {}
        self._error_of_tile: dict[Tile, str] = {}
        self._awaited_tiles: list[Tile] = []

    @property
    def error(self) -> str | None:
        """Why some of the cells cannot be read, if that is so."""
        return next(iter(self._error_of_tile.values()), None)

    def get_value(self, row: int, column: int) -> Array | None:
        """Return the value of a cell as an array of one, or None if it has not been read."""
        tile = _find_tile(self.sheet.matrix, row, column)
        if tile not in self._values_of_tile:
            return None
        column_in_tile = column - tile.columns.start
        return self._values_of_tile[tile][row - tile.rows.start, column_in_tile : column_in_tile + 1]

    def has_failed(self, row: int, column: int) -> bool:
        """Return whether the tile of a cell could not be read."""
        return _find_tile(self.sheet.matrix, row, column) in self._error_of_tile

    def switch_to(self, sheet: Sheet) -> None:
        """Forget the values of the present sheet. The caller then sets a window of the new one."""
        self.sheet = sheet
        self._values_of_tile = {}
        self._error_of_tile = {}
        self._awaited_tiles = []

    def set_window(self, rows: range, columns: range) -> None:
        """Put these cells in view."""
        self._tiles = _plan_tiles(self.sheet.matrix, rows, columns)
        self._gather()

    def cancel(self) -> None:
        """Stop any reading."""
        self._background.cancel(self._purpose)

    def _gather(self) -> None:
        """Take the tiles in view from the cache, and have the others read."""
        self._error_of_tile = {tile: error for tile, error in self._error_of_tile.items() if tile in self._tiles}
        self._values_of_tile = {tile: values for tile, values in self._values_of_tile.items() if tile in self._tiles}
        missing = []
        for tile in self._tiles:
            if tile in self._values_of_tile or tile in self._error_of_tile:
                continue
            values = self._cache.get(self.sheet, tile)
            if values is None:
                missing.append(tile)
            else:
                self._values_of_tile[tile] = widen_to_numpy(values)
        if not missing:
            self.cancel()
        elif missing != self._awaited_tiles:
            self._background.start(
                self._purpose,
                partial(self._read, self.sheet, missing),
                on_result=self._receive,
                on_error=lambda error: self._receive(dict.fromkeys(missing, error)),
            )
        self._awaited_tiles = missing
        self._on_change()

    def _read(self, sheet: Sheet, tiles: list[Tile], task: Task) -> dict[Tile, str]:
        """Read tiles into the cache, and return the errors of those that fail."""
        error_of_tile = {}
        for tile in tiles:
            task.raise_if_cancelled()
            try:
                self._cache.read(sheet, tile)
            except CkptoolError as error:
                error_of_tile[tile] = describe_error(error)
        return error_of_tile

    def _receive(self, error_of_tile: dict[Tile, str]) -> None:
        self._error_of_tile |= error_of_tile
        self._awaited_tiles = []
        self._gather()


def _find_tile(matrix: Matrix, row: int, column: int) -> Tile:
    """Return the tile that holds a cell."""
    top = row - row % _TILE_ROWS
    left = column - column % _TILE_COLUMNS
    return Tile(range(top, min(matrix.rows, top + _TILE_ROWS)), range(left, min(matrix.columns, left + _TILE_COLUMNS)))


def _plan_tiles(matrix: Matrix, rows: range, columns: range) -> list[Tile]:
    """Return the tiles that a window of the grid touches."""
    tops = range(rows.start - rows.start % _TILE_ROWS, rows.stop, _TILE_ROWS)
    lefts = range(columns.start - columns.start % _TILE_COLUMNS, columns.stop, _TILE_COLUMNS)
    return [_find_tile(matrix, top, left) for top in tops for left in lefts] if rows and columns else []


def _count_bytes(records: MemoryCache) -> int:
    return sum(max(record.nbytes, record.value.nbytes) + _RECORD_OVERHEAD_BYTES for record in records)
