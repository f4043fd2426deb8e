"""Hold the values that the grid has in view, and have those that are missing read in the background."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ckptool.browse.background import Background, Task
from ckptool.browse.tiles import Sheet, Tile, TileCache, find_tile, plan_tiles
from ckptool.errors import CkptoolError
from ckptool.render.messages import describe_error
from ckptool.tensors.dtypes import Array, widen_to_numpy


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
        tile = find_tile(self.sheet.matrix, row, column)
        if tile not in self._values_of_tile:
            return None
        column_in_tile = column - tile.columns.start
        return self._values_of_tile[tile][row - tile.rows.start, column_in_tile : column_in_tile + 1]

    def has_failed(self, row: int, column: int) -> bool:
        """Return whether the tile of a cell could not be read."""
        return find_tile(self.sheet.matrix, row, column) in self._error_of_tile

    def switch_to(self, sheet: Sheet) -> None:
        """Forget the values of the present sheet. The caller then sets a window of the new one."""
        self.sheet = sheet
        self._values_of_tile = {}
        self._error_of_tile = {}
        self._awaited_tiles = []

    def set_window(self, rows: range, columns: range) -> None:
        """Put these cells in view."""
        self._tiles = plan_tiles(self.sheet.matrix, rows, columns)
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
