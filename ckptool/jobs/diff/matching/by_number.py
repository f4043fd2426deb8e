"""Learns from the pairs how the two sides number their layers, and pairs by that.

A *series* is the names that differ in one number alone, such as `layers.#.fc1.weight`. Where its pairs go to another
series by a linear rule, as `dense_1`, `dense_4` and `dense_7` are layers 0, 1 and 2, the rule holds for the rest.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from ckptool.jobs.diff.matching.names import Name, Pairs, Side, Tokens, find_mutual_best, measure_similarity

_Point: TypeAlias = tuple[int, int]
"""The number in A and the number in B of one pair."""

_MAX_NUMBERS_IN_NAME = 4
_MAX_RULES_TO_TRY = 4
_POINTS_TO_TRY_FIRST = 256
_MIN_SHARE_FOR_SERIES = 0.5
_MIN_SHARE_FOR_PREFIX = 0.75
_MIN_CONFIRMATIONS = 6
"""Names overrule values only after they have predicted so many pairs, since a few may fall on a line by chance."""


class _Series(Struct, frozen=True, gc=False):
    """The tokens before and after the number in which some names differ."""

    prefix: Tokens
    suffix: Tokens


class _Rule(NamedTuple):
    """The line `number_b = (number_a * step_b + offset) / step_a`."""

    step_b: int
    step_a: int
    offset: int

    def apply(self, number_a: int) -> int | None:
        """Return the number in B, or None if it would be no integer."""
        number_b, remainder = divmod(number_a * self.step_b + self.offset, self.step_a)
        return None if remainder else number_b

    def invert(self) -> _Rule:
        """Return the rule that gives the number in A for that in B."""
        return _Rule(step_b=self.step_a, step_a=self.step_b, offset=-self.offset)

    def count_points(self, points: Collection[_Point]) -> int:
        """Return how many of the points follow the rule."""
        step_b, step_a, offset = self
        return [number_b * step_a - number_a * step_b for number_a, number_b in points].count(offset)


_SAME_NUMBER = _Rule(step_b=1, step_a=1, offset=0)


def pair_by_number(pairs: Pairs, paired_by_value: Collection[str]) -> None:
    """Pair the unpaired tensors by their numbers.

    Where the tensors of A in `paired_by_value` have found their values under each other's names, the conversion has
    swapped them. They are then paired by name too, so that they show as changed.
    """
    expected = predict_partners(pairs)
    confirmations = sum(1 for name_a, name_b in pairs.items() if expected.get(name_a) == name_b)
    if confirmations >= max(_MIN_CONFIRMATIONS, len(paired_by_value) / 3):
        for name_a in _find_swapped(pairs, expected, paired_by_value):
            pairs.remove(name_a)
    for name_a, name_b in expected.items():
        pairs.add(name_a, name_b)


def _find_swapped(pairs: Pairs, expected: dict[str, str], paired_by_value: Collection[str]) -> set[str]:
    """Return the tensors of A whose expected partners are each other's present ones."""
    misplaced = {name for name in paired_by_value if name in expected and expected[name] != pairs.a.partners.get(name)}
    while True:
        present_partners = {pairs.a.partners.get(name) for name in misplaced}
        closed = {name for name in misplaced if expected[name] in present_partners}
        if closed == misplaced:
            return closed
        misplaced = closed


def predict_partners(pairs: Pairs) -> dict[str, str]:
    """Return the name in B that the rules give each tensor of A. Of two rules, that with more pairs counts."""
    points_of_series = _collect_points(pairs)
    points_of_prefixes: dict[tuple[Tokens, Tokens], list[_Point]] = defaultdict(list)
    for (series_a, series_b), points in points_of_series.items():
        points_of_prefixes[series_a.prefix, series_b.prefix] += points
    rule_of_prefixes = {key: _fit_prefix_rule(*key, points) for key, points in points_of_prefixes.items()}
    rules = {}
    for (series_a, series_b), points in points_of_series.items():
        if rule := rule_of_prefixes[series_a.prefix, series_b.prefix] or _fit_rule(points, _MIN_SHARE_FOR_SERIES):
            rules[series_a, series_b] = rule
    if not rules:
        return {}

    members_a = _list_members(pairs.a)
    members_b = _list_members(pairs.b)
    scores: dict[tuple[str, str], tuple[float, ...]] = {}
    for (series_a, series_b), rule in rules.items():
        points = points_of_series[series_a, series_b]
        score = (len(points), measure_similarity(series_a.suffix, series_b.suffix))
        for name_a, name_b in _iter_related_members(members_a[series_a], members_b[series_b], rule):
            if pairs.have_equal_size(name_a, name_b):
                scores[name_a, name_b] = max(score, scores.get((name_a, name_b), score))
    return dict(find_mutual_best(scores))


def _iter_related_members(
    members_a: dict[int, str], members_b: dict[int, str], rule: _Rule
) -> Iterator[tuple[str, str]]:
    """Yield the names of two series whose numbers follow `rule`.

    It goes through the shorter series. Among names that say nothing, one long series meets thousands of short ones.
    """
    if len(members_b) < len(members_a):
        for name_b, name_a in _iter_related_members(members_b, members_a, rule.invert()):
            yield name_a, name_b
        return
    for number_a, name_a in members_a.items():
        number_b = rule.apply(number_a)
        if number_b is not None and number_b in members_b:
            yield name_a, members_b[number_b]


def _collect_points(pairs: Pairs) -> dict[tuple[_Series, _Series], list[_Point]]:
    """Return the numbers of the pairs that join each series of A to each of B."""
    points = defaultdict(list)
    for name_a, name_b in pairs.items():
        all_series_b = _list_series(pairs.b.names[name_b])
        for series_a, number_a in _list_series(pairs.a.names[name_a]):
            for series_b, number_b in all_series_b:
                points[series_a, series_b].append((number_a, number_b))
    return points


def _list_series(name: Name) -> list[tuple[_Series, int]]:
    """Return each series that a name is in, with its number there."""
    tokens = name.tokens
    return [
        (_Series(tokens[:position], tokens[position + 1 :]), token)
        for position, token in enumerate(tokens)
        if type(token) is int
    ][:_MAX_NUMBERS_IN_NAME]


def _list_members(side: Side) -> dict[_Series, dict[int, str]]:
    members: dict[_Series, dict[int, str]] = defaultdict(dict)
    for name in side.tensors:
        for series, number in _list_series(side.names[name]):
            members[series][number] = name
    return members


def _fit_prefix_rule(prefix_a: Tokens, prefix_b: Tokens, points: list[_Point]) -> _Rule | None:
    """Return the rule that all the series under two prefixes share, if they do."""
    are_layers = prefix_a[-1:] == prefix_b[-1:] == ("layer",)
    if are_layers and {number_a for number_a, _ in points} == {number_b for _, number_b in points}:
        return _SAME_NUMBER
    return _fit_rule(points, _MIN_SHARE_FOR_PREFIX)


def _fit_rule(points: list[_Point], min_share: float) -> _Rule | None:
    """Return a rising rule that at least `min_share` of the points follow, or None."""
    if len(points) < 2:
        return None
    if len(points) > 2 * _POINTS_TO_TRY_FIRST and not _fit_rule(
        points[:: len(points) // _POINTS_TO_TRY_FIRST], min_share / 2
    ):
        return None  # Where numbers say nothing, a cross-section shows it.
    distinct = sorted(set(points))
    # A rule's points rise, so each fall of the numbers in B takes a point that is off it.
    falls = [first[1] >= second[1] for first, second in pairwise(distinct)].count(True)
    if falls > len(points) * (1 - min_share):
        return None
    # A few points out of place spoil only the rules through them and their neighbours.
    votes = Counter(rule for first, second in pairwise(distinct) if (rule := _join_points(first, second)))
    candidates = [rule for rule, _ in votes.most_common(_MAX_RULES_TO_TRY)]
    numbers_b = {number_b for _, number_b in distinct}
    overall = _join_points((distinct[0][0], min(numbers_b)), (distinct[-1][0], max(numbers_b)))
    if overall and {overall.apply(number_a) for number_a, _ in distinct} == numbers_b:
        candidates = [overall]  # It gives exactly the numbers that B has.
    elif overall:
        candidates.append(overall)
    counts = Counter({rule: rule.count_points(points) for rule in candidates}).most_common(2)
    if not counts or (len(counts) > 1 and counts[0][1] == counts[1][1]):
        return None
    rule, count = counts[0]
    return rule if count >= min_share * len(points) else None


def _join_points(first: _Point, second: _Point) -> _Rule | None:
    step_a = second[0] - first[0]
    step_b = second[1] - first[1]
    if step_a <= 0 or step_b <= 0:
        return None
    divisor = math.gcd(step_b, step_a)
    step_b //= divisor
    step_a //= divisor
    return _Rule(step_b, step_a, offset=first[1] * step_a - first[0] * step_b)
