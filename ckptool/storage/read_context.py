"""Holds what the reads of one run share: the checksums that have passed, and the bands that are in memory.

A cached reader keeps none of it, since a disk can fail at any time.

The one in use is a context variable, and no argument. It is needed deep inside `Piece.read` and `Piece.check`, whose
signatures are public, and the pieces that it serves are shared by all runs.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar, cast

from ckptool.storage.sources import ByteSource

T = TypeVar("T")

ReadObserver: TypeAlias = Callable[[int, Any], None]
"""A function that is given the offset and the bytes of a read, on the thread that made it."""

_context_in_use: ContextVar[ReadContext | None] = ContextVar("read_context", default=None)


class ReadContext:
    """The findings of one run, so that bytes which many pieces share are checked once in it."""

    def __init__(self) -> None:
        self._token = os.urandom(16)
        self._findings: dict[int, tuple[object, Any]] = {}
        """Each finding by the id of its subject, which is kept so that no other object can take that id."""
        self._observers: dict[int, tuple[ByteSource, ReadObserver]] = {}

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

    def observe_reads(self, source: ByteSource, observer: ReadObserver) -> None:
        """Show `observer` the runs of values that are read from `source` from now on."""
        self._observers[id(source)] = (source, observer)


def get_context_in_use() -> ReadContext | None:
    """Return the read context of the run that this thread reads for, or None outside a run."""
    return _context_in_use.get()


def record_finding(subject: object, finding: Any) -> None:
    """Remember something about `subject` for the rest of the run. Outside a run, nothing is remembered."""
    read_context = _context_in_use.get()
    if read_context:
        read_context._findings[id(subject)] = (subject, finding)


def recall_finding(subject: object) -> Any:
    """Return what this run has recorded about `subject`, or None."""
    read_context = _context_in_use.get()
    if read_context is None or id(subject) not in read_context._findings:
        return None
    _, finding = read_context._findings[id(subject)]
    return finding


def get_run_object(kind: type[T]) -> T:
    """Return the run's one object of a class, which is made on first use. Outside a run, each call makes one."""
    read_context = _context_in_use.get()
    if read_context is None:
        return kind()
    _, instance = read_context._findings.get(id(kind)) or read_context._findings.setdefault(id(kind), (kind, kind()))
    return cast(T, instance)


def report_read(source: ByteSource, offset: int, data: Any) -> None:
    """Show bytes that have been read to the run's observer of `source`, if it has one."""
    read_context = _context_in_use.get()
    if read_context and id(source) in read_context._observers:
        _, observer = read_context._observers[id(source)]
        observer(offset, data)


@lru_cache(maxsize=4)
def _get_worker_context(token: bytes) -> ReadContext:
    return ReadContext()
