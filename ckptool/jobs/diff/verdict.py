"""Sums up the rows of `diff` in one sentence."""

from collections import Counter
from collections.abc import Sequence

from ckptool.figures import format_count
from ckptool.jobs.diff.row import DiffRow
from ckptool.jobs.report import Verdict
from ckptool.notes import Note

WORDS_FOR_STATUS = {
    "changed": "changed",
    "shape": "of another shape",
    "only_a": "only in A",
    "only_b": "only in B",
    "error": "not compared",
    "same": "same",
}


def judge_diff(rows: Sequence[DiffRow], *, has_tolerance: bool, is_matched: bool) -> Verdict:
    """Return Same, Different or, if only what was not compared stands between, Undecided."""
    statuses: Counter[str] = Counter(row.status for row in rows)
    is_different = statuses["same"] + statuses["error"] < len(rows) or any(row.odd_layout for row in rows)
    if not (is_different or statuses["error"]):
        if not any(row.count for row in rows):
            return Verdict.of("Undecided: there is no value to compare", has_gap=True)
        how = "within the tolerances" if has_tolerance else "in every value"
        return Verdict.of(f"Same: {format_count(len(rows), 'tensor')} equal {how}")
    if is_matched:
        text = _describe_conversion(rows, statuses)
    else:
        counts = {words: statuses[status] for status, words in WORDS_FOR_STATUS.items()}
        text = f"{'Different' if is_different else 'Undecided'}: {_list_counts(counts)}"
    return Verdict.of(text, has_error=bool(statuses["error"]), has_finding=is_different)


def describe_odd_layouts(rows: Sequence[DiffRow]) -> list[Note]:
    """Return a warning for each matched tensor whose layout departs from that of its like."""
    odd_rows = [row for row in rows if row.odd_layout]
    return [Note(f'"{row.name}" has an odd layout in B: {row.odd_layout}', is_warning=True) for row in odd_rows]


def _describe_conversion(rows: Sequence[DiffRow], statuses: Counter[str]) -> str:
    """Return how a conversion differs from its original, with rounding set apart from other changes."""
    rounded = sum(row.within_rounding is True for row in rows)
    wrong_counts = {
        "changed beyond rounding" if rounded else "changed": statuses["changed"] - rounded,
        "in an odd layout": sum(bool(row.odd_layout) for row in rows),
        WORDS_FOR_STATUS["shape"]: statuses["shape"],
    }
    open_counts = {WORDS_FOR_STATUS[status]: statuses[status] for status in ("only_a", "only_b", "error")}
    findings = _list_counts(wrong_counts | open_counts)
    if any(wrong_counts.values()) or not any(row.dtype_a and row.dtype_b for row in rows):
        return f"Different: {findings}"
    if statuses["error"]:
        return f"Undecided: {findings}"
    if not findings:
        return f"Different only by rounding: {rounded:,} rounded, {statuses['same']:,} same"
    how = "differ only by rounding" if rounded else "agree"
    if any(row.role == "weight" for row in rows if row.status in ("only_a", "only_b")):
        return f"Incomplete: the pairs {how}, but there are {findings}"
    return f"The weights {how}. Other tensors: {findings}"


def _list_counts(count_of_words: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {words}" for words, count in count_of_words.items() if count)
