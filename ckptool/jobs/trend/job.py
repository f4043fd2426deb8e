"""Runs `trend`: over the steps that are there, or over each step of a live run as it appears."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing

from ckptool import notes
from ckptool.assembly.recorded_step import read_step
from ckptool.discovery.locate import locate_each
from ckptool.discovery.model_options import ModelOptions
from ckptool.discovery.run_steps import RunListing, RunStep, list_run_steps, read_stamp
from ckptool.errors import NotFoundError, UsageError, join_abridged
from ckptool.jobs.driver import QUEUED_CHECKPOINTS
from ckptool.jobs.report import Report
from ckptool.jobs.trend.follower import Follower
from ckptool.jobs.trend.history import History, OpenedStep, Reading, StepReader
from ckptool.jobs.trend.verdict import TrendRow, TrendStep
from ckptool.jobs.trend.watcher import Watcher
from ckptool.pipeline.engine import Engine, Run, start_job
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.migrations.trend_steps import add_logs_to_old_readings, move_old_readings
from ckptool.pipeline.output import open_output, refuse_existing_output
from ckptool.pipeline.typed_queue import produce_in_background
from ckptool.reader.cache import InMemoryCheckpoint
from ckptool.reader.selectors import Selectors
from ckptool.reader.targets import CheckpointLike, Target, list_targets
from ckptool.storage import pathnames
from ckptool.storage.outputs.stream import refuse_overwriting
from ckptool.storage.registry import open_store, store_for
from ckptool.storage.store import Store

_MIN_INTERVAL_PER_DRAWING_TIME = 10
"""A live run's plot is redrawn no sooner than this many times as long as drawing took, so that no step is missed."""

DEFAULT_ROLES = ("weight", "buffer")


class TrendJob:
    """One call of `trend`, which reads the steps that its arguments mean and builds their history."""

    def __init__(
        self,
        runs: CheckpointLike | Iterable[CheckpointLike],
        selectors: Selectors,
        options: ModelOptions,
        plot: Plot | None,
        on_step: Callable[[TrendStep], None] | None,
        *,
        base: CheckpointLike | None,
        check: bool,
    ) -> None:
        self._check = check
        self._targets = list_targets(runs, options)
        self._base = None if base is None else Target(base, ModelOptions(dequantize=options.dequantize))
        self._has_open_targets = any(target.is_open for target in self._targets)
        """Whether any argument is an open checkpoint or arrays in memory, and not a name."""
        self._selectors = selectors
        self._plot = plot
        self._on_step = on_step or (lambda step: None)
        self._noted_paths: set[str] = set()
        self._history = History()

    def read_all(self, run_options: Run | None) -> Report[TrendRow]:
        """Read the steps that are there now. Those that the state holds are not read again, and may be gone."""
        with self._start_job(run_options) as engine:
            reader = self._load_readings(engine)
            engine.progress.finished_bytes += sum(reading.nbytes for reading in reader.saved)
            unfinished: list[str] = []
            if self._has_open_targets:
                self._read_given(reader)
            else:
                listing = self._list_steps()
                self._read_listed(reader, listing)
                unfinished = listing.unfinished_latest
            # Growth is judged only now, since a new step may belong before those that the state holds.
            for reading in _sort_readings(reader.saved):
                self._history.add(reading)
            self._history.judge_losses({step.series for step in self._history.steps})
            for step in self._history.steps:
                self._on_step(step)
            self._update_plot()
            return self._history.make_report(check=self._check, unfinished=unfinished)

    def follow(self, run_options: Run | None) -> Report[TrendRow]:
        """Pass on the steps that the state holds, and then each new one, until an exception or a failed check."""
        if self._has_open_targets:
            raise UsageError("`follow=True` needs the name of a folder or a pattern, where new checkpoints can appear")
        with self._start_job(run_options) as engine:
            engine.is_endless = True
            try:
                with closing(self._iter_live_readings(engine)) as readings:
                    for reading in readings:
                        if self._history.is_repeat(reading):
                            continue
                        steps = self._history.add(reading)
                        self._history.judge_losses([reading.series])
                        for step in steps:
                            self._on_step(step)
                        if self._check and any(step.has_alert or step.undecoded for step in steps):
                            break
            finally:
                self._update_plot()
            return self._history.make_report(check=self._check)

    def _iter_live_readings(self, engine: Engine) -> Generator[Reading, None, None]:
        reader = self._load_readings(engine)
        engine.logs_resuming = False
        yield from list(reader.saved)
        follower = Follower(reader, self._history)
        with Watcher(lambda store: self._list_steps(store).steps).watch_in_background() as looks:
            for number, sightings in enumerate(looks):
                if number == 0 and not sightings:
                    names = [target.name for target in self._targets]
                    notes.note(f"waiting for a checkpoint in {join_abridged(names)}")
                for reading in follower.iter_readings(sightings):
                    reader.keep(reading)
                    engine.journal.save()
                    yield reading
                if self._plot and self._plot.is_due:
                    self._update_plot()

    def _start_job(self, run_options: Run | None) -> AbstractContextManager[Engine]:
        """Open the state, if there is one, for the length of a `with` block."""
        if self._plot:
            self._plot.require_writable(run_options)
        job = {"command": "trend", "runs": self._targets, "selection": self._selectors}
        if self._base:
            job["base"] = self._base
        return start_job(run_options, job, may_use_cluster=True)

    def _update_plot(self) -> None:
        if self._plot:
            self._plot.update(self._history.steps)

    def _load_readings(self, engine: Engine) -> StepReader:
        """Return a step reader with the readings that the state holds, once the plot's file is known to be ours."""
        if self._plot:
            self._plot.claim(engine.journal)
        reader = StepReader(engine, self._selectors, self._targets, self._plot.path if self._plot else None)
        if not self._has_open_targets:
            move_old_readings(engine.journal, reader.saved, lambda: self._list_steps().steps)
            add_logs_to_old_readings(
                engine.journal,
                reader.saved,
                lambda: self._list_steps().steps,
                lambda step: reader.read_log(reader.open(step)) or [],
            )
        if self._base:
            self._history.base = reader.read_base(self._base)
        return reader

    def _list_steps(self, at_hand: Store | None = None) -> RunListing:
        names = [target.name for target in self._targets]
        if len({type(target.new_store()) for target in self._targets}) > 1:
            raise UsageError("the checkpoints of a run must be all local, or all at URLs")
        store = store_for(names[0], at_hand) if at_hand else open_store(names[0])
        listing = list_run_steps(store, names, has_join_rules=bool(self._targets[0].options.join))
        left_out = [path for path in listing.left_out if path not in self._noted_paths]
        if left_out:
            self._noted_paths.update(left_out)
            notes.note(f"leaving out what has no place among the steps: {join_abridged(left_out)}")
        return listing

    def _require_steps(self, listing: RunListing) -> None:
        """Raise if an argument means nothing, with the error that any other job would give."""
        for name in listing.unmatched:
            store = open_store(name)
            if not listing.steps or not store.exists(name):
                locate_each(store, name)
        if not listing.steps:
            hint = "Name the checkpoints one by one, in their order."
            raise NotFoundError("no step of a training run is there", path=self._targets[0].name, hint=hint)

    def _read_given(self, reader: StepReader) -> None:
        """Take each argument as one step, since some are open checkpoints or arrays in memory."""
        for number, target in list(enumerate(self._targets))[len(reader.saved) :]:
            checkpoint = target.open()
            step = read_step(checkpoint.open_catalog.tables[0])
            if step is None and not isinstance(checkpoint, InMemoryCheckpoint):
                listed = list_run_steps(checkpoint.store, [checkpoint.path]).steps
                step = listed[0].step if listed else None
            place = RunStep(checkpoint.path, checkpoint.source, series="", step=step, position=(number,))
            reader.keep(reader.read(OpenedStep(place, "", checkpoint), steps_to_come=len(self._targets) - number - 1))

    def _read_listed(self, reader: StepReader, listing: RunListing) -> None:
        """Read each step that is new or has changed, while a producer opens the next."""
        if not reader.saved:
            self._require_steps(listing)
        _log_listing_notes(listing)
        steps = _choose_unread_steps(listing.steps, reader.saved)
        with produce_in_background(map(reader.open, steps), OpenedStep, capacity=QUEUED_CHECKPOINTS) as opened_steps:
            for number, opened in enumerate(opened_steps, 1):
                reading = reader.read(opened, steps_to_come=len(steps) - number)
                if reading.errors and all(step.path != opened.step.path for step in self._list_steps().steps):
                    notes.note(f"skipping {opened.step.path}, which has been deleted meanwhile")
                else:
                    reader.keep(reading)


def _log_listing_notes(listing: RunListing) -> None:
    if listing.unmatched:
        notes.note(f"skipping what is no checkpoint: {join_abridged(listing.unmatched)}")
    if listing.unfinished:
        notes.note(f"skipping what is unfinished: {join_abridged(listing.unfinished)}")
    if len({step.series for step in listing.steps}) == len(listing.steps) > 1:
        notes.warn("nothing shows these to be steps of one run. To compare them, name them one by one in order.")


def _choose_unread_steps(steps: list[RunStep], saved: Sequence[Reading]) -> list[RunStep]:
    """Return the steps that have no saved reading, or whose files have changed since."""
    if not saved:
        return steps
    stamps = {(reading.series, reading.position): reading.stamp for reading in saved}
    return [step for step in steps if stamps.get((step.series, step.position)) != read_stamp(step)]


def _sort_readings(readings: Sequence[Reading]) -> Iterator[Reading]:
    """Yield one series after another, each in order. Of two readings of one step, the later counts."""
    all_series: dict[str, dict[tuple[float, ...], Reading]] = {}
    for number, reading in enumerate(readings):
        all_series.setdefault(reading.series, {})[reading.position or (number,)] = reading
    for series in all_series.values():
        for position in sorted(series):
            yield series[position]


class Plot:
    """A PNG file, and the function that gives its bytes for some steps."""

    def __init__(self, path: str, draw: Callable[[Sequence[TrendStep]], bytes], *, force: bool) -> None:
        self.path = path
        self._may_replace = force
        """Whether a file at the path may be replaced: the user said so, or it is this job's own plot."""
        self._draw = draw
        self._drawn_steps = 0
        self._next_draw_time = 0.0

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed to redraw the plot of a live run."""
        return time.monotonic() >= self._next_draw_time

    def require_writable(self, run_options: Run | None) -> None:
        """Refuse a file that cannot be written, before any step is read."""
        if not self.path.lower().endswith(".png"):
            raise UsageError("trend writes PNG files", path=self.path, hint="End the name with .png.")
        refuse_overwriting(self.path, state=run_options.state if run_options else None)
        if not os.path.isdir(os.path.dirname(self.path) or "."):
            raise UsageError("its folder does not exist", path=self.path)

    def claim(self, journal: Journal) -> None:
        """Refuse to replace a file, unless this job drew it before it was stopped."""
        is_own = journal.load("plot", str) == pathnames.absolute(self.path)
        self._may_replace = self._may_replace or is_own
        refuse_existing_output(self.path, Journal(None), force=self._may_replace)
        journal.store("plot", pathnames.absolute(self.path))

    def update(self, steps: Sequence[TrendStep]) -> None:
        """Write the file, unless it has all these steps already. It is written whole, so no journal resumes it."""
        if len(steps) <= self._drawn_steps:
            return
        self._drawn_steps = len(steps)
        started = time.monotonic()
        with open_output(self.path, Journal(None), force=self._may_replace) as output:
            output.write(0, self._draw(steps))
        self._may_replace = True
        self._next_draw_time = started + _MIN_INTERVAL_PER_DRAWING_TIME * (time.monotonic() - started)
