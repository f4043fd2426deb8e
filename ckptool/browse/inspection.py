"""Ask the jobs about the selected tensor. This reads its values, so it runs in the background."""

from __future__ import annotations

from dataclasses import dataclass, field

from ckptool import notes
from ckptool.api import show
from ckptool.browse.background import Task
from ckptool.browse.marks import ERROR, Mark, mark_change, mark_values
from ckptool.browse.open_checkpoints import OpenCheckpoints, Side
from ckptool.errors import CkptoolError, UnsupportedError
from ckptool.jobs.diff import DiffRow, diff
from ckptool.jobs.ls import PieceRow, ls
from ckptool.jobs.scan import ScanRow, scan
from ckptool.jobs.show import Picture, has_ordered_values, make_difference_picture
from ckptool.reader.tensor import Tensor
from ckptool.render.messages import describe_error, format_message


@dataclass
class Inspection:
    """What the jobs have found of one tensor. Whatever does not apply, or could not be read, is left out."""

    pieces_of_side: dict[str, list[PieceRow]] = field(default_factory=dict)
    change: DiffRow | None = None
    statistics: Picture | ScanRow | None = None
    """Values that cannot be drawn have only the row of `scan`."""
    statistics_of: str = ""
    """In a comparison this is `A`, `B` or `B - A`."""
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    mark: Mark | None = None


def inspect_tensor(checkpoints: OpenCheckpoints, name: str, max_cells: tuple[int, int], task: Task) -> Inspection:
    """Return the statistics and the picture of a tensor, or in a comparison those of its change."""
    inspection = Inspection()
    with notes.collect() as messages:
        try:
            _run_jobs(inspection, checkpoints, name, max_cells, task)
        except CkptoolError as error:
            inspection.error = describe_error(error)
            if not isinstance(error, UnsupportedError):
                inspection.mark = ERROR
    # The header already warns of what concerns the whole checkpoint.
    warnings = [each for each in messages if each.is_warning and each not in checkpoints.messages]
    inspection.warnings = [format_message(warning.text) for warning in warnings]
    return inspection


def _run_jobs(
    inspection: Inspection, checkpoints: OpenCheckpoints, name: str, max_cells: tuple[int, int], task: Task
) -> None:
    found: list[tuple[Side, Tensor]] = []
    for side, tensor in checkpoints.look_up(name):
        if isinstance(tensor, CkptoolError):
            raise tensor
        found.append((side, tensor))
        inspection.pieces_of_side[side.label] = ls(side.checkpoint, tensor.name, pieces=True)[0].pieces or []

    if checkpoints.is_comparison:
        checkpoint_a, checkpoint_b = (side.checkpoint for side in checkpoints.sides)
        report = diff(checkpoint_a, checkpoint_b, name, run=checkpoints.make_run(task.report_progress))
        inspection.mark = mark_change(report[0])
        if report.errors:
            raise report.errors[0]
        inspection.change = report[0]

    run = checkpoints.make_run(task.report_progress)
    bins = max_cells[1]
    can_draw = all(has_ordered_values(tensor) and tensor.size for _, tensor in found)
    if inspection.change and inspection.change.status == "changed" and can_draw:
        (_, a), (_, b) = found
        inspection.statistics = make_difference_picture(a, b, max_cells=max_cells, bins=bins, run=run)
        inspection.statistics_of = "B - A"
        return

    side, tensor = found[-1]
    tensor.require_values(tensor.select())
    inspection.statistics_of = side.label
    if can_draw:
        inspection.statistics = show(side.checkpoint, tensor.name, max_cells=max_cells, bins=bins, run=run)
    else:
        rows = scan(side.checkpoint, tensor.name, run=run)
        if rows.errors:
            raise rows.errors[0]
        inspection.statistics = rows[0]
    if not checkpoints.is_comparison:
        inspection.mark = mark_values(inspection.statistics)
