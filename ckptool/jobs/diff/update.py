"""Says whether B holds the update of A's adapter, which may be far smaller than the noise of B's quantization.

B's change from the base is projected onto the update. Noise has no part in that direction, so it averages out.
All that is known of the adapter is each tensor with it and without it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from ckptool.assembly.derived import Operand
from ckptool.errors import CkptoolError
from ckptool.jobs.diff.pairing import Pair
from ckptool.jobs.diff.row import DiffRow, UpdateStatus
from ckptool.jobs.grouping import LAYER_NUMBER, drop_numbers, format_common_name
from ckptool.kernels.projection import Projection, add_projections, join_base_and_merged, project_block
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.records import Fold, Record
from ckptool.reader.blocks import ChecksumProgress
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import TensorView
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.names import group_by
from ckptool.tensors.selection import Region, Selection
from ckptool.text import format_count

_STANDARD_ERRORS = 5
"""Noise takes a share this far from the truth in under one of a million tensors."""
_MIN_MARGIN = 0.05
"""A share this near to 1 is right, however little noise there is."""
_MIN_VALUES = 16
"""Fewer values do not show how large their noise is."""
_MAX_NAMED = 3


class _Measured(NamedTuple):
    """The row of an adapted tensor, and how B's values lie to its update."""

    row: DiffRow
    projection: Projection
    losable: float
    """The part of the update's squared norm that rounding may have taken from a right merge."""


def mark_adapted(a: Checkpoint, pairs: Sequence[Pair]) -> list[Pair]:
    """Return the pairs of floats whose tensor of A an adapter has changed, and mark their rows as yet `unclear`."""
    unadapted = a.catalog().unadapted
    adapted = [
        pair
        for pair in pairs
        if pair.comparison.a.name in unadapted
        and pair.comparison.selection_b.size
        and all(_has_floats(tensor) for tensor in (pair.comparison.a, pair.comparison.b))
    ]
    for pair in adapted:
        pair.row.update, pair.row.update_share = "unclear", None
    return adapted


def _has_floats(tensor: Tensor) -> bool:
    return tensor.value_dtype is not None and DTYPES[tensor.value_dtype].kind == "float"


def check_update(engine: Engine, a: Checkpoint, pairs: Sequence[Pair]) -> tuple[str, list[CkptoolError]]:
    """Set `update` and `update_share` in the rows of adapted pairs. Return the finding in words, and any errors."""
    units = [replace(pair.comparison, a=_BaseAndMerged(a, pair.comparison.a)).make_work_unit() for pair in pairs]
    results = engine.fold("update", _ProjectionFold(), units)
    measured = []
    for pair, result in zip(pairs, results, strict=True):
        if isinstance(result, Projection) and result.uu and math.isfinite(result.uuuu + result.uudd + result.dd):
            pair.row.update_share = result.share
            base_dtype = a.catalog().unadapted[pair.comparison.a.name].dtype
            projection = result.normalize()
            measured.append(_Measured(pair.row, projection, _find_losable(pair.row, base_dtype, projection)))
    _mark_rows(measured)
    errors = [result for result in results if isinstance(result, CkptoolError)]
    if not measured and not all(isinstance(result, Projection) and result.uu == 0 for result in results):
        return "The adapter's update could not be measured", errors
    return _describe(measured), errors


def _find_losable(row: DiffRow, base_dtype: str, projection: Projection) -> float:
    if base_dtype == row.dtype_b and base_dtype not in DTYPES:
        # Quantized as the base was, values fall back to their old codes. B passes while it is nearer to the merge.
        return projection.uu / 2
    return 0.0 if {row.dtype_a, row.dtype_b} <= {"float32", "float64"} else projection.fragile


def _judge(measured: Sequence[_Measured]) -> UpdateStatus:
    """Return what some tensors hold of the update, taken together."""
    total = add_projections(each.projection for each in measured)
    if total.count < _MIN_VALUES:
        return "unclear"
    margin = _MIN_MARGIN + _STANDARD_ERRORS * total.standard_error + total.max_bias
    least_if_merged = 1 - sum(each.losable for each in measured) / total.uu
    may_be_missing = abs(total.share) <= margin
    if not least_if_merged - margin <= total.share <= 1 + margin:
        return "missing" if may_be_missing else "scaled"
    return "unclear" if may_be_missing or margin >= 1 / 2 else "held"


def _mark_rows(measured: Sequence[_Measured]) -> None:
    """Judge each tensor. Those that are too small to tell alone may show a fault with their kin, layer or all."""
    for each in measured:
        each.row.update = _judge([each])
    groupings: list[tuple[Callable[[str], Hashable], tuple[UpdateStatus, ...]]] = [
        (drop_numbers, ("missing",)),
        (lambda name: tuple(LAYER_NUMBER.split(name)[:2]), ("missing",)),
        (drop_numbers, ("missing", "scaled")),
        (lambda name: None, ("missing", "scaled")),
    ]
    for find_group, faults in groupings:
        for group in _group([each for each in measured if each.row.update == "unclear"], find_group):
            if (status := _judge(group)) in faults:
                for each in group:
                    each.row.update = status


def _group(measured: Sequence[_Measured], find_group: Callable[[str], Hashable]) -> list[list[_Measured]]:
    return list(group_by(measured, lambda each: find_group(str(each.row.name))).values())


def _describe(measured: Sequence[_Measured]) -> str:
    if not measured:
        return "The adapter's update is zero or was rounded away, so nothing shows whether B holds it"
    wrong = [each for each in measured if each.row.lacks_update]
    if not wrong:
        if _judge(measured) != "held":
            return "The adapter's update is too small to tell whether B holds it"
        is_whole = abs(add_projections(each.projection for each in measured).share - 1) <= _MIN_MARGIN
        text = (
            f"B holds the adapter's update ({_format_share(measured)} of it{'' if is_whole else ', within rounding'})"
        )
        unclear_count = sum(each.row.update == "unclear" for each in measured)
        return f"{text}, though {format_count(unclear_count, 'tensor')} cannot show it alone" if unclear_count else text
    if _judge(wrong) == "missing":
        text = f"B does not hold the adapter's update ({_format_share(wrong)} of it)"
    else:
        text = f"B holds {_format_share(wrong)} times the adapter's update"
    if len(wrong) == len(measured):
        return text
    names = [format_common_name(str(each.row.name) for each in kin) for kin in _group(wrong, drop_numbers)]
    listed = ", ".join(names[:_MAX_NAMED]) + (" and others" if len(names) > _MAX_NAMED else "")
    text += f" in {len(wrong):,} of {format_count(len(measured), 'tensor')}: {listed}"
    others = [each for each in measured if not each.row.lacks_update]
    return f"{text}. In the others it is too small to tell" if others and _judge(others) == "unclear" else text


def _format_share(measured: Sequence[_Measured]) -> str:
    return f"{round(add_projections(each.projection for each in measured).share, 2) + 0.0:.2f}"  # Never -0.00.


class _BaseAndMerged(Tensor):
    """An adapted tensor whose blocks have the base's values beside its own."""

    def __init__(self, checkpoint: Checkpoint, merged: Tensor) -> None:
        super().__init__(checkpoint, merged.name, merged._catalog)
        self._merged = merged
        base = Operand(merged.name, checkpoint.catalog().unadapted[merged.name])
        self._base = merged.view_alike(base) if isinstance(merged, TensorView) else base

    def __reduce__(self) -> tuple[Any, ...]:
        return _BaseAndMerged, (self._checkpoint, self._merged)

    def read_block(
        self, selection: Selection, region: Region, verify: bool, *, side: int = 0
    ) -> tuple[Any, Sequence[ChecksumProgress]]:
        merged, progress = super().read_block(selection, region, verify, side=side)
        return join_base_and_merged(self._base.read(region), merged), progress


class _ProjectionFold(Fold[Projection, Projection]):
    partial_type = Projection
    result_type = Projection
    keeps_values = False

    def transform(self, records: list[Record]) -> list[Projection]:
        return [project_block(*record.value) for record in records]

    def merge(self, partial: Projection | None, record: Record) -> Projection:
        projection: Projection = record.value
        return add_projections([partial, projection]) if partial else projection

    def finish(self, work: int, partial: Projection) -> Projection:
        return partial
