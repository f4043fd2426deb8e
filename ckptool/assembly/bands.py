"""Lets the blocks of a selection share their reads, where each would otherwise read the same bytes again.

Some layouts cost as much for a few rows as for many: a tall chunk is decoded whole, and a transposed piece takes a read
for each column. A *band* is the run of rows that share that cost. It is read once, in the order of storage, and the
read context keeps it, in memory or in a temporary file, until its blocks have taken their values. Bands never move the
edges of blocks.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from ckptool import notes
from ckptool.assembly.derived import Hit, is_checked, read_part, selected_part_of
from ckptool.kernels.reordering import copy_values, make_contiguous, make_empty
from ckptool.storage.read_context import get_read_context
from ckptool.storage.temporary_files import TemporaryFile
from ckptool.tables.checksums import PartialCrc
from ckptool.tables.pieces import c_strides
from ckptool.tables.table import Entry, Piece
from ckptool.tensors.boxes import find_index, positions_within, subregion
from ckptool.tensors.dtypes import DTYPES, Array, array_dtype, raw_bytes
from ckptool.tensors.selection import Region, Shape, region_shape, select_all
from ckptool.tensors.tiling import divide_rounding_up, iter_grid_slices, storage_order_tile

_MAX_MEMORY_BYTES = 64 * 1024 * 1024
"""A larger band goes to a temporary file, unless it is one chunk, which had to fit in memory to be decoded."""
_MIN_READ_BYTES = 4096
"""A shorter read of a local file costs more for the call than for its bytes."""
_LONG_READ_BYTES = 64 * 1024
"""A band that must go to a temporary file anyway is made tall enough for reads of this length."""
_MIN_NARROW_PIECES = 64
"""With this many pieces side by side, a block takes too little from each to be worth a request or an open."""
_NARROW_READ_BYTES = 128 * 1024
_MAX_BANDS_PER_BLOCK = 3
"""A block that crosses more bands than this wastes little at its two ends, and is read directly."""
_MIN_TILE_BYTES = 4 * 1024 * 1024
_MAX_TILE_BYTES = 16 * 1024 * 1024
_TILES_PER_BAND = 64
"""Each block takes a little from every tile, so a large band has larger tiles."""
_MIN_RUN_BYTES = 32

_CrcsOfPieces: TypeAlias = dict[Shape, list[PartialCrc]]
"""The start of each piece of which a block ends a tile, and the CRCs of those tiles if they have any."""


class Traversal(NamedTuple):
    """One pass over a selection, block by block and in C order. The blocks of equal traversals share their bands."""

    selected: Region
    dtype: str
    is_remote: bool
    verify: bool = False
    takes_crcs: bool = False
    """Whether the caller checks the pieces that the selection covers, and wants the CRCs of what is read for that."""
    side: int = 0
    """What tells apart the tensors of a pair or a mean, which may be the same one."""
    has_small_blocks: bool = False
    """Whether the blocks are much smaller than those of a job, so that it pays to take from the fewest tiles."""

    @property
    def item_bytes(self) -> int:
        return DTYPES[self.dtype].item_bytes


class _BandPart(NamedTuple):
    """The part of a block that lies in one band."""

    band: Region
    region: Region


class _Tile:
    """A part of a band that is read from one piece in one call."""

    def __init__(self, piece: Piece, positions: Region) -> None:
        self.piece = piece
        self.positions = positions
        """Its place, counted from the start of the band."""
        self.lock = threading.Lock()
        self.kept: Array | int | None = None
        """Once it is read, its values, or their offset in the temporary file."""
        self.crc: PartialCrc | None = None


class BandReader:
    """A reader of the blocks of one traversal of a tensor, by way of their bands."""

    def __init__(self, entry: Entry, find_hits: Callable[[Region], list[Hit]], traversal: Traversal) -> None:
        self._entry = entry
        self._find_hits = find_hits
        self._traversal = traversal

    def read(self, region: Region, hits: Sequence[Hit]) -> tuple[Array, _CrcsOfPieces] | None:
        """Return the values of a block and the CRCs that go with them, or None if it is better read without bands."""
        parts = _plan_band_parts(self._traversal, region, [piece for piece, _ in hits])
        if not parts:
            return None
        values = np.empty(region_shape(region), array_dtype(self._traversal.dtype))
        crcs: _CrcsOfPieces = {}
        for part in parts:
            with self._borrow(part) as band:
                band.read_into(values[find_index(part.region, region)], part.region, crcs)
        return values, crcs

    def pass_over(self, region: Region, hits: Sequence[Hit]) -> None:
        """Tell the bands of a block that it is read without them, so that they are not kept for it."""
        for part in _plan_band_parts(self._traversal, region, [piece for piece, _ in hits]):
            with self._borrow(part):
                pass

    @contextmanager
    def _borrow(self, part: _BandPart) -> Iterator[Band]:
        """Give the band of a part, and afterwards count that part as served."""

        def make_band() -> Band:
            return Band(self._entry, self._traversal, part.band, self._find_hits(part.band))

        bands = get_read_context().bands
        with bands.borrow((id(self._entry), self._traversal, part.band), make_band) as band:
            try:
                yield band
            finally:
                band.mark_served(part.region)
        if band.disk_error and not bands.has_warned_of_disk:
            bands.has_warned_of_disk = True
            notes.warn(
                f"cannot use a temporary file ({band.disk_error.strerror or band.disk_error}), so this "
                "will be slow; point TMPDIR at a folder with room"
            )


def _plan_band_parts(traversal: Traversal, region: Region, pieces: Sequence[Piece]) -> list[_BandPart]:
    """Cut the block `region`, which `pieces` hold, at the edges of bands. One that needs no bands has no parts."""
    if _find_min_box(traversal, pieces[0]) is None or not _is_consecutive(traversal, region):
        return []
    band = list(traversal.selected)
    for axis in range(len(region)):
        parts: list[_BandPart] = []
        rest = region[axis]
        while rest:
            if len(parts) == _MAX_BANDS_PER_BLOCK:
                return []
            start, stop = _find_edges(traversal, pieces, axis, rest[0])
            band[axis] = traversal.selected[axis][positions_within(traversal.selected[axis], start, stop)]
            taken = rest[positions_within(rest, start, stop)]
            parts.append(_BandPart(tuple(band), (*region[:axis], taken, *region[axis + 1 :])))
            rest = rest[len(taken) :]
        if any(part.region[axis] != part.band[axis] for part in parts):
            return parts
        if len(region[axis]) > 1:  # The block takes the later axes whole.
            break
    return []


def _is_consecutive(traversal: Traversal, region: Region) -> bool:
    """Return whether the traversal takes the values of `region` one after another, with no others among them."""
    is_within_run = False
    for taken, selected in zip(region, traversal.selected, strict=True):
        if taken.step != selected.step:  # Blocks in the order of storage never step backwards.
            return False
        if is_within_run and len(taken) < len(selected):
            return False
        is_within_run = is_within_run or len(taken) > 1
    return True


def _find_edges(traversal: Traversal, pieces: Sequence[Piece], axis: int, index: int) -> tuple[int, int]:
    """Return where the band that holds `index` starts and stops along `axis`."""
    piece = next(piece for piece in pieces if 0 <= index - piece.start[axis] < piece.shape[axis])
    box = _find_min_box(traversal, piece)
    length = box[axis] if box else 1
    start = index - (index - piece.start[axis]) % length
    return start, min(start + length, piece.start[axis] + piece.shape[axis])


def _find_min_box(traversal: Traversal, piece: Piece) -> Shape | None:
    """Return the shape of the smallest box that is worth a read of the piece, or None if any block is."""
    is_stream = piece.sequential and piece.chunk is None
    if is_stream and not _is_consecutive(traversal, selected_part_of(piece, traversal.selected)):
        return piece.shape  # Pieces that lie side by side would take turns, and only a few streams stay open.
    stored_axes = [axis for axis in piece.axes if piece.shape[axis] > 1]
    taken_axes = sorted(stored_axes)
    if stored_axes == taken_axes:
        if piece.chunk is None and _count_side_by_side(traversal, piece) >= _MIN_NARROW_PIECES:
            return storage_order_tile(piece.shape, _NARROW_READ_BYTES // traversal.item_bytes, piece.axes, None)
        return piece.chunk
    if not (is_stream or traversal.is_remote):
        return _find_box_of_one_read(traversal, piece)
    # To skip bytes costs as much as to read them, so the box has all that the two orders do not have in common.
    box = list(piece.shape)
    for stored_axis, taken_axis in zip(stored_axes, taken_axes, strict=True):
        if stored_axis != taken_axis:
            break
        box[stored_axis] = piece.chunk[stored_axis] if piece.chunk else 1
    return tuple(box)


def _find_box_of_one_read(traversal: Traversal, piece: Piece) -> Shape:
    """Return the box that one read should take of a local piece whose axes are stored in another order."""
    box = storage_order_tile(piece.shape, _MIN_READ_BYTES // traversal.item_bytes, piece.axes, piece.chunk)
    band_values = 1
    # A band takes the box's first long axis as the box does, and the later axes whole.
    for selected, box_length in zip(traversal.selected, box, strict=True):
        band_values *= len(selected) if band_values > 1 else min(box_length, len(selected))
    if band_values * traversal.item_bytes <= _MAX_MEMORY_BYTES:
        return box
    return storage_order_tile(piece.shape, _LONG_READ_BYTES // traversal.item_bytes, piece.axes, piece.chunk)


def _count_side_by_side(traversal: Traversal, piece: Piece) -> int:
    """Return how many pieces like this one it takes to make up a row of the selection."""
    count = 1
    is_within_row = False
    for selected, length in zip(traversal.selected, piece.shape, strict=True):
        if is_within_row:
            count *= max(1, len(selected) // length)
        is_within_row = is_within_row or length > 1
    return count


class Band:
    """The values of one band, which are read when a block first needs them. The blocks' threads share that work."""

    def __init__(self, entry: Entry, traversal: Traversal, region: Region, hits: Sequence[Hit]) -> None:
        self._entry = entry
        """It is kept because the band's key has its id, which no other entry may take."""
        self._traversal = traversal
        self._region = region
        self._positions = select_all(region_shape(region)).region
        self._unserved = [range(prod(region_shape(region)))]
        """The runs of values, counted in C order, that no block has taken yet."""
        nbytes = prod(region_shape(region)) * traversal.item_bytes
        tile_bytes = min(max(nbytes // _TILES_PER_BAND, _MIN_TILE_BYTES), _MAX_TILE_BYTES)
        if traversal.has_small_blocks:
            tile_bytes = _MAX_TILE_BYTES
        self._tiles = _plan_tiles(region, hits, max(1, tile_bytes // traversal.item_bytes))
        fits = nbytes <= _MAX_MEMORY_BYTES or len(self._tiles) == 1
        self._is_in_memory = fits and traversal.side < 2  # A mean has any number of sides, in flat memory.
        self._file: TemporaryFile | None = None
        self._lock = threading.Lock()
        self.disk_error: OSError | None = None
        """Why the temporary file has failed. What it lacks is then read anew for each block."""

    @property
    def is_used_up(self) -> bool:
        return not self._unserved

    def mark_served(self, region: Region) -> None:
        """Note that a block has taken `region`. Two blocks may take the same row, as when it holds codes of both."""
        start = _count_values_before(region, self._region)
        stop = start + prod(region_shape(region))
        with self._lock:
            before = [range(run.start, min(run.stop, start)) for run in self._unserved]
            after = [range(max(run.start, stop), run.stop) for run in self._unserved]
            self._unserved = [run for run in before + after if run]

    def read_into(self, values: Array, region: Region, crcs: _CrcsOfPieces) -> None:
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
        cut_axes = [axis for axis in range(values.ndim) if len(overlap[axis]) < values.shape[axis]]
        if not cut_axes or prod(region_shape(overlap[cut_axes[-1] :])) * values.itemsize >= _MIN_RUN_BYTES:
            return values
        whole_axes = [axis for axis in range(values.ndim) if axis not in cut_axes]
        return make_empty(values.shape, values.dtype, cut_axes + whole_axes)

    def _load(self, tile: _Tile) -> None:
        """Read a tile and keep it, unless another thread has done so meanwhile."""
        if tile.kept is not None:
            return
        values, tile.crc = self._read_piece(tile.piece, tile.positions)
        if self._is_in_memory:
            tile.kept = values
            return
        data = raw_bytes(make_contiguous(values))
        try:
            with self._lock:
                if self._file is None:
                    self._file = TemporaryFile()
            tile.kept = self._file.append(data)
        except OSError as error:
            self.disk_error = error

    def _take(self, tile: _Tile, overlap: Region, like: Array) -> Array:
        """Return the tile's values at these positions of the band, in the dtype of `like`."""
        if isinstance(tile.kept, np.ndarray):
            return tile.kept[find_index(overlap, tile.positions)]
        if tile.kept is not None and self._file:
            # The file has the tile in C order, so these values are one run of it.
            first = _count_values_before(overlap, tile.positions)
            values = np.empty(region_shape(overlap), like.dtype)
            try:
                self._file.read_into(tile.kept + first * like.itemsize, raw_bytes(values))
                return values
            except OSError as error:
                self.disk_error = error
        return self._read_piece(tile.piece, overlap)[0]

    def _read_piece(self, piece: Piece, positions: Region) -> tuple[Array, PartialCrc | None]:
        """Read the values at these positions of the band from their file."""
        part = subregion(self._region, find_index(positions, self._positions))
        traversal = self._traversal
        with_crc = traversal.takes_crcs and is_checked(piece, traversal.selected, traversal.verify)
        return read_part(piece.for_verifying() if traversal.verify else piece, part, with_crc=with_crc)


def _count_values_before(part: Region, region: Region) -> int:
    """Return how many values of `region` come before the first of `part`, in C order."""
    strides = c_strides(region_shape(region))
    return sum(within.start * stride for within, stride in zip(find_index(part, region), strides, strict=True))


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
