"""Write what the jobs have found of a tensor as the lines of the details pane."""

from collections.abc import Iterator
from math import prod

from ckptool.browse.inspection import Inspection
from ckptool.browse.lines import pack, wrap
from ckptool.browse.marks import mark_change
from ckptool.figures import format_count, format_number, format_percent, format_shape
from ckptool.jobs.diff import DiffRow
from ckptool.jobs.diff.verdict import WORDS_FOR_STATUS
from ckptool.jobs.ls import PieceRow
from ckptool.jobs.scan import ScanRow
from ckptool.jobs.show import Picture
from ckptool.render.canvas import Canvas
from ckptool.render.diff_figures import describe_change
from ckptool.render.heat_map import iter_explanation_lines, iter_heat_map_lines
from ckptool.render.histogram import iter_histogram_lines
from ckptool.render.ls import format_box
from ckptool.render.terminal import force_style
from ckptool.text import escape

_MAX_PIECES = 100
_MIN_HEAT_MAP_LINES = 4
_MAX_HEAT_MAP_LINES = 32
_LINES_BESIDE_THE_DRAWINGS = 11
"""The name, the statistics, the axes and the legend take about this many lines."""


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
