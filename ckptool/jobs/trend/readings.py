"""Scans one step of a run at a time, and keeps the figures in the state, where they outlive the step's files."""

from __future__ import annotations

import hashlib
from collections import Counter
from itertools import count

from msgspec import Struct

from ckptool.discovery.model_options import ModelOptions
from ckptool.discovery.run_steps import RunStep
from ckptool.errors import CkptoolError, UsageError
from ckptool.jobs.report import Report
from ckptool.jobs.scan.job import Scanner, ScanRow
from ckptool.jobs.unused_options import warn_of_unused_excludes
from ckptool.pipeline import encoding, inputs
from ckptool.pipeline.encoding import Count, SavedError
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.watcher import read_stamp
from ckptool.reader.cache import ReaderCache
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selectors
from ckptool.storage.outputs.overwriting import refuse_overwriting


class Reading(Struct):
    """What a scan found in one version of one step."""

    checkpoint: str
    series: str
    step: int | None
    position: tuple[int, ...]
    stamp: str
    """This tells the version of the step's files that was read from any other."""
    nbytes: Count
    rows: list[ScanRow]
    errors: list[SavedError]


class OpenedStep(Struct):
    """A step with its open checkpoint, or with the reason why it did not open."""

    step: RunStep
    stamp: str
    outcome: Checkpoint | CkptoolError


class StepReader:
    """Opens and scans steps, and saves their readings."""

    def __init__(self, engine: Engine, selectors: Selectors, options: ModelOptions, output: str | None) -> None:
        """`output` is the file that the job will write, which must be none of those that it reads."""
        self._engine = engine
        self._options = options
        self._output = output
        self._scanner = Scanner(engine, selectors)
        self._excludes_without_warning = list(selectors.exclude)
        self._attempts: Counter[str] = Counter()
        self._work_key = ""
        self.saved: list[Reading] = []
        """The readings of this job's earlier runs and of this one, in the order in which they were made."""
        for number in count():
            reading = engine.journal.load(f"steps/{number}", Reading)
            if reading is None:
                break
            if sum(bool(row.error) for row in reading.rows) != len(reading.errors):
                raise engine.journal.damage_error("its errors do not match its rows")
            self.saved.append(reading)

    def open(self, step: RunStep) -> OpenedStep:
        """Open a step. Any thread may call this."""
        stamp = read_stamp(step)
        source = self._options.apply_to(step.source)
        try:
            return OpenedStep(step, stamp, ReaderCache.shared().open_source(source))
        except CkptoolError as error:
            return OpenedStep(step, stamp, error)

    def read(self, opened: OpenedStep, steps_to_come: int = 0) -> Reading:
        """Scan a step. One that fails gets a row with the error. `steps_to_come` serves to estimate the progress."""
        step = opened.step
        bytes_before = self._engine.progress.finished_bytes
        if isinstance(opened.outcome, CkptoolError):
            report = self._report_failure(step, opened.outcome)
        else:
            if self._output is not None:
                refuse_overwriting(self._output, inputs=opened.outcome.iter_files())
            try:
                report = self._scan(step, opened.outcome, steps_to_come)
            except CkptoolError as error:
                report = self._report_failure(step, error)
        return Reading(
            checkpoint=step.source.name,
            series=step.series,
            step=step.step,
            position=step.position,
            stamp=opened.stamp,
            nbytes=self._engine.progress.finished_bytes - bytes_before,
            rows=list(report),
            errors=[SavedError.from_error(error) for error in report.errors],
        )

    def keep(self, reading: Reading) -> None:
        """Have the next save of the state write the latest reading, in place of the work that led to it."""
        self._engine.journal.store(f"steps/{len(self.saved)}", reading)
        self.saved.append(reading)
        if self._work_key:
            self._engine.journal.drop(self._work_key)

    def _report_failure(self, step: RunStep, error: CkptoolError) -> Report[ScanRow]:
        self._engine.raise_if_fatal(error)
        if isinstance(error, UsageError):
            raise error
        return Report([self._scanner.make_failed_row(step.source.name, error)])

    def _scan(self, step: RunStep, checkpoint: Checkpoint, steps_to_come: int) -> Report[ScanRow]:
        checkpoint.tell_notes()
        nbytes = self._scanner.estimate_bytes(checkpoint)
        self._excludes_without_warning = warn_of_unused_excludes(self._excludes_without_warning, checkpoint)
        progress = self._engine.progress
        progress.total_bytes = progress.finished_bytes + nbytes * (1 + steps_to_come)
        self._engine.start_checkpoint(nbytes)
        self._work_key = self._choose_work_key(checkpoint)
        rows = self._scanner.examine(self._work_key, step.source.name, checkpoint)
        inputs.require_local_files_unchanged(checkpoint)
        return Report(rows)

    def _choose_work_key(self, checkpoint: Checkpoint) -> str:
        """Return a key that depends on the files' contents, so that a rewritten step is begun afresh."""
        if self._engine.journal.file is None:
            return "work/"
        digest = hashlib.sha256(encoding.encode(inputs.take_fingerprints(checkpoint))).hexdigest()[:32]
        self._attempts[digest] += 1
        return f"work/{digest}-{self._attempts[digest]}/"
