"""Prints the output of `ckptool scan`, which on a terminal ends with what `--rows` found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from ckptool.jobs.report import Report, RowOrder
from ckptool.jobs.scan import ScanRow
from ckptool.jobs.scan.notable_rows import NotableRows, count_rows
from ckptool.jobs.scan.sentences import (
    choose_tensors,
    compute_typical_norm,
    format_range,
    iter_sentences,
    list_smallest_nonzero,
)
from ckptool.render.columns import NAME, Column, Row, format_fields, format_numbers, write_rows
from ckptool.render.messages import print_errors_and_notes, print_message, print_verdict
from ckptool.render.tables import iter_paragraph_lines, iter_report_table, iter_table_lines
from ckptool.render.terminal import Form, apply_style, write_lines
from ckptool.render.wrapping import wrap_text
from ckptool.text import (
    escape,
    format_count,
    format_number,
    format_percent,
    format_shape,
    format_sparkline,
    selection_label,
)

_LABEL_WIDTH = 14
_MAX_NAMED_IN_RANGE = 40

_DROP_PRIORITIES_BESIDE_ROWS = {"min": 3, "max": 3, "std": 3, "mean": 4, "zeros": 5}
"""With `--rows` the figures of the rows were asked for, so the usual ones make room first."""
_OVERVIEW_COLUMNS = [
    Column("checkpoint"),
    Column("max |float|", align_right=True),
    Column("NaN", align_right=True),
    Column("inf", align_right=True),
    Column("zero tensors", align_right=True, drop_priority=1),
]


class _CheckpointRows(NamedTuple):
    """The rows of one of the scanned checkpoints."""

    checkpoint: str
    rows: list[ScanRow]


def _format_zeros(row: ScanRow) -> str:
    return "-" if row.zeros is None else format_percent(row.zeros, row.count or 0)


def _get_bin_counts(row: ScanRow) -> tuple[int, ...] | None:
    return tuple(row.histogram.counts) if row.histogram else None


def _format_first_norm(ranked: list[tuple[int, float]] | None) -> str:
    return format_number(ranked[0][1] if ranked else None)


_COLUMNS = [
    Column("checkpoint", pipe=format_fields),
    NAME,
    Column("dtype", cell=lambda dtype: escape(dtype or ""), pipe=format_fields, drop_priority=2),
    Column("shape", cell=format_shape, pipe=format_fields),
    Column("count", pipe=format_numbers),
    Column("min", cell=format_number, pipe=format_numbers, align_right=True),
    Column("max", cell=format_number, pipe=format_numbers, align_right=True),
    Column("mean", cell=format_number, pipe=format_numbers, align_right=True, drop_priority=1),
    Column("std", cell=format_number, pipe=format_numbers, align_right=True, drop_priority=1),
    Column("zeros", _format_zeros, cell=str, align_right=True, drop_priority=4),
    Column("l2", cell=format_number, align_right=True, drop_priority=5),
    *(Column(key, pipe=format_numbers) for key in ("zeros", "nan", "inf")),
    Column("first_nonfinite", pipe=format_fields),
]
_HISTOGRAM = Column(
    "histogram",
    _get_bin_counts,
    cell=lambda counts: format_sparkline(counts or ()),
    pipe=format_fields,
    drop_priority=1,
)

_ROW_COLUMNS = [
    Column("zero rows", "rows", lambda rows: f"{count_rows(rows.zero):,}" if rows else "-", align_right=True),
    Column(
        "min row l2", lambda row: row.rows and row.rows.smallest, _format_first_norm, align_right=True, drop_priority=1
    ),
    Column(
        "max row l2", lambda row: row.rows and row.rows.largest, _format_first_norm, align_right=True, drop_priority=1
    ),
]


def print_report(rows: Report[ScanRow], order: RowOrder, form: Form, *, with_histogram: bool, with_rows: bool) -> None:
    """Print the rows that `order` keeps, and then the errors and the verdict of all."""
    histogram = [_HISTOGRAM] if with_histogram else []
    if form == "table":
        write_lines(_iter_terminal_lines(rows, order, _choose_table_columns(order.sort, with_rows) + histogram))
        if with_rows:
            write_lines([*_iter_notable_row_lines(rows), ""])
    else:
        write_rows(order.apply(rows), ScanRow, _COLUMNS + histogram, form)
    print_errors_and_notes(rows, form)
    if with_rows and form == "pipe":
        print_message("note", "--json and --csv give the rows of each tensor")
    print_verdict(rows.outcome, after_table=form == "table")


def _iter_terminal_lines(rows: list[ScanRow], order: RowOrder, columns: list[Column]) -> Iterator[str]:
    groups = [_CheckpointRows(name, list(group)) for name, group in groupby(rows, key=lambda row: row.checkpoint)]
    if len(groups) <= 1:
        yield from _iter_tensor_table(rows, order.apply(rows), columns)
        return
    if order.sort or order.top:
        # The order runs across the checkpoints, so they share one table.
        yield from _iter_tensor_table(rows, order.apply(rows), [*columns, Column("checkpoint", cell=escape)])
        yield ""
    else:
        for group in groups:
            yield from iter_paragraph_lines(escape(group.checkpoint), "bold")
            yield from _iter_tensor_table(group.rows, group.rows, columns)
            yield ""
    yield from _iter_overview_table(groups)


def _choose_table_columns(sort_key: str | None, with_rows: bool) -> list[Column]:
    """Return the columns. The one that the rows are sorted by is shown on any terminal."""
    columns = {column.title: column for column in _COLUMNS if column.cell}
    if with_rows:
        for title, priority in _DROP_PRIORITIES_BESIDE_ROWS.items():
            columns[title] = columns[title]._replace(drop_priority=priority)
        columns |= {column.title: column for column in _ROW_COLUMNS}
    if sort_key is not None:
        column = columns.get(sort_key, Column(sort_key, cell=format_number, align_right=True))
        columns[sort_key] = column._replace(drop_priority=0)
    return list(columns.values())


def _iter_tensor_table(rows: list[ScanRow], shown: list[ScanRow], columns: list[Column]) -> Iterator[str]:
    """Yield the table of the tensors in `shown`, which are some of `rows`, or nothing if there is no tensor."""
    if tensors := [row for row in shown if row.name is not None]:
        yield from iter_report_table(tensors, columns, _annotate, omitted=len(rows) - len(shown))


def _annotate(row: ScanRow, cells: Sequence[str]) -> Row:
    if row.error:
        return Row(cells[:3], style="error", remark="could not be read")
    if row.is_finding:
        return Row(cells, style="error", remark=_describe_nonfinite(row))
    if row.is_unset_best_score:
        return Row(cells, remark="infinite, as a trainer's best score is at first")
    if row.is_all_zeros:
        return Row(cells, style="warning", remark="all zeros")
    return Row(cells)


def _describe_nonfinite(row: ScanRow) -> str:
    counts = []
    if row.nan:
        counts.append(f"{row.nan:,} NaN")
    if row.inf:
        counts.append(f"{row.inf:,} infinite")
    return f"{' and '.join(counts)}, first at {format_shape(row.first_nonfinite)}"


def _iter_overview_table(groups: list[_CheckpointRows]) -> Iterator[str]:
    """Yield a table with a line for each checkpoint, in which the first with a NaN or an infinity stands out."""
    table_rows = []
    has_marked_first = False
    for checkpoint, rows in groups:
        cells = [
            escape(checkpoint),
            format_number(_find_largest_float_magnitude(rows)),
            f"{sum(row.nan or 0 for row in rows):,}",
            f"{sum(row.inf or 0 for row in rows if row.is_finding):,}",
            f"{sum(row.is_all_zeros for row in rows):,}",
        ]
        nonfinite_row = next((row for row in rows if row.is_finding), None)
        errors = sum(bool(row.error) for row in rows)
        if nonfinite_row is not None:
            place = f"{escape(str(nonfinite_row.name))} {format_shape(nonfinite_row.first_nonfinite)}"
            if has_marked_first:
                table_rows.append(Row(cells, style="warning", remark=place))
            else:
                kind = "NaN" if nonfinite_row.nan else "infinity"
                table_rows.append(Row(cells, style="error", remark=f"<- first {kind}: {place}"))
                has_marked_first = True
        elif errors:
            table_rows.append(Row(cells, style="warning", remark=format_count(errors, "error")))
        else:
            table_rows.append(Row(cells))
    return iter_table_lines(_OVERVIEW_COLUMNS, table_rows)


def _find_largest_float_magnitude(rows: list[ScanRow]) -> float | None:
    """Return the largest finite magnitude among the floating-point weights or, if there are none, the other arrays.

    A step counter, a loss scale or a mask of -10000 would hide the weights' growth.
    """
    float_rows = [row for row in rows if isinstance(row.min, float)]
    weight_rows = [row for row in float_rows if row.role == "weight"]
    float_rows = weight_rows or [row for row in float_rows if row.role != "trainer" and row.count != 1]
    return max((row.abs_max or 0.0 for row in float_rows), default=None)


def _iter_notable_row_lines(report: list[ScanRow]) -> Iterator[str]:
    """Yield the notable rows of the tensors that matter most, each with a verdict, to end a terminal's report."""
    names_checkpoints = len({tensor.checkpoint for tensor in report}) > 1
    chosen = choose_tensors(report)
    for tensor, rows in chosen:
        yield ""
        yield from iter_paragraph_lines(_format_title(tensor, names_checkpoints), "bold")
        for label, text in _iter_facts(tensor, rows):
            yield from wrap_text(text, indent=f"  {label}".ljust(_LABEL_WIDTH), hanging_indent=" " * _LABEL_WIDTH)
        for text, style in iter_sentences(tensor, rows):
            yield from iter_paragraph_lines(text, style)
        yield from _iter_token_lines(rows)
    if not chosen:
        yield apply_style("No tensor that was read has rows of numbers.", "warning")


def _iter_token_lines(rows: NotableRows) -> Iterator[str]:
    """Yield each range of untrained tokens with their text. Of a long range, only the two ends are named."""
    if not rows.untrained or not rows.tokens:
        return
    tokens = iter(rows.tokens)
    width = max(len(format_range(run)) for run in rows.untrained) + 4
    for start, stop in rows.untrained:
        texts = list(islice(tokens, stop - start))
        words = [f'"{escape(text)}"' for text in texts if text is not None]
        unnamed = len(texts) - len(words)
        if len(words) > _MAX_NAMED_IN_RANGE:
            words[3:-3] = ["..."]
        if unnamed:
            words.append(f"({format_count(unnamed, 'row')} with no token)")
        label = f"  {format_range((start, stop))}".ljust(width)
        yield from wrap_text(" ".join(words), indent=label, hanging_indent=" " * width)


def _format_title(tensor: ScanRow, names_checkpoint: bool) -> str:
    title = f"{selection_label(tensor.name or '', tensor.index)} {format_shape(tensor.shape)}"
    if names_checkpoint:
        title += f" in {escape(tensor.checkpoint)}"
    return f"{title}, by row" if tensor.index is None else f"{title}, by row, counted within the slice"


def _iter_facts(tensor: ScanRow, rows: NotableRows) -> Iterator[tuple[str, str]]:
    if typical_l2 := compute_typical_norm(tensor, rows):
        yield "typical l2", format_number(typical_l2)
    largest = [(index, l2) for index, l2 in rows.largest if l2]
    for label, ranked in (("largest", largest), ("smallest", list_smallest_nonzero(rows))):
        if ranked:
            yield label, ", ".join(f"{index} ({l2:.3g})" for index, l2 in ranked)
