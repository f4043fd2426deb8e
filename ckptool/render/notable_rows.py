"""Show on a terminal what `scan --rows` found."""

from collections.abc import Iterator

from ckptool.figures import format_number, format_shape
from ckptool.jobs.scan import ScanRow
from ckptool.jobs.scan.notable_rows import NotableRows
from ckptool.jobs.scan.untrained import (
    choose_tensors,
    compute_typical_norm,
    count_rows,
    iter_sentences,
    list_smallest_nonzero,
)
from ckptool.render.columns import Column
from ckptool.render.tables import iter_paragraph_lines
from ckptool.render.terminal import apply_style
from ckptool.render.wrapping import wrap_text
from ckptool.text import escape, selection_label

_LABEL_WIDTH = 14


def _format_first_norm(ranked: list[tuple[int, float]] | None) -> str:
    return format_number(ranked[0][1] if ranked else None)


ROW_COLUMNS = [
    Column("zero rows", "rows", lambda rows: f"{count_rows(rows.zero):,}" if rows else "-", align_right=True),
    Column(
        "min row l2", lambda row: row.rows and row.rows.smallest, _format_first_norm, align_right=True, drop_priority=1
    ),
    Column(
        "max row l2", lambda row: row.rows and row.rows.largest, _format_first_norm, align_right=True, drop_priority=1
    ),
]


def iter_answer_lines(report: list[ScanRow]) -> Iterator[str]:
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
    if not chosen:
        yield apply_style("No tensor that was read has rows of numbers.", "warning")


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
