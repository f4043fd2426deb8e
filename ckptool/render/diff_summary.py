"""Write the lines between the table of `ckptool diff` and its verdict: how far apart the two are, and where."""

import math
from collections import Counter
from collections.abc import Iterator

from ckptool.figures import format_count
from ckptool.jobs.diff.row import DiffRow, divide_by_norm
from ckptool.render.diff_figures import describe_change, describe_shapes
from ckptool.render.tables import iter_paragraph_lines
from ckptool.text import escape, selection_label

_MAX_NAMED_OF_A_KIND = 5


def iter_summary_lines(rows: list[DiffRow]) -> Iterator[str]:
    """Yield the overall distance and the tensor that changed most.

    If any weight has changed, both are about the weights alone, which a step counter would drown out.
    """
    measured = [row for row in rows if isinstance(row.l2_diff, float)]
    weights = [row for row in measured if row.role == "weight"]
    is_about_weights = len(weights) < len(measured) and any(row.status == "changed" for row in weights)
    if is_about_weights:
        measured = weights
    changed = [row for row in measured if row.status == "changed"]
    if changed:
        yield from iter_paragraph_lines(
            f"{'All weights' if is_about_weights else 'Overall'}: {_format_overall_distance(measured)}"
        )
        worst = max(changed, key=_measure_change)
        label = "Weight that changed most:" if is_about_weights else "Changed most:"
        yield from _iter_tensor_lines(label, worst, describe_change(worst))


def iter_conversion_lines(rows: list[DiffRow]) -> Iterator[str]:
    """Yield what was paired, the overall distance, and the pairs that are wrong."""
    paired_count = sum(1 for row in rows if row.dtype_a and row.dtype_b)
    layouts = Counter(row.layout for row in rows if row.layout and row.layout != "same")
    undone = ", ".join(f"{count:,} {layout}" for layout, count in layouts.most_common())
    yield f"Paired {format_count(paired_count, 'tensor')}" + (f": {undone}" if undone else "")
    if any(row.status == "changed" for row in rows):
        yield from iter_paragraph_lines(f"Overall: {_format_overall_distance(rows)}")
    if rounded := [row for row in rows if row.within_rounding is True]:
        worst = max(rounded, key=_measure_change)
        yield from _iter_tensor_lines("Rounded most:", worst, f"{worst.dtype_b}, {describe_change(worst)}")

    resized = [row for row in rows if row.status == "shape"]
    changed = [row for row in rows if row.status == "changed" and row.within_rounding is not True]
    changed.sort(key=_measure_change, reverse=True)
    odd = [row for row in rows if row.odd_layout]
    yield from _iter_findings("Other shape:", [(row, describe_shapes(row)) for row in resized])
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


def _measure_change(row: DiffRow) -> float:
    """Return the distance over the smaller norm, so that a tensor ranks the same whether it grew in A or in B.

    A tensor that is all zero on one side, as a fresh bias is, has changed by exactly its own size.
    """
    if not (isinstance(row.l2_diff, float) and isinstance(row.l2_a, float) and isinstance(row.l2_b, float)):
        return math.inf
    smaller, larger = sorted((row.l2_a, row.l2_b))
    return divide_by_norm(row.l2_diff, smaller or larger)


def _format_overall_distance(rows: list[DiffRow]) -> str:
    """Return the distance between all the compared values of `rows`, as if they were one tensor."""
    distance = norm_a = norm_b = 0.0
    left_out_count = 0
    for row in rows:
        if row.l2_diff == math.inf:
            left_out_count += 1
        elif isinstance(row.l2_diff, float) and isinstance(row.l2_a, float) and isinstance(row.l2_b, float):
            distance = math.hypot(distance, row.l2_diff)
            norm_a = math.hypot(norm_a, row.l2_a)
            norm_b = math.hypot(norm_b, row.l2_b)
    figures = f"distance {distance:.4g}, rel L2 {divide_by_norm(distance, norm_b):.2g}"
    if left_out_count:
        return f"{figures}, besides {format_count(left_out_count, 'non-finite tensor')}"
    return f"{figures} (L2 of A {norm_a:.4g}, of B {norm_b:.4g})"


def _iter_tensor_lines(label: str, row: DiffRow, description: str) -> Iterator[str]:
    """Yield a label, a tensor's name and its description, on as few lines as the terminal allows."""
    return iter_paragraph_lines(f"{label} {selection_label(row.name or '', row.index)}: {escape(description)}")
