"""Pairs by their place the parts that values could not, and finds the parts that are out of order.

Parts pair by value wherever they lie, so a fusion with K and V swapped has all its pairs. Its order gives it away.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from ckptool.jobs.diff.matching.names import Pairs, measure_similarity
from ckptool.jobs.diff.matching.parts import Part, list_contents
from ckptool.patterns import compile_lazily
from ckptool.tensors.names import group_by
from ckptool.tensors.selection import Shape

_PLACE = compile_lazily(r"(\d(?<!\bw.)(?<!fc.)(?<!ln_.)(?<!norm.)\d{0,17})")
"""The number of a layer or an expert. Those of `w1`, `fc2`, `ln_1` and `norm2` say what a tensor is."""
_NAMELESS = compile_lazily(r"(arith\.constant|tfl\.pseudo_q?const)\d*")
"""The TFLite converter numbers these in an order that varies."""
_CONTENTS = {
    "query": re.compile(r"(?<![a-z])(w?q|query)(?![a-z])"),
    "key": re.compile(r"(?<![a-z])(w?k|key)(?![a-z])"),
    "value": re.compile(r"(?<![a-z])(w?v|value)(?![a-z])"),
    "gate": re.compile(r"(?<![a-z])(gate|w1)(?![a-z\d])"),
    "up": re.compile(r"(?<![a-z])(up|w3)(?![a-z\d])"),
}
_FUSED_TOGETHER = ({"query", "key", "value"}, {"gate", "up"})
_CODEGEN_QKV = compile_lazily(r"(?<![^.])h\.\d+\.attn\.qkv_proj\.weight$")
_CODEGEN_GROUPS = 4
"""Whatever its name says, CodeGen's projection has a query, a value and a key in each of so many groups."""
_LAYER = compile_lazily(r"(?<![^./])(?:layers?|blocks?|blk|h)[._/](\d{1,18})(?=[./]\D+$)")
_MAX_SHARE_OUT_OF_ORDER = 1 / 3
"""Where two sides count differently and more pairs than this are out of order, their numbers are not places."""


class _Member(NamedTuple):
    """What the name of a part, or of a whole tensor, says about it."""

    alias: str
    part: Part
    kind: str
    """What it shares with the same part of other layers and experts."""
    place: Shape
    content: str | None
    """Which of query, key, value, gate and up the name says that it is."""
    is_part: bool

    @classmethod
    def of(cls, alias: str, parts: Mapping[str, Part]) -> _Member:
        part = parts.get(alias) or Part(alias)
        pieces = _PLACE.split(alias)
        kind = "#".join(pieces[::2])
        content = _find_content(part.name if alias in parts else kind, len(part.cut.edges), part.slot)
        if content and part.cut.groups == _CODEGEN_GROUPS and _CODEGEN_QKV.search(part.name):
            content = ("query", "value", "key")[part.slot]
        return cls(alias, part, kind, tuple(map(int, pieces[1::2])), content, alias in parts)

    def count_slots(self) -> _Member:
        """Return it with its slot as a place, unless its name says what it holds. Experts may lie end to end."""
        if self.content or not self.part.cut.edges:
            return self
        return self._replace(kind=_PLACE.sub("#", self.part.name), place=(*self.place, self.part.slot))


@lru_cache(maxsize=1024)
def _find_content(name: str, edge_count: int, slot: int) -> str | None:
    if contents := list_contents(name):
        return contents[slot] if len(contents) == edge_count - 1 else None
    if edge_count == 3 and ".ffn_up." in name:  # GGUF calls a fused gate and up so.
        return ("gate", "up")[slot]
    last_words = ".".join([word for word in re.split("[./]", name) if word.strip("#0123456789")][-2:])
    found = [content for content, pattern in _CONTENTS.items() if pattern.search(last_words)]
    return found[0] if len(found) == 1 and not edge_count else None


def pair_by_place(pairs: Pairs, parts_a: Mapping[str, Part], parts_b: Mapping[str, Part]) -> None:
    """Pair each part that is left, such as an all-ones norm or a damaged one, with what is left of its size there."""
    left_a, left_b = (
        group_by(
            (_Member.of(alias, parts) for alias in side.list_unpaired()),
            lambda member, side=side: (member.place, side.tensors[member.alias].size),  # type: ignore[misc]
        )
        for side, parts in ((pairs.a, parts_a), (pairs.b, parts_b))
    )

    def rank(pair: tuple[_Member, _Member]) -> tuple[bool, bool, float]:
        name_a, name_b = pairs.a.names[pair[0].alias], pairs.b.names[pair[1].alias]
        has_same_content = pair[0].content == pair[1].content
        return name_a.last_word == name_b.last_word, has_same_content, measure_similarity(name_a.tokens, name_b.tokens)

    for key, members_a in left_a.items():
        candidates = [(a, b) for a in members_a for b in left_b.get(key, []) if a.is_part or b.is_part]
        for a, b in sorted(candidates, key=rank, reverse=True):
            pairs.add(a.alias, b.alias)


def find_misplaced(pairs: Pairs, parts_a: Mapping[str, Part], parts_b: Mapping[str, Part]) -> dict[str, str]:
    """Return how some pairs are out of order, by their names in A."""
    named = [pair for pair in pairs.items() if not any(map(_NAMELESS.fullmatch, pair))]
    members = [(_Member.of(a, parts_a), _Member.of(b, parts_b)) for a, b in named]
    cut = [(a, b) for a, b in members if a.is_part or b.is_part]
    findings = dict(_iter_misnamed(cut))
    others = [pair for pair in members if pair[0].alias not in findings]
    counted = [(a.count_slots(), b.count_slots()) for a, b in cut]
    return dict(chain(_iter_out_of_sequence(counted), _iter_unlike_weights(cut), _iter_unlike_kin(others))) | findings


def find_moved_layers(pairs: Pairs) -> dict[str, str]:
    """Return the pairs that lie in another layer, by their names in A, where both sides number the same layers."""
    numbered = [
        (name_a, (_LAYER.sub("#", name_a), _LAYER.sub("#", name_b)), int(layer_a[1]), int(layer_b[1]))
        for name_a, name_b in pairs.items()
        if name_a != name_b and (layer_a := _LAYER.search(name_a)) and (layer_b := _LAYER.search(name_b))
    ]
    findings = {}
    for kin in group_by(numbered, lambda pair: pair[1]).values():
        if {in_a for _, _, in_a, _ in kin} == {in_b for _, _, _, in_b in kin}:
            for name, _, in_a, in_b in kin:
                if in_a != in_b:
                    findings[name] = f"out of order: layer {in_a} in A is layer {in_b} in B"
    return findings


def _iter_misnamed(members: list[tuple[_Member, _Member]]) -> Iterator[tuple[str, str]]:
    """Yield the pairs whose names say that they hold different things, such as a key and a value."""
    contents = [[a.content, b.content] for a, b in members]
    for own, other in ((0, 1), (1, 0)):
        # A stack whose partners are a query, a key and a value has those on an axis of their own.
        for numbers in _group_positions([pair[own].part.name for pair in members]):
            expected = list_contents(members[numbers[0]][own].part.name)
            if {members[number][other].content for number in numbers} == set(expected):
                for number in numbers:
                    part = members[number][own].part
                    if part.stack_index and not part.cut.edges and part.stack_index[-1] < len(expected):
                        contents[number][own] = expected[part.stack_index[-1]]
    for (a, _), (in_a, in_b) in zip(members, contents, strict=True):
        if in_a != in_b and any({in_a, in_b} <= fused for fused in _FUSED_TOGETHER):
            yield a.alias, f"out of order: what A has as the {in_a}, B has as the {in_b}"


def _iter_unlike_weights(members: list[tuple[_Member, _Member]]) -> Iterator[tuple[str, str]]:
    """Yield the parts of a bias that hold something else than the same part of its weight."""
    for own, other in ((0, 1), (1, 0)):
        contents = {pair[own].alias: pair[other].content for pair in members if pair[own].is_part}
        for pair in members:
            alias, content = pair[own].alias, pair[other].content
            in_weight = contents.get(alias.removesuffix("bias") + "weight") if alias.endswith("bias") else None
            if content and in_weight and content != in_weight:
                yield pair[0].alias, f"out of order: the {content} lies where the weight has the {in_weight}"


def _group_positions(names: list[str]) -> list[list[int]]:
    return list(group_by(range(len(names)), names.__getitem__).values())


def _iter_unlike_kin(members: list[tuple[_Member, _Member]]) -> Iterator[tuple[str, str]]:
    """Yield the pairs whose part holds a kind of tensor that other layers have elsewhere."""
    for own, other in ((0, 1), (1, 0)):
        totals = Counter(pair[other].kind for pair in members)
        with_parts = [pair for pair in members if pair[own].is_part]
        for kin in group_by(with_parts, lambda pair, own=own: pair[own].kind).values():  # type: ignore[misc]
            counts = Counter(pair[other].kind for pair in kin)
            [(usual, _)] = counts.most_common(1)
            for pair in kin:
                kind = pair[other].kind
                if kind != usual and totals[kind] > counts[kind]:
                    yield pair[0].alias, f"out of order: similar tensors have {usual} in this part"


def _iter_out_of_sequence(members: list[tuple[_Member, _Member]]) -> Iterator[tuple[str, str]]:
    """Yield the pairs whose layers or experts do not follow each other in B as in A."""
    for kin in group_by(members, lambda pair: (pair[0].kind, pair[1].kind)).values():
        kin.sort(key=lambda pair: pair[0].place)
        places_a, places_b = ([pair[side].place for pair in kin] for side in (0, 1))
        misplaced = [pair for pair, place in zip(kin, sorted(places_b), strict=True) if pair[1].place != place]
        count_alike = _normalize(places_a) == _normalize(places_b)
        if count_alike or len(misplaced) <= _MAX_SHARE_OUT_OF_ORDER * len(kin):
            for a, b in misplaced:
                yield a.alias, f"out of order: number {list(a.place)} in A is number {list(b.place)} in B"


def _normalize(places: list[Shape]) -> set[Shape]:
    """Return places without the numbers that all share, and counted from 0 if they begin with 1."""
    columns = [column for column in zip(*places, strict=True) if len(set(column)) > 1]
    firsts = [int(min(column) == 1) for column in columns]
    return {
        tuple(number - first for number, first in zip(row, firsts, strict=True)) for row in zip(*columns, strict=True)
    }
