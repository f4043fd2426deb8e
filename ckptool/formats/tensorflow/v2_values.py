"""This module reads V2's strings and variants, which are no plain arrays. Each has its own kind of checksum."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import TYPE_CHECKING, Literal, NamedTuple

from ckptool.errors import CorruptError
from ckptool.formats.protobuf.wire import read_varint
from ckptool.formats.tensorflow.sstable import mask
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.read_context import get_read_context
from ckptool.storage.sources import SubSource
from ckptool.tables.checksums import CRC32C, Checksum, PartialCrc
from ckptool.tables.pieces import BytesPiece
from ckptool.tensors.dtypes import string_array

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_ByteOrder = Literal["little", "big"]


class _CustomChecksumPiece(BytesPiece):
    """A piece whose stored CRC is not that of its bytes as they lie, so that `check` has to compute it."""

    stored_checksum: Checksum

    def _extend_crc(self, crc: int, start: int, stop: int) -> int:
        """Return `crc` continued over the piece's bytes from `start` to `stop`."""
        return self.stored_checksum.extend(crc, self.offset_bytes + start, self.offset_bytes + stop)


class VariantPiece(_CustomChecksumPiece):
    """Opaque values, such as an iterator's state. Each is stored as a length, a message and the CRC so far."""

    def check(self, spans: Sequence[PartialCrc]) -> None:
        crc = 0
        for start, size in self._iter_messages():
            crc = CRC32C.compute(size.to_bytes(8, "little"), crc)
            crc = self._extend_crc(crc, start, start + size + 4)
        if crc != self.stored_checksum.expected:
            raise self.stored_checksum.mismatch_error()

    def read_type_name(self) -> str:
        """Return the name of the first value's type, or an empty string if it has none."""
        start, size = next(self._iter_messages())
        with translate_parser_errors(self.file, "variant"):
            message = SubSource(self.data, start, min(size, 1024)).stream()
            if message.read(1) != b"\x0a":  # This is the tag of the first field, which holds the name.
                return ""
            return message.read(min(read_varint(message), 1024)).decode()

    def _iter_messages(self) -> Iterator[tuple[int, int]]:
        """Yield the offset and size of each value's message."""
        stream = self.data.stream()
        with translate_parser_errors(self.file, "variant"):
            for _ in range(prod(self.shape)):
                size = read_varint(stream)
                self.data.require_range(stream.tell(), size + 4)
                yield stream.tell(), size
                stream.seek(size + 4, os.SEEK_CUR)


class _SeekPoint(NamedTuple):
    """A string from which reading can begin: its number, and where its length and its text lie."""

    first_string: int
    length_offset: int
    text_offset: int
    """It counts from the start of the first string's text."""


class _StringIndex(NamedTuple):
    """What one pass over the lengths of a piece's strings has found."""

    seek_points: list[_SeekPoint]
    lengths_end: int
    lengths_crc: int


class StringPiece(_CustomChecksumPiece):
    """Strings, stored as all their lengths in varints, the CRC of those, and then all their text."""

    big_endian: bool = False
    index: _StringIndex | None = None

    def check(self, spans: Sequence[PartialCrc]) -> None:
        checksum_matches = get_read_context().checksum_matches
        if checksum_matches.get(self):
            return
        index = self._load_index()
        if self._extend_crc(index.lengths_crc, index.lengths_end, self.nbytes) != self.stored_checksum.expected:
            raise self.stored_checksum.mismatch_error()
        checksum_matches[self] = True

    def read_run(self, start: int, stop: int) -> Array:
        import numpy as np

        index = self._load_index()
        point = index.seek_points[bisect_right(index.seek_points, start, key=lambda point: point.first_string) - 1]
        parts = [lengths for _, _, lengths in self._iter_lengths(point.length_offset, stop - point.first_string)]
        edges = np.concatenate([np.zeros(1, np.uint64), *parts]).cumsum()[start - point.first_string :]
        text_start = index.lengths_end + 4 + point.text_offset + int(edges[0])
        data = self.data.read(text_start, int(edges[-1] - edges[0]))
        return string_array([data[begin:end] for begin, end in pairwise((edges - edges[0]).tolist())])

    def _iter_lengths(self, offset: int, count: int) -> Iterator[tuple[int, int, Array]]:
        """Yield `count` lengths from `offset` on, in batches, each after the offsets at which it begins and ends."""
        from ckptool.formats.protobuf import varints

        batches = varints.iter_batches(SubSource(self.data, 0, min(self.nbytes, offset + 10 * count)), offset)
        while count:
            offset, data = next(batches, (0, None))
            if data is None:
                raise CorruptError("it has fewer strings than its shape needs", path=self.file)
            ends = varints.find_ends(data)[:count]
            yield offset, offset + int(ends[-1]) + 1, varints.decode(data, ends, 8)
            count -= len(ends)

    def _load_index(self) -> _StringIndex:
        """Return the index of the strings. The first call builds it, and checks the CRC of their lengths."""
        if self.index is None:
            order: _ByteOrder = "big" if self.big_endian else "little"
            seek_points = []
            count = text_bytes = end = crc = 0
            for offset, end, lengths in self._iter_lengths(0, prod(self.shape)):  # noqa: B007
                seek_points.append(_SeekPoint(first_string=count, length_offset=offset, text_offset=text_bytes))
                count += len(lengths)
                text_bytes += sum(lengths.tolist())
                crc = CRC32C.compute(_encode_lengths_for_crc(lengths, order), crc)
            stored = int.from_bytes(self.data.read(end, 4), order)
            if stored != mask(crc) or end + 4 + text_bytes != self.nbytes:
                raise self.stored_checksum.mismatch_error()
            self.index = _StringIndex(seek_points, lengths_end=end, lengths_crc=crc)
        return self.index


def _encode_lengths_for_crc(lengths: Array, order: _ByteOrder) -> bytes:
    """Return the bytes that the CRC covers: each length as a uint32, or as a uint64 where that is too small."""
    if lengths.max() < 2**32:
        return lengths.astype(">u4" if order == "big" else "<u4").tobytes()
    return b"".join(length.to_bytes(4 if length < 2**32 else 8, order) for length in lengths.tolist())
