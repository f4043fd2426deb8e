"""Print the output of `ckptool scan`."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import msgspec

from ckptool.figures import (
    format_count,
    format_number,
    format_percent,
    format_pipe_field,
    format_shape,
    format_sparkline,
)
from ckptool.jobs.report import Report
from ckptool.jobs.row_order import RowOrder
from ckptool.jobs.scan import ScanRow
from ckptool.render.csv_rows import write_csv
from ckptool.render.flags import replace_keywords_in_rows
from ckptool.render.json_lines import write_json_lines
from ckptool.render.messages import print_errors_and_notes, print_verdict
from ckptool.render.notable_rows import ROW_COLUMNS, format_row_figure, iter_answer_lines, print_answer_notes
from ckptool.render.tables import Column, Row, iter_omission_line, iter_paragraph_lines, iter_table_lines
from ckptool.render.terminal import is_terminal, iter_batches, write_lines
from ckptool.text import escape, selection_label, to_json_types

_TENSOR_COLUMNS = {
    "name": Column("name"),
    "dtype": Column("dtype", drop_priority=2),
    "shape": Column("shape"),
    "min": Column("min", align_right=True),
    "max": Column("max", align_right=True),
    "mean": Column("mean", align_right=True, drop_priority=1),
    "std": Column("std", align_right=True, drop_priority=1),
    "zeros": Column("zeros", align_right=True, drop_priority=4),
    "l2": Column("l2", align_right=True, drop_priority=5),
}
_COMMA_TO_TAB = bytes.maketrans(b",", b"\t")
_HISTOGRAM_COLUMN = Column("histogram", drop_priority=1)
_OVERVIEW_COLUMNS = [
    Column("checkpoint"),
    Column("max |float|", align_right=True),
    Column("NaN", align_right=True),
    Column("inf", align_right=True),
    Column("zero tensors", align_right=True, drop_priority=1),
]


class _CheckpointRows(NamedTuple):
    """These are the rows of one of the scanned checkpoints."""

    checkpoint: str
    rows: list[ScanRow]


def print_report(
    rows: Report[ScanRow], order: RowOrder, *, as_json: bool, as_csv: bool, with_histogram: bool, with_rows: bool
) -> None:
    """Print the rows that `order` keeps, and then the errors and the verdict of all."""
    replace_keywords_in_rows(rows)
    as_table = is_terminal() and not as_json and not as_csv
    if as_json:
        write_json_lines([to_json_types(row) if _has_overflowed(row) else row for row in order.apply(rows)])
    elif as_csv:
        write_csv(order.apply(rows), ScanRow)
    elif as_table:
        write_lines(_iter_terminal_lines(rows, order, _choose_columns(order.sort, with_histogram, with_rows)))
        if with_rows:
            write_lines([*iter_answer_lines(rows), ""])
    else:
        write_lines(_iter_pipe_lines(order.apply(rows), with_histogram))
        if with_rows:
            print_answer_notes(rows)
    print_errors_and_notes(rows)
    print_verdict(rows.outcome, after_table=as_table)


def _has_overflowed(row: ScanRow) -> bool:
    """Return whether a norm is too large for a float64. No other figure can be infinite."""
    return row.l2 == math.inf or row.abs_max == math.inf


def _iter_pipe_lines(rows: list[ScanRow], with_histogram: bool) -> Iterator[str]:
    # Many rows share a checkpoint, a dtype and a shape, so each of those is formatted once.
    format_shared = cache(format_pipe_field)
    for row, figures in zip(rows, _iter_pipe_figures(rows), strict=True):
        name = "-" if row.name is None else selection_label(row.name, row.index)
        line = (
            f"{format_shared(row.checkpoint)}\t{name}\t{format_shared(row.dtype)}\t{format_shared(row.shape)}"
            f"\t{figures}\t{format_shared(row.first_nonfinite)}"
        )
        if with_histogram:
            line += f"\t{format_pipe_field(tuple(row.histogram.counts) if row.histogram else None)}"
        yield f"{line}\t{format_pipe_field(row.error)}" if row.error else line


def _iter_pipe_figures(rows: list[ScanRow]) -> Iterator[str]:
    """Yield the figures of each row, separated by tabs. msgspec writes floats exactly, and far faster than `repr`."""
    encoder = msgspec.json.Encoder()
    get_figures = attrgetter("count", "min", "max", "mean", "std", "zeros", "nan", "inf")
    for batch in iter_batches(map(get_figures, rows)):
        json_lists = encoder.encode_lines(batch)
        yield from json_lists.translate(_COMMA_TO_TAB, delete=b"[]").replace(b"null", b"-").decode().splitlines()


def _iter_terminal_lines(rows: list[ScanRow], order: RowOrder, columns: dict[str, Column]) -> Iterator[str]:
    groups = [_CheckpointRows(name, list(group)) for name, group in groupby(rows, key=lambda row: row.checkpoint)]
    if len(groups) <= 1:
        yield from _iter_tensor_table(rows, order.apply(rows), columns)
        return
    if order.sort or order.top:
        # The order runs across the checkpoints, so they share one table.
        yield from _iter_tensor_table(rows, order.apply(rows), columns | {"checkpoint": Column("checkpoint")})
        yield ""
    else:
        for group in groups:
            yield from iter_paragraph_lines(escape(group.checkpoint), "bold")
            yield from _iter_tensor_table(group.rows, group.rows, columns)
            yield ""
    yield from _iter_overview_table(groups)


def _choose_columns(sort_key: str | None, with_histogram: bool, with_rows: bool) -> dict[str, Column]:
    """Return the columns by their JSON keys. The one that the rows are sorted by is shown on any terminal."""
    columns = dict(_TENSOR_COLUMNS)
    if with_rows:
        # The figures of the rows were asked for, so the usual ones make room first.
        for key, priority in (("min", 3), ("max", 3), ("std", 3), ("mean", 4), ("zeros", 5)):
            columns[key] = columns[key]._replace(drop_priority=priority)
        columns |= ROW_COLUMNS
    if sort_key is not None:
        columns[sort_key] = Column(sort_key, align_right=True)
    if with_histogram:
        columns["histogram"] = _HISTOGRAM_COLUMN
    return columns


def _iter_tensor_table(rows: list[ScanRow], shown: list[ScanRow], columns: dict[str, Column]) -> Iterator[str]:
    """Yield the table of the tensors in `shown`, which are some of `rows`, or nothing if there is no tensor."""
    figure_keys = [key for key in columns if key not in ("name", "dtype", "shape")]
    table_rows = [_make_tensor_row(row, figure_keys) for row in shown if row.name is not None]
    if table_rows:
        yield from iter_table_lines(list(columns.values()), table_rows)
        yield from iter_omission_line(len(rows) - len(shown))


def _format_figure(row: ScanRow, key: str) -> str:
    if key == "checkpoint":
        return escape(row.checkpoint)
    if key in ROW_COLUMNS:
        return format_row_figure(row.rows, key)
    if key == "histogram":
        return format_sparkline(row.histogram.counts) if row.histogram else ""
    if key == "zeros" and row.zeros is not None:
        return format_percent(row.zeros, row.count or 0)
    return format_number(getattr(row, key))


def _make_tensor_row(row: ScanRow, figure_keys: list[str]) -> Row:
    cells = [selection_label(row.name or "", row.index), escape(row.dtype or ""), format_shape(row.shape)]
    if row.error:
        return Row(cells, style="error", remark="could not be read")
    cells += [_format_figure(row, key) for key in figure_keys]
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
