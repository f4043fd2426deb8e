"""Print the output of `ckptool ls`."""

from collections.abc import Iterator
from functools import cache

from ckptool.figures import format_pipe_line, format_shape, format_short_count, format_size
from ckptool.jobs.ls import LsRow, PieceRow
from ckptool.jobs.report import Report
from ckptool.jobs.row_order import RowOrder
from ckptool.render.csv_rows import write_csv
from ckptool.render.json_lines import write_json_lines
from ckptool.render.messages import print_errors_and_notes, print_verdict
from ckptool.render.tables import Column, Row, iter_omission_line, iter_table_lines
from ckptool.render.terminal import is_terminal, write_lines
from ckptool.tensors.selection import Shape
from ckptool.text import escape, selection_label

_COLUMNS = [
    Column("name"),
    Column("dtype"),
    Column("shape"),
    Column("size", align_right=True),
]
_GROUP_COLUMNS = [
    Column("tensors", align_right=True, drop_priority=1),
    Column("elements", align_right=True, drop_priority=2),
]


def print_report(rows: Report[LsRow], order: RowOrder, *, as_json: bool, as_csv: bool, is_grouped: bool) -> None:
    """Print the rows that `order` keeps, and then any damage. If `is_grouped`, each row is a group."""
    shown = order.apply(rows)
    as_table = is_terminal() and not as_json and not as_csv
    if as_json:
        write_json_lines(shown)
    elif as_csv:
        write_csv(shown, LsRow)
    elif as_table:
        write_lines(_iter_terminal_lines(shown, is_grouped))
        write_lines(iter_omission_line(len(rows) - len(shown)))
    else:
        write_lines(_iter_pipe_lines(shown))
    print_errors_and_notes(rows)
    if as_table or rows.exit_code:  # The totals would only be noise beside a listing that goes through `grep`.
        print_verdict(rows.outcome, after_table=as_table)


def _iter_pipe_lines(rows: list[LsRow]) -> Iterator[str]:
    # Many tensors share a dtype and a shape, so that part of the line is formatted once.
    @cache
    def format_shared_fields(dtype: str | None, shape: Shape | None, nbytes: int | None) -> str:
        return "\t" + format_pipe_line([dtype or None, shape, nbytes])

    for row in rows:
        line = selection_label(row.name, row.index) + format_shared_fields(row.dtype, row.shape, row.nbytes)
        if row.pieces:
            for piece in row.pieces:
                yield f"{line}\t{escape(piece.file)}\t{format_box(piece, separator=',')}"
        elif row.tensors is None:
            yield line
        else:
            yield f"{line}\t{row.tensors}\t{row.elements}"


def _iter_terminal_lines(rows: list[LsRow], is_grouped: bool) -> Iterator[str]:
    # Many tensors share a dtype and a shape, so those cells are formatted once.
    @cache
    def format_shared_cells(dtype: str | None, shape: Shape | None, nbytes: int | None) -> tuple[str, ...]:
        return escape(dtype or "mixed"), format_shape(shape), format_size(nbytes)

    table_rows = [
        _make_table_row(row, format_shared_cells(row.dtype, row.shape, row.nbytes), is_grouped) for row in rows
    ]
    columns = _COLUMNS + _GROUP_COLUMNS if is_grouped else _COLUMNS
    yield from iter_table_lines(columns, table_rows)


def _make_table_row(row: LsRow, shared_cells: tuple[str, ...], is_grouped: bool) -> Row:
    cells = (selection_label(row.name, row.index), *shared_cells)
    if is_grouped:
        cells += (f"{row.tensors:,}", format_short_count(row.elements or 0))
    remark = f"shares storage with {escape(row.shares_with)}" if row.shares_with else ""
    if not row.pieces:
        return Row(cells, remark=remark)
    pieces = [f"{format_box(piece, separator=', ')}  {escape(piece.file)}" for piece in row.pieces]
    return Row(cells, remark=remark, details=pieces)


def format_box(piece: PieceRow, separator: str) -> str:
    """Return the part of a tensor that a piece holds as a NumPy index, such as `[0:2, 0:4]`."""
    slices = [f"{start}:{stop}" for start, stop in zip(piece.start, piece.stop, strict=True)]
    return f"[{separator.join(slices)}]"
