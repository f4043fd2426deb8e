"""Makes stdout and stderr behave alike on every system: UTF-8, bare line feeds, and one error for a closed pipe."""

import errno
import io
import os
import stat
import sys
import time
from functools import cache
from typing import Any, BinaryIO

_POLL_SECONDS = 0.01
_STDERR = 2


def use_utf8() -> None:
    """Have what is printed come out as UTF-8 with bare line feeds. Windows would give a pipe its code page and CRLF."""
    if sys.platform == "win32":
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")


class _TerminalThatMayGo(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return len(data)


def outlive_terminal() -> None:
    """Have stderr drop what is written once its terminal has hung up, so that no message or bar can fail a job."""
    if sys.platform != "win32" and os.isatty(_STDERR):
        terminal = io.BufferedWriter(_TerminalThatMayGo(_STDERR, "w", closefd=False))
        stream = io.TextIOWrapper(terminal, sys.stderr.encoding, "backslashreplace", line_buffering=True)
        sys.stderr = sys.__stderr__ = stream  # type: ignore[misc]  # Textual draws on `__stderr__`.


def is_terminal(descriptor: int) -> bool:
    """Return whether a stream is a terminal. On Windows `isatty` says so of `NUL` too."""
    if sys.platform == "win32":
        from ckptool.storage import windows

        return os.isatty(descriptor) and windows.read_console_mode(descriptor) is not None
    return os.isatty(descriptor)


@cache
def enable_escape_sequences(descriptor: int) -> bool:
    """Have a terminal obey the sequences that colour text, and return whether it does."""
    if sys.platform == "win32":
        from ckptool.storage import windows

        return windows.enable_escape_sequences(descriptor)
    return True


def write_unbuffered(descriptor: int, data: memoryview) -> int:
    """Write the start of `data`, and return how many bytes that was. A terminal takes them for UTF-8."""
    if sys.platform == "win32":
        # For a console, `open` gives a stream that converts to UTF-16. `os.write` would go through its code page.
        with open(descriptor, "wb", buffering=0, closefd=False) as stream:
            try:
                return stream.write(data)
            except OSError as error:
                raise_if_pipe_is_closed(error, stream)
                raise
    return os.write(descriptor, data)


def raise_if_pipe_is_closed(error: OSError, stream: io.RawIOBase | BinaryIO) -> None:
    """Raise `BrokenPipeError` if a write to `stream` failed because its reader has gone. Windows reports EINVAL."""
    if isinstance(error, BrokenPipeError):
        raise error
    if sys.platform == "win32" and error.errno == errno.EINVAL and _is_pipe(stream):
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from error


def _is_pipe(stream: io.RawIOBase | BinaryIO) -> bool:
    try:
        return stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode)
    except (OSError, ValueError):  # The stream has no descriptor, or is closed.
        return False


def wait_for_room(stream: io.RawIOBase | BinaryIO) -> None:
    """Wait until a full pipe that does not block may take bytes again."""
    if sys.platform == "win32":  # Its `select` takes only sockets.
        time.sleep(_POLL_SECONDS)
    else:
        import select

        select.select([], [stream], [])
