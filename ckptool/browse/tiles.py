"""Read the values of the grid in small tiles, and keep those that have been seen."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ckptool.browse.matrix import Matrix
from ckptool.errors import UnsupportedError
from ckptool.pipeline.memory_cache import MemoryCache
from ckptool.pipeline.record_reader import RecordReader
from ckptool.pipeline.work_units import WorkUnit
from ckptool.reader.blocks import Readable
from ckptool.reader.tensor import Tensor
from ckptool.storage.caching import ByteCache
from ckptool.tensors.dtypes import Array
from ckptool.tensors.selection import Selection, region_shape

_TILE_ROWS = 32
_TILE_COLUMNS = 32
_MAX_CACHED_BYTES = 16 * 1024 * 1024
_RECORD_OVERHEAD_BYTES = 1024


class Tile(NamedTuple):
    """A rectangle of the grid that is read as one."""

    rows: range
    columns: range


def find_tile(matrix: Matrix, row: int, column: int) -> Tile:
    """Return the tile that holds a cell."""
    top = row - row % _TILE_ROWS
    left = column - column % _TILE_COLUMNS
    return Tile(range(top, min(matrix.rows, top + _TILE_ROWS)), range(left, min(matrix.columns, left + _TILE_COLUMNS)))


def plan_tiles(matrix: Matrix, rows: range, columns: range) -> list[Tile]:
    """Return the tiles that a window of the grid touches."""
    tops = range(rows.start - rows.start % _TILE_ROWS, rows.stop, _TILE_ROWS)
    lefts = range(columns.start - columns.start % _TILE_COLUMNS, columns.stop, _TILE_COLUMNS)
    return [find_tile(matrix, top, left) for top in tops for left in lefts] if rows and columns else []


class Sheet(NamedTuple):
    """Values that the grid can show: those of a tensor, or the difference of two."""

    label: str
    """In a comparison this is `A`, `B` or `B - A`."""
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


def _count_bytes(records: MemoryCache) -> int:
    return sum(max(record.nbytes, record.value.nbytes) + _RECORD_OVERHEAD_BYTES for record in records)
