"""Compares a few pairs in full to learn their layout, where the samples agree under several, as zeros do."""

from __future__ import annotations

import math

from ckptool.jobs.diff.comparing import Comparison, compare_all
from ckptool.jobs.diff.matching.layout_choice import LayoutChoice
from ckptool.jobs.diff.matching.pairs import Pairs, group_by
from ckptool.jobs.diff.matching.probes import MAX_WHOLE_VALUES
from ckptool.kernels.comparison import Difference
from ckptool.pipeline.engine import Engine
from ckptool.tensors.selection import select_all

_MIN_DISTANCE_RATIO = 2
"""A layout is ruled out if it leaves this many times the distance that the best one does."""


def resolve_ambiguous_layouts(engine: Engine, pairs: Pairs, choices: dict[str, LayoutChoice]) -> None:
    """Narrow the fitting layouts of one pair in each family that has no certain one. The others then follow it."""
    ambiguous = _choose_representatives(pairs, choices)
    comparisons = []
    for name in ambiguous:
        a = pairs.a.tensors[name]
        b = pairs.b.tensors[pairs.a.partners[name]]
        for operation in choices[name].fitting:
            comparisons.append(Comparison(a, b, choices[name].possible[operation], select_all(b.shape)))
    results = iter(compare_all(engine, comparisons, key="ties", counts_as_progress=False))
    for name in ambiguous:
        distances = {}
        for operation in choices[name].fitting:
            result = next(results)
            distances[operation] = result.distance if isinstance(result, Difference) else math.inf
        max_distance = _MIN_DISTANCE_RATIO * min(distances.values())
        fitting = [operation for operation, distance in distances.items() if distance <= max_distance]
        choices[name] = choices[name]._replace(fitting=fitting)


def _choose_representatives(pairs: Pairs, choices: dict[str, LayoutChoice]) -> list[str]:
    """Return the first pair of each family whose samples leave the layout open, and are not all of its values."""
    agreeing = [name for name, choice in choices.items() if choice.samples_agree]
    if all(choices[name].certain for name in agreeing):
        return []
    representatives = []
    for family in group_by(agreeing, lambda name: choices[name].close_families[0]).values():
        is_sampled_in_part = pairs.a.tensors[family[0]].size > MAX_WHOLE_VALUES
        if is_sampled_in_part and not any(choices[name].certain for name in family):
            representatives.append(family[0])
    return representatives
