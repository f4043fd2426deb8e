"""Checks the checksums that cover many tensors at once, as part of a job and without reading the values twice.

While the job's folds read values, their CRCs are collected. The bytes that are left over become work units of one
more fold, which is parallel and resumable like any other. On a cluster nothing is collected, so it reads them all.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from ckptool.errors import CkptoolError
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.records import Fold, Record, WorkUnit
from ckptool.reader.shared_checksums import SharedChecksum
from ckptool.storage.read_context import get_read_context
from ckptool.tables.checksums import Checksum, PartialCrc
from ckptool.tensors.selection import select

_MIN_COLLECTED_BYTES = 16 * 1024
"""Fewer bytes are quicker to read again along with their neighbours than to join by their CRC."""
_MAX_UNJOINED_SPANS = 1024
_MAX_BRIDGED_BYTES = 4 * 1024 * 1024
"""In a compressed stream, a gap of up to this size between two reads is read at once. Later it would take a seek."""


class SharedChecks:
    """The checks of some shared checksums. Make it before the folds that read values, and call `finish` after them."""

    def __init__(
        self, engine: Engine, key: str, checksums: Sequence[SharedChecksum], small: Sequence[SharedChecksum] = ()
    ) -> None:
        """The `small` ones are each checked in one go, and are no part of the state."""
        self._small = small
        self._engine = engine
        self._key = key
        self._checksums = checksums
        self._collectors = [_SpanCollector(shared.checksum) for shared in checksums]
        if not checksums:
            return
        for collector, spans in zip(self._collectors, self._load_spans(f"{key}.collected") or [], strict=False):
            collector.add_spans(spans)
        for shared, collector in zip(checksums, self._collectors, strict=True):
            engine.read_context.observe_reads(shared.checksum.source, collector.add_read)
        engine.journal.store_on_every_save(f"{key}.collected", self._get_collected_spans)

    def finish(self) -> list[tuple[SharedChecksum, CkptoolError]]:
        """Read what the job has left unread, and return each checksum that does not hold, with its error."""
        return self._finish_collected() + self._check_small()

    def _check_small(self) -> list[tuple[SharedChecksum, CkptoolError]]:
        with self._engine.read_context.in_use():
            return [
                (shared, shared.checksum.mismatch_error()) for shared in self._small if not shared.checksum.matches()
            ]

    def _finish_collected(self) -> list[tuple[SharedChecksum, CkptoolError]]:
        if not self._checksums:
            return []
        # The work units must be the same in every run, so the spans that they follow from are fixed once.
        all_spans = self._load_spans(f"{self._key}.known")
        if all_spans is None:
            all_spans = self._get_collected_spans()
            self._engine.journal.store(f"{self._key}.known", all_spans)
        owners = []
        units = []
        for number, (shared, spans) in enumerate(zip(self._checksums, all_spans, strict=True)):
            checksum = shared.checksum
            for gap in checksum.find_gaps(checksum.join(spans)):
                owners.append(number)
                units.append(WorkUnit(shared, selection=select((gap.stop,), slice(gap.start, gap.stop))))
        fold = _CrcFold([self._checksums[number].checksum for number in owners])

        completed_spans = [list(spans) for spans in all_spans]
        errors: dict[int, CkptoolError] = {}
        for number, result in zip(owners, self._engine.fold(self._key, fold, units), strict=True):
            if isinstance(result, CkptoolError):
                errors.setdefault(number, result)
            else:
                completed_spans[number].append(result)
        for number, shared in enumerate(self._checksums):
            if number not in errors and not shared.checksum.matches(completed_spans[number]):
                errors[number] = shared.checksum.mismatch_error()
        return [(self._checksums[number], errors[number]) for number in sorted(errors)]

    def finish_or_raise(self) -> None:
        """Do what `finish` does, and raise the first error."""
        for _, error in self.finish():
            raise error

    def _get_collected_spans(self) -> list[list[PartialCrc]]:
        with self._engine.read_context.in_use():
            return [collector.get_spans() for collector in self._collectors]

    def _load_spans(self, key: str) -> list[list[PartialCrc]] | None:
        all_spans = self._engine.journal.load(key, list[list[PartialCrc]])
        if all_spans is not None and len(all_spans) != len(self._checksums):
            raise self._engine.journal.damage_error("its checksums do not match its job")
        return all_spans


class _SpanCollector:
    """The CRCs of the bytes under one checksum, gathered from whichever threads read them."""

    def __init__(self, checksum: Checksum) -> None:
        self._checksum = checksum
        self._lock = threading.Lock()
        self._joined: list[PartialCrc] = []
        self._unjoined: list[PartialCrc] = []
        self._open_span = PartialCrc(checksum.offset, checksum.offset, 0)
        """In a compressed stream, the span that the latest reads have made, one after the other."""

    def add_read(self, offset: int, data: Any) -> None:
        """Take the CRC of bytes that were read from the checksum's source."""
        if offset < self._checksum.offset or offset + len(data) > self._checksum.offset + self._checksum.size:
            return
        if self._checksum.source.sequential:
            self._add_stream_read(offset, data)
        elif len(data) >= _MIN_COLLECTED_BYTES:
            self.add_spans([self._checksum.span(offset, data)])

    def _add_stream_read(self, offset: int, data: Any) -> None:
        """Continue the open span with this read, however small it is, or else begin another."""
        gap_start = self._open_span.stop
        if 0 < offset - gap_start <= _MAX_BRIDGED_BYTES:
            self._add_stream_read(gap_start, self._checksum.source.read(gap_start, offset - gap_start))
        stop = offset + len(data)
        with self._lock:
            span = self._open_span
            if offset <= span.stop < stop:
                crc = self._checksum.crc.compute(data[span.stop - offset :], span.crc)
                self._open_span = PartialCrc(span.start, stop, crc)
                return
            if len(data) < _MIN_COLLECTED_BYTES or span.start <= offset <= span.stop:
                return
            self._open_span = self._checksum.span(offset, data)
        if span.start < span.stop:
            self.add_spans([span])

    def add_spans(self, spans: Sequence[PartialCrc]) -> None:
        """Take CRCs that are known already."""
        with self._lock:
            self._unjoined += spans
            if len(self._unjoined) > _MAX_UNJOINED_SPANS:
                self._join()

    def get_spans(self) -> list[PartialCrc]:
        """Return all that is known, in the fewest spans. It is everything if a piece has found the checksum to hold."""
        checksum = self._checksum
        if get_read_context().checksum_matches.get(checksum):
            return [PartialCrc(checksum.offset, checksum.offset + checksum.size, checksum.expected)]
        with self._lock:
            self._join()
            span = self._open_span
            return checksum.join([*self._joined, span]) if span.start < span.stop else self._joined

    def _join(self) -> None:
        self._joined = self._checksum.join(self._joined + self._unjoined)
        self._unjoined = []


class _CrcFold(Fold[PartialCrc, PartialCrc]):
    """The fold that joins the CRCs of the blocks of each range of bytes."""

    partial_type = PartialCrc
    result_type = PartialCrc
    keeps_values = False
    counts_as_progress = False

    def __init__(self, checksum_of_unit: Sequence[Checksum]) -> None:
        self._checksum_of_unit = checksum_of_unit

    @staticmethod
    def transform(records: list[Record]) -> list[PartialCrc]:
        # This is static so that the checksums, with their open files, are not sent to a cluster along with it.
        return [record.value for record in records]

    @staticmethod
    def can_run_on_cluster(work: int) -> bool:
        return True  # This is static for the same reason.

    def merge(self, partial: PartialCrc | None, record: Record) -> PartialCrc:
        spans = [record.value] if partial is None else [partial, record.value]
        return self._checksum_of_unit[record.work].join(spans)[0]

    def finish(self, work: int, partial: PartialCrc) -> PartialCrc:
        return partial
