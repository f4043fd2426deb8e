"""Open a chunk's torch.save archive by comparing it with one that has been parsed, which is many times as fast.

The archives of chunks with one dtype and shape are equal byte for byte, but for the values, an id and the CRCs of those
two. An archive that differs anywhere else is parsed in full, so damage is reported as it would be without a template.
"""

from __future__ import annotations

import struct
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from ckptool.errors import CorruptError
from ckptool.formats.torch.pieces import ViewPiece
from ckptool.storage.sources import SubSource
from ckptool.storage.zip_archive import ZipArchive
from ckptool.storage.zip_directory import Member
from ckptool.tables.checksums import CRC32, Checksum
from ckptool.tensors.selection import Shape

_MAX_FRAME_BYTES = 4096
"""An archive with more than this around its values is no plain tensor's."""
_DESCRIPTOR_SIGNATURE = b"PK\x07\x08"
_CRC_BYTES = 4
_CRC_TO_NAME_BYTES = 30
"""In the zip directory, a member's CRC begins this far before its name."""


class ArchiveTemplate(Struct, frozen=True):
    """This holds what the archives of like chunks share: the head before the values, and most of the tail after."""

    piece: ViewPiece
    """This is the piece in the archive that was parsed."""
    head: bytes
    tail_layout: struct.Struct
    """This unpacks the parts of a tail that do not vary."""
    tail_parts: tuple[bytes, ...]
    crc_offset: int
    """The directory gives the CRC of the values at this byte of the tail."""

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


class Templates:
    """This has one checkpoint's templates, by the dtype and shape of a chunk and the length of its archive."""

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
