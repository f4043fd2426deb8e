"""Holds what the reads of one run share: the checksums that have been checked, and the bands that are being read.

A cached reader keeps none of it, since a disk can fail at any time.

The one in use is a context variable, and no argument. It is needed deep inside `Piece.read` and `Piece.check`, whose
signatures are public, and the pieces that it serves are shared by all runs.
"""

from __future__ import annotations

import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Generic, Protocol, TypeAlias, TypeVar, cast

from ckptool.storage.sources import ByteSource
from ckptool.storage.system import ProcessLock

T = TypeVar("T")

ReadObserver: TypeAlias = Callable[[int, Any], None]
"""A function that is given the offset and the bytes of a read, on the thread that made it."""

_MAX_IDLE_BANDS = 4
"""A diff that passes from one band to the next needs this many."""

_context_in_use: ContextVar[ReadContext | None] = ContextVar("read_context", default=None)


class IdentityMap(Generic[T]):
    """Values by the identity of an object. It keeps each object, so that no other can take its id."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[object, T]] = {}

    def get(self, key: object) -> T | None:
        item = self._items.get(id(key))
        return item[1] if item else None

    def __setitem__(self, key: object, value: T) -> None:
        self._items[id(key)] = (key, value)


class _Band(Protocol):
    """What the cache needs of a band. `assembly/bands.py` says what one is."""

    @property
    def is_used_up(self) -> bool: ...


BandT = TypeVar("BandT", bound=_Band)


class BandCache:
    """The bands that are being read, by any thread. It drops those that are used up, and the oldest idle ones."""

    def __init__(self, max_idle: int) -> None:
        self._max_idle = max_idle
        self._lock = ProcessLock()
        self._bands: OrderedDict[Hashable, _Band] = OrderedDict()
        self._borrowers: Counter[Hashable] = Counter()
        self.has_warned_of_disk = False

    @contextmanager
    def borrow(self, key: Hashable, make_band: Callable[[], BandT]) -> Iterator[BandT]:
        """Give the band that `key` names, which is made if need be. It is kept at least until the block ends."""
        key = (os.getpid(), key)  # A forked child must not wait for a tile that a thread of its parent was reading.
        with self._lock:
            if key not in self._bands:
                self._bands[key] = make_band()
            self._bands.move_to_end(key)
            self._borrowers[key] += 1
            band = self._bands[key]
        try:
            yield cast(BandT, band)
        finally:
            with self._lock:
                self._borrowers -= Counter([key])
                if band.is_used_up:
                    self._bands.pop(key, None)
                idle_keys = [other for other in self._bands if other not in self._borrowers]
                for old_key in idle_keys[: -self._max_idle]:
                    del self._bands[old_key]


class ReadContext:
    """What the reads of one run share, so that bytes which many of them need are read and checked once."""

    def __init__(self, max_idle_bands: int = _MAX_IDLE_BANDS) -> None:
        self._token = os.urandom(16)
        self.bands = BandCache(max_idle_bands)
        self.checksum_matches: IdentityMap[bool] = IdentityMap()
        """Whether each checksum that has been checked matches its bytes."""
        self.index_crcs: IdentityMap[int] = IdentityMap()
        """The CRC of each piece that was read whole to build its index, which spares its check reading it again."""
        self._observers: IdentityMap[ReadObserver] = IdentityMap()

    def __reduce__(self) -> tuple[Any, ...]:
        """Arrive on a cluster's worker as that worker's own read context for the run, which observes no reads."""
        return _get_worker_context, (self._token,)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Have the reads and checks of this thread use the read context, until the block ends."""
        previous = _context_in_use.set(self)
        try:
            yield
        finally:
            _context_in_use.reset(previous)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` with the read context in use. For one short read, this costs far less than `in_use`."""
        previous = _context_in_use.set(self)
        try:
            return function(*arguments)
        finally:
            _context_in_use.reset(previous)

    def observe_reads(self, source: ByteSource, observer: ReadObserver) -> None:
        """Show `observer` the runs of values that are read from `source` from now on."""
        self._observers[source] = observer


def get_read_context(default: ReadContext | None = None) -> ReadContext:
    """Return the read context that this thread uses. Without one, return `default`, or else a new one."""
    return _context_in_use.get() or default or ReadContext()


def report_read(source: ByteSource, offset: int, data: Any) -> None:
    """Show bytes that have been read to the run's observer of `source`, if it has one."""
    read_context = _context_in_use.get()
    if read_context and (observer := read_context._observers.get(source)):
        observer(offset, data)


@lru_cache(maxsize=4)
def _get_worker_context(token: bytes) -> ReadContext:
    return ReadContext()
