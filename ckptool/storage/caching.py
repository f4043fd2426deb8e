"""Keeps what was costly to get: a cache that is bounded in bytes, and a source that reads ahead into one."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Generic, TypeVar

from ckptool.errors import CkptoolError
from ckptool.storage.sources import ByteSource
from ckptool.storage.system import ProcessLock, cached_property

if TYPE_CHECKING:
    from cachetools import LRUCache

V = TypeVar("V")

_MAX_WINDOWS_OF_SOURCE = 32


class ByteCache(Generic[V]):
    """The values that were used last, up to `max_bytes`. One that is larger stays alone. Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lock = ProcessLock()

    @cached_property
    def _entries(self) -> LRUCache[Hashable, tuple[V, int]]:
        """Each value with its size. Most listings never use a cache, and so are spared the import."""
        from cachetools import LRUCache

        return LRUCache(self._max_bytes, getsizeof=lambda entry: min(entry[1], self._max_bytes))

    def get(self, key: Hashable) -> V | None:
        """Return the value of `key` if it is still kept, and count that as a use."""
        with self._lock:
            entry = self._entries.get(key)
        return entry[0] if entry else None

    def put(self, key: Hashable, value: V, nbytes: int) -> None:
        """Keep a value, and evict others to make room for it."""
        with self._lock:
            self._entries[key] = (value, nbytes)

    def get_or_make(self, key: Hashable, nbytes: int, make: Callable[[], V]) -> V:
        """Return the value of `key`, or else make room and then the value. Other threads wait meanwhile."""
        with self._lock:
            if key not in self._entries:
                self._evict_down_to(self._max_bytes - nbytes)
                self._entries[key] = (make(), nbytes)
            return self._entries[key][0]

    def discard(self, key: Hashable) -> None:
        """Forget the value of `key`, if there is one."""
        with self._lock:
            self._entries.pop(key, None)

    def shrink(self, max_bytes: int, needed: Iterable[Hashable]) -> None:
        """Evict values until `max_bytes` are left, or only those of the `needed` keys."""
        with self._lock:
            # Looking them up makes them the last to go.
            needed_bytes = sum(self._entries[key][1] for key in needed if key in self._entries)
            self._evict_down_to(max(max_bytes, needed_bytes))

    def _evict_down_to(self, nbytes: int) -> None:
        while self._entries and self._entries.currsize > nbytes:
            self._entries.popitem()


_shared_windows: ByteCache[bytes] = ByteCache(48 * 1024 * 1024)


class BufferedSource(ByteSource):
    """A source that turns many small reads of another into few, by reading ahead. Any thread may use it.

    What one read brings is a window. Each is twice the last for as long as the reads go straight on. Sources keep
    their windows in one `cache`, which bounds the memory however many files are open.
    """

    def __init__(
        self,
        source: ByteSource,
        cache: ByteCache[bytes] = _shared_windows,
        min_window_bytes: int = 64 * 1024,
        max_window_bytes: int = 8 * 1024 * 1024,
    ) -> None:
        self.path = source.path
        self.size = source.size
        self.is_remote = source.is_remote
        self._source = source
        self._cache = cache
        self._min_window_bytes = min_window_bytes
        self._max_window_bytes = max_window_bytes
        self._key = object()
        """Its mark in the cache, which must not keep the source itself alive."""
        self._windows: deque[tuple[int, int]] = deque(maxlen=_MAX_WINDOWS_OF_SOURCE)
        """The start and stop of its latest windows. The cache may have evicted any of them."""

    @property
    def packed_bytes(self) -> int:
        return self._source.packed_bytes

    def missing_bytes_error(self, stop: int) -> CkptoolError | None:
        return self._source.missing_bytes_error(stop)

    def keep_window(self, start: int, data: bytes) -> None:
        """Serve later reads from `data`, which the source has at `start`."""
        stop = start + len(data)
        self._cache.put((self._key, start, stop), data, len(data))
        self._windows.append((start, stop))

    def _fill(self, offset: int, buffer: memoryview) -> None:
        window_bytes = self._min_window_bytes
        for start, stop in sorted(self._windows.copy()):
            if start <= offset <= stop and (data := self._cache.get((self._key, start, stop))):
                part = memoryview(data)[offset - start :][: len(buffer)]
                buffer[: len(part)] = part
                offset += len(part)
                buffer = buffer[len(part) :]
                window_bytes = max(window_bytes, min(2 * len(data), self._max_window_bytes))
        if buffer:
            # Footers are read backwards, so a window near the end begins early.
            start = min(offset, max(0, self.size - self._min_window_bytes))
            stop = max(offset + len(buffer), min(offset + window_bytes, self.size))
            if self._source.missing_bytes_error(stop):
                stop = offset + len(buffer)
            data = self._source.read(start, stop - start)
            buffer[:] = memoryview(data)[offset - start :][: len(buffer)]
            self.keep_window(start, data)
