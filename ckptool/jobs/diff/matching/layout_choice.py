"""Chooses the layout of each pair: by its samples or, where they cannot tell, by that of similar pairs.

Where the samples agree under several layouts, as zeros do, a few pairs are compared in full. A layout that departs from
that of similar pairs is *odd*: probably a mistake of the conversion, although the values are all there.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

from ckptool.jobs.diff.comparing import compare_all
from ckptool.jobs.diff.comparison import Comparison
from ckptool.jobs.diff.matching.by_value import Evidence, Fit
from ckptool.jobs.diff.matching.match import Match
from ckptool.jobs.diff.matching.names import PARAMETER_KINDS, Name, Pairs
from ckptool.jobs.diff.matching.samples import MAX_WHOLE_VALUES, find_head_size
from ckptool.kernels.comparison import Difference
from ckptool.patterns import compile_lazily
from ckptool.pipeline.engine import Engine
from ckptool.reader.checkpoint import Checkpoint
from ckptool.tensors.layouts import Layout, LayoutKind
from ckptool.tensors.names import group_by
from ckptool.tensors.selection import Shape, select_all
from ckptool.text import format_count

_MIN_MARGIN = 4
"""A layout is ruled out if its correlation is this many times as far from 1 as that of the best."""
_CORRELATION_ERROR = 1e-9

_MIN_DISTANCE_RATIO = 2
"""A layout is ruled out if it leaves this many times the distance that the best one does."""

_MIN_SIMILAR_PAIRS = 2
_MIN_MAJORITY = 4
"""Several odd ones must be outnumbered by this factor."""

_REORDERED = (
    "arcee arctic baichuan chameleon deci deepseek granite granitehybrid granitemoe llama llama-embed minicpm mistral3 "
    "olmo smollm3 xverse"
)
_AS_STORED = (
    "apertus cohere2 command-r deepseek2 dots1 ernie4_5 ernie4_5-moe exaone exaone4 falcon-h1 gemma gemma2 gemma3 "
    "gemma3n gemma4 glm4moe gpt-oss hunyuan-dense hunyuan-moe jamba lfm2 lfm2moe llama4 minimax-m2 nemotron olmo2 "
    "olmoe phi2 phi3 phimoe qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3vl qwen3vlmoe "
    "seed_oss stablelm starcoder2"
)
_IS_REORDERED = dict.fromkeys(_REORDERED.split(), True) | dict.fromkeys(_AS_STORED.split(), False)
"""Whether llama.cpp rotates neighbouring rows of a head in an architecture, where `transformers` rotates its halves."""
_QUERY = compile_lazily(r"\.(q_proj|(qkv_proj|W_pack)\.parta)\.weight$")
"""A query of `transformers`, whole or by the alias of a part."""


class _Operation(NamedTuple):
    """What a layout does, in a form that tensors of different shapes can share."""

    kind: LayoutKind
    order: tuple[int, ...]
    head_factors: Shape
    """How the rows of a head are split, if the layout is llama.cpp's for queries and keys."""


@dataclass(frozen=True, eq=False)
class LayoutChoice:
    """The layouts that a pair may have. Pairs that are alike in all this share one choice, which is weighed once."""

    name_a: Name
    """The name of the first such pair. A query or a key has a choice of its own."""
    shape_a: Shape
    shape_b: Shape
    possible: dict[_Operation, Layout]
    """The layouts that the shapes allow."""
    fitting: list[_Operation]
    """Those that the samples allow: all the possible ones if the values are constant or damaged."""
    samples_agree: bool
    close_families: list[Hashable]
    """The keys that it shares with the same tensor of other layers, by the names of both sides or of one."""
    wide_family: Hashable
    """The key that it shares with all tensors of its kind, such as the kernels of all dense layers."""

    @property
    def certain(self) -> _Operation | None:
        """The one operation that fits, if only one does."""
        return self.fitting[0] if len(self.fitting) == 1 else None


def list_choices(pairs: Pairs, evidence: Evidence) -> dict[str, LayoutChoice]:
    """Return the choice for each pair of equal size, by its name in A."""
    layouts_of_pair = {pair: layouts for pair in pairs.items() if (layouts := evidence.list_layouts(*pair))}
    evidence.measure_fits(pair for pair, layouts in layouts_of_pair.items() if len(layouts) > 1)
    choices = {}
    shared: dict[Hashable, LayoutChoice] = {}
    for (name_a, name_b), layouts in layouts_of_pair.items():
        shape_a, shape_b = pairs.a.tensors[name_a].shape, pairs.b.tensors[name_b].shape
        parsed_a, parsed_b = pairs.a.names[name_a], pairs.b.names[name_b]
        fitting = _keep_best(evidence.list_fits(name_a, name_b)) if len(layouts) > 1 else []
        key = (
            parsed_a.tokens if parsed_a.is_query_or_key else parsed_a.template,
            parsed_b.template,
            shape_a,
            shape_b,
            *fitting,
        )
        if key not in shared:
            shared[key] = LayoutChoice(
                parsed_a,
                shape_a,
                shape_b,
                possible={_find_operation(layout, shape_a): layout for layout in layouts},
                fitting=[_find_operation(layout, shape_a) for layout in fitting or layouts],
                samples_agree=bool(fitting),
                close_families=_list_close_families(parsed_a, parsed_b, shape_a, shape_b),
                wide_family=_find_wide_family(parsed_a, parsed_b, shape_a, shape_b),
            )
        choices[name_a] = shared[key]
    return choices


def choose_layouts(choices: dict[str, LayoutChoice]) -> dict[str, Layout]:
    """Return a layout for each pair. Of several that fit, it is the one that most of its nearest family have."""
    counts = Counter(choices.values())
    votes: Counter[tuple[Hashable, _Operation]] = Counter()
    for choice, count in counts.items():
        if choice.certain and len(choice.possible) > 1:
            for family in _list_families(choice):
                votes[family, choice.certain] += count
    layouts = {choice: choice.possible[choice.certain or _choose_by_majority(choice, votes)] for choice in counts}
    return {name: layouts[choice] for name, choice in choices.items()}


def _choose_by_majority(choice: LayoutChoice, votes: Counter[tuple[Hashable, _Operation]]) -> _Operation:
    families = _list_families(choice)
    return max(choice.fitting, key=lambda operation: [votes[family, operation] for family in families])


def _list_families(choice: LayoutChoice) -> list[Hashable]:
    return [*choice.close_families, choice.wide_family]


def _list_close_families(name_a: Name, name_b: Name, shape_a: Shape, shape_b: Shape) -> list[Hashable]:
    kind = (shape_a, shape_b, _is_embedding(name_a, name_b), name_a.is_query_or_key or name_b.is_query_or_key)
    return [(name_a.template, name_b.template, kind), (name_a.template, None, kind), (None, name_b.template, kind)]


def _find_wide_family(name_a: Name, name_b: Name, shape_a: Shape, shape_b: Shape) -> Hashable:
    unit_axes = tuple(length == 1 for length in shape_a)
    # The last word of a name that says nothing may be anything.
    are_named = (name_a.last_word in PARAMETER_KINDS, name_b.last_word in PARAMETER_KINDS)
    return are_named, unit_axes, len(shape_b), _is_embedding(name_a, name_b)


def _is_embedding(name_a: Name, name_b: Name) -> bool:
    """Return whether a pair is a table of embeddings, which frameworks store alike even where kernels differ."""
    return "embedding" in name_a.tokens or "embedding" in name_b.tokens


@lru_cache(maxsize=4096)
def _find_operation(layout: Layout, shape_a: Shape) -> _Operation:
    return _Operation(layout.kind, layout.order, layout.factors[1:3] if find_head_size(layout, shape_a) else ())


def _keep_best(fits: Sequence[Fit]) -> list[Layout]:
    """Return the layouts under which the samples agree about as well as under any, or none if they never do."""
    agreeing = [fit for fit in fits if fit.is_correlated or fit.is_close]
    if not agreeing:
        return []
    max_misfit = _MIN_MARGIN * max(0, 1 - max(fit.correlation for fit in agreeing)) + _CORRELATION_ERROR
    return [fit.layout for fit in agreeing if 1 - fit.correlation <= max_misfit]


def resolve_ambiguous_layouts(
    engine: Engine, pairs: Pairs, choices: dict[str, LayoutChoice], key: str = "ties"
) -> None:
    """Narrow the fitting layouts of one pair in each family that has no certain one. The others then follow it."""
    ambiguous = _choose_representatives(pairs, choices)
    comparisons = []
    for name in ambiguous:
        a = pairs.a.tensors[name]
        b = pairs.b.tensors[pairs.a.partners[name]]
        for operation in choices[name].fitting:
            comparisons.append(Comparison(a, b, choices[name].possible[operation], select_all(b.shape)))
    results = iter(compare_all(engine, comparisons, key=key, counts_as_progress=False))
    for name in ambiguous:
        distances = {}
        for operation in choices[name].fitting:
            result = next(results)
            distances[operation] = result.distance if isinstance(result, Difference) else math.inf
        max_distance = _MIN_DISTANCE_RATIO * min(distances.values())
        fitting = [operation for operation, distance in distances.items() if distance <= max_distance]
        choices[name] = replace(choices[name], fitting=fitting)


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


def find_odd_layouts(choices: dict[str, LayoutChoice]) -> dict[str, str]:
    """Return what is odd about some of the pairs, by their names in A."""
    certain = Counter(choice for choice in choices.values() if choice.certain and len(choice.possible) > 1)
    findings: dict[LayoutChoice, str] = {}
    for find in (
        _iter_unlike_layers,
        _iter_unlike_other_shapes,
        _iter_false_reshapes,
        _iter_unlike_heads,
        _iter_unlike_only_other_layer,
    ):
        for choice, finding in find(certain):
            findings.setdefault(choice, finding)
    return {name: findings[choice] for name, choice in choices.items() if choice in findings}


def _iter_unlike_layers(choices: Counter[LayoutChoice]) -> Iterator[tuple[LayoutChoice, str]]:
    """Yield the few pairs that differ from the same tensor in the other layers."""
    counts: dict[Hashable, Counter[_Operation]] = defaultdict(Counter)
    for choice, count in choices.items():
        for family in choice.close_families:
            counts[family][choice.fitting[0]] += count
    for choice in choices:
        families = (counts[family] for family in choice.close_families)
        family_counts = next((found for found in families if found.total() > _MIN_SIMILAR_PAIRS), None)
        if family_counts:
            [(usual, usual_count)] = family_counts.most_common(1)
            is_rare = family_counts.total() - usual_count <= max(1, usual_count / _MIN_MAJORITY)
            if choice.certain != usual and is_rare:
                yield choice, _describe(choice.fitting[0], usual, usual_count)


def _iter_unlike_only_other_layer(choices: Counter[LayoutChoice]) -> Iterator[tuple[LayoutChoice, str]]:
    """Yield one of two layers that disagree. Neither has a majority, so it is the one with the rarer operation."""
    counts = Counter(choice.certain for choice in choices.elements())
    in_layers = (choice for choice in choices.elements() if "layer" in choice.name_a.template[:-2])
    for family in group_by(in_layers, lambda choice: choice.close_families[0]).values():
        if len(family) == _MIN_SIMILAR_PAIRS and family[0].certain != family[1].certain:
            odd, usual = sorted(family, key=lambda choice: (counts[choice.certain], choice.fitting[0].kind == "same"))
            yield odd, _describe(odd.fitting[0], usual.fitting[0], 1)


def _iter_unlike_other_shapes(choices: Counter[LayoutChoice]) -> Iterator[tuple[LayoutChoice, str]]:
    """Yield the pairs that differ from the tensors whose shapes left the conversion no choice.

    A converter that transposes only where the shapes disagree leaves every square kernel as it was.
    """
    for family in group_by(choices, lambda choice: choice.wide_family).values():
        by_case = group_by(family, lambda choice: (choice.fitting[0], frozenset(choice.possible)))
        cases = Counter({case: sum(choices[choice] for choice in alike) for case, alike in by_case.items()})
        for case, alike in by_case.items():
            if finding := _compare_with_other_shapes(*case, cases):
                yield from ((choice, finding) for choice in alike)


def _compare_with_other_shapes(
    own: _Operation, possible: frozenset[_Operation], cases: Counter[tuple[_Operation, frozenset[_Operation]]]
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
    cases: Counter[tuple[_Operation, frozenset[_Operation]]], wanted: _Operation, *, instead_of: _Operation
) -> int:
    """Return how many pairs have the operation `wanted`, and shapes that do not allow the other."""
    return sum(
        count for (operation, possible), count in cases.items() if operation == wanted and instead_of not in possible
    )


def _iter_false_reshapes(choices: Counter[LayoutChoice]) -> Iterator[tuple[LayoutChoice, str]]:
    """Yield the pairs whose axes have changed places while the values have stayed in their order."""
    for choice in choices:
        if choice.fitting[0].kind == "reshaped" and sorted(choice.shape_a) == sorted(choice.shape_b):
            yield choice, "reshaped, where its shapes call for a transposition"


def _iter_unlike_heads(choices: Counter[LayoutChoice]) -> Iterator[tuple[LayoutChoice, str]]:
    """Yield the queries and keys whose rows are not reordered as those of their counterpart in the layer are."""
    projections = [choice for choice in choices.elements() if choice.name_a.is_query_or_key]
    for attention in group_by(projections, _find_attention).values():
        if len(attention) != 2:
            continue
        query, key = sorted(attention, key=lambda choice: choice.name_a.tokens[-2] == "key")
        query_factors, key_factors = query.fitting[0].head_factors, key.fitting[0].head_factors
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


def _describe(own: _Operation, usual: _Operation, usual_count: int) -> str:
    if own.kind == "same":
        how = f"not {usual.kind}"
    elif own.kind == usual.kind:
        how = f"{own.kind} in another way"
    else:
        how = own.kind
    return f"{how}, unlike {format_count(usual_count, 'similar tensor')}"


def mark_misordered_queries(matches: dict[str, Match], a: Checkpoint, b: Checkpoint) -> None:
    """Give an odd layout to each query of `transformers` whose rows a GGUF file has in an order not meant for it.

    `_iter_unlike_heads` holds the keys to their queries.
    """
    is_b_converted = b.format == "gguf"
    converted = b if is_b_converted else a
    architecture = str(converted.metadata.get("general.architecture")) if converted.format == "gguf" else ""
    if architecture not in _IS_REORDERED:
        return
    head_count = converted.metadata.get(f"{architecture}.attention.head_count")
    for name_a, match in matches.items():
        source, name = (name_a, match.name_b) if is_b_converted else (match.name_b, name_a)
        if not (match.layout and name.endswith(".attn_q.weight") and _QUERY.search(source) and name in converted):
            continue
        shape = converted[name].shape
        expected_size = shape[0] // head_count if shape and isinstance(head_count, int) and head_count > 0 else None
        head_size = find_head_size(match.layout, shape)
        if not _IS_REORDERED[architecture]:
            oddity = "reordered, but llama.cpp expects them in the order of transformers" if head_size else None
        elif not head_size:
            is_as_stored = match.layout.kind == "same" and expected_size != 2  # A head of two rows has one order.
            oddity = "in the order of transformers, but llama.cpp expects them reordered" if is_as_stored else None
        elif expected_size not in (None, head_size):
            oddity = f"reordered in heads of {head_size}, but llama.cpp expects heads of {expected_size}"
        else:
            is_backwards = match.layout.factors[1 if is_b_converted else 2] != 2
            oddity = "reordered backwards, and llama.cpp expects the inverse" if is_backwards else None
        if oddity:
            matches[name_a] = match._replace(odd_layout=f"its rows are {oddity} in this {architecture}")


def describe_unknown_order(source: Checkpoint, converted: Checkpoint) -> list[str]:
    """Return a remark for the verdict if `mark_misordered_queries` does not know a GGUF file's architecture."""
    architecture = converted.metadata.get("general.architecture")
    if str(architecture) in _IS_REORDERED or not any(map(_QUERY.search, source)):
        return []
    return [f"The order of the queries' rows was not checked, since that of {architecture} is unknown"]
