"""Finds the rows that stand out along a tensor's first axis, for `scan(rows=True)`, while it is summarised."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, islice
from math import prod
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ckptool.errors import CkptoolError
from ckptool.jobs.folds import SummaryFold
from ckptool.kernels.row_norms import RANKED_ROWS, RowNorms, measure_rows, merge_row_norms, rank_largest, rank_smallest
from ckptool.kernels.statistics import Summary
from ckptool.pipeline.records import Fold, Record


class NotableRows(Struct, omit_defaults=True, gc=False):
    """The rows that stand out along the first axis. A range is half-open, and a norm covers the finite values."""

    zero: list[tuple[int, int]]
    """The ranges of rows that are all zero."""
    smallest: list[tuple[int, float]]
    """The index and the L2 norm of the five smallest rows. A row with no finite value has no norm."""
    largest: list[tuple[int, float]]
    smallest_nonzero: list[tuple[int, float]] | None = None
    """The five smallest among the other rows. It is None if no row is all zero."""
    nonfinite: list[tuple[int, int]] | None = None
    """The ranges of rows that hold a NaN or an infinity, or None if none does."""
    equal_tail: tuple[int, int] | None = None
    """The last rows that are not zero, if they have one norm and most rows do not, as newly added tokens have."""
    untrained: list[tuple[int, int]] | None = None
    """The ranges of the tokens that were likely never trained. It is None unless the tensor is a token table."""
    tokens: list[str | None] | None = None
    """The text of each of those tokens, if there is a tokenizer. A row beyond its vocabulary has None."""
    token_axis: int = 0
    """The axis along which `untrained` counts."""
    caveat: str | None = None
    """Why untrained tokens might not show in this table."""

    @classmethod
    def from_norms(cls, norms: RowNorms, row_count: int) -> NotableRows:
        """Return what a report says of a tensor with that many rows, all of which `norms` covers."""
        zero_indices = chain.from_iterable(range(start, stop) for start, stop in norms.zero)
        zero_rows = tuple((index, 0.0) for index in islice(zero_indices, RANKED_ROWS))
        tail = norms.last_run
        return cls(
            zero=list(norms.zero),
            smallest=list(rank_smallest(zero_rows + norms.smallest)),
            largest=list(rank_largest(zero_rows + norms.largest)),
            smallest_nonzero=list(norms.smallest) if norms.zero else None,
            nonfinite=list(norms.nonfinite) or None,
            equal_tail=(tail.start, tail.stop) if tail and 1 < tail.stop - tail.start < row_count / 2 else None,
        )


def count_rows(ranges: Sequence[tuple[int, int]]) -> int:
    return sum(stop - start for start, stop in ranges)


class SummaryWithRows(Struct, frozen=True, gc=False):
    """The statistics of some values and the norms of their rows. States save its fields by name."""

    summary: Summary
    norms: RowNorms | None
    """None for a scalar, an empty selection, and values that are not numbers."""


class RowNormsFold(Fold[SummaryWithRows, SummaryWithRows]):
    """Does the work of a `SummaryFold`, and measures the rows too.

    It reads in C order, so that only one row is unfinished at a time, however the tensor is stored.
    """

    partial_type = SummaryWithRows
    result_type = SummaryWithRows
    order = "c"

    def __init__(self, summary_fold: SummaryFold) -> None:
        self._summary_fold = summary_fold
        self.verify = summary_fold.verify
        self.keeps_values = summary_fold.keeps_values

    def resume(self, results: Sequence[SummaryWithRows | CkptoolError], partial: SummaryWithRows | None) -> None:
        summaries = [result if isinstance(result, CkptoolError) else result.summary for result in results]
        self._summary_fold.resume(summaries, partial.summary if partial else None)

    def transform(self, records: list[Record]) -> Sequence[tuple[Any, RowNorms | None]]:
        return list(zip(self._summary_fold.transform(records), map(_measure_record, records), strict=True))

    def merge(self, partial: SummaryWithRows | None, record: Record) -> SummaryWithRows:
        summary_value, norms = record.value
        summary = self._summary_fold.merge(partial.summary if partial else None, replace(record, value=summary_value))
        if partial and partial.norms and norms:
            norms = merge_row_norms(partial.norms, norms, _count_values_per_row(record))
        return SummaryWithRows(summary, norms)

    def finish(self, work: int, partial: SummaryWithRows) -> SummaryWithRows:
        return partial


def _measure_record(record: Record) -> RowNorms | None:
    values = record.value
    if values is None or values.dtype == object or not values.size or not record.selection.shape:
        return None
    return measure_rows(values, record.offset, _count_values_per_row(record))


def _count_values_per_row(record: Record) -> int:
    return prod(record.selection.shape[1:])
