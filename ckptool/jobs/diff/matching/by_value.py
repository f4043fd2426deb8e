"""Pairs tensors whose samples are clearly nearer to each other than to any third.

`Evidence` decides which tensors to sample, and tells this step and the later ones what the samples show.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from msgspec import Struct

from ckptool.jobs.diff.matching.names import Pairs, Side
from ckptool.jobs.diff.matching.samples import Probe, Samples, list_layouts, plan_probe, read_samples
from ckptool.kernels.neighbours import (
    correlate_row_by_row,
    correlate_rows,
    find_neighbours,
    measure_distances_row_by_row,
    measure_row_distances,
    project,
    standardize,
)
from ckptool.pipeline.engine import Engine
from ckptool.tensors.dtypes import Array
from ckptool.tensors.layouts import Layout
from ckptool.tensors.names import group_by
from ckptool.tensors.selection import Shape

T = TypeVar("T")

_MIN_CORRELATION = 0.5
_MIN_STANDARD_ERRORS = 6.5
"""Unrelated values are this far from no correlation about once in 25 billion tries."""
_MAX_RELATIVE_GAP = 0.01
_PAIRS_AT_ONCE = 128

_Measure: TypeAlias = Callable[[Array, Array], Array]
"""A function that gives the distance of each sample of A from each of B."""

_MAX_DISTANCE = 0.5
"""Unrelated values are about 1.4 apart, and a quantization to two bits moves them by about 0.3."""
_MIN_MARGIN = 2
"""The second nearest tensor must be this many times as far away."""
_DISTANCE_ERROR = 1e-5
_ROWS_AT_ONCE = 128
_COLUMNS_AT_ONCE = 1024
_MAX_COMBINATIONS_IN_VAIN = 1_000_000
_MAX_COMBINATIONS_TO_TRY = 100_000
"""Among more tensors of one size, hashes first say which are worth measuring."""
_MAX_VALUES_TO_HASH = 96


class Fit(Struct, frozen=True, gc=False):
    """How well the samples of two tensors agree under one layout."""

    layout: Layout
    correlation: float
    is_correlated: bool
    """Whether the correlation is too high to be chance."""
    is_close: bool
    """Whether the values are about equal, which constant ones can be too."""


class Evidence:
    """The samples of both sides, which cover every layout that a pair of them may have."""

    def __init__(self, engine: Engine, pairs: Pairs, key: str = "sample") -> None:
        self._pairs = pairs
        self._fits: dict[tuple[str, str], list[Fit]] = {}
        self._rotary_shapes = {
            tensor.shape
            for side in (pairs.a, pairs.b)
            for name, tensor in side.tensors.items()
            if side.names[name].is_query_or_key
        }
        names_a, names_b, shape_pairs = self._choose_tensors()
        wanted_a = []
        wanted_b = []
        for shape_a, shape_b in shape_pairs:
            for probe in self.list_probes(shape_a, shape_b):
                wanted_a.append((shape_a, probe.positions_a))
                wanted_b.append((shape_b, probe.positions_b))
        self.a = read_samples(engine, f"{key}_a", {name: pairs.a.tensors[name] for name in names_a}, wanted_a)
        self.b = read_samples(engine, f"{key}_b", {name: pairs.b.tensors[name] for name in names_b}, wanted_b)

    def list_probes(self, shape_a: Shape, shape_b: Shape) -> list[Probe]:
        """Return a probe for each layout that tensors of two shapes may have."""
        layouts = list_layouts(shape_a, shape_b, shape_a in self._rotary_shapes)
        return [plan_probe(layout, shape_a, shape_b) for layout in layouts]

    def list_layouts(self, name_a: str, name_b: str) -> tuple[Layout, ...]:
        """Return the layouts that two tensors may have."""
        return list_layouts(*self._describe_pair(name_a, name_b))

    def list_fits(self, name_a: str, name_b: str) -> list[Fit]:
        """Return how two tensors agree under each layout, or nothing if either has no sample."""
        if (name_a, name_b) not in self._fits:
            self.measure_fits([(name_a, name_b)])
        return self._fits.get((name_a, name_b), [])

    def measure_fits(self, candidates: Iterable[tuple[str, str]]) -> None:
        """Prepare the answers of `list_fits` for many pairs together, which is much faster than one by one."""
        wanted = [pair for pair in candidates if pair not in self._fits and pair[0] in self.a and pair[1] in self.b]
        for alike in group_by(wanted, lambda pair: self._describe_pair(*pair)).values():
            for batch in _split(alike, _PAIRS_AT_ONCE):
                self._measure_batch(batch)

    def _measure_batch(self, batch: list[tuple[str, str]]) -> None:
        names_a, names_b = zip(*batch, strict=True)
        shape_a, shape_b, may_be_rotary = self._describe_pair(*batch[0])
        for layout in list_layouts(shape_a, shape_b, may_be_rotary):
            probe = plan_probe(layout, shape_a, shape_b)
            a = self.a.take(names_a, shape_a, probe.positions_a)
            b = self.b.take(names_b, shape_b, probe.positions_b)
            min_correlation = _find_min_correlation(a.shape[1])
            correlations = correlate_row_by_row(a, b).tolist()
            are_close = (abs(a - b).max(axis=1) <= _MAX_RELATIVE_GAP * abs(a).max(axis=1)).tolist()
            for pair, correlation, is_close in zip(batch, correlations, are_close, strict=True):
                fit = Fit(layout, correlation, correlation >= min_correlation, is_close)
                self._fits.setdefault(pair, []).append(fit)

    def _describe_pair(self, name_a: str, name_b: str) -> tuple[Shape, Shape, bool]:
        """Return all that the layouts of a pair depend on: its shapes, and whether it is a query or a key."""
        a, b = self._pairs.a, self._pairs.b
        may_be_rotary = a.names[name_a].is_query_or_key or b.names[name_b].is_query_or_key
        return a.tensors[name_a].entry.shape, b.tensors[name_b].entry.shape, may_be_rotary

    def _choose_tensors(self) -> tuple[list[str], list[str], set[tuple[Shape, Shape]]]:
        """Return the tensors of A and of B whose partner or layout is open, and the shapes that may meet in a pair."""
        a, b = self._pairs.a, self._pairs.b
        names_a = []
        names_b = []
        shape_pairs = set()
        for name_a, name_b in self._pairs.items():
            if len(self.list_layouts(name_a, name_b)) > 1 and _has_numbers(a, name_a) and _has_numbers(b, name_b):
                names_a.append(name_a)
                names_b.append(name_b)
                shape_pairs.add((a.tensors[name_a].shape, b.tensors[name_b].shape))
        unpaired_b = _group_unpaired_by_size(b)
        for size, group_a in _group_unpaired_by_size(a).items():
            if group_b := unpaired_b.get(size):
                names_a += group_a
                names_b += group_b
                shapes_b = {b.tensors[name].shape for name in group_b}
                for shape_a in {a.tensors[name].shape for name in group_a}:
                    shape_pairs.update((shape_a, shape_b) for shape_b in shapes_b)
        return names_a, names_b, shape_pairs


def pair_by_value(pairs: Pairs, evidence: Evidence) -> None:
    """Pair tensors of about equal values, and then those that scaling, noise or outliers have moved apart."""
    groups_a = group_by(list_distinctive(pairs.a, evidence.a), lambda name: pairs.a.tensors[name].size)
    groups_b = group_by(list_distinctive(pairs.b, evidence.b), lambda name: pairs.b.tensors[name].size)
    for size, names_a in groups_a.items():
        names_b = groups_b.get(size, [])
        for is_scaled in (False, True):
            left_a, left_b = _list_left(pairs.a, names_a), _list_left(pairs.b, names_b)
            if len(left_a) * len(left_b) > _MAX_COMBINATIONS_TO_TRY:
                _pair_by_hashes(pairs, evidence, left_a, left_b, is_scaled=is_scaled)
        for measure in (measure_row_distances, _measure_decorrelation, _measure_decorrelation_of_signs):
            left_a, left_b = _list_left(pairs.a, names_a), _list_left(pairs.b, names_b)
            if not (left_a and left_b):
                break
            for name_a, name_b in _iter_nearest(pairs, evidence, left_a, left_b, measure):
                pairs.add(name_a, name_b)


def list_distinctive(side: Side, samples: Samples) -> list[str]:
    """Return the unpaired tensors whose values could tell them from others."""
    return [name for name in side.list_unpaired() if name in samples and not samples.is_initial(name)]


def _list_left(side: Side, names: list[str]) -> list[str]:
    return [name for name in names if name not in side.partners]


def _group_by_shape(side: Side, names: Sequence[str]) -> dict[Shape, list[str]]:
    return group_by(names, lambda name: side.tensors[name].shape)


def _pair_by_hashes(
    pairs: Pairs, evidence: Evidence, names_a: list[str], names_b: list[str], *, is_scaled: bool
) -> None:
    """Pair most tensors of about equal values, or of scaled ones, in linear time: only like hashes are measured."""
    measure = _measure_decorrelation_row_by_row if is_scaled else measure_distances_row_by_row
    distances: dict[tuple[str, str], float] = {}
    groups_b = _group_by_shape(pairs.b, names_b)
    for shape_a, group_a in _group_by_shape(pairs.a, names_a).items():
        for shape_b, group_b in groups_b.items():
            for probe in evidence.list_probes(shape_a, shape_b):
                projected_a = _project(evidence.a, group_a, shape_a, probe.positions_a, is_scaled)
                projected_b = _project(evidence.b, group_b, shape_b, probe.positions_b, is_scaled)
                alike = [(group_a[a], group_b[b]) for a, b in find_neighbours(projected_a, projected_b)]
                for batch in _split(alike, _PAIRS_AT_ONCE):
                    batch_a, batch_b = zip(*batch, strict=True)
                    samples_a = evidence.a.take(batch_a, shape_a, probe.positions_a)
                    samples_b = evidence.b.take(batch_b, shape_b, probe.positions_b)
                    measured = measure(samples_a, samples_b).tolist()
                    for pair, distance in zip(batch, measured, strict=True):
                        distances[pair] = min(distance, distances.get(pair, distance))
    rivals_a, rivals_b = (_find_second_smallest(distances, side) for side in (0, 1))
    for (name_a, name_b), distance in distances.items():
        if _is_clear(distance, min(rivals_a[name_a], rivals_b[name_b])):
            pairs.add(name_a, name_b)


def _project(samples: Samples, names: list[str], shape: Shape, positions: Array, is_scaled: bool) -> Array:
    some = positions[:: math.ceil(len(positions) / _MAX_VALUES_TO_HASH)]
    batches = (samples.take(batch, shape, some) for batch in _split(names, _PAIRS_AT_ONCE))
    return np.vstack([project(standardize(rows) if is_scaled else rows) for rows in batches])


def _find_second_smallest(distances: dict[tuple[str, str], float], side: int) -> dict[str, float]:
    """Return how far each tensor of one side is from its second nearest candidate, which is infinite without one."""
    smallest: dict[str, float] = {}
    second_smallest: dict[str, float] = {}
    for pair, distance in distances.items():
        name = pair[side]
        if name in smallest:
            smallest[name], second_smallest[name], _ = sorted([smallest[name], second_smallest[name], distance])
        else:
            smallest[name], second_smallest[name] = distance, math.inf
    return second_smallest


def _split(items: list[T], count: int) -> list[list[T]]:
    return [items[start : start + count] for start in range(0, len(items), count)]


def _measure_decorrelation(a: Array, b: Array) -> Array:
    return _find_decorrelation(correlate_rows(a, b), a.shape[1])


def _measure_decorrelation_row_by_row(a: Array, b: Array) -> Array:
    return _find_decorrelation(correlate_row_by_row(a, b), a.shape[1])


def _find_decorrelation(correlations: Array, value_count: int) -> Array:
    """Return a distance that ignores scale and offset. It is at most `_MAX_DISTANCE` only where chance is ruled out."""
    allowed = max(1 - _find_min_correlation(value_count), 0)
    if not allowed:
        return np.full_like(correlations, np.inf)
    distances: Array = _MAX_DISTANCE * np.sqrt(np.maximum(0, 1 - correlations) / allowed)
    return distances


def _measure_decorrelation_of_signs(a: Array, b: Array) -> Array:
    """Return a distance that a few huge values cannot sway, since it asks only which values are above the median."""
    return _measure_decorrelation(_find_signs(a), _find_signs(b))


def _find_signs(rows: Array) -> Array:
    """Return on which side of its row's median each value is. Sorting is several times as fast as `np.median`."""
    middle = np.sort(rows, axis=1)[:, (rows.shape[1] - 1) // 2 : rows.shape[1] // 2 + 1]
    signs: Array = np.sign(rows - middle.mean(axis=1, keepdims=True))
    return signs


def _iter_nearest(
    pairs: Pairs, evidence: Evidence, names_a: list[str], names_b: list[str], measure: _Measure
) -> Iterator[tuple[str, str]]:
    """Yield the pairs of which each is by far the nearest to the other, under the layout that suits them best.

    This measures every combination. So among many tensors it gives up if none in a cross-section of A finds a partner.
    """
    groups_b = _group_by_shape(pairs.b, names_b)
    names_b = [name for group in groups_b.values() for name in group]
    two_smallest_of_b = np.full((2, len(names_b)), np.inf)
    nearest = []
    for shape_a, group_a in _group_by_shape(pairs.a, names_a).items():
        batch_count = math.ceil(len(group_a) / _ROWS_AT_ONCE)
        for start in range(batch_count):
            batch = group_a[start::batch_count]
            distances = np.hstack(
                [
                    _measure_best_layout(evidence, batch, shape_a, batch_b, shape_b, measure)
                    for shape_b, group_b in groups_b.items()
                    for batch_b in _split(group_b, _COLUMNS_AT_ONCE)
                ]
            )
            two_smallest_of_b = _find_two_smallest(np.vstack([two_smallest_of_b, _find_two_smallest(distances)]))
            clear_rows = np.flatnonzero(_is_clear(*_find_two_smallest(distances.T)))
            for row in clear_rows:
                column = distances[row].argmin()
                nearest.append((batch[row], column, distances[row, column]))
            if not start and not len(clear_rows) and len(group_a) * len(names_b) > _MAX_COMBINATIONS_IN_VAIN:
                break
    is_clear = _is_clear(*two_smallest_of_b)
    for name_a, column, distance in nearest:
        if is_clear[column] and distance == two_smallest_of_b[0, column]:
            yield name_a, names_b[column]


def _measure_best_layout(
    evidence: Evidence, names_a: list[str], shape_a: Shape, names_b: list[str], shape_b: Shape, measure: _Measure
) -> Array:
    distances = np.full((len(names_a), len(names_b)), np.inf)
    for probe in evidence.list_probes(shape_a, shape_b):
        samples_a = evidence.a.take(names_a, shape_a, probe.positions_a)
        samples_b = evidence.b.take(names_b, shape_b, probe.positions_b)
        np.minimum(distances, measure(samples_a, samples_b), out=distances)
    return distances


def _find_two_smallest(distances: Array) -> Array:
    """Return the smallest and the second smallest value of each column, as two rows."""
    padded = np.vstack([distances, np.full(distances.shape[1], np.inf)])
    return np.partition(padded, 1, axis=0)[:2].copy()


def _is_clear(smallest: Any, second_smallest: Any) -> Any:
    """Return whether a distance is small and has no rival, for two numbers or for two arrays."""
    return (smallest <= _MAX_DISTANCE) & (second_smallest > _MIN_MARGIN * smallest + _DISTANCE_ERROR)


def _find_min_correlation(value_count: int) -> float:
    """Return the correlation above which so many values are not unrelated, by Fisher's transformation."""
    if value_count <= 3:
        return math.inf
    return max(_MIN_CORRELATION, math.tanh(_MIN_STANDARD_ERRORS / math.sqrt(value_count - 3)))


def _group_unpaired_by_size(side: Side) -> dict[int, list[str]]:
    names = [name for name in side.list_unpaired() if _has_numbers(side, name)]
    return group_by(names, lambda name: side.tensors[name].size)


def _has_numbers(side: Side, name: str) -> bool:
    tensor = side.tensors[name]
    return tensor.value_dtype not in (None, "string") and tensor.size > 0
