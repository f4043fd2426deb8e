"""Walks the msgpack tree of a Flax file, and names its leaves. Older Orbax checkpoints have such a tree too.

It reads one header at a time and seeks past the values, where a msgpack library would load every array that it passes.
"""

from __future__ import annotations

import os
import struct
from contextlib import suppress
from math import prod
from typing import Any, Literal, NamedTuple, TypeAlias

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.storage.files import File
from ckptool.storage.sources import ByteSource, ConcatenatedSource, SubSource
from ckptool.tables.pieces import StridedPiece
from ckptool.tables.table import Entry, count_values
from ckptool.tensors.dtypes import DTYPES, STRUCT_CODES
from ckptool.tensors.selection import Shape

_Kind: TypeAlias = Literal["value", "map", "list", "text", "bytes", "extension"]

_Keys: TypeAlias = tuple[str, ...]
"""The keys that lead from the root of the tree to a node."""

_BUFFER_BYTES = 1024
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
# In these headers a number follows the first byte. It is the value itself, or else a length.
_HEADERS_WITH_NUMBER: dict[int, tuple[_Kind, struct.Struct]] = {
    0xC4: ("bytes", struct.Struct(">B")),
    0xC5: ("bytes", struct.Struct(">H")),
    0xC6: ("bytes", struct.Struct(">I")),
    0xC7: ("extension", struct.Struct(">B")),
    0xC8: ("extension", struct.Struct(">H")),
    0xC9: ("extension", struct.Struct(">I")),
    0xCA: ("value", struct.Struct(">f")),
    0xCB: ("value", struct.Struct(">d")),
    0xCC: ("value", struct.Struct(">B")),
    0xCD: ("value", struct.Struct(">H")),
    0xCE: ("value", struct.Struct(">I")),
    0xCF: ("value", struct.Struct(">Q")),
    0xD0: ("value", struct.Struct(">b")),
    0xD1: ("value", struct.Struct(">h")),
    0xD2: ("value", struct.Struct(">i")),
    0xD3: ("value", struct.Struct(">q")),
    0xD9: ("text", struct.Struct(">B")),
    0xDA: ("text", struct.Struct(">H")),
    0xDB: ("text", struct.Struct(">I")),
    0xDC: ("list", struct.Struct(">H")),
    0xDD: ("list", struct.Struct(">I")),
    0xDE: ("map", struct.Struct(">H")),
    0xDF: ("map", struct.Struct(">I")),
}

# The types of msgpack extension. Only Orbax writes tuples.
_ARRAY = 1
_COMPLEX = 2
_SCALAR = 3
_TUPLE = 4
_TIMESTAMP = 255

_ARRAY_START = bytes([_ARRAY, 0x93])
"""The type of the extension, and the header of its list of three."""
_CHUNKED_ARRAY_KEY = "__msgpack_chunked_array__"
_MAX_SAMPLE_ITEMS = 20_000


def read_tree(file: File, sample: bool = False) -> Tree:
    """Walk the file. With `sample`, go only as far as it takes to tell whether Flax wrote it."""
    tree = Tree(file, sample)
    tree.walk()
    return tree


def is_other_msgpack(file: File) -> bool:
    """Return whether the file is whole msgpack values from end to end, with nothing that starts as Flax's arrays do."""
    cursor = _Cursor(file)
    pending_count = 0
    with suppress(CorruptError, ValueError):
        for _ in range(limits.MAX_TENSORS):
            if cursor.offset >= file.size:
                return cursor.offset == file.size and pending_count == 0
            kind, number = cursor.read_header()
            pending_count = max(0, pending_count - 1)
            if kind in ("map", "list"):
                pending_count += 2 * number if kind == "map" else number
            elif kind == "extension":
                end = cursor.offset + 1 + number
                if cursor.read_bytes(min(2, 1 + number)) == _ARRAY_START:
                    return False
                cursor.offset = end
            elif kind != "value":
                cursor.offset += number
    return False


class Tree:
    """The leaves of one file with their names, in stored order, as far as the file could be followed."""

    def __init__(self, file: File, sample: bool) -> None:
        self.arrays: list[tuple[str, Entry]] = []
        self.values: list[tuple[str, Any]] = []
        self.problems: list[CkptoolError] = []
        self.complete = False
        self.is_flax = False
        """Whether an array was found. msgpack has no signature, and many other files parse as it for a while."""
        self.has_bytes = False
        """Whether a leaf is a string of bytes, as the arrays of msgpack-numpy and others are."""
        self._file = file
        self._is_sample = sample
        self._cursor = _Cursor(file)
        self._item_count = 0
        self._name_bytes = 0

    def walk(self) -> None:
        """Collect the leaves. Damage ends the walk, and is added to `problems`."""
        file = self._file
        cursor = self._cursor
        try:
            self._visit(keys=(), depth=0)
        except _EndOfSampleError:
            return
        except (CorruptError, UnsupportedError) as error:
            self.problems.append(error)
        except (ValueError, struct.error) as error:
            self.problems.append(CorruptError(f"damaged msgpack before byte {cursor.offset} ({error})", path=file.path))
        else:
            self.complete = cursor.offset >= file.size
            if truncation := file.missing_bytes_error(cursor.offset):
                self.problems.append(truncation)
            elif not self.complete:
                cause = f"{file.size - cursor.offset} bytes follow the end of its msgpack value"
                self.problems.append(CorruptError(cause, path=file.path))

    def _visit(self, keys: _Keys, depth: int) -> None:
        """Collect the leaves of the node at the cursor."""
        self._count_item()
        if depth > limits.MAX_DEPTH:
            raise ValueError(f"nested more than {limits.MAX_DEPTH} deep")
        kind, number = self._cursor.read_header()
        if kind == "map":
            for position in range(number):
                key = self._read_key()
                if key == _CHUNKED_ARRAY_KEY and position == 0 and number == 3:
                    self._add_array(keys, self._read_chunked_array())
                    break
                self._visit((*keys, key), depth + 1)
        elif kind == "list":
            for position in range(number):
                self._visit((*keys, str(position)), depth + 1)
        elif kind == "extension":
            self._visit_extension(keys, depth, size=number)
        else:
            self.values.append((self._make_name(keys), self._read_plain_value(kind, number)))

    def _visit_extension(self, keys: _Keys, depth: int, size: int) -> None:
        cursor = self._cursor
        code = cursor.read_bytes(1)[0]
        end = cursor.offset + size
        if code == _ARRAY:
            self._add_array(keys, self._read_array(end))
        elif code == _SCALAR:
            self.values.append((self._make_name(keys), self._read_array(end).read_scalar()))
        elif code == _COMPLEX:
            cursor.expect("list", at_most=2)
            real = cursor.expect("value")
            imaginary = cursor.expect("value")
            if real is None or imaginary is None:
                raise ValueError("a complex number lacks a part")
            self.values.append((self._make_name(keys), complex(real, imaginary)))
        elif code == _TUPLE:
            self._visit(keys, depth + 1)
        elif code == _TIMESTAMP:
            self.values.append((self._make_name(keys), "<msgpack timestamp>"))
            cursor.offset = end
        else:  # It may well be a tensor, so no check may pass without it.
            error = UnsupportedError(f"it is in msgpack extension {code}, which is not Flax's", path=self._file.path)
            self.arrays.append((self._make_name(keys), Entry("unknown", (), (), nbytes=size, error=error)))
            cursor.offset = end
        if cursor.offset != end:
            raise ValueError("an extension does not end where its header says")

    def _count_item(self) -> None:
        """Count one more item, and raise if that ends the sample or goes over a limit."""
        self._item_count += 1
        if self._is_sample and (self.is_flax or self._item_count > _MAX_SAMPLE_ITEMS):
            raise _EndOfSampleError
        if self._item_count > limits.MAX_TENSORS:
            raise limits.limit_error(self._item_count, limits.MAX_TENSORS, "items or more", self._file.path)
        if self._name_bytes > limits.MAX_NAME_BYTES:
            raise limits.limit_error(self._name_bytes, limits.MAX_NAME_BYTES, "bytes of names or more", self._file.path)

    def _make_name(self, keys: _Keys) -> str:
        """Return the name of a leaf, and count it towards the limit. A leaf at the root is named after the file."""
        name = ".".join(keys) if keys else os.path.splitext(os.path.basename(self._file.path))[0]
        self._name_bytes += len(name)
        return name

    def _read_key(self) -> str:
        kind, number = self._cursor.read_header()
        if kind == "value":
            return str(number)
        if kind not in ("text", "bytes") or number > limits.MAX_KEY_BYTES:
            raise ValueError("a key that is no name or number")
        return self._cursor.read_bytes(number).decode("utf-8", "surrogateescape")

    def _expect_key(self, key: str) -> None:
        self._count_item()
        if self._read_key() != key:
            raise ValueError(f'a chunked array lacks the key "{key}"')

    def _read_plain_value(self, kind: _Kind, number: Any) -> Any:
        """Return the number or string whose header has just been read. A long string is only described."""
        if kind == "value":
            return number
        self.has_bytes |= kind == "bytes"
        if self._is_sample or number > limits.MAX_TEXT_BYTES:
            self._cursor.offset += number
            return f"<{number} bytes>"
        data = self._cursor.read_bytes(number)
        return data.decode(errors="surrogateescape") if kind == "text" else data

    def _read_array(self, end: int) -> _StoredArray:
        array = _parse_array(self._cursor, self._file, end)
        self.is_flax = True
        return array

    def _read_chunked_array(self) -> _StoredArray:
        """Parse the map in which Flax stores a large array. If the file ends in it, the earlier chunks still read."""
        cursor = self._cursor
        self.is_flax = True
        cursor.expect("value")
        self._expect_key("shape")
        sizes = []
        for axis in range(cursor.expect("map", at_most=limits.MAX_RANK)):
            self._expect_key(str(axis))
            sizes.append(_read_axis_size(cursor))
        shape = tuple(sizes)

        self._expect_key("chunks")
        chunks: list[_StoredArray] = []
        for position in range(cursor.expect("map")):
            if chunks and cursor.offset >= self._file.size:
                chunks.append(_make_lost_chunk(chunks, shape, cursor.offset))
                cursor.offset += chunks[-1].size_bytes
                break
            self._expect_key(str(position))
            size = cursor.expect("extension")
            if cursor.read_bytes(1)[0] != _ARRAY:
                raise ValueError("a chunk is no array")
            chunks.append(self._read_array(end=cursor.offset + size))
        return _join_chunks(chunks, shape)

    def _add_array(self, keys: _Keys, array: _StoredArray) -> None:
        name = self._make_name(keys)
        self.arrays.append((name, array.make_entry(name)))


class _EndOfSampleError(Exception):
    """The end of a walk that only samples the file, once it has seen enough."""


class _StoredArray(NamedTuple):
    """An array's dtype and shape, and the range of `source` that holds its values."""

    dtype: str
    shape: Shape
    source: ByteSource
    offset_bytes: int
    size_bytes: int
    source_position: int = 0
    """Roughly where `source` lies in the file. The chunks of a chunked array make a source of their own."""

    @property
    def item_bytes(self) -> int:
        """The size of one value, or 0 for a dtype that ckptool cannot read as raw values."""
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


def _read_axis_size(cursor: _Cursor) -> int:
    """Read one number of a shape."""
    size = cursor.expect("value")
    if type(size) is not int or size < 0:
        raise ValueError(f"an axis of size {size}")
    return size


def _parse_array(cursor: _Cursor, file: ByteSource, end: int) -> _StoredArray:
    """Parse the list `[shape, dtype, bytes]` that ends at the offset `end`, and leave the cursor there."""
    if cursor.expect("list") != 3:
        raise ValueError("an array is not [shape, dtype, bytes]")
    rank = cursor.expect("list", at_most=limits.MAX_RANK)
    shape = tuple(_read_axis_size(cursor) for _ in range(rank))
    dtype = cursor.read_bytes(cursor.expect("text", "bytes", at_most=64)).decode("ascii")
    size = cursor.expect("bytes", "text")
    if cursor.offset + size != end:
        raise ValueError("an array does not end where its header says")
    cursor.offset = end
    return _StoredArray(dtype, shape, source=file, offset_bytes=end - size, size_bytes=size)


def _make_lost_chunk(chunks: list[_StoredArray], shape: Shape, offset: int) -> _StoredArray:
    """Return a chunk at `offset`, past the end of the file, that stands for all that `chunks` lack of `shape`."""
    first = chunks[0]
    lost_bytes = prod(shape) * first.item_bytes - sum(chunk.size_bytes for chunk in chunks)
    return first._replace(shape=(), offset_bytes=offset, size_bytes=max(1, lost_bytes))


def _join_chunks(chunks: list[_StoredArray], shape: Shape) -> _StoredArray:
    """Return the array of `shape` whose flattened values are those of `chunks`, one after another."""
    if len({chunk.dtype for chunk in chunks}) != 1:
        raise ValueError("the chunks of an array have no common dtype")
    first = chunks[0]
    parts = [SubSource(chunk.source, chunk.offset_bytes, chunk.size_bytes) for chunk in chunks]
    source = ConcatenatedSource(first.source.path, parts)
    return _StoredArray(
        first.dtype, shape, source=source, offset_bytes=0, size_bytes=source.size, source_position=first.offset_bytes
    )


class _Cursor:
    """A position in msgpack data. Setting `offset` skips bytes without reading them."""

    def __init__(self, source: ByteSource) -> None:
        self.offset = 0
        self._source = source
        self._buffer = b""
        self._buffer_offset = 0

    def read_bytes(self, size: int) -> bytes:
        """Return the next `size` bytes, and move past them."""
        position = self.offset - self._buffer_offset
        if position < 0 or position + size > len(self._buffer):
            ahead_bytes = min(_BUFFER_BYTES, self._source.size - self.offset)
            self._buffer = self._source.read(self.offset, max(size, ahead_bytes))
            self._buffer_offset = self.offset
            position = 0
        self.offset += size
        return self._buffer[position : position + size]

    def read_header(self) -> tuple[_Kind, Any]:
        """Return the kind of the next item, with its value if it is a number or a constant, and else its length."""
        position = self.offset - self._buffer_offset
        if 0 <= position < len(self._buffer):
            first = self._buffer[position]
            self.offset += 1
        else:
            first = self.read_bytes(1)[0]
        if first < 0x80:
            return "value", first
        if first >= 0xE0:
            return "value", first - 0x100
        if first < 0x90:
            return "map", first & 0x0F
        if first < 0xA0:
            return "list", first & 0x0F
        if first < 0xC0:
            return "text", first & 0x1F
        if first in _HEADERS_WITH_NUMBER:
            kind, number = _HEADERS_WITH_NUMBER[first]
            return kind, number.unpack(self.read_bytes(number.size))[0]
        if first in _CONSTANTS:
            return "value", _CONSTANTS[first]
        if 0xD4 <= first <= 0xD8:
            return "extension", 2 ** (first - 0xD4)
        raise ValueError(f"{first:#x} starts no value")

    def expect(self, *kinds: _Kind, at_most: int | None = None) -> Any:
        """Read a header that must be of one of `kinds`, and return its value or length, which `at_most` bounds."""
        kind, number = self.read_header()
        if kind not in kinds or (at_most is not None and number > at_most):
            raise ValueError(f"a {kind} header that does not belong here")
        return number
