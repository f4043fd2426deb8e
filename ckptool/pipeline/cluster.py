"""Carries out a record reader's tasks on a Dask cluster. `cluster_worker.py` is what runs on each worker."""

from __future__ import annotations

import io
import os
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ckptool.errors import ClusterError, missing_extra_error
from ckptool.pipeline.inputs import take_fingerprints
from ckptool.pipeline.prefetch import Task, TaskReader
from ckptool.reader.checkpoint import Checkpoint
from ckptool.storage import urls
from ckptool.version import VERSION

try:
    import cloudpickle
    import distributed
except ImportError as error:
    raise missing_extra_error("`scheduler=`", "distributed", "cluster") from error

from ckptool.pipeline.cluster_worker import (
    PYTHON_VERSION,
    BlockOutcome,
    CheckpointReference,
    Parcel,
    forget_job,
    read_task,
    require_same_python,
    require_same_version,
)

CONNECT_SECONDS = 10.0
WORKERLESS_SECONDS = 60.0
"""A job ends once the cluster has had no worker for this long."""
_MIN_TASK_BLOCKS = 16
MAX_TASK_BLOCKS = 256
_POLL_SECONDS = 1.0
_TASKS_PER_THREAD = 3


class Cluster:
    """The connection to a Dask scheduler. Dask places the tasks, and gives those of a lost worker to another."""

    task_blocks = MAX_TASK_BLOCKS
    keeps_sequences_whole = True

    def __init__(self, address: str) -> None:
        self._address = address
        self._job_token = os.urandom(16)
        self._references: weakref.WeakKeyDictionary[Checkpoint, CheckpointReference] = weakref.WeakKeyDictionary()
        self._secrets: weakref.WeakKeyDictionary[Checkpoint, dict[str, str]] = weakref.WeakKeyDictionary()
        self._futures: set[Any] = set()
        self._has_sent_tasks = False
        self._thread_count = 0
        self._thread_count_time = -_POLL_SECONDS
        try:
            self._client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            hint = "Give the address that `dask scheduler` prints, such as tcp://head:8786."
            raise ClusterError(f"cannot reach the scheduler at {address} ({error})", hint=hint) from None
        try:
            with self._translate_dask_errors():
                self._require_same_python()
                self._require_same_ckptool()
        except BaseException:
            self.close()
            raise

    @property
    def max_tasks(self) -> int:
        """How many tasks may be under way. The number follows the cluster as workers come and go."""
        if time.monotonic() > self._thread_count_time + _POLL_SECONDS:
            with self._translate_dask_errors():
                self._thread_count = sum(self._client.nthreads().values())
            self._thread_count_time = time.monotonic()
        return _TASKS_PER_THREAD * max(1, self._thread_count)

    def size_tasks_for(self, block_count: int) -> None:
        """Make tasks large, since each costs milliseconds, but so that this many blocks give every thread some."""
        self.task_blocks = max(_MIN_TASK_BLOCKS, min(MAX_TASK_BLOCKS, block_count // self.max_tasks + 1))

    def start(self, task: Task, task_reader: TaskReader) -> Callable[[], Task]:
        """Submit the reads of `task` that can run on a worker, and return a function that waits for the whole task."""
        remote_reads = [read for read in task if read.unit and task_reader.can_run_on_cluster(read.work)]
        payload = io.BytesIO()
        pickler = cloudpickle.Pickler(payload)
        secrets: dict[str, str] = {}
        pickler.persistent_id = partial(self._refer_to_checkpoint, secrets)
        pickler.dump((remote_reads, task_reader))
        with self._translate_dask_errors():
            # The task goes as bytes, so that opening its checkpoints fails inside our function, where we explain it.
            parcel = Parcel(self._job_token, payload.getvalue(), secrets)
            future = self._client.submit(read_task, VERSION, PYTHON_VERSION, parcel, pure=False)
        self._futures.add(future)
        self._has_sent_tasks = True
        return partial(self._finish_task, future, task, remote_reads, task_reader)

    def cancel(self) -> None:
        """Drop the tasks under way. Dask forgets a task once nothing refers to it."""
        self._futures.clear()

    def close(self) -> None:
        """Drop the tasks under way, have the workers forget the job, and disconnect."""
        self.cancel()
        if self._has_sent_tasks:
            with suppress(ClusterError, TimeoutError), self._translate_dask_errors():
                ask_workers = partial(self._client.run, forget_job, self._job_token, on_error="ignore")
                self._client.sync(ask_workers, callback_timeout=CONNECT_SECONDS)
        with suppress(OSError):
            self._client.close(timeout=CONNECT_SECONDS)

    def _require_same_python(self) -> None:
        """Compare the versions that Dask reports. This sends no code, so it must come before anything that does."""
        for worker, versions in self._client.get_versions(check=False)["workers"].items():
            require_same_python(worker, worker_python=versions["host"]["python"], client_python=PYTHON_VERSION)

    def _require_same_ckptool(self) -> None:
        # This function is nested so that it is sent as code, and runs even where ckptool is not installed.
        def find_version() -> str | None:
            try:
                return str(__import__("ckptool").__version__)
            except ImportError:
                return None

        for worker, version in self._client.run(find_version).items():
            require_same_version(worker, worker_version=version, client_version=VERSION)

    def _refer_to_checkpoint(self, secrets: dict[str, str], value: object) -> CheckpointReference | None:
        """Return what is pickled in the place of a checkpoint, and add what its files need to a task's `secrets`."""
        if type(value) is not Checkpoint:
            return None
        if value not in self._references:
            fingerprints = tuple(take_fingerprints(value))
            self._references[value] = CheckpointReference(value.source, value.open_function, fingerprints)
            self._secrets[value] = _export_secrets(value)
        secrets |= self._secrets[value]
        return self._references[value]

    def _finish_task(self, future: Any, task: Task, remote_reads: Task, task_reader: TaskReader) -> Task:
        """Take the worker's outcomes into `task`, and carry out here the reads that were not sent."""
        for read, outcome in zip(remote_reads, self._wait_for(future), strict=True):
            if outcome.error:
                read.fail(outcome.error)
            elif read.record:
                read.record.value = outcome.value
                read.checksum_progress = outcome.checksum_progress
        self._futures.discard(future)
        task_reader.read([read for read in task if read.unit and not task_reader.can_run_on_cluster(read.work)])
        return task

    def _wait_for(self, future: Any) -> list[BlockOutcome]:
        last_time_with_workers = time.monotonic()
        with self._translate_dask_errors():
            while True:
                with suppress(TimeoutError):
                    outcomes: list[BlockOutcome] = future.result(_POLL_SECONDS)
                    return outcomes
                if self._client.nthreads():
                    last_time_with_workers = time.monotonic()
                elif time.monotonic() > last_time_with_workers + WORKERLESS_SECONDS:
                    raise ClusterError(f"the scheduler at {self._address} has no workers", hint="Start some.")

    @contextmanager
    def _translate_dask_errors(self) -> Iterator[None]:
        try:
            yield
        except distributed.KilledWorker as error:
            raise ClusterError(f"one task has killed several workers ({error})") from error
        except ImportError as error:
            raise ClusterError(f"a worker cannot run this ckptool ({error})", hint="Install it there.") from error
        except (OSError, CancelledError, distributed.client.ClosedClientError) as error:
            raise ClusterError(f"lost the scheduler at {self._address} ({error})") from error


def _export_secrets(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the secrets that a worker needs as it opens and reads the checkpoint."""
    source = checkpoint.source
    other_paths = [source.name, *(file.path for file in checkpoint.iter_files())]
    secrets = urls.export_secrets([*source.shards, *source.indexes], other_paths)
    for other in checkpoint.inputs.values():
        secrets |= _export_secrets(other)
    return secrets
