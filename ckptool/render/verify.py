"""Prints the output of `ckptool verify`."""

from collections.abc import Iterator
from itertools import groupby

from ckptool.errors import CkptoolError, group_errors
from ckptool.jobs.report import Report
from ckptool.jobs.verify.job import VerifyRow, count_statuses
from ckptool.patterns import compile_lazily
from ckptool.render.columns import Column, format_names, write_rows
from ckptool.render.messages import describe_error, print_errors_and_notes, print_verdict
from ckptool.render.tables import iter_paragraph_lines
from ckptool.render.terminal import Form, Style, apply_style, write_lines
from ckptool.render.wrapping import get_screen_width, measure_text, wrap_text
from ckptool.text import escape

_COLUMNS = [Column(key, pipe=format_names) for key in ("checkpoint", "name", "status")]
_STATUS_WIDTH = 8
_BEFORE_COMMAND = compile_lazily(r"(?<= Run:) (?=ckptool )")
"""A command gets a line of its own, unbroken, so that it can be pasted."""
_MAX_COUNTED_CHECKPOINTS = 12
"""Of more, as in a long run, the counts would bury the faults."""
_MANIFEST_ADVICE = "To check every value, --save a manifest of a copy that you trust, and verify --against it."


def print_report(rows: Report[VerifyRow], form: Form, *, has_manifest: bool) -> None:
    """Print the faults and the verdict on a terminal. Otherwise those go to stderr, and the rows to stdout."""
    if form == "table":
        write_lines(_iter_terminal_lines(rows))
        statuses = {row.status for row in rows}
        if not has_manifest and "unchecked" in statuses and "misfit" not in statuses:
            write_lines(iter_paragraph_lines(_MANIFEST_ADVICE, "dim"))
    else:
        write_rows(rows, VerifyRow, _COLUMNS, form)
        print_errors_and_notes(rows, form)
    print_verdict(rows.outcome, after_table=form == "table")


def _iter_terminal_lines(rows: Report[VerifyRow]) -> Iterator[str]:
    """Yield the faults of each checkpoint, and its counts if there are a few."""
    has_counts = 1 < len({row.checkpoint for row in rows}) <= _MAX_COUNTED_CHECKPOINTS
    remaining_errors = iter(rows.errors)
    for checkpoint, group in groupby(rows, key=lambda row: row.checkpoint):
        checkpoint_rows = list(group)
        errors_of_status: dict[str, list[CkptoolError]] = {}
        for row in checkpoint_rows:
            if row.error:
                errors_of_status.setdefault(row.status, []).append(next(remaining_errors))
        for status, errors in errors_of_status.items():
            for error in group_errors(errors):
                yield from _iter_fault_lines(status, error)
        if has_counts and any(row.name is not None for row in checkpoint_rows):
            yield from _iter_summary_lines(escape(checkpoint), checkpoint_rows)


def _iter_summary_lines(checkpoint: str, rows: list[VerifyRow]) -> Iterator[str]:
    """Yield a checkpoint's summary after its name, or under it if one line cannot hold both."""
    summary = count_statuses(rows)
    style = _choose_summary_style(rows)
    if measure_text(f"{checkpoint}: {summary}") <= get_screen_width():
        yield f"{checkpoint}: {apply_style(summary, style)}"
    else:
        yield from iter_paragraph_lines(f"{checkpoint}:")
        yield from iter_paragraph_lines(summary, style, indent="  ")


def _iter_fault_lines(status: str, error: CkptoolError) -> Iterator[str]:
    label = status.ljust(_STATUS_WIDTH)
    text, *command = _BEFORE_COMMAND.split(describe_error(error), maxsplit=1)
    first_line, *other_lines = wrap_text(f"{label} {text}")
    yield apply_style(status, "error") + first_line.removeprefix(status)
    yield from other_lines
    yield from (apply_style(f"  {line}", "accent") for line in command)


def _choose_summary_style(rows: list[VerifyRow]) -> Style:
    if any(row.error for row in rows):
        return "error"
    return "good" if all(row.status == "ok" for row in rows) else "warning"
