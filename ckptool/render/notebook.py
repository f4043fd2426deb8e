"""Renders the results of jobs for a notebook: a report and a description as HTML tables, and a picture as a PNG.

Every cell is escaped here, so text from a checkpoint stays text.
"""

from __future__ import annotations

import html
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from ckptool.errors import missing_extra_error
from ckptool.jobs.info import Info, Totals
from ckptool.jobs.report import Report, list_keys, to_records
from ckptool.jobs.show import Picture
from ckptool.render.info import (
    Fact,
    abridge_metadata_value,
    count_unshown_keys,
    describe_globals,
    format_totals,
    list_facts,
    select_metadata,
)
from ckptool.text import escape, format_count, format_number, format_shape, format_sparkline, selection_label, to_json

# Without these classes, Jupyter would typeset whatever stands between two dollar signs as a formula.
_NO_FORMULAS = 'class="tex2jax_ignore mathjax_ignore"'

_MAX_METADATA_KEYS = 200
_MAX_VALUE_CHARACTERS = 120

_MAX_ROWS = 60
_ROWS_AT_EACH_END = 15
"""A report of more than `_MAX_ROWS` rows shows this many of its first, and of its last."""
_MAX_NESTED_CHARACTERS = 80
"""A list or an object in a cell is cut to this length."""


class _Cell(NamedTuple):
    """A cell of a table, in text that is not escaped yet."""

    text: str
    align_right: bool = False


def render_html(result: Any) -> str | None:
    """Return the result of a job as HTML, or None for a picture that `render_png` can draw."""
    if isinstance(result, Report):
        return _render_report(result)
    if isinstance(result, Info):
        return _render_info(result)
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
    ending = [_format_paragraph(text) for text in (*report.notes, report.verdict) if text]
    if not report:
        return _join_blocks([_format_paragraph(summary), *ending])
    is_abridged = len(report) > _MAX_ROWS
    shown = [*report[:_ROWS_AT_EACH_END], *report[-_ROWS_AT_EACH_END:]] if is_abridged else report
    records = to_records(shown)
    keys = [key for key in list_keys(shown, records) if any(record.get(key) is not None for record in records)]
    rows = [[_make_cell(key, record.get(key)) for key in keys] for record in records]
    header = [_Cell(key, any(row[column].align_right for row in rows)) for column, key in enumerate(keys)]
    if is_abridged:
        rows.insert(_ROWS_AT_EACH_END, [_Cell("…", title.align_right) for title in header])
        summary += f". These are the first and last {_ROWS_AT_EACH_END}; to_pandas() has them all."
    return _join_blocks([_format_table(rows, header), _format_paragraph(summary), *ending])


def _make_cell(key: str, value: Any) -> _Cell:
    if value is None:
        return _Cell("")
    if isinstance(value, str | bool):
        return _Cell(str(value))
    if isinstance(value, int):
        return _Cell(f"{value:,}", align_right=True)
    if isinstance(value, float) and key == "cosine":  # Nearly all of them would round to 1.
        return _Cell(f"{value:.6f}", align_right=True)
    if isinstance(value, float):
        return _Cell(format_number(value), align_right=True)
    if isinstance(value, tuple):
        return _Cell(format_shape(value))
    if key == "histogram":
        return _Cell(format_sparkline(value["counts"]).replace(" ", "\N{NO-BREAK SPACE}"))
    text = to_json(value).decode()
    return _Cell(text if len(text) <= _MAX_NESTED_CHARACTERS else text[: _MAX_NESTED_CHARACTERS - 1] + "…")


def _render_picture_as_figures(picture: Picture) -> str:
    """Return a picture's statistics, and say what to install to see the picture itself."""
    title = f"{selection_label(picture.name, picture.index)}  {picture.dtype} {format_shape(picture.shape)}"
    keys = ["min", "max", "mean", "std", "nan", "inf"]
    cells = [_make_cell(key, getattr(picture, key)) for key in keys]
    table = _format_table([cells], header=[_Cell(key, align_right=True) for key in keys])
    advice = str(missing_extra_error("Drawing the picture", "matplotlib", "plot"))
    return _join_blocks([_format_paragraph(title), table, _format_paragraph(advice)])


def _render_info(info: Info) -> str:
    """Return the description as HTML: the summary first, and the long details collapsed."""
    facts = [*list_facts(info), Fact("format", info.format), Fact("path", info.path)]
    blocks = [_format_table([[_Cell(fact.label), _Cell(fact.text)] for fact in facts])]
    if info.roles:
        blocks += [_format_totals("role", info.roles), _format_totals("dtype", info.dtypes)]
    if info.pickle:
        names = _format_table([[_Cell(name)] for name in info.pickle.globals])
        blocks.append(_format_collapsed(f"pickle: {describe_globals(info.pickle)}", names))
    if shown := select_metadata(info, _MAX_METADATA_KEYS):
        rows = []
        for key, value in shown.items():
            rows.append([_Cell(str(key)), _Cell(abridge_metadata_value(value, _MAX_VALUE_CHARACTERS))])
        content = _format_table(rows)
        if unshown_count := count_unshown_keys(info, shown):
            content += _format_paragraph(f".metadata has {format_count(unshown_count, 'more key')}.")
        blocks.append(_format_collapsed("metadata", content))
    return _join_blocks(blocks)


def _format_totals(title: str, groups: dict[str, Totals]) -> str:
    rows = [_align(format_totals(label, totals)) for label, totals in groups.items()]
    return _format_table(rows, header=_align([title, "tensors", "elements", "size"]))


def _align(texts: list[str]) -> list[_Cell]:
    """Return a label and the figures after it as cells."""
    return [_Cell(text, align_right=position > 0) for position, text in enumerate(texts)]


def _format_table(rows: Sequence[Sequence[_Cell]], header: Sequence[_Cell] = ()) -> str:
    """Return a table, with a header if one is given."""
    head = f"<thead>{_format_row(header, 'th')}</thead>" if header else ""
    body = "\n".join(_format_row(row, "td") for row in rows)
    return f"<table>{head}<tbody>\n{body}\n</tbody></table>"


def _format_paragraph(text: str) -> str:
    """Return text as a paragraph."""
    return f"<p>{_escape_for_html(text)}</p>"


def _format_collapsed(summary: str, content: str) -> str:
    """Return HTML that is hidden until the reader clicks on the text `summary`."""
    return f"<details><summary>{_escape_for_html(summary)}</summary>{content}</details>"


def _join_blocks(blocks: Sequence[str]) -> str:
    """Return tables and paragraphs as the output of one cell of a notebook."""
    return f"<div {_NO_FORMULAS}>\n" + "\n".join(blocks) + "\n</div>"


def _format_row(cells: Sequence[_Cell], tag: str) -> str:
    parts = []
    for cell in cells:
        alignment = "right" if cell.align_right else "left"
        parts.append(f'<{tag} style="text-align: {alignment}">{_escape_for_html(cell.text)}</{tag}>')
    return f"<tr>{''.join(parts)}</tr>"


def _escape_for_html(text: str) -> str:
    return html.escape(escape(text))
