"""Builds the table of one V1 file from its listing of tensors."""

from __future__ import annotations

import io
from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.formats.protobuf.wire import read_varint
from ckptool.formats.tensorflow import folders, messages
from ckptool.formats.tensorflow.sstable import V2_FIRST_BYTE, SSTable
from ckptool.storage.files import File
from ckptool.storage.sources import SubSource
from ckptool.tables.checksums import Checksum, PartialCrc
from ckptool.tables.table import Entry, Piece, Table, count_values
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import Region

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_SHARED_INTEGER_FIELD = 7
"""Only the listing tells this field's dtypes apart. Any other flaw in a listing makes the search for values fail."""
_MAX_CHECKED_LISTING_BYTES = 16 * 1024
"""The listing shares its block, and so its checksum, with values. Opening checks it if they take no more than this."""


def read_table(file: File) -> Table:
    """Return the table of one V1 file."""
    path = file.path
    sstable = SSTable(file)
    listing, checksum = _read_listing(sstable)
    damaged = None
    if checksum and checksum.size - len(listing) <= _MAX_CHECKED_LISTING_BYTES:
        if checksum.matches():
            checksum = None  # The listing that stays in memory is sound, so no read needs to check it again.
        else:
            damaged = _damaged_listing_error(path)
    meta = messages.parse("Listing", listing, path).meta
    messages.check_version(meta.version, path)
    limits.require_within(len(meta.tensor), limits.MAX_TENSORS, "tensors", path)
    entries = {messages.decode_name(tensor.name): _make_entry(sstable, tensor, checksum) for tensor in meta.tensor}
    if damaged:
        for entry in entries.values():
            if 0 in entry.shape:  # An empty tensor has no values whose reading would show the damage.
                entry.error = damaged
    problems = [error for error in (sstable.damage, damaged) if error]
    checksums = [checksum] if checksum and not damaged else []
    return Table(
        format="tf1",
        entries=entries,
        files=[file],
        read_metadata=lambda: folders.read_step(entries),
        problems=problems,
        checksums=checksums,
    )


def _damaged_listing_error(path: str) -> CorruptError:
    cause = "the block that holds the listing does not match its checksum"
    return CorruptError(cause, path=path, hint="Names, dtypes and shapes may be wrong.")


def _read_listing(sstable: SSTable) -> tuple[bytes, Checksum | None]:
    """Return the listing's bytes and the checksum of its block, which is None if the file is cut short."""
    checksum = None
    if sstable.damage:
        head = io.BytesIO(sstable.file.read(0, min(sstable.file.size, 12)))
        try:
            _, _, size = (read_varint(head) for _ in range(3))  # The first two are the lengths of the empty key.
        except (EOFError, ValueError):
            raise sstable.damage from None
        record = SubSource(sstable.file, head.tell(), size)
    else:
        block, record = sstable.find(b"")
        checksum = block.checksum
    record.require_range(0, record.size)
    limits.require_within(record.size, limits.MAX_HEADER_BYTES, "bytes of listing", record.path)
    listing = record.read(0, record.size)
    if listing[:1] == V2_FIRST_BYTE:
        raise UnsupportedError("this is the index of a V2 checkpoint, not a V1 file", path=record.path)
    return listing, checksum


def _make_entry(sstable: SSTable, tensor: Any, listing_checksum: Checksum | None) -> Entry:
    path = sstable.file.path
    dtype = messages.dtype_name(tensor.dtype)
    shape = messages.shape_of(tensor.shape)
    count_values(shape, path, messages.decode_name(tensor.name))
    slices = messages.iter_slices(tensor.name, tensor, shape, path)
    pieces = [
        _StoredSlice(path, start, box, sstable=sstable, key=key, dtype=dtype, listing_checksum=listing_checksum)
        for start, box, key in slices
    ]
    if dtype not in messages.VALUE_FIELDS:
        error = UnsupportedError(f"V1 files have no encoding for values of dtype {dtype}", path=path)
        return Entry(dtype, shape, [Piece(path, piece.start, piece.shape) for piece in pieces], error=error)
    count = sum(prod(piece.shape) for piece in pieces)
    entry = Entry(dtype, shape, pieces, nbytes=None if dtype == "string" else count * DTYPES[dtype].item_bytes)
    if count > sstable.file.size * limits.MAX_SNAPPY_RATIO and not sstable.damage:
        entry.error = CorruptError(f"a file of {sstable.file.size} bytes cannot hold its {count} values", path=path)
    return entry


class _StoredSlice(Piece):
    """A slice of a tensor, which is one record of the sorted table. The first read looks up where its values lie."""

    sstable: SSTable
    key: bytes
    dtype: str
    listing_checksum: Checksum | None
    values: Piece | None = None

    def read(self, region: Region) -> Array:
        return self._locate_values().read(region)

    def read_with_crc(self, region: Region) -> tuple[Array, PartialCrc | None]:
        return self._locate_values().read_with_crc(region)

    def check(self, spans: Sequence[PartialCrc]) -> None:
        self._locate_values().check(spans)
        if (
            self.listing_checksum
            and messages.VALUE_FIELDS[self.dtype] == _SHARED_INTEGER_FIELD
            and not self.listing_checksum.matches()
        ):
            raise _damaged_listing_error(self.file)

    def checksum(self) -> Checksum | None:
        return self._locate_values().checksum()

    def damage(self) -> CkptoolError | None:
        return self.sstable.damage if self.sstable.is_lost(self.key) else None

    @property
    def has_checksum(self) -> bool:
        return True

    @property
    def position(self) -> int:
        return self.sstable.offset_of(self.key)

    def _locate_values(self) -> Piece:
        if self.values is None:
            from ckptool.formats.tensorflow.v1_values import locate_values

            block, record = self.sstable.find(self.key)
            try:
                self.values = locate_values(
                    self, dtype=self.dtype, field=messages.VALUE_FIELDS[self.dtype], block=block, record=record
                )
            except CorruptError:
                block.checksum.check()  # A failed checksum is the likelier cause, and the clearer message.
                raise
        return self.values
