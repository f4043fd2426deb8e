"""Print the output of `ckptool diff`."""

import math
from collections.abc import Sequence

from ckptool.figures import format_number, format_percent, format_shape
from ckptool.jobs.diff.row import DiffRow
from ckptool.jobs.diff.verdict import WORDS_FOR_STATUS
from ckptool.jobs.report import Report
from ckptool.jobs.row_order import RowOrder
from ckptool.render.columns import NAME, Column, Row, format_fields, format_floats, write_rows
from ckptool.render.diff_figures import describe_scale, describe_shapes, format_cosine
from ckptool.render.diff_summary import iter_conversion_lines, iter_summary_lines
from ckptool.render.messages import print_errors_and_notes, print_verdict
from ckptool.render.tables import iter_report_table
from ckptool.render.terminal import Form, write_lines
from ckptool.text import escape

_FULL_BAR_CHARACTERS = 8
_PARTIAL_BLOCKS = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"]
"""The block at position `n` fills `n` eighths of a character."""


def _format_dtypes(row: DiffRow) -> str:
    """Return the tensor's dtype, or both with an arrow between them if A's and B's differ."""
    if row.dtype_a and row.dtype_b and row.dtype_a != row.dtype_b:
        return f"{row.dtype_a} -> {row.dtype_b}"
    return row.dtype_a or row.dtype_b or ""


def _format_share(row: DiffRow) -> str:
    return format_percent(row.changed, row.count) if isinstance(row.changed, int) and isinstance(row.count, int) else ""


def _format_max_abs(max_abs: object) -> str:
    return format_number(max_abs if isinstance(max_abs, float) else None)


def _draw_bar(rel_l2: float) -> str:
    """Return a bar with a character for each factor of ten. It is full when the difference is as large as B."""
    length = _FULL_BAR_CHARACTERS + math.log10(min(1.0, rel_l2)) if rel_l2 else 0
    eighths = max(1, round(8 * length))
    full_blocks, remaining_eighths = divmod(eighths, 8)
    return "█" * full_blocks + _PARTIAL_BLOCKS[remaining_eighths]


_COLUMNS = [
    NAME,
    Column("dtype", _format_dtypes, cell=escape, drop_priority=3),
    *(Column(key, pipe=format_fields) for key in ("status", "dtype_a", "dtype_b", "shape_a", "shape_b")),
    Column("changed", cell=lambda count: f"{count or 0:,}", pipe=format_fields, align_right=True),
    Column("share", _format_share, cell=str, align_right=True, drop_priority=4),
    Column("max abs", "max_abs", cell=_format_max_abs, pipe=format_floats, align_right=True),
    Column("at", "where", cell=format_shape, drop_priority=2),
    Column("rel L2", "rel_l2", cell=lambda ratio: f"{ratio or 0:.2g}", pipe=format_floats, align_right=True),
    Column("where", pipe=format_fields),
    Column("cosine", format_cosine, cell=str, align_right=True, drop_priority=1),
    Column("", "rel_l2", cell=_draw_bar, drop_priority=2),
]


def print_report(rows: Report[DiffRow], order: RowOrder, form: Form, *, is_matched: bool) -> None:
    """Print the rows that `order` keeps, and then the errors and the verdict of all."""
    if form == "table":
        _print_table_of_differences(rows, order)
    else:
        write_rows(order.apply(rows), DiffRow, _COLUMNS, form)
    print_errors_and_notes(rows, form)
    if form == "table":
        write_lines(iter_conversion_lines(rows) if is_matched else iter_summary_lines(rows))
    print_verdict(rows.outcome, after_table=form == "table")


def _print_table_of_differences(rows: list[DiffRow], order: RowOrder) -> None:
    """Print the rows that differ. Those that are merely rounded would bury the rest, unless they are ranked."""
    differing = [row for row in rows if row.status != "same" and row.name is not None]
    if order.sort is None:
        differing = [row for row in differing if row.within_rounding is not True]
    if shown := order.apply(differing):
        write_lines(iter_report_table(shown, _COLUMNS, _annotate, omitted=len(differing) - len(shown)))


def _annotate(row: DiffRow, cells: Sequence[str]) -> Row:
    if row.status == "shape":
        return Row(cells[:2], style="warning", remark=f"shape {describe_shapes(row)}", details=_describe_partner(row))
    if not isinstance(row.changed, int):  # The values were not compared.
        return Row(cells[:2], style="error" if row.error else "warning", remark=WORDS_FOR_STATUS[row.status])
    if row.max_abs is None:  # Strings are only equal or unequal, so the row ends with the place.
        cells = cells[:6]
    return Row(cells, remark=describe_scale(row), details=_describe_partner(row))


def _describe_partner(row: DiffRow) -> list[str]:
    """Return a line with the name and the layout that a matched tensor has in B, unless both are as in A."""
    parts = []
    if isinstance(row.name_b, str) and row.name_b != row.name:
        parts.append(escape(row.name_b))
    if isinstance(row.layout, str) and row.layout != "same":
        parts.append(row.layout)
    return [f"in B: {', '.join(parts)}"] if parts else []
