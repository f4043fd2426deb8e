"""Translates the errors of the operating system and of parsers into ours."""

import errno
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptool.errors import CkptoolError, CorruptError, StorageError, UnsupportedError

_ABSENT_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
"""The codes which say that no file has the name."""
_BAD_OFFSET_ERRNOS = (errno.EINVAL, errno.EOVERFLOW, errno.EFBIG, errno.EISDIR, errno.EFAULT)
_PARSER_ERRORS = (ValueError, LookupError, ArithmeticError, EOFError, RecursionError, struct.error)

_WINDOWS_ABSENT_CODES = (21, 123, 1921)
"""The codes for a drive without a disk, a name that no file can have (with a `*`, say), and a link that loops."""
_WINDOWS_IN_USE_CODES = (32, 33)
"""The codes for a file that another program has to itself, or has locked a part of."""
_IN_USE_PAUSES_SECONDS = (0.01, 0.05, 0.2, 0.5, 1.0, 1.0)


def means_absent(error: OSError) -> bool:
    """Return whether a call failed because no file has the name."""
    return error.errno in _ABSENT_ERRNOS or getattr(error, "winerror", None) in _WINDOWS_ABSENT_CODES


def retry_while_in_use(change: Callable[..., None], *paths: str) -> None:
    """Call `change`, which renames or deletes, on `paths`.

    Windows refuses that while another program has a file open, as a virus scanner has any new file for a moment.
    """
    if sys.platform == "win32":
        for pause_seconds in _IN_USE_PAUSES_SECONDS:
            try:
                return change(*paths)
            except PermissionError:
                time.sleep(pause_seconds)
    return change(*paths)


def translate_os_error(error: OSError, path: str, action: str = "read") -> CkptoolError:
    """Return our error for a failed system call.

    A refusal to read will come again, so it is unsupported input. Any other failure may pass, so it is a
    `StorageError`, which stops a job that can resume.
    """
    reason = error.strerror if error.strerror else str(error)
    cause = f"cannot {action} it: {reason}"
    if sys.platform == "win32" and isinstance(error, PermissionError):
        hint = "Another program may have it open."
        if action == "write" or getattr(error, "winerror", None) in _WINDOWS_IN_USE_CODES:
            return StorageError(cause, path=path, hint=hint)
    if isinstance(error, PermissionError) and action != "write":
        return UnsupportedError(cause, path=path)
    return StorageError(cause, path=path)


def is_system_failure(code: int | None) -> bool:
    """Return whether an errno that another library met says nothing about the file's content.

    The other codes can come from bad offsets or names inside a damaged file.
    """
    return code not in (None, 0, *_BAD_OFFSET_ERRNOS, *_ABSENT_ERRNOS)


@contextmanager
def translate_parser_errors(path: str, what: str, *others: type[Exception]) -> Iterator[None]:
    """Turn whatever a parser raises over bad bytes into a `CorruptError`."""
    caught: tuple[type[Exception], ...] = (*_PARSER_ERRORS, *others)
    try:
        yield
    except CkptoolError:
        raise
    except caught as error:
        if isinstance(error, OSError) and error.errno and is_system_failure(error.errno):
            raise translate_os_error(OSError(error.errno, os.strerror(error.errno)), path) from error
        raise CorruptError(f"damaged {what} ({error})", path=path) from error
