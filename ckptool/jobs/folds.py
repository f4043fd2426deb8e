"""The folds that several jobs share: `SummaryFold`, which is behind `scan`, `trend` and `show`, and `HistogramFold`.

A histogram is counted in a second pass, once the first has found each tensor's range. `fold_with_bundles` takes a job's
small tensors through the pipeline in bundles, and then the rest one by one.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from typing import Any, TypeVar

from msgspec import Struct

from ckptool.errors import CkptoolError
from ckptool.kernels.statistics import (
    PlacedBlock,
    Summary,
    count_in_bins,
    merge_counts,
    merge_summaries,
    summarise_blocks,
    summarise_concatenated,
)
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.memory_cache import MemoryCache
from ckptool.pipeline.migrations.begun_work import find_old_bundles
from ckptool.pipeline.records import Fold, Record, WorkUnit
from ckptool.reader.bundles import MAX_MEMBER_VALUES, MEMBERS, MemberGroup, plan_bundles
from ckptool.reader.tensor import Tensor
from ckptool.tensors.layouts import Layout

ResultT = TypeVar("ResultT")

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


class BundleFold(Fold[list[ResultT], list[ResultT]]):
    """The base of a fold that gives a result for each member of a bundle. A bundle is one block."""

    def transform_group(self, group: MemberGroup) -> Sequence[ResultT]:
        """Return for each member of the group the result that it would have as a work unit of its own."""
        raise NotImplementedError

    def transform(self, records: list[Record]) -> Sequence[list[ResultT]]:
        return [self._transform_bundle(record.value) for record in records]

    def _transform_bundle(self, groups: list[MemberGroup]) -> list[ResultT]:
        if len(groups) == 1:
            return list(self.transform_group(groups[0]))
        result_of_member: dict[int, ResultT] = {}
        for group in groups:
            result_of_member.update(zip(group.members, self.transform_group(group), strict=True))
        return [result_of_member[member] for member in range(MEMBERS)]

    def merge(self, partial: list[ResultT] | None, record: Record) -> list[ResultT]:
        return list(record.value)

    def finish(self, work: int, partial: list[ResultT]) -> list[ResultT]:
        return partial


class BundleSummaryFold(BundleFold[Summary]):
    """Computes the statistics of each member of a bundle of small tensors."""

    partial_type = list[Summary]
    result_type = list[Summary]

    def __init__(self, verify: bool) -> None:
        self.verify = verify

    def transform_group(self, group: MemberGroup) -> Sequence[Summary]:
        return summarise_concatenated(group.values[0], group.shapes)


def fold_with_bundles(
    engine: Engine,
    key: str,
    sides: Sequence[Sequence[Tensor | None]],
    bundle_fold: BundleFold[ResultT],
    fold_singly: Callable[[list[int]], Sequence[ResultT | CkptoolError]],
    layouts: Sequence[Layout] = (),
) -> list[ResultT | CkptoolError]:
    """Return a result or an error for each position of `sides`. They and `layouts` are as `plan_bundles` takes them.

    `fold_singly` gets the positions that are left over, and must fold them under `key`. The members of a bundle that
    fails are among those, so that each has a result or an error of its own.
    """
    max_bytes = engine.run.block_bytes
    old_plan = find_old_bundles(engine.journal, key, sides, max_bytes)
    bundles_key, bundles = old_plan or (f"{key}.bundled", plan_bundles(sides, max_bytes, layouts))
    results: list[Any] = [None] * len(sides[0])
    units = [WorkUnit(bundle, other_names=bundle.names) for _, bundle in bundles]
    bundle_results = engine.fold(bundles_key, bundle_fold, units)
    for (positions, _), member_results in zip(bundles, bundle_results, strict=True):
        if not isinstance(member_results, CkptoolError):
            for position, result in zip(positions, member_results, strict=True):
                results[position] = result
    remaining = [position for position, result in enumerate(results) if result is None]
    for position, result_or_error in zip(remaining, fold_singly(remaining), strict=True):
        results[position] = result_or_error
    return results
