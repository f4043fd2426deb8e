"""This module parses the arrays in a Flax file, and seeks past their values."""

import struct
from math import prod
from typing import Any, NamedTuple

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.flax.msgpack import Cursor
from ckptool.storage.sources import ByteSource, ConcatenatedSource, SubSource
from ckptool.tables.pieces import StridedPiece
from ckptool.tables.table import Entry, count_values
from ckptool.tensors.dtypes import DTYPES, STRUCT_CODES
from ckptool.tensors.selection import Shape


class StoredArray(NamedTuple):
    """An array's dtype and shape, and the range of `source` that holds its values."""

    dtype: str
    shape: Shape
    source: ByteSource
    offset_bytes: int
    size_bytes: int
    source_position: int = 0
    """This is roughly where `source` lies in the file. The chunks of a chunked array make a source of their own."""

    @property
    def item_bytes(self) -> int:
        """One value takes so many bytes. It is 0 for a dtype that ckptool cannot read as raw values."""
        if self.dtype in DTYPES and self.dtype != "string":
            return DTYPES[self.dtype].item_bytes
        return 0

    def make_entry(self, name: str) -> Entry:
        """Return the array's entry in a table. `name` is for errors."""
        path = self.source.path
        count = count_values(self.shape, path, name)
        entry = Entry(self.dtype, self.shape, (), nbytes=self.size_bytes)
        if not self.item_bytes:
            entry.error = UnsupportedError(f"values of dtype {self.dtype} cannot be decoded", path=path)
        elif count * self.item_bytes != self.size_bytes:
            entry.error = CorruptError(f"it has {self.size_bytes} bytes for {count} {self.dtype} values", path=path)
        else:
            entry.pieces = (self._make_piece(),)
        return entry

    def read_scalar(self) -> Any:
        """Return the one value as a Python number, or a description of the array if that cannot be done."""
        if self.shape or not self.item_bytes or self.size_bytes != self.item_bytes:
            return f"<{self.dtype}, {self.size_bytes} bytes>"
        if code := STRUCT_CODES.get(self.dtype):  # The usual dtypes need no NumPy.
            return struct.unpack(f"<{code}", self.source.read(self.offset_bytes, self.size_bytes))[0]
        return self._make_piece().read(()).item()

    def _make_piece(self) -> StridedPiece:
        return StridedPiece(
            file=self.source.path,
            start=(0,) * len(self.shape),
            shape=self.shape,
            source=self.source,
            offset_bytes=self.offset_bytes,
            dtype=self.dtype,
            source_position=self.source_position,
        )


def read_axis_size(cursor: Cursor) -> int:
    """Read one number of a shape."""
    size = cursor.expect("value")
    if type(size) is not int or size < 0:
        raise ValueError(f"an axis of size {size}")
    return size


def read_array(cursor: Cursor, file: ByteSource, end: int) -> StoredArray:
    """Parse the list `[shape, dtype, bytes]` that ends at the offset `end`, and leave the cursor there."""
    if cursor.expect("list") != 3:
        raise ValueError("an array is not [shape, dtype, bytes]")
    rank = cursor.expect("list", at_most=limits.MAX_RANK)
    shape = tuple(read_axis_size(cursor) for _ in range(rank))
    dtype = cursor.read_bytes(cursor.expect("text", "bytes", at_most=64)).decode("ascii")
    size = cursor.expect("bytes", "text")
    if cursor.offset + size != end:
        raise ValueError("an array does not end where its header says")
    cursor.offset = end
    return StoredArray(dtype, shape, source=file, offset_bytes=end - size, size_bytes=size)


def make_lost_chunk(chunks: list[StoredArray], shape: Shape, offset: int) -> StoredArray:
    """Return a chunk at `offset`, past the end of the file, that stands for all that `chunks` lack of `shape`."""
    first = chunks[0]
    lost_bytes = prod(shape) * first.item_bytes - sum(chunk.size_bytes for chunk in chunks)
    return first._replace(shape=(), offset_bytes=offset, size_bytes=max(1, lost_bytes))


def join_chunks(chunks: list[StoredArray], shape: Shape) -> StoredArray:
    """Return the array of `shape` whose flattened values are those of `chunks`, one after another."""
    if len({chunk.dtype for chunk in chunks}) != 1:
        raise ValueError("the chunks of an array have no common dtype")
    first = chunks[0]
    parts = [SubSource(chunk.source, chunk.offset_bytes, chunk.size_bytes) for chunk in chunks]
    source = ConcatenatedSource(first.source.path, parts)
    return StoredArray(
        first.dtype, shape, source=source, offset_bytes=0, size_bytes=source.size, source_position=first.offset_bytes
    )
