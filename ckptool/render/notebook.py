"""Render the results of jobs for a notebook: a report and a description as tables, and a picture as a PNG."""

from importlib.util import find_spec
from typing import Any

from ckptool.errors import missing_extra_error
from ckptool.figures import format_count, format_number, format_shape, format_sparkline
from ckptool.jobs.info import Info
from ckptool.jobs.report import Report, list_keys, to_records
from ckptool.jobs.show import Picture
from ckptool.render.html import Cell, format_paragraph, format_table, join_blocks
from ckptool.render.info.notebook import render_info
from ckptool.text import selection_label, to_json

_MAX_ROWS = 60
_ROWS_AT_EACH_END = 15
"""A report of more than `_MAX_ROWS` rows shows this many of its first, and of its last."""
_MAX_NESTED_CHARACTERS = 80
"""A list or an object in a cell is cut to this length."""


def render_html(result: Any) -> str | None:
    """Return the result of a job as HTML, or None for a picture that `render_png` can draw."""
    if isinstance(result, Report):
        return _render_report(result)
    if isinstance(result, Info):
        return render_info(result)
    return None if find_spec("matplotlib") else _render_picture_as_figures(result)


def render_png(result: Any) -> bytes | None:
    """Return a picture as a PNG, or None for any other result and when matplotlib is not installed."""
    if not isinstance(result, Picture) or not find_spec("matplotlib"):
        return None
    from ckptool.render.png import draw_png

    return draw_png(result)


def _render_report(report: Report[Any]) -> str:
    summary = format_count(len(report), "row")
    if report.errors:
        summary += f", of which {len(report.errors):,} failed"
    ending = [format_paragraph(text) for text in (*report.notes, report.verdict) if text]
    if not report:
        return join_blocks([format_paragraph(summary), *ending])
    is_abridged = len(report) > _MAX_ROWS
    shown = [*report[:_ROWS_AT_EACH_END], *report[-_ROWS_AT_EACH_END:]] if is_abridged else report
    records = to_records(shown)
    keys = [key for key in list_keys(shown, records) if any(record.get(key) is not None for record in records)]
    rows = [[_make_cell(key, record.get(key)) for key in keys] for record in records]
    header = [Cell(key, any(row[column].align_right for row in rows)) for column, key in enumerate(keys)]
    if is_abridged:
        rows.insert(_ROWS_AT_EACH_END, [Cell("…", title.align_right) for title in header])
        summary += f". These are the first and last {_ROWS_AT_EACH_END}; to_pandas() has them all."
    return join_blocks([format_table(rows, header), format_paragraph(summary), *ending])


def _make_cell(key: str, value: Any) -> Cell:
    if value is None:
        return Cell("")
    if isinstance(value, str | bool):
        return Cell(str(value))
    if isinstance(value, int):
        return Cell(f"{value:,}", align_right=True)
    if isinstance(value, float) and key == "cosine":  # Nearly all of them would round to 1.
        return Cell(f"{value:.6f}", align_right=True)
    if isinstance(value, float):
        return Cell(format_number(value), align_right=True)
    if isinstance(value, tuple):
        return Cell(format_shape(value))
    if key == "histogram":
        return Cell(format_sparkline(value["counts"]).replace(" ", "\N{NO-BREAK SPACE}"))
    text = to_json(value).decode()
    return Cell(text if len(text) <= _MAX_NESTED_CHARACTERS else text[: _MAX_NESTED_CHARACTERS - 1] + "…")


def _render_picture_as_figures(picture: Picture) -> str:
    """Return a picture's statistics, and say what to install to see the picture itself."""
    title = f"{selection_label(picture.name, picture.index)}  {picture.dtype} {format_shape(picture.shape)}"
    keys = ["min", "max", "mean", "std", "nan", "inf"]
    cells = [_make_cell(key, getattr(picture, key)) for key in keys]
    table = format_table([cells], header=[Cell(key, align_right=True) for key in keys])
    advice = str(missing_extra_error("Drawing the picture", "matplotlib", "plot"))
    return join_blocks([format_paragraph(title), table, format_paragraph(advice)])
