"""Fits the steps that an earlier version of `trend` saved into today's series. Only `trend` imports this."""

from collections.abc import Callable, Sequence
from typing import Any

from ckptool.discovery.run_steps import RunStep, read_stamp
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.migrations import FIRST_VERSION_WITH_VALUES


def move_old_readings(journal: Journal, readings: Sequence[Any], list_steps: Callable[[], list[RunStep]]) -> None:
    """Give the readings of a `trend` the places that their steps have now, since versions before 4 misplaced some."""
    if journal.first_version >= FIRST_VERSION_WITH_VALUES or not readings:
        return
    steps = {(step.source.name, read_stamp(step)): step for step in list_steps()}
    for number, reading in enumerate(readings):
        step = steps.get((reading.checkpoint, reading.stamp))
        if step and (step.series, step.position) != (reading.series, reading.position):
            reading.series, reading.step, reading.position = step.series, step.step, step.position
            journal.store(f"steps/{number}", reading)


def add_logs_to_old_readings(
    journal: Journal,
    readings: Sequence[Any],
    list_steps: Callable[[], list[RunStep]],
    read_log: Callable[[RunStep], Any],
) -> None:
    """Give the readings the trainer's log, which versions before 4 did not read, if their steps are still there."""
    if all(reading.log is not None for reading in readings):
        return
    steps = {(step.source.name, read_stamp(step)): step for step in list_steps()}
    for number, reading in enumerate(readings):
        if reading.log is None:
            step = steps.get((reading.checkpoint, reading.stamp))
            reading.log = read_log(step) if step else []
            journal.store(f"steps/{number}", reading)
