"""Decides which of the steps that the watcher sees are finished, and reads those.

No sign proves that a trainer has finished a checkpoint. A step is therefore read once it has stopped changing, and is
deferred for as long as anything in it looks unfinished.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from ckptool import notes
from ckptool.conventions import TRAINER_STATE_NAME
from ckptool.discovery.run_steps import read_stamp
from ckptool.errors import ChangedError, CkptoolError, CorruptError, MissingError, NotFoundError
from ckptool.jobs.scan import ScanRow
from ckptool.jobs.trend.history import History, Reading, StepReader
from ckptool.jobs.trend.verdict import is_of_floats
from ckptool.jobs.trend.watcher import Sighting

SHORT_WAIT_SECONDS = 5.0
"""A step that looks unfinished is given this long to change, if a newer one is there or if it is the run's first."""
LONG_WAIT_SECONDS = 60.0
"""Any other is given this long."""


class _DeferredStep(NamedTuple):
    """A step that looked unfinished."""

    sighting: Sighting
    fault: CkptoolError | None
    """Why it cannot be read. If this is None it can be, and only lacks tensors or has zeros in place of values."""


class Follower:
    """The reader of a live run's steps, which takes them in order, each once it is whole."""

    def __init__(self, reader: StepReader, history: History) -> None:
        self._reader = reader
        self._history = history
        self._deferred: dict[str, _DeferredStep] = {}
        """For each series, the step that it is waiting for."""
        self._skipped: set[object] = set()
        """The `files` of each sighting that was given up on."""

    def iter_readings(self, sightings: list[Sighting]) -> Iterator[Reading]:
        """Yield a reading of each step that is ready. The caller adds each to the history before it takes the next."""
        known = {(reading.series, reading.position, reading.stamp) for reading in self._reader.saved}
        checkpoint_at = {(reading.series, reading.position): reading.checkpoint for reading in self._reader.saved}
        for series, group in groupby(sightings, key=lambda sighting: sighting.step.series):
            steps = list(group)
            for place, sighting in enumerate(steps):
                step = sighting.step
                # A trainer may save one step under two names, as Lightning does with `last.ckpt`.
                is_copy = step.position and checkpoint_at.get((series, step.position)) not in (None, step.source.name)
                if is_copy or (series, step.position, sighting.stamp) in known or sighting.files in self._skipped:
                    continue
                has_newer_step = any(later.modified_ns >= sighting.modified_ns for later in steps[place + 1 :])
                if reading := self._read_if_whole(sighting, has_newer_step):
                    self._deferred.pop(series, None)
                    yield reading
                elif sighting.files not in self._skipped:
                    break

    def _read_if_whole(self, sighting: Sighting, has_newer_step: bool) -> Reading | None:
        """Return the reading of a step, or None if the step must wait or is skipped."""
        if not sighting.is_unchanged:
            return None
        step = sighting.step
        previous = self._history.latest(step.series)
        has_waited = _has_waited_enough(sighting, is_first=previous is None, has_newer_step=has_newer_step)
        deferred = self._deferred.get(step.series)
        if deferred and deferred.sighting.files == sighting.files and (deferred.fault or not has_waited):
            self._skip_or_warn(sighting, deferred.fault, has_newer_step)
            return None

        outcome = self._read(sighting)
        if read_stamp(step) != sighting.stamp:
            return None
        if isinstance(outcome, CkptoolError):
            self._deferred[step.series] = _DeferredStep(sighting, outcome)
            self._skip_or_warn(sighting, outcome, has_newer_step)
            return None
        # If the step before looked the same until it was rotated away, then that is how this model looks.
        is_usual = deferred is not None and not deferred.fault and deferred.sighting.step.position < step.position
        if has_waited or is_usual or not _looks_unfinished(outcome, previous, sighting):
            return outcome
        self._deferred[step.series] = _DeferredStep(sighting, None)
        return None

    def _read(self, sighting: Sighting) -> Reading | CkptoolError:
        """Return the step's reading, or the first fault that a half-written checkpoint might have."""
        opened = self._reader.open(sighting.step)
        if opened.stamp != sighting.stamp:
            return ChangedError("it has changed since the watcher saw it", path=sighting.step.path)
        if isinstance(opened.outcome, CkptoolError):
            return opened.outcome
        for fault in (*opened.outcome.problems, *opened.outcome.lost.values()):
            if _may_be_unfinished(fault):
                return fault
        reading = self._reader.read(opened)
        for saved in reading.errors:
            if _may_be_unfinished(error := saved.to_error()):
                return error
        return reading

    def _skip_or_warn(self, sighting: Sighting, fault: CkptoolError | None, has_newer_step: bool) -> None:
        """Skip a faulty step that the trainer has left behind, or say why nothing is happening."""
        is_first = self._history.latest(sighting.step.series) is None
        if isinstance(fault, NotFoundError) and is_first and sighting.quiet_seconds >= SHORT_WAIT_SECONDS:
            raise fault  # The selectors do not fit this run.
        if fault and has_newer_step and sighting.quiet_seconds >= SHORT_WAIT_SECONDS:
            notes.warn(f"skipping {sighting.step.path}, which the trainer has left as it is: {fault}")
            self._skipped.add(sighting.files)
        elif fault and sighting.quiet_seconds >= LONG_WAIT_SECONDS:
            notes.warn(f"still waiting for {sighting.step.path} to be completed: {fault}")


def _has_waited_enough(sighting: Sighting, *, is_first: bool, has_newer_step: bool) -> bool:
    """Return whether a step that looks unfinished has been unchanged for so long that it is taken as it is."""
    if is_first:
        return has_newer_step or sighting.quiet_seconds >= SHORT_WAIT_SECONDS
    return sighting.quiet_seconds >= (SHORT_WAIT_SECONDS if has_newer_step else LONG_WAIT_SECONDS)


def _may_be_unfinished(error: CkptoolError) -> bool:
    return isinstance(error, ChangedError | CorruptError | MissingError | NotFoundError)


def _looks_unfinished(reading: Reading, previous: Reading | None, sighting: Sighting) -> bool:
    """Return whether a step that reads without a fault may still lack files, or values in a preallocated file."""
    names = {os.path.basename(path) for path, _ in sighting.files}
    if "training_args.bin" in names and TRAINER_STATE_NAME not in names and reading.step is not None:
        return True  # The Trainer writes its log last.
    if reading.has_bad_log:
        return True
    if previous is None:
        return sighting.step.source.has_ranks or any(_has_new_zeros(row, 0) for row in reading.rows)
    zeros_before = {(row.name, row.index): row.zeros or 0 for row in previous.rows}
    has_only_some_of_the_tensors = {(row.name, row.index) for row in reading.rows} < zeros_before.keys()
    if has_only_some_of_the_tensors:
        return True
    return any(_has_new_zeros(row, zeros_before.get((row.name, row.index), 0)) for row in reading.rows)


def _has_new_zeros(row: ScanRow, zeros_before: int) -> bool:
    """Return whether more values have become zero than training would make so."""
    return is_of_floats(row) and (row.zeros or 0) > 2 * zeros_before + (row.count or 0) / 100
