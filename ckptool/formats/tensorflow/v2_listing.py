"""Builds the table of a V2 checkpoint from its index.

Numbers lie raw in the data files. Strings and variants do not, and each has a piece with its own kind of checksum.
"""

from __future__ import annotations

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from math import prod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError
from ckptool.formats.protobuf.wire import read_varint
from ckptool.formats.shards import ShardName
from ckptool.formats.tensorflow import folders, messages
from ckptool.formats.tensorflow.sstable import V1_FIRST_BYTE, SSTable, mask, unmask
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.read_context import get_read_context
from ckptool.storage.sources import SubSource
from ckptool.storage.system import cached_property
from ckptool.tables.checksums import CRC32C, Checksum, PartialCrc
from ckptool.tables.pieces import BytesPiece, StridedPiece
from ckptool.tables.table import BrokenPiece, Entry, Piece, Table, count_values
from ckptool.tensors.dtypes import DTYPES, string_array
from ckptool.tensors.selection import Shape

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_ByteOrder = Literal["little", "big"]

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_SAMPLED_CHECKSUMS = 16
_MAX_SAMPLED_BYTES = 32 * 1024 * 1024


def read_table(index: File) -> Table:
    """Return the table of the V2 checkpoint that has this index."""
    return _IndexReader(index).read_table()


class _IndexReader:
    """A reader of the index of one V2 checkpoint, which TensorFlow calls a bundle."""

    def __init__(self, index: File) -> None:
        self._index = index
        path = index.path
        limits.require_within(self._index.size, limits.MAX_HEADER_BYTES, "bytes of index", path)
        self._sstable = SSTable(self._index)
        # One record is the header, and one more is enough to show that the limit is passed.
        self._records = dict(islice(self._sstable.iter_items(), limits.MAX_TENSORS + 2))
        limits.require_within(len(self._records) - 1, limits.MAX_TENSORS, "tensors or more", path)
        if b"" not in self._records:
            raise self._sstable.damage or CorruptError("the index has no header", path=path)
        if self._records[b""][:1] == V1_FIRST_BYTE:
            raise UnsupportedError("this is a V1 file, not the index of a V2 checkpoint", path=path)
        header = messages.parse("Header", self._records.pop(b""), path)
        messages.check_version(header.version, path)
        if not 0 <= header.num_shards <= limits.MAX_SHARDS:
            raise CorruptError(
                f"the index claims {header.num_shards} data files, and the limit is {limits.MAX_SHARDS}", path=path
            )
        prefix = folders.prefix_of(path)
        self._data_files = [
            File(index.store, str(ShardName.numbered(f"{prefix}.data", number, header.num_shards)))
            for number in range(header.num_shards)
        ]
        self._needed_bytes = [0] * header.num_shards
        self._big_endian = header.endianness == 1
        self._checksums: list[Checksum] = []
        self._slice_keys: set[bytes] = set()
        self._explain = lambda: self._mismatch_hint
        """The one function that all the checksums share, and call if they fail."""

    def read_table(self) -> Table:
        """Return the checkpoint's table. It can be called only once, since it frees the index's records."""
        # Slice keys start with a NUL, and so sort first; going backwards meets their tensors before them.
        keys = [key for key in reversed(self._records) if key[0] != 0]
        keys += [key for key in reversed(self._records) if key[0] == 0]
        found = {}
        for key in keys:
            if key not in self._slice_keys:  # Making a tensor's entry adds the keys of its slices to that set.
                found[key] = self._make_entry(key)
        entries = {messages.decode_name(key): found[key] for key in found if key not in self._slice_keys}
        self._records.clear()
        return Table(
            format="tf2",
            entries=entries,
            files=[self._index, *self._data_files],
            read_metadata=lambda: self._read_metadata(entries),
            problems=list(self._iter_problems()),
            complete=self._sstable.damage is None,
        )

    def _make_entry(self, key: bytes) -> Entry:
        path = self._index.path
        record = messages.parse("Entry", self._records[key], path)
        dtype = messages.dtype_name(record.dtype)
        shape = messages.shape_of(record.shape)
        count_values(shape, path, messages.decode_name(key))
        error: CkptoolError | None = None
        if dtype not in DTYPES:
            error = UnsupportedError(f"values of dtype {dtype} are opaque and cannot be decoded", path=path)
        if not record.slice:
            piece = self._make_piece(record, dtype, (0,) * len(shape), shape)
            return Entry(dtype, shape, (piece,), nbytes=record.size, error=error)

        pieces: list[Piece] = []
        nbytes = 0
        for start, box, slice_key in messages.iter_slices(key, record, shape, path):
            self._slice_keys.add(slice_key)
            if slice_key not in self._records:
                lost = MissingError("a slice that the index lists is missing from it", path=path)
                pieces.append(BrokenPiece(path, start, box, lost))
                continue
            part = messages.parse("Entry", self._records[slice_key], path)
            if (part.dtype, messages.shape_of(part.shape)) != (record.dtype, box):
                error = CorruptError("a stored slice disagrees with the tensor's dtype or shape", path=path)
            pieces.append(self._make_piece(part, dtype, start, box))
            nbytes += part.size
        return Entry(dtype, shape, pieces, nbytes=nbytes, error=error)

    def _make_piece(self, record: Any, dtype: str, start: Shape, shape: Shape) -> Piece:
        """Return the piece that a record of the index describes: a whole tensor, or one slice of it."""
        path = self._index.path
        shard = record.shard_id
        offset = record.offset
        size = record.size
        if not 0 <= shard < len(self._data_files) or offset < 0 or size < 0:
            return BrokenPiece(path, start, shape, CorruptError("its place is in no data file", path=path))
        file = self._data_files[shard]
        self._needed_bytes[shard] = max(self._needed_bytes[shard], offset + size)
        checksum = Checksum(file, offset, size, expected=unmask(record.crc), crc=CRC32C, explain=self._explain)
        count = count_values(shape, path)
        if dtype not in DTYPES:
            piece_class = _VariantPiece if dtype == "variant" else BytesPiece
            return piece_class(
                file.path, start, shape, source=file, offset_bytes=offset, nbytes=size, stored_checksum=checksum
            )
        # A string takes at least the one byte that gives its length.
        size_fits = size >= count if dtype == "string" else size == count * DTYPES[dtype].item_bytes
        if not size_fits:
            error = CorruptError(f"the index gives {size} bytes for {dtype} of shape {list(shape)}", path=path)
            return BrokenPiece(path, start, shape, error)
        if dtype == "string":
            return _StringPiece(
                file=file.path,
                start=start,
                shape=shape,
                source=file,
                offset_bytes=offset,
                nbytes=size,
                stored_checksum=checksum,
                big_endian=self._big_endian,
            )
        self._checksums.append(checksum)
        # Nearly every record takes this path, and each keyword would cost a search through the fields.
        return StridedPiece(
            file.path, start, shape, file, offset, dtype, big_endian=self._big_endian, stored_checksum=checksum
        )

    def _iter_problems(self) -> Iterator[CkptoolError]:
        if self._sstable.damage:
            yield self._sstable.damage
        for file, needed in zip(self._data_files, self._needed_bytes, strict=True):
            if error := file.missing_bytes_error(needed):
                yield error

    @cached_property
    def _mismatch_hint(self) -> str | None:
        """Advice for a failed checksum, if a sample shows that nearly all of them fail.

        One bad checksum is damage, but so many mean that the files do not belong together.
        """
        usable = [
            checksum
            for checksum in self._checksums
            if 0 < checksum.size <= _MAX_SAMPLED_BYTES
            and not checksum.source.missing_bytes_error(checksum.offset + checksum.size)
        ]
        # Counters and hyperparameters are often equal in two saves, so they say little.
        if any(checksum.size > 8 for checksum in usable):
            usable = [checksum for checksum in usable if checksum.size > 8]
        sample = usable[:: max(1, len(usable) // _SAMPLED_CHECKSUMS)]
        failed = sum(not checksum.matches() for checksum in sample)
        if failed < max(2, 0.75 * len(sample)):
            return None
        return (
            f"{failed} of {len(sample)} tensors sampled fail too: "
            "the index and the data files probably come from different saves."
        )

    def _read_metadata(self, entries: dict[str, Entry]) -> dict[str, Any]:
        metadata = folders.read_step(entries)
        metadata |= {"data_files": len(self._data_files), "byte_order": "big" if self._big_endian else "little"}
        # These lie in the data files, whose damage is reported apart.
        with suppress(CorruptError, MissingError):
            variants = {}
            for name, entry in entries.items():
                piece = entry.pieces[0] if entry.pieces else None
                if isinstance(piece, _VariantPiece) and 0 not in piece.shape:
                    variants[name] = piece.read_type_name()
            if variants:
                metadata["variant_types"] = variants
            graph = entries.get(_OBJECT_GRAPH)
            if graph and graph.dtype == "string" and graph.shape == ():
                metadata["variable_names"] = self._parse_variable_names(graph.pieces[0].read(()).item())
        return metadata

    def _parse_variable_names(self, graph: bytes) -> dict[str, str]:
        """Return the name that each variable had in the program, by its key in the checkpoint."""
        names = {}
        for node in messages.parse("Graph", graph, self._index.path).node:
            for attribute in node.attribute:
                if attribute.full_name:
                    names[messages.decode_name(attribute.checkpoint_key)] = messages.decode_name(attribute.full_name)
        return names


class _CustomChecksumPiece(BytesPiece):
    """A piece whose stored CRC is not that of its bytes as they lie, so that `check` has to compute it."""

    stored_checksum: Checksum

    def _extend_crc(self, crc: int, start: int, stop: int) -> int:
        """Return `crc` continued over the piece's bytes from `start` to `stop`."""
        return self.stored_checksum.extend(crc, self.offset_bytes + start, self.offset_bytes + stop)


class _VariantPiece(_CustomChecksumPiece):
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
    """The offset from the start of the first string's text."""


class _StringIndex(NamedTuple):
    """What one pass over the lengths of a piece's strings has found."""

    seek_points: list[_SeekPoint]
    lengths_end: int
    lengths_crc: int


class _StringPiece(_CustomChecksumPiece):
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
