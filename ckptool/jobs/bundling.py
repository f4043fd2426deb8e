"""Takes a job's small tensors through the pipeline in bundles, and then the rest one by one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ckptool.errors import CkptoolError
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.migrations.begun_work import find_old_bundles
from ckptool.pipeline.records import Fold, Record, WorkUnit
from ckptool.reader.bundles import MEMBERS, MemberGroup, plan_bundles
from ckptool.reader.tensor import Tensor
from ckptool.tensors.layouts import Layout

ResultT = TypeVar("ResultT")


class BundleFold(Fold[list[ResultT], list[ResultT]]):
    """The base of a fold that gives a result for each member of a bundle. A bundle is one block."""

    def transform_group(self, group: MemberGroup) -> Sequence[ResultT]:
        """Return for each member of the group the result that it would have as a work unit of its own."""
        raise NotImplementedError

    def transform(self, records: list[Record]) -> Sequence[list[ResultT]]:
        return [self._transform_bundle(record.value) for record in records]

    def _transform_bundle(self, groups: list[MemberGroup]) -> list[ResultT]:
        if len(groups) == 1:
            return list(self.transform_group(groups[0]))
        result_of_member: dict[int, ResultT] = {}
        for group in groups:
            result_of_member.update(zip(group.members, self.transform_group(group), strict=True))
        return [result_of_member[member] for member in range(MEMBERS)]

    def merge(self, partial: list[ResultT] | None, record: Record) -> list[ResultT]:
        return list(record.value)

    def finish(self, work: int, partial: list[ResultT]) -> list[ResultT]:
        return partial


def fold_with_bundles(
    engine: Engine,
    key: str,
    sides: Sequence[Sequence[Tensor | None]],
    bundle_fold: BundleFold[ResultT],
    fold_singly: Callable[[list[int]], Sequence[ResultT | CkptoolError]],
    layouts: Sequence[Layout] = (),
) -> list[ResultT | CkptoolError]:
    """Return a result or an error for each position of `sides`. They and `layouts` are as `plan_bundles` takes them.

    `fold_singly` gets the positions that are left over, and must fold them under `key`. The members of a bundle that
    fails are among those, so that each has a result or an error of its own.
    """
    max_bytes = engine.run.block_bytes
    old_plan = find_old_bundles(engine.journal, key, sides, max_bytes)
    bundles_key, bundles = old_plan or (f"{key}.bundled", plan_bundles(sides, max_bytes, layouts))
    results: list[Any] = [None] * len(sides[0])
    units = [WorkUnit(bundle, other_names=bundle.names) for _, bundle in bundles]
    bundle_results = engine.fold(bundles_key, bundle_fold, units)
    for (positions, _), member_results in zip(bundles, bundle_results, strict=True):
        if not isinstance(member_results, CkptoolError):
            for position, result in zip(positions, member_results, strict=True):
                results[position] = result
    remaining = [position for position, result in enumerate(results) if result is None]
    for position, result_or_error in zip(remaining, fold_singly(remaining), strict=True):
        results[position] = result_or_error
    return results
