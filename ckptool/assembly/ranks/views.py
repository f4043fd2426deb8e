"""Places stored values in a joined tensor. Each piece stays a plain view of the stored bytes."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from msgspec.structs import replace

from ckptool.errors import CkptoolError, UnsupportedError
from ckptool.tables.pieces import StridedPiece, c_strides
from ckptool.tables.table import BrokenPiece, Entry, Piece
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import Region, Shape, region_shape, select_all
from ckptool.tensors.tiling import iter_flat_parts


class PartialView(StridedPiece):
    """This piece is a part of a stored tensor, whose checksum covers the rest of that tensor too."""

    @property
    def checked_on_read(self) -> bool:
        return False


def view_box(stored: Entry, box: Region, start: Shape) -> Piece:
    """Return a box of a stored tensor as a piece that lies at `start`."""
    shape = region_shape(box)
    if shape == stored.shape and len(stored.pieces) == 1 and not stored.error:
        return replace(stored.pieces[0], start=start)
    piece = _find_viewable_piece(stored)
    if isinstance(piece, CkptoolError):
        return make_broken_piece(piece, start, shape)
    strides = piece.strides or c_strides(piece.shape)
    first_value = sum(axis.start * stride for axis, stride in zip(box, strides, strict=True))
    return _make_view(piece, first_value=first_value, start=start, shape=shape, strides=strides)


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
            yield _make_view(piece, first_value=offset, start=start, shape=box_shape, strides=None)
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


def _make_view(piece: StridedPiece, *, first_value: int, start: Shape, shape: Shape, strides: Shape | None) -> Piece:
    return PartialView(
        piece.file,
        start,
        shape,
        source=piece.source,
        offset_bytes=piece.offset_bytes + first_value * DTYPES[piece.dtype].item_bytes,
        dtype=piece.dtype,
        strides=None if strides == c_strides(shape) else strides,
        big_endian=piece.big_endian,
        stored_checksum=piece.stored_checksum,
        source_position=piece.source_position,
    )
