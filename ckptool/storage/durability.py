"""Makes changes to local files survive a power cut, and locks a file for as long as its process lives.

The lock is `flock`. A POSIX record lock would not do, since a process loses it when it closes any descriptor of the
file, as a search for checkpoints in the same folder does. Windows has only locks on ranges of bytes, and these
keep out every other descriptor, SQLite's too. So there the lock is on a byte that SQLite never uses.
"""

from __future__ import annotations

import errno
import io
import os
import stat
import sys
import weakref
from contextlib import suppress
from typing import BinaryIO

from ckptool.storage.system import call_in_forked_children

_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
"""NFS without its lock daemon, Lustre without the `flock` option, and some FUSE and SMB mounts give these."""

_WINDOWS_LOCK_OFFSET = 2**30
"""On Windows nobody else can read a locked byte. SQLite keeps the page here for locks, and stores nothing in it."""

_locked_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


class LockingUnsupportedError(OSError):
    """The file system cannot lock files."""


def sync_folder(path: str) -> None:
    """Make the names in a folder durable, where the folder can be read and its file system can do that."""
    if sys.platform == "win32":  # It has no such call. NTFS logs changes to names, and keeps their order.
        return
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL):
            raise


def sync_stream(stream: BinaryIO | io.RawIOBase) -> None:
    """Make what was written to a flushed stream durable, if it is a regular file. A pipe or a buffer is left alone."""
    with suppress(io.UnsupportedOperation):
        if stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            _sync(stream.fileno())


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # Its `fsync` leaves the bytes in the drive's own cache.
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # Network mounts give these.
                raise


def start_writeback(stream: BinaryIO | io.RawIOBase) -> None:
    """Have the system begin to write a file to its disk, without waiting, so that a later sync has little left to do.

    This is only advice. Only Linux takes it, and reports a failed write at the next sync.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def open_locked(path: str) -> io.FileIO | None:
    """Open or create the file at `path` and lock it until it is closed. Return None if someone else has the lock.

    The file can be deleted while it is locked.
    """
    if sys.platform == "win32":
        from ckptool.storage import windows

        file = io.FileIO(windows.open_shared(path, writable=True), "r+")
    else:
        file = io.FileIO(path, "a+")
    try:
        is_locked = _try_to_lock(file, path)
    except BaseException:
        file.close()
        raise
    if not is_locked:
        file.close()
        return None
    _locked_files.add(file)
    return file


def _try_to_lock(file: io.FileIO, path: str) -> bool:
    try:
        _lock(file)
        # The lock's last holder may have removed the file since we opened it.
        return os.fstat(file.fileno()).st_ino == os.stat(path).st_ino
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        with suppress(OSError):
            if not os.fstat(file.fileno()).st_size:  # Opening has created it.
                os.unlink(path)
        raise LockingUnsupportedError(error.errno, error.strerror) from error


def _lock(file: io.FileIO) -> None:
    """Lock the file, or raise `BlockingIOError` if someone else has."""
    if sys.platform == "win32":
        import msvcrt

        file.seek(_WINDOWS_LOCK_OFFSET)
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError from error
        file.seek(0)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _close_locks_in_child() -> None:
    """A forked child shares its parent's locks, and would hold them after the parent's death."""
    for file in _locked_files:
        file.close()


call_in_forked_children(_close_locks_in_child)
