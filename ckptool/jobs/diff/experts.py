"""Finds the experts that stayed the same, in a changed tensor that stacks them on its first axis."""

from __future__ import annotations

import re
from collections.abc import Sequence

from msgspec.structs import replace

from ckptool.errors import CkptoolError
from ckptool.jobs.diff.comparing import compare_all
from ckptool.jobs.diff.pairing import Pair
from ckptool.patterns import compile_lazily
from ckptool.pipeline.engine import Engine
from ckptool.tensors.selection import parse_index

_EXPERTS = compile_lazily(r"expert|_exps\b|moe", re.IGNORECASE)


def mark_unchanged_experts(engine: Engine, pairs: Sequence[Pair], *, atol: float, rtol: float) -> None:
    """Name them in the rows' `unchanged`. An expert is read whole only if its first row has stayed the same."""
    experts = [(pair, number) for pair in pairs if _may_have_one(pair) for number in range(pair.comparison.b.shape[0])]
    for key, rows in (("first_rows_of_experts", ":1"), ("experts", ":")):
        if not experts:
            return
        comparisons = [
            replace(pair.comparison, selection_b=pair.comparison.b.select(parse_index(f"{number}, {rows}")))
            for pair, number in experts
        ]
        differences = compare_all(engine, comparisons, atol=atol, rtol=rtol, key=key, counts_as_progress=False)
        for difference in differences:
            if isinstance(difference, CkptoolError):  # These values were read a moment ago.
                raise difference
        are_same = [not (isinstance(each, CkptoolError) or each.changed) for each in differences]
        experts = [expert for expert, is_same in zip(experts, are_same, strict=True) if is_same]
    for pair, number in experts:
        pair.row.unchanged = [*(pair.row.unchanged or ()), f"{pair.row.name}[{number}]"]


def _may_have_one(pair: Pair) -> bool:
    """Return whether a pair stacks experts, and enough of its values are unchanged to make up one of them."""
    row = pair.row
    shape = pair.comparison.b.shape
    if row.status != "changed" or len(shape) != 3 or not _EXPERTS.search(str(row.name)):
        return False
    is_as_stored = pair.comparison.is_whole and pair.comparison.layout.kind == "same"
    return is_as_stored and (row.count or 0) - (row.changed or 0) >= shape[1] * shape[2]
