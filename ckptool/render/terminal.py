"""Writes data to stdout, and colours text where it goes to a terminal."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Literal, TypeAlias, TypeVar

from ckptool.errors import StorageError
from ckptool.storage import standard_streams

T = TypeVar("T")

STDIN = 0
STDOUT = 1
STDERR = 2
_LINES_PER_WRITE = 4096

Form: TypeAlias = Literal["table", "pipe", "json", "csv"]
"""How a command prints its result. A table is for a terminal."""
Style: TypeAlias = Literal["bold", "dim", "error", "warning", "note", "good", "accent", "selected"]

# The escape sequences are spelt out here, since importing rich would slow down the start of every command.
_BOLD = "\x1b[1m"
_DIM = "\x1b[2m"
_REVERSE = "\x1b[7m"
_RED = "\x1b[31m"
_GREEN = "\x1b[32m"
_YELLOW = "\x1b[33m"
_CYAN = "\x1b[36m"
_RESET = "\x1b[0m"
_SEQUENCE_OF_STYLE: dict[Style, str] = {
    "bold": _BOLD,
    "dim": _DIM,
    "error": _RED + _BOLD,
    "warning": _YELLOW,
    "note": _DIM,
    "good": _GREEN,
    "accent": _CYAN,
    "selected": _REVERSE,
}


def is_terminal(descriptor: int = STDOUT) -> bool:
    """Return whether a stream goes to a terminal, and not to a pipe or a file."""
    return standard_streams.is_terminal(descriptor)


def has_colour(descriptor: int = STDOUT) -> bool:
    """Return whether a stream goes to a terminal that can show colour, and the user has not turned colour off."""
    if not is_terminal(descriptor) or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return standard_streams.enable_escape_sequences(descriptor)


def apply_style(text: str, style: Style | None, descriptor: int = STDOUT) -> str:
    """Return `text` in a style, or unchanged if the stream that it is meant for has no colour."""
    return force_style(text, style) if style and has_colour(descriptor) else text


def force_style(text: str, style: Style | None) -> str:
    """Return `text` in a style, wherever it is going."""
    return _SEQUENCE_OF_STYLE[style] + text + _RESET if style and text else text


def apply_colours(text: str, *, foreground: int, background: int | None = None, bold: bool = False) -> str:
    """Return `text` in colours of the 256-colour palette. The caller must have checked `has_colour`."""
    sequence = f"\x1b[38;5;{foreground}m"
    if background is not None:
        sequence += f"\x1b[48;5;{background}m"
    if bold:
        sequence += _BOLD
    return sequence + text + _RESET


def write_bytes(data: bytes) -> None:
    """Write to stdout without a buffer, so that a failure shows before the job's saved state is removed."""
    remaining = memoryview(data)
    try:
        while remaining:
            written_bytes = standard_streams.write_unbuffered(STDOUT, remaining)
            remaining = remaining[written_bytes:]
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write the output: {error.strerror}") from error


def write_lines(lines: Iterable[str]) -> None:
    """Write lines to stdout, as UTF-8 whatever the locale."""
    for batch in iter_batches(lines):
        write_bytes(("\n".join(batch) + "\n").encode())


def iter_batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Yield the rows or lines in lists of as many as are written at once."""
    remaining = iter(items)
    while batch := list(islice(remaining, _LINES_PER_WRITE)):
        yield batch
