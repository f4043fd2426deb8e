"""Adds up the rows of `diff`. The figures of a group are those of its compared values, laid end to end."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Sequence
from typing import Any

from msgspec import UNSET

from ckptool.jobs.diff.row import DiffRow, divide_by_norm
from ckptool.jobs.grouping import Adder, Grouping
from ckptool.jobs.report import Report


def total_report(report: Report[DiffRow], grouping: Grouping) -> Report[DiffRow]:
    """Return the report with a row for each group. The verdict stays that of the tensors."""
    if not grouping:
        return report
    totals = copy.copy(report)
    totals[:] = grouping.apply(report, _DiffAdder())
    return totals


class _DiffAdder(Adder[DiffRow]):
    """Compared tensors add up, whether they changed or not. The others add up with those of their own status."""

    def get_name(self, row: DiffRow) -> str | None:
        return None if row.status in ("setting", "error") else row.name

    def get_module_key(self, row: DiffRow) -> Hashable:
        return "compared" if isinstance(row.changed, int) else row.status, row.excused

    def get_layer_key(self, row: DiffRow) -> Hashable:
        part = None if (row.index or "").isdigit() else row.index  # The layers of a stack are repeats too.
        return self.get_module_key(row), row.dtype_a, row.dtype_b, row.shape_a, row.shape_b, row.count, part

    def add_up(self, name: str, rows: Sequence[DiffRow], *, are_repeats: bool) -> DiffRow:
        total = DiffRow(name, rows[0].status, _get_shared(rows, "dtype_a"), _get_shared(rows, "dtype_b"), None, None)
        if are_repeats or len(rows) == 1:
            total.shape_a = rows[0].shape_a
            total.shape_b = rows[0].shape_b
        if are_repeats or name == rows[0].name:
            total.index = _get_shared(rows, "index")
        total.tensors = sum(row.tensors or 1 for row in rows)
        total.role = _get_shared(rows, "role")
        total.excused = rows[0].excused
        total.odd_layout = next((row.odd_layout for row in rows if row.odd_layout), None)
        total.update = next((row.update for row in rows if row.lacks_update), UNSET)
        if isinstance(rows[0].changed, int):
            _add_up_changes(total, rows)
            add_up_distances(total, rows)
        return total


def _get_shared(rows: Sequence[DiffRow], field: str) -> Any:
    """Return the value that all the rows have, or None if they differ."""
    values = {getattr(row, field) for row in rows}
    return values.pop() if len(values) == 1 else None


def _add_up_changes(total: DiffRow, rows: Sequence[DiffRow]) -> None:
    changed = [row for row in rows if row.status == "changed"]
    total.status = "changed" if changed else "same"
    total.count = sum(row.count or 0 for row in rows)
    total.changed = sum(row.changed or 0 for row in rows)
    total.changed_tensors = sum(row.changed_tensors or 1 for row in changed)
    if any(isinstance(row.within_rounding, bool) for row in changed):
        total.within_rounding = all(row.within_rounding is True for row in changed)
    if changed:
        unchanged: list[str] = []
        for row in rows:
            label = str(row.name) if row.index is None else f"{row.name}[{row.index}]"
            unchanged += [label] if row.status == "same" else row.unchanged or []
        total.unchanged = unchanged or None


def add_up_distances(total: DiffRow, rows: Sequence[DiffRow]) -> None:
    """Give `total` the norms, distances and cosine of all the numbers of `rows`. Strings have none."""
    measured = [row for row in rows if isinstance(row.l2_diff, float)]
    if not measured:
        total.max_abs = total.rel_l2 = total.cosine = total.l2_a = total.l2_b = total.l2_diff = None
        return
    total.max_abs = max(row.max_abs or 0.0 for row in measured)
    total.l2_a = norm_a = math.hypot(*(row.l2_a or 0.0 for row in measured))
    total.l2_b = norm_b = math.hypot(*(row.l2_b or 0.0 for row in measured))
    total.l2_diff = distance = math.hypot(*(row.l2_diff or 0.0 for row in measured))
    total.rel_l2 = divide_by_norm(distance, norm_b)
    total.cosine = None
    if 0 < norm_a < math.inf and 0 < norm_b < math.inf and distance < math.inf:
        # Each term is a row's dot product over the group's norms, in an order that cannot overflow.
        terms = [(row.cosine or 0.0) * ((row.l2_a or 0.0) / norm_a) * ((row.l2_b or 0.0) / norm_b) for row in measured]
        total.cosine = max(-1.0, min(1.0, math.fsum(terms))) if distance else 1.0
