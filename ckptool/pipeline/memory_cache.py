"""Keeps records in memory for further passes over them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator

from ckptool.errors import UsageError
from ckptool.pipeline.records import Record
from ckptool.pipeline.typed_queue import count_array_bytes


class MemoryCache:
    """One writer appends records and calls `complete`; any number of readers then replay or index them.

    Incomplete contents are never served. Past `max_bytes` the cache drops what it holds and never
    completes, so that readers go back to the source.
    """

    def __init__(self, max_bytes: int = 64 * 1024 * 1024) -> None:
        self.max_bytes = max_bytes
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Empty the cache for a new writer. Replays under way finish on the old contents."""
        with self._lock:
            self._appended: list[Record] | None = []
            """The records so far. None once they have outgrown the budget, or are completed."""
            self._completed: tuple[Record, ...] | None = None
            self._writer: object = None
            self._memory_used = 0

    @property
    def is_completed(self) -> bool:
        """Whether the cache holds all the records, and serves them."""
        return self._completed is not None

    def __len__(self) -> int:
        """Return how many records can be served, which is none until the cache is completed."""
        completed = self._completed
        return 0 if completed is None else len(completed)

    def __getitem__(self, position: int) -> Record:
        return self._require_completed()[position]

    def __iter__(self) -> Iterator[Record]:
        return iter(self._require_completed())

    def append(self, record: Record) -> None:
        """Keep `record`. Its array becomes read-only, since every reader gets the same one."""
        self._append(record, threading.get_ident())

    def complete(self) -> None:
        """End the writing. The records are served from now on, unless they did not fit."""
        self._complete(threading.get_ident())

    def replay(self, source: Callable[[], Iterable[Record]]) -> Iterator[Record]:
        """Yield the cached records if completed, else those of `source()`, which fill a cache that has no writer."""
        token = object()
        with self._lock:
            completed = self._completed
            if completed is None and self._writer is None:
                self._writer = token
        if completed is not None:
            yield from completed
            return
        try:
            for record in source():
                if self._writer is token:
                    self._append(record, token)
                yield record
        except BaseException:
            if self._writer is token and self._appended is not None:
                self.reset()
            raise
        if self._writer is token:
            self._complete(token)

    def _append(self, record: Record, writer: object) -> None:
        with self._lock:
            self._claim_for_writer(writer)
            if record.value is not None:
                self._memory_used += count_array_bytes(record.value)
            if self._memory_used > self.max_bytes:
                self._appended = None
            if self._appended is not None:
                if record.value is not None:
                    record.value.flags.writeable = False
                self._appended.append(record)

    def _complete(self, writer: object) -> None:
        with self._lock:
            self._claim_for_writer(writer)
            if self._appended is not None:
                self._completed = tuple(self._appended)
                self._appended = None

    def _claim_for_writer(self, writer: object) -> None:
        if self._completed is not None:
            raise UsageError("the cache is completed", hint="Call reset() to fill it again.")
        if self._writer not in (None, writer):
            raise UsageError("the cache has another writer")
        self._writer = writer

    def _require_completed(self) -> tuple[Record, ...]:
        completed = self._completed
        if completed is None:
            raise UsageError("the cache is not completed", hint="Read from the source, or use replay().")
        return completed
