"""Put into words what `scan --rows` found, and answer which tokens were never trained."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ckptool.figures import format_count, format_number, format_shape
from ckptool.jobs.scan import ScanRow
from ckptool.jobs.scan.notable_rows import NotableRows
from ckptool.render.messages import print_message
from ckptool.render.tables import Column, iter_paragraph_lines
from ckptool.render.terminal import Style, apply_style
from ckptool.render.wrapping import wrap_text
from ckptool.text import escape, selection_label

ROW_COLUMNS = {
    "zero rows": Column("zero rows", align_right=True),
    "min row l2": Column("min row l2", align_right=True, drop_priority=1),
    "max row l2": Column("max row l2", align_right=True, drop_priority=1),
}

_TOKEN_TABLE = re.compile(
    r"embed_(tokens|in|out)|(word|tok|token)_?(embed|embd)|lm_head"
    r"|(^|[./])(wte|shared|embed|embeddings?)([./](weight|embeddings?)|$)|^output\.weight",
    re.IGNORECASE,
)
"""This matches the names that frameworks give to a matrix with a row for each token."""
_NO_TOKEN_TABLE = re.compile(r"lora_|pos(ition)?_?emb|patch_emb|[._/](dense|transform)[./]", re.IGNORECASE)
_MAX_DESCRIBED_TENSORS = 4
_MAX_LISTED_RANGES = 8
_SUSPECT_SHARE_OF_TYPICAL_NORM = 1 / 3
_LABEL_WIDTH = 14


class _Sentence(NamedTuple):
    text: str
    style: Style


def format_row_figure(rows: NotableRows | None, key: str) -> str:
    """Return the cell of a tensor in one of `ROW_COLUMNS`."""
    if rows is None:
        return "-"
    if key == "zero rows":
        return f"{_count_rows(rows.zero):,}"
    ranked = rows.smallest if key == "min row l2" else rows.largest
    return format_number(ranked[0][1] if ranked else None)


def iter_answer_lines(report: list[ScanRow]) -> Iterator[str]:
    """Yield the notable rows of the tensors that matter most, each with a verdict, to end a terminal's report."""
    names_checkpoints = len({tensor.checkpoint for tensor in report}) > 1
    chosen = _choose_tensors(report)
    for tensor, rows in chosen:
        yield ""
        yield from iter_paragraph_lines(_format_title(tensor, names_checkpoints), "bold")
        for label, text in _iter_facts(tensor, rows):
            yield from wrap_text(text, indent=f"  {label}".ljust(_LABEL_WIDTH), hanging_indent=" " * _LABEL_WIDTH)
        for text, style in _iter_verdicts(tensor, rows):
            yield from iter_paragraph_lines(text, style)
    if not chosen:
        yield apply_style("No tensor that was read has rows of numbers.", "warning")


def print_answer_notes(report: list[ScanRow]) -> None:
    """Print the verdicts to stderr, since the columns of a pipe have no place for the rows."""
    names_checkpoints = len({tensor.checkpoint for tensor in report}) > 1
    for tensor, rows in _choose_tensors(report):
        verdicts = " ".join(sentence.text for sentence in _iter_verdicts(tensor, rows))
        where = f" of {tensor.checkpoint}" if names_checkpoints else ""
        print_message("note", f'"{tensor.name}"{where}: {verdicts}')
    print_message("note", "--json and --csv give the rows of each tensor")


def _choose_tensors(report: list[ScanRow]) -> list[tuple[ScanRow, NotableRows]]:
    """Return the few tensors to describe. If there are too many, those of the last checkpoints are kept."""
    chosen = []
    for _, of_checkpoint in groupby(report, key=lambda tensor: tensor.checkpoint):
        measured = [(tensor, tensor.rows) for tensor in of_checkpoint if tensor.rows]
        token_tables = [pair for pair in measured if _is_token_table(pair[0])]
        if len(measured) <= _MAX_DESCRIBED_TENSORS:
            # The verdict on the tokens comes last.
            chosen += sorted(measured, key=lambda pair: _is_token_table(pair[0]))
        else:
            chosen += token_tables or [max(measured, key=lambda pair: _rank_by_interest(*pair))]
    return chosen[-_MAX_DESCRIBED_TENSORS:]


def _is_token_table(tensor: ScanRow) -> bool:
    name = tensor.name or ""
    is_weight_matrix = tensor.role == "weight" and len(tensor.shape or ()) == 2
    return is_weight_matrix and bool(_TOKEN_TABLE.search(name)) and not _NO_TOKEN_TABLE.search(name)


def _rank_by_interest(tensor: ScanRow, rows: NotableRows) -> tuple[bool, bool, bool, int]:
    """Return a key that is highest for a weight matrix with faulty rows, and then for the one with the most rows."""
    is_matrix = len(tensor.shape or ()) > 1
    return tensor.role == "weight", is_matrix, bool(rows.zero or rows.nonfinite), _get_row_count(tensor)


def _format_title(tensor: ScanRow, names_checkpoint: bool) -> str:
    title = f"{selection_label(tensor.name or '', tensor.index)} {format_shape(tensor.shape)}"
    if names_checkpoint:
        title += f" in {escape(tensor.checkpoint)}"
    return f"{title}, by row" if tensor.index is None else f"{title}, by row, counted within the slice"


def _iter_facts(tensor: ScanRow, rows: NotableRows) -> Iterator[tuple[str, str]]:
    if typical_l2 := _compute_typical_norm(tensor, rows):
        yield "typical l2", format_number(typical_l2)
    largest = [(index, l2) for index, l2 in rows.largest if l2]
    for label, ranked in (("largest", largest), ("smallest", _list_smallest_nonzero(rows))):
        if ranked:
            yield label, ", ".join(f"{index} ({l2:.3g})" for index, l2 in ranked)


def _iter_verdicts(tensor: ScanRow, rows: NotableRows) -> Iterator[_Sentence]:
    """Yield a sentence for each kind of suspect row, or one that says that there is none."""
    is_token_table = _is_token_table(tensor)
    noun = "token" if is_token_table and tensor.index is None else "row"
    lead = "Likely never trained: " if is_token_table else ""
    findings = []
    if rows.zero:
        findings.append(f"{_format_rows(rows.zero, noun)}, all zeros")
    if rows.equal_tail and is_token_table:
        findings.append(f"{_format_rows([rows.equal_tail], noun)}, all of one norm")
    if is_token_table and (small_rows := _describe_small_rows(tensor, rows, noun)):
        findings.append(small_rows)

    if rows.nonfinite:
        yield _Sentence(f"NaN or infinity in {_format_rows(rows.nonfinite, noun)}.", "error")
    for finding in findings:
        yield _Sentence(f"{lead}{finding}.", "warning")
    if not findings and is_token_table:
        yield _Sentence("No sign of an untrained token: no row is all zeros, or far smaller than the rest.", "good")
    elif not findings:
        yield _Sentence("No row is all zeros.", "good")


def _describe_small_rows(tensor: ScanRow, rows: NotableRows, noun: str) -> str | None:
    """Return a phrase on the rows whose norm is far below the typical one, or None if there are none."""
    max_l2 = _SUSPECT_SHARE_OF_TYPICAL_NORM * _compute_typical_norm(tensor, rows)
    smallest = _list_smallest_nonzero(rows)
    small = []
    for index, l2 in smallest:
        is_damaged = any(start <= index < stop for start, stop in rows.nonfinite or ())
        if l2 < max_l2 < math.inf and not is_damaged:
            small.append(index)
    if not small:
        return None
    # Only five rows are ranked, so there may be others like them.
    more = " and perhaps more" if len(small) == len(smallest) else ""
    listed = ", ".join(map(str, sorted(small)))
    return f"{format_count(len(small), noun)} ({listed}){more}, under a third of the typical norm"


def _list_smallest_nonzero(rows: NotableRows) -> list[tuple[int, float]]:
    return rows.smallest if rows.smallest_nonzero is None else rows.smallest_nonzero


def _compute_typical_norm(tensor: ScanRow, rows: NotableRows) -> float:
    """Return the root mean square of the norms of the rows that are not zero."""
    nonzero_count = _get_row_count(tensor) - _count_rows(rows.zero)
    return (tensor.l2 or 0.0) / math.sqrt(max(1, nonzero_count))


def _get_row_count(tensor: ScanRow) -> int:
    return tensor.shape[0] if tensor.shape else 0


def _count_rows(ranges: Sequence[tuple[int, int]]) -> int:
    return sum(stop - start for start, stop in ranges)


def _format_rows(ranges: Sequence[tuple[int, int]], noun: str) -> str:
    """Return a text such as `3 tokens (0, 8-9)`."""
    return f"{format_count(_count_rows(ranges), noun)} ({_format_ranges(ranges)})"


def _format_ranges(ranges: Sequence[tuple[int, int]]) -> str:
    """Return the first and the last few ranges, each from its first row to its last."""
    if len(ranges) > _MAX_LISTED_RANGES:
        half = _MAX_LISTED_RANGES // 2
        return f"{_format_ranges(ranges[:half])}, ..., {_format_ranges(ranges[-half:])}"
    return ", ".join(str(start) if stop - start == 1 else f"{start}-{stop - 1}" for start, stop in ranges)
