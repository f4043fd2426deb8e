"""Prints the output of `ckptool ls`."""

from collections.abc import Iterator, Sequence
from functools import cache

from ckptool.jobs.ls import LsRow, PieceRow
from ckptool.jobs.report import Report, RowOrder
from ckptool.render.columns import NAME, Column, Row, format_fields, iter_pipe_lines, write_rows
from ckptool.render.messages import print_errors_and_notes, print_verdict
from ckptool.render.terminal import Form, write_lines
from ckptool.text import escape, format_shape, format_short_count, format_size

# Many tensors share a dtype and a shape, so those cells are formatted once.
_COLUMNS = [
    NAME,
    Column("dtype", cell=cache(lambda dtype: escape(dtype or "mixed")), pipe=format_fields),
    Column("shape", cell=cache(format_shape), pipe=format_fields),
    Column("size", "nbytes", cell=cache(format_size), pipe=format_fields, align_right=True),
]
_GROUP_COLUMNS = [
    Column("tensors", cell="{:,}".format, pipe=format_fields, align_right=True, drop_priority=1),
    Column("elements", cell=format_short_count, pipe=format_fields, align_right=True, drop_priority=2),
]


def print_report(rows: Report[LsRow], order: RowOrder, form: Form, *, is_grouped: bool, with_pieces: bool) -> None:
    """Print the rows that `order` keeps, and then any damage. If `is_grouped`, each row is a group."""
    shown = order.apply(rows)
    columns = _COLUMNS + _GROUP_COLUMNS if is_grouped else _COLUMNS
    if form == "table":
        from ckptool.render.tables import iter_report_table

        write_lines(iter_report_table(shown, columns, _annotate, omitted=len(rows) - len(shown)))
    elif form == "pipe" and with_pieces:
        write_lines(_iter_piece_lines(shown))
    else:
        write_rows(shown, LsRow, columns, form)
    print_errors_and_notes(rows, form)
    if form == "table" or rows.exit_code:  # The totals would only be noise beside a listing that goes through `grep`.
        print_verdict(rows.outcome, after_table=form == "table")


def _iter_piece_lines(rows: list[LsRow]) -> Iterator[str]:
    """Yield a tensor's line once for each of its pieces."""
    for row, line in zip(rows, iter_pipe_lines(rows, _COLUMNS), strict=True):
        if not row.pieces:
            yield line
        for piece in row.pieces or ():
            yield f"{line}\t{escape(piece.file)}\t{format_box(piece, separator=',')}"


def _annotate(row: LsRow, cells: Sequence[str]) -> Row:
    remark = f"shares storage with {escape(row.shares_with)}" if row.shares_with else ""
    if not row.pieces:
        return Row(cells, remark=remark)
    pieces = [f"{format_box(piece, separator=', ')}  {escape(piece.file)}" for piece in row.pieces]
    return Row(cells, remark=remark, details=pieces)


def format_box(piece: PieceRow, separator: str) -> str:
    """Return the part of a tensor that a piece holds as a NumPy index, such as `[0:2, 0:4]`."""
    slices = [f"{start}:{stop}" for start, stop in zip(piece.start, piece.stop, strict=True)]
    return f"[{separator.join(slices)}]"
