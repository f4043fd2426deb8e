"""A histogram is counted in a second pass, once the first has found each tensor's range."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec import Struct

from ckptool.kernels.histogram import count_in_bins, merge_counts
from ckptool.pipeline.fold import Fold
from ckptool.pipeline.records import Record

BINS = 20
"""The histograms of `scan` have this many bins."""


class Histogram(Struct):
    """The counts of the finite values. A bin includes its lower edge, and the last its upper edge too."""

    edges: list[float]
    counts: list[int]


class HistogramFold(Fold[list[int], list[int]]):
    """Counts the values of each work unit into that unit's bins."""

    partial_type = list[int]
    result_type = list[int]
    order = "storage"

    def __init__(self, edges: Sequence[list[float]]) -> None:
        self._edges = edges

    def transform(self, records: list[Record]) -> list[list[int]]:
        return [count_in_bins(record.value, self._edges[record.work]) for record in records]

    def merge(self, partial: list[int] | None, record: Record) -> list[int]:
        return merge_counts(partial, record.value)

    def finish(self, work: int, partial: list[int]) -> list[int]:
        return partial

    def replay(self, records: Iterable[Record], works: Sequence[int]) -> list[list[int]]:
        """Return the results from records in memory. `works` gives the number that each unit has among them."""
        edges_of_work = dict(zip(works, self._edges, strict=True))
        counts_of_work: dict[int, list[int]] = {}
        for record in records:
            if record.work in edges_of_work:
                counts = count_in_bins(record.value, edges_of_work[record.work])
                counts_of_work[record.work] = merge_counts(counts_of_work.get(record.work), counts)
        return [counts_of_work[work] for work in works]
