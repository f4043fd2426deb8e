"""The folds that give each tensor its summary."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from ckptool.errors import CkptoolError
from ckptool.jobs.bundling import BundleFold
from ckptool.kernels.statistics import PlacedBlock, Summary, merge_summaries, summarise_blocks, summarise_concatenated
from ckptool.pipeline.fold import Fold
from ckptool.pipeline.memory_cache import MemoryCache
from ckptool.pipeline.records import Record
from ckptool.reader.bundles import MAX_MEMBER_VALUES, MemberGroup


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


class BundleSummaryFold(BundleFold[Summary]):
    """Computes the statistics of each member of a bundle of small tensors."""

    partial_type = list[Summary]
    result_type = list[Summary]

    def __init__(self, verify: bool) -> None:
        self.verify = verify

    def transform_group(self, group: MemberGroup) -> Sequence[Summary]:
        return summarise_concatenated(group.values[0], group.shapes)
