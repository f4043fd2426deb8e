"""Prints the output of `ckptool export`."""

from collections.abc import Iterator, Sequence

from ckptool.jobs.export import ExportRow
from ckptool.render.columns import Column, Row, format_fields, format_names, write_rows
from ckptool.render.tables import iter_paragraph_lines, iter_report_table
from ckptool.render.terminal import Form, write_lines
from ckptool.text import escape, format_shape, format_size

_COLUMNS = [
    Column("name", cell=escape, pipe=format_names),
    Column("dtype", cell=escape, pipe=format_fields),
    Column("shape", cell=format_shape, pipe=format_fields),
    Column("size", "nbytes", cell=format_size, pipe=format_fields, align_right=True),
    Column("file", cell=escape, pipe=format_fields, drop_priority=2),
    Column("source", pipe=format_names),
]


def print_rows(rows: list[ExportRow], form: Form) -> None:
    """Print the exported tensors."""
    if form == "table":
        write_lines(_iter_terminal_lines(rows))
    else:
        write_rows(rows, ExportRow, _COLUMNS, form)


def _iter_terminal_lines(rows: list[ExportRow]) -> Iterator[str]:
    """Yield the table. If all that changed in the names is a prefix, that is said once and not in each row."""
    prefix = rows[0].source.removesuffix(rows[0].name) if rows else ""
    have_lost_prefix = len(rows) > 1 and bool(prefix) and all(row.source == prefix + row.name for row in rows)

    def annotate(row: ExportRow, cells: Sequence[str]) -> Row:
        is_renamed = row.source != row.name and not have_lost_prefix
        return Row(cells, remark=f"from {escape(row.source)}" if is_renamed else "")

    yield from iter_report_table(rows, _COLUMNS, annotate)
    if have_lost_prefix:
        yield from iter_paragraph_lines(f'Every name has lost the prefix "{escape(prefix)}".', "dim")
