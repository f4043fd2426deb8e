"""Sums up the rows of `scan` in one sentence."""

from collections.abc import Sequence

from ckptool.figures import format_count, format_short_count
from ckptool.jobs.report import Verdict
from ckptool.jobs.scan.row import ScanRow


def judge_scan(rows: Sequence[ScanRow], *, check: bool) -> Verdict:
    """Return how much was examined, and what was found in it."""
    examined = [row for row in rows if row.nan is not None and not row.error]
    elements = sum(row.count or 0 for row in examined)
    nonfinite = [row for row in examined if row.is_finding]
    errors = sum(bool(row.error) for row in rows)
    undecoded = sum(row.is_undecoded and not row.error for row in rows)

    if nonfinite:
        where = f" of {nonfinite[0].checkpoint}" if rows[0].checkpoint != rows[-1].checkpoint else ""
        findings = [f'NaN or infinity in {len(nonfinite):,}, first in "{nonfinite[0].name}"{where}']
    elif elements:
        findings = ["no NaN or infinity in those" if errors or undecoded else "no NaN or infinity"]
    else:
        findings = ["no value was examined"]
    if unset_scores := sum(row.is_unset_best_score for row in examined):
        findings[0] += f", apart from {format_count(unset_scores, 'trainer scalar')}"
    if zero_tensors := sum(row.is_all_zeros for row in examined):
        findings.append(f"{zero_tensors:,} all zeros")
    if undecoded:
        findings.append(f"{undecoded:,} more cannot be decoded")
    if errors:
        findings.append(format_count(errors, "error"))
    text = f"{format_count(len(examined), 'tensor')}, {format_short_count(elements)} elements: {'; '.join(findings)}"
    return Verdict.of(
        text, has_error=bool(errors), has_gap=bool(undecoded) or not elements, has_finding=bool(nonfinite), check=check
    )
