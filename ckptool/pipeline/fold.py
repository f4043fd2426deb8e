"""The base class of a job's work, which is a fold over records."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from ckptool.pipeline.records import Record
from ckptool.reader.blocks import Order

PartialT = TypeVar("PartialT")
ResultT = TypeVar("ResultT")


class Fold(Generic[PartialT, ResultT]):
    """Turns each work unit into a result, by way of a partial result that grows with each of the unit's records.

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
    """This is False for a fold whose bytes the job cannot know beforehand, and so has left out of its total."""
    keeps_values = True
    """This is False if `transform` keeps only a little of each block, so that more blocks may be under way."""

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
