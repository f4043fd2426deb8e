"""An output that is written under a temporary name, and gets its own only once it is whole and durable."""

from __future__ import annotations

import io
import os
import stat
import sys
from contextlib import ExitStack, suppress
from typing import NamedTuple, TypeAlias

from ckptool.errors import CkptoolError, MissingError, UsageError, short_path
from ckptool.storage.durability import start_writeback, sync_folder
from ckptool.storage.file_locks import LockingUnsupportedError, open_locked
from ckptool.storage.local import LOCAL
from ckptool.storage.os_errors import retry_while_in_use
from ckptool.storage.outputs.stream import StreamOutput, translate_write_errors

LOCK_SUFFIX = ".partial.lock"

_WRITEBACK_BYTES = 32 * 1024 * 1024
"""The disk is given work each time that an output has grown by this much."""

FileStamp: TypeAlias = tuple[int, int]
"""A file's size and modification time, by which it is known again after a rename."""


class Staging(NamedTuple):
    """How a staged output is named, what it may replace, and what earlier runs of its job have done to it."""

    token: str
    """The part of the temporary name that belongs to this job."""
    state_path: str | None
    accepted_bytes: int
    sealed_stamps: list[FileStamp]
    """The stamp of each of the output's files, if an earlier run sealed it."""
    force: bool
    """Whether it may replace what has its name."""

    @property
    def is_resumable(self) -> bool:
        """Whether a later run may continue the output, which must then survive a power cut under its temporary name."""
        return self.state_path is not None

    def partial_path(self, path: str) -> str:
        """Return the temporary name of the output at `path`."""
        return f"{path}.{self.token}.partial"


class LostOutputError(MissingError):
    """A partial file that an earlier run wrote is gone, or shorter than that run left it."""


def read_stamp(path: str) -> FileStamp | None:
    """Return the stamp of the file at `path`, or None if there is no file."""
    identity = LOCAL.identity(path)
    return (identity.size, identity.modified_ns) if identity else None


def require_partial_bytes(path: str, stamp: FileStamp | None, nbytes: int) -> None:
    """Raise unless the partial file with this stamp still holds the `nbytes` that earlier runs wrote."""
    size = stamp[0] if stamp else 0
    if size < nbytes:
        raise LostOutputError(f"the unfinished output {short_path(path)} is gone or cut short")


def refuse_existing_file(path: str, staging: Staging) -> None:
    """Raise if a file or link has the output's name, unless it may be replaced or an earlier run of the job made it."""
    if not staging.force and os.path.lexists(path) and staging.sealed_stamps != [read_stamp(path)]:
        raise UsageError("the output exists already", path=path, hint="Add `force=True` to replace it.")


def inherit_permissions(path: str, old_path: str) -> None:
    """Give a new file the mode and group of the one that it replaces, as far as the system lets us."""
    with suppress(OSError):
        old = os.stat(old_path)
        # What a link leads to may be read-only because it is in a store, which the new file is not.
        os.chmod(path, old.st_mode & 0o777 | (stat.S_IWUSR if os.path.islink(old_path) else 0))
        if sys.platform != "win32":
            os.chown(path, -1, old.st_gid)


class StagedOutput(StreamOutput):
    """What a staged file and a staged folder have in common."""

    def __init__(self, stream: io.BytesIO | io.RawIOBase, name: str, accepted_bytes: int) -> None:
        super().__init__(stream, name, accepted_bytes)
        self._locks = ExitStack()

    def read_stamps(self) -> list[FileStamp | None]:
        """Return the stamp of each of the output's files, under whichever name it has now."""
        raise NotImplementedError

    def write(self, data: memoryview) -> None:
        start = self.accepted_bytes
        super().write(data)
        if self.accepted_bytes // _WRITEBACK_BYTES > start // _WRITEBACK_BYTES:
            start_writeback(self._stream)

    def seal(self) -> None:
        self.flush(durable=True)
        with self._remembering_lost_writes():
            self._stream.close()

    def abandon(self, *, keep_partial: bool) -> None:
        with suppress(OSError):
            self._stream.close()
        if not keep_partial:
            with suppress(OSError):
                self._remove_partial()
        with suppress(OSError):
            self._locks.close()

    def _lock(self, path: str) -> None:
        """Keep other jobs from the output until it is published or abandoned, by a lock on a file beside `path`."""
        lock_path = path + LOCK_SUFFIX
        # Without locks, there is still the check for an existing output just before the rename.
        with suppress(LockingUnsupportedError):
            lock = open_locked(lock_path)
            if lock is None:
                hint = "Wait for it to end, or name another."
                raise UsageError("another job is writing this output", path=self._name, hint=hint)
            self._locks.enter_context(lock)
            self._locks.callback(retry_while_in_use, os.unlink, lock_path)

    def _translate_failed_write(self, error: OSError) -> CkptoolError:
        # On a network file system, it may be an earlier write that has failed.
        self._lost_write_error = super()._translate_failed_write(error)
        return self._lost_write_error

    def _remove_partial(self) -> None:
        raise NotImplementedError


class FileOutput(StagedOutput):
    """Writes one file as `NAME.TOKEN.partial`, and renames it at the end. A later run may repeat any step.

    If NAME is a link, the link is replaced. What it leads to may be shared, as a blob of the hub's cache is.
    """

    def __init__(self, path: str, staging: Staging) -> None:
        refuse_existing_file(path, staging)
        self._staging = staging
        self._path = LOCAL.normalise(path)
        self._partial_path = staging.partial_path(self._path)
        partial_stamp = read_stamp(self._partial_path)
        self._was_renamed = partial_stamp is None and staging.sealed_stamps == [read_stamp(self._path)]
        if not self._was_renamed:
            require_partial_bytes(self._partial_path, partial_stamp, staging.accepted_bytes)
        super().__init__(io.BytesIO(), path, staging.accepted_bytes)
        with translate_write_errors(path):
            try:
                self._lock(self._path)
                if not self._was_renamed:
                    self._open_partial()
            except BaseException:
                self.abandon(keep_partial=staging.accepted_bytes > 0)
                raise

    def read_stamps(self) -> list[FileStamp | None]:
        return [read_stamp(self._path if self._was_renamed else self._partial_path)]

    def publish(self) -> None:
        with translate_write_errors(self._name):
            if not self._was_renamed:
                inherit_permissions(self._partial_path, self._path)
                refuse_existing_file(self._name, self._staging)  # One may have appeared since the job began.
                retry_while_in_use(os.replace, self._partial_path, self._path)
            self._locks.close()
            sync_folder(os.path.dirname(self._path))

    def _open_partial(self) -> None:
        if LOCAL.exists(self._path):  # That file may be private, so this one is until it gets the same mode.
            with suppress(OSError):
                os.chmod(self._partial_path, 0o600)
            os.close(os.open(self._partial_path, os.O_WRONLY | os.O_CREAT, 0o600))
        self._stream = io.FileIO(self._partial_path, "a")
        self._stream.truncate(self._staging.accepted_bytes)
        if self._staging.is_resumable:
            sync_folder(os.path.dirname(self._path))

    def _remove_partial(self) -> None:
        retry_while_in_use(os.unlink, self._partial_path)
