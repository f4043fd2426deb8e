"""Keeps a remote store's listings and small reads for as long as they are in use.

fsspec's block caches do not serve: each belongs to one open file, so together they have no bound.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ckptool.storage.caching import BufferedSource, ByteCache
from ckptool.storage.identity import Identity
from ckptool.storage.locks import ProcessLock
from ckptool.storage.remote.listing_cache import ListingCache
from ckptool.storage.sources import ByteSource

_MAX_KEPT_BYTES = 32 * 1024 * 1024
_MIN_WINDOW_BYTES = 16 * 1024
_MAX_WINDOW_BYTES = 1024 * 1024


class RequestCache:
    """Listings and small reads, kept for as long as at least one `with cache.in_use()` block is open."""

    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._read_limits: list[int] = []
        """This holds the `max_read_bytes` of each block that is open."""
        self._forget()

    def _forget(self) -> None:
        self.listings = ListingCache()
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
        """Return the size of the largest read that is kept just now."""
        return max(self._read_limits.copy(), default=0)

    @contextmanager
    def in_use(self, max_read_bytes: int = 0) -> Iterator[ListingCache]:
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
