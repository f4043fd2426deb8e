"""A task is a list of block reads that one thread or worker carries out together. This module carries one out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeAlias

from msgspec import Struct

from ckptool.errors import CkptoolError
from ckptool.pipeline.records import Record, Transform
from ckptool.pipeline.work_units import WorkUnit
from ckptool.reader.blocks import ChecksumProgress
from ckptool.storage.read_ahead import ReadAhead
from ckptool.storage.read_context import ReadContext
from ckptool.storage.store import Store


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


def find_stores(task: Task) -> set[Store]:
    """Return the stores that a task reads from."""
    stores: set[Store] = set()
    for read in task:
        if read.unit:
            stores.update(read.unit.readable.stores)
    return stores


def _allow_any_unit(work: int) -> bool:
    return True


class TaskReader(Struct, frozen=True):
    """Carries out tasks. It is sent along with each task that runs on a cluster."""

    block_bytes: int
    verify: bool
    transform: Transform | None
    read_context: ReadContext
    can_run_on_cluster: Callable[[int], bool] = _allow_any_unit
    """Says whether what `transform` makes of a work unit is small enough to come back from a cluster."""

    def read(self, task: Task) -> Task:
        """Give each record of `task` its value, or replace the record with an error.

        About one block's worth of values is in memory at a time, however many the task has.
        """
        stores = find_stores(task)
        batch_start = 0
        batch_bytes = 0
        for batch_stop, read in enumerate(task, 1):
            if read.record:
                batch_bytes += read.record.nbytes
            if 2 * batch_bytes > self.block_bytes or batch_stop == len(task):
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
