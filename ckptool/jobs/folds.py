"""The folds that several jobs share: `SummaryFold`, which is behind `scan`, `trend` and `show`, and `HistogramFold`.

A histogram is counted in a second pass, once the first has found each tensor's range.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor

from msgspec import Struct

from ckptool.errors import CkptoolError
from ckptool.jobs.bundling import BundleFold
from ckptool.kernels.histograms import count_in_bins, merge_counts
from ckptool.kernels.statistics import (
    PlacedBlock,
    Summary,
    merge_summaries,
    summarise_blocks,
    summarise_concatenated,
)
from ckptool.pipeline.memory_cache import MemoryCache
from ckptool.pipeline.records import Fold, Record
from ckptool.reader.bundles import MAX_MEMBER_VALUES, MemberGroup

_MIN_THREADED_BYTES = 128 * 1024
"""Over smaller records, threads that count a histogram would only compete for the interpreter."""


class Histogram(Struct):
    """The counts of the finite values. A bin includes its lower edge, and the last its upper edge too."""

    edges: list[float]
    counts: list[int]


class SummaryFold(Fold[Summary, Summary]):
    """Computes the statistics of each work unit."""

    partial_type = Summary
    result_type = Summary
    order = "storage"

    def __init__(self, verify: bool = False, cache: MemoryCache | None = None) -> None:
        """The records are also kept in `cache`, for a second pass."""
        self.verify = verify
        self.keeps_values = cache is not None
        self._cache = cache
        self.saw_every_record = True
        """Whether this run began the fold, so that the cache has been given all the records."""

    def resume(self, results: Sequence[Summary | CkptoolError], partial: Summary | None) -> None:
        self.saw_every_record = not results and partial is None

    def transform(self, records: list[Record]) -> Sequence[tuple[Summary, Record | None]]:
        kept = [copy.copy(record) if self._cache is not None else None for record in records]
        blocks = [PlacedBlock(record.value, record.region, record.selection) for record in records]
        # With the same limit as a bundle's, a tensor has the same figures in a bundle and alone.
        summaries = summarise_blocks(blocks, max_stacked_values=MAX_MEMBER_VALUES)
        return list(zip(summaries, kept, strict=True))

    def merge(self, partial: Summary | None, record: Record) -> Summary:
        summary: Summary
        summary, kept = record.value
        if self._cache is not None:
            self._cache.append(kept)
        return merge_summaries(partial, summary) if partial else summary

    def finish(self, work: int, partial: Summary) -> Summary:
        return partial


class HistogramFold(Fold[list[int], list[int]]):
    """Counts the values of each work unit into that unit's bins."""

    partial_type = list[int]
    result_type = list[int]
    order = "storage"
    keeps_values = False

    def __init__(self, edges: Sequence[list[float]]) -> None:
        self._edges = edges

    def transform(self, records: list[Record]) -> list[list[int]]:
        return [count_in_bins(record.value, self._edges[record.work]) for record in records]

    def merge(self, partial: list[int] | None, record: Record) -> list[int]:
        return merge_counts(partial, record.value)

    def finish(self, work: int, partial: list[int]) -> list[int]:
        return partial

    def replay(self, records: Iterable[Record], works: Sequence[int], pool: Executor) -> list[list[int]]:
        """Return the results from records in memory. `works` gives the number that each unit has among them."""
        edges_of_work = dict(zip(works, self._edges, strict=True))
        wanted = [record for record in records if record.work in edges_of_work]
        are_large = sum(record.nbytes for record in wanted) >= len(wanted) * _MIN_THREADED_BYTES

        def count(record: Record) -> list[int]:
            return count_in_bins(record.value, edges_of_work[record.work])

        counts_of_work: dict[int, list[int]] = {}
        for record, counts in zip(wanted, (pool.map if are_large else map)(count, wanted), strict=True):
            counts_of_work[record.work] = merge_counts(counts_of_work.get(record.work), counts)
        return [counts_of_work[work] for work in works]


class BundleSummaryFold(BundleFold[Summary]):
    """Computes the statistics of each member of a bundle of small tensors."""

    partial_type = list[Summary]
    result_type = list[Summary]

    def __init__(self, verify: bool) -> None:
        self.verify = verify

    def transform_group(self, group: MemberGroup) -> Sequence[Summary]:
        return summarise_concatenated(group.values[0], group.shapes)
