"""Executes a job's folds: reads and merges records, saves the state, and stops where it is asked to.

A job passes the caller's `Run` to `start_job`, and gets an `Engine`. The state is opened there, saved between the
batches of `Engine.fold`, and removed by `Engine.close`. In this package a *run* is one attempt at a job, of which a
job that is stopped and continued has several.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ckptool import notes
from ckptool.errors import CkptoolError, ClusterError, StateError, StoppedError, StorageError, UsageError
from ckptool.pipeline import encoding
from ckptool.pipeline.fold_state import FoldState, Progress, Snapshot
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.migrations.values import is_same_argument, take_up_state, without_unused_options
from ckptool.pipeline.prefetch import Threads
from ckptool.pipeline.record_reader import BLOCK_BYTES, RecordReader
from ckptool.pipeline.records import Fold, WorkUnit
from ckptool.reader.targets import Target
from ckptool.storage.read_context import ReadContext
from ckptool.storage.system import count_usable_cores
from ckptool.storage.urls import name_output

if TYPE_CHECKING:
    from ckptool.pipeline.cluster import Cluster

ResultT = TypeVar("ResultT")

_MAX_BATCH_RECORDS = 256
_BATCHES_PER_BLOCK = 16
"""A batch of small records ends once they make this fraction of a full block."""
_TASK_BLOCKS_WITHOUT_VALUES = 4
"""Tasks that keep no values are larger, since each one that ends takes the interpreter from the threads that read."""


class Run:
    """How to run one job. With `state`, a job that stops for any reason continues when called again.

    The state is removed when the job returns. To keep it until the results are safely handled too,
    call the job inside `with run:`. `progress` is called with the bytes done and the bytes in all.
    `scheduler` is the address of a Dask cluster, on which `scan`, `verify`, `diff` and `trend` can run.
    `block_bytes` is how much is read at a time, and so the finest step at which a job can stop.
    """

    def __init__(
        self,
        state: str | os.PathLike[str] | None = None,
        *,
        restart: bool = False,
        save_every: float = 1.0,
        max_bytes: int | None = None,
        threads: int | None = None,
        scheduler: str | None = None,
        block_bytes: int = BLOCK_BYTES,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        if state is None and restart:
            raise UsageError("`restart=True` needs `state=FILE`")
        if state is None and max_bytes is not None:
            raise UsageError("`max_bytes=` needs `state=FILE`")
        has_too_few_threads = threads is not None and threads < 1
        has_negative_max_bytes = max_bytes is not None and max_bytes < 0
        if has_too_few_threads or has_negative_max_bytes or not save_every >= 0:  # The last test also refuses NaN.
            raise UsageError("`threads=` must be at least 1, and `save_every=` and `max_bytes=` at least 0")
        self.state = None if state is None else name_output(state)
        self.restart = restart
        self.save_every = save_every
        self.max_bytes = max_bytes
        self.threads = count_usable_cores() if threads is None else threads
        self.scheduler = scheduler
        self.block_bytes = block_bytes
        self.progress = progress
        self._open_blocks = 0
        self._engine: Engine | None = None

    def __enter__(self) -> Self:
        self._open_blocks += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._open_blocks -= 1
        if self._open_blocks == 0:
            self._close_engine(error)

    def close_at_exit(self, job: Engine) -> None:
        """Close a job's engine when the outermost `with run:` block ends. Only `start_job` needs this."""
        if self._engine and self._engine.is_under_way:
            raise UsageError("a Run serves one job at a time")
        self._close_engine(None)
        self._engine = job

    def _close_engine(self, error: BaseException | None) -> None:
        engine = self._engine
        self._engine = None
        if engine:
            engine.close(error)


@contextmanager
def start_job(run: Run | None, job: dict[str, Any], *, may_use_cluster: bool = False) -> Iterator[Engine]:
    """Give an engine for one job, which continues from the state of `run` if there is one.

    `job` holds everything that decides the results, with a `Target` or a list of them for each input. A state of any
    other job is refused.
    """
    if run is None:
        run = Run()
    if run.scheduler is not None and not may_use_cluster:
        raise UsageError("only scan, trend, verify and diff run on a cluster")
    if run.state is not None or run.scheduler is not None:
        _refuse_arrays_in_memory(job)
    with run:  # The command line has a block around this one, so that the state lasts until the report is printed.
        engine = Engine(run)
        run.close_at_exit(engine)
        engine.open(job)
        yield engine


class Engine:
    """The executor of the folds of one run of one job. Until `open` is called, it has no state and no cluster."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.journal = Journal(None)
        self.progress = Progress(run.progress)
        self.threads = Threads(run.threads)
        """These serve every fold, since a job may have hundreds, and new threads take time and memory."""
        self.read_context = ReadContext()
        """What this run knows about the checksums of the checkpoint in hand."""
        self.is_resumed = False
        """Whether an earlier run began this job."""
        self.logs_resuming = True
        """Whether to say where a resumed job goes on. A job turns this off if its output says so already."""
        self.is_endless = False
        """Whether the job goes on until it is stopped. Its state is then never removed."""
        self._cluster: Cluster | None = None
        self._has_begun_folding = False
        self._has_folded_a_batch = False
        self._bytes_read_by_this_run = 0
        self._next_save_time = 0.0

    @property
    def is_under_way(self) -> bool:
        """Whether the job holds a state or has begun its work."""
        return self.journal.file is not None or self._has_begun_folding

    def open(self, job: dict[str, Any]) -> None:
        """Take up the state, which must be of `job`, and connect to the cluster."""
        if self.run.state is not None:
            from ckptool.pipeline.state_file import StateFile

            self.journal = Journal(StateFile(self.run.state, restart=self.run.restart))
            take_up_state(self.journal, _iter_targets(job))
            self._require_same_job(_describe_job(job) | {"block_bytes": self.run.block_bytes})
        if self.run.scheduler is not None:
            from ckptool.pipeline.cluster import Cluster

            self._cluster = Cluster(self.run.scheduler)

    def close(self, error: BaseException | None) -> None:
        """Remove the state of a job that succeeded, or save that of one which `error` stopped."""
        state_file = self.journal.file
        is_finished = error is None and not self.is_endless
        try:
            if state_file and is_finished:
                state_file.remove()
            elif state_file and self._has_begun_folding and not isinstance(error, StateError):
                self.journal.save()
            if error is not None and not isinstance(error, Exception):  # It is Ctrl-C, or a signal like it.
                self._log_interruption()
        finally:
            if state_file and not is_finished:
                state_file.close()
            if self._cluster:
                self._cluster.close()
            self.threads.close()

    def raise_if_fatal(self, error: CkptoolError) -> None:
        """Raise `error` if it must end the run, and return if it may stand in the report.

        A failure that may pass is never saved as a result, since the next run can still get the real one.
        """
        may_pass = isinstance(error, StorageError) and self.run.state is not None
        if may_pass or isinstance(error, StateError | StoppedError | ClusterError):
            raise error

    def start_checkpoint(self, nbytes: int) -> None:
        """Prepare for folds that read about `nbytes` of another checkpoint, so that a cluster can share them out."""
        self.read_context = ReadContext()
        if self._cluster:
            self._cluster.size_tasks_for(nbytes // self.run.block_bytes)

    def fold(self, key: str, fold: Fold[Any, ResultT], units: Sequence[WorkUnit]) -> list[ResultT | CkptoolError]:
        """Return a result or an error for each unit. `key` names this fold within the job, the same in every run."""
        reader = self._make_reader(fold, units)
        state = FoldState(key, reader, self.journal)
        state.restore(fold, units)
        fold.resume(state.results, state.snapshot.partial)
        self._has_begun_folding = True
        with reader:
            while len(state.results) < len(units):
                if fold.counts_as_progress:
                    self.progress.current_fold_bytes = state.snapshot.done_bytes
                self._pause_between_batches()
                self._fold_batch(fold, reader, state, len(units))
        if fold.counts_as_progress:
            self.progress.finish_fold(state.snapshot.done_bytes)
        return state.results

    def fold_or_raise(self, key: str, fold: Fold[Any, ResultT], units: Sequence[WorkUnit]) -> list[ResultT]:
        """Return a result for each unit. The first unit that cannot be read ends the job."""
        fold.survives_errors = False
        return [result for result in self.fold(key, fold, units) if not isinstance(result, CkptoolError)]

    def _log_interruption(self) -> None:
        if self.is_endless:
            return  # That is how it is meant to end.
        if self.run.state is None:
            if self._has_begun_folding:
                notes.note("stopped, and no progress was saved. With `state=FILE`, a job continues where it stopped.")
        elif self._has_begun_folding:
            notes.note(
                f"stopped at {self.progress.percent_done}%, and saved the progress in {self.run.state}. Run "
                "the same command again to continue."
            )
        elif self.is_resumed:
            notes.note(f"stopped before anything was read; {self.run.state} is as it was")

    def _require_same_job(self, job: dict[str, Any]) -> None:
        job = without_unused_options(encoding.decode(encoding.encode(job), dict[str, Any]))
        saved_job = self.journal.load("job", dict[str, Any])
        if saved_job is None:
            self.journal.store("job", job)
            return
        self.is_resumed = True
        for key in job | saved_job:
            if key not in job or key not in saved_job or not is_same_argument(saved_job[key], job[key]):
                was = encoding.format_value(saved_job.get(key))
                now = encoding.format_value(job.get(key))
                raise self.journal.refusal_error(f"this state is of another job: its {key} is {was}, not {now}")

    def _make_reader(self, fold: Fold[Any, Any], units: Sequence[WorkUnit]) -> RecordReader:
        reader = RecordReader(
            units,
            order=fold.order,
            verify=fold.verify,
            block_bytes=max(1, self.run.block_bytes // fold.block_divisor),
            transform=fold.transform,
            read_context=self.read_context,
        )
        self.threads.task_blocks = 1 if fold.keeps_values else _TASK_BLOCKS_WITHOUT_VALUES
        reader.use_workers(self._cluster or self.threads, fold.can_run_on_cluster)
        return reader

    def _pause_between_batches(self) -> None:
        """Report the progress, stop at `max_bytes`, and save the state if that is due."""
        if self.is_resumed and self.logs_resuming and not self._has_folded_a_batch:
            notes.note(f"continuing from {self.run.state} at {self.progress.percent_done}%")
        self.progress.report()
        max_bytes = self.run.max_bytes
        if max_bytes is not None and self._has_folded_a_batch and self._bytes_read_by_this_run >= max_bytes:
            cause = f"stopped at {self.progress.percent_done}%, and saved the progress in {self.run.state}"
            raise StoppedError(cause, hint="Run the same command again to continue.")
        if self.journal.file and time.monotonic() >= self._next_save_time:
            self.journal.save()
            self._next_save_time = time.monotonic() + self.run.save_every

    def _fold_batch(self, fold: Fold[Any, Any], reader: RecordReader, state: FoldState, unit_count: int) -> None:
        """Merge one full block, or as many small ones as make a batch, so that they do not cost a save each."""
        stop_bytes = self._bytes_read_by_this_run + self.run.block_bytes // _BATCHES_PER_BLOCK
        if self.run.max_bytes is not None:
            stop_bytes = min(stop_bytes, self.run.max_bytes)
        for _ in range(_MAX_BATCH_RECORDS):
            self._fold_record(fold, reader, state)
            if self._bytes_read_by_this_run >= stop_bytes or len(state.results) == unit_count:
                break
        self._has_folded_a_batch = True

    def _fold_record(self, fold: Fold[Any, Any], reader: RecordReader, state: FoldState) -> None:
        """Merge the next record, or give its work unit an error and skip the rest of that unit."""
        snapshot = state.snapshot
        try:
            [record] = reader.read_up_to(1)
        except StateError as error:
            raise self.journal.refusal_error(error.cause) from error
        except CkptoolError as error:
            if not fold.survives_errors:
                raise
            self.raise_if_fatal(error)
            state.results.append(error.without_traceback())
            reader.skip()
            state.snapshot = Snapshot(reader.position, None, snapshot.done_bytes)
            return
        partial = fold.merge(snapshot.partial, record)
        self._bytes_read_by_this_run += record.nbytes
        if record.last:
            state.results.append(fold.finish(record.work, partial))
            partial = None
        state.snapshot = Snapshot(reader.position, partial, snapshot.done_bytes + record.nbytes)


def _iter_targets(job: dict[str, Any]) -> Iterator[Target]:
    for value in job.values():
        yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, Target))


def _describe_job(job: dict[str, Any]) -> dict[str, Any]:
    """Return the job as a state records it."""

    def describe(value: Any) -> Any:
        if isinstance(value, list):
            return [describe(item) for item in value]
        return value.describe() if isinstance(value, Target) else value

    return {key: describe(value) for key, value in job.items()}


def _refuse_arrays_in_memory(job: dict[str, Any]) -> None:
    """Raise if an input of `job` is in memory, where no later run and no worker of a cluster could read it."""
    for target in _iter_targets(job):
        if target.is_in_memory:
            cause = "`state=` and `scheduler=` need files, since no other process can read arrays in memory"
            raise UsageError(cause, path=target.name, hint="Leave them out, or save the arrays first.")
