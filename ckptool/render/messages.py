"""Print notes, warnings and errors to stderr, and end a command's output with its verdict."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from ckptool.error_groups import group_errors
from ckptool.errors import CkptoolError, redact
from ckptool.render.flags import replace_keywords_with_flags
from ckptool.render.terminal import STDERR, STDOUT, apply_style, is_terminal, write_lines
from ckptool.render.wrapping import wrap_text

if TYPE_CHECKING:
    from ckptool.jobs.report import Report, Verdict

_MAX_PRINTED_ERRORS = 10

_printed_notes: set[str] = set()


def format_message(message: str) -> str:
    """Return a message of the library as one harmless line, with flags for keywords and without the secrets of URLs."""
    # This is imported late, so that `--help` and `--version` do without it.
    from ckptool.text import escape

    return escape(redact(replace_keywords_with_flags(message)))


def describe_error(error: BaseException) -> str:
    """Return an error as one harmless line."""
    is_expected = isinstance(error, CkptoolError | OSError)
    return format_message(str(error) if is_expected else f"unexpected {type(error).__name__}: {error}")


def print_message(kind: Literal["note", "warning", "error"], message: str) -> None:
    """Print a message after its kind, with control characters escaped and secrets in URLs hidden.

    Where the message names a keyword argument of the library, the flag is printed in its place. A terminal gets it
    broken between words, and a pipe on one line.
    """
    label = f"{kind}:"
    text = f"{label} {format_message(message)}"
    if is_terminal(STDERR):
        text = "\n".join(wrap_text(text))
    print(apply_style(label, kind, STDERR) + text.removeprefix(label), file=sys.stderr, flush=True)


def print_errors(errors: Iterable[CkptoolError]) -> None:
    """Print the first few errors, with one for all the tensors that share a fault, and then how many more there are."""
    messages = [str(error) for error in group_errors(errors)]
    for message in messages[:_MAX_PRINTED_ERRORS]:
        print_message("error", message)
    if len(messages) > _MAX_PRINTED_ERRORS:
        print_message("error", f"and {len(messages) - _MAX_PRINTED_ERRORS} more")


def drop_printed(notes: Iterable[str]) -> list[str]:
    """Return those of a result's notes that were not printed while its job ran."""
    return [note for note in notes if note not in _printed_notes]


def print_errors_and_notes(report: Report[Any]) -> None:
    """Print what a report has to say between its rows and its verdict."""
    print_errors(report.errors)
    for note in drop_printed(report.notes):
        print_message("note", note)


def print_verdict(verdict: Verdict, *, after_table: bool) -> None:
    """Print a verdict under the table on a terminal, and otherwise to stderr, out of the way of a program."""
    descriptor = STDOUT if after_table else STDERR
    text = format_message(verdict.text)
    lines = wrap_text(text) if is_terminal(descriptor) else [text]
    lines = [apply_style(line, "good" if verdict.is_clean else "error", descriptor) for line in lines]
    if after_table:
        write_lines(lines)
    else:
        print(*lines, sep="\n", file=sys.stderr, flush=True)


class _LogHandler(logging.Handler):
    """Prints each distinct log message once, as a note or a warning."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message not in _printed_notes:
            _printed_notes.add(message)
            print_message("warning" if record.levelno >= logging.WARNING else "note", message)


def install_log_handler() -> None:
    """Print from now on the notes and warnings that the library gives to `logging`."""
    logger = logging.getLogger("ckptool")
    logger.setLevel(logging.INFO)
    logger.addHandler(_LogHandler())
