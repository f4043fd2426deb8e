"""This module makes a table's entry for one `.npy` array, which may be a file or a member of an archive."""

from __future__ import annotations

from ckptool.errors import UnsupportedError
from ckptool.formats.npy_header import Header, ItemType
from ckptool.storage.sources import ByteSource
from ckptool.tables.checksums import Checksum
from ckptool.tables.pieces import BytesPiece, PaddedStrings, StridedPiece, fortran_strides
from ckptool.tables.table import Entry
from ckptool.tensors.dtypes import DTYPES


def make_entry(header: Header, source: ByteSource, checksum: Checksum | None = None, member_offset: int = 0) -> Entry:
    """Return the entry of the array that `header` describes. `member_offset` is where `source` lies in its archive."""
    item = header.item
    shape = header.shape
    if item.dtype not in DTYPES or not item.item_bytes:
        undecoded = BytesPiece(
            file=source.path,
            start=(0,) * len(shape),
            shape=shape,
            source=source,
            offset_bytes=header.data_offset,
            nbytes=source.size - header.data_offset if header.nbytes is None else header.nbytes,
            stored_checksum=checksum,
            source_position=member_offset,
        )
        return Entry(item.dtype, shape, (undecoded,), nbytes=header.nbytes, error=_unsupported_error(item, source.path))
    is_string = item.dtype == "string"
    piece_class = PaddedStrings if is_string else StridedPiece
    piece = piece_class(
        file=source.path,
        start=(0,) * len(shape),
        shape=shape,
        source=source,
        offset_bytes=header.data_offset,
        dtype=f"V{item.item_bytes}" if is_string else item.dtype,
        strides=fortran_strides(shape) if header.fortran_order else None,
        big_endian=item.big_endian,
        stored_checksum=checksum,
        source_position=member_offset,
    )
    if isinstance(piece, PaddedStrings):
        piece.encoding = item.encoding
    return Entry(item.dtype, shape, (piece,), nbytes=header.nbytes)


def _unsupported_error(item: ItemType, path: str) -> UnsupportedError:
    cause = f"values of dtype {item.dtype} cannot be decoded"
    hint = "Read it with numpy.load."
    if item.dtype == "object" or (item.dtype == "record" and item.item_bytes is None):
        cause = "its items are Python objects, which are stored as a pickle"
        hint = "If you trust the file, load it with NumPy and save it with a numeric dtype."
    elif item.dtype.startswith("void"):
        hint = "NumPy saves float8 and other ml_dtypes types as bare bytes, and the file does not say which it was."
    elif item.dtype == "string":
        cause = "strings of width 0 cannot be decoded"
    return UnsupportedError(cause, path=path, hint=hint)
