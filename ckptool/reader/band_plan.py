"""Finds the bands of a selection whose blocks would otherwise read the same bytes many times over.

Some layouts cost as much for a few rows as for many: a tall chunk is decoded whole, and a transposed view takes a read
for each column. A *band* is the run of rows that share that cost. Bands never move the edges of blocks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ckptool.assembly.piece_reads import selected_part_of
from ckptool.tables.table import Piece
from ckptool.tensors.boxes import positions_within
from ckptool.tensors.selection import Region, Shape
from ckptool.tensors.tiling import storage_order_tile

MAX_MEMORY_BYTES = 64 * 1024 * 1024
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


class Traversal(NamedTuple):
    """The way in which a job goes through one selection, block by block."""

    selected: Region
    axes: tuple[int, ...]
    """The values are taken with the last of these axes varying fastest."""
    item_bytes: int
    is_remote: bool


class BandPart(NamedTuple):
    """The part of a block that lies in one band."""

    band: Region
    region: Region


def plan_band_parts(traversal: Traversal, region: Region, pieces: Sequence[Piece]) -> list[BandPart]:
    """Cut the block `region`, which `pieces` hold, at the edges of bands. One that needs no bands has no parts."""
    if _find_min_box(traversal, pieces[0]) is None or not _is_consecutive(traversal, region):
        return []
    band = list(traversal.selected)
    for axis in traversal.axes:
        parts: list[BandPart] = []
        rest = region[axis]
        while rest:
            if len(parts) == _MAX_BANDS_PER_BLOCK:
                return []
            start, stop = _find_edges(traversal, pieces, axis, rest[0])
            band[axis] = traversal.selected[axis][positions_within(traversal.selected[axis], start, stop)]
            taken = rest[positions_within(rest, start, stop)]
            parts.append(BandPart(tuple(band), (*region[:axis], taken, *region[axis + 1 :])))
            rest = rest[len(taken) :]
        if any(part.region[axis] != part.band[axis] for part in parts):
            return parts
        if len(region[axis]) > 1:  # The block takes the later axes whole.
            break
    return []


def _is_consecutive(traversal: Traversal, region: Region) -> bool:
    """Return whether the traversal takes the values of `region` one after another, with no others among them."""
    is_within_run = False
    for axis in traversal.axes:
        if region[axis].step != traversal.selected[axis].step:  # Blocks in the order of storage never step backwards.
            return False
        if is_within_run and len(region[axis]) < len(traversal.selected[axis]):
            return False
        is_within_run = is_within_run or len(region[axis]) > 1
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
    taken_axes = [axis for axis in traversal.axes if piece.shape[axis] > 1]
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
    for axis in traversal.axes:  # A band takes the box's first long axis as the box does, and the later axes whole.
        length = len(traversal.selected[axis])
        band_values *= length if band_values > 1 else min(box[axis], length)
    if band_values * traversal.item_bytes <= MAX_MEMORY_BYTES:
        return box
    return storage_order_tile(piece.shape, _LONG_READ_BYTES // traversal.item_bytes, piece.axes, piece.chunk)


def _count_side_by_side(traversal: Traversal, piece: Piece) -> int:
    """Return how many pieces like this one it takes to make up a row of the selection."""
    count = 1
    is_within_row = False
    for axis in traversal.axes:
        if is_within_row:
            count *= max(1, len(traversal.selected[axis]) // piece.shape[axis])
        is_within_row = is_within_row or piece.shape[axis] > 1
    return count
