"""Finds where a tensor has its first NaN, its largest value or its smallest."""

from collections.abc import Sequence
from functools import partial

from ckptool.kernels.pooling import Candidate, Goal, find_candidate
from ckptool.pipeline.engine import Run
from ckptool.pipeline.record_reader import RecordReader
from ckptool.pipeline.records import Record, WorkUnit
from ckptool.tensors.selection import Shape, unravel


def find_index(unit: WorkUnit, goal: Goal, run: Run) -> Shape | None:
    """Return the index in the unit's selection of the first value that best meets `goal`, or None if none does.

    The run's `progress` is given counts of values. The search for a NaN reads no further than the first.
    """
    best_rank: float | None = None
    best_position = 0
    transform = partial(_find_candidates, goal)
    with RecordReader([unit], threads=run.threads, block_bytes=run.block_bytes, transform=transform) as reader:
        for record in reader:
            if run.progress:
                run.progress(record.offset, unit.selection.size)
            candidate: Candidate | None = record.value
            if candidate is not None and (best_rank is None or candidate.rank > best_rank):
                best_rank = candidate.rank
                best_position = record.offset + candidate.position
                if candidate.is_unbeatable:
                    break
    return None if best_rank is None else unravel(best_position, unit.selection.shape)


def _find_candidates(goal: Goal, records: list[Record]) -> Sequence[Candidate | None]:
    return [find_candidate(record.value, goal) for record in records]
