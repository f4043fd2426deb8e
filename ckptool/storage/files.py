"""Defines `File`, which reads one version of one file in any store."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ckptool import limits
from ckptool.errors import CkptoolError, StorageError
from ckptool.storage.sources import ByteSource, truncation_error
from ckptool.storage.store import FileReader, Store

_FINGERPRINT_EDGE_BYTES = 32 * 1024


class StoredCrc(NamedTuple):
    """The CRC-32 that an archive gives for all of `source`."""

    source: ByteSource
    crc: int


class EnclosedReader(FileReader):
    """The reader of a file that lies in an archive. `File` passes on what it knows of the archive."""

    archive: File
    archive_damage: CkptoolError | None
    packed_bytes: int
    stored_crc: StoredCrc | None = None


class File(ByteSource):
    """The file that was at `path` when this object was made. Reads raise once another version is there.

    The file may be absent. Reads then raise `MissingError`, and its arrival counts as a change.
    """

    archive: File | None = None
    """The archive that the file lies in, if it lies in one."""
    archive_damage: CkptoolError | None = None
    """If an archive around the file is cut short or has lost files, the error."""
    stored_crc: StoredCrc | None = None
    """The archive's checksum that covers the file, if there is one."""

    def __init__(self, store: Store, path: str) -> None:
        self.store = store.owner_of(path)
        self.path = path
        self._reader = self.store.open_reader(path)
        self.identity = self._reader.identity
        self.size = self.identity.size if self.identity else 0
        self.max_gap_bytes = self._reader.max_gap_bytes
        self.sequential = self._reader.sequential
        self.is_remote = store.is_remote
        if isinstance(self._reader, EnclosedReader):
            self.archive = self._reader.archive
            self.archive_damage = self._reader.archive_damage
            self.stored_crc = self._reader.stored_crc

    @property
    def outermost(self) -> File:
        """The file on the disk or the server: the archive around this file, or else this file itself."""
        return self.archive.outermost if self.archive else self

    @property
    def packed_bytes(self) -> int:
        return min(self.size, self._reader.packed_bytes) if isinstance(self._reader, EnclosedReader) else self.size

    @property
    def exists(self) -> bool:
        """Whether anything was at the path when this object was made."""
        return self.identity is not None

    @property
    def is_regular(self) -> bool:
        """Whether the file exists, and is not a folder, a pipe or a device."""
        return self.identity is not None and self.identity.is_file

    def require_unchanged(self) -> None:
        """Raise `ChangedError` if the file has been rewritten, replaced, deleted or created since."""
        self._reader.require_unchanged()

    def fingerprint(self) -> str:
        """Return the size, the modification time and a digest of both ends, where formats keep their headers.

        Unlike `identity`, it holds across machines that mount the same file. For a URL, the server's version serves.
        """
        if isinstance(self._reader.access_error, StorageError):  # A file that we may not see may still be the same.
            raise self._reader.access_error
        if self.identity is None:
            return "missing"
        if not self.identity.is_file:
            return "folder"
        if self.archive:
            return f"{self.size}:{self.archive.fingerprint()}"
        if self.identity.tag and not self.identity.tag.startswith("@"):
            return f"{self.size}:{self.identity.tag}"
        from blake3 import blake3

        edge_bytes = min(self.size, _FINGERPRINT_EDGE_BYTES)
        digest = blake3(self.read(0, edge_bytes) + self.read(self.size - edge_bytes, edge_bytes)).hexdigest(16)
        modified = self.identity.tag if self.identity.tag else self.identity.modified_ns
        return f"{self.size}:{modified}:{digest}"

    def missing_bytes_error(self, stop: int) -> CkptoolError | None:
        if self.identity is None:
            return self._reader.absence_error()
        return truncation_error(self.path, self.size, stop) if stop > self.size else None

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`. Parsers read so, and a small archive must not make them fill memory."""
        if self.archive:
            self.require_range(offset, size)
            max_bytes = limits.MAX_DOCUMENT_BYTES + limits.MAX_PICKLE_RATIO * self.packed_bytes
            limits.require_within(size, max_bytes, "bytes in a compressed header", self.path)
        return super().read(offset, size)

    def read_runs(self, offsets: Sequence[int], run_bytes: int, buffer: memoryview) -> None:
        self.require_range(max(offsets), run_bytes)
        self._reader.read_runs(offsets, run_bytes, buffer)

    def read_directly(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` from the file itself, and not from a read-ahead."""
        self._reader.read_runs((offset,), len(buffer), buffer)

    def _fill(self, offset: int, buffer: memoryview) -> None:
        """Serve `read` and `read_into` from a batch's read-ahead if one has the bytes, or else from the file."""
        for read_ahead in self.store.read_aheads.copy():  # Other threads add and remove their own.
            if read_ahead.serve(self, offset, buffer):
                return
        self.read_directly(offset, buffer)
