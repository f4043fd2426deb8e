"""Reads one file of an archive."""

from __future__ import annotations

import stat
from collections.abc import Sequence

from fastcrc import crc32

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError
from ckptool.storage.archives.tree import Folder, Member, Tree
from ckptool.storage.files import EnclosedReader, File, StoredCrc
from ckptool.storage.identity import Identity
from ckptool.storage.read_context import report_read
from ckptool.storage.sources import ByteSource, checksum_error


class _Content(ByteSource):
    """The bytes of a member. Every read is shown to the run, so that checking the CRC takes no pass of its own."""

    def __init__(self, path: str, source: ByteSource) -> None:
        self.path = path
        self.size = source.size
        self.sequential = source.sequential
        self.is_remote = source.is_remote
        self._source = source

    def missing_bytes_error(self, stop: int) -> CkptoolError | None:
        return self._source.missing_bytes_error(stop)

    def read_runs(self, offsets: Sequence[int], run_bytes: int, buffer: memoryview) -> None:
        if len(offsets) == 1:
            self.read_into(offsets[0], buffer[:run_bytes])
        else:
            self._source.read_runs(offsets, run_bytes, buffer)

    def _fill(self, offset: int, buffer: memoryview) -> None:
        self._source.read_into(offset, buffer)
        report_read(self, offset, buffer)


def identify(archive: File, node: Folder | Member | None) -> Identity | None:
    """Return the identity of a file or folder in `archive`. It changes whenever the archive's does."""
    if node is None or archive.identity is None:
        return None
    if isinstance(node, Member):
        return archive.identity._replace(size=node.size)
    return archive.identity._replace(size=0, mode=stat.S_IFDIR)


class MemberReader(EnclosedReader):
    """Reads what is at one path in an archive, which may be nothing."""

    def __init__(self, path: str, archive: File, tree: Tree, node: Folder | Member | None) -> None:
        self.archive = archive
        self.identity = identify(archive, node)
        self.max_gap_bytes = archive.max_gap_bytes
        self.archive_damage = tree.damage or archive.archive_damage
        self.packed_bytes = archive.packed_bytes
        self._path = path
        self._crc: int | None = None
        self._content: _Content | CkptoolError = UnsupportedError("not a regular file", path=path)
        if isinstance(node, Member):
            self._open(node, tree)

    def _open(self, member: Member, tree: Tree) -> None:
        try:
            source = member.open()
        except (CorruptError, UnsupportedError) as error:
            self._content = error.without_traceback()
            return
        self._content = _Content(self._path, source)
        self.sequential = source.sequential
        self.packed_bytes = min(self.packed_bytes, source.packed_bytes)
        self._crc = member.crc if tree.has_sound_crcs else None
        if self._crc is None:
            self.stored_crc = self.archive.stored_crc  # A tar has none, but the zip around it does.
        else:
            self.stored_crc = StoredCrc(self._content, self._crc)

    def read_runs(self, offsets: Sequence[int], run_bytes: int, buffer: memoryview) -> None:
        if isinstance(self._content, CkptoolError):
            raise self._content.without_traceback()
        self._content.read_runs(offsets, run_bytes, buffer)
        # A document such as `config.json` is read in one go, and is under no table's checksums.
        is_whole_document = run_bytes == self._content.size <= limits.MAX_DOCUMENT_BYTES
        if is_whole_document and self._crc is not None and crc32.iso_hdlc(buffer[:run_bytes]) != self._crc:
            raise checksum_error(self._path)

    def require_unchanged(self) -> None:
        self.archive.require_unchanged()

    def absence_error(self) -> CkptoolError:
        if self.archive_damage:
            hint = self.archive_damage.hint
            return MissingError(f"the file is missing, and {self.archive_damage.cause}", path=self._path, hint=hint)
        return MissingError("the file is missing from the archive", path=self._path)
