"""Reads blocks ahead of the record reader.

The `Prefetcher` cuts work units into blocks, and groups those into tasks. `Workers` decide where a task runs: on
threads here, or on a cluster (`cluster.py`). There `TaskReader` calls each unit's `read_block`, which fetches the
bytes, and then the fold's `transform`.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ckptool.errors import CkptoolError, InternalError
from ckptool.pipeline.records import Record, Transform, WorkSupply, WorkUnit
from ckptool.reader.blocks import ChecksumProgress, Order
from ckptool.storage.read_context import ReadContext
from ckptool.storage.store import ReadAhead, Store
from ckptool.storage.system import MAX_REQUESTS, keep_freed_memory

_MIN_THREADED_BLOCK_BYTES = 32 * 1024
"""Smaller blocks cost interpreter time, not I/O or arithmetic, and threads would only compete for the interpreter."""

_MAX_TASK_TENSORS = 1024


class BlockRead(Struct):
    """The reading of one block, from when it is planned until it is consumed.

    It has exactly one of a record, an error and `is_end`. The record gets its value when the task is carried out.
    """

    work: int
    """The number of its work unit."""
    unit: WorkUnit | None = None
    record: Record | None = None
    error: BaseException | None = None
    checksum_progress: Sequence[ChecksumProgress] = ()
    is_end: bool = False
    """Whether it stands for the end of all work, and for no block."""
    sequential: bool = False
    """Whether it must be read after the block before it, and not beside it."""
    tensor_count: int = 1

    def fail(self, error: BaseException) -> None:
        """Replace the record with `error`."""
        self.record = None
        self.error = error


Task: TypeAlias = list[BlockRead]


class Workers(Protocol):
    """Whatever carries out tasks: threads or a cluster."""

    task_blocks: int
    """How many full blocks make a task."""
    keeps_sequences_whole: bool
    """Whether all the blocks of a unit that must be read in sequence belong in one task."""

    @property
    def max_tasks(self) -> int:
        """How many tasks may be under way, which bounds the memory."""

    def start(self, task: Task, task_reader: TaskReader) -> Callable[[], Task]:
        """Begin a task, and return a function that waits for it. Tasks are waited for in the order of their starts."""

    def cancel(self) -> None:
        """Drop the tasks under way, without waiting. Others may be started later."""


class Prefetcher:
    """The planner of tasks, which gives their finished reads in order, wherever they were carried out.

    A task is filled up to a number of bytes, so that many small tensors share one hand-off.
    """

    def __init__(
        self,
        supply: WorkSupply,
        task_reader: TaskReader,
        workers: Workers,
        *,
        order: Order,
        first_work: int,
        first_block: int,
        first_offset: int,
    ) -> None:
        """The first unit of `supply` has the number `first_work`, and is entered at that block and value offset."""
        self._supply = supply
        self._task_reader = task_reader
        self._workers = workers
        self._order = order
        self._next_work = first_work
        self._first_block = first_block
        self._first_offset = first_offset
        self._unplanned_reads: Iterator[BlockRead] = iter(())
        """The blocks of the latest work unit that are in no task yet."""
        self._running_tasks: deque[Callable[[], Task]] = deque()
        """For each task under way, a function that waits for it."""
        self.finished_reads: deque[BlockRead] = deque()
        """The reads that are done and come next in order."""

    def abandon(self, work: int) -> None:
        """Plan no more blocks of that work unit."""
        if work == self._next_work - 1:
            self._unplanned_reads = iter(())

    def fetch(self) -> None:
        """Add at least one read to `finished_reads`. This waits for more work only when none is in hand."""
        self._start_tasks()
        while not self._running_tasks:
            if not self._supply.wait():
                self.finished_reads.append(BlockRead(self._next_work, is_end=True))
                return
            self._start_tasks()
        wait_for_task = self._running_tasks[0]
        self.finished_reads.extend(wait_for_task())
        self._running_tasks.popleft()

    def _start_tasks(self) -> None:
        while len(self._running_tasks) < self._workers.max_tasks:
            task = self._plan_task()
            if not task:
                return
            if isinstance(self._workers, Threads) and any(store.is_remote for store in _find_stores(task)):
                self._workers = _RequestThreads(self._workers)
            self._running_tasks.append(self._workers.start(task, self._task_reader))

    def _plan_task(self) -> Task:
        task: Task = []
        # Blocks are seldom quite full, so a task counts as full within half a block of its size.
        full_bytes = self._task_reader.block_bytes * (self._workers.task_blocks - 0.5)
        nbytes = 0
        tensor_count = 0
        must_take_next = False
        while must_take_next or (nbytes <= full_bytes and tensor_count < _MAX_TASK_TENSORS):
            read = next(self._unplanned_reads, None)
            if read is None:
                read = self._enter_next_unit()
            if read is None:
                break
            task.append(read)
            tensor_count += read.tensor_count
            must_take_next = False
            if read.record:
                nbytes += read.record.nbytes
                must_take_next = read.sequential and self._workers.keeps_sequences_whole and not read.record.last
        return task

    def _enter_next_unit(self) -> BlockRead | None:
        """Return the first read of the next work unit, or None if no unit is at hand."""
        unit = self._supply.take()
        if unit is None:
            return None
        self._unplanned_reads = self._iter_reads(unit, self._next_work, self._first_block, self._first_offset)
        self._next_work += 1
        self._first_block = 0
        self._first_offset = 0
        return next(self._unplanned_reads)

    def _iter_reads(
        self, unit: WorkUnit | CkptoolError, work: int, first_block: int, offset: int
    ) -> Iterator[BlockRead]:
        """Yield a read for each block of a unit, whose record has no value yet."""
        if isinstance(unit, CkptoolError):
            yield BlockRead(work, error=unit)
            return
        try:
            blocks = unit.readable.iter_blocks(unit.selection, self._order, self._task_reader.block_bytes, first_block)
            for block in blocks:
                record = Record(work, offset, unit.name, unit.selection, block.region, block.nbytes, block.last)
                yield BlockRead(work, unit, record, sequential=block.sequential, tensor_count=block.tensors)
                if block.last:
                    return
                offset += record.size
            raise InternalError("its blocks ran out before the last one", tensor=unit.name)
        except CkptoolError as error:
            yield BlockRead(work, error=error)


def _allow_any_unit(work: int) -> bool:
    return True


class TaskReader(Struct, frozen=True):
    """What carries out a task. It is sent along with each task that runs on a cluster."""

    block_bytes: int
    verify: bool
    transform: Transform | None
    read_context: ReadContext
    can_run_on_cluster: Callable[[int], bool] = _allow_any_unit
    """A test of whether what `transform` makes of a work unit is small enough to come back from a cluster."""

    def read(self, task: Task) -> Task:
        """Give each record of `task` its value, or replace the record with an error.

        About one block's worth of values is in memory at a time, however many the task has.
        """
        stores = _find_stores(task)
        batch_start = 0
        batch_bytes = 0
        for batch_stop, read in enumerate(task, 1):
            if read.record:
                batch_bytes += read.record.nbytes
            if batch_bytes > self.block_bytes / 2 or batch_stop == len(task):
                self._read_batch(task[batch_start:batch_stop], stores)
                batch_start = batch_stop
                batch_bytes = 0
        return task

    def _read_batch(self, batch: Task, stores: set[Store]) -> None:
        """Read the blocks, with one read for small pieces that lie side by side, and transform them in one call."""
        planned = [(read, read.unit, read.record) for read in batch if read.unit and read.record]
        extents: list[tuple[str, int, int]] = []
        for _, unit, record in planned:
            extents += unit.readable.locate(record.region)
        read_ahead = ReadAhead(extents)
        records = []
        with self.read_context.in_use(), ExitStack() as stack:
            for store in stores:
                stack.enter_context(store.batching_reads(read_ahead))
            for read, unit, record in planned:
                try:
                    record.value, read.checksum_progress = unit.readable.read_block(
                        unit.selection, record.region, self.verify
                    )
                    records.append(record)
                except CkptoolError as error:
                    read.fail(error)
        if self.transform and records:
            for record, value in zip(records, self.transform(records), strict=True):
                record.value = value


class Threads:
    """A pool of threads for local files. A task that threads would not speed up runs on the thread that awaits it."""

    keeps_sequences_whole = False

    def __init__(self, count: int) -> None:
        self.count = count
        self.task_blocks = 1
        self.max_tasks = 2 * count
        self._pool: ThreadPoolExecutor | None = None
        self._futures: deque[Future[Task]] = deque()
        """Those of the tasks under way."""
        keep_freed_memory()

    @property
    def pool(self) -> Executor:
        """Its threads start when they are needed, and end with `close` or with this object."""
        if self._pool is None:
            self._pool = ThreadPoolExecutor(self.count, "ckptool-read")
        return self._pool

    def start(self, task: Task, task_reader: TaskReader) -> Callable[[], Task]:
        nbytes = sum([read.record.nbytes for read in task if read.record])
        tensor_count = sum([read.tensor_count for read in task])
        has_small_blocks = nbytes < tensor_count * min(_MIN_THREADED_BLOCK_BYTES, task_reader.block_bytes // 2)
        if self.count == 1 or has_small_blocks or any(read.sequential for read in task) or _has_small_pieces(task):
            return partial(task_reader.read, task)
        future = self.pool.submit(task_reader.read, task)
        self._futures.append(future)
        return partial(self._wait, future)

    def cancel(self) -> None:
        while self._futures:
            self._futures.pop().cancel()

    def close(self) -> None:
        """End the threads, without waiting. Others start if there is more to do."""
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._pool = None

    def _wait(self, future: Future[Task]) -> Task:
        if future in self._futures:
            self._futures.remove(future)
        return future.result()


class _RequestThreads:
    """The stand-in for a job's threads once it reads from a URL, where a task spends most of its time waiting.

    Each task under way has a thread, so none is ever queued and there is nothing to cancel. The threads end when
    this object is dropped.
    """

    task_blocks = 1
    keeps_sequences_whole = False

    def __init__(self, threads: Threads) -> None:
        self.max_tasks = max(MAX_REQUESTS, threads.max_tasks)
        self._transform_slots = threading.Semaphore(threads.count)
        self._pool = ThreadPoolExecutor(self.max_tasks, "ckptool-request")

    def start(self, task: Task, task_reader: TaskReader) -> Callable[[], Task]:
        if task_reader.transform:
            task_reader = replace(task_reader, transform=partial(self._transform_in_turn, task_reader.transform))
        if any(read.sequential for read in task):
            return partial(task_reader.read, task)
        return self._pool.submit(task_reader.read, task).result

    def cancel(self) -> None:
        pass

    def _transform_in_turn(self, transform: Transform, records: list[Record]) -> Sequence[Any]:
        """Call `transform`, on no more threads at once than the job was given."""
        with self._transform_slots:
            return transform(records)


def _find_stores(task: Task) -> set[Store]:
    """Return the stores that a task reads from."""
    stores: set[Store] = set()
    for read in task:
        if read.unit:
            stores.update(read.unit.readable.stores)
    return stores


def _has_small_pieces(task: Task) -> bool:
    """Return whether the largest block of a task is joined from many small pieces, as when many ranks saved it."""
    largest = max(task, key=lambda read: read.record.nbytes if read.record else 0)
    if not (largest.unit and largest.record):
        return False
    piece_count = len(largest.unit.readable.locate(largest.record.region))
    return piece_count > 2 and largest.record.nbytes < piece_count * _MIN_THREADED_BLOCK_BYTES
