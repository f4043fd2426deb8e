"""The row that `verify` gives for each tensor, and the verdict on them all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from ckptool.figures import format_count
from ckptool.jobs.report import Verdict
from ckptool.tensors.selection import Shape

Status: TypeAlias = Literal["ok", "unchecked", "corrupt", "missing", "extra", "error"]

_DAMAGE_STATUSES = ("corrupt", "missing", "extra")
_WORDS_FOR_STATUS = {status: status for status in ("ok", "unchecked", *_DAMAGE_STATUSES)} | {"error": "not examined"}


class VerifyRow(Struct, omit_defaults=True, gc=False):
    """The status of one tensor, or a fault that is no one tensor's."""

    checkpoint: str
    name: str | None
    """This is None for what concerns a whole file."""
    status: Status
    """`extra` is a tensor that the index or manifest lacks; `error` is one that could not be examined."""
    dtype: str | None = None
    shape: Shape | None = None
    reads_as: str | None = None
    """The dtype of the digested bytes, where it is not the stored one."""
    digest: str | None = None
    error: str | None = None


def count_statuses(rows: Sequence[VerifyRow]) -> str:
    """Return how many tensors have each status, and how many faults concern a whole file."""
    counts: Counter[str] = Counter(row.status for row in rows if row.name is not None)
    text = format_count(counts.total(), "tensor")
    if parts := [f"{counts[status]:,} {words}" for status, words in _WORDS_FOR_STATUS.items() if counts[status]]:
        text += f": {', '.join(parts)}"
    if file_faults := len(rows) - counts.total():
        text += f"; {format_count(file_faults, 'fault')} outside any tensor"
    return text


def judge_verify(rows: Sequence[VerifyRow]) -> Verdict:
    """Return whether the tensors are damaged. Values that no checksum covers are never called intact."""
    statuses = {row.status for row in rows}
    is_damaged = not statuses.isdisjoint(_DAMAGE_STATUSES)
    if is_damaged:
        finding = "Damaged"
    elif "error" in statuses or not rows:
        finding = "Undecided"
    elif "unchecked" in statuses:
        finding = f"Sound in structure, but no checksum covers {'some of ' if 'ok' in statuses else ''}the values"
    else:
        finding = "Intact"
    text = f"{finding}. {count_statuses(rows)}"
    return Verdict.of(text, has_error="error" in statuses, has_gap=not rows, has_finding=is_damaged)
