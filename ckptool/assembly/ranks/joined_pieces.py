"""Makes the pieces of a joined tensor that no view gives: runs of a flat buffer, and boxes that are lost."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from msgspec.structs import replace

from ckptool.errors import CkptoolError, UnsupportedError
from ckptool.tables.pieces import StridedPiece
from ckptool.tables.table import BrokenPiece, Entry, Piece
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import Shape, region_shape, select_all
from ckptool.tensors.tiling import iter_flat_parts


class _BufferPart(StridedPiece):
    """A part of a flat buffer, whose checksum covers the rest of the buffer too."""

    @property
    def checked_on_read(self) -> bool:
        return False


def view_flat_run(stored: Entry | CkptoolError, *, offset: int, shape: Shape, run: range) -> Iterator[Piece]:
    """Yield the few boxes that hold a run of a tensor's values, counted in C order.

    The values lie in the flat tensor `stored` from `offset` on. If that is lost, the boxes get its error.
    """
    piece = stored if isinstance(stored, CkptoolError) else _find_viewable_piece(stored)
    if isinstance(piece, StridedPiece) and piece.strides:
        piece = UnsupportedError("its flat buffer is not contiguous", path=piece.file)
    if not run:
        return
    for box in iter_flat_parts(select_all(shape).region, run.start, run.stop):
        start = tuple(axis.start for axis in box)
        box_shape = region_shape(box)
        if isinstance(piece, CkptoolError):
            yield make_broken_piece(piece, start, box_shape)
        elif prod(box_shape) == prod(piece.shape):
            yield replace(piece, start=start, shape=box_shape)
        else:
            yield _BufferPart(
                piece.file,
                start,
                box_shape,
                source=piece.source,
                offset_bytes=piece.offset_bytes + offset * DTYPES[piece.dtype].item_bytes,
                dtype=piece.dtype,
                big_endian=piece.big_endian,
                stored_checksum=piece.stored_checksum,
                source_position=piece.source_position,
            )
        offset += prod(box_shape)


def make_broken_piece(error: CkptoolError, start: Shape, shape: Shape) -> Piece:
    """Return a piece for a box whose values `error` has taken."""
    return BrokenPiece(error.path or "", start, shape, error=error)


def make_joined_entry(dtype: str, shape: Shape, pieces: list[Piece], *, file: str) -> Entry:
    """Return the entry of a tensor of plain values. One with no values gets an empty piece in `file`."""
    if 0 in shape:
        pieces = [Piece(file, (0,) * len(shape), shape)]
    nbytes = prod(shape) * DTYPES[dtype].item_bytes if dtype in DTYPES else None
    return Entry(dtype, shape, pieces=pieces, nbytes=nbytes)


def _find_viewable_piece(stored: Entry) -> StridedPiece | CkptoolError:
    """Return the one piece of raw values that is the stored tensor, or the reason why there is none."""
    if stored.error:
        return stored.error
    piece = stored.pieces[0]
    if len(stored.pieces) == 1 and isinstance(piece, StridedPiece) and piece.dtype in DTYPES:
        return piece
    return UnsupportedError("a rank's share of it is not stored as plain values", path=piece.file)
