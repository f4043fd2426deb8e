"""Compares the values of pairs of tensors, for `diff`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from ckptool.errors import CkptoolError
from ckptool.jobs.bundling import BundleFold, fold_with_bundles
from ckptool.jobs.diff.comparison import Comparison
from ckptool.jobs.selections import order_by_storage, restore_order
from ckptool.kernels.comparison import (
    Difference,
    compare_blocks,
    compare_concatenated,
    measure_stretches,
    merge_differences,
)
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.migrations import FIRST_VERSION_WITH_REORDERED_BUNDLES
from ckptool.pipeline.migrations.begun_work import fill_in_norms
from ckptool.pipeline.records import Fold, Record
from ckptool.reader.bundles import MAX_MEMBER_VALUES, MemberGroup
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import is_costly_to_skip_in
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import region_shape, unravel

_MAX_VALUES_OF_SMALL_PAIR = 2 * MAX_MEMBER_VALUES
"""Pairs up to this size are compared faster together than alone."""


def compare_all(
    engine: Engine,
    comparisons: Sequence[Comparison],
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    key: str = "compare",
    counts_as_progress: bool = True,
    with_stretches: bool = False,
) -> list[Difference | CkptoolError]:
    """Return how the two sides of each comparison differ, or why they could not be read. `key` names the fold.

    `with_stretches` measures those of each quantized pair too, by which its rounding is judged.
    """
    quantized = {
        each.b.name: (side, "int" in getattr(each, side).dtype)  # GPTQ's results are stored as integers of any make.
        for each in comparisons
        if with_stretches and (side := find_quantized_side(each))
    }
    fold = _CompareFold(atol, rtol, quantized)
    bundle_fold = _BundleCompareFold(atol, rtol)
    fold.counts_as_progress = bundle_fold.counts_as_progress = counts_as_progress
    order = _order_for_bundles(comparisons)
    stored = [comparisons[position] for position in order]
    layouts = [comparison.layout for comparison in stored]
    may_reorder = engine.journal.first_version >= FIRST_VERSION_WITH_REORDERED_BUNDLES
    sides: list[Sequence[Tensor | None]] = [
        [each.a if each.is_whole and (may_reorder or each.layout.kind == "same") else None for each in stored],
        [comparison.b for comparison in stored],
    ]

    def compare_singly(positions: list[int]) -> list[Difference | CkptoolError]:
        """Compare the pairs at these positions of `stored`, in the order in which they were given."""
        given_order = sorted(range(len(positions)), key=lambda number: order[positions[number]])
        results = _compare_singly(engine, key, fold, [stored[positions[number]] for number in given_order])
        return restore_order(results, given_order)

    results = restore_order(fold_with_bundles(engine, key, sides, bundle_fold, compare_singly, layouts), order)
    # Bundles have no stretches.
    if unmeasured := [
        position
        for position, result in enumerate(results if quantized else ())
        if isinstance(result, Difference) and result.changed and not result.stretches
        if comparisons[position].b.name in quantized
    ]:
        fold.counts_as_progress = False
        measured = _compare_singly(engine, f"{key}_stretches", fold, [comparisons[position] for position in unmeasured])
        for position, result in zip(unmeasured, measured, strict=True):
            results[position] = result
    return results


def find_quantized_side(comparison: Comparison) -> Literal["a", "b"] | None:
    """Return the side that may be a quantization of the other. If both are quantized in different ways, that is B."""
    dtype_a, dtype_b = comparison.a.dtype, comparison.b.dtype
    if dtype_a == dtype_b or (dtype_a in DTYPES and dtype_b in DTYPES):
        return None
    return "a" if dtype_b in DTYPES else "b"


def _order_for_bundles(comparisons: Sequence[Comparison]) -> list[int]:
    """Return the comparisons' positions in the order of B's storage, or of A's if only that is costly to skip in."""
    tensors_a = [comparison.a for comparison in comparisons]
    tensors_b = [comparison.b for comparison in comparisons]
    follows_a = comparisons and is_costly_to_skip_in(tensors_a[0]) and not is_costly_to_skip_in(tensors_b[0])
    return order_by_storage(tensors_a if follows_a else tensors_b)


def _compare_singly(
    engine: Engine, key: str, fold: _CompareFold, comparisons: Sequence[Comparison]
) -> list[Difference | CkptoolError]:
    """Make a work unit of each comparison, and return its result."""
    units = [comparison.make_work_unit() for comparison in comparisons]
    results = engine.fold(key, fold, units)
    fill_in_norms(engine, key, fold, units, results, lambda work: comparisons[work].estimate_bytes())
    return results


class _CompareFold(Fold[Difference, Difference]):
    """Compares two tensors that are read in step."""

    partial_type = Difference
    result_type = Difference
    keeps_values = False

    def __init__(self, atol: float, rtol: float, quantized_sides: Mapping[str, tuple[str, bool]]) -> None:
        """`quantized_sides` has the side and `may_grow` of each pair whose stretches are measured, by its name in B."""
        self._atol = atol
        self._rtol = rtol
        self._quantized_sides = quantized_sides

    def transform(self, records: list[Record]) -> list[Difference]:
        # Small pairs are compared together as in a bundle, so they have the same figures there and here.
        numbers_of_dtypes: dict[tuple[Any, Any], list[int]] = defaultdict(list)
        for number, record in enumerate(records):
            if _is_small_pair_of_real_numbers(record) and record.name not in self._quantized_sides:
                a, b = record.value
                numbers_of_dtypes[a.dtype, b.dtype].append(number)
        differences: dict[int, Difference] = {}
        for numbers in numbers_of_dtypes.values():
            differences.update(
                zip(numbers, self._compare_together([records[number] for number in numbers]), strict=True)
            )
        return [differences.get(number) or self._compare(record) for number, record in enumerate(records)]

    def _compare_together(self, records: list[Record]) -> list[Difference]:
        a = np.concatenate([record.value[0] for record in records], axis=None)
        b = np.concatenate([record.value[1] for record in records], axis=None)
        sizes = [record.value[1].size for record in records]
        return compare_concatenated(a, b, sizes, atol=self._atol, rtol=self._rtol)

    def _compare(self, record: Record) -> Difference:
        a, b = record.value
        difference = compare_blocks(a, b, atol=self._atol, rtol=self._rtol)
        if record.name in self._quantized_sides:
            side, may_grow = self._quantized_sides[record.name]
            stretches = measure_stretches(*((a, b) if side == "b" else (b, a)), may_grow=may_grow)
            difference = replace(difference, stretches=stretches)
        if difference.where is None or record.region == record.selection.region:
            return difference
        # The blocks of a reordered pair are tiles, so the place does not follow from the record's offset.
        index_in_block = unravel(difference.where, region_shape(record.region))
        index = tuple(axis[position] for axis, position in zip(record.region, index_in_block, strict=True))
        return replace(difference, where=record.selection.flat_index(index))

    def merge(self, partial: Difference | None, record: Record) -> Difference:
        difference: Difference = record.value
        return merge_differences(partial, difference) if partial else difference

    def finish(self, work: int, partial: Difference) -> Difference:
        return partial


class _BundleCompareFold(BundleFold[Difference]):
    """Compares the two sides of each member of a bundle of small tensors."""

    partial_type = list[Difference]
    result_type = list[Difference]

    def __init__(self, atol: float, rtol: float) -> None:
        self._atol = atol
        self._rtol = rtol

    def transform_group(self, group: MemberGroup) -> Sequence[Difference]:
        a, b = group.values
        return compare_concatenated(a, b, [prod(shape) for shape in group.shapes], atol=self._atol, rtol=self._rtol)


def _is_small_pair_of_real_numbers(record: Record) -> bool:
    """Return whether the record is all of its work unit, and holds a few real numbers on either side."""
    a, b = record.value
    is_small = 0 < b.size <= _MAX_VALUES_OF_SMALL_PAIR and record.region == record.selection.region
    return is_small and a.dtype.kind not in "Oc" and b.dtype.kind not in "Oc"
