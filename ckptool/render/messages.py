"""Prints notes, warnings and errors to stderr, and ends a command's output with its verdict.

The library writes an option as Python would take it, in backticks: `exclude=`, `force=True` or `format="json"`. That is
plain text, so it survives a log record, a saved state and the way back from a cluster. Here it becomes a flag.
"""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from ckptool.errors import CkptoolError, group_errors, redact
from ckptool.patterns import compile_lazily
from ckptool.render.terminal import STDERR, STDOUT, Form, apply_style, is_terminal, write_lines

if TYPE_CHECKING:
    from ckptool.jobs.report import Report, Verdict

# The first alternative matches a quoted name, so that text from a checkpoint is passed over.
_QUOTED_NAME_OR_KEYWORD = compile_lazily(r'"[^"]*"|`(?P<keyword>[a-z_]+)=(?P<value>[^`]*)`')
_IRREGULAR_FLAGS = {"index": "--slice"}
_MAX_PRINTED_ERRORS = 10

_printed_notes: set[str] = set()


def replace_keywords_with_flags(message: str) -> str:
    """Return `message` as the command line shows it, with `--exclude`, `--force` and `--format json`."""
    return _QUOTED_NAME_OR_KEYWORD.sub(_format_flag, message)


def _format_flag(match: re.Match[str]) -> str:
    keyword = match["keyword"]
    if keyword is None:
        return match[0]
    flag = _IRREGULAR_FLAGS.get(keyword, "--" + keyword.replace("_", "-"))
    value = match["value"].strip('"')
    if value == "False":
        return f"--no-{flag.removeprefix('--')}"
    return flag if value in ("", "True") else f"{flag} {value}"


def format_message(message: str) -> str:
    """Return a message of the library as one harmless line, with flags for keywords and without the secrets of URLs."""
    # This is imported late, so that `--help` and `--version` do without it.
    from ckptool.text import escape

    return escape(redact(replace_keywords_with_flags(message)))


def is_expected(error: BaseException) -> bool:
    """Return whether an error comes from the input or the system, and not from a bug of ours."""
    return isinstance(error, CkptoolError | OSError)


def describe_error(error: BaseException) -> str:
    """Return an error as one harmless line."""
    return format_message(str(error) if is_expected(error) else f"unexpected {type(error).__name__}: {error}")


def _fit_to_stream(text: str, descriptor: int) -> list[str]:
    """Return text broken between words for a terminal, and on one line for a pipe."""
    if not is_terminal(descriptor):
        return [text]
    from ckptool.render.wrapping import wrap_text

    return wrap_text(text)


def print_message(kind: Literal["note", "warning", "error"], message: str) -> None:
    """Print a message after its kind, with control characters escaped and secrets in URLs hidden.

    Where the message names a keyword argument of the library, the flag is printed in its place. A terminal gets it
    broken between words, and a pipe on one line.
    """
    label = f"{kind}:"
    text = "\n".join(_fit_to_stream(f"{label} {format_message(message)}", STDERR))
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


def print_errors_and_notes(report: Report[Any], form: Form) -> None:
    """Print what a report has to say between its rows and its verdict.

    A table shows what the row notes say, and so do JSON and CSV. Only a warning is worth repeating beside those two.
    """
    print_errors(report.errors)
    row_notes = {note.text for note in report.row_notes}
    for text in drop_printed(report.notes):
        if text not in row_notes:
            print_message("note", text)
    for note in report.row_notes:
        if form == "pipe" or (note.is_warning and form != "table"):
            print_message("warning" if note.is_warning else "note", note.text)


def print_verdict(verdict: Verdict, *, after_table: bool) -> None:
    """Print a verdict under the table on a terminal, and otherwise to stderr, out of the way of a program."""
    descriptor = STDOUT if after_table else STDERR
    lines = _fit_to_stream(format_message(verdict.text), descriptor)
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
