"""Reads each band once, in the order of storage, and keeps it until its blocks have taken their values.

`band_plan.py` says what a band is. A small one is kept in memory, and a large one in a temporary file.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from itertools import product
from math import prod
from typing import TypeAlias

import numpy as np

from ckptool.assembly.piece_reads import Hit, is_checked, read_part
from ckptool.kernels.reordering import copy_values, make_contiguous, make_empty
from ckptool.reader.band_plan import MAX_MEMORY_BYTES, Traversal
from ckptool.storage.temporary_files import TemporaryFile
from ckptool.tables.checksums import PartialCrc
from ckptool.tables.pieces import c_strides
from ckptool.tables.table import Piece
from ckptool.tensors.boxes import find_index, subregion
from ckptool.tensors.chunk_grid import iter_grid_slices
from ckptool.tensors.dtypes import Array, raw_bytes
from ckptool.tensors.selection import Region, Shape, region_shape, select_all
from ckptool.tensors.tiling import divide_rounding_up, storage_order_tile

_MIN_TILE_BYTES = 4 * 1024 * 1024
_MAX_TILE_BYTES = 16 * 1024 * 1024
_TILES_PER_BAND = 64
"""Each block takes a little from every tile, so a large band has larger tiles."""
_MIN_RUN_BYTES = 32

CrcsOfPieces: TypeAlias = dict[Shape, list[PartialCrc]]
"""This has the start of each piece of which a block ends a tile, and the CRCs of those tiles if they have any."""


class _Tile:
    """A part of a band that is read from one piece in one call."""

    def __init__(self, piece: Piece, positions: Region) -> None:
        self.piece = piece
        self.positions = positions
        """These count from the start of the band."""
        self.lock = threading.Lock()
        self.kept: Array | int | None = None
        """Once it is read, this is its values, or their offset in the temporary file."""
        self.crc: PartialCrc | None = None


class Band:
    """The values of one band, which are read when a block first needs them. The blocks' threads share that work."""

    def __init__(self, traversal: Traversal, region: Region, hits: Sequence[Hit], *, verify: bool) -> None:
        self._axes = traversal.axes
        self._region = region
        self._positions = select_all(region_shape(region)).region
        self._selected = traversal.selected
        self._verify = verify
        self.unserved_values = prod(region_shape(region))
        nbytes = self.unserved_values * traversal.item_bytes
        tile_bytes = min(max(nbytes // _TILES_PER_BAND, _MIN_TILE_BYTES), _MAX_TILE_BYTES)
        self._tiles = _plan_tiles(region, hits, max(1, tile_bytes // traversal.item_bytes))
        self._is_in_memory = nbytes <= MAX_MEMORY_BYTES or len(self._tiles) == 1
        self._file: TemporaryFile | None = None
        self._lock = threading.Lock()
        self.disk_error: OSError | None = None
        """The temporary file has failed for this reason. What it lacks is then read anew for each block."""

    def read_into(self, values: Array, region: Region, crcs: CrcsOfPieces) -> None:
        """Fill `values` with those in `region`, which the traversal takes one after another.

        Each tile that ends in `region` is noted in `crcs`, so that just one block reports it.
        """
        wanted = subregion(self._positions, find_index(region, self._region))
        overlaps = [(tile, overlap) for tile in self._tiles if (overlap := _intersect(tile.positions, wanted))]
        # A thread first passes over the tiles that others are reading, and then waits for them.
        for waits in (False, True):
            for tile, _ in overlaps:
                if tile.kept is None and not self.disk_error and tile.lock.acquire(blocking=waits):
                    try:
                        self._load(tile)
                    finally:
                        tile.lock.release()
        collected = self._choose_target(values, overlaps[0][1])
        for tile, overlap in overlaps:
            copy_values(collected[find_index(overlap, wanted)], self._take(tile, overlap, values))
            if all(taken.stop == held.stop for taken, held in zip(overlap, tile.positions, strict=True)):
                crcs.setdefault(tile.piece.start, []).extend([tile.crc] if tile.crc else [])
        if collected is not values:
            copy_values(values, collected)

    def _choose_target(self, values: Array, overlap: Region) -> Array:
        """Return the array in which to collect the tiles' shares of `values`, each of which is about like `overlap`.

        Shares of a few columns would each touch all the memory of `values`. They go one after another into a new array.
        """
        cut_axes = [axis for axis in self._axes if len(overlap[axis]) < values.shape[axis]]
        if not cut_axes:
            return values
        run_axes = self._axes[self._axes.index(cut_axes[-1]) :]
        if prod(len(overlap[axis]) for axis in run_axes) * values.itemsize >= _MIN_RUN_BYTES:
            return values
        whole_axes = [axis for axis in self._axes if axis not in cut_axes]
        return make_empty(values.shape, values.dtype, cut_axes + whole_axes)

    def _load(self, tile: _Tile) -> None:
        """Read a tile and keep it, unless another thread has done so meanwhile."""
        if tile.kept is not None:
            return
        values, tile.crc = self._read_piece(tile.piece, tile.positions)
        if self._is_in_memory:
            tile.kept = values
            return
        data = raw_bytes(make_contiguous(values.transpose(self._axes)))
        try:
            with self._lock:
                if self._file is None:
                    self._file = TemporaryFile()
            tile.kept = self._file.append(data)
        except OSError as error:
            self.disk_error = error

    def _take(self, tile: _Tile, overlap: Region, like: Array) -> Array:
        """Return the tile's values at these positions of the band, in the dtype of `like`."""
        index = find_index(overlap, tile.positions)
        if isinstance(tile.kept, np.ndarray):
            return tile.kept[index]
        if tile.kept is not None and self._file:
            # The file has the tile in the order of the traversal, so these values are one run of it.
            strides = c_strides(tuple(len(tile.positions[axis]) for axis in self._axes))
            first = sum(index[axis].start * stride for axis, stride in zip(self._axes, strides, strict=True))
            values = make_empty(region_shape(overlap), like.dtype, self._axes)
            try:
                self._file.read_into(tile.kept + first * like.itemsize, raw_bytes(values.transpose(self._axes)))
                return values
            except OSError as error:
                self.disk_error = error
        return self._read_piece(tile.piece, overlap)[0]

    def _read_piece(self, piece: Piece, positions: Region) -> tuple[Array, PartialCrc | None]:
        """Read the values at these positions of the band from their file."""
        part = subregion(self._region, find_index(positions, self._positions))
        with_crc = is_checked(piece, self._selected, self._verify)
        return read_part(piece.for_verifying() if self._verify else piece, part, with_crc=with_crc)


def _intersect(a: Region, b: Region) -> Region | None:
    """Return the positions that two boxes have in common, if there are any."""
    common = tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))
    return common if all(common) else None


def _plan_tiles(region: Region, hits: Sequence[Hit], max_values: int) -> list[_Tile]:
    """Cut a band into tiles of whole chunks, in the order of storage."""
    all_positions = select_all(region_shape(region)).region
    tiles = []
    for piece, index in sorted(hits, key=lambda hit: (hit[0].file, hit[0].position)):
        positions = subregion(all_positions, index)
        part = subregion(region, index)
        shape = storage_order_tile(region_shape(part), max_values, piece.axes, piece.chunk)
        ranges_by_axis = []
        for axis in piece.axes:
            if shape[axis] == len(part[axis]):
                ranges_by_axis.append([positions[axis]])
                continue
            chunk_length = piece.chunk[axis] if piece.chunk else 1
            length = divide_rounding_up(shape[axis] * abs(part[axis].step), chunk_length) * chunk_length
            ranges = [positions[axis][cell] for cell in iter_grid_slices(part[axis], piece.start[axis], length)]
            # A selection may step backwards, but a stream is cheap only from front to back.
            ranges_by_axis.append(ranges if part[axis].step > 0 else ranges[::-1])
        for stored in product(*ranges_by_axis):
            tiles.append(_Tile(piece, tuple(stored[piece.axes.index(axis)] for axis in range(len(part)))))
    return tiles
