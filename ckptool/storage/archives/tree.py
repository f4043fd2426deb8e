"""Lists a zip, a tar or a compressed file as a tree of folders, in which no name and no link leads outside."""

from __future__ import annotations

import os
import struct
import tarfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, NamedTuple, TypeAlias, cast

from fastcrc import crc32

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.storage import zip_archive
from ckptool.storage.archives.decompression import Content, open_content, read_to_end, require_plausible_expansion
from ckptool.storage.archives.signatures import COMPRESSION_SUFFIXES, HEAD_BYTES, detect_archive
from ckptool.storage.files import File
from ckptool.storage.inflated import ArchiveStream
from ckptool.storage.sources import ByteSource, SubSource
from ckptool.storage.zip_archive import ZipArchive

_MAX_ZIP_LINK_BYTES = 4096
_ZIP64_ENTRY_COUNT = struct.Struct("<4s28xQ")
_ZIP64_END_BYTES = 98
"""The zip64 end record, its locator and the plain end record take this many bytes."""

_TAR_PARSER_ERRORS = (tarfile.TarError, ValueError, LookupError, ArithmeticError, RecursionError)

_STEP_BYTES = 1024 * 1024
_KEPT_TAIL_BYTES = 64


class Member(NamedTuple):
    """A regular file in an archive."""

    size: int
    open: Callable[[], ByteSource]
    """A function that returns the content, or raises if it is stored in a way that cannot be read."""
    crc: int | None = None
    """The CRC-32 of the content, where the archive has checksums."""


class Link(NamedTuple):
    """A symbolic link in an archive."""

    target: str


Folder: TypeAlias = "dict[str, Folder | Member | Link]"


class Tree:
    """The files of one archive. It does not change once the archive has been listed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._root: Folder = {}
        self._count = 0
        self._name_bytes = 0
        self.damage: CkptoolError | None = None
        """If the archive is cut short or its listing is damaged, the error. Files may then be lost."""
        self.refusal: CkptoolError | None = None
        """If some files are stored in a way that cannot be read, the error of one of them."""
        self.has_sound_crcs = True
        self.lone_name: str | None = None
        """If the archive is merely one compressed file, that file's name."""

    def require_room_for(self, count: int) -> None:
        """Raise if that many more entries are beyond the limit."""
        limits.require_within(self._count + count, limits.MAX_ARCHIVE_MEMBERS, "members or more", self.path)

    def count_entry(self, name: str) -> None:
        """Count one entry of the archive against the limits, whether or not it is added."""
        self.require_room_for(1)
        self._count += 1
        self._name_bytes += len(name)
        limits.require_within(self._name_bytes, limits.MAX_DOCUMENT_BYTES, "bytes of names or more", self.path)

    def add(self, name: str, node: Member | Link) -> None:
        """Add a file. It replaces an earlier one of that name, as it would in unpacking.

        A name with `..` or a NUL is left out, and so are the attributes that macOS stores as files of their own.
        """
        parts = _split(name)
        limits.require_within(len(parts), limits.MAX_DEPTH, "levels of folders", self.path)
        if not parts or ".." in parts or "\0" in name or "__MACOSX" in parts or parts[-1].startswith("._"):
            return
        folder = self._root
        for part in parts[:-1]:
            child = folder.get(part)
            if not isinstance(child, dict):
                self.count_entry(part)
                child = folder[part] = {}
            folder = child
        folder[parts[-1]] = node

    def find(self, name: str) -> tuple[str, Folder | Member] | None:
        """Return the name with every link followed, and what has that name. Return None if nothing inside does."""
        remaining = _split(name)[::-1]
        parts: list[str] = []
        nodes: list[Folder | Member] = [self._root]
        hops = 0
        while remaining:
            part = remaining.pop()
            folder = nodes[-1]
            if not isinstance(folder, dict):
                return None
            if part == ".." and parts:
                del parts[-1], nodes[-1]
                continue
            node = folder.get(part)
            if node is None:
                return None
            if isinstance(node, Link):
                hops += 1
                if hops > limits.MAX_LINK_HOPS or node.target.startswith("/"):
                    return None
                remaining += _split(node.target)[::-1]
            else:
                parts.append(part)
                nodes.append(node)
        return "/".join(parts), nodes[-1]


def _split(name: str) -> list[str]:
    return [part for part in name.split("/") if part not in ("", ".")]


def list_zip(source: ByteSource) -> Tree:
    """Return the files of a zip archive. If its directory is lost, these are the ones found from the front."""
    tree = Tree(source.path)
    tree.require_room_for(_read_stated_count(source))
    archive = ZipArchive(source)
    members = list(archive.members.values())
    if archive.damage or not archive.has_own_directory:
        members = list(archive.iter_local_members(size_of=lambda name: None))
    tree.damage = archive.damage
    for member in members:
        name = _decode_name(member)
        tree.count_entry(name)
        if name.endswith("/"):
            continue
        if member.is_link and member.size <= _MAX_ZIP_LINK_BYTES:
            tree.add(name, Link(archive.read(member).decode(errors="surrogateescape")))
            continue
        tree.add(name, Member(member.size, _LazyContent(archive, member).open, member.crc or None))
        if tree.refusal is None and not member.can_be_decoded:
            try:
                archive.open(member)
            except (CorruptError, UnsupportedError) as error:
                tree.refusal = error.without_traceback()
    return tree


def _read_stated_count(source: ByteSource) -> int:
    """Return the number of members if the archive has so many that it needs zip64 for them, and otherwise 0."""
    if source.size < _ZIP64_END_BYTES or source.missing_bytes_error(source.size):
        return 0
    signature, count = _ZIP64_ENTRY_COUNT.unpack(source.read(source.size - _ZIP64_END_BYTES, _ZIP64_ENTRY_COUNT.size))
    return int(count) if signature == b"PK\x06\x06" else 0


def _decode_name(member: zip_archive.Member) -> str:
    """Return a member's name as its writer meant it. macOS does not flag its UTF-8, and PowerShell 5 uses `\\`."""
    name = member.name
    with suppress(UnicodeDecodeError):
        name = member.stored_name.decode()
    return name.replace("\\", "/")


class _LazyContent:
    """A zip member that is opened once, so that all who read it share what is known of its stream."""

    def __init__(self, archive: ZipArchive, member: zip_archive.Member) -> None:
        self._archive = archive
        self._member = member
        self._content: ByteSource | None = None

    def open(self) -> ByteSource:
        """Return the member's content."""
        if self._content is None:
            member = self._member
            content = self._archive.open(member, inflate=ArchiveStream)
            if member.method != zipfile.ZIP_STORED:
                require_plausible_expansion(content.size, content.packed_bytes, content.path)
            elif member.size != member.stored_bytes:
                raise CorruptError(f'the two sizes of zip member "{member.name}" disagree', path=content.path)
            self._content = content
        return self._content


def list_plain_tar(source: ByteSource) -> Tree:
    """Return the files of a tar archive that is not compressed. Only its headers are read."""

    def locate_member(offset: int, size: int) -> Member:
        present_bytes = max(0, min(size, source.size - offset))
        return Member(present_bytes, partial(SubSource, source, offset, present_bytes))

    return _list_tar(source, locate_member)


def _list_tar(source: ByteSource, make_member: Callable[[int, int], Member]) -> Tree:
    """Return the files of a tar, in one pass. `make_member` is given the offset and the stated size of each in turn.

    A file in which the archive ends has the size of the part that is there, so that its format can save what it can.
    """
    tree = Tree(source.path)
    stream = _HeaderStream(source)
    last_name = None
    header_offset = 0
    try:
        with tarfile.TarFile(fileobj=cast(IO[bytes], stream), encoding="utf-8") as archive:
            while entry := archive.next():
                if entry.size < 0 or archive.offset <= header_offset:
                    raise ValueError("a negative size")
                limits.require_within(len(archive.pax_headers), limits.MAX_DEPTH, "global attributes", source.path)
                _add_entry(tree, entry, make_member)
                archive.members.clear()  # type: ignore[attr-defined]
                last_name = entry.name.removeprefix("./")
                header_offset = archive.offset
                stream.header_bytes = 0
        # `tarfile` takes any bad header for the end, but only a block of zeros is.
        if stream.last_read == bytes(tarfile.BLOCKSIZE):
            return tree
    except CkptoolError:
        raise
    except _TAR_PARSER_ERRORS:
        pass
    if stream.has_ended:
        place = "inside" if source.size < header_offset else "after"
        cause = "the archive is cut short" + (f': it ends {place} "{last_name}"' if last_name else "")
    else:
        cause = f"the tar header at byte {header_offset} is damaged, and the files after it are lost"
    tree.damage = CorruptError(cause, path=source.path, hint="Copy or download it again.")
    return tree


class _HeaderStream:
    """The file object that `tarfile` reads. It bounds the headers of one member, whose lengths `tarfile` trusts."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._position = 0
        self.header_bytes = 0
        """The count of the bytes that were read for the present member."""
        self.has_ended = False
        """Whether a read has met the end of the file."""
        self.last_read = b""

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int) -> bytes:
        if size < 0:
            raise ValueError("a negative size")
        self.header_bytes += size
        limits.require_within(self.header_bytes, limits.MAX_TAR_HEADER_BYTES, "bytes in a header", self._source.path)
        self.last_read = self._source.read_available(self._position, size)
        self._position += len(self.last_read)
        self.has_ended = len(self.last_read) < size
        return self.last_read


def _add_entry(tree: Tree, entry: tarfile.TarInfo, make_member: Callable[[int, int], Member]) -> None:
    """Add a file or a link. Folders follow from their files, and devices hold nothing."""
    tree.count_entry(entry.name + entry.linkname)
    if entry.issym():
        tree.add(entry.name, Link(entry.linkname))
    elif entry.islnk():
        found = tree.find(entry.linkname)
        if found and isinstance(found[1], Member):
            tree.add(entry.name, found[1])
    elif entry.issparse():
        cause = f'"{entry.name}" is stored as a sparse file, which is not read'
        tree.refusal = UnsupportedError(cause, path=tree.path, hint="Unpack the archive first.")
        tree.add(entry.name, Member(entry.size, partial(_refuse, tree.refusal)))
    elif entry.isreg():
        tree.add(entry.name, make_member(entry.offset_data, entry.size))


def _refuse(error: CkptoolError) -> ByteSource:
    raise error.without_traceback()


def list_compressed(file: File, codec: str) -> Tree:
    """Return the files in a compressed file, which holds a tar archive or one other file.

    It has no directory, and need not record its size. So listing takes one pass over the whole content. That pass
    checks the checksums, and leaves what later reads need: a copy or places to start from, and a CRC for each file.
    """
    content = open_content(file, codec)
    if detect_archive(content.read_available(0, HEAD_BYTES)) == "tar":
        tree = _list_tar(content, partial(_pass_over_member, content))
    else:
        tree = Tree(file.path)
        name = os.path.basename(file.path)
        stem = name.rpartition(".")[0] if name.endswith(COMPRESSION_SUFFIXES) else name
        tree.lone_name = stem.lstrip("._") or "data"
        tree.add(tree.lone_name, _pass_over_member(content, 0, content.size))
    read_to_end(content)
    tree.has_sound_crcs = content.is_checked  # Otherwise they were taken of bytes that nothing has confirmed.
    tree.damage = tree.damage or content.damage
    return tree


def _pass_over_member(content: Content, offset: int, stated_bytes: int) -> Member:
    """Read as much of one file as is there, and return it with its CRC."""
    head = tail = b""
    size = crc = 0
    while data := content.read_available(offset + size, min(_STEP_BYTES, stated_bytes - size)):
        head = head or data[:HEAD_BYTES]
        tail = (tail + data[-_KEPT_TAIL_BYTES:])[-_KEPT_TAIL_BYTES:]
        crc = crc32.iso_hdlc(data, crc)
        size += len(data)
    return Member(size, partial(_FileWithKeptEnds, content, offset, size, head, tail), crc)


class _FileWithKeptEnds(SubSource):
    """A part of the content whose two ends are in memory, so that asking each file for its format decodes nothing."""

    def __init__(self, content: Content, offset: int, size: int, head: bytes, tail: bytes) -> None:
        super().__init__(content, offset, size)
        self._head = head
        self._tail = tail

    def _fill(self, offset: int, buffer: memoryview) -> None:
        tail_offset = self.size - len(self._tail)
        if offset + len(buffer) <= len(self._head):
            buffer[:] = self._head[offset : offset + len(buffer)]
        elif offset >= tail_offset:
            buffer[:] = self._tail[offset - tail_offset :][: len(buffer)]
        else:
            super()._fill(offset, buffer)
