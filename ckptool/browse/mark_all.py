"""Scan or compare every tensor, to mark them all in the tree. This runs in the background."""

from collections import Counter
from typing import NamedTuple

from ckptool.browse import marks
from ckptool.browse.background import Task
from ckptool.browse.open_checkpoints import OpenCheckpoints
from ckptool.figures import format_count
from ckptool.jobs.diff import diff
from ckptool.jobs.scan import scan
from ckptool.render.messages import describe_error

_WORDS_FOR_MARK = {marks.ERROR: "unreadable", marks.NAN: "with NaN", marks.INF: "with infinity", marks.ZERO: "all zero"}


class AllMarks(NamedTuple):
    """The mark of each tensor, and one line that sums them up."""

    mark_of_name: dict[str, marks.Mark | None]
    summary: str


def compare_all(checkpoints: OpenCheckpoints, task: Task) -> AllMarks:
    """Run `diff` on the two checkpoints."""
    a, b = (side.checkpoint for side in checkpoints.sides)
    rows = diff(a, b, run=checkpoints.make_run(task.report_progress))
    mark_of_name: dict[str, marks.Mark | None] = {}
    for row in rows:
        if row.name is not None:
            mark_of_name[row.name] = marks.mark_change(row)
    return AllMarks(mark_of_name, rows.verdict)


def scan_all(checkpoints: OpenCheckpoints, task: Task) -> AllMarks:
    """Run `scan` on the one checkpoint."""
    rows = scan(checkpoints.sides[0].checkpoint, run=checkpoints.make_run(task.report_progress))
    mark_of_name = {}
    for row in rows:
        if row.name is not None:
            mark_of_name[row.name] = marks.ERROR if row.error else marks.mark_values(row)
    counts = Counter(mark_of_name.values())
    findings = [f"{counts[mark]:,} {words}" for mark, words in _WORDS_FOR_MARK.items() if counts[mark]]
    if undecoded_count := sum(row.nan is None and not row.error for row in rows):
        findings.append(f"{undecoded_count:,} not decoded")
    findings += [describe_error(error) for error in rows.errors if error.tensor is None]
    summary = ", ".join(findings) or "no NaN, no infinity, none all zero"
    return AllMarks(mark_of_name, f"Scanned {format_count(len(mark_of_name), 'tensor')}: {summary}")
