"""Defines `Store`, the interface through which every input is found, identified and read.

A store opens a `FileReader` for each `File` (`files.py`). `local.py`, `remote/` and `archives/` implement both, with
the help of what follows them here: the merging of near reads, and the matching of patterns.
"""

from __future__ import annotations

import math
import os
import posixpath
import stat
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from fnmatch import fnmatch, fnmatchcase
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from msgspec import Struct

from ckptool.errors import CkptoolError, MissingError, UnsupportedError
from ckptool.storage import pathnames, urls
from ckptool.storage.pathnames import has_wildcards
from ckptool.storage.system import ProcessLock

T = TypeVar("T")
R = TypeVar("R")

Extent: TypeAlias = tuple[str, int, int]
"""A range of a file: its path, its first byte and the byte after its last."""

_MAX_GAP_BYTES = 4096

ALLOW_OUTSIDE = "CKPTOOL_ALLOW_OUTSIDE"


class Identity(NamedTuple):
    """The facts about a file or folder that change when it is rewritten or replaced."""

    size: int
    modified_ns: int
    inode: int
    mode: int
    """The kind of file, as `stat.S_IFMT` gives it."""
    tag: str = ""
    """For a URL, its ETag, generation or blob. Where the server gives none, it is `@` and the file's time."""
    hub_hash: str = ""
    """On the hub, the SHA-256 of a large file, or git's hash of a small one."""

    @property
    def is_file(self) -> bool:
        """Whether this is a regular file, and not a folder, a pipe or a device."""
        return self.mode == stat.S_IFREG

    @property
    def is_folder(self) -> bool:
        return self.mode == stat.S_IFDIR


class FileReader(ABC):
    """The reader of one version of one file, behind a `File`. Any thread may use it."""

    identity: Identity | None
    """The version that is read, or None if nothing was at the path."""
    access_error: CkptoolError | None = None
    """If a server would not say what is at the path, the reason."""
    sequential = False
    """Whether reads are cheap only in ascending order."""
    max_gap_bytes: int
    """Reading this many unwanted bytes costs about as much as one more read."""

    @abstractmethod
    def read_runs(self, offsets: Sequence[int], run_bytes: int, buffer: memoryview) -> None:
        """Fill `buffer` as `ByteSource.read_runs` does, or raise `ChangedError` if the version is gone."""

    @abstractmethod
    def require_unchanged(self) -> None:
        """Raise `ChangedError` if another version of the file is at the path now."""

    @abstractmethod
    def absence_error(self) -> CkptoolError:
        """Return the error for reading the file when there is none."""


class Store(ABC):
    """A place where files lie, such as the local disks or a server. Any thread may use it.

    `open_store` gives the one for a path, and each `File` keeps the store that it came from. Paths are strings
    with `/` between their parts, on Windows too, so `posixpath.join` and `os.path.split` work on those of any store.
    """

    is_local: bool
    """Whether the store's paths are the operating system's, so that another library can open them."""
    is_remote: bool
    """Whether each question costs a request, so that questions should be few and asked side by side."""
    archive_path: str | None = None
    """If the store's files lie in an archive, its normalised path."""

    def __init__(self) -> None:
        self.read_aheads: list[ReadAhead] = []
        """The read-ahead of each batch that is under way. Files look here before they read."""
        self.archives: dict[str, Store] = {}
        """The stores of the archives among its files that have been opened, by their paths."""
        self.archive_lock = ProcessLock()

    def owner_of(self, path: str) -> Store:
        """Return the store that `path` really lies in. That of an archive also answers for the paths around it."""
        return self

    # What is at a path

    @abstractmethod
    def identity(self, path: str) -> Identity | None:
        """Return the identity of the file or folder at `path`, or None if there is none."""

    def exists(self, path: str) -> bool:
        """Return whether anything is at `path`."""
        return self.identity(path) is not None

    def is_file(self, path: str) -> bool:
        """Return whether a regular file is at `path`."""
        identity = self.identity(path)
        return identity is not None and identity.is_file

    def is_folder(self, path: str) -> bool:
        """Return whether a folder is at `path`."""
        identity = self.identity(path)
        return identity is not None and identity.is_folder

    def access_error(self, path: str) -> CkptoolError | None:
        """Return why the store would not say what is at or near `path`, if it would not."""
        return None

    # Listing

    @abstractmethod
    def list_folder(self, folder: str) -> list[str]:
        """Return the sorted names in `folder`, or none if it is no folder.

        Where the store cannot list, these are the names that have been found while it is `caching`.
        """

    def can_list(self, folder: str) -> bool:
        """Return False over plain HTTP, and in a bucket that we may only read. Files must then be asked for by name."""
        return True

    def find_existing(self, folder: str, names: Iterable[str]) -> list[str]:
        """Return those of `names` that are in `folder`."""
        names = list(names)
        found = self.map(self.exists, [posixpath.join(folder, name) for name in names])
        return [name for name, exists in zip(names, found, strict=True) if exists]

    @abstractmethod
    def glob(self, pattern: str) -> list[str]:
        """Return the sorted paths that match `pattern`. Its leading folders are literal as far as they exist."""

    # Spellings of a path

    @abstractmethod
    def absolute(self, path: str) -> str:
        """Return a spelling of `path` that does not depend on the working folder. No link or branch is followed."""

    @abstractmethod
    def normalise(self, path: str) -> str:
        """Return the one spelling by which the file at `path` is known. A branch on the hub becomes its commit.

        A link to a file is kept, since in the Hugging Face cache the file's siblings lie beside the link.
        """

    @abstractmethod
    def real_path(self, path: str) -> str:
        """Return `path` with every link followed."""

    @abstractmethod
    def parent(self, path: str) -> str:
        """Return the folder that holds `path`. A root is its own parent."""

    @abstractmethod
    def common_path(self, paths: Sequence[str]) -> str:
        """Return the one path if all are equal, and otherwise the nearest folder that holds them all."""

    def may_follow(self, name: str) -> bool:
        """Return whether a name that a file gives for another checkpoint may be opened.

        A file may not send us to a host, and one that is not local may not send us out of its folder.
        """
        if urls.is_url(name) or pathnames.names_a_host(name):
            return False
        if self.is_local:
            return True
        parts = pathnames.with_slashes(name).split("/")
        return not pathnames.is_anchored(name) and "." not in parts and ".." not in parts

    def resolve_reference(self, path: str, name: str, *, raw: bool = False) -> str:
        """Return the path of the file that the file at `path` calls `name`, and refuse one outside its folder.

        A link to a folder may not lead outside either. A link to a file may, as all in the hub's cache do, since
        only a checkpoint is read from it. Pass `raw` where any bytes would pass for values: such a link may then
        lead only to where `path` itself does.
        """
        if urls.is_url(name) or pathnames.names_a_host(name) or (pathnames.is_anchored(name) and not self.is_local):
            raise UnsupportedError(f'it refers to "{name}", which is outside its folder', path=path)
        target, is_inside = self._follow_reference(path, name, raw)
        if not is_inside and os.environ.get(ALLOW_OUTSIDE) != "1":
            hint = f"If you trust it, set {ALLOW_OUTSIDE}=1."
            raise UnsupportedError(f'it refers to "{name}", which is outside its folder', path=path, hint=hint)
        return target

    @abstractmethod
    def _follow_reference(self, path: str, name: str, raw: bool) -> tuple[str, bool]:
        """Return where `name` leads from the folder of `path`, and whether that is inside the folder."""

    # Reading

    @abstractmethod
    def open_reader(self, path: str) -> FileReader:
        """Return a reader of the version of the file that is at `path` now."""

    @abstractmethod
    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Call `function`, which uses this store, on each item. The calls run side by side where that pays."""

    def caching(self) -> AbstractContextManager[object]:
        """Return a block, such as the opening of a checkpoint, in which a server is asked nothing twice.

        Blocks may nest and overlap. Nothing is remembered once the last has ended, so later calls see changes.
        """
        return nullcontext()

    @contextmanager
    def batching_reads(self, read_ahead: ReadAhead) -> Iterator[None]:
        """Within this block, small reads of the store's files are served from `read_ahead` where it has them."""
        if not read_ahead:
            yield
            return
        self.read_aheads.append(read_ahead)
        try:
            yield
        finally:
            self.read_aheads.remove(read_ahead)


def is_within(path: str, folder: str) -> bool:
    """Return whether `path` lies in or below `folder`. Both must be normalised."""
    return path.startswith(posixpath.join(folder, ""))


class MergedRange(Struct):
    """A range of bytes that covers several others, and the gaps between them."""

    start: int
    stop: int
    numbers: list[int]
    """The positions of those others among the ranges that were merged, in the order of their starts."""


def merge_ranges(
    ranges: Sequence[tuple[int, int]], max_gap_bytes: int, max_merged_bytes: float = math.inf
) -> list[MergedRange]:
    """Return, in order, the reads that cover `ranges`, each a start and a stop. Near ones share a read."""
    merged: list[MergedRange] = []
    for number in sorted(range(len(ranges)), key=ranges.__getitem__):
        start, stop = ranges[number]
        last = merged[-1] if merged else None
        if last and start - last.stop <= max_gap_bytes and stop - last.start <= max_merged_bytes:
            last.stop = max(last.stop, stop)
            last.numbers.append(number)
        else:
            merged.append(MergedRange(start, stop, [number]))
    return merged


class _Readable(Protocol):
    """The part of `File` that a read-ahead uses. `File` itself imports this module."""

    path: str
    size: int
    identity: Identity | None

    def read_directly(self, offset: int, buffer: memoryview) -> None: ...


class ReadAhead:
    """The ranges that one batch of reads is about to touch. An extent that is wrong costs only time.

    It holds each range from its first use until the batch ends, so the batch's size bounds its memory.
    """

    def __init__(self, extents: Iterable[Extent]) -> None:
        ranges_of_path: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for path, start, stop in dict.fromkeys(extents):  # Tied tensors share an extent.
            ranges_of_path[path].append((start, stop))
        self._ranges: dict[str, list[MergedRange]] = {}
        self._starts: dict[str, list[int]] = {}
        for path, ranges in ranges_of_path.items():
            # An extent with no neighbour is best read straight into its own buffer.
            shared = [merged for merged in merge_ranges(ranges, _MAX_GAP_BYTES) if len(merged.numbers) > 1]
            if shared:
                self._ranges[path] = shared
                self._starts[path] = [merged.start for merged in shared]
        self._contents: dict[tuple[str, int], tuple[Identity | None, memoryview]] = {}
        """The version of the file and the bytes of each range that has been read, by its path and start."""

    def __bool__(self) -> bool:
        return bool(self._ranges)

    def serve(self, file: _Readable, offset: int, buffer: memoryview) -> bool:
        """Fill `buffer` from `offset` of `file` if those bytes lie in a merged range, and return whether they do."""
        position = bisect_right(self._starts.get(file.path, ()), offset) - 1
        if position < 0:
            return False
        found = self._ranges[file.path][position]
        stop = offset + len(buffer)
        if stop > found.stop:
            return False
        key = (file.path, found.start)
        if key not in self._contents:
            data = memoryview(bytearray(min(file.size, found.stop) - found.start))
            file.read_directly(found.start, data)
            self._contents[key] = (file.identity, data)
        identity, data = self._contents[key]
        if identity != file.identity:
            return False
        buffer[:] = data[offset - found.start : stop - found.start]
        return True


def match_pattern(store: Store, pattern: str) -> list[str]:
    """Match one folder at a time. The standard `glob` would take a folder that it fails to list for empty."""
    literal = os.path.dirname(pattern)
    while literal and not store.is_folder(literal):
        if literal == os.path.dirname(literal):  # There is no such drive or server.
            return []
        literal = os.path.dirname(literal)
    if literal and not literal.endswith("/"):
        literal += "/"
    found = [literal]
    for part in pattern[len(literal) :].split("/"):
        matches: list[str] = []
        for folder in found:
            matches.extend(_iter_matches(store, folder, part))
        found = matches
    return sorted({path for path in found if path})


def _iter_matches(store: Store, folder: str, part: str) -> Iterator[str]:
    """Yield the paths in `folder` that one part of a pattern matches."""
    with suppress(UnsupportedError):  # The folder is not ours to see.
        if not has_wildcards(part):
            if store.exists(posixpath.join(folder, part)):
                yield posixpath.join(folder, part)
        elif store.is_folder(folder if folder else "."):
            if part == "**":
                yield posixpath.join(folder, "")
            yield from _iter_listed(store, folder, part)


def _iter_listed(store: Store, folder: str, part: str) -> Iterator[str]:
    """Yield the entries of `folder` that match a wildcard, and for `**` all that lies below them too."""
    matches = fnmatch if store.is_local else fnmatchcase  # The first ignores case on Windows.
    with suppress(UnsupportedError):
        for name in store.list_folder(folder):
            is_hidden = name.startswith(".") and not part.startswith(".")
            if matches(name, part) and not is_hidden:
                path = posixpath.join(folder, name)
                yield path
                if part == "**" and store.is_folder(path):
                    yield from _iter_listed(store, path, part)


class _AbsentFileReader(FileReader):
    identity = None
    max_gap_bytes = 0

    def __init__(self, path: str) -> None:
        self._path = path

    def read_runs(self, offsets: Sequence[int], run_bytes: int, buffer: memoryview) -> None:
        raise self.absence_error()

    def require_unchanged(self) -> None:
        """Do nothing, since the file can never appear."""

    def absence_error(self) -> CkptoolError:
        return MissingError("arrays in memory have no files", path=self._path)


class EmptyStore(Store):
    """A store in which nothing exists. So a `config.json` in the working folder is never taken for the arrays' own."""

    is_local = False
    is_remote = False

    def identity(self, path: str) -> Identity | None:
        return None

    def list_folder(self, folder: str) -> list[str]:
        return []

    def glob(self, pattern: str) -> list[str]:
        return []

    def absolute(self, path: str) -> str:
        return path

    def normalise(self, path: str) -> str:
        return path

    def real_path(self, path: str) -> str:
        return path

    def parent(self, path: str) -> str:
        return os.path.dirname(path)

    def common_path(self, paths: Sequence[str]) -> str:
        return posixpath.commonpath(paths)

    def _follow_reference(self, path: str, name: str, raw: bool) -> tuple[str, bool]:
        return name, False

    def open_reader(self, path: str) -> FileReader:
        return _AbsentFileReader(path)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return [function(item) for item in items]
