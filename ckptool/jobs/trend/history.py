"""Scans a run's steps one at a time, and turns the readings into rows with each tensor's growth and alert.

Only the readings go into the state, where they outlive the steps' files. The rows are made afresh from them.
"""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from ckptool import notes
from ckptool.discovery.run_steps import RunStep, read_stamp
from ckptool.discovery.step_names import read_counts
from ckptool.errors import CkptoolError, NotFoundError, UsageError, raise_if_system_failed
from ckptool.jobs.driver import Driver, Opened
from ckptool.jobs.report import FailedRow, Report
from ckptool.jobs.scan.job import Scanner
from ckptool.jobs.scan.row import ScanRow
from ckptool.jobs.trend.base import line_up_base
from ckptool.jobs.trend.growth import GrowthRule, TensorNorm
from ckptool.jobs.trend.log import LogEntry, read_log
from ckptool.jobs.trend.loss import LossAlert, has_recovered, judge_loss, reveal_nans
from ckptool.jobs.trend.verdict import TrendRow, TrendStep, is_of_floats, judge_trend
from ckptool.patterns import compile_lazily
from ckptool.pipeline.encoding import Count, SavedError
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.inputs import open_pinned
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selectors
from ckptool.reader.targets import Target
from ckptool.storage.outputs.stream import refuse_overwriting
from ckptool.storage.registry import open_store
from ckptool.tensors.selection import Shape

_MASK_NAME = compile_lazily(r"(mask|bias)[^./]*$")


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
    log: list[LogEntry] | None = None
    """What the trainer logged since the step before. It is None only in the state of a version that read no logs."""
    has_bad_log: bool = False
    """Whether its log is there but cannot be read."""


class OpenedStep(Struct):
    """A step, with the version of its files that was opened."""

    step: RunStep
    stamp: str
    outcome: Opened


class StepReader:
    """The opener and scanner of steps. A step is read by the `Scanner` that `scan` uses."""

    def __init__(self, engine: Engine, selectors: Selectors, targets: list[Target], output: str | None) -> None:
        """`output` is the file that the job will write, which must be none of those that it reads."""
        self._engine = engine
        self._selectors = selectors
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
            refuse_overwriting(self._output, inputs=opened.outcome.iter_protected_files())
        bytes_before = self._progress.finished_bytes
        report = self._driver.examine_one(step.source.name, opened.outcome, to_come=steps_to_come)
        has_failed_as_a_whole = bool(report.errors) and report[0].name is None
        if has_failed_as_a_whole and isinstance(report.errors[0], UsageError):
            raise report.errors[0]  # It would be the same for every step.
        log = self.read_log(opened)
        return Reading(
            checkpoint=step.source.name,
            series=step.series,
            step=step.step,
            position=step.position,
            stamp=opened.stamp,
            nbytes=self._progress.finished_bytes - bytes_before,
            rows=list(report),
            errors=[SavedError.from_error(error) for error in report.errors],
            log=log or [],
            has_bad_log=log is None,
        )

    def read_log(self, opened: OpenedStep) -> list[LogEntry] | None:
        """Return what was logged up to a step and is in no saved reading before it, or None if the log is damaged."""
        step = opened.step
        if isinstance(opened.outcome, CkptoolError):
            return []
        # Files such as `step-100.pt` share the log in their folder, which goes on beyond them.
        name = os.path.basename(step.path)
        shares_log = step.path in step.source.shards and read_counts(name)
        until = step.step if shares_log and step.step is not None else math.inf
        try:
            return read_log(opened.outcome, step.step, find_start=lambda: self._find_end_of_logs(step), until=until)
        except CkptoolError as error:
            raise_if_system_failed(error)
            notes.warn(f"the log of a step cannot be read: {error}")
            return None

    def _find_end_of_logs(self, step: RunStep) -> int:
        """Return the last step in the Trainer's logs of the readings before `step`. This goes through all of them."""
        logs = {
            reading.position: reading.log
            for reading in self.saved
            if reading.series == step.series and reading.position < step.position
        }
        ends = (log[-1].step or 0 for _, log in sorted(logs.items(), reverse=True) if log and not log[-1].is_own)
        return next(ends, -1)

    def read_base(self, target: Target) -> Reading:
        """Scan the model that the run started from. A state pins it, and keeps what was found."""
        checkpoint = open_pinned(self._engine.journal, "base/input", target)
        if self._output is not None:
            refuse_overwriting(self._output, inputs=checkpoint.iter_protected_files())
        if reading := self._engine.journal.load("base/reading", Reading):
            return reading
        selectors = self._selectors
        try:
            selectors.resolve(checkpoint)
        except NotFoundError:  # They are spelt for the run's names.
            selectors = Selectors.of((), (), role=selectors.roles)
        driver = Driver(Scanner(self._engine, selectors), [target])
        report = driver.examine_one(checkpoint.path, checkpoint, to_come=0)
        if report.errors:
            raise report.errors[0]
        reading = Reading(checkpoint.path, "", 0, (), "", self._progress.finished_bytes, list(report), [], [])
        driver.keep({"base/reading": reading})
        return reading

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
        self.base: Reading | None = None
        """The model that every run started from."""
        self._series: dict[str, _RunHistory] = defaultdict(_RunHistory)

    def latest(self, series: str) -> Reading | None:
        """Return the last reading of a series."""
        readings = self._series[series].readings
        return readings[-1] if readings else None

    def is_repeat(self, reading: Reading) -> bool:
        """Return whether the trainer has only saved its latest step again, as some do when they finish."""
        latest = self.latest(reading.series)
        return latest is not None and (latest.position, latest.rows) == (reading.position, reading.rows)

    def add(self, reading: Reading) -> list[TrendStep]:
        """Judge the tensors of a series' next step, and return it, after the base if it is first.

        If it shows that a rise began earlier, the earlier rows get their alert.
        """
        latest = self.latest(reading.series)
        if latest and reading.position and reading.position <= latest.position:
            self._rewind(reading)
        steps = self._series[reading.series].add(reading, self.base)
        steps = steps[-1:] if latest else steps
        self.steps += steps
        return steps

    def judge_losses(self, series: Iterable[str]) -> None:
        """Bring the alerts of some series up to date with their losses. Only a log's end shows what has lasted."""
        for key in series:
            self._series[key].judge_loss()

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
                series.add(earlier, self.base)
        self._series[reading.series] = series


class _RunHistory:
    """The steps of one run, which are judged in order."""

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self._rule = GrowthRule()
        self._measured_rows: dict[str, list[TrendRow]] = defaultdict(list)
        """For each tensor, its rows that have a norm of all its values."""
        self._steps: list[TrendStep] = []
        self._figures = LogEntry(None)
        """What was logged last."""
        self._losses: list[LogEntry] = []
        """The entries of the log that have a loss."""
        self._loss_counts: list[int] = []
        """How many of those there were at each step."""

    def add(self, reading: Reading, base: Reading | None) -> list[TrendStep]:
        """Return the step of a reading, after that of the base if it is the first."""
        known = len(self._steps)
        if base and not known:
            self._add_step(replace(base, series=reading.series, rows=line_up_base(base.rows, reading.rows)))
            self._steps[0].is_base = True
        self.readings.append(reading)
        self._add_step(reading)
        return self._steps[known:]

    def _add_step(self, reading: Reading) -> None:
        # A step that came into a state later may have brought some of these entries already.
        last_step = -1 if self._figures.is_own or self._figures.step is None else self._figures.step
        log = [entry for entry in reading.log or () if entry.is_own or (entry.step or 0) > last_step]
        log = self._hand_back(reveal_nans(log, self._losses))
        if log or self._figures.is_own:
            self._figures = log[-1] if log else LogEntry(None)
        self._losses += [entry for entry in log if entry.loss is not None]
        self._loss_counts.append(len(self._losses))
        rows = self._make_rows(reading)
        errors = [error.to_error() for error in reading.errors]
        undecoded = sum(row.is_undecoded and not row.error for row in reading.rows)
        step = TrendStep(reading.checkpoint, reading.step, reading.series, rows, errors, undecoded, log, self._figures)
        step.has_bad_log = reading.has_bad_log
        self._steps.append(step)

    def _hand_back(self, log: list[LogEntry]) -> list[LogEntry]:
        """Give the latest steps that were saved with no log their part of a later one, and return the rest."""
        first = len(self._steps)
        while log and first and not (self._steps[first - 1].log or self._steps[first - 1].is_base):
            first -= 1
        for place, step in enumerate(self._steps[first:], first):
            if step.step is None or not log or log[0].is_own or (log[-1].step or 0) <= step.step:
                break
            step.log = [entry for entry in log if (entry.step or 0) <= step.step]
            log = log[len(step.log) :]
            self._losses += [entry for entry in step.log if entry.loss is not None]
            self._loss_counts[place:] = [len(self._losses)] * (len(self._steps) - place)
            step.figures = self._figures = figures = step.log[-1] if step.log else self._figures
            for row in step.rows:
                row.loss, row.grad_norm, row.learning_rate = figures.loss, figures.grad_norm, figures.learning_rate
        return log

    def judge_loss(self) -> None:
        """Give the alert to each step since the loss went wrong, or take it back if the loss has recovered."""
        alert = judge_loss(self._losses, self._rule.matrix_rms)
        for step, count in zip(self._steps, self._loss_counts, strict=True):
            _set_loss_alert(step, alert if alert and count > alert.start else None)
        self._forgive_spike()

    def _forgive_spike(self) -> None:
        """Take back the alerts for a leap of most matrices at once, if it is over and the loss is where it was."""
        first = next((place for place, step in enumerate(self._steps) if step.has_alert), 0)
        if not first or self._steps[-1].has_alert:
            return
        growing = [row for step in self._steps[first:] for row in step.rows if row.alert == "growth"]
        is_of_most = len({row.name for row in growing}) > self._rule.matrices / 2 > 1
        if is_of_most and has_recovered(self._losses, self._loss_counts[first - 1]):
            for row in growing:
                row.alert = None

    def _make_rows(self, reading: Reading) -> list[TrendRow]:
        rows = []
        norms = {}
        for scanned in reading.rows:
            row = _make_row(reading, scanned, self._figures)
            rows.append(row)
            if row.name is None or row.l2 is None or row.alert:
                continue
            label = row.name if row.index is None else f"{row.name}[{row.index}]"
            earlier = self._measured_rows[label]
            if earlier and earlier[-1].l2 and math.isfinite(growth := row.l2 / earlier[-1].l2):
                row.growth = growth
            earlier.append(row)
            # The norm of integers, such as counters and quantized codes, says nothing of a run's health.
            if is_of_floats(row) and scanned.count and row.role != "trainer":
                norms[label] = TensorNorm(
                    row.l2, scanned.count, _is_matrix(scanned.shape), is_weight=row.role == "weight"
                )
        # Once a weight is NaN, the growth of the rest tells nothing.
        if norms and not any(row.alert and row.role == "weight" for row in rows):
            for label, length in self._rule.find_rises(reading.step, norms).items():
                for row in self._measured_rows[label][-length:]:
                    row.alert = "growth"
        return rows


def _set_loss_alert(step: TrendStep, alert: LossAlert | None) -> None:
    """Add or remove the last row of a step, which stands for its loss."""
    if step.loss_alert and step.rows:
        step.rows.pop()
    step.loss_alert = alert
    if alert and step.rows:
        blank = dict.fromkeys(("name", "role", "l2", "abs_max", "nan", "inf", "growth", "index", "error"))
        step.rows.append(replace(step.rows[0], alert="loss", **blank))


@lru_cache(maxsize=1024)
def _is_matrix(shape: Shape | None) -> bool:
    return sum(length > 1 for length in shape or ()) > 1


def _make_row(reading: Reading, scanned: ScanRow, figures: LogEntry) -> TrendRow:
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
        loss=figures.loss,
        grad_norm=figures.grad_norm,
        learning_rate=figures.learning_rate,
        index=scanned.index,
        error=scanned.error,
    )


def _is_mask_of_infinities(row: ScanRow) -> bool:
    """Return whether it is an attention mask, which hides positions by adding minus infinity to them."""
    return row.role == "buffer" and not row.nan and _MASK_NAME.search(row.name or "") is not None
