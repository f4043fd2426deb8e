"""Turns reads of a remote file into requests: it widens small ones, merges near ones and splits large ones."""

from __future__ import annotations

from collections.abc import Sequence

from ckptool.errors import CkptoolError, MissingError, StorageError
from ckptool.storage.concurrency import map_concurrently
from ckptool.storage.identity import Identity
from ckptool.storage.read_ahead import MergedRange, merge_ranges
from ckptool.storage.remote.connections import backend_for
from ckptool.storage.remote.failures import changed_error
from ckptool.storage.remote.request_cache import RequestCache
from ckptool.storage.sources import ByteSource
from ckptool.storage.store import FileReader

MAX_GAP_BYTES = 128 * 1024
_MAX_MERGED_BYTES = 1024 * 1024
_MAX_REQUEST_BYTES = 8 * 1024 * 1024
_THREADS = 8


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

            map_concurrently(fetch_part, range(0, len(buffer), _MAX_REQUEST_BYTES), _THREADS)
            return
        while buffer:
            count = backend_for(self.path).fetch(self.path, self._identity, offset, buffer)
            offset += count
            buffer = buffer[count:]


class RemoteReader(FileReader):
    """Reads one version of the file at a URL. Every answer is checked against that version."""

    max_gap_bytes = MAX_GAP_BYTES

    def __init__(self, url: str, cache: RequestCache) -> None:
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


def _fetch_runs(file: ByteSource, offsets: Sequence[int], run_bytes: int, buffer: memoryview) -> None:
    """Fill `buffer` with `run_bytes` from each of `offsets`, with one request for runs that lie close together."""

    def fetch(merged: MergedRange) -> None:
        data = memoryview(bytearray(merged.stop - merged.start))
        file.read_into(merged.start, data)
        for number in merged.numbers:
            start = offsets[number] - merged.start
            buffer[number * run_bytes : (number + 1) * run_bytes] = data[start : start + run_bytes]

    runs = [(offset, offset + run_bytes) for offset in offsets]
    map_concurrently(fetch, merge_ranges(runs, MAX_GAP_BYTES, _MAX_MERGED_BYTES), _THREADS)
