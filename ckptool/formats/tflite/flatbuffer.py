"""Follows the offsets of a flatbuffer in a file. The flatbuffers package would need all of the file in memory.

A table begins with the distance back to its vtable, which says where in the table each field lies, if it is there.
A field that is a table or a vector holds the distance on to it. A vector or a string begins with its length.
Bad bytes raise `ValueError`, which the caller translates.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckptool import limits
from ckptool.storage.files import File
from ckptool.storage.store import MergedRange, merge_ranges

_PAGE_BYTES = 1024
_MAX_REQUEST_BYTES = 1024 * 1024
_MAX_FIELDS = 32
"""No table of the schema that we read has more."""


class Vector(NamedTuple):
    """Where the items of a vector lie. One that is absent is empty."""

    start: int = 0
    length: int = 0


class FlatBuffer:
    """The flatbuffer with which `file` begins. It keeps the pages that it has read. Only one thread may use it."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._pages: dict[int, bytes] = {}
        self._vtables: dict[int, tuple[int, ...]] = {}

    def read_root(self) -> FlatTable:
        return FlatTable(self, self.follow(0))

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`."""
        number, start = divmod(offset, _PAGE_BYTES)
        page = self._pages.get(number, b"")
        if start + size <= len(page):
            return page[start : start + size]
        self.file.require_range(offset, size)
        numbers = range(number, (offset + size - 1) // _PAGE_BYTES + 1)
        if missing := [each for each in numbers if each not in self._pages]:
            self._pages |= self._read_pages(missing[0], missing[-1] + 1)
        return b"".join([self._pages[each] for each in numbers])[start : start + size]

    def _read_pages(self, first: int, stop: int) -> dict[int, bytes]:
        data = self.file.read_available(first * _PAGE_BYTES, (stop - first) * _PAGE_BYTES)
        return {first + at // _PAGE_BYTES: data[at : at + _PAGE_BYTES] for at in range(0, len(data), _PAGE_BYTES)}

    def prefetch(self, offsets: Iterable[int], *, keeps_gaps: bool) -> None:
        """Fetch from a server the tables at `offsets`, in merged requests that run side by side."""
        if not self.file.is_remote:
            return
        numbers = {offset // _PAGE_BYTES for offset in offsets}
        ranges = [(number, number + 2) for number in numbers if not {number, number + 1} <= self._pages.keys()]

        def fetch(merged: MergedRange) -> dict[int, bytes]:
            pages = self._read_pages(merged.start, merged.stop)
            return {at: page for at, page in pages.items() if keeps_gaps or at in numbers or at - 1 in numbers}

        requests = merge_ranges(ranges, self.file.max_gap_bytes // _PAGE_BYTES, _MAX_REQUEST_BYTES // _PAGE_BYTES)
        for pages in self.file.store.map(fetch, requests):
            self._pages |= pages

    def read_number(self, offset: int, size: int = 4, *, signed: bool = False) -> int:
        return int.from_bytes(self.read(offset, size), "little", signed=signed)

    def follow(self, offset: int) -> int:
        """Return the offset to which the distance at `offset` leads."""
        return offset + self.read_number(offset)

    def read_vtable(self, table_offset: int) -> tuple[int, ...]:
        """Return how far into a table each of its fields lies, which is 0 for one that is absent."""
        offset = table_offset - self.read_number(table_offset, signed=True)
        if offset not in self._vtables:
            size = self.read_number(offset, 2)
            if size < 4 or size % 2:
                raise ValueError(f"a vtable of {size} bytes at byte {offset}")
            self.file.require_range(offset, size)
            count = min(size // 2 - 1, 1 + _MAX_FIELDS)
            self._vtables[offset] = struct.unpack(f"<{count}H", self.read(offset + 2, 2 * count))
        table_bytes, *distances = self._vtables[offset]
        self.file.require_range(table_offset, table_bytes)
        return tuple(distances)


class FlatTable:
    """One table. A field is known by its number in the schema."""

    def __init__(self, flatbuffer: FlatBuffer, offset: int) -> None:
        self._flatbuffer = flatbuffer
        self._offset = offset
        self._distances = flatbuffer.read_vtable(offset)

    def has(self, field: int) -> bool:
        return field < len(self._distances) and self._distances[field] != 0

    def _locate(self, field: int) -> int:
        return self._offset + self._distances[field]

    def read_integer(self, field: int, size: int = 4, *, signed: bool = False) -> int:
        """Return a field of `size` bytes, which is 0 if it is absent."""
        return self._flatbuffer.read_number(self._locate(field), size, signed=signed) if self.has(field) else 0

    def read_table(self, field: int) -> FlatTable | None:
        return FlatTable(self._flatbuffer, self._flatbuffer.follow(self._locate(field))) if self.has(field) else None

    def locate_vector(self, field: int) -> Vector:
        if not self.has(field):
            return Vector()
        offset = self._flatbuffer.follow(self._locate(field))
        return Vector(offset + 4, self._flatbuffer.read_number(offset))

    def _read_vector(self, field: int, item_bytes: int, max_length: int) -> bytes:
        start, length = self.locate_vector(field)
        if length > max_length:
            raise ValueError(f"a list of {length} items at byte {start}")
        return self._flatbuffer.read(start, length * item_bytes)

    def read_text(self, field: int) -> str:
        """Return a string, keeping any bytes that are not UTF-8."""
        return self._read_vector(field, 1, limits.MAX_TEXT_BYTES).decode(errors="surrogateescape")

    def read_integers(self, field: int, max_length: int) -> tuple[int, ...]:
        """Return a vector of int32."""
        data = self._read_vector(field, 4, max_length)
        return struct.unpack(f"<{len(data) // 4}i", data)

    def read_tables(self, field: int, *, lie_among_values: bool = False) -> Sequence[FlatTable]:
        """Return a vector of tables. What lies between them is soon read too, unless it is the values of tensors."""
        start = self.locate_vector(field).start
        distances = self.read_integers(field, limits.MAX_TENSORS)
        offsets = [start + 4 * index + distance for index, distance in enumerate(distances)]
        self._flatbuffer.prefetch(offsets, keeps_gaps=not lie_among_values)
        # Writers fill a flatbuffer from its end, and a compressed file is cheap to read only from its start.
        tables = {offset: FlatTable(self._flatbuffer, offset) for offset in sorted(offsets)}
        return [tables[offset] for offset in offsets]
