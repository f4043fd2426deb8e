"""Prints the output of `ckptool diff`: its table, how far apart the two are and where, and its verdict."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from ckptool.jobs.diff.row import WORDS_FOR_STATUS, DiffRow
from ckptool.jobs.diff.totals import add_up_distances, total_report
from ckptool.jobs.grouping import Grouping, drop_numbers, fold_names, format_common_name
from ckptool.jobs.report import Report, RowOrder
from ckptool.render.columns import NAME, Column, Row, format_fields, format_floats, write_rows
from ckptool.render.messages import format_message, print_errors_and_notes, print_verdict
from ckptool.render.tables import iter_paragraph_lines, iter_report_table
from ckptool.render.terminal import Form, apply_style, write_lines
from ckptool.render.wrapping import wrap_text
from ckptool.tensors.names import group_by
from ckptool.text import (
    escape,
    format_count,
    format_number,
    format_percent,
    format_shape,
    quote_for_shell,
    selection_label,
)

_NOTABLE_NORM_RATIO = 1.5
_CELLS_OF_STRINGS = 6
"""Strings are only equal or unequal, so their row ends before the column `rel L2`."""

_MAX_NAMED_OF_A_KIND = 5
_MEASURES_OF_CHANGE = ("rel_l2", "l2_diff", "max_abs", "changed", "changed_tensors")

_FULL_BAR_CHARACTERS = 8
_PARTIAL_BLOCKS = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"]
"""The block at position `n` fills `n` eighths of a character."""


def _format_dtypes(row: DiffRow) -> str:
    """Return the tensor's dtype, or both with an arrow between them if A's and B's differ."""
    if row.dtype_a and row.dtype_b and row.dtype_a != row.dtype_b:
        return f"{row.dtype_a} -> {row.dtype_b}"
    if row.tensors and isinstance(row.changed, int) and not (row.dtype_a and row.dtype_b):
        return f"{row.dtype_a or 'mixed'} -> {row.dtype_b or 'mixed'}" if row.dtype_a or row.dtype_b else "mixed"
    return row.dtype_a or row.dtype_b or ""


def _format_tensors(row: DiffRow) -> str:
    """Return how many tensors a group has, and how many of them changed if only some did."""
    if row.changed_tensors and row.changed_tensors != row.tensors:
        return f"{row.changed_tensors:,} of {row.tensors:,}"
    return f"{row.tensors:,}" if row.tensors else ""


def _describe_shapes(row: DiffRow) -> str:
    """Return the tensor's shape on each side that has it."""
    return " -> ".join(format_shape(shape) for shape in (row.shape_a, row.shape_b) if shape is not None)


def _format_share(row: DiffRow) -> str:
    return format_percent(row.changed, row.count) if isinstance(row.changed, int) and isinstance(row.count, int) else ""


def _format_max_abs(max_abs: object) -> str:
    return format_number(max_abs if isinstance(max_abs, float) else None)


def _draw_bar(rel_l2: float) -> str:
    """Return a bar with a character for each factor of ten. It is full when the difference is as large as B."""
    length = _FULL_BAR_CHARACTERS + math.log10(min(1.0, rel_l2)) if rel_l2 else 0
    eighths = max(1, round(8 * length))
    full_blocks, remaining_eighths = divmod(eighths, 8)
    return "█" * full_blocks + _PARTIAL_BLOCKS[remaining_eighths]


def _format_cosine(row: DiffRow) -> str:
    """Return a row's cosine to four decimals, or `-` if it has none."""
    return f"{row.cosine:.4f}" if isinstance(row.cosine, float) else "-"


_COLUMNS = [
    NAME,
    Column("dtype", _format_dtypes, cell=escape, drop_priority=3),
    *(Column(key, pipe=format_fields) for key in ("status", "dtype_a", "dtype_b", "shape_a", "shape_b")),
    Column("changed", cell=lambda count: f"{count or 0:,}", pipe=format_fields, align_right=True),
    Column("share", _format_share, cell=str, align_right=True, drop_priority=4),
    Column("max abs", "max_abs", cell=_format_max_abs, pipe=format_floats, align_right=True),
    Column("at", "where", cell=format_shape, drop_priority=2),
    Column("rel L2", "rel_l2", cell=lambda ratio: f"{ratio or 0:.2g}", pipe=format_floats, align_right=True),
    Column("where", pipe=format_fields),
    Column("cosine", _format_cosine, cell=str, align_right=True, drop_priority=1),
    Column("", "rel_l2", cell=_draw_bar, drop_priority=2),
]
_GROUP_COLUMNS = [
    NAME,
    Column("tensors", _format_tensors, cell=str, align_right=True),
    *(
        column._replace(drop_priority=5) if column.title == "changed" else column
        for column in _COLUMNS[1:]
        if column.title != "at"
    ),
    *(Column(key, pipe=format_fields) for key in ("tensors", "changed_tensors")),
]
_KEY_WORDS = {
    "only_b": "missing",
    "only_a": "unexpected",
    "shape": "other shape",
    "error": "not compared",
    "same": "same",
}
"""The words of `load_state_dict`, for a checkpoint A and a model B."""
_KEY_COLUMNS = [
    NAME,
    Column("status", cell=_KEY_WORDS.__getitem__),
    Column("tensors", cell="{:,}".format, align_right=True, drop_priority=2),
    Column("shape", _describe_shapes, cell=str),
]


def print_report(
    rows: Report[DiffRow], order: RowOrder, form: Form, *, is_matched: bool, grouping: Grouping, shows_all: bool
) -> None:
    """Print the rows or groups that `order` keeps, and then the errors and the verdict of all."""
    totals = total_report(rows, grouping)
    columns = _GROUP_COLUMNS if grouping else _COLUMNS
    if form == "table":
        # Rows that are merely rounded would bury the rest, unless they are ranked or added up.
        listed = _list_for_table(totals, shows_all=shows_all, shows_rounded=bool(order.sort or grouping))
        if shown := order.apply(listed):
            annotate = partial(_annotate, shows_all=shows_all)
            write_lines(iter_report_table(shown, columns, annotate, omitted=len(listed) - len(shown)))
    else:
        write_rows(order.apply(totals), DiffRow, columns, form)
    print_errors_and_notes(rows, form)
    if form == "table":
        iter_lines = _iter_conversion_lines if is_matched else _iter_summary_lines
        write_lines(iter_lines(rows, totals, order.sort))
    print_verdict(rows.outcome, after_table=form == "table")


def print_keys_report(
    rows: Report[DiffRow], order: RowOrder, form: Form, *, grouping: Grouping, shows_all: bool
) -> None:
    """Print the names and shapes that differ, then the causes and what mends them, and the verdict."""
    totals = total_report(rows, grouping)
    if form != "table":
        write_rows(order.apply(totals), DiffRow, _GROUP_COLUMNS if grouping else _COLUMNS, form)
    elif folded := _fold_layers(_list_for_table(totals, shows_all=shows_all, shows_rounded=True)):
        shown = order.apply(folded)
        write_lines(iter_report_table(shown, _KEY_COLUMNS, _annotate_key, omitted=len(folded) - len(shown)))
    print_errors_and_notes(rows, form)
    if form == "table":
        write_lines(_iter_cause_lines(rows))
    else:
        for rule in rows.renames:
            print(f"--rename {quote_for_shell(rule)}", file=sys.stderr)
    print_verdict(rows.outcome, after_table=form == "table")


def _fold_layers(rows: list[DiffRow]) -> list[DiffRow]:
    """Return one row for all that are alike but for their layers' numbers. Dtypes do not count in loading."""
    groups = group_by(rows, lambda row: (row.status, row.index, row.shape_a, row.shape_b, drop_numbers(str(row.name))))
    folded = []
    for group in groups.values():
        name = format_common_name(str(row.name) for row in group)
        count = sum(row.tensors or 1 for row in group)
        folded.append(replace(group[0], name=name, count=count, tensors=count))
    return sorted(folded, key=lambda row: list(_KEY_WORDS).index(row.status))


def _annotate_key(row: DiffRow, cells: Sequence[str]) -> Row:
    return Row(cells, style="error" if row.error else None)


def _iter_cause_lines(rows: Report[DiffRow]) -> Iterator[str]:
    if rows.row_notes:
        yield ""
    for note in rows.row_notes:
        yield from wrap_text(f"- {format_message(note.text)}")
    if rows.command:
        yield ""
        yield "To mend what a new file can:"
        yield apply_style(f"  {rows.command}", "accent")
    if rows.row_notes:
        yield ""


def _list_for_table(rows: list[DiffRow], *, shows_all: bool, shows_rounded: bool) -> list[DiffRow]:
    named = [row for row in rows if row.name is not None]
    if shows_all:
        return named
    differing = [row for row in named if row.status != "same" and not row.excused]
    return [row for row in differing if shows_rounded or row.within_rounding is not True]


def _annotate(row: DiffRow, cells: Sequence[str], *, shows_all: bool) -> Row:
    if row.status == "setting":
        return Row(cells[:2], style="warning", remark=escape(f"setting {row.value_a} -> {row.value_b}"))
    if row.status == "shape":
        return Row(
            cells[:2],
            style="warning",
            remark=f"shape {_describe_shapes(row) or 'differs'}",
            details=_describe_partner(row),
        )
    if row.excused:
        return Row(cells[:2], style="dim", remark=f"{WORDS_FOR_STATUS[row.status]}, needs no partner ({row.excused})")
    if not isinstance(row.changed, int):  # The values were not compared.
        return Row(cells[:2], style="error" if row.error else "warning", remark=WORDS_FOR_STATUS[row.status])
    if row.status == "same":
        return Row(cells[:2], style="dim", remark="same", details=_describe_partner(row))
    if row.max_abs is None:  # The values are strings.
        cells = cells[:_CELLS_OF_STRINGS]
    details = _describe_partner(row)
    if row.tensors and row.within_rounding is False:
        details.append("not all within rounding")
    if shows_all:
        details += [f"same: {escape(name)}" for name in fold_names(row.unchanged or ())]
    return Row(cells, remark=_describe_scale(row), details=details)


def _describe_partner(row: DiffRow) -> list[str]:
    """Return a line with the name and the layout that a matched tensor has in B, unless both are as in A."""
    parts = []
    if isinstance(row.name_b, str) and (row.name_b, row.index_b or row.index) != (row.name, row.index):
        parts.append(selection_label(row.name_b, row.index_b))
    if isinstance(row.layout, str) and row.layout != "same":
        parts.append(row.part or row.layout)
    return [f"in B: {', '.join(parts)}"] if parts else []


def _iter_summary_lines(rows: list[DiffRow], totals: list[DiffRow], sort: str | None) -> Iterator[str]:
    """Yield the overall distance, and the tensor or group that changed most. In a sorted table, that is the top row.

    If any weight has changed, the weights are set apart, since a step counter would drown them out.
    """
    measured = [row for row in rows if isinstance(row.l2_diff, float)]
    weights = [row for row in measured if row.role == "weight"]
    is_about_weights = len(weights) < len(measured) and any(row.status == "changed" for row in weights)
    changed = [row for row in totals if row.status == "changed"]
    if not any(row.status == "changed" for row in measured):
        return
    distance = _format_overall_distance(weights if is_about_weights else measured)
    yield from iter_paragraph_lines(f"{'All weights' if is_about_weights else 'Overall'}: {distance}")
    top = _rank(changed, sort)[0]
    changed_weights = [row for row in changed if row.role in ("weight", None)] if is_about_weights else []
    if not changed_weights or (sort and top not in changed_weights):
        yield from _iter_top_lines("Changed most:", top, sort)
    if changed_weights and (sort in (None, *_MEASURES_OF_CHANGE) or top in changed_weights):
        yield from _iter_top_lines("Weight that changed most:", _rank(changed_weights, sort)[0], sort)


def _rank(rows: list[DiffRow], sort: str | None) -> list[DiffRow]:
    """Return the rows in the order of the table, or by `rel_l2` if that is not sorted."""
    return RowOrder(DiffRow, sort=sort or "rel_l2").apply(rows)


def _iter_top_lines(label: str, row: DiffRow, sort: str | None, prefix: str = "") -> Iterator[str]:
    """Name the first of some ranked rows, with the figure that has put it there."""
    description = prefix + describe_change(row)
    if sort not in (None, "rel_l2") and isinstance(figure := getattr(row, str(sort)), int | float):
        description = f"{sort} {f'{figure:,}' if isinstance(figure, int) else format_number(figure)}, {description}"
    if sort not in (None, *_MEASURES_OF_CHANGE):
        label = "First of the changed:"
    return _iter_tensor_lines(label, row, description)


def _iter_conversion_lines(rows: list[DiffRow], totals: list[DiffRow], sort: str | None) -> Iterator[str]:
    """Yield what was paired, the overall distance, and the pairs that are wrong."""
    paired_count = sum(1 for row in rows if row.dtype_a and row.dtype_b)
    layouts = Counter(row.layout for row in rows if row.layout and row.layout != "same")
    undone = ", ".join(f"{count:,} {layout}" for layout, count in layouts.most_common())
    yield f"Paired {format_count(paired_count, 'tensor')}" + (f": {undone}" if undone else "")
    if any(row.status == "changed" for row in rows):
        yield from iter_paragraph_lines(f"Overall: {_format_overall_distance(rows)}")
    if rounded := [row for row in totals if row.within_rounding is True]:
        worst = _rank(rounded, sort)[0]
        is_widened = worst.dtype_b in ("float32", "float64") and worst.dtype_a != "float64"
        rounded_to = worst.dtype_a if is_widened else worst.dtype_b
        yield from _iter_top_lines("Rounded most:", worst, sort, prefix=f"{rounded_to or 'mixed'}, ")

    resized = [row for row in rows if row.status == "shape"]
    changed = [row for row in rows if row.status == "changed" and row.within_rounding is not True]
    changed = _rank(changed, sort)
    odd = [row for row in rows if row.odd_layout]
    yield from _iter_findings("Other shape:", [(row, _describe_shapes(row)) for row in resized])
    yield from _iter_findings("Changed:", [(row, _describe_damage(row)) for row in changed])
    yield from _iter_findings("Odd layout:", [(row, str(row.odd_layout)) for row in odd])


def _iter_findings(label: str, findings: list[tuple[DiffRow, str]]) -> Iterator[str]:
    for row, description in findings[:_MAX_NAMED_OF_A_KIND]:
        yield from _iter_tensor_lines(label, row, description)
    if len(findings) > _MAX_NAMED_OF_A_KIND:
        yield from iter_paragraph_lines(f"... and {len(findings) - _MAX_NAMED_OF_A_KIND:,} more", "dim")


def _describe_damage(row: DiffRow) -> str:
    """Return how a pair differs. A change that keeps the norm to six digits has most likely only moved the values."""
    if isinstance(row.l2_a, float) and isinstance(row.l2_b, float) and isinstance(row.cosine, float):
        is_reordered = -0.999 < row.cosine < 0.9 and math.isclose(row.l2_a, row.l2_b, rel_tol=1e-6)
        if is_reordered:
            return "the same norm, so the values may be in another order"
    return describe_change(row)


def _format_overall_distance(rows: list[DiffRow]) -> str:
    """Return the distance between all the compared values of `rows`, as if they were one tensor."""
    finite = [row for row in rows if row.l2_diff != math.inf]
    total = DiffRow(None, "changed", None, None, None, None)
    add_up_distances(total, finite)
    figures = f"distance {total.l2_diff or 0:.4g}, rel L2 {total.rel_l2 or 0:.2g}"
    if left_out_count := len(rows) - len(finite):
        return f"{figures}, besides {format_count(left_out_count, 'non-finite tensor')}"
    return f"{figures} (L2 of A {total.l2_a or 0:.4g}, of B {total.l2_b or 0:.4g})"


def _iter_tensor_lines(label: str, row: DiffRow, description: str) -> Iterator[str]:
    """Yield a label, a tensor's name and its description, on as few lines as the terminal allows."""
    return iter_paragraph_lines(f"{label} {selection_label(row.name or '', row.index)}: {escape(description)}")


def describe_change(row: DiffRow) -> str:
    """Return in a few words how a changed tensor differs."""
    if row.max_abs == math.inf:
        return "NaN or infinity on one side"
    if not isinstance(row.rel_l2, float):
        return "changed"
    size = _describe_scale(row) or f"rel L2 {row.rel_l2:.2g}"
    return f"{size}, cosine {_format_cosine(row)}" if isinstance(row.cosine, float) else size


def _describe_scale(row: DiffRow) -> str:
    """Return what `rel_l2` hides or blurs: that one side is many times as large, or all zero."""
    if not (isinstance(row.l2_a, float) and isinstance(row.l2_b, float)) or row.max_abs == math.inf:
        return ""
    smaller, larger = sorted((row.l2_a, row.l2_b))
    if larger <= smaller * _NOTABLE_NORM_RATIO:
        return ""
    larger_side, smaller_side = ("A", "B") if row.l2_a > row.l2_b else ("B", "A")
    if not smaller:
        return f"{smaller_side} is all zero"
    ratio = larger / smaller
    rounded = f"{ratio:.2g}"
    times = f"{float(rounded):,.0f}" if 10 <= ratio < 1e12 else rounded
    return f"{larger_side} is {times} times as large"
