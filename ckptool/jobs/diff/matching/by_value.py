"""Pairs tensors whose samples are clearly nearer to each other than to any third.

`Evidence` decides which tensors to sample, and tells this step and the later ones what the samples show.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ckptool.jobs.diff.matching.names import Pairs, Side, group_by
from ckptool.jobs.diff.matching.samples import Probe, Samples, is_query_or_key, list_layouts, plan_probe, read_samples
from ckptool.kernels.comparison import correlate_row_by_row, correlate_rows, measure_row_distances
from ckptool.pipeline.engine import Engine
from ckptool.tensors.dtypes import Array
from ckptool.tensors.layouts import Layout
from ckptool.tensors.selection import Shape

_MIN_CORRELATION = 0.5
_MIN_STANDARD_ERRORS = 6.5
"""Unrelated values are this far from no correlation about once in 25 billion tries."""
_MAX_RELATIVE_GAP = 0.01
_PAIRS_AT_ONCE = 256

_Measure: TypeAlias = Callable[[Array, Array], Array]
"""A function that gives the distance of each sample of A from each of B."""

_MAX_DISTANCE = 0.5
"""Unrelated values are about 1.4 apart, and a quantization to two bits moves them by about 0.3."""
_MIN_MARGIN = 2
"""The second nearest tensor must be this many times as far away."""
_DISTANCE_ERROR = 1e-5
_ROWS_AT_ONCE = 128
_MIN_COMBINATIONS_TO_HASH = 100_000


class Fit(NamedTuple):
    """How well the samples of two tensors agree under one layout."""

    layout: Layout
    correlation: float
    is_correlated: bool
    """Whether the correlation is too high to be chance."""
    is_close: bool
    """Whether the values are about equal, which constant ones can be too."""


class Evidence:
    """The samples of both sides, which cover every layout that a pair of them may have."""

    def __init__(self, engine: Engine, pairs: Pairs) -> None:
        self._pairs = pairs
        self._fits: dict[tuple[str, str], list[Fit]] = {}
        self._rotary_shapes = {
            side.tensors[name].shape
            for side in (pairs.a, pairs.b)
            for name, parsed in side.names.items()
            if is_query_or_key(parsed)
        }
        names_a, names_b, shape_pairs = self._choose_tensors()
        wanted_a = []
        wanted_b = []
        for shape_a, shape_b in shape_pairs:
            for probe in self._iter_probes(shape_a, shape_b):
                wanted_a.append((shape_a, probe.positions_a))
                wanted_b.append((shape_b, probe.positions_b))
        self.a = read_samples(engine, "sample_a", {name: pairs.a.tensors[name] for name in names_a}, wanted_a)
        self.b = read_samples(engine, "sample_b", {name: pairs.b.tensors[name] for name in names_b}, wanted_b)

    def iter_samples(self, names_a: Sequence[str], names_b: Sequence[str]) -> Iterator[tuple[Array, Array]]:
        """Yield for each layout a row for each name of A and of B. The names of each side must share a shape."""
        shape_a = self._pairs.a.tensors[names_a[0]].shape
        shape_b = self._pairs.b.tensors[names_b[0]].shape
        for probe in self._iter_probes(shape_a, shape_b):
            yield self.a.take(names_a, shape_a, probe.positions_a), self.b.take(names_b, shape_b, probe.positions_b)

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
            for start in range(0, len(alike), _PAIRS_AT_ONCE):
                self._measure_batch(alike[start : start + _PAIRS_AT_ONCE])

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
        may_be_rotary = is_query_or_key(a.names[name_a]) or is_query_or_key(b.names[name_b])
        return a.tensors[name_a].shape, b.tensors[name_b].shape, may_be_rotary

    def _iter_probes(self, shape_a: Shape, shape_b: Shape) -> Iterator[Probe]:
        for layout in list_layouts(shape_a, shape_b, shape_a in self._rotary_shapes):
            yield plan_probe(layout, shape_a, shape_b)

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
    for names_a, names_b in _iter_candidates(pairs, evidence):
        if len(names_a) * len(names_b) >= _MIN_COMBINATIONS_TO_HASH:
            _pair_identical(pairs, evidence, names_a, names_b)
    for measure in (measure_row_distances, _measure_decorrelation, _measure_decorrelation_of_signs):
        for names_a, names_b in _iter_candidates(pairs, evidence):
            for name_a, name_b in _iter_nearest(pairs, evidence, names_a, names_b, measure):
                pairs.add(name_a, name_b)


def list_distinctive(side: Side, samples: Samples) -> list[str]:
    """Return the unpaired tensors whose values could tell them from others."""
    return [name for name in side.list_unpaired() if name in samples and not samples.is_initial(name)]


def _iter_candidates(pairs: Pairs, evidence: Evidence) -> Iterator[tuple[list[str], list[str]]]:
    """Yield the distinctive tensors of A and of B that have each size."""
    groups_a = group_by(list_distinctive(pairs.a, evidence.a), lambda name: pairs.a.tensors[name].size)
    groups_b = group_by(list_distinctive(pairs.b, evidence.b), lambda name: pairs.b.tensors[name].size)
    for size, names_a in groups_a.items():
        if size in groups_b:
            yield names_a, groups_b[size]


def _group_by_shape(side: Side, names: Sequence[str]) -> list[list[str]]:
    return list(group_by(names, lambda name: side.tensors[name].shape).values())


def _pair_identical(pairs: Pairs, evidence: Evidence, names_a: list[str], names_b: list[str]) -> None:
    """Pair the tensors whose samples are identical and unique. Unlike a search, this takes linear time."""
    found: set[tuple[str, str]] = set()
    for group_a in _group_by_shape(pairs.a, names_a):
        for group_b in _group_by_shape(pairs.b, names_b):
            for samples_a, samples_b in evidence.iter_samples(group_a, group_b):
                owners_a = _group_by_sample(group_a, samples_a)
                for digest, owners_b in _group_by_sample(group_b, samples_b).items():
                    # Two of each are enough to show that all of them are in doubt.
                    found.update(_iter_first_combinations(owners_a.get(digest, []), owners_b))
    partners_of_a = group_by(found, lambda pair: pair[0])
    partners_of_b = group_by(found, lambda pair: pair[1])
    for name_a, name_b in sorted(found):
        if len(partners_of_a[name_a]) == len(partners_of_b[name_b]) == 1:
            pairs.add(name_a, name_b)


def _group_by_sample(names: list[str], samples: Array) -> dict[int, list[str]]:
    digests = dict(zip(names, (hash(sample.tobytes()) for sample in samples), strict=True))
    return group_by(names, digests.__getitem__)


def _iter_first_combinations(names_a: list[str], names_b: list[str]) -> Iterator[tuple[str, str]]:
    for name_a in names_a[:2]:
        for name_b in names_b[:2]:
            yield name_a, name_b


def _measure_decorrelation(a: Array, b: Array) -> Array:
    """Return a distance that ignores scale and offset. It is at most `_MAX_DISTANCE` only where chance is ruled out."""
    allowed = max(1 - _find_min_correlation(a.shape[1]), 0)
    if not allowed:
        return np.full((len(a), len(b)), np.inf)
    distances: Array = _MAX_DISTANCE * np.sqrt(np.maximum(0, 1 - correlate_rows(a, b)) / allowed)
    return distances


def _measure_decorrelation_of_signs(a: Array, b: Array) -> Array:
    """Return a distance that a few huge values cannot sway, since it asks only which values are above the median."""
    signs_a, signs_b = (np.sign(rows - np.median(rows, axis=1, keepdims=True)) for rows in (a, b))
    return _measure_decorrelation(signs_a, signs_b)


def _iter_nearest(
    pairs: Pairs, evidence: Evidence, names_a: list[str], names_b: list[str], measure: _Measure
) -> Iterator[tuple[str, str]]:
    """Yield the pairs of which each is by far the nearest to the other, under the layout that suits them best."""
    groups_b = _group_by_shape(pairs.b, names_b)
    names_b = [name for group in groups_b for name in group]
    two_smallest_of_b = np.full((2, len(names_b)), np.inf)
    nearest = []
    for group_a in _group_by_shape(pairs.a, names_a):
        for start in range(0, len(group_a), _ROWS_AT_ONCE):
            batch = group_a[start : start + _ROWS_AT_ONCE]
            distances = np.hstack([_measure_best_layout(evidence, batch, group_b, measure) for group_b in groups_b])
            two_smallest_of_b = _find_two_smallest(np.vstack([two_smallest_of_b, distances]))
            is_clear = _is_clear(*_find_two_smallest(distances.T))
            for row in np.flatnonzero(is_clear):
                column = distances[row].argmin()
                nearest.append((batch[row], column, distances[row, column]))
    is_clear = _is_clear(*two_smallest_of_b)
    for name_a, column, distance in nearest:
        if is_clear[column] and distance == two_smallest_of_b[0, column]:
            yield name_a, names_b[column]


def _measure_best_layout(evidence: Evidence, names_a: list[str], names_b: list[str], measure: _Measure) -> Array:
    distances = np.full((len(names_a), len(names_b)), np.inf)
    for samples_a, samples_b in evidence.iter_samples(names_a, names_b):
        np.minimum(distances, measure(samples_a, samples_b), out=distances)
    return distances


def _find_two_smallest(distances: Array) -> Array:
    """Return the smallest and the second smallest value of each column, as two rows."""
    padded = np.vstack([distances, np.full(distances.shape[1], np.inf)])
    return np.partition(padded, 1, axis=0)[:2].copy()


def _is_clear(smallest: Array, second_smallest: Array) -> Array:
    is_clear: Array = (smallest <= _MAX_DISTANCE) & (second_smallest > _MIN_MARGIN * smallest + _DISTANCE_ERROR)
    return is_clear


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
