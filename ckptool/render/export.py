"""Print the output of `ckptool export`."""

from collections.abc import Iterator

from ckptool.figures import format_pipe_line, format_shape, format_size
from ckptool.jobs.export import ExportRow
from ckptool.render.json_lines import write_json_lines
from ckptool.render.tables import Column, Row, iter_paragraph_lines, iter_table_lines
from ckptool.render.terminal import is_terminal, write_lines
from ckptool.text import escape

_COLUMNS = [
    Column("name"),
    Column("dtype"),
    Column("shape"),
    Column("size", align_right=True),
    Column("file", drop_priority=2),
]


def print_report(rows: list[ExportRow], *, as_json: bool) -> None:
    """Print the exported tensors as JSON, as a table or for a pipe."""
    if as_json:
        write_json_lines(rows)
    elif is_terminal():
        write_lines(_iter_terminal_lines(rows))
    else:
        write_lines(_format_line_for_pipe(row) for row in rows)


def _format_line_for_pipe(row: ExportRow) -> str:
    return format_pipe_line([row.name, row.dtype, row.shape, row.nbytes, row.file, row.source])


def _iter_terminal_lines(rows: list[ExportRow]) -> Iterator[str]:
    """Yield the table. If all that changed in the names is a prefix, that is said once and not in each row."""
    prefix = rows[0].source.removesuffix(rows[0].name) if rows else ""
    have_lost_prefix = len(rows) > 1 and bool(prefix) and all(row.source == prefix + row.name for row in rows)
    yield from iter_table_lines(_COLUMNS, [_make_table_row(row, names_source=not have_lost_prefix) for row in rows])
    if have_lost_prefix:
        yield from iter_paragraph_lines(f'Every name has lost the prefix "{escape(prefix)}".', "dim")


def _make_table_row(row: ExportRow, names_source: bool) -> Row:
    cells = [escape(row.name), row.dtype, format_shape(row.shape), format_size(row.nbytes), escape(row.file)]
    remark = f"from {escape(row.source)}" if names_source and row.source != row.name else ""
    return Row(cells, remark=remark)
