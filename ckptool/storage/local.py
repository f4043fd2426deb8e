"""Implements `Store` for local files, which it reads by position through a bounded pool of descriptors.

There is no mmap: a file that a trainer rewrites would kill the process with SIGBUS.

Without `preadv`, each read opens the file for itself. On Windows that is as it should be: a file that stayed open could
not be replaced by a trainer, nor its folder renamed.
"""

from __future__ import annotations

import errno
import io
import os
import posixpath
import stat
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from ckptool.errors import ChangedError, MissingError, UnsupportedError
from ckptool.storage import pathnames
from ckptool.storage.os_errors import means_absent, translate_os_error
from ckptool.storage.store import FileReader, Identity, Store, is_within, match_pattern
from ckptool.storage.system import map_concurrently

T = TypeVar("T")
R = TypeVar("R")

MAX_OPEN_FILES = 64
_MIN_RUNS_FOR_TURNS = 512
_MAX_TURN_SECONDS = 0.01
"""A series of short reads takes less than this from the page cache. One that takes longer is waiting for a device."""
_turn = threading.Lock()
_MAX_CALL_BYTES = 2**30
"""macOS refuses a call that asks for 2 GiB or more."""

_pool: deque[weakref.ref[LocalReader]] = deque()
"""The readers that hold a descriptor, oldest first. A deque needs no lock, which keeps `fork` safe."""

_MAX_WAITING_SECONDS = 0.05
_MAX_WAITING_RATIO = 4
"""Calls that take this many times as long as they compute, and `_MAX_WAITING_SECONDS` more, are mostly waiting."""


class LocalStore(Store):
    """The files that the operating system can open, those on network mounts among them."""

    is_local = True
    is_remote = False

    def identity(self, path: str) -> Identity | None:
        return _read_identity(path)

    def list_folder(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(folder if folder else "."))
        except OSError as error:
            if means_absent(error):
                return []
            raise translate_os_error(error, folder, "list") from error

    def glob(self, pattern: str) -> list[str]:
        return match_pattern(self, pattern)

    def absolute(self, path: str) -> str:
        return pathnames.absolute(path)

    def normalise(self, path: str) -> str:
        folder, name = os.path.split(path)
        if name in ("", ".", ".."):
            return pathnames.real(path)
        return posixpath.join(pathnames.real(folder), name)

    def real_path(self, path: str) -> str:
        return pathnames.real(path)

    def parent(self, path: str) -> str:
        return os.path.dirname(path)

    def common_path(self, paths: Sequence[str]) -> str:
        return pathnames.common(paths)

    def _follow_reference(self, path: str, name: str, raw: bool) -> tuple[str, bool]:
        folder = os.path.dirname(self.normalise(path))
        name = pathnames.with_slashes(name)
        joined = pathnames.follow(folder, name)
        target = pathnames.with_slashes(os.path.normpath(joined))
        with suppress(ValueError):  # No file can have this name: it holds a NUL, for example.
            if "/" in name:
                target = self.normalise(joined)
            if raw and is_within(target, folder):
                real = self.real_path(target)
                return target, is_within(real, folder) or self.parent(real) == self.parent(self.real_path(path))
        return target, is_within(target, folder)

    def open_reader(self, path: str) -> LocalReader:
        return LocalReader(path)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Make the calls one by one, and side by side once they prove to be mostly waiting, as on a network mount."""
        remaining = deque(items)
        results = []
        started = time.monotonic()
        cpu_started = time.thread_time()
        while remaining:
            allowed_seconds = _MAX_WAITING_SECONDS + _MAX_WAITING_RATIO * (time.thread_time() - cpu_started)
            if time.monotonic() - started >= allowed_seconds:
                break
            results.append(function(remaining.popleft()))
        return results + map_concurrently(function, remaining)


LOCAL = LocalStore()
"""The store for questions about outputs and states, which are always local."""


class LocalReader(FileReader):
    """The reader of a local file. It checks the file's identity after each read, so that two versions never mix."""

    max_gap_bytes = 8192

    def __init__(self, path: str) -> None:
        self._path = path
        self.identity = _read_identity(path)
        self._descriptor: _Descriptor | None = None

    def read_runs(self, offsets: Sequence[int], run_bytes: int, buffer: memoryview) -> None:
        try:
            if hasattr(os, "preadv"):
                descriptor = self._descriptor
                if descriptor is None:
                    descriptor = self._open_in_pool()
                fill = _fill_runs if len(offsets) < _MIN_RUNS_FOR_TURNS else _fill_runs_in_turn
                fill(os.preadv, descriptor.number, offsets, run_bytes, buffer)
                self.require_unchanged()
            else:
                with io.FileIO(self._open()) as file:
                    _fill_runs(_seek_and_read, file, offsets, run_bytes, buffer)
                    self._require_our_version(file.fileno())
        except OSError as error:
            self.require_unchanged()
            raise translate_os_error(error, self._path) from error

    def require_unchanged(self) -> None:
        if _read_identity(self._path) != self.identity:
            raise self._changed_error()

    def absence_error(self) -> MissingError:
        hint = "Copy or download it beside the checkpoint's other files."
        return MissingError("the file is missing", path=self._path, hint=hint)

    def _changed_error(self) -> ChangedError:
        what = "changed" if _read_identity(self._path) else "was deleted"
        hint = "Is a trainer writing it? Open it again when it is complete."
        return ChangedError(f"the file {what} after it was opened", path=self._path, hint=hint)

    def _require_our_version(self, descriptor: int) -> None:
        if _identity_from(os.fstat(descriptor)) != self.identity:
            raise self._changed_error()

    def _open(self) -> int:
        """Return a new descriptor of the file."""
        if self.identity and not self.identity.is_file:
            hint = "A checkpoint is read out of order, so it cannot come from a pipe."
            raise UnsupportedError("not a regular file", path=self._path, hint=hint)
        if sys.platform == "win32":
            from ckptool.storage import windows

            return windows.open_shared(self._path)
        return os.open(self._path, os.O_RDONLY)

    def _open_in_pool(self) -> _Descriptor:
        """Open the file, and make the oldest reader give up its descriptor if the pool is full."""
        descriptor = _Descriptor(self._open())
        # Another file may stand at the path just now, and ours be back by the time that the path is checked.
        self._require_our_version(descriptor.number)
        self._descriptor = descriptor
        _pool.append(weakref.ref(self))
        if len(_pool) > MAX_OPEN_FILES:
            oldest = _pool.popleft()()
            if oldest is not None:
                oldest._descriptor = None
        return descriptor


class _Descriptor:
    """An open file that closes when its last user lets go, so that leaving the pool never breaks a read."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number).atexit = False


def _read_identity(path: str) -> Identity | None:
    """Return the identity of the local file or folder at `path`, or None if there is none."""
    try:
        status = os.stat(path)
    except ValueError:  # A name that was taken from an index may hold a NUL byte.
        return None
    except OSError as error:
        if means_absent(error):
            return None
        raise translate_os_error(error, path) from error
    return _identity_from(status)


def _identity_from(status: os.stat_result) -> Identity:
    return Identity(status.st_size, status.st_mtime_ns, status.st_ino, stat.S_IFMT(status.st_mode))


def _fill_runs_in_turn(*arguments: Any) -> None:
    """Let another thread finish its series of short reads first, unless that takes long.

    Two such series at once pass the interpreter back and forth at each read, and are slower than one after the other.
    """
    has_turn = _turn.acquire(timeout=_MAX_TURN_SECONDS)
    try:
        _fill_runs(*arguments)
    finally:
        if has_turn:
            _turn.release()


def _fill_runs(
    read_at: Callable[[T, list[memoryview], int], int],
    file: T,
    offsets: Sequence[int],
    run_bytes: int,
    buffer: memoryview,
) -> None:
    """Fill `buffer` with `run_bytes` from each of `offsets`, through a function that works as `os.preadv` does."""
    filled = 0
    for offset in offsets:
        stop = filled + run_bytes
        while filled < stop:
            call_stop = stop if run_bytes <= _MAX_CALL_BYTES else min(stop, filled + _MAX_CALL_BYTES)
            count = read_at(file, [buffer[filled:call_stop]], offset)
            if not count:
                raise OSError(errno.EIO, f"it ends at byte {offset}, before its stated size")
            filled += count
            offset += count


def _seek_and_read(file: io.FileIO, buffers: list[memoryview], offset: int) -> int:
    file.seek(offset)
    return file.readinto(buffers[0])
