"""Runs the jobs on the selected tensor for the details pane, or on every tensor for the marks in the tree.

They read values, so all of this runs in the background.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from ckptool import notes
from ckptool.api import show
from ckptool.browse.background import Task
from ckptool.browse.open_checkpoints import OpenCheckpoints, Side
from ckptool.browse.tree_view import ERROR, Mark, mark_change, mark_values
from ckptool.browse.widgets import pack, wrap
from ckptool.errors import CkptoolError, UnsupportedError
from ckptool.jobs.diff import DiffRow, diff
from ckptool.jobs.diff.row import WORDS_FOR_STATUS
from ckptool.jobs.ls import PieceRow, ls
from ckptool.jobs.scan import ScanRow, scan
from ckptool.jobs.show import Picture, has_ordered_values, make_difference_picture
from ckptool.reader.tensor import Tensor
from ckptool.render.diff import describe_change
from ckptool.render.ls import format_box
from ckptool.render.messages import describe_error, format_message
from ckptool.render.show import Canvas, iter_explanation_lines, iter_heat_map_lines, iter_histogram_lines
from ckptool.render.terminal import force_style
from ckptool.text import escape, format_count, format_number, format_percent, format_shape

_MAX_PIECES = 100
_MIN_HEAT_MAP_LINES = 4
_MAX_HEAT_MAP_LINES = 32
_LINES_BESIDE_THE_DRAWINGS = 11
"""The name, the statistics, the axes and the legend take about this many lines."""


@dataclass
class Inspection:
    """What the jobs have found of one tensor. Whatever does not apply, or could not be read, is left out."""

    pieces_of_side: dict[str, list[PieceRow]] = field(default_factory=dict)
    change: DiffRow | None = None
    statistics: Picture | ScanRow | None = None
    """The picture or, for values that cannot be drawn, the row of `scan`."""
    statistics_of: str = ""
    """`A`, `B` or `B - A` in a comparison."""
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    mark: Mark | None = None


class AllMarks(NamedTuple):
    """The mark of each tensor, and one line that sums them up."""

    mark_of_name: dict[str, Mark | None]
    summary: str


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


def make_canvas(width: int, height: int, *, has_colour: bool) -> Canvas:
    """Return the canvas with which all the details of a tensor fit a pane of this size."""
    histogram_lines = 2 if height < 30 else 5
    heat_map_lines = height - histogram_lines - _LINES_BESIDE_THE_DRAWINGS
    if height >= 30:
        heat_map_lines -= 4  # A tall pane also has room for the pieces.
    return Canvas(
        width, max(_MIN_HEAT_MAP_LINES, min(_MAX_HEAT_MAP_LINES, heat_map_lines)), histogram_lines, has_colour
    )


def iter_inspection_lines(inspection: Inspection, canvas: Canvas) -> Iterator[str]:
    """Yield the lines, with what matters most first."""
    width = canvas.width
    if inspection.error:
        yield from wrap(f"error: {inspection.error}", width, "error")
    for warning in inspection.warnings:
        yield from wrap(f"warning: {warning}", width, "warning")
    if inspection.change:
        yield from wrap(_describe_change(inspection.change), width, mark_change(inspection.change).style)
    statistics = inspection.statistics
    if statistics is not None:
        title = [f"{inspection.statistics_of}:"] if inspection.statistics_of else []
        yield from pack(title + _list_figures(statistics), width)
    if isinstance(statistics, Picture) and prod(statistics.shape) > 1:
        yield from iter_heat_map_lines(statistics, canvas)
        yield from iter_histogram_lines(statistics, canvas)
        yield from iter_explanation_lines(statistics, canvas)
    for side, pieces in inspection.pieces_of_side.items():
        yield from _iter_piece_lines(side, pieces, width)


def _describe_change(row: DiffRow) -> str:
    if row.status != "changed" or not isinstance(row.changed, int) or not isinstance(row.count, int):
        return WORDS_FOR_STATUS[row.status]
    text = f"{row.changed:,} changed ({format_percent(row.changed, row.count)})"
    if isinstance(row.max_abs, float):
        text += f", {describe_change(row)}, max abs {format_number(row.max_abs)} at {format_shape(row.where)}"
    return text


def _list_figures(statistics: Picture | ScanRow) -> list[str]:
    count = prod(statistics.shape or ())
    if count == 1 and statistics.min is not None:
        return [f"value {statistics.min if isinstance(statistics.min, int) else format_number(statistics.min)}"]
    values = {"min": statistics.min, "max": statistics.max, "mean": statistics.mean, "std": statistics.std}
    if isinstance(statistics, ScanRow):
        values |= {"L2": statistics.l2, "abs max": statistics.abs_max}
    figures = [f"{label} {format_number(value)}" for label, value in values.items() if value is not None]
    for label, part in (("zeros", statistics.zeros), ("NaN", statistics.nan), ("inf", statistics.inf)):
        if part:
            figures.append(f"{label} {part:,} ({format_percent(part, count)})")
    return figures or [format_count(count, "value")]


def _iter_piece_lines(side: str, pieces: list[PieceRow], width: int) -> Iterator[str]:
    if not pieces:
        return
    yield ""
    yield force_style(format_count(len(pieces), "piece") + (f" in {side}" if side else ""), "bold")
    for piece in pieces[:_MAX_PIECES]:
        yield from pack([format_box(piece, separator=", "), escape(piece.file)], width)
    if len(pieces) > _MAX_PIECES:
        yield from wrap(f"and {len(pieces) - _MAX_PIECES:,} more, which `ls --pieces` lists", width, "dim")


def compare_all(checkpoints: OpenCheckpoints, task: Task) -> AllMarks:
    """Run `diff` on the two checkpoints."""
    a, b = (side.checkpoint for side in checkpoints.sides)
    rows = diff(a, b, run=checkpoints.make_run(task.report_progress))
    mark_of_name: dict[str, Mark | None] = {}
    for row in rows:
        if row.name is not None and row.status != "setting":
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
