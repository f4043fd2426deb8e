"""The verdict of `diff --match`: whether B is a right conversion of A."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from ckptool.jobs.diff.row import WORDS_FOR_STATUS, DiffRow
from ckptool.jobs.report import Verdict
from ckptool.notes import Note
from ckptool.text import format_count

_WORDS_FOR_EXCUSE = {
    "buffer": ("buffer", "buffers or constants"),
    "training": ("tensor of training state", "tensors of training state"),
    "padding": ("run of padding rows", "runs of padding rows"),
    "tied": ("tied copy", "tied copies"),
    "pooler": ("tensor of an unused pooler", "tensors of an unused pooler"),
    "head": ("tensor of a head for masked tokens", "tensors of a head for masked tokens"),
    "lookup": ("embedding or its output", "embeddings and their constant outputs"),
    "folded": ("tensor of a folded batch norm", "tensors of folded batch norms"),
    "untrained": ("untrained norm or bias", "untrained norms and biases, of which both have the same"),
}


def judge_conversion(rows: Sequence[DiffRow], remarks: Sequence[str] = ()) -> Verdict:
    """Return whether every weight has its partner, and no pair differs beyond rounding.

    `remarks` are sentences, without their full stops, that end the verdict.
    """
    statuses: Counter[str] = Counter(row.status for row in rows)
    faults = _describe_faults(rows)
    if faults:
        text = f"Different: {faults}"
    elif statuses["error"]:
        text = f"Undecided: {statuses['error']:,} could not be read"
    elif not any(row.count for row in rows):
        return Verdict.of("Undecided: there is no value to compare", has_gap=True)
    elif statuses["changed"]:
        text = f"Same but for rounding: {statuses['changed']:,} rounded, {statuses['same']:,} same"
    else:
        how = "within the tolerances" if any(row.max_abs for row in rows) else "in every value"
        text = f"Same: {format_count(statuses['same'], 'tensor')} equal {how}"
    if faults and statuses["error"]:
        text += f", and {statuses['error']:,} could not be read"
    sentences = [text, *_describe_excused(rows), *remarks]
    return Verdict.of(". ".join(sentences), has_error=bool(statuses["error"]), has_finding=bool(faults))


def _describe_faults(rows: Sequence[DiffRow]) -> str:
    """Return how many rows have each fault, and the first of each, since a log of CI may show this line alone."""
    names_of_fault = defaultdict(list)
    for row in rows:
        if fault := name_fault(row):
            names_of_fault[fault].append(row.name)
    return ", ".join(f"{len(names):,} {fault} ({_name_first(names)})" for fault, names in names_of_fault.items())


def _describe_excused(rows: Sequence[DiffRow]) -> list[str]:
    """Return the sentence on the tensors that need no partner, if there are any."""
    names_of_reason = defaultdict(list)
    for row in rows:
        if row.excused:
            names_of_reason[row.excused].append(row.name)
    kinds = []
    for reason, names in names_of_reason.items():
        one, several = _WORDS_FOR_EXCUSE[reason]
        kinds.append(f"1 {one} ({_name_first(names)})" if len(names) == 1 else f"{len(names):,} {several}")
    return [f"Needing no partner, and not compared: {', '.join(kinds)}"] if kinds else []


def _name_first(names: list[str | None]) -> str:
    return f'"{names[0]}"' + (", ..." if len(names) > 1 else "")


def name_fault(row: DiffRow) -> str | None:
    """Return the words under which the verdict counts a row that makes the conversion wrong, or None for any other."""
    if row.lacks_update:
        return "without the right update"
    if row.odd_layout:
        return "in an odd layout"
    if row.status in ("same", "error") or row.within_rounding is True or row.excused:
        return None
    return "changed beyond rounding" if row.status == "changed" else WORDS_FOR_STATUS[row.status]


def describe_odd_layouts(rows: Sequence[DiffRow]) -> list[Note]:
    """Return a warning for each matched tensor whose layout departs from that of its like."""
    odd_rows = [row for row in rows if row.odd_layout]
    return [Note(f'"{row.name}" has an odd layout in B: {row.odd_layout}', is_warning=True) for row in odd_rows]
