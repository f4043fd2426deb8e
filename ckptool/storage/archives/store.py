"""Implements `Store` for the files in one archive."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from ckptool.storage.archives.members import MemberReader, identify
from ckptool.storage.archives.tree import Folder, Member, Tree
from ckptool.storage.files import File
from ckptool.storage.identity import Identity
from ckptool.storage.patterns import match_pattern
from ckptool.storage.read_ahead import ReadAhead
from ckptool.storage.store import FileReader, Store, is_within

T = TypeVar("T")
R = TypeVar("R")


class ArchiveStore(Store):
    """Shows one version of an archive as a folder at the archive's own path. Other paths go to the store around it."""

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
        """This is the number of archives that lie around its files."""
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
        return self._outer.identity(path) if name is None else identify(self.archive, self._find(name))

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
        return MemberReader(path, self.archive, self.tree, self._find(name))

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return self._outer.map(function, items)

    def caching(self) -> AbstractContextManager[object]:
        return self._outer.caching()

    @contextmanager
    def batching_reads(self, read_ahead: ReadAhead) -> Iterator[None]:
        with self._outer.batching_reads(read_ahead):
            yield
