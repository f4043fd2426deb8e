"""The row that `scan` makes of each tensor's summary, and the verdict on them all."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from msgspec import Struct

from ckptool.assembly.roles import guess_role
from ckptool.errors import CkptoolError
from ckptool.jobs.folds import Histogram
from ckptool.jobs.report import FailedRow, Verdict, abridge_result
from ckptool.jobs.scan.notable_rows import NotableRows, SummaryWithRows
from ckptool.kernels.moments import derive_l2_norm
from ckptool.kernels.statistics import Summary
from ckptool.reader.selectors import Selected
from ckptool.tensors.names import Role
from ckptool.tensors.selection import Shape, unravel
from ckptool.text import format_count, format_short_count


class ScanRow(Struct, omit_defaults=True, gc=False):
    """The statistics of one tensor. The figures are None for values that could not be read or decoded."""

    checkpoint: str
    name: str | None
    """None for an error that concerns no one tensor."""
    dtype: str | None
    shape: Shape | None
    count: int | None
    min: int | float | None
    max: int | float | None
    mean: float | None
    std: float | None
    zeros: int | None
    nan: int | None
    inf: int | None
    first_nonfinite: Shape | None
    l2: float | None
    """The L2 norm of the finite values. It is infinite only if it is too large for a float64."""
    abs_max: int | float | None
    """The largest magnitude among the finite values."""
    index: str | None = None
    """The index, if one is given. All the figures are then of that selection."""
    histogram: Histogram | None = None
    error: str | None = None
    role: Role | None = None
    rows: NotableRows | None = None
    """Only on request, for numbers that have a first axis."""

    __repr__ = abridge_result

    @property
    def is_unset_best_score(self) -> bool:
        """Whether it is an infinite scalar of the trainer's. A best loss starts so, and nothing is wrong with it."""
        return self.role == "trainer" and self.inf == self.count == 1 and self.index is None

    @property
    def is_all_zeros(self) -> bool:
        return bool(self.count) and self.zeros == self.count

    @property
    def is_undecoded(self) -> bool:
        """Whether it has numbers that were not examined. A TensorFlow variant is an opaque object, and has none."""
        return self.nan is None and self.count != 0 and self.dtype != "variant"

    @property
    def is_finding(self) -> bool:
        """Whether it has a NaN or an infinity that a healthy checkpoint would not have."""
        return bool(self.nan or self.inf) and not self.is_unset_best_score


def make_row(
    label: str, selected: Selected, result: Summary | SummaryWithRows | CkptoolError
) -> ScanRow | FailedRow[ScanRow]:
    """Return the row of a selection of the checkpoint that the report calls `label`."""
    summary, norms = (result.summary, result.norms) if isinstance(result, SummaryWithRows) else (result, None)
    tensor = selected.tensor
    shape = selected.selection.shape
    if isinstance(summary, CkptoolError) or (summary.moments is None and tensor.value_dtype is None):
        row = make_row_without_figures(label, tensor.name)
        row.dtype = tensor.entry.dtype
        row.shape = shape
        row.count = prod(shape)
        row.index = selected.index
        row.role = tensor.role
        return FailedRow(row, summary) if isinstance(summary, CkptoolError) else row
    # This runs once for each of very many small tensors, so it spares calls and passes the fields by position.
    low, high, moments = summary.min, summary.max, summary.moments
    if moments is None or low is None or high is None:
        mean = std = None
        abs_max = summary.abs_max
        l2 = None if abs_max is None else summary.l2_norm
    else:
        mean = moments.pivot + moments.offset
        std = moments.std
        abs_max = abs(high if high > -low else low)
        l2 = derive_l2_norm(summary.finite, mean, std)
    first_nonfinite = None if summary.first_nonfinite is None else unravel(summary.first_nonfinite, shape)
    row = ScanRow(
        label,
        tensor.name,
        tensor.entry.dtype,
        shape,
        prod(shape),
        low,
        high,
        mean,
        std,
        summary.zeros,
        summary.nan,
        summary.inf,
        first_nonfinite,
        l2,
        abs_max,
        selected.index,
    )
    row.role = tensor.role
    if norms is not None:
        row.rows = NotableRows.from_norms(norms, row_count=shape[0])
    return row


def make_row_without_figures(label: str, name: str | None) -> ScanRow:
    """Return the row of a tensor that was not read, or with no `name` that of a fault outside any tensor."""
    return ScanRow(
        checkpoint=label,
        name=name,
        dtype=None,
        shape=None,
        count=None,
        min=None,
        max=None,
        mean=None,
        std=None,
        zeros=None,
        nan=None,
        inf=None,
        first_nonfinite=None,
        l2=None,
        abs_max=None,
        role=None if name is None else guess_role(name),
    )


def judge_scan(rows: Sequence[ScanRow], *, check: bool) -> Verdict:
    """Return how much was examined, and what was found in it."""
    examined = [row for row in rows if row.nan is not None and not row.error]
    elements = sum(row.count or 0 for row in examined)
    suspects = [row for row in examined if row.nan or row.inf]
    nonfinite = [row for row in suspects if row.is_finding]
    unexamined = [row for row in rows if row.nan is None or row.error]
    errors = sum(bool(row.error) for row in unexamined)
    undecoded = sum(row.is_undecoded and not row.error for row in unexamined)

    if nonfinite:
        where = f" of {nonfinite[0].checkpoint}" if rows[0].checkpoint != rows[-1].checkpoint else ""
        findings = [f'NaN or infinity in {len(nonfinite):,}, first in "{nonfinite[0].name}"{where}']
    elif elements:
        findings = ["no NaN or infinity in those" if errors or undecoded else "no NaN or infinity"]
    else:
        findings = ["no value was examined"]
    if unset_scores := len(suspects) - len(nonfinite):
        findings[0] += f", apart from {format_count(unset_scores, 'trainer scalar')}"
    if zero_tensors := sum(row.is_all_zeros for row in examined if row.zeros):
        findings.append(f"{zero_tensors:,} all zeros")
    if undecoded:
        findings.append(f"{undecoded:,} more cannot be decoded")
    if errors:
        findings.append(format_count(errors, "error"))
    text = f"{format_count(len(examined), 'tensor')}, {format_short_count(elements)} elements: {'; '.join(findings)}"
    return Verdict.of(
        text, has_error=bool(errors), has_gap=bool(undecoded) or not elements, has_finding=bool(nonfinite), check=check
    )
