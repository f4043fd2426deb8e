"""Finds the pairs whose layout is probably a mistake of the conversion, although their values are all there."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from math import prod

from ckptool.jobs.diff.matching.candidate_layouts import is_query_or_key
from ckptool.jobs.diff.matching.layout_choice import LayoutChoice, Operation
from ckptool.jobs.diff.matching.match import Match
from ckptool.jobs.diff.matching.pairs import group_by
from ckptool.reader.checkpoint import Checkpoint

_MIN_SIMILAR_PAIRS = 2
_MIN_MAJORITY = 4
"""Several odd ones must be outnumbered by this factor."""


def find_odd_layouts(choices: dict[str, LayoutChoice]) -> dict[str, str]:
    """Return what is odd about some of the pairs, by their names in A."""
    certain = {name: choice for name, choice in choices.items() if choice.certain and len(choice.possible) > 1}
    findings: dict[str, str] = {}
    for find in (_iter_unlike_layers, _iter_unlike_other_shapes, _iter_false_reshapes, _iter_unlike_heads):
        for name, finding in find(certain):
            findings.setdefault(name, finding)
    return findings


def _iter_unlike_layers(choices: dict[str, LayoutChoice]) -> Iterator[tuple[str, str]]:
    """Yield the few pairs that differ from the same tensor in the other layers."""
    counts: dict[Hashable, Counter[Operation]] = defaultdict(Counter)
    for choice in choices.values():
        for family in choice.close_families:
            counts[family][choice.fitting[0]] += 1
    for name, choice in choices.items():
        families = (counts[family] for family in choice.close_families)
        family_counts = next((found for found in families if found.total() > _MIN_SIMILAR_PAIRS), None)
        if family_counts:
            [(usual, usual_count)] = family_counts.most_common(1)
            is_rare = family_counts.total() - usual_count <= max(1, usual_count / _MIN_MAJORITY)
            if choice.certain != usual and is_rare:
                yield name, _describe(choice.fitting[0], usual, usual_count)


def _iter_unlike_other_shapes(choices: dict[str, LayoutChoice]) -> Iterator[tuple[str, str]]:
    """Yield the pairs that differ from the tensors whose shapes left the conversion no choice.

    A converter that transposes only where the shapes disagree leaves every square kernel as it was.
    """
    for names in group_by(choices, lambda name: choices[name].wide_family).values():
        cases = Counter((choices[name].fitting[0], frozenset(choices[name].possible)) for name in names)
        findings = {case: _compare_with_other_shapes(*case, cases) for case in cases}
        for name in names:
            if finding := findings[choices[name].fitting[0], frozenset(choices[name].possible)]:
                yield name, finding


def _compare_with_other_shapes(
    own: Operation, possible: frozenset[Operation], cases: Counter[tuple[Operation, frozenset[Operation]]]
) -> str | None:
    """`cases` counts the pairs of a family by the operation that they have and those that their shapes allow."""
    if own.head_factors:
        return None
    for other in sorted(possible - {own}):
        with_other = sum(count for (operation, _), count in cases.items() if operation == other)
        forced_to_other = _count_forced(cases, other, instead_of=own)
        forced_to_own = _count_forced(cases, own, instead_of=other)
        if (
            with_other >= _MIN_SIMILAR_PAIRS
            and forced_to_other > _MIN_MAJORITY * forced_to_own
            and not other.head_factors
        ):
            return _describe(own, other, with_other)
    return None


def _count_forced(
    cases: Counter[tuple[Operation, frozenset[Operation]]], wanted: Operation, *, instead_of: Operation
) -> int:
    """Return how many pairs have the operation `wanted`, and shapes that do not allow the other."""
    return sum(
        count for (operation, possible), count in cases.items() if operation == wanted and instead_of not in possible
    )


def _iter_false_reshapes(choices: dict[str, LayoutChoice]) -> Iterator[tuple[str, str]]:
    """Yield the pairs whose axes have changed places while the values have stayed in their order."""
    for name, choice in choices.items():
        if choice.fitting[0].kind == "reshaped" and sorted(choice.shape_a) == sorted(choice.shape_b):
            yield name, "reshaped, where its shapes call for a transposition"


def _iter_unlike_heads(choices: dict[str, LayoutChoice]) -> Iterator[tuple[str, str]]:
    """Yield the queries and keys whose rows are not reordered as those of their counterpart in the layer are."""
    projections = [name for name, choice in choices.items() if is_query_or_key(choice.name_a)]
    for names in group_by(projections, lambda name: _find_attention(choices[name])).values():
        if len(names) != 2:
            continue
        query, key = sorted(names, key=lambda name: choices[name].name_a.tokens[-2] == "key")
        query_factors, key_factors = (choices[name].fitting[0].head_factors for name in (query, key))
        if query_factors and not key_factors:
            yield key, "its rows are not reordered, unlike the query's"
        elif key_factors and not query_factors:
            yield query, "its rows are not reordered, unlike the key's"
        elif query_factors != key_factors:
            yield key, f"reordered in heads of {prod(key_factors)} rows, but the query in {prod(query_factors)}"


def _find_attention(choice: LayoutChoice) -> Hashable:
    """Return what the weight of a query shares with that of its key alone, and likewise the bias."""
    tokens = choice.name_a.tokens
    return tokens[:-2], tokens[-1]


def _describe(own: Operation, usual: Operation, usual_count: int) -> str:
    if own.kind == "same":
        how = f"not {usual.kind}"
    elif own.kind == usual.kind:
        how = f"{own.kind} in another way"
    else:
        how = own.kind
    return f"{how}, unlike {usual_count:,} similar tensors"


def mark_unordered_queries(matches: dict[str, Match], b: Checkpoint) -> None:
    """Give the queries an odd layout if B is a Llama for llama.cpp, and has them all as `transformers` stores them."""
    queries = {
        name_a: match
        for name_a, match in matches.items()
        if name_a.endswith(".q_proj.weight") and match.name_b.endswith(".attn_q.weight")
    }
    are_as_stored = all(match.layout and match.layout.kind == "same" for match in queries.values())
    if queries and are_as_stored and b.metadata.get("general.architecture") == "llama":
        oddity = "its rows are in the order of transformers, but llama.cpp expects them reordered in a Llama"
        matches.update({name_a: match._replace(odd_layout=oddity) for name_a, match in queries.items()})
