"""Scan or compare every tensor, to mark them all in the tree. This runs in the background."""

from typing import NamedTuple

from ckptool.browse.background import Task
from ckptool.browse.marks import ERROR, Mark, mark_change, mark_values
from ckptool.browse.open_checkpoints import OpenCheckpoints
from ckptool.jobs.diff import diff
from ckptool.jobs.scan import scan
from ckptool.render.messages import describe_error, format_message


class AllMarks(NamedTuple):
    """The mark of each tensor, and one line that sums them up."""

    mark_of_name: dict[str, Mark | None]
    summary: str


def compare_all(checkpoints: OpenCheckpoints, task: Task) -> AllMarks:
    """Run `diff` on the two checkpoints."""
    a, b = (side.checkpoint for side in checkpoints.sides)
    rows = diff(a, b, run=checkpoints.make_run(task.report_progress))
    mark_of_name: dict[str, Mark | None] = {}
    for row in rows:
        if row.name is not None:
            mark_of_name[row.name] = mark_change(row)
    return AllMarks(mark_of_name, rows.verdict)


def scan_all(checkpoints: OpenCheckpoints, task: Task) -> AllMarks:
    """Run `scan` on the one checkpoint."""
    rows = scan(checkpoints.sides[0].checkpoint, run=checkpoints.make_run(task.report_progress))
    mark_of_name = {}
    for row in rows:
        if row.name is not None:
            mark_of_name[row.name] = ERROR if row.error else mark_values(row)
    unmarked_errors = [describe_error(error) for error in rows.errors if error.tensor is None]
    return AllMarks(mark_of_name, "; ".join([format_message(rows.verdict), *unmarked_errors]))
