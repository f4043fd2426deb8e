"""Holds what one run has learnt about checksums. A cached reader keeps none of it, since a disk can fail at any time.

The ledger in use is a context variable, and no argument. It is needed deep inside `Piece.read` and `Piece.check`, whose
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

_ledger_in_use: ContextVar[ChecksumLedger | None] = ContextVar("checksum_ledger", default=None)


class ChecksumLedger:
    """The findings of one run, so that bytes which many pieces share are checked once in it."""

    def __init__(self) -> None:
        self._token = os.urandom(16)
        self._findings: dict[int, tuple[object, Any]] = {}
        """Each finding by the id of its subject, which is kept so that no other object can take that id."""
        self._observers: dict[int, tuple[ByteSource, ReadObserver]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Arrive on a cluster's worker as that worker's own ledger for the run, which observes no reads."""
        return _get_worker_ledger, (self._token,)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Have the reads and checks of this thread use the ledger, until the block ends."""
        previous = _ledger_in_use.set(self)
        try:
            yield
        finally:
            _ledger_in_use.reset(previous)

    def observe_reads(self, source: ByteSource, observer: ReadObserver) -> None:
        """Show `observer` the runs of values that are read from `source` from now on."""
        self._observers[id(source)] = (source, observer)


def get_ledger_in_use() -> ChecksumLedger | None:
    """Return the ledger of the run that this thread reads for, or None outside a run."""
    return _ledger_in_use.get()


def record_finding(subject: object, finding: Any) -> None:
    """Remember something about `subject` for the rest of the run. Outside a run, nothing is remembered."""
    ledger = _ledger_in_use.get()
    if ledger:
        ledger._findings[id(subject)] = (subject, finding)


def recall_finding(subject: object) -> Any:
    """Return what this run has recorded about `subject`, or None."""
    ledger = _ledger_in_use.get()
    if ledger is None or id(subject) not in ledger._findings:
        return None
    _, finding = ledger._findings[id(subject)]
    return finding


def get_run_object(kind: type[T]) -> T:
    """Return the run's one object of a class, which is made on first use. Outside a run, each call makes one."""
    ledger = _ledger_in_use.get()
    if ledger is None:
        return kind()
    _, instance = ledger._findings.get(id(kind)) or ledger._findings.setdefault(id(kind), (kind, kind()))
    return cast(T, instance)


def report_read(source: ByteSource, offset: int, data: Any) -> None:
    """Show bytes that have been read to the run's observer of `source`, if it has one."""
    ledger = _ledger_in_use.get()
    if ledger and id(source) in ledger._observers:
        _, observer = ledger._observers[id(source)]
        observer(offset, data)


@lru_cache(maxsize=4)
def _get_worker_ledger(token: bytes) -> ChecksumLedger:
    return ChecksumLedger()
