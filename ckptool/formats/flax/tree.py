"""This module walks the msgpack tree of a Flax file, and names its leaves. Older Orbax checkpoints have one too."""

from __future__ import annotations

import os
import struct
from contextlib import suppress
from typing import Any, TypeAlias

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.formats.flax.arrays import StoredArray, join_chunks, make_lost_chunk, read_array, read_axis_size
from ckptool.formats.flax.msgpack import Cursor, Kind
from ckptool.storage.files import File
from ckptool.tables.table import Entry

_Keys: TypeAlias = tuple[str, ...]
"""These are the keys that lead from the root of the tree to a node."""

# These are the types of msgpack extension. Only Orbax writes tuples.
_ARRAY = 1
_COMPLEX = 2
_SCALAR = 3
_TUPLE = 4
_TIMESTAMP = 255

_ARRAY_START = bytes([_ARRAY, 0x93])
"""The type of the extension, and the header of its list of three."""
_CHUNKED_ARRAY_KEY = "__msgpack_chunked_array__"
_MAX_SAMPLE_ITEMS = 20_000


class _EndOfSampleError(Exception):
    """A walk that only samples the file has seen enough."""


class Tree:
    """The leaves of one file with their names, in stored order, as far as the file could be followed."""

    def __init__(self, file: File, sample: bool) -> None:
        self.arrays: list[tuple[str, Entry]] = []
        self.values: list[tuple[str, Any]] = []
        self.problems: list[CkptoolError] = []
        self.complete = False
        self.is_flax = False
        """It is set once an array is found. msgpack has no signature, and many other files parse as it for a while."""
        self.has_bytes = False
        """Whether a leaf is a string of bytes, as the arrays of msgpack-numpy and others are."""
        self._file = file
        self._is_sample = sample
        self._cursor = Cursor(file)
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

    def _read_plain_value(self, kind: Kind, number: Any) -> Any:
        """Return the number or string whose header has just been read. A long string is only described."""
        if kind == "value":
            return number
        self.has_bytes |= kind == "bytes"
        if self._is_sample or number > limits.MAX_TEXT_BYTES:
            self._cursor.offset += number
            return f"<{number} bytes>"
        data = self._cursor.read_bytes(number)
        return data.decode(errors="surrogateescape") if kind == "text" else data

    def _read_array(self, end: int) -> StoredArray:
        array = read_array(self._cursor, self._file, end)
        self.is_flax = True
        return array

    def _read_chunked_array(self) -> StoredArray:
        """Parse the map in which Flax stores a large array. If the file ends in it, the earlier chunks still read."""
        cursor = self._cursor
        self.is_flax = True
        cursor.expect("value")
        self._expect_key("shape")
        sizes = []
        for axis in range(cursor.expect("map", at_most=limits.MAX_RANK)):
            self._expect_key(str(axis))
            sizes.append(read_axis_size(cursor))
        shape = tuple(sizes)

        self._expect_key("chunks")
        chunks: list[StoredArray] = []
        for position in range(cursor.expect("map")):
            if chunks and cursor.offset >= self._file.size:
                chunks.append(make_lost_chunk(chunks, shape, cursor.offset))
                cursor.offset += chunks[-1].size_bytes
                break
            self._expect_key(str(position))
            size = cursor.expect("extension")
            if cursor.read_bytes(1)[0] != _ARRAY:
                raise ValueError("a chunk is no array")
            chunks.append(self._read_array(end=cursor.offset + size))
        return join_chunks(chunks, shape)

    def _add_array(self, keys: _Keys, array: StoredArray) -> None:
        name = self._make_name(keys)
        self.arrays.append((name, array.make_entry(name)))


def read_tree(file: File, sample: bool = False) -> Tree:
    """Walk the file. With `sample`, go only as far as it takes to tell whether Flax wrote it."""
    tree = Tree(file, sample)
    tree.walk()
    return tree


def is_other_msgpack(file: File) -> bool:
    """Return whether the file is whole msgpack values from end to end, with nothing that starts as Flax's arrays do."""
    cursor = Cursor(file)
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
