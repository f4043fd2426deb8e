"""Gives the values of work units block by block and in order, from a position that can be saved.

The reading itself is done ahead of need, in `prefetch.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from ckptool.errors import CkptoolError, InternalError, StateError, UsageError
from ckptool.pipeline import encoding
from ckptool.pipeline.encoding import Count
from ckptool.pipeline.prefetch import BlockRead, Prefetcher, TaskReader, Threads, Workers
from ckptool.pipeline.records import ListedWork, QueuedWork, Record, Transform, WorkSupply, WorkUnit
from ckptool.pipeline.typed_queue import TypedQueue
from ckptool.reader.blocks import ChecksumProgress, Order
from ckptool.storage.read_context import ReadContext
from ckptool.tables.checksums import PartialCrc
from ckptool.tensors.selection import Shape

BLOCK_BYTES = 4 * 1024 * 1024
_READER_STATE_VERSION = 1
"""The version of what a reader's serialized state holds, and of the rule for the edges of the blocks that it counts."""

_PartialCrcsOfPieces = tuple[tuple[Shape, tuple[PartialCrc, ...]], ...]


class Position(Struct, frozen=True, gc=False):
    """How far the reader's caller has come. What was only prefetched does not count."""

    work_units_completed: Count = 0
    records_produced: Count = 0
    block: Count = 0
    """How many blocks of the work unit that is begun have been given."""
    offset: Count = 0
    """How many values those blocks held."""
    work: str | None = None
    """The description of the work unit that is begun, if one is."""
    spans: _PartialCrcsOfPieces = ()
    """For each piece that is partly read, its start and the CRCs of the bytes so far."""

    def is_consistent(self) -> bool:
        """Return whether a reader could ever have been at this position."""
        if self.work is None:
            return self.block == 0 and self.offset == 0 and not self.spans
        for _, partial_crcs in self.spans:
            if not all(partial_crc.is_possible() for partial_crc in partial_crcs):
                return False
        return 0 < self.block <= min(self.offset, self.records_produced)


class _ReaderState(Struct):
    """What `serialize_state` writes."""

    version: int
    order: str
    block_bytes: int
    position: Position


class RecordReader:
    """A reader of the work units `(checkpoint, tensor name, index)` of `queue`, for one consuming thread.

    With `order="c"` a unit's records follow one another in C order; with `"storage"`, as they are stored.
    They come in the same order for any number of `threads`, on which `transform` also runs.
    A piece that a unit covers has its checksum checked before the unit's last record is given;
    with `verify`, so has every piece that it touches.

    A job knows all its work units beforehand, and gives their list in the place of a queue. It also gives the
    `read_context` that all its readers share.
    """

    def __init__(
        self,
        queue: TypedQueue | Sequence[WorkUnit],
        *,
        order: Order = "c",
        threads: int = 1,
        verify: bool = False,
        block_bytes: int = BLOCK_BYTES,
        transform: Transform | None = None,
        read_context: ReadContext | None = None,
    ) -> None:
        if order not in ("c", "storage") or threads < 1 or block_bytes < 1:
            raise UsageError('order must be "c" or "storage", and threads and block_bytes at least 1')
        self._units = queue
        self._order = order
        self._block_bytes = block_bytes
        self._task_reader = TaskReader(
            block_bytes, verify, transform, ReadContext() if read_context is None else read_context
        )
        self._own_threads = Threads(threads)
        self._workers: Workers = self._own_threads
        self._prefetcher: Prefetcher | None = None
        self.position = Position()

    @staticmethod
    def work_queue(capacity: int = 4096) -> TypedQueue:
        """Return a queue for work units. A unit's index is any NumPy basic index, such as `...` for all."""
        return TypedQueue([Mapping, str, object], capacity=capacity)

    def use_workers(self, workers: Workers, can_run_on_cluster: Callable[[int], bool]) -> None:
        """Have `workers` read, in the place of the reader's own threads. The records are the same."""
        self._workers = workers
        self._task_reader = replace(self._task_reader, can_run_on_cluster=can_run_on_cluster)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_prefetching()

    def __iter__(self) -> Iterator[Record]:
        return iter(self.read, None)

    @property
    def records_produced(self) -> int:
        """How many records have been given."""
        return self.position.records_produced

    @property
    def work_units_completed(self) -> int:
        """How many work units have been given in full, or skipped."""
        return self.position.work_units_completed

    def read(self) -> Record | None:
        """Return the next record, or None once the queue is closed and drained."""
        records = self.read_up_to(1)
        return records[0] if records else None

    def read_up_to(self, count: int) -> list[Record]:
        """Return up to `count` records of one work unit, or none once the queue is closed and drained.

        A block that fails raises, and does so again until `skip` is called. The records before it come first.
        """
        if count < 1:
            raise UsageError("count must be at least 1")
        records: list[Record] = []
        while len(records) < count:
            read = self._peek()
            if read.record and read.unit:
                self._consume(read, read.unit, read.record)
            if read.error and not records:
                raise read.error
            if read.record is None:
                break
            records.append(read.record)
            if read.record.last:
                break
        return records

    def skip(self) -> None:
        """Give up the work unit that is being read, and count it as completed."""
        if self._peek().is_end:
            return
        assert self._prefetcher
        self._prefetcher.finished_reads.popleft()
        self._prefetcher.abandon(self.work_units_completed)
        self.position = Position(self.work_units_completed + 1, self.records_produced)

    def reset(self) -> None:
        """Return to the state of a new reader. Work units already taken from the queue are dropped."""
        self._stop_prefetching()
        self.position = Position()

    def serialize_state(self, position: Position | None = None) -> bytes:
        """Return the reader's present position as bytes, or an earlier `position` of it."""
        if position is None:
            position = self.position
        return encoding.encode(_ReaderState(_READER_STATE_VERSION, self._order, self._block_bytes, position))

    def restore_state(self, state: bytes) -> None:
        """Continue from a serialized state. A state that is refused leaves the reader reset.

        The queue must then give the work units from number `work_units_completed` on.
        """
        self.reset()
        saved = encoding.decode(state, _ReaderState)
        if (saved.version, saved.order, saved.block_bytes) != (_READER_STATE_VERSION, self._order, self._block_bytes):
            raise StateError("the state is of a reader with another version, order or block size")
        if not saved.position.is_consistent():
            raise StateError("the state's counts are inconsistent")
        self.position = saved.position

    def _start_prefetching(self) -> Prefetcher:
        supply: WorkSupply
        if isinstance(self._units, TypedQueue):
            supply = QueuedWork(self._units)
        else:
            supply = ListedWork(self._units, first=self.work_units_completed)
        return Prefetcher(
            supply,
            self._task_reader,
            self._workers,
            order=self._order,
            first_work=self.work_units_completed,
            first_block=self.position.block,
            first_offset=self.position.offset,
        )

    def _stop_prefetching(self) -> None:
        self._workers.cancel()
        self._own_threads.close()
        self._prefetcher = None

    def _peek(self) -> BlockRead:
        """Return the read that comes next, and leave it in place until it is consumed."""
        position = self.position
        if self._prefetcher is None:
            self._prefetcher = self._start_prefetching()
        finished_reads = self._prefetcher.finished_reads
        while True:
            if not finished_reads:
                self._prefetcher.fetch()
            read = finished_reads[0]
            if read.work >= position.work_units_completed:
                break
            finished_reads.popleft()  # It belongs to a unit that was skipped.
        if (read.record is not None) + (read.error is not None) + read.is_end != 1:
            raise InternalError("a block's read must give exactly one of a record, an error and the end")
        if position.work is not None and (read.is_end or (read.unit and read.unit.describe() != position.work)):
            raise StateError(f"the queue does not continue with the work unit that was begun: {position.work}")
        return read

    def _consume(self, read: BlockRead, unit: WorkUnit, record: Record) -> None:
        """Move past a record. If it completes a checksum that fails, the read gets that error instead."""
        assert self._prefetcher
        position = self.position
        partial_crcs = position.spans
        if read.checksum_progress:
            try:
                with self._task_reader.read_context.in_use():
                    partial_crcs = _advance_checksums(unit, partial_crcs, read.checksum_progress)
            except CkptoolError as error:
                read.fail(error)
                return
        self._prefetcher.finished_reads.popleft()
        if record.last:
            self.position = Position(position.work_units_completed + 1, position.records_produced + 1)
        else:
            self.position = Position(
                work_units_completed=position.work_units_completed,
                records_produced=position.records_produced + 1,
                block=position.block + 1,
                offset=record.offset + record.size,
                work=unit.describe(),
                spans=partial_crcs,
            )


def _advance_checksums(
    unit: WorkUnit, earlier: _PartialCrcsOfPieces, progress: Sequence[ChecksumProgress]
) -> _PartialCrcsOfPieces:
    """Add one block's CRCs to the earlier ones, check the pieces that are now complete, and return the others."""
    unfinished = dict(earlier)
    for piece_start, new_crcs, is_final in progress:
        all_crcs = [*unfinished.pop(piece_start, ()), *new_crcs]
        joined = unit.readable.advance_checksum(ChecksumProgress(piece_start, all_crcs, is_final))
        if joined:
            unfinished[piece_start] = tuple(joined)
    return tuple(unfinished.items())
