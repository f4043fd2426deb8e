"""The rows of a `diff` by value, and the order in which it does its work."""

from __future__ import annotations

from copy import copy
from functools import lru_cache
from math import prod

from msgspec import UNSET

from ckptool.errors import CkptoolError
from ckptool.jobs.diff.comparing import compare_all
from ckptool.jobs.diff.comparison import Comparison
from ckptool.jobs.diff.conversion import describe_odd_layouts, judge_conversion
from ckptool.jobs.diff.experts import mark_unchanged_experts
from ckptool.jobs.diff.keys import add_hints
from ckptool.jobs.diff.pairing import Pair, PairedNames, fail_row, line_up_parts
from ckptool.jobs.diff.rounding import is_within_rounding
from ckptool.jobs.diff.row import DiffRow, RowOrFailure, divide_by_norm, judge_diff, make_row_without_tensor
from ckptool.jobs.diff.settings import NOT_COMPARED, compare_settings
from ckptool.jobs.diff.update import check_update, mark_adapted
from ckptool.jobs.report import FailedRow, Report, list_errors
from ckptool.jobs.selections import start_shared_checks
from ckptool.jobs.warnings import drop_reported, warn_of_damage, warn_of_unused_excludes
from ckptool.kernels.comparison import Difference
from ckptool.pipeline import inputs
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.shared_checks import SharedChecks
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selected, Selectors
from ckptool.tensors.selection import unravel
from ckptool.text import format_count

_unravel_once = lru_cache(maxsize=4096)(unravel)
"""Small tensors have few places and shapes, so their rows share the indexes."""


def compare_values(
    engine: Engine, names: PairedNames, selectors: Selectors, *, atol: float, rtol: float, match: bool
) -> Report[DiffRow]:
    """Return the report on the selected tensors, with hints if their names do not line up."""
    if match:
        names.match(engine, selectors)
    selected = list(selectors.match(names))
    lined_up = [item for name, index in selected for item in line_up_parts(names, name, index)]
    pairs = [item for item in lined_up if isinstance(item, Pair)]
    warn_of_unused_excludes(selectors.exclude, names)
    adapted = mark_adapted(names.a, pairs)
    setting_rows: list[RowOrFailure] = []
    remarks = [NOT_COMPARED] if match else []
    if not selectors.include and selectors.index is None:
        setting_rows, remarks = compare_settings(names.a, names.b, is_conversion=match)
    total_bytes = sum(pair.comparison.estimate_bytes() for pair in (*pairs, *adapted))
    engine.progress.total_bytes = total_bytes
    engine.start_checkpoint(total_bytes)
    all_checks = _start_shared_checks(engine, names.a, names.b, pairs)
    compared_rows = iter(_compare(engine, pairs, atol=atol, rtol=rtol, match=match))
    rows = [next(compared_rows) if isinstance(item, Pair) else item for item in lined_up]
    if match:
        rows, changes = _allow_for_conversion(engine, names, rows, atol=atol, rtol=rtol)
        if left_out := len(set(names) - {name for name, _ in selected}):
            changes.append(f"Not selected: {format_count(left_out, 'tensor')}")
        if any(index is not None for _, index in selected):
            changes.append("Only a slice was compared")
        remarks = changes + remarks
    if adapted:
        finding, errors = check_update(engine, names.a, adapted)
        remarks.insert(0, finding)
        rows += [make_row_without_tensor(error) for error in drop_reported(errors, list_errors(rows))]
    for checks in all_checks:
        mismatches = drop_reported([error for _, error in checks.finish()], list_errors(rows))
        rows += [make_row_without_tensor(error) for error in mismatches]
    for checkpoint in (names.a, names.b):
        inputs.require_local_files_unchanged(checkpoint)
        if checkpoint.listing_error and selectors.is_open_ended(names):
            rows.append(make_row_without_tensor(checkpoint.listing_error))
        warn_of_damage(checkpoint, reported=list_errors(rows))
    report: Report[DiffRow] = Report(rows + setting_rows)
    report.outcome = (
        judge_conversion(report, remarks) if match else judge_diff(report, remarks, has_tolerance=bool(atol or rtol))
    )
    report.add_row_notes(describe_odd_layouts(report))
    if not match and len(pairs) < len(rows):
        add_hints(report, names, selectors)
    return report


def _start_shared_checks(engine: Engine, a: Checkpoint, b: Checkpoint, pairs: list[Pair]) -> list[SharedChecks]:
    selections_a = (Selected(pair.comparison.a, pair.comparison.selection_a, pair.row.index) for pair in pairs)
    selections_b = (Selected(pair.comparison.b, pair.comparison.selection_b, pair.row.index) for pair in pairs)
    return [
        start_shared_checks(engine, "checksums_a", a, selections_a),
        start_shared_checks(engine, "checksums_b", b, selections_b),
    ]


def _compare(
    engine: Engine, pairs: list[Pair], *, atol: float, rtol: float, match: bool, is_redone: bool = False
) -> list[RowOrFailure]:
    """Return the finished row of each pair. Pairs are redone after a converter's own change has been repeated."""
    differences = compare_all(
        engine,
        [pair.comparison for pair in pairs],
        atol=atol,
        rtol=rtol,
        key="redone" if is_redone else "compare",
        counts_as_progress=not is_redone,
        with_stretches=match,
    )
    rows: list[RowOrFailure] = []
    for pair, difference in zip(pairs, differences, strict=True):
        if isinstance(difference, CkptoolError):
            rows.append(fail_row(pair.row, difference))
            continue
        _fill_in_figures(pair.row, pair.comparison, difference)
        if match and difference.changed:
            is_whole = prod(pair.row.shape_a or ()) == prod(pair.row.shape_b or ())
            is_computed = pair.row.update is not UNSET or (is_redone and is_whole)
            pair.row.within_rounding = is_within_rounding(pair.comparison, difference, is_computed=is_computed)
        rows.append(pair.row)
    if not match:
        mark_unchanged_experts(engine, pairs, atol=atol, rtol=rtol)
    return rows


def _allow_for_conversion(
    engine: Engine, names: PairedNames, items: list[RowOrFailure], *, atol: float, rtol: float
) -> tuple[list[RowOrFailure], list[str]]:
    """Return the rows once all that a right conversion may change or leave out is allowed for, and remarks on that."""
    from ckptool.jobs.diff.batch_norms import fold_batch_norms
    from ckptool.jobs.diff.graph_places import mark_swapped_in_graph
    from ckptool.jobs.diff.intended import repeat_llama_cpp
    from ckptool.jobs.diff.rescaling import repeat_rescaling, settle_rescaling
    from ckptool.jobs.diff.unpaired import excuse_unpaired

    failures = [item for item in items if not isinstance(item, DiffRow)]
    folded, rows = fold_batch_norms(names, [item.row if isinstance(item, FailedRow) else item for item in items])
    repeated, remarks = repeat_llama_cpp(names, rows)
    rescaled = repeat_rescaling(names, rows)
    unscaled_rows = [copy(pair.row) for pair in rescaled]
    repeated += rescaled
    for pair in repeated:
        pair.row.within_rounding = UNSET
    redone = _compare(engine, folded + repeated, atol=atol, rtol=rtol, match=True, is_redone=True)
    failures += [item for item in redone if not isinstance(item, DiffRow)]
    remarks += settle_rescaling([pair.row for pair in rescaled], unscaled_rows)
    excuse_unpaired(engine, names, rows)
    mark_swapped_in_graph(names, rows)
    failure_of_row = {id(failure.row): failure for failure in failures}
    return [failure_of_row.get(id(row), row) for row in rows], remarks


def _fill_in_figures(row: DiffRow, comparison: Comparison, difference: Difference) -> None:
    """Set the status and the figures of a row whose values have been compared."""
    selection = comparison.selection_b
    row.status = "changed" if difference.changed else "same"
    row.count = selection.size
    row.changed = difference.changed
    row.where = None if difference.where is None else _unravel_once(difference.where, selection.shape)
    if "string" in (comparison.a.value_dtype, comparison.b.value_dtype) or difference.norms is None:
        row.max_abs = row.rel_l2 = row.cosine = row.l2_a = row.l2_b = row.l2_diff = None
        return
    row.max_abs = difference.max_abs
    row.rel_l2 = divide_by_norm(difference.distance, difference.norms.b)
    row.cosine = difference.compute_cosine()
    row.l2_a = difference.norms.a
    row.l2_b = difference.norms.b
    row.l2_diff = difference.distance
