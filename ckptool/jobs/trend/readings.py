"""Scans one step of a run at a time, and keeps the figures in the state, where they outlive the step's files."""

from __future__ import annotations

from msgspec import Struct

from ckptool.discovery.run_steps import RunStep
from ckptool.errors import CkptoolError, UsageError
from ckptool.jobs.driver import Driver, Opened
from ckptool.jobs.scan.job import Scanner, ScanRow
from ckptool.pipeline.encoding import Count, SavedError
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.watcher import read_stamp
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selectors
from ckptool.reader.targets import Target
from ckptool.storage.outputs.overwriting import refuse_overwriting
from ckptool.storage.registry import open_store


class Reading(Struct):
    """What a scan found in one version of one step."""

    checkpoint: str
    series: str
    step: int | None
    position: tuple[int | float, ...]
    stamp: str
    """This tells the version of the step's files that was read from any other."""
    nbytes: Count
    rows: list[ScanRow]
    errors: list[SavedError]


class OpenedStep(Struct):
    """A step, with the version of its files that was opened."""

    step: RunStep
    stamp: str
    outcome: Opened


class StepReader:
    """Has the driver scan steps, and saves their readings."""

    def __init__(self, engine: Engine, selectors: Selectors, targets: list[Target], output: str | None) -> None:
        """`output` is the file that the job will write, which must be none of those that it reads."""
        self._progress = engine.progress
        self._target = targets[0]
        self._output = output
        self._driver = Driver(Scanner(engine, selectors), targets)
        self.saved: list[Reading] = []
        """The readings of this job's earlier runs and of this one, in the order in which they were made."""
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
        if report.errors and isinstance(report.errors[0], UsageError) and report[0].name is None:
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
        """Have the next save of the state write the latest reading, in place of the work that led to it."""
        self._driver.keep({f"steps/{len(self.saved)}": reading})
        self.saved.append(reading)
