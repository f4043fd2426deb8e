"""The public function `scan`, and the order in which it does its work."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from ckptool import notes
from ckptool.discovery.model_options import ModelOptions
from ckptool.errors import CkptoolError
from ckptool.jobs.bundling import fold_with_bundles
from ckptool.jobs.driver import Driver, Examiner
from ckptool.jobs.folds import BundleSummaryFold, Histogram, HistogramFold, SummaryFold
from ckptool.jobs.report import FailedRow, Report, RowOrder, list_errors
from ckptool.jobs.scan.notable_rows import RowNormsFold
from ckptool.jobs.scan.row import ScanRow, judge_scan, make_row, make_row_without_figures
from ckptool.jobs.scan.sentences import answer_for_tokens, describe_notable_rows
from ckptool.jobs.scan.untrained import search_token_tables
from ckptool.jobs.selections import (
    estimate_bytes,
    iter_losses,
    make_work_unit,
    order_by_storage,
    restore_order,
    start_shared_checks,
)
from ckptool.jobs.warnings import drop_reported, list_damage, warn_of_errors, warn_of_unreported
from ckptool.kernels.histograms import compute_bin_edges
from ckptool.kernels.statistics import Summary
from ckptool.pipeline.engine import Engine, Run, start_job
from ckptool.pipeline.memory_cache import MemoryCache
from ckptool.pipeline.migrations.begun_work import fill_in_complex_figures, fill_in_untrained, find_old_cached_blocks
from ckptool.pipeline.records import Fold
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selected, Selectors
from ckptool.reader.targets import CheckpointLike, list_targets

_HISTOGRAM_BINS = 20
_CACHED_BLOCKS = 8
"""The memory cache that serves the second pass of a histogram holds this many blocks."""
_RECORD_OVERHEAD_BYTES = 512


_Row: TypeAlias = ScanRow | FailedRow[ScanRow]


@notes.kept_in_result
def scan(
    checkpoints: CheckpointLike | Iterable[CheckpointLike],
    select: str | Iterable[str] = (),
    *,
    exclude: str | Iterable[str] = (),
    index: str | None = None,
    check: bool = False,
    histogram: bool = False,
    rows: bool = False,
    verify: bool = False,
    role: str | Iterable[str] = (),
    join: Mapping[str, int] | None = None,
    dequantize: bool | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapter_scale: float = 1.0,
    sort: str | None = None,
    top: int | None = None,
    run: Run | None = None,
) -> Report[ScanRow]:
    """Return a row for each selected tensor. A tensor or checkpoint that fails gets a row with `error`.

    With `check`, the exit code tells of a NaN or an infinity, and a tensor that cannot be decoded is an error.
    With `rows`, each also says which rows along the first axis are all zero, smallest and largest, and a token
    table says which tokens were never trained.
    `sort` names a figure to sort by, with the largest first, and `top` keeps only that many rows.
    """
    order = RowOrder(ScanRow, sort=sort, top=top)
    options = ModelOptions.of(join=join, dequantize=dequantize, adapter=adapter, adapter_scale=adapter_scale)
    targets = list_targets(checkpoints, options)
    selectors = Selectors.of(select, exclude, index, role=role)
    job = {
        "command": "scan",
        "checkpoints": targets,
        "selection": selectors,
        "histogram": histogram,
        "verify": verify,
        "rows": bool(rows),
    }
    with start_job(run, job, may_use_cluster=True) as engine:
        scanner = Scanner(engine, selectors, check=check, histogram=histogram, rows=rows, verify=verify)
        driver = Driver(scanner, targets)
        report = driver.examine_all()
        fill_in_complex_figures(engine, report, SummaryFold(), driver.reopen)
        report.outcome = judge_scan(report, check=check)
        if rows:
            fill_in_untrained(engine, report, scanner.search_tokens, driver.reopen)
            report.outcome = report.outcome._replace(text=f"{report.verdict}. {answer_for_tokens(report)}")
            report.add_row_notes(describe_notable_rows(report))
        return order.apply(report)


class Scanner(Examiner[ScanRow]):
    """The examiner that gives the statistics of one checkpoint's tensors, for `scan` and for each step of `trend`."""

    row_type = ScanRow
    needs_every_shard = False

    def __init__(
        self,
        engine: Engine,
        selectors: Selectors,
        *,
        check: bool = False,
        histogram: bool = False,
        rows: bool = False,
        verify: bool = False,
    ) -> None:
        super().__init__(engine, selectors)
        self._check = check
        self._histogram = histogram
        self._measures_rows = rows
        self._verify = verify
        cached_blocks = find_old_cached_blocks(engine.journal) or _CACHED_BLOCKS
        self._cache = MemoryCache(cached_blocks * engine.run.block_bytes)

    def estimate_bytes(self, checkpoint: Checkpoint) -> int:
        passes = 2 if self._histogram else 1
        return passes * estimate_bytes(self.select(checkpoint))

    def make_failed_row(self, label: str, error: CkptoolError, name: str | None = None) -> FailedRow[ScanRow]:
        return FailedRow(make_row_without_figures(label, name), error)

    def examine(self, key: str, label: str, checkpoint: Checkpoint) -> list[_Row]:
        selections = self.select(checkpoint)
        checks = start_shared_checks(self.engine, f"{key}checksums", checkpoint, selections, verify=self._verify)
        order = order_by_storage([selected.tensor for selected in selections])
        stored_rows = self._scan(key, label, [selections[position] for position in order])
        rows = restore_order(stored_rows, order)
        self._report_undecoded(rows, selections, checkpoint)
        if self._measures_rows:
            self.search_tokens(f"{key}tokens", checkpoint, [row for row in rows if isinstance(row, ScanRow)])
        rows += [self.make_failed_row(label, error, name) for name, error in iter_losses(checkpoint, self.selectors)]
        tensor_errors = list_errors(rows)
        damage = list_damage(checkpoint)
        file_faults = []
        if not self.selectors.include and not tensor_errors:
            file_faults = [problem for problem in damage if problem.tensor is None]
        file_faults += drop_reported([error for _, error in checks.finish()], tensor_errors + file_faults)
        rows += [self.make_failed_row(label, fault) for fault in file_faults]
        warn_of_unreported(damage, reported=tensor_errors + file_faults)
        return rows

    def search_tokens(self, key: str, checkpoint: Checkpoint, rows: list[ScanRow]) -> None:
        """Add the untrained tokens to those of a checkpoint's rows that are of token tables."""
        search_token_tables(self.engine, key, checkpoint, rows, is_selected=bool(self.selectors.include))

    def _report_undecoded(self, rows: list[_Row], selections: list[Selected], checkpoint: Checkpoint) -> None:
        """Say why some values cannot be decoded. That is an error in a check, and for a model's quantized weights."""
        is_error = self._check or checkpoint.open_catalog.quantization is not None
        refusals = []
        for position, row in enumerate(rows):
            if isinstance(row, ScanRow) and row.is_undecoded:
                refusal = selections[position].tensor.explain_undecoded()
                if is_error:
                    rows[position] = FailedRow(row, refusal)
                else:
                    refusals.append(refusal)
        warn_of_errors("not examined", refusals)

    def _scan(self, key: str, label: str, selections: list[Selected]) -> list[_Row]:
        """Return a row for each selection. A group's key ends with the position of its first tensor."""
        if self._histogram:
            rows: list[_Row] = []
            for group in self._iter_groups_that_fit_the_cache(selections):
                rows += self._scan_with_histograms(f"{key}{len(rows)}", label, group)
            return rows
        if self._measures_rows:
            return self._scan_one_by_one(f"{key}0", label, selections, SummaryFold(self._verify))
        summaries = self._summarise_with_bundles(f"{key}0", selections)
        # Each summary is dropped as its row is made, so that the rows take the memory that the summaries leave.
        summaries.reverse()
        return [make_row(label, selected, summaries.pop()) for selected in selections]

    def _scan_one_by_one(self, key: str, label: str, selections: list[Selected], fold: SummaryFold) -> list[_Row]:
        """Make a work unit of each selection, and measure its rows in the same pass if those are wanted."""
        units = [make_work_unit(selected) for selected in selections]
        whole_fold: Fold[Any, Any] = RowNormsFold(fold) if self._measures_rows else fold
        results = self.engine.fold(key, whole_fold, units)
        return [make_row(label, *pair) for pair in zip(selections, results, strict=True)]

    def _summarise_with_bundles(self, key: str, selections: list[Selected]) -> list[Summary | CkptoolError]:
        """Summarise small neighbours in bundles, and then the rest one by one."""

        def summarise_singly(positions: list[int]) -> list[Summary | CkptoolError]:
            units = [make_work_unit(selections[position]) for position in positions]
            return self.engine.fold(key, SummaryFold(self._verify), units)

        tensors = [selected.tensor if selected.index is None else None for selected in selections]
        return fold_with_bundles(self.engine, key, [tensors], BundleSummaryFold(self._verify), summarise_singly)

    def _iter_groups_that_fit_the_cache(self, selections: list[Selected]) -> Iterator[list[Selected]]:
        """Yield groups of as many tensors as the memory cache holds. A larger tensor is a group by itself."""
        group: list[Selected] = []
        group_bytes = 0
        for selected in selections:
            nbytes = selected.tensor.estimate_bytes(selected.selection.size) + _RECORD_OVERHEAD_BYTES
            if group and group_bytes + nbytes > self._cache.max_bytes:
                yield group
                group = []
                group_bytes = 0
            group.append(selected)
            group_bytes += nbytes
        yield group

    def _scan_with_histograms(self, key: str, label: str, group: list[Selected]) -> list[_Row]:
        """Find each tensor's range in a first pass, and count its values into bins in a second."""
        self._cache.reset()
        fits_the_cache = estimate_bytes(group) <= self._cache.max_bytes and self.engine.run.scheduler is None
        fold = SummaryFold(self._verify, self._cache if fits_the_cache else None)
        rows = self._scan_one_by_one(key, label, group, fold)
        if fits_the_cache and fold.saw_every_record:
            self._cache.complete()

        rows_with_range: dict[int, ScanRow] = {}
        edges: dict[int, list[float]] = {}
        for position, row in enumerate(rows):
            if isinstance(row, ScanRow) and row.min is not None and row.max is not None:
                rows_with_range[position] = row
                edges[position] = compute_bin_edges(row.min, row.max, _HISTOGRAM_BINS)
        first_pass_bytes = self.engine.progress.finished_bytes
        all_counts = self._count_in_bins(key, group, edges)
        self.engine.progress.finished_bytes = first_pass_bytes + estimate_bytes(group)
        for (position, row), counts in zip(rows_with_range.items(), all_counts, strict=True):
            if isinstance(counts, CkptoolError):
                rows[position] = FailedRow(row, counts)
            else:
                row.histogram = Histogram(edges[position], counts)
        return rows

    def _count_in_bins(
        self, key: str, group: list[Selected], edges: dict[int, list[float]]
    ) -> list[list[int] | CkptoolError]:
        """Return the counts for each position of `group` that has `edges`: saved, from the cache, or read again."""
        fold = HistogramFold(list(edges.values()))
        all_counts = self.engine.journal.load(f"{key}.counts", list[list[int]])
        if all_counts is None and self._cache.is_completed:
            all_counts = fold.replay(self._cache, list(edges), self.engine.threads.pool)
            self.engine.journal.store(f"{key}.counts", all_counts)
        if all_counts is None:
            return self.engine.fold(f"{key}.histogram", fold, [make_work_unit(group[position]) for position in edges])
        return list(all_counts)
