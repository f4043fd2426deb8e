"""Puts into words what `scan(rows=True)` found, and so answers which tokens were never trained."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from ckptool.jobs.scan.notable_rows import NotableRows, count_rows
from ckptool.jobs.scan.row import ScanRow
from ckptool.jobs.scan.untrained import has_token_table_name
from ckptool.notes import Note
from ckptool.text import format_count

_MAX_DESCRIBED_TENSORS = 4
_MAX_LISTED_RANGES = 8


class Sentence(NamedTuple):
    text: str
    kind: Literal["good", "warning", "error"]


def describe_notable_rows(report: list[ScanRow]) -> list[Note]:
    """Return a note on each of the tensors that matter most."""
    names_checkpoints = len({tensor.checkpoint for tensor in report}) > 1
    notes = []
    for tensor, rows in choose_tensors(report):
        sentences = " ".join(sentence.text for sentence in iter_sentences(tensor, rows))
        where = f" of {tensor.checkpoint}" if names_checkpoints else ""
        notes.append(Note(f'"{tensor.name}"{where}: {sentences}', is_warning=False))
    return notes


def choose_tensors(report: list[ScanRow]) -> list[tuple[ScanRow, NotableRows]]:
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
    return tensor.rows is not None and tensor.rows.untrained is not None


def answer_for_tokens(report: list[ScanRow]) -> str:
    """Return the sentences of the verdict on the tokens. Of several checkpoints, they speak of the last."""
    tables = [(row, row.rows) for row in report if row.rows and _is_token_table(row)]
    if not tables:
        hint = " To name one, use `select=`." if any(row.rows and len(row.shape or ()) == 2 for row in report) else ""
        return f"No token table was searched.{hint}"
    last = tables[-1][0].checkpoint
    where = f" of {last}" if report[0].checkpoint != report[-1].checkpoint else ""
    found, clean, caveats = [], [], []
    for tensor, rows in tables:
        if tensor.checkpoint != last:
            continue
        size = _format_table_size(tensor, rows)
        if rows.untrained:
            found.append(f'{count_rows(rows.untrained):,} of {size} in "{tensor.name}"')
        elif not rows.caveat:
            clean.append(f'the {size} in "{tensor.name}"')
        if rows.caveat:
            caveats.append(f'"{tensor.name}"{where} may hide untrained rows: {rows.caveat}.')
    sentences = [f"Likely never trained: {', '.join(found)}{where}."] if found else []
    if clean:
        sentences.append(f"None of {' or '.join(clean)}{where} looks untrained.")
    return " ".join(sentences + caveats)


def _format_table_size(tensor: ScanRow, rows: NotableRows) -> str:
    return format_count((tensor.shape or ())[rows.token_axis], _choose_noun(tensor, rows))


def _choose_noun(tensor: ScanRow, rows: NotableRows) -> str:
    """Return "row" for a matrix of which nothing says that it holds tokens."""
    return "token" if rows.tokens or rows.token_axis or has_token_table_name(tensor.name or "") else "row"


def _rank_by_interest(tensor: ScanRow, rows: NotableRows) -> tuple[bool, bool, bool, int]:
    """Return a key that is highest for a weight matrix with faulty rows, and then for the one with the most rows."""
    is_matrix = len(tensor.shape or ()) > 1
    return tensor.role == "weight", is_matrix, bool(rows.zero or rows.nonfinite), _get_row_count(tensor)


def iter_sentences(tensor: ScanRow, rows: NotableRows) -> Iterator[Sentence]:
    """Yield a sentence for each kind of suspect row, or one that says that there is none."""
    if rows.nonfinite:
        yield Sentence(f"NaN or infinity in {_format_rows(rows.nonfinite, 'row')}.", "error")
    if rows.untrained:
        count = format_count(count_rows(rows.untrained), _choose_noun(tensor, rows))
        yield Sentence(f"Likely never trained: {count} ({', '.join(map(format_range, rows.untrained))}).", "warning")
    elif rows.zero:
        yield Sentence(f"{_format_rows(rows.zero, 'row')}, all zeros.", "warning")
    elif rows.untrained is None or rows.caveat:
        yield Sentence("No row is all zeros.", "good")
    else:
        yield Sentence("No row is zero, in a tight cluster, or as it was initialised.", "good")


def list_smallest_nonzero(rows: NotableRows) -> list[tuple[int, float]]:
    return rows.smallest if rows.smallest_nonzero is None else rows.smallest_nonzero


def compute_typical_norm(tensor: ScanRow, rows: NotableRows) -> float:
    """Return the root mean square of the norms of the rows that are not zero."""
    nonzero_count = _get_row_count(tensor) - count_rows(rows.zero)
    return (tensor.l2 or 0.0) / math.sqrt(max(1, nonzero_count))


def _get_row_count(tensor: ScanRow) -> int:
    return tensor.shape[0] if tensor.shape else 0


def _format_rows(ranges: Sequence[tuple[int, int]], noun: str) -> str:
    """Return a text such as `3 tokens (0, 8-9)`."""
    return f"{format_count(count_rows(ranges), noun)} ({_format_ranges(ranges)})"


def _format_ranges(ranges: Sequence[tuple[int, int]]) -> str:
    """Return the first and the last few ranges, each from its first row to its last."""
    if len(ranges) > _MAX_LISTED_RANGES:
        half = _MAX_LISTED_RANGES // 2
        return f"{_format_ranges(ranges[:half])}, ..., {_format_ranges(ranges[-half:])}"
    return ", ".join(map(format_range, ranges))


def format_range(rows: tuple[int, int]) -> str:
    start, stop = rows
    return str(start) if stop - start == 1 else f"{start}-{stop - 1}"
