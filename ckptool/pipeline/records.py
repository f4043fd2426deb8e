"""Defines what flows through a job: the work units that it wants read, their records, and the fold that merges them."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from msgspec import Struct

from ckptool.errors import CkptoolError, QueueClosedError
from ckptool.pipeline.typed_queue import Item, TypedQueue
from ckptool.reader.blocks import Order, Readable
from ckptool.tensors.selection import Region, Selection, select_all

PartialT = TypeVar("PartialT")
ResultT = TypeVar("ResultT")

_MAX_ITEMS_TAKEN_AT_ONCE = 1024


class WorkUnit(Struct):
    """Something to read that gives one result: a selection of a tensor, or something that a job makes of tensors."""

    readable: Readable
    name: str = ""
    """The tensor's name, where there is one tensor."""
    selection: Selection = select_all(())
    """The part to read. The default suits what has no parts, such as a bundle of small tensors."""
    other_names: Sequence[str] = ()
    """The other tensors that its result is about: the partner in a pair, or the members of a bundle."""

    def describe(self) -> str:
        """Return the text by which a saved state knows this unit again."""
        axes = [(axis.start, axis.step, len(axis)) for axis in self.selection.region]
        return f"{self.name}{axes}"


def fingerprint_units(units: Sequence[WorkUnit]) -> int:
    """Return a CRC-32 of what the units read, in their order."""
    crc = 0
    for unit in units:
        crc = zlib.crc32(f"{unit.describe()}{list(unit.other_names)!a}".encode(errors="backslashreplace"), crc)
    return crc


class Record(Struct, gc=False):
    """One block of a work unit, with its values."""

    work: int
    """How many work units came before this record's."""
    offset: int
    """How many values of its work unit came before this record."""
    name: str
    selection: Selection
    region: Region
    """The tensor's indices that the record holds, along each axis."""
    nbytes: int
    last: bool
    """Whether this is the last record of its work unit."""
    value: Any = None
    """An array with an axis for each of the tensor's, or what the reader's `transform` made of it."""

    @property
    def key(self) -> str:
        """A name for the record that no other record of the same reader has."""
        return f"{self.work}:{self.offset}"

    @property
    def size(self) -> int:
        """How many values the record holds."""
        return prod(map(len, self.region))


Transform: TypeAlias = Callable[[list[Record]], Sequence[Any]]
"""A function that makes a new value for each of some records, which may be of several work units, on any thread."""


class Fold(Generic[PartialT, ResultT]):
    """A computation that gives each work unit a result, by way of a partial result that grows with each record.

    Both are small and can be saved, and are replaced, never changed. Records are merged in their order, so a result is
    the same for any number of threads and any point of stopping. `work` is always the number of a work unit.
    """

    partial_type: Any
    """The type as which a saved partial result is read back."""
    result_type: Any
    """The type as which a saved result is read back."""
    order: Order = "c"
    verify = False
    """Whether to check the checksum of a piece even if a unit reads only a part of it."""
    survives_errors = True
    """Whether a unit that cannot be read gets its error in the place of a result. If not, the error ends the job."""
    block_divisor = 1
    """Blocks are this many times smaller than usual, for a fold that turns each byte into many."""
    counts_as_progress = True
    """False for a fold whose bytes the job cannot know beforehand, and so has left out of its total."""
    keeps_values = True
    """False if `transform` keeps only a little of each block, so that more blocks may be under way."""

    def transform(self, records: list[Record]) -> Sequence[Any]:
        """Return what `merge` needs of each record. This is the heavy work, and runs on any thread or worker."""
        raise NotImplementedError

    def can_run_on_cluster(self, work: int) -> bool:
        """Return False if `transform` keeps tensor data of that unit, which is then read on this machine."""
        return True

    def merge(self, partial: PartialT | None, record: Record) -> PartialT:
        """Add a record, whose value is now what `transform` made. `partial` is None at the start of a unit."""
        raise NotImplementedError

    def finish(self, work: int, partial: PartialT) -> ResultT:
        """Return the result of a unit whose last record has been merged."""
        raise NotImplementedError

    def resume(self, results: Sequence[Any], partial: PartialT | None) -> None:
        """Learn what earlier runs have done. This is called once, before any record."""


class WorkSupply(Protocol):
    """Where a record reader takes its work units from, in order: a job's list, or a typed queue."""

    def take(self) -> WorkUnit | CkptoolError | None:
        """Return the next unit, or the reason why it cannot be read, or None if none is at hand."""

    def wait(self) -> bool:
        """Wait until a unit is at hand, and return False if none will ever be."""


class ListedWork:
    """The work units of a list, from number `first` on."""

    def __init__(self, units: Sequence[WorkUnit], first: int) -> None:
        self._units = deque(units[first:])

    def take(self) -> WorkUnit | None:
        return self._units.popleft() if self._units else None

    def wait(self) -> bool:
        return bool(self._units)


class QueuedWork:
    """A work unit for each `(checkpoint, tensor name, index)` that a producer puts on a queue."""

    def __init__(self, queue: TypedQueue) -> None:
        self._queue = queue
        self._items: deque[Item] = deque()

    def take(self) -> WorkUnit | CkptoolError | None:
        if not self._items:
            self._items.extend(self._queue.get_up_to(_MAX_ITEMS_TAKEN_AT_ONCE, wait=False))
        if not self._items:
            return None
        checkpoint, name, index = self._items.popleft()
        try:
            tensor = checkpoint[name]
            return WorkUnit(tensor, name, index if isinstance(index, Selection) else tensor.select(index))
        except CkptoolError as error:
            return error

    def wait(self) -> bool:
        try:
            self._items.extend(self._queue.get_up_to(_MAX_ITEMS_TAKEN_AT_ONCE))
        except QueueClosedError:
            return False
        return True
