"""Runs on a Dask worker: opens the checkpoints for itself, carries out one task, and sends back figures."""

from __future__ import annotations

import io
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import distributed

from ckptool.discovery.source import Source
from ckptool.errors import CkptoolError, ClusterError, short_path
from ckptool.reader.blocks import ChecksumProgress
from ckptool.reader.cache import ReaderCache
from ckptool.reader.checkpoint import Checkpoint
from ckptool.storage import urls
from ckptool.storage.registry import open_file
from ckptool.storage.remote import connections
from ckptool.storage.system import keep_freed_memory
from ckptool.tables.table import OpenFunction
from ckptool.version import VERSION

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


class CheckpointReference(NamedTuple):
    """What a worker needs to open a checkpoint, and to know that it sees the same files as the client."""

    source: Source
    open_function: OpenFunction | None
    fingerprints: tuple[tuple[str, str], ...]


@dataclass(repr=False)  # Dask logs the arguments of a task that fails.
class Parcel:
    """One task on its way to a worker."""

    job_token: bytes
    """The same for all the tasks of one run of a job."""
    payload: bytes
    """The pickle of the task and its `TaskReader`."""
    secrets: dict[str, str]
    """The passwords and signatures of the URLs that the task reads. Other credentials are the worker's own."""


class BlockOutcome(NamedTuple):
    """What a worker sends back for one block."""

    value: Any
    checksum_progress: Sequence[ChecksumProgress]
    error: BaseException | None


_compared_fingerprints: weakref.WeakKeyDictionary[Checkpoint, tuple[tuple[str, str], ...]] = weakref.WeakKeyDictionary()
"""For each open checkpoint, the client's fingerprints with which its files have been found to agree."""
_ended_jobs: deque[bytes] = deque(maxlen=64)


def read_task(client_version: str, client_python: str, parcel: Parcel) -> list[BlockOutcome]:
    """Carry out a task. Its secrets are in use for that long, and no longer."""
    # A worker that joined after the job began has not been compared with the client yet.
    worker = distributed.get_worker().address
    require_same_python(worker, worker_python=PYTHON_VERSION, client_python=client_python)
    require_same_version(worker, worker_version=VERSION, client_version=client_version)
    keep_freed_memory()
    with urls.borrowing_secrets(parcel.secrets):
        try:
            task, task_reader = _TaskUnpickler(parcel).load()
            reads = task_reader.read(task)
        finally:
            if parcel.job_token in _ended_jobs:  # Dask lets a task that was under way run to its end.
                forget_job(parcel.job_token)
    return [
        BlockOutcome(read.record.value if read.record else None, read.checksum_progress, read.error) for read in reads
    ]


def forget_job(job_token: bytes) -> None:
    """Drop the open checkpoints, and the connections, which know logins and the signed targets of redirects."""
    _ended_jobs.append(job_token)
    _get_reader_cache.cache_clear()
    connections.disconnect()


def require_same_python(worker: str, *, worker_python: str, client_python: str) -> None:
    """Raise unless the worker has the client's minor version of Python. Pickled code would crash any other."""
    worker_python = ".".join(worker_python.split(".")[:2])
    if worker_python != client_python:
        cause = f"the worker {worker} has Python {worker_python}, and this is Python {client_python}"
        raise ClusterError(cause, hint="Use the same version on both.")


def require_same_version(worker: str, *, worker_version: str | None, client_version: str) -> None:
    """Raise unless the worker with that address has the client's version of ckptool."""
    if worker_version != client_version:
        has = f"has ckptool version {worker_version}" if worker_version else "has no ckptool"
        cause = f"the worker {worker} {has}, and this is {client_version}"
        raise ClusterError(cause, hint="Install the same version there.")


class _TaskUnpickler(pickle.Unpickler):
    """An unpickler that opens the checkpoints that a task refers to. It sees nothing from a checkpoint's files."""

    def __init__(self, parcel: Parcel) -> None:
        super().__init__(io.BytesIO(parcel.payload))
        self._job_token = parcel.job_token
        self._opened: dict[int, tuple[CheckpointReference, Checkpoint]] = {}
        """The checkpoints by the id of their reference, which is kept so that no other object can take that id."""

    def persistent_load(self, reference: CheckpointReference) -> Checkpoint:
        if id(reference) not in self._opened:
            self._opened[id(reference)] = (reference, _open_checkpoint(reference, self._job_token))
        _, checkpoint = self._opened[id(reference)]
        return checkpoint


@lru_cache(maxsize=4)
def _get_reader_cache(job_token: bytes) -> ReaderCache:
    """Return the cache of one job. A worker outlives many, and no verdict may rest on what an earlier one has read."""
    return ReaderCache(max_open_readers=4)


def _open_checkpoint(reference: CheckpointReference, job_token: bytes) -> Checkpoint:
    try:
        checkpoint = _get_reader_cache(job_token).open_source(reference.source, reference.open_function)
    except CkptoolError as error:
        _require_same_files(reference)  # A difference is the likelier cause, and the clearer message.
        raise ClusterError(f"the worker {distributed.get_worker().address} failed: {error}") from error
    if _compared_fingerprints.get(checkpoint) != reference.fingerprints:
        _require_same_files(reference)
        _compared_fingerprints[checkpoint] = reference.fingerprints
    return checkpoint


def _require_same_files(reference: CheckpointReference) -> None:
    worker = distributed.get_worker().address
    hint = "Every worker needs the same files under the same path or URL, unchanged while the job runs."
    for path, fingerprint in reference.fingerprints:
        try:
            found = open_file(path).fingerprint()
        except CkptoolError as error:
            raise ClusterError(f"the worker {worker} cannot read {error}", hint=hint) from error
        if found != fingerprint:
            sees = "cannot see" if found == "missing" else "sees another version of"
            raise ClusterError(f"the worker {worker} {sees} {short_path(path)}", hint=hint)
