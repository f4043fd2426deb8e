"""Scans a run's steps one at a time, and turns the readings into rows with each tensor's growth and alert.

Only the readings go into the state, where they outlive the steps' files. The rows are made afresh from them.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct

from ckptool.discovery.run_steps import RunStep, read_stamp
from ckptool.errors import CkptoolError, UsageError
from ckptool.jobs.driver import Driver, Opened
from ckptool.jobs.report import FailedRow, Report
from ckptool.jobs.scan.job import Scanner
from ckptool.jobs.scan.row import ScanRow
from ckptool.jobs.trend.growth import GrowthRule, TensorNorm
from ckptool.jobs.trend.verdict import TrendRow, TrendStep, is_of_floats, judge_trend
from ckptool.pipeline.encoding import Count, SavedError
from ckptool.pipeline.engine import Engine
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selectors
from ckptool.reader.targets import Target
from ckptool.storage.outputs.stream import refuse_overwriting
from ckptool.storage.registry import open_store
from ckptool.tensors.selection import Shape

_MASK_NAME = re.compile(r"(mask|bias)[^./]*$")


class Reading(Struct):
    """What a scan found in one version of one step."""

    checkpoint: str
    series: str
    step: int | None
    position: tuple[int | float, ...]
    stamp: str
    """The version of the step's files that was read, as `read_stamp` gives it."""
    nbytes: Count
    rows: list[ScanRow]
    errors: list[SavedError]


class OpenedStep(Struct):
    """A step, with the version of its files that was opened."""

    step: RunStep
    stamp: str
    outcome: Opened


class StepReader:
    """The opener and scanner of steps. A step is read by the `Scanner` that `scan` uses."""

    def __init__(self, engine: Engine, selectors: Selectors, targets: list[Target], output: str | None) -> None:
        """`output` is the file that the job will write, which must be none of those that it reads."""
        self._progress = engine.progress
        self._target = targets[0]
        self._output = output
        self._driver = Driver(Scanner(engine, selectors), targets)
        self.saved: list[Reading] = []
        """The readings that the state held and those kept since, in the order in which they were made."""
        while reading := engine.journal.load(f"steps/{len(self.saved)}", Reading):
            self.saved.append(reading)

    def open(self, step: RunStep) -> OpenedStep:
        """Open a step. Any thread may call this."""
        stamp = read_stamp(step)
        source = self._target.options.apply_to(step.source)
        try:
            return OpenedStep(step, stamp, self._target.open_source(open_store(source.name), source))
        except CkptoolError as error:
            return OpenedStep(step, stamp, error)

    def read(self, opened: OpenedStep, steps_to_come: int = 0) -> Reading:
        """Scan a step. One that fails gets a row with the error. `steps_to_come` serves to estimate the progress."""
        step = opened.step
        if self._output is not None and isinstance(opened.outcome, Checkpoint):
            refuse_overwriting(self._output, inputs=opened.outcome.iter_files())
        bytes_before = self._progress.finished_bytes
        report = self._driver.examine_one(step.source.name, opened.outcome, to_come=steps_to_come)
        has_failed_as_a_whole = bool(report.errors) and report[0].name is None
        if has_failed_as_a_whole and isinstance(report.errors[0], UsageError):
            raise report.errors[0]  # It would be the same for every step.
        return Reading(
            checkpoint=step.source.name,
            series=step.series,
            step=step.step,
            position=step.position,
            stamp=opened.stamp,
            nbytes=self._progress.finished_bytes - bytes_before,
            rows=list(report),
            errors=[SavedError.from_error(error) for error in report.errors],
        )

    def keep(self, reading: Reading) -> None:
        """Put the latest reading in the journal, in place of the work that led to it.

        This writes nothing yet. The engine saves the journal while it reads the next step, or when the job is stopped.
        """
        self._driver.keep({f"steps/{len(self.saved)}": reading})
        self.saved.append(reading)


class History:
    """The steps of one run or of several, as far as they have been read."""

    def __init__(self) -> None:
        self.steps: list[TrendStep] = []
        self._series: dict[str, _RunHistory] = defaultdict(_RunHistory)

    def latest(self, series: str) -> Reading | None:
        """Return the last reading of a series."""
        readings = self._series[series].readings
        return readings[-1] if readings else None

    def is_repeat(self, reading: Reading) -> bool:
        """Return whether the trainer has only saved its latest step again, as some do when they finish."""
        latest = self.latest(reading.series)
        return latest is not None and (latest.position, latest.rows) == (reading.position, reading.rows)

    def add(self, reading: Reading) -> TrendStep:
        """Judge the next step of a series. If it shows that a rise began earlier, the earlier rows get their alert."""
        latest = self.latest(reading.series)
        if latest and reading.position and reading.position <= latest.position:
            self._rewind(reading)
        rows = self._series[reading.series].add(reading)
        errors = [error.to_error() for error in reading.errors]
        undecoded = sum(row.is_undecoded and not row.error for row in reading.rows)
        self.steps.append(TrendStep(reading.checkpoint, reading.step, reading.series, rows, errors, undecoded))
        return self.steps[-1]

    def make_report(self, *, check: bool, unfinished: Sequence[str] = ()) -> Report[TrendRow]:
        """Return the rows of all the steps, with the verdict."""
        rows: list[TrendRow | FailedRow[TrendRow]] = []
        for step in self.steps:
            errors = iter(step.errors)
            rows += [FailedRow(row, next(errors)) if row.error else row for row in step.rows]
        report: Report[TrendRow] = Report(rows)
        report.outcome = judge_trend(self.steps, check=check, unfinished=unfinished)
        return report

    def _rewind(self, reading: Reading) -> None:
        """Make the steps before `reading` its past, since the trainer has resumed from one of them."""
        series = _RunHistory()
        for earlier in self._series[reading.series].readings:
            if earlier.position < reading.position:
                series.add(earlier)
        self._series[reading.series] = series


class _RunHistory:
    """The steps of one run, which are judged in order."""

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self._rule = GrowthRule()
        self._measured_rows: dict[str, list[TrendRow]] = defaultdict(list)
        """For each tensor, its rows that have a norm."""

    def add(self, reading: Reading) -> list[TrendRow]:
        self.readings.append(reading)
        rows = []
        norms = {}
        for scanned in reading.rows:
            row = _make_row(reading, scanned)
            rows.append(row)
            if row.name is None or row.l2 is None:
                continue
            label = row.name if row.index is None else f"{row.name}[{row.index}]"
            earlier = self._measured_rows[label]
            if earlier and earlier[-1].l2 and math.isfinite(growth := row.l2 / earlier[-1].l2):
                row.growth = growth
            earlier.append(row)
            # The norm of integers, such as counters and quantized codes, says nothing of a run's health.
            if is_of_floats(row) and scanned.count and row.role != "trainer" and row.alert is None:
                norms[label] = TensorNorm(
                    row.l2, scanned.count, _is_matrix(scanned.shape), is_weight=row.role == "weight"
                )
        if norms:
            for label, length in self._rule.find_rises(reading.step, norms).items():
                for row in self._measured_rows[label][-length:]:
                    row.alert = row.alert or "growth"
        return rows


@lru_cache(maxsize=1024)
def _is_matrix(shape: Shape | None) -> bool:
    return sum(length > 1 for length in shape or ()) > 1


def _make_row(reading: Reading, scanned: ScanRow) -> TrendRow:
    return TrendRow(
        checkpoint=reading.checkpoint,
        step=reading.step,
        name=scanned.name,
        role=scanned.role,
        l2=scanned.l2,
        abs_max=scanned.abs_max,
        nan=scanned.nan,
        inf=scanned.inf,
        growth=None,
        alert="nonfinite" if scanned.is_finding and not _is_mask_of_infinities(scanned) else None,
        index=scanned.index,
        error=scanned.error,
    )


def _is_mask_of_infinities(row: ScanRow) -> bool:
    """Return whether it is an attention mask, which hides positions by adding minus infinity to them."""
    return row.role == "buffer" and not row.nan and _MASK_NAME.search(row.name or "") is not None
