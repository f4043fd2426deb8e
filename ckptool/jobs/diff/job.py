"""The public function `diff`, and the order in which it does its work."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping

from ckptool import notes
from ckptool.discovery.model_options import ModelOptions
from ckptool.errors import CkptoolError, UsageError
from ckptool.jobs.diff.comparing import compare_all
from ckptool.jobs.diff.pairing import Pair, PairedNames, RowOrFailure, fail_row, line_up
from ckptool.jobs.diff.row import DiffRow, describe_odd_layouts, fill_in_figures, judge_diff, suggest_pairing
from ckptool.jobs.renaming import Renames
from ckptool.jobs.report import FailedRow, Report, RowOrder, list_errors
from ckptool.jobs.selections import start_shared_checks
from ckptool.jobs.warnings import drop_reported, warn_of_damage, warn_of_unused_excludes
from ckptool.pipeline import inputs
from ckptool.pipeline.engine import Engine, Run, start_job
from ckptool.pipeline.shared_checks import SharedChecks
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selected, Selectors
from ckptool.reader.targets import CheckpointLike, Target


@notes.kept_in_result
def diff(
    a: CheckpointLike,
    b: CheckpointLike,
    select: str | Iterable[str] = (),
    *,
    exclude: str | Iterable[str] = (),
    index: str | None = None,
    rename: str | Iterable[str] = (),
    transpose: str | Iterable[str] = (),
    match: bool = False,
    atol: float = 0.0,
    rtol: float = 0.0,
    role: str | Iterable[str] = (),
    join: Mapping[str, int] | None = None,
    dequantize: bool | None = None,
    adapter: str | os.PathLike[str] | None = None,
    sort: str | None = None,
    top: int | None = None,
    run: Run | None = None,
) -> Report[DiffRow]:
    """Return a row for each tensor of either. `rename` applies to A's names, and `select` to the names after that.

    `transpose` has globs for those names too, and swaps the last two axes of these tensors of A.
    `match` pairs the tensors that names do not, and undoes the layout in which a conversion has put their values.
    NaN equals NaN, and a value is unchanged when `|a - b| <= atol + rtol * |b|`. `adapter` applies to A alone.
    """
    order = RowOrder(DiffRow, sort=sort, top=top)
    selectors = Selectors.of(select, exclude, index, role)
    target_a = Target(a, ModelOptions.of(join=join, dequantize=dequantize, adapter=adapter).for_one_side())
    target_b = Target(b, ModelOptions.of(join=join, dequantize=dequantize).for_one_side())
    renames = Renames(rename)
    transposes = [transpose] if isinstance(transpose, str) else list(transpose)
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise UsageError("`atol=` and `rtol=` must be finite and at least 0")
    job = {
        "command": "diff",
        "checkpoints": [target_a, target_b],
        "selection": selectors,
        "rename": renames.rules,
        "atol": float(atol),
        "rtol": float(rtol),
        "transpose": transposes,
        "match": bool(match),
    }
    with start_job(run, job, may_use_cluster=True) as engine:
        checkpoints = (
            inputs.open_pinned(engine.journal, "a", target_a),
            inputs.open_pinned(engine.journal, "b", target_b),
        )
        if join and not any(checkpoint.source.join for checkpoint in checkpoints):
            raise UsageError("`join=` needs the files of several ranks, but neither checkpoint has them")
        names = PairedNames(*checkpoints, renames, transposes)
        if match:
            names.match(engine)
        selected = list(selectors.match(names))
        lined_up = [line_up(names, name, index) for name, index in selected]
        pairs = [item for item in lined_up if isinstance(item, Pair)]
        warn_of_unused_excludes(selectors.exclude, names)
        total_bytes = sum(pair.comparison.estimate_bytes() for pair in pairs)
        engine.progress.total_bytes = total_bytes
        engine.start_checkpoint(total_bytes)
        all_checks = _start_shared_checks(engine, *checkpoints, pairs)
        compared_rows = iter(_compare(engine, pairs, atol=atol, rtol=rtol, match=match))
        rows = [next(compared_rows) if isinstance(item, Pair) else item for item in lined_up]
        for checks in all_checks:
            mismatches = drop_reported([error for _, error in checks.finish()], list_errors(rows))
            rows += [_make_row_without_tensor(error) for error in mismatches]
        for checkpoint in checkpoints:
            inputs.require_local_files_unchanged(checkpoint)
            if checkpoint.listing_error and selectors.is_open_ended(names):
                rows.append(_make_row_without_tensor(checkpoint.listing_error))
            warn_of_damage(checkpoint, reported=list_errors(rows))
        report: Report[DiffRow] = Report(rows)
        report.outcome = judge_diff(report, has_tolerance=bool(atol or rtol), is_matched=match)
        report.add_row_notes(describe_odd_layouts(report))
        if not match:
            report.notes += suggest_pairing(report)
        return order.apply(report)


def _start_shared_checks(engine: Engine, a: Checkpoint, b: Checkpoint, pairs: list[Pair]) -> list[SharedChecks]:
    selections_a = (Selected(pair.comparison.a, pair.comparison.selection_a, pair.row.index) for pair in pairs)
    selections_b = (Selected(pair.comparison.b, pair.comparison.selection_b, pair.row.index) for pair in pairs)
    return [
        start_shared_checks(engine, "checksums_a", a, selections_a),
        start_shared_checks(engine, "checksums_b", b, selections_b),
    ]


def _make_row_without_tensor(error: CkptoolError) -> FailedRow[DiffRow]:
    return FailedRow(DiffRow(None, "error", dtype_a=None, dtype_b=None, shape_a=None, shape_b=None), error)


def _compare(engine: Engine, pairs: list[Pair], *, atol: float, rtol: float, match: bool) -> list[RowOrFailure]:
    """Return the finished row of each pair."""
    differences = compare_all(engine, [pair.comparison for pair in pairs], atol=atol, rtol=rtol)
    rows: list[RowOrFailure] = []
    for pair, difference in zip(pairs, differences, strict=True):
        if isinstance(difference, CkptoolError):
            rows.append(fail_row(pair.row, difference))
        else:
            fill_in_figures(pair.row, pair.comparison, difference)
            rows.append(pair.row)
    if match:
        from ckptool.jobs.diff.matching.steps import mark_rounding

        mark_rounding([pair.row for pair in pairs], differences)
    return rows
