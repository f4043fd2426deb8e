"""Finds the members of a zip archive, so that they can be read in place. The layouts are PKWARE's APPNOTE, section 4.3.

A torch file has a member for each tensor. On such a directory, `zipfile` takes several times the time and the memory.
"""

from __future__ import annotations

import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.storage.inflated import InflatedSource
from ckptool.storage.sources import ByteSource, SubSource, checksum_error, truncation_error

_END_SIGNATURE = b"PK\x05\x06"
_END_RECORD = struct.Struct("<12xII2x")
"""The size and the offset of the directory. Only the archive's comment follows it."""
_IN_ZIP64_FIELD = 0xFFFFFFFF
"""A size or an offset has this value if the real one is in the zip64 extra field."""

_MAX_COMMENT_BYTES = 0xFFFF
_MAX_UNCHECKED_BYTES = 1024**2
"""The start of a larger directory is checked before it is read, so that a damaged size cannot fill the memory."""
_ZIP64_END_SIGNATURES = (b"PK\x06\x06", b"PK\x06\x07")
_ZIP64_END = struct.Struct("<4s36xQQ4s16x")
"""The zip64 end record and its locator, which stand right before the end record."""
_ENTRY_SIGNATURE = b"PK\x01\x02"
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH6xHI")
_EXTRA_HEADER = struct.Struct("<HH")
_ZIP64_EXTRA_ID = 1

# Bits of a member's flags.
_ENCRYPTED = 0x1
_SIZES_FOLLOW = 0x8
"""The member's sizes and its CRC stand after its data."""
_UTF_8 = 0x800

_LOCAL_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_LOCAL_SIGNATURE = b"PK\x03\x04"
_DESCRIPTOR_SIGNATURE = b"PK\x07\x08"
_DESCRIPTOR_LAYOUTS = (struct.Struct("<4sIII"), struct.Struct("<4sIQQ"))
_DESCRIPTOR_READ_BYTES = _DESCRIPTOR_LAYOUTS[1].size + 2  # The 2 more show whether a "PK" follows.
_MAX_SEARCH_BYTES = 1024 * 1024


class Member(Struct, frozen=True, gc=False):
    """One file in a zip archive. It takes `stored_bytes` there, and has `size` bytes once it is decompressed."""

    name: str
    header_offset: int
    stored_bytes: int
    size: int
    crc: int
    method: int
    flags: int
    is_link: bool = False

    @property
    def stored_name(self) -> bytes:
        """The bytes of its name in the archive."""
        return self.name.encode(_get_name_encoding(self.flags), "surrogateescape")

    @property
    def can_be_decoded(self) -> bool:
        """Whether it is stored or deflated, and not encrypted."""
        return _can_decode(self.flags, self.method)


class ZipArchive:
    """The members of a zip archive, by name.

    If the archive's directory is lost or damaged, they are found by their local headers, and `damage` says why.
    """

    def __init__(self, source: ByteSource) -> None:
        self.source = source
        self.damage: CkptoolError | None = None
        try:
            members = read_directory(source)
        except CkptoolError:
            raise
        except (ValueError, struct.error):
            members = list(self.iter_local_members())
        limits.require_within(len(members), limits.MAX_TENSORS, "zip members", source.path)
        self.members = {member.name: member for member in members}
        self.has_own_directory = any(member.header_offset == 0 for member in members)
        """Whether the first member is listed. In a cut archive, the directory of a zip inside can pass for its own."""
        if len(self.members) < len(members):
            # A later member may replace one of the same name. But damage can make two names equal too.
            for member in members:
                if self.members[member.name] is not member:
                    self.locate(member)

    def _has_end_record(self) -> bool:
        offset = self.source.size - _END_RECORD.size
        return (
            offset >= 0
            and not self.source.missing_bytes_error(self.source.size)
            and self.source.read(offset, 4) == _END_SIGNATURE
        )

    def locate(self, member: Member) -> int:
        """Return the offset of a member's data, after checking its name, which no CRC covers, with the local header."""
        start = member.header_offset
        name = member.stored_name
        data = self.source.read(start, _LOCAL_HEADER.size + len(name))
        signature, *_, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(data)
        if (signature, name_bytes, data[_LOCAL_HEADER.size :]) != (_LOCAL_SIGNATURE, len(name), name):
            raise CorruptError(f'zip member "{member.name}" is not where the directory says', path=self.source.path)
        return int(start + len(data) + extra_bytes)

    def open(self, member: Member, inflate: type[InflatedSource] = InflatedSource) -> ByteSource:
        """Return a member's content. This reads its local header, whose length the directory does not give."""
        path = self.source.path
        stored = SubSource(self.source, self.locate(member), member.stored_bytes)
        if not member.can_be_decoded:
            _, local_flags, local_method, *_ = _LOCAL_HEADER.unpack(
                self.source.read(member.header_offset, _LOCAL_HEADER.size)
            )
            if _can_decode(local_flags, local_method):
                raise CorruptError(f'the two headers of zip member "{member.name}" disagree', path=path)
            cause = f'zip member "{member.name}" is encrypted, or compressed with something other than deflate'
            raise UnsupportedError(cause, path=path, hint="Unpack the archive and zip it again.")
        if member.method == zipfile.ZIP_STORED:
            return stored
        if member.size > (min(member.stored_bytes, self.source.size) + 1) * limits.MAX_DEFLATE_RATIO:
            impossible = CorruptError(f'zip member "{member.name}" claims an impossible size', path=path)
            raise stored.missing_bytes_error(stored.size) or impossible
        return inflate(stored, member.size)

    def read(self, member: Member) -> bytes:
        """Return all of a small member, after checking its CRC."""
        content = self.open(member)
        limits.require_within(content.size, limits.MAX_DOCUMENT_BYTES, f'bytes in "{member.name}"', content.path)
        data = content.read(0, content.size)
        if member.crc and zlib.crc32(data) != member.crc:
            raise checksum_error(content.path)
        return data

    def iter_local_members(self, size_of: Callable[[str], int | None] | None = None) -> Iterator[Member]:
        """Yield the members by walking the archive from the front, and then set `damage` to why that was needed.

        A streaming writer puts a member's size after its data. The walk gets past such a member only if it is given
        `size_of`, which returns the size where the caller knows it, and so spares a search through the data.
        """
        source = self.source
        offset = 0
        while offset + _LOCAL_HEADER.size <= source.size:
            header = _LOCAL_HEADER.unpack(source.read(offset, _LOCAL_HEADER.size))
            signature, flags, method, crc, stored_bytes, size, name_bytes, extra_bytes = header
            data_offset = offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
            if signature != _LOCAL_SIGNATURE or data_offset > source.size:
                break
            fields = source.read(offset + _LOCAL_HEADER.size, name_bytes + extra_bytes)
            if _IN_ZIP64_FIELD in (size, stored_bytes):
                size, stored_bytes = _parse_zip64_sizes(fields[name_bytes:]) or (size, stored_bytes)
            name = fields[:name_bytes].decode(_get_name_encoding(flags), "surrogateescape")
            member = Member(
                name, header_offset=offset, stored_bytes=stored_bytes, size=size, crc=crc, method=method, flags=flags
            )
            offset = data_offset + stored_bytes
            if flags & _SIZES_FOLLOW and size_of:
                expected = size_of(member.name) if method == zipfile.ZIP_STORED else None
                measured = self._find_descriptor(member, data_offset, expected)
                if measured is None:
                    break
                member, offset = measured
            yield member
            if flags & _SIZES_FOLLOW and not size_of:
                break
        if not self._has_end_record():
            self.damage = truncation_error(source.path, source.size, max(offset, source.size) + _END_RECORD.size)
            self.damage.cause += " (the zip directory at its end is lost)"
        else:
            self.damage = CorruptError(
                "its zip directory is damaged", path=source.path, hint="Copy or download it again."
            )

    def _find_descriptor(self, member: Member, start: int, expected_bytes: int | None) -> tuple[Member, int] | None:
        """Find the data descriptor, which gives a member's size and CRC after its data, which begins at `start`.

        Return the member with those filled in and the offset at which it ends, or None if its end cannot be told.
        """
        source = self.source
        if expected_bytes is not None:
            stop = start + expected_bytes
            if stop < source.size and (found := self._read_descriptor(member, start, stop)):
                return found
            if stop + _DESCRIPTOR_READ_BYTES > source.size:  # The archive was cut before the descriptor's end.
                cut_member = replace(member, stored_bytes=expected_bytes, size=expected_bytes, crc=0)
                return cut_member, max(source.size, stop)
        offset = start
        step = 4096
        while offset < source.size:
            data = source.read(offset, min(step + len(_DESCRIPTOR_SIGNATURE) - 1, source.size - offset))
            position = data.find(_DESCRIPTOR_SIGNATURE)
            while position >= 0:
                if found := self._read_descriptor(member, start, offset + position):
                    return found
                position = data.find(_DESCRIPTOR_SIGNATURE, position + 1)
            offset += step
            step = min(2 * step, _MAX_SEARCH_BYTES)
        return None

    def _read_descriptor(self, member: Member, start: int, stop: int) -> tuple[Member, int] | None:
        """Return what `_find_descriptor` does, if the member's descriptor is at `stop`.

        Data may look like a descriptor, but only the real one gives the distance from `start` as the size.
        """
        data = self.source.read(stop, min(_DESCRIPTOR_READ_BYTES, self.source.size - stop))
        found = None
        for layout in _DESCRIPTOR_LAYOUTS:
            if layout.size > len(data):
                continue
            signature, crc, stored_bytes, size = layout.unpack_from(data)
            is_plausible = size == stored_bytes or member.method != zipfile.ZIP_STORED
            if signature == _DESCRIPTOR_SIGNATURE and stored_bytes == stop - start and is_plausible:
                found = replace(member, stored_bytes=stored_bytes, size=size, crc=crc), stop + layout.size
                if data[layout.size :].startswith(b"PK"):
                    break
        return found


def read_directory(source: ByteSource) -> list[Member]:
    """Return the members in the directory's order. If it is lost or damaged, raise `ValueError` or `struct.error`."""
    start, size, prefix_bytes = _find_directory(source)
    if size > _MAX_UNCHECKED_BYTES and source.read(start, len(_ENTRY_SIGNATURE)) != _ENTRY_SIGNATURE:
        raise ValueError("the directory is not where the end record says")
    directory = source.read(start, size)
    members = []
    position = 0
    while position < size:
        fields = _ENTRY.unpack_from(directory, position)
        signature, flags, method, crc, stored_bytes, member_size = fields[:6]
        name_bytes, extra_bytes, comment_bytes, mode, header_offset = fields[6:]
        name_start = position + _ENTRY.size
        extra_start = name_start + name_bytes
        comment_start = extra_start + extra_bytes
        position = comment_start + comment_bytes
        if signature != _ENTRY_SIGNATURE or position > size:
            raise ValueError("an entry does not end where the next begins")
        if position > extra_start:
            extra = directory[extra_start:comment_start]
            if extra.startswith(_ENTRY_SIGNATURE) or directory.startswith(_ENTRY_SIGNATURE, comment_start, position):
                raise ValueError("a damaged length has swallowed the next entry")
            member_size, stored_bytes, header_offset = _apply_zip64(extra, [member_size, stored_bytes, header_offset])
        name = directory[name_start:extra_start].decode(_get_name_encoding(flags))
        header_offset += prefix_bytes
        members.append(Member(name, header_offset, stored_bytes, member_size, crc, method, flags, stat.S_ISLNK(mode)))
    return members


def _find_directory(source: ByteSource) -> tuple[int, int, int]:
    """Return the offset and the size of the directory, and how many bytes of something else precede the archive."""
    for comment_bytes in (0, _MAX_COMMENT_BYTES):
        tail_offset = max(0, source.size - _ZIP64_END.size - _END_RECORD.size - comment_bytes)
        tail = source.read(tail_offset, source.size - tail_offset)
        last_start = len(tail) - _END_RECORD.size
        end = tail.rfind(_END_SIGNATURE, max(0, last_start - comment_bytes), last_start + len(_END_SIGNATURE))
        if end >= 0:
            break
    else:
        raise ValueError("there is no end record")
    size, stated_start = _END_RECORD.unpack_from(tail, end)
    if end >= _ZIP64_END.size:
        signature, zip64_size, zip64_start, locator_signature = _ZIP64_END.unpack_from(tail, end - _ZIP64_END.size)
        if (signature, locator_signature) == _ZIP64_END_SIGNATURES:
            size, stated_start = zip64_size, zip64_start
            end -= _ZIP64_END.size
    start = tail_offset + end - size
    if start < 0:
        raise ValueError("the directory is larger than the archive")
    return start, size, start - stated_start


def _apply_zip64(extra: bytes, numbers: list[int]) -> list[int]:
    """Replace each of an entry's size, stored size and offset that stands for a number in its extra fields."""
    position = 0
    while position + _EXTRA_HEADER.size <= len(extra):
        field_id, field_bytes = _EXTRA_HEADER.unpack_from(extra, position)
        start = position + _EXTRA_HEADER.size
        position = start + field_bytes
        if position > len(extra):
            raise ValueError("an extra field is cut short")
        if field_id == _ZIP64_EXTRA_ID:
            large_numbers = iter(struct.unpack_from(f"<{numbers.count(_IN_ZIP64_FIELD)}Q", extra[start:position]))
            numbers = [next(large_numbers) if number == _IN_ZIP64_FIELD else number for number in numbers]
    return numbers


def _parse_zip64_sizes(extra: bytes) -> tuple[int, int] | None:
    """Return the size and the stored size from the extra fields of a local header, if they are there."""
    while len(extra) >= 20:
        kind, length = _EXTRA_HEADER.unpack_from(extra)
        if kind == _ZIP64_EXTRA_ID:
            return struct.unpack_from("<QQ", extra, _EXTRA_HEADER.size)
        extra = extra[_EXTRA_HEADER.size + length :]
    return None


def _can_decode(flags: int, method: int) -> bool:
    """Return whether a member with these flags and this method is stored or deflated, and not encrypted."""
    return not flags & _ENCRYPTED and method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def _get_name_encoding(flags: int) -> str:
    """Return the encoding of the name of a member with these flags."""
    return "utf-8" if flags & _UTF_8 else "cp437"
