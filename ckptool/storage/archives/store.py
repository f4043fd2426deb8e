"""Implements `Store` for the files in one archive."""

from __future__ import annotations

import os
import posixpath
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from fastcrc import crc32

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError
from ckptool.storage.archives.listings import compressed_listings
from ckptool.storage.archives.tree import Folder, Member, Tree, list_compressed, list_plain_tar, list_zip
from ckptool.storage.files import EnclosedReader, File, StoredCrc
from ckptool.storage.read_context import report_read
from ckptool.storage.sources import ByteSource, checksum_error
from ckptool.storage.store import FileReader, Identity, ReadAhead, Store, is_within, match_pattern

T = TypeVar("T")
R = TypeVar("R")


def open_archive(file: File, kind: str) -> ArchiveStore:
    """Return the store of the files in `file`, which is of one of the kinds that can be read."""
    outer = file.store
    depth = outer.depth + 1 if isinstance(outer, ArchiveStore) else 1
    limits.require_within(depth, limits.MAX_ARCHIVE_DEPTH, "levels of archives in archives", file.path)
    with outer.archive_lock, outer.caching():
        # Later reads must not depend on the working folder, so they go by the normalised path.
        archive = File(outer, outer.normalise(file.path))
        store = outer.archives.get(archive.path)
        if not isinstance(store, ArchiveStore) or store.archive.identity != archive.identity:
            store = outer.archives[archive.path] = ArchiveStore(archive, _list_files(archive, kind))
        store.add_spelling(file.path)
        return store


def _list_files(file: File, kind: str) -> Tree:
    if kind == "zip":
        return list_zip(file)
    if kind == "tar":
        return list_plain_tar(file)
    key = (file.path, file.identity)
    tree = compressed_listings.get(key)
    if tree is None:
        tree = compressed_listings[key] = list_compressed(file, kind)
    return tree


class ArchiveStore(Store):
    """One version of an archive, shown as a folder at the archive's own path. Other paths go to the store around it."""

    is_local = False

    def __init__(self, archive: File, tree: Tree) -> None:
        super().__init__()
        self.archive = archive
        self.tree = tree
        self._outer = archive.store
        self.is_remote = self._outer.is_remote
        self.read_aheads = self._outer.read_aheads
        self._root = self.archive_path = archive.path
        self._spellings = frozenset({self._root})

    def add_spelling(self, path: str) -> None:
        """Take `path` for the archive's own too, so that messages can name its files as the user would."""
        self._spellings |= {path, self._outer.absolute(path)}

    @property
    def depth(self) -> int:
        """The number of archives that lie around its files."""
        return self._outer.depth + 1 if isinstance(self._outer, ArchiveStore) else 1

    def _name_inside(self, path: str) -> str | None:
        """Return what follows the archive's own path in `path`, or None if `path` does not begin with that."""
        for root in self._spellings:
            if path == root or is_within(path, root):
                return path[len(root) + 1 :]
        return None

    def _find(self, name: str) -> Folder | Member | None:
        found = self.tree.find(name)
        return found[1] if found else None

    def _follow_links(self, name: str) -> str:
        """Return the full path of a name in the archive, with its links followed if it leads anywhere."""
        found = self.tree.find(name)
        return f"{self._root}/{found[0] if found else posixpath.normpath(name)}".rstrip("/")

    def owner_of(self, path: str) -> Store:
        return self._outer.owner_of(path) if self._name_inside(path) is None else self

    def identity(self, path: str) -> Identity | None:
        name = self._name_inside(path)
        return self._outer.identity(path) if name is None else _identify(self.archive, self._find(name))

    def list_folder(self, folder: str) -> list[str]:
        name = self._name_inside(folder)
        if name is None:
            return self._outer.list_folder(folder)
        node = self._find(name)
        return sorted(node) if isinstance(node, dict) else []

    def glob(self, pattern: str) -> list[str]:
        return self._outer.glob(pattern) if self._name_inside(pattern) is None else match_pattern(self, pattern)

    def absolute(self, path: str) -> str:
        return self._outer.absolute(path)

    def normalise(self, path: str) -> str:
        name = self._name_inside(path)
        if name is None:
            return self._outer.normalise(path)
        folder, last_part = posixpath.split(name)
        if last_part in ("", ".", ".."):
            return self._follow_links(name)
        return f"{self._follow_links(folder)}/{last_part}"

    def real_path(self, path: str) -> str:
        name = self._name_inside(path)
        return self._outer.real_path(path) if name is None else self._follow_links(name)

    def parent(self, path: str) -> str:
        """Return the folder of `path`. That of a lone compressed file is the one outside, where its companions lie."""
        name = self._name_inside(path)
        if name is None:
            return self._outer.parent(path)
        if name == self.tree.lone_name:
            return self._outer.parent(os.path.dirname(path))
        return os.path.dirname(path) if name else path

    def common_path(self, paths: Sequence[str]) -> str:
        return self._outer.common_path(paths)

    def _follow_reference(self, path: str, name: str, raw: bool) -> tuple[str, bool]:
        if self._name_inside(path) is None:
            return self._outer._follow_reference(path, name, raw)
        if self.tree.lone_name:
            return self._outer._follow_reference(self._root, name, raw)
        folder = os.path.dirname(self.normalise(path))
        target = self.normalise(f"{folder}/{name}")
        return target, is_within(target, folder) and ".." not in target.removeprefix(folder).split("/")

    def open_reader(self, path: str) -> FileReader:
        name = self._name_inside(path)
        if name is None:
            return self._outer.open_reader(path)
        return _MemberReader(path, self.archive, self.tree, self._find(name))

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return self._outer.map(function, items)

    def caching(self) -> AbstractContextManager[object]:
        return self._outer.caching()

    @contextmanager
    def batching_reads(self, read_ahead: ReadAhead) -> Iterator[None]:
        with self._outer.batching_reads(read_ahead):
            yield


class _MemberReader(EnclosedReader):
    """The reader of what is at one path in an archive, which may be nothing."""

    def __init__(self, path: str, archive: File, tree: Tree, node: Folder | Member | None) -> None:
        self.archive = archive
        self.identity = _identify(archive, node)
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


def _identify(archive: File, node: Folder | Member | None) -> Identity | None:
    """Return the identity of a file or folder in `archive`. It changes whenever the archive's does."""
    if node is None or archive.identity is None:
        return None
    if isinstance(node, Member):
        return archive.identity._replace(size=node.size)
    return archive.identity._replace(size=0, mode=stat.S_IFDIR)
