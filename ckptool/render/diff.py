"""Print the output of `ckptool diff`."""

import math
from collections.abc import Iterator
from functools import cache

from ckptool.figures import format_number, format_percent, format_pipe_field, format_pipe_line, format_shape
from ckptool.jobs.diff import DiffRow
from ckptool.jobs.diff.verdict import WORDS_FOR_STATUS
from ckptool.jobs.report import Report
from ckptool.jobs.row_order import RowOrder
from ckptool.render.csv_rows import write_csv
from ckptool.render.diff_figures import describe_scale, describe_shapes, format_cosine
from ckptool.render.diff_summary import iter_conversion_lines, iter_summary_lines
from ckptool.render.flags import replace_keywords_in_rows
from ckptool.render.json_lines import write_json_lines
from ckptool.render.messages import print_errors_and_notes, print_message, print_verdict
from ckptool.render.tables import Column, Row, iter_omission_line, iter_table_lines
from ckptool.render.terminal import is_terminal, write_lines
from ckptool.text import escape, selection_label, to_json_types

_COLUMNS = [
    Column("name"),
    Column("dtype", drop_priority=3),
    Column("changed", align_right=True),
    Column("share", align_right=True, drop_priority=4),
    Column("max abs", align_right=True),
    Column("at", drop_priority=2),
    Column("rel L2", align_right=True),
    Column("cosine", align_right=True, drop_priority=1),
    Column("", drop_priority=2),  # This column draws the relative L2 as a bar.
]
_FULL_BAR_CHARACTERS = 8
_PARTIAL_BLOCKS = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"]
"""The block at position `n` fills `n` eighths of a character."""


def print_report(rows: Report[DiffRow], order: RowOrder, *, as_json: bool, as_csv: bool, is_matched: bool) -> None:
    """Print the rows that `order` keeps, and then the errors and the verdict of all."""
    replace_keywords_in_rows(rows)
    as_table = is_terminal() and not as_json and not as_csv
    if as_json:
        write_json_lines([to_json_types(row) if _may_hold_infinity(row) else row for row in order.apply(rows)])
    elif as_csv:
        write_csv(order.apply(rows), DiffRow)
    elif as_table:
        _print_table_of_differences(rows, order)
    else:
        write_lines(_iter_pipe_lines(order.apply(rows)))
    print_errors_and_notes(rows)
    if as_table:
        write_lines(iter_conversion_lines(rows) if is_matched else iter_summary_lines(rows))
    else:
        for row in rows:
            if row.odd_layout:
                print_message("warning", f'"{row.name}" has an odd layout in B: {row.odd_layout}')
    print_verdict(rows.outcome, after_table=as_table)


def _may_hold_infinity(row: DiffRow) -> bool:
    """Return whether JSON needs the row converted, which takes too long to do for every row."""
    return math.inf in (row.max_abs, row.rel_l2, row.l2_a, row.l2_b, row.l2_diff)


def _iter_pipe_lines(rows: list[DiffRow]) -> Iterator[str]:
    # Many rows share a status, dtypes, shapes and a place, so each of those is formatted once.
    format_shared_fields = cache(format_pipe_line)
    format_place = cache(format_pipe_field)
    for row in rows:
        name = selection_label("-" if row.name is None else row.name, row.index)
        description = format_shared_fields((row.status, row.dtype_a, row.dtype_b, row.shape_a, row.shape_b))
        if isinstance(row.max_abs, float):
            figures = f"{row.changed}\t{row.max_abs}\t{row.rel_l2}"
        elif isinstance(row.changed, int):  # Strings are only equal or unequal.
            figures = f"{row.changed}\t-\t-"
        else:  # The values were not compared.
            figures = "-\t-\t-"
        line = f"{name}\t{description}\t{figures}\t{format_place(row.where)}"
        yield f"{line}\t{format_pipe_field(row.error)}" if row.error else line


def _print_table_of_differences(rows: list[DiffRow], order: RowOrder) -> None:
    """Print the rows that differ. Those that are merely rounded would bury the rest, unless they are ranked."""
    differing = [row for row in rows if row.status != "same" and row.name is not None]
    if order.sort is None:
        differing = [row for row in differing if row.within_rounding is not True]
    if shown := order.apply(differing):
        write_lines(iter_table_lines(_COLUMNS, [_make_table_row(row) for row in shown]))
        write_lines(iter_omission_line(len(differing) - len(shown)))


def _make_table_row(row: DiffRow) -> Row:
    cells = [selection_label(row.name or "", row.index), escape(_format_dtypes(row))]
    if row.status == "shape":
        return Row(cells, style="warning", remark=f"shape {describe_shapes(row)}", details=_describe_partner(row))
    if not isinstance(row.changed, int) or not isinstance(row.count, int):
        # The values were not compared.
        return Row(cells, style="error" if row.error else "warning", remark=WORDS_FOR_STATUS[row.status])
    cells += [f"{row.changed:,}", format_percent(row.changed, row.count)]
    if isinstance(row.max_abs, float) and isinstance(row.rel_l2, float):
        cells += [format_number(row.max_abs), format_shape(row.where), f"{row.rel_l2:.2g}"]
        cells += [format_cosine(row), _draw_bar(row.rel_l2)]
    else:
        # Strings are only equal or unequal, so their difference has no size.
        cells += ["-", format_shape(row.where)]
    return Row(cells, remark=describe_scale(row), details=_describe_partner(row))


def _describe_partner(row: DiffRow) -> list[str]:
    """Return a line with the name and the layout that a matched tensor has in B, unless both are as in A."""
    parts = []
    if isinstance(row.name_b, str) and row.name_b != row.name:
        parts.append(escape(row.name_b))
    if isinstance(row.layout, str) and row.layout != "same":
        parts.append(row.layout)
    return [f"in B: {', '.join(parts)}"] if parts else []


def _format_dtypes(row: DiffRow) -> str:
    """Return the tensor's dtype, or both with an arrow between them if A's and B's differ."""
    if row.dtype_a and row.dtype_b and row.dtype_a != row.dtype_b:
        return f"{row.dtype_a} -> {row.dtype_b}"
    return row.dtype_a or row.dtype_b or ""


def _draw_bar(rel_l2: float) -> str:
    """Return a bar with a character for each factor of ten. It is full when the difference is as large as B."""
    length = _FULL_BAR_CHARACTERS + math.log10(min(1.0, rel_l2)) if rel_l2 else 0
    eighths = max(1, round(8 * length))
    full_blocks, remaining_eighths = divmod(eighths, 8)
    return "█" * full_blocks + _PARTIAL_BLOCKS[remaining_eighths]
