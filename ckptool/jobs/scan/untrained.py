"""Puts into words what `scan(rows=True)` found, and so answers which tokens were never trained."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from ckptool.jobs.scan.notable_rows import NotableRows
from ckptool.jobs.scan.row import ScanRow
from ckptool.notes import Note
from ckptool.text import format_count

_TOKEN_TABLE = re.compile(
    r"embed_(tokens|in|out)|(word|tok|token)_?(embed|embd)|lm_head"
    r"|(^|[./])(wte|shared|embed|embeddings?)([./](weight|embeddings?)|$)|^output\.weight",
    re.IGNORECASE,
)
"""The names that frameworks give to a matrix with a row for each token."""
_NO_TOKEN_TABLE = re.compile(r"lora_|pos(ition)?_?emb|patch_emb|[._/](dense|transform)[./]", re.IGNORECASE)
_MAX_DESCRIBED_TENSORS = 4
_MAX_LISTED_RANGES = 8
_SUSPECT_SHARE_OF_TYPICAL_NORM = 1 / 3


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
    name = tensor.name or ""
    is_weight_matrix = tensor.role == "weight" and len(tensor.shape or ()) == 2
    return is_weight_matrix and bool(_TOKEN_TABLE.search(name)) and not _NO_TOKEN_TABLE.search(name)


def _rank_by_interest(tensor: ScanRow, rows: NotableRows) -> tuple[bool, bool, bool, int]:
    """Return a key that is highest for a weight matrix with faulty rows, and then for the one with the most rows."""
    is_matrix = len(tensor.shape or ()) > 1
    return tensor.role == "weight", is_matrix, bool(rows.zero or rows.nonfinite), _get_row_count(tensor)


def iter_sentences(tensor: ScanRow, rows: NotableRows) -> Iterator[Sentence]:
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
        yield Sentence(f"NaN or infinity in {_format_rows(rows.nonfinite, noun)}.", "error")
    for finding in findings:
        yield Sentence(f"{lead}{finding}.", "warning")
    if not findings and is_token_table:
        yield Sentence("No sign of an untrained token: no row is all zeros, or far smaller than the rest.", "good")
    elif not findings:
        yield Sentence("No row is all zeros.", "good")


def _describe_small_rows(tensor: ScanRow, rows: NotableRows, noun: str) -> str | None:
    """Return a phrase on the rows whose norm is far below the typical one, or None if there are none."""
    max_l2 = _SUSPECT_SHARE_OF_TYPICAL_NORM * compute_typical_norm(tensor, rows)
    smallest = list_smallest_nonzero(rows)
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


def list_smallest_nonzero(rows: NotableRows) -> list[tuple[int, float]]:
    return rows.smallest if rows.smallest_nonzero is None else rows.smallest_nonzero


def compute_typical_norm(tensor: ScanRow, rows: NotableRows) -> float:
    """Return the root mean square of the norms of the rows that are not zero."""
    nonzero_count = _get_row_count(tensor) - count_rows(rows.zero)
    return (tensor.l2 or 0.0) / math.sqrt(max(1, nonzero_count))


def _get_row_count(tensor: ScanRow) -> int:
    return tensor.shape[0] if tensor.shape else 0


def count_rows(ranges: Sequence[tuple[int, int]]) -> int:
    return sum(stop - start for start, stop in ranges)


def _format_rows(ranges: Sequence[tuple[int, int]], noun: str) -> str:
    """Return a text such as `3 tokens (0, 8-9)`."""
    return f"{format_count(count_rows(ranges), noun)} ({_format_ranges(ranges)})"


def _format_ranges(ranges: Sequence[tuple[int, int]]) -> str:
    """Return the first and the last few ranges, each from its first row to its last."""
    if len(ranges) > _MAX_LISTED_RANGES:
        half = _MAX_LISTED_RANGES // 2
        return f"{_format_ranges(ranges[:half])}, ..., {_format_ranges(ranges[-half:])}"
    return ", ".join(str(start) if stop - start == 1 else f"{start}-{stop - 1}" for start, stop in ranges)
