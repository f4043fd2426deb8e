"""Implements `Store` for files behind URLs, with as few requests as it can.

Small reads are widened, near ones merged and large ones split. What servers have said is remembered while it is in use.
fsspec's caches do not serve for that. Its listings outlive a job, so changes go unseen, and it keeps no refusal. Its
block caches each belong to one open file, so together they have no bound.
"""

from __future__ import annotations

import os
import posixpath
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatchcase
from itertools import chain
from typing import Generic, TypeVar

from ckptool.errors import CkptoolError, MissingError, NotAuthorisedError, StorageError
from ckptool.storage import urls
from ckptool.storage.caching import BufferedSource, ByteCache
from ckptool.storage.pathnames import has_wildcards
from ckptool.storage.remote.backend import FOLDER, StatResult, changed_error
from ckptool.storage.remote.connections import backend_for
from ckptool.storage.sources import ByteSource
from ckptool.storage.store import FileReader, Identity, MergedRange, ReadAhead, Store, is_within, merge_ranges
from ckptool.storage.system import ProcessLock, map_concurrently

V = TypeVar("V")
T = TypeVar("T")
R = TypeVar("R")

_MAX_KEPT_BYTES = 32 * 1024 * 1024
_MIN_WINDOW_BYTES = 16 * 1024
_MAX_WINDOW_BYTES = 1024 * 1024

_MAX_GAP_BYTES = 128 * 1024
_MAX_MERGED_BYTES = 1024 * 1024
_MAX_REQUEST_BYTES = 8 * 1024 * 1024
_THREADS_PER_READ = 8

_MAX_HEADER_READ_BYTES = 16 * 1024 * 1024
"""While a checkpoint is opened, reads up to this size are kept: several formats may look at the same header."""
_MAX_BATCH_READ_BYTES = 128 * 1024
"""While tensors are read, reads up to this size are kept, so that those of small neighbours share a request."""


class RemoteStore(Store):
    """Files on a server, in a bucket or on the hub, reached with as few requests as its cache allows."""

    is_local = False
    is_remote = True

    def __init__(self) -> None:
        super().__init__()
        self._cache = _RequestCache()

    def identity(self, path: str) -> Identity | None:
        with self._cache.in_use() as listings:
            return listings.stat(path).identity

    def access_error(self, path: str) -> CkptoolError | None:
        with self._cache.in_use() as listings:
            return listings.access_error(path)

    def list_folder(self, folder: str) -> list[str]:
        with self._cache.in_use() as listings:
            folder = listings.pin(folder)
            listing = listings.list_folder(folder)
            if isinstance(listing, dict):
                return sorted(listing)
            prefix = f"{folder}/"
            found = [url.removeprefix(prefix) for url, answer in listings.iter_stats(prefix) if answer.identity]
            return [name for name in found if "/" not in name]

    def can_list(self, folder: str) -> bool:
        with self._cache.in_use() as listings:
            return listings.can_list(folder)

    def glob(self, pattern: str) -> list[str]:
        """Match one folder at a time. fsspec's `glob` would list every object below the first wildcard."""
        root, path = urls.split(pattern)
        if not path:
            return []
        with self._cache.in_use():
            return sorted(set(self._match(root, path.split("/")[1:])))

    def _match(self, folder: str, parts: list[str]) -> list[str]:
        """Return the paths below `folder` that the remaining parts of a pattern match."""
        if not parts:
            return [folder] if self.exists(folder) else []
        part, *rest = parts
        if not has_wildcards(part) or (rest and part in self.list_folder(folder)):
            return self._match(f"{folder}/{part}", rest)
        names = [name for name in self.list_folder(folder) if part.startswith(".") or not name.startswith(".")]
        matches = [f"{folder}/{name}" for name in names if fnmatchcase(name, part)]
        subfolders = [path for path in matches if self.is_folder(path)]
        if part == "**":
            found = self._match(folder, rest) if rest else matches
            below = self.map(lambda path: self._match(path, parts), subfolders)
        elif rest:
            found = []
            below = self.map(lambda path: self._match(path, rest), subfolders)
        else:
            return matches
        return [*found, *chain.from_iterable(below)]

    def absolute(self, path: str) -> str:
        return path

    def normalise(self, path: str) -> str:
        """Pin `path`. A folder that was found without a listing gets a last slash, which marks it for later calls."""
        with self._cache.in_use() as listings:
            url = listings.pin(path)
            is_unlisted_folder = listings.infer(url) == StatResult(FOLDER) and not listings.can_list(url)
            return f"{url}/" if is_unlisted_folder else url

    def real_path(self, path: str) -> str:
        return urls.clean(path)

    def parent(self, path: str) -> str:
        return urls.parent(path)

    def common_path(self, paths: Sequence[str]) -> str:
        root = urls.split(paths[0])[0]
        return root + posixpath.commonpath([path.removeprefix(root) for path in paths])

    def _follow_reference(self, path: str, name: str, raw: bool) -> tuple[str, bool]:
        folder = os.path.dirname(self.normalise(path))
        # `clean` stops at the root, so that not even a trusted file leads to another host.
        target = urls.clean(f"{folder}/{name}")
        return target, is_within(target, folder)

    def open_reader(self, path: str) -> _RemoteReader:
        return _RemoteReader(path, self._cache)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        with self.caching():
            return map_concurrently(function, items)

    def caching(self) -> AbstractContextManager[object]:
        return self._cache.in_use(_MAX_HEADER_READ_BYTES)

    @contextmanager
    def batching_reads(self, read_ahead: ReadAhead) -> Iterator[None]:
        with self._cache.in_use(_MAX_BATCH_READ_BYTES), super().batching_reads(read_ahead):
            yield


class _RemoteReader(FileReader):
    """The reader of one version of the file at a URL. Every answer is checked against that version."""

    max_gap_bytes = _MAX_GAP_BYTES

    def __init__(self, url: str, cache: _RequestCache) -> None:
        self._path = url
        self._cache = cache
        with cache.in_use() as listings:
            self._url = listings.pin(url)
            self.identity, self.access_error, _ = listings.stat(url)

    def require_unchanged(self) -> None:
        with self._cache.in_use() as listings:
            now = listings.stat(self._path)
        if now.identity != self.identity:
            if isinstance(now.access_error, StorageError):  # A file that we may no longer see may still be the same.
                raise now.access_error
            raise changed_error(self._path, deleted=now.identity is None)

    def absence_error(self) -> CkptoolError:
        if self.access_error:
            return self.access_error
        return MissingError("the file is missing (not found)", path=self._path)

    def read_runs(self, offsets: Sequence[int], run_bytes: int, buffer: memoryview) -> None:
        if not run_bytes:
            return
        assert self.identity
        file = _ServedFile(self._url, self.identity)
        if len(offsets) > 1:
            _fetch_runs(file, offsets, run_bytes, buffer)
        elif run_bytes <= self._cache.max_read_bytes:
            self._cache.buffer(file, self.identity).read_into(offsets[0], buffer[:run_bytes])
        else:
            file.read_into(offsets[0], buffer[:run_bytes])


class _ServedFile(ByteSource):
    """One version of the file at a URL. Each read is a request, or several side by side if it is large."""

    def __init__(self, url: str, identity: Identity) -> None:
        self.path = url
        self.size = identity.size
        self._identity = identity

    def _fill(self, offset: int, buffer: memoryview) -> None:
        if len(buffer) > _MAX_REQUEST_BYTES:

            def fetch_part(start: int) -> None:
                self._fill(offset + start, buffer[start : start + _MAX_REQUEST_BYTES])

            map_concurrently(fetch_part, range(0, len(buffer), _MAX_REQUEST_BYTES), _THREADS_PER_READ)
            return
        while buffer:
            count = backend_for(self.path).fetch(self.path, self._identity, offset, buffer)
            offset += count
            buffer = buffer[count:]


def _fetch_runs(file: ByteSource, offsets: Sequence[int], run_bytes: int, buffer: memoryview) -> None:
    """Fill `buffer` with `run_bytes` from each of `offsets`, with one request for runs that lie close together."""

    def fetch(merged: MergedRange) -> None:
        data = memoryview(bytearray(merged.stop - merged.start))
        file.read_into(merged.start, data)
        for number in merged.numbers:
            start = offsets[number] - merged.start
            buffer[number * run_bytes : (number + 1) * run_bytes] = data[start : start + run_bytes]

    runs = [(offset, offset + run_bytes) for offset in offsets]
    map_concurrently(fetch, merge_ranges(runs, _MAX_GAP_BYTES, _MAX_MERGED_BYTES), _THREADS_PER_READ)


class _RequestCache:
    """Listings and small reads, kept for as long as at least one `with cache.in_use()` block is open."""

    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._read_limits: list[int] = []
        """The `max_read_bytes` of each block that is open."""
        self._forget()

    def _forget(self) -> None:
        self.listings = _ListingCache()
        self._windows: ByteCache[bytes] = ByteCache(_MAX_KEPT_BYTES)
        self._buffered: dict[tuple[str, Identity], BufferedSource] = {}

    def buffer(self, file: ByteSource, identity: Identity) -> BufferedSource:
        """Return the source through which all small reads of this version of `file` go."""
        key = (file.path, identity)
        buffered = self._buffered.get(key)
        if buffered is None:
            buffered = BufferedSource(file, self._windows, _MIN_WINDOW_BYTES, _MAX_WINDOW_BYTES)
            stat_result = self.listings.stats.get(file.path)
            if stat_result and stat_result.identity == identity:
                buffered.keep_window(0, stat_result.head)
        return self._buffered.setdefault(key, buffered)

    @property
    def max_read_bytes(self) -> int:
        """The size of the largest read that is kept just now."""
        return max(self._read_limits.copy(), default=0)

    @contextmanager
    def in_use(self, max_read_bytes: int = 0) -> Iterator[_ListingCache]:
        """Keep answers, and reads of up to `max_read_bytes`, until this block and all others have ended."""
        with self._lock:
            self._read_limits.append(max_read_bytes)
        try:
            yield self.listings
        finally:
            with self._lock:
                self._read_limits.remove(max_read_bytes)
                if not self._read_limits:
                    self._forget()


class _ListingCache:
    """What servers have said of URLs and folders. It makes a request only where earlier answers do not tell."""

    def __init__(self) -> None:
        self._roots: _SharedAnswers[str] = _SharedAnswers()
        self.stats: _SharedAnswers[StatResult] = _SharedAnswers()
        self._listings: _SharedAnswers[dict[str, Identity] | CkptoolError] = _SharedAnswers()
        self._first_asked: dict[str, str] = {}
        """For each folder, the first URL in it that was asked about."""

    def pin(self, url: str) -> str:
        """Return `url` clean, and with a hub's branch replaced by its commit."""
        root, path = urls.split(urls.clean(url))
        return self._roots.get_or_request(root, lambda: backend_for(root).pin(root)) + path

    def stat(self, url: str) -> StatResult:
        """Return what is at `url`. Where there are no listings, a last slash says that it is a folder."""
        is_marked_folder = url.endswith("/")
        url = self.pin(url)
        backend = backend_for(url)
        folder = urls.parent(url)
        if url == folder or (is_marked_folder and not self.can_list(url)):
            self.stats[url] = StatResult(FOLDER)
        # One question about a folder's files is cheaper than its listing. A second is seldom the last.
        is_first = self._first_asked.setdefault(folder, url) == url
        if self.infer(url) is None and backend.has_listings and (backend.stats_by_listing or not is_first):
            self.list_folder(folder)
        answer = self.infer(url)
        if answer is None:
            answer = self.stats.get_or_request(url, lambda: backend.stat(url))
        if answer.identity:
            self._record_folder(folder)
        return answer

    def _record_folder(self, folder: str) -> None:
        """Remember that `folder` and those above it exist, since something was found in it."""
        known = self.infer(folder)
        if known is None or known.identity is None:
            self.stats[folder] = StatResult(FOLDER)
            self._record_folder(urls.parent(folder))

    def infer(self, url: str) -> StatResult | None:
        """Return what earlier answers say of a pinned URL, or None if it would take a request."""
        folder = urls.parent(url)
        if url in self.stats or folder == url:
            return self.stats.get(url)
        listing = self._listings.get(folder)
        if isinstance(listing, dict):
            return StatResult(listing.get(url[len(folder) + 1 :]))
        about_folder = self.infer(folder)
        if about_folder is None or about_folder.identity == FOLDER:
            return None
        # Nothing lies below a file. Only a server with listings can say that a folder is absent.
        if about_folder.identity or (backend_for(url).has_listings and not about_folder.access_error):
            return StatResult()
        return None

    def can_list(self, folder: str) -> bool:
        """Return whether the server gives us the listing of `folder`."""
        return isinstance(self.list_folder(self.pin(folder)), dict)

    def list_folder(self, folder: str) -> dict[str, Identity] | CkptoolError | None:
        """Return the listing of a pinned folder, the error where we may only read, or None if the server has none."""
        backend = backend_for(folder)

        def request() -> dict[str, Identity] | CkptoolError:
            known = self.infer(folder)
            if known and known.identity != FOLDER and not known.access_error:
                return {}
            try:
                return backend.list_folder(folder)
            except NotAuthorisedError as error:
                if backend.stats_by_listing:
                    raise
                return error

        return self._listings.get_or_request(folder, request) if backend.has_listings else None

    def iter_stats(self, prefix: str) -> Iterator[tuple[str, StatResult]]:
        """Yield the URLs that begin with `prefix` and have been asked about, in order, with their answers."""
        for url, answer in sorted(self.stats.copy().items(), key=lambda item: item[0]):
            if url.startswith(prefix):
                yield url, answer

    def access_error(self, url: str) -> CkptoolError | None:
        """Return why nothing was found at `url`, if the reason is not that nothing is there."""
        url = self.pin(url)
        stat_errors = [answer.access_error for _, answer in self.iter_stats(url)]
        listings = [self._listings.get(url), self._listings.get(urls.parent(url))]
        return next((error for error in [*stat_errors, *listings] if isinstance(error, CkptoolError)), None)


class _SharedAnswers(dict[str, V], Generic[V]):
    """A dictionary of answers by URL. Threads that have the same question share one request."""

    def __init__(self) -> None:
        super().__init__()
        self._locks: dict[str, threading.Lock] = {}

    def get_or_request(self, url: str, request: Callable[[], V]) -> V:
        """Return the answer for `url`, and call `request` for it if there is none yet."""
        with self._locks.setdefault(url, threading.Lock()):
            if url not in self:
                self[url] = request()
        return self[url]
