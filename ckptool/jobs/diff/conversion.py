"""The verdict of `diff --match`: whether B is a right conversion of A."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ckptool.jobs.diff.row import WORDS_FOR_STATUS, DiffRow, list_counts
from ckptool.jobs.report import Verdict
from ckptool.notes import Note
from ckptool.text import format_count


def judge_conversion(rows: Sequence[DiffRow], remarks: Sequence[str] = ()) -> Verdict:
    """Return whether every weight has its partner, and no pair differs beyond rounding.

    `remarks` are sentences, without their full stops, that end the verdict.
    """
    statuses: Counter[str] = Counter(row.status for row in rows)
    faults = list_counts(Counter(fault for row in rows if (fault := name_fault(row))))
    if faults:
        text = f"Different: {faults}"
    elif statuses["error"]:
        text = f"Undecided: {statuses['error']:,} not compared"
    elif not any(row.count for row in rows):
        return Verdict.of("Undecided: there is no value to compare", has_gap=True)
    elif statuses["changed"]:
        text = f"Same but for rounding: {statuses['changed']:,} rounded, {statuses['same']:,} same"
    else:
        text = f"Same: {format_count(statuses['same'], 'tensor')} equal in every value"
    return Verdict.of(". ".join([text, *remarks]), has_error=bool(statuses["error"]), has_finding=bool(faults))


def name_fault(row: DiffRow) -> str | None:
    """Return the words under which the verdict counts a row that makes the conversion wrong, or None for any other."""
    if row.lacks_update:
        return "without the right update"
    if row.odd_layout:
        return "in an odd layout"
    if row.status in ("same", "error") or row.within_rounding is True:
        return None
    return "changed beyond rounding" if row.status == "changed" else WORDS_FOR_STATUS[row.status]


def describe_odd_layouts(rows: Sequence[DiffRow]) -> list[Note]:
    """Return a warning for each matched tensor whose layout departs from that of its like."""
    odd_rows = [row for row in rows if row.odd_layout]
    return [Note(f'"{row.name}" has an odd layout in B: {row.odd_layout}', is_warning=True) for row in odd_rows]
