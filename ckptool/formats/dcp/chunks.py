"""Reads the chunks of a DCP folder. A chunk is the box of a tensor that one rank saved.

Each lies in a byte range of a data file. The range is itself a torch.save or safetensors file, and is opened when the
chunk is first read.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError
from ckptool.formats import safetensors
from ckptool.formats.dcp.hugging_face import read_chunk_starts
from ckptool.formats.torch.containers import Container, open_container
from ckptool.formats.torch.pieces import ViewPiece, get_decoded_dtype
from ckptool.formats.torch.tensors import describe_tensor
from ckptool.formats.unpickling.pickle_objects import PickledObject
from ckptool.storage.caching import ByteCache
from ckptool.storage.files import File
from ckptool.storage.sources import ByteSource, SubSource
from ckptool.storage.store import Extent
from ckptool.storage.zip_archive import Member, ZipArchive
from ckptool.tables.checksums import CRC32, Checksum, PartialCrc
from ckptool.tables.pickle_globals import PickleGlobals, list_dangerous_globals, warn_of_dangerous_globals
from ckptool.tables.table import Entry, Piece, Table
from ckptool.tensors.selection import Region, Shape

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_MAX_FRAME_BYTES = 4096
"""An archive with more than this around its values is no plain tensor's."""
_DESCRIPTOR_SIGNATURE = b"PK\x07\x08"
_CRC_BYTES = 4
_CRC_TO_NAME_BYTES = 30
"""In the zip directory, a member's CRC begins this far before its name."""

_CONTAINER_BYTES = 64 * 1024
"""The torch.save file of one chunk takes no more than this beside its values."""
_MAX_CACHED_BYTES = 64 * 1024 * 1024
_SAFETENSORS_LENGTH_BYTES = 8

_FILE_ERRORS = (CorruptError, MissingError, UnsupportedError)


class ByteRange(Struct, frozen=True):
    """The place in a data file of one chunk, or of one item that is no tensor."""

    file: File
    offset: int
    length: int
    transforms: tuple[str, ...]
    """The stream extensions through which the bytes were written, such as `stream.zstd/1`."""


class Chunk(Piece):
    """A chunk as the metadata describes it. It passes reads on to the piece in its byte range."""

    opener: RangeOpener
    byte_range: ByteRange
    tensor_name: str
    dtype: str
    nbytes: int
    """The size of its values, or 0 if its dtype is unknown."""
    stored: Piece | None = None
    """The piece in the byte range, once that has been opened."""

    @property
    def is_safetensors(self) -> bool:
        """Whether the range is as long as the values alone, which leaves no room for torch.save's archive."""
        return self.byte_range.length == self.nbytes and not self.byte_range.transforms

    def read(self, region: Region) -> Array:
        return self._open().read(region)

    def read_with_crc(self, region: Region) -> tuple[Array, PartialCrc | None]:
        return self._open().read_with_crc(region)

    def checksum(self) -> Checksum | None:
        return self._open().checksum()

    def crc_of_values(self) -> int | None:
        return self._open().crc_of_values()

    def check(self, spans: Sequence[PartialCrc]) -> None:
        self._open().check(spans)

    @property
    def has_checksum(self) -> bool:
        # A chunk that does not open must fail the read of its own tensor, and not a question about all tensors.
        with suppress(*_FILE_ERRORS):
            return self._open().has_checksum
        return False

    def damage(self) -> CkptoolError | None:
        byte_range = self.byte_range
        max_ratio = limits.MAX_ZSTD_RATIO if byte_range.transforms else 1
        is_too_short = self.nbytes > byte_range.length * max_ratio + limits.MAX_UNSTORED_BYTES
        # A quantized subclass rightly takes less room than its values.
        if is_too_short and not self.find_decoding_error():
            return CorruptError(f"{byte_range.length} bytes cannot hold a chunk of {self.nbytes}", path=self.file)
        return byte_range.file.missing_bytes_error(byte_range.offset + byte_range.length)

    @property
    def position(self) -> int:
        return self.byte_range.offset

    def locate(self, nbytes: int) -> Sequence[Extent]:
        start = self.byte_range.offset
        if self.is_safetensors:
            with suppress(CkptoolError):  # Reading the chunk will report it.
                start += self._open().position
            return ((self.file, start, start + nbytes),)
        stop = start + self.byte_range.length
        if self.byte_range.file.is_remote:
            # An archive takes several reads. As two extents, it comes in one request even if it has no neighbour.
            return (self.file, start, start + 1), (self.file, start + 1, stop)
        return ((self.file, start, stop),)

    @property
    def axes(self) -> Sequence[int]:
        # A chunk that is decompressed whole reads as fast in any order.
        if not self.byte_range.transforms and not self.damage():
            with suppress(*_FILE_ERRORS):  # Reading the chunk will report these.
                return self._open().axes
        return range(len(self.shape))

    @property
    def sequential(self) -> bool:
        return bool(self.byte_range.transforms)

    def find_decoding_error(self) -> UnsupportedError | None:
        """Open the chunk, and return why its values cannot be decoded. Damage is left for a read to report."""
        with suppress(*_FILE_ERRORS):
            stored = self._open()
            if isinstance(stored, _UndecodablePiece):
                return stored.error
        return None

    def _open(self) -> Piece:
        """Return the piece in the byte range."""
        if self.stored is None:
            self.stored = self._open_safetensors() if self.is_safetensors else self._open_torch_file()
        return self.stored

    def _open_safetensors(self) -> Piece:
        return self._require_match(self.opener.find_safetensors_chunk(self.byte_range, self.tensor_name, self.start))

    def _open_torch_file(self) -> Piece:
        archive = self.opener.open_range(self.byte_range, self.nbytes)
        return self.opener.templates.match(archive, self.dtype, self.shape) or self._parse_torch_file(archive)

    def _parse_torch_file(self, archive: SubSource) -> Piece:
        """Return the piece in `archive`, and leave a template for like chunks if it is a plain and harmless one."""
        # The folder's globals leave the chunks out, or they would depend on which of them had been read.
        found_globals = PickleGlobals()
        try:
            container = open_container(archive, found_globals)
        finally:
            dangers = list_dangerous_globals(found_globals)
            warn_of_dangerous_globals(self.file, dangers)
        if container.damage or type(container.root) is not PickledObject:
            raise CorruptError(f"the chunk at byte {self.byte_range.offset} is damaged", path=self.file)
        entry = describe_tensor(container, container.root)
        if isinstance(entry.error, UnsupportedError):
            # The hint would speak of inner tensors, which are listed only in a torch.save file.
            error = UnsupportedError(entry.error.cause, path=self.file)
            checksums = [storage.checksum for storage in container.storages.values() if storage.checksum]
            return _UndecodablePiece(self.file, self.start, self.shape, error=error, checksums=checksums)
        piece = self._require_match(entry)
        if container.kind == "zip" and type(piece) is ViewPiece and not dangers:
            self.opener.templates.learn(archive, piece)
        return piece

    def _require_match(self, entry: Entry) -> Piece:
        """Return the piece of `entry`, and refuse it unless it is what the metadata describes."""
        if entry.error:
            raise entry.error
        if entry.dtype != self.dtype or entry.shape != self.shape or entry.reads_as != get_decoded_dtype(self.dtype):
            found = f"{entry.dtype} {list(entry.shape)}"
            expected = f"{self.dtype} {list(self.shape)}"
            hint = "Do the metadata and the data files come from different saves?"
            raise CorruptError(f"a chunk is {found}, but the metadata says {expected}", path=self.file, hint=hint)
        return entry.pieces[0]


class _UndecodablePiece(Piece):
    """A piece whose values cannot be decoded, though the storages behind them can still be checked."""

    error: UnsupportedError
    checksums: list[Checksum]

    def read(self, region: Region) -> Array:
        raise self.error.for_tensor(None)

    def check(self, spans: Sequence[PartialCrc]) -> None:
        for checksum in self.checksums:
            checksum.check()

    @property
    def has_checksum(self) -> bool:
        return bool(self.checksums)


class RangeOpener:
    """The opener of one checkpoint's ranges, which caches the headers and decompressed bytes that reads share."""

    def __init__(self) -> None:
        self._safetensors_headers: dict[tuple[File, int], tuple[Table, dict[str, Shape]]] = {}
        """The table and the chunks' starts of each safetensors file, by its data file and offset."""
        self._decompressed: ByteCache[memoryview] = ByteCache(_MAX_CACHED_BYTES)
        self.templates = _Templates()

    def open_container(self, byte_range: ByteRange, found_globals: PickleGlobals, max_value_bytes: int) -> Container:
        """Parse a range that torch.save wrote."""
        return open_container(self.open_range(byte_range, max_value_bytes), found_globals)

    def open_range(self, byte_range: ByteRange, max_value_bytes: int) -> SubSource:
        """Return the content of a range. `max_value_bytes` bounds the values that a compressed one may hold."""
        file = byte_range.file
        transforms = byte_range.transforms
        file.require_range(byte_range.offset, byte_range.length)
        if not transforms:
            return SubSource(file, byte_range.offset, byte_range.length)
        if len(transforms) > 1 or not transforms[0].startswith("stream.zstd/1"):
            cause = f"it is stored through {', '.join(transforms)}, and only stream.zstd/1 can be undone"
            raise UnsupportedError(cause, path=file.path)
        capacity = min(max_value_bytes + _CONTAINER_BYTES, byte_range.length * limits.MAX_ZSTD_RATIO)
        content = _DecompressedSource(self, byte_range, capacity)
        return SubSource(content, 0, content.size)

    def find_safetensors_chunk(self, byte_range: ByteRange, name: str, start: Shape) -> Entry:
        """Return the entry of the chunk of tensor `name` at `start`, from the safetensors file in the range."""
        file = byte_range.file
        key = (file, byte_range.offset)
        if key not in self._safetensors_headers:
            file.require_range(byte_range.offset, _SAFETENSORS_LENGTH_BYTES)
            # No size is recorded. A window without an end leaves it to the file to say that it is cut short.
            table = safetensors.read_table(SubSource(file, byte_range.offset, 2**63))
            self._safetensors_headers[key] = (table, read_chunk_starts(file.path, table))
        table, starts = self._safetensors_headers[key]
        if starts.get(name) != start:
            raise CorruptError(f"the file lacks the chunk at {list(start)}", path=file.path)
        return table.entries[name]

    def read_decompressed(self, byte_range: ByteRange, capacity: int) -> memoryview:
        """Return the content of a compressed range, which may take up to `capacity` bytes."""
        nbytes = max(capacity, _CONTAINER_BYTES)  # Many tiny ranges must not pile up.
        return self._decompressed.get_or_make(byte_range, nbytes, lambda: _decompress(byte_range, capacity))


class _DecompressedSource(ByteSource):
    """A compressed range, read through the opener's cache so that it does not stay in memory afterwards."""

    def __init__(self, opener: RangeOpener, byte_range: ByteRange, capacity: int) -> None:
        self.path = byte_range.file.path
        self.size = len(opener.read_decompressed(byte_range, capacity))
        self._opener = opener
        self._byte_range = byte_range
        self._capacity = capacity

    def _fill(self, offset: int, buffer: memoryview) -> None:
        self._byte_range.file.require_unchanged()
        data = self._opener.read_decompressed(self._byte_range, self._capacity)
        buffer[:] = data[offset : offset + len(buffer)]


def _decompress(byte_range: ByteRange, capacity: int) -> memoryview:
    import cramjam
    import numpy as np

    path = byte_range.file.path
    try:
        # Unlike a bytearray, an empty array takes memory only as it is filled.
        stored = np.empty(byte_range.length, np.uint8)
        output = np.empty(capacity, np.uint8)
    except MemoryError as error:
        raise UnsupportedError(f"a compressed chunk of {capacity} bytes does not fit in memory", path=path) from error
    byte_range.file.read_into(byte_range.offset, stored.data)
    try:
        size = cramjam.zstd.decompress_into(stored.data, output.data)
    except cramjam.DecompressionError as error:
        if "failed to write whole buffer" in str(error):
            cause = f"a compressed chunk holds over {capacity} bytes, which is more than a plain tensor of its shape"
            raise UnsupportedError(cause, path=path) from error
        raise CorruptError(f"damaged compressed data ({error})", path=path) from error
    output.resize(size, refcheck=False)  # This gives back the address space that was not needed.
    return output.data


class _Templates:
    """One checkpoint's templates, by the dtype and shape of a chunk and the length of its archive.

    Comparing a chunk's torch.save archive with one that has been parsed is many times as fast as parsing it. The
    archives of like chunks are equal byte for byte, but for the values, an id and the CRCs of those two. One that
    differs anywhere else is parsed in full, so damage is reported as it would be without a template.
    """

    def __init__(self) -> None:
        self._templates: dict[tuple[str, Shape, int], ArchiveTemplate | None] = {}
        self._parsed: set[tuple[str, Shape, int]] = set()

    def match(self, archive: SubSource, dtype: str, shape: Shape) -> ViewPiece | None:
        """Return the piece in `archive`, or None if it has to be parsed."""
        template = self._templates.get((dtype, shape, archive.size))
        return template.match(archive) if template else None

    def learn(self, archive: SubSource, piece: ViewPiece) -> None:
        """Note that parsing `archive` gave `piece`. A template costs some reads, so only a second like one gives it."""
        key = (piece.dtype, piece.shape, archive.size)
        if key in self._parsed and key not in self._templates:
            with suppress(CorruptError):  # The damage is in a member that reading the values does not need.
                self._templates[key] = _make_template(archive, piece)
        self._parsed.add(key)


class ArchiveTemplate(Struct, frozen=True):
    """What the archives of like chunks share: the head before the values, and most of the tail after."""

    piece: ViewPiece
    """The piece in the archive that was parsed."""
    head: bytes
    tail_layout: struct.Struct
    """The layout that unpacks the parts of a tail that do not vary."""
    tail_parts: tuple[bytes, ...]
    crc_offset: int
    """The byte of the tail at which the zip directory gives the CRC of the values."""

    def match(self, archive: SubSource) -> ViewPiece | None:
        """Return the piece in `archive`, which is as long as the template, or None if it is laid out otherwise."""
        values_bytes = self.piece.source.size
        head, tail = _read_frame(archive, len(self.head), values_bytes)
        if head != self.head or self.tail_layout.unpack(tail) != self.tail_parts:
            return None
        values = SubSource(archive.source, archive.offset + len(head), values_bytes)
        crc = int.from_bytes(tail[self.crc_offset : self.crc_offset + _CRC_BYTES], "little")
        checksum = Checksum(values, 0, values_bytes, crc, CRC32) if crc else None
        return replace(self.piece, file=values.path, source=values, stored_checksum=checksum)


def _make_template(source: SubSource, piece: ViewPiece) -> ArchiveTemplate | None:
    """Return the template of a zip archive that was found to hold `piece`, or None if it is not as torch writes one."""
    values_bytes = piece.source.size
    if source.size - values_bytes > _MAX_FRAME_BYTES:
        return None
    archive = ZipArchive(source)
    storages = [member for member in archive.members.values() if "/data/" in member.name]
    ids = [member for member in archive.members.values() if member.name.endswith("/.data/serialization_id")]
    if len(storages) != 1 or any(member.method for member in storages + ids) or storages[0].size != values_bytes:
        return None
    head, tail = _read_frame(source, archive.locate(storages[0]), values_bytes)
    varying = []
    for member in storages + ids:
        stop = archive.locate(member) + member.size - len(head) - values_bytes
        spans = _find_varying_spans(tail, member, stop)
        if spans is None:
            return None
        varying += spans
    layout = _skip_spans(len(tail), varying)
    if layout is None:
        return None
    crc_offset = _find_directory_crc(tail, storages[0])
    return ArchiveTemplate(piece, head, layout, layout.unpack(tail), crc_offset)


def _read_frame(archive: SubSource, head_bytes: int, values_bytes: int) -> tuple[bytes, bytes]:
    """Return the bytes before the values, and those after them."""
    tail_offset = head_bytes + values_bytes
    if values_bytes <= _MAX_FRAME_BYTES:
        data = archive.read(0, archive.size)
        return data[:head_bytes], data[tail_offset:]
    return archive.read(0, head_bytes), archive.read(tail_offset, archive.size - tail_offset)


def _find_directory_crc(tail: bytes, member: Member) -> int:
    return tail.rfind(member.stored_name) - _CRC_TO_NAME_BYTES


def _find_varying_spans(tail: bytes, member: Member, stop: int) -> list[range] | None:
    """Return where the tail has the content of a member, which ends at `stop`, and the two copies of its CRC."""
    crc = member.crc.to_bytes(_CRC_BYTES, "little")
    crc_offset = _find_directory_crc(tail, member)
    descriptor = _DESCRIPTOR_SIGNATURE + crc
    if stop < 0 or crc_offset < 0 or not (tail.startswith(descriptor, stop) and tail.startswith(crc, crc_offset)):
        return None
    return [range(max(0, stop - member.size), stop + len(descriptor)), range(crc_offset, crc_offset + _CRC_BYTES)]


def _skip_spans(size: int, spans: list[range]) -> struct.Struct | None:
    """Return the layout that unpacks `size` bytes into those between `spans`, or None if the spans overlap."""
    layout = ""
    position = 0
    for span in sorted(spans, key=lambda span: span.start):
        if span.start < position:
            return None
        layout += f"{span.start - position}s{len(span)}x"
        position = span.stop
    return struct.Struct(f"{layout}{size - position}s")
